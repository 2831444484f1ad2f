"""What a trainer does to a running engine. Any thread may call these, and they take turns."""

import logging
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from numbers import Integral
from typing import Any, Literal, get_args

from samebits.backends.device import ModelRunner
from samebits.backends.lending import Lender, Part, release_all, restore_all
from samebits.core.plan import Weights
from samebits.engine.engine import Engine
from samebits.engine.interlude import Settle
from samebits.engine.loop import Loop
from samebits.engine.updates import NewWeights, Stager
from samebits.errors import ConflictError, InvalidRequestError
from samebits.identity import Identity

logger = logging.getLogger(__name__)

InFlight = Literal["recompute", "drain", "abort"]

MAX_VERSION_LENGTH = 128
_SETTLE: dict[str, Settle] = {"recompute": "keep", "drain": "wait", "abort": "abort"}
_PAUSED, _NO_WEIGHTS = "paused", "no weights"
# TensorRT-LLM's names. It has more parts than there are here, and the others free nothing.
# A draft model's memory goes with the target's.
_TAGS: dict[str, Part | None] = {
    "kv_cache": "kv_cache",
    "weights": "weights",
    "model": "weights",
    "model_weights": "weights",
    **dict.fromkeys(("draft_model", "draft_model_weights", "drafter", "sampler", "guided_decoder")),
    **dict.fromkeys(("spec_resource_manager", "model_extra", "executor_extra")),
}


class Controls:
    def __init__(
        self,
        engine: Engine,
        loop: Loop,
        runner: ModelRunner,
        draft: Lender | None,
        stager: Stager,
        identity: Identity,
    ) -> None:
        self._engine, self._loop, self._runner, self._stager = engine, loop, runner, stager
        self._identity, self._holds = identity, loop.holds
        # The draft model goes first, since a later refusal could not bring discarded weights back.
        self._lenders: list[Lender] = [draft, runner] if draft else [runner]
        self._lock = threading.Lock()
        self.weights = Weights(fingerprint=identity.fingerprint)
        self._last_number = 0

    def state(self) -> dict[str, Any]:
        holds = set(self._holds)
        return {
            "weight_version": self.weights.version,
            "fingerprint": self.weights.fingerprint,
            "weights_digest": self._identity.parts["weights"],
            "is_updated": self._identity.is_updated,
            "paused": _PAUSED in holds,
            "released": sorted(holds.intersection(get_args(Part))),
            "needs_weights": _NO_WEIGHTS in holds,
        }

    def update_weights(
        self, new: NewWeights, version: object, in_flight: InFlight, is_partial: bool
    ) -> Weights:
        """Generation goes on while the tensors are read and checked. Then they count all at once."""
        settle = _SETTLE[_choice(in_flight, _SETTLE, "in_flight")]
        with self._turn():
            label = _label(self._last_number + 1 if version is None else version)
            self._check_may_update(settle, is_partial)
            try:
                self._runner.begin(is_partial)
                digests = self._stager.stage(new, self._identity.tensors if is_partial else {})
                self._runner.seal()
                self._engine.between_steps(partial(self._commit, digests, label), settle)
            finally:
                if not self._engine.stopped:
                    self._runner.discard()
            logger.info("The weights are now version %r (%s)", *self.weights)
            return self.weights

    def pause(self, mode: Settle, clear_cache: bool) -> None:
        def pause() -> None:
            self._holds.add(_PAUSED)
            if clear_cache:
                self._loop.recompute(self.weights)

        _choice(mode, get_args(Settle), "mode")
        with self._turn():
            # Under a hold nothing can finish. Trainers pause twice, or after a release, and expect no error.
            self._engine.between_steps(pause, "keep" if self._holds and mode == "wait" else mode)

    def resume(self) -> None:
        with self._turn():
            self._engine.between_steps(partial(self._holds.discard, _PAUSED))

    def recompute(self) -> None:
        with self._turn():
            self._engine.between_steps(partial(self._loop.recompute, self.weights))

    def reset_prefix_cache(self) -> None:
        with self._turn():
            self._engine.between_steps(self._loop.forget_prefixes)

    def release_memory(self, tags: Iterable[str] | None, discard_weights: bool) -> None:
        """Open requests keep their tokens, and wait until all the memory is back."""

        def release() -> None:
            for part in sorted(parts - self._holds, reverse=True):  # Only the weights can be refused.
                if part == "kv_cache":
                    self._loop.recompute(self.weights, keep_tiers=True)
                release_all(self._lenders, part, keep=not discard_weights)
                self._holds.update((part, _NO_WEIGHTS) if part == "weights" and discard_weights else [part])

        parts = _parts(tags)
        with self._turn():
            self._engine.between_steps(release)

    def resume_memory(self, tags: Iterable[str] | None) -> None:
        def restore() -> None:
            for part in sorted(parts.intersection(self._holds), reverse=True):
                restore_all(self._lenders, part)
                self._holds.remove(part)
            if self._holds == {_NO_WEIGHTS}:
                logger.warning("The weights were discarded, so requests wait for the next update")

        parts = _parts(tags)
        with self._turn():
            self._engine.between_steps(restore)

    @contextmanager
    def _turn(self) -> Iterator[None]:
        self._engine.check_caller()  # First, or the engine's own thread could wait here for itself.
        with self._lock:
            yield

    def _check_may_update(self, settle: Settle, is_partial: bool) -> None:
        if "weights" in self._holds:
            raise ConflictError("the memory of the weights is released; resume it first")
        if settle == "wait" and self._holds:
            problem = "generation is paused, memory is released or weights are missing"
            raise ConflictError(f"in_flight: open requests cannot finish while {problem}")
        if is_partial and _NO_WEIGHTS in self._holds:
            raise ConflictError("partial: the weights were discarded, so the update has to be whole")

    def _commit(self, digests: dict[str, str], label: str) -> None:
        self._runner.commit()
        self._identity.update_weights(digests)
        self.weights = Weights(label, self._identity.fingerprint)
        self._last_number = int(label) if label.isdecimal() else self._last_number
        self._loop.recompute(self.weights)
        self._holds.discard(_NO_WEIGHTS)


def _choice(given: str, known: Iterable[str], param: str) -> str:
    if not isinstance(given, str) or given not in known:
        raise InvalidRequestError(f"{param}: {given!r:.50} is not one of {', '.join(known)}", param)
    return given


def _label(version: object) -> str:
    label = str(version) if isinstance(version, str | Integral) else ""
    if not 0 < len(label) <= MAX_VERSION_LENGTH or not label.isprintable():
        problem = f"must be a number, or printable text of 1 to {MAX_VERSION_LENGTH} characters"
        raise InvalidRequestError(f"weight_version: {problem}", "weight_version")
    return label


def _parts(tags: Iterable[str] | None) -> set[Part]:
    named = _TAGS if tags is None else [tags] if isinstance(tags, str) else tags
    return {part for tag in named if (part := _TAGS[_choice(tag, _TAGS, "tags")])}
