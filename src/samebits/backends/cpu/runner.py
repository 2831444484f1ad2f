"""Runs plans on the CPU."""

import tempfile
import threading
from array import array
from collections import deque
from collections.abc import Callable
from io import BufferedRandom

import numpy as np

from samebits.backends.cpu.encoding import EncodedStep, Memory
from samebits.backends.cpu.layout import PANEL
from samebits.backends.cpu.library import load_library
from samebits.backends.cpu.memory import give_back, reserve
from samebits.backends.cpu.op_table import OpTable
from samebits.backends.cpu.threads import MAX_PHASES, Team
from samebits.backends.cpu.weights import PackedWeights
from samebits.backends.encoding import plan_of_one_read
from samebits.backends.lending import Part
from samebits.backends.program import Program, Weight
from samebits.backends.records import round_up
from samebits.core.geometry import Geometry
from samebits.core.plan import MAX_IN_FLIGHT, BlockData, Plan, Read, Token
from samebits.errors import ConflictError, StartupError
from samebits.machine import cache_folder

# Raise this whenever a change to the kernels changes a bit of any result.
NUMERICS = "cpu-2"


class CpuRunner:
    def __init__(
        self,
        program: Program,
        geometry: Geometry,
        dtype: str,
        is_int8: bool,
        max_num_tokens: int,
        num_threads: int,
        team: Callable[[], Team],
    ) -> None:
        self._has_head = program.has_head
        self._new_ops: Callable[[], OpTable] = lambda: OpTable(
            program,
            PackedWeights(program, dtype, is_int8, load_library(dtype)),
            dtype,
            max_num_tokens,
            geometry.block_size,
        )
        self._ops = ops = self._new_ops()
        self._staged: OpTable | None = None
        self._staging, self._has_weights, self._is_partial = threading.Lock(), False, False
        self._parked: BufferedRandom | None = None
        if 2 * MAX_IN_FLIGHT * ops.max_phases >= MAX_PHASES:  # A draft model shares the queue.
            raise StartupError(f"a step of {ops.max_phases} ops is too long: the model has too many layers")
        # The tile reads whole panels, and so past the last values of a narrow head.
        self._pool = reserve(geometry.num_blocks * ops.block_bytes + 4 * PANEL, "the KV cache")
        self._pool[0] = 0  # As for the activations.
        self._scratch = reserve(num_threads * ops.scratch_bytes, "threads", huge_pages=False)
        pool = (self._pool.ctypes.data, ops.block_bytes, ops.slot_bytes, geometry.block_size.bit_length() - 1)
        self._memory = Memory(program.vocab_size, *pool, self._scratch.ctypes.data, ops.scratch_bytes)
        self._team = team()  # Last, so that a failure to load leaves no thread behind.
        self._in_flight: deque[tuple[EncodedStep, int]] = deque()
        self._last: EncodedStep | None = None

    def launch(self, plan: Plan) -> None:
        assert len(self._in_flight) < MAX_IN_FLIGHT
        self._last = step = EncodedStep(plan, self._memory, self._last)
        self._in_flight.append((step, self._team.submit(self._ops.records, step.address)))

    def collect(self) -> list[Token]:
        step, end = self._in_flight.popleft()
        self._team.finish(end)
        return step.outcomes()

    def run_stage(self, plan: Plan, residual: np.ndarray | None) -> np.ndarray | list[Token]:
        if residual is not None:
            self._ops.residual[: len(residual)] = residual
        step = EncodedStep(plan, self._memory, None)
        self._team.finish(self._team.submit(self._ops.records, step.address))
        return step.outcomes() if self._has_head else self._ops.residual[: step.num_rows].copy()

    def redraw(self, read: Read, history: array[int], raw: np.ndarray, edited: np.ndarray) -> Token:
        rows = np.full((2, round_up(len(raw), PANEL)), -np.inf, np.float32)
        rows[:, : len(raw)] = raw, edited
        step = EncodedStep(plan_of_one_read(read, history), self._memory, None, rows[1])
        ops = self._ops.pick_only(rows[0])
        self._team.finish(self._team.submit(ops, step.address))
        return step.outcomes()[0]

    def read_block(self, block: int, group: int) -> bytes:
        return self._block(block).tobytes()

    def write_block(self, block: int, group: int, data: BlockData) -> None:
        self._block(block)[:] = np.frombuffer(data, np.uint8)

    def _block(self, block: int) -> np.ndarray:
        return self._pool[block * self._memory.block_bytes :][: self._memory.block_bytes]

    def begin(self, is_partial: bool) -> None:
        self._is_partial = is_partial

    def stage(self, weight: Weight, start: int, rows: np.ndarray) -> None:
        with self._staging:
            if not self._staged:
                self._staged = self._new_ops() if self._has_weights else self._ops
                if self._is_partial:
                    self._staged.weights.copy_from(self._ops.weights)
        self._staged.weights.put(weight, start, rows)

    def seal(self) -> None:
        if self._staged:
            self._staged.weights.squeeze(self._team.size)

    def commit(self) -> None:
        self._ops, self._staged, self._has_weights = self._staged or self._ops, None, True

    def discard(self) -> None:
        self._staged = None

    def release(self, part: Part, keep: bool) -> None:
        if part == "weights":
            if keep and self._has_weights:
                self._parked = _park(self._ops.weights.words)
            self._has_weights = False
        give_back(self._ops.weights.words if part == "weights" else self._pool)

    def restore(self, part: Part) -> None:
        if part == "weights" and self._parked:
            with self._parked as file:
                file.seek(0)
                file.readinto(self._ops.weights.words.data)
            self._parked, self._has_weights = None, True

    def close(self) -> None:
        self._team.close()
        # A transfer's thread may still be reading a block, which keeps its own view alive.
        self._pool = self._pool[:0].copy()
        del self._ops, self._staged, self._parked


def _park(words: np.ndarray) -> BufferedRandom:
    """In the cache folder, since the one for temporary files may itself be memory."""
    try:
        cache_folder().mkdir(parents=True, exist_ok=True)
        file = tempfile.TemporaryFile(dir=cache_folder())  # noqa: SIM115
        file.write(words.data)
        file.flush()
    except OSError as error:
        raise ConflictError(f"the weights cannot wait in {cache_folder()}: {error}") from None
    return file
