"""Several holders of device memory give it up, or take it back, all or none."""

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Literal, Protocol

Part = Literal["weights", "kv_cache"]  # Of a runner's memory.


class Lender(Protocol):
    """Either call may raise ConflictError, and has then changed nothing."""

    def release(self, part: Part, keep: bool) -> None:
        """Free device memory. Weights that are to be kept wait elsewhere, and only that can be refused."""

    def restore(self, part: Part) -> None: ...


def release_all(lenders: Iterable[Lender], part: Part, keep: bool) -> None:
    with ExitStack() as undo:
        for lender in lenders:
            lender.release(part, keep)
            undo.callback(lender.restore, part)
        undo.pop_all()


def restore_all(lenders: Iterable[Lender], part: Part) -> None:
    with ExitStack() as undo:
        for lender in lenders:
            lender.restore(part)
            undo.callback(lender.release, part, keep=True)
        undo.pop_all()
