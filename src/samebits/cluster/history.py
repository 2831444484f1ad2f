"""The state that the controls have left the workers in, and how to get another one there."""

from samebits.client_json import Json
from samebits.server.controls import Control, Pause, ReleaseMemory, Resume, ResumeMemory, Update

_HOLDS = ("paused", "released", "needs_weights")
_WEIGHTS = ("weight_version", "weights_digest")


def without_waiting(control: Control) -> Control:
    """For a worker that has no answer to finish or to cut short: it only prefills, or is out of service."""
    if isinstance(control, Update):
        return control.model_copy(update={"in_flight": "recompute"})
    return control.model_copy(update={"mode": "keep"}) if isinstance(control, Pause) else control


def _number(state: Json) -> int | None:
    return int(state["weight_version"]) if state["weight_version"].isdecimal() else None


class History:
    def __init__(self) -> None:
        self.state: Json = {}  # Empty until a control is sent, since workers may also be driven directly.
        self.last_number: int | None = None
        self._updates: list[Control] = []  # The last whole one, and the partial ones since.
        self._last_served: Json = {}

    @property
    def is_paused(self) -> bool:
        return bool(self.state.get("paused"))

    @property
    def is_holding(self) -> bool:
        """Whether workers keep new requests waiting."""
        return any(map(self.state.get, _HOLDS))

    def add(self, control: Control, state: Json) -> None:
        """`state` is that of the first worker that carried it out."""
        if isinstance(control, Update):
            # One that was out of service may know nothing of these.
            state = state | {name: (self.state or state)[name] for name in ("paused", "released")}
            self._updates = [*self._updates * control.partial, without_waiting(control)]
        self.state = state
        self.note_serving(state)

    def add_unanswered(self) -> None:
        """It may yet take effect, and there must then be a state to go back to."""
        self.state = self.state or self._last_served

    def note_serving(self, state: Json) -> None:
        """Its weights may be from an update that this router never saw."""
        self._last_served = state
        if state["is_updated"] and (number := _number(state)) is not None:
            self.last_number = number

    def is_older(self, state: Json) -> bool:
        """Than the weights that were last served, as far as can be told."""
        last = self._last_served
        if not last.get("is_updated") or last["weights_digest"] == state["weights_digest"]:
            return False
        own, other = _number(state), _number(last)
        return not state["is_updated"] or (own is not None and other is not None and own < other)

    def is_behind(self, state: Json) -> bool:
        names = (*_HOLDS, *(_WEIGHTS if self._updates else ()))
        return bool(self.state) and any(state[name] != self.state[name] for name in names)

    def steps_from(self, state: Json) -> list[Control]:
        if not self.is_behind(state):
            return []
        lacks_weights = any(state[name] != self.state[name] for name in _WEIGHTS) or state["needs_weights"]
        return [
            ResumeMemory(),
            *self._updates * lacks_weights,
            *[ReleaseMemory(discard_weights=True), ResumeMemory()] * self.state["needs_weights"],
            Pause() if self.state["paused"] else Resume(),
            ReleaseMemory(tags=self.state["released"]),
        ]
