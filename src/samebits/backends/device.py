"""What the engine needs to know of a back end before it has a runner."""

from typing import NamedTuple, Protocol

import numpy as np

from samebits.backends.lending import Lender
from samebits.backends.program import Program, Weight
from samebits.core.geometry import Geometry
from samebits.core.plan import Plan, Runner, Token


class Seat(NamedTuple):
    """Which of a machine's workers or stages this is. They spread over its GPUs, or share them."""

    number: int = 0
    total: int = 1


ALONE = Seat()


class Room(NamedTuple):
    """Tokens of KV that the pool can hold."""

    default: int
    most: int


class ModelRunner(Runner, Lender, Protocol):
    """A runner, with all that is done to it between steps. It starts without weights."""

    def begin(self, is_partial: bool) -> None:
        """Opens an update. Only a partial one may leave tensors out, which then stay as they are."""

    def stage(self, weight: Weight, start: int, rows: np.ndarray) -> None:
        """Set some rows of a tensor aside for `commit`. Any thread may call this, while steps run."""

    def seal(self) -> None:
        """Follows the last `stage`, and does all that need not stop the steps."""

    def commit(self) -> None:
        """Put the staged rows in place of the present ones."""

    def discard(self) -> None:
        """Drop the staged rows."""


class StageRunner(ModelRunner, Protocol):
    def run_stage(self, plan: Plan, residual: np.ndarray | None) -> np.ndarray | list[Token]:
        """For a part of a program: all but the first take the residual, and all but the last give it."""


class Device(Protocol):
    numerics: tuple[str, ...]  # All about the kernels and the hardware that can change a bit.
    rows_per_pass: int  # Computing this many rows takes about as long as reading the weights.

    def room(self, programs: list[Program]) -> Room:
        """For the first of these, once all are loaded. Raise StartupError if they do not fit."""

    def open(self, program: Program, geometry: Geometry) -> ModelRunner: ...


class LocalDevice(Device, Protocol):
    def open(self, program: Program, geometry: Geometry) -> StageRunner: ...
