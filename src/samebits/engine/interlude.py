"""A control action on its way to the loop, which plays it when no plan is in flight."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Literal

from samebits.errors import ConflictError

# What becomes of the open requests first: nothing, they finish, or they are cancelled.
Settle = Literal["keep", "wait", "abort"]


@dataclass(frozen=True)
class Interlude:
    action: Callable[[], None]
    settle: Settle = "keep"
    done: Future[None] = field(default_factory=Future)

    def play(self) -> None:
        """Any error but a refusal may have left the action half done, and so ends the engine."""
        if not self.done.set_running_or_notify_cancel():
            return
        try:
            self.action()
        except ConflictError as refusal:
            self.done.set_exception(refusal)
        else:
            self.done.set_result(None)

    def fail(self, error: Exception) -> None:
        if not self.done.done():
            self.done.set_exception(error)
