"""Runs plans on a GPU, as CUDA graphs over padded numbers of rows."""

import bisect
import contextlib
import threading
from array import array
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import get_args

import numpy as np
import torch

from samebits.backends.cuda.context import InterpreterContext
from samebits.backends.cuda.encoding import UploadedStep
from samebits.backends.cuda.layout import LOGIT_ROWS
from samebits.backends.cuda.lowering import Lowering, run_launches
from samebits.backends.cuda.memory import Memory
from samebits.backends.encoding import plan_of_one_read
from samebits.backends.lending import Part
from samebits.backends.program import Program, Weight
from samebits.core.geometry import Geometry
from samebits.core.plan import MAX_IN_FLIGHT, BlockData, Plan, Read, Token
from samebits.errors import DeviceLostError

# Raise this whenever a change to the kernels changes a bit of any result.
NUMERICS = "cuda-2"


def padded_sizes(max_rows: int) -> list[int]:
    """Powers of two while the time goes on reading weights, and then steps of a tile or a sixteenth."""
    sizes = [1]
    while (size := sizes[-1]) < max_rows:
        sizes.append(size + max(min(size, 64 if size < 256 else 128), size // 2048 * 128))
    return sizes


@contextlib.contextmanager
def _watching() -> Iterator[None]:
    """After a fault in a kernel, CUDA fails every later call of the process."""
    try:
        yield
    except torch.AcceleratorError as error:
        raise DeviceLostError(f"the GPU has failed: {error}") from None


class CudaRunner:
    def __init__(
        self,
        program: Program,
        geometry: Geometry,
        dtype: str,
        max_num_tokens: int,
        context: InterpreterContext,
        use_graphs: bool = True,
    ) -> None:
        self._record: Callable[[Callable[[], None]], Callable[[], None]] = (
            context.record if use_graphs else lambda launch: launch
        )
        self._context, self._sizes, self._has_head = context, padded_sizes(max_num_tokens), program.has_head
        self._in_flight: deque[Callable[[], list[Token]]] = deque()
        self._last: UploadedStep | None = None
        self._bodies: dict[int, Callable[[], None]] = {}
        self._tails: dict[int, Callable[[], None]] = {}
        self._staged: deque[tuple[Weight, int, np.ndarray]] = deque()
        self._released: set[Part] = set()
        self._has_weights = False
        with context.running():
            self._memory = Memory(context.device, dtype, self._sizes[-1])
            self._ops = Lowering(program, context, self._memory, geometry.num_blocks, geometry.block_size)
            self._blocks = self._ops.pool.flatten(1).view(torch.uint8)
        self._block_bytes, self._pool_lock = self._blocks.shape[1], threading.Lock()

    def _record_graphs(self) -> None:
        ops = self._ops
        with self._context.compile_in_parallel():
            for size in self._sizes:
                ops.run_all(size)
        for size in self._sizes:
            self._bodies[size] = self._record(partial(run_launches, ops.body, 0, size))
            if size <= LOGIT_ROWS and self._has_head:
                self._tails[size] = self._record(partial(run_launches, ops.tail + ops.sampler, 0, size))

    def _padded(self, num_rows: int) -> int:
        return self._sizes[bisect.bisect_left(self._sizes, num_rows)]

    def launch(self, plan: Plan) -> None:
        assert len(self._in_flight) < MAX_IN_FLIGHT
        with _watching(), self._context.running():
            self._last = step = self._ops.upload(plan, self._last)
            encoded = step.plan
            self._bodies[self._padded(encoded.num_rows)]()
            for first in range(0, encoded.num_reads * self._has_head, LOGIT_ROWS):
                size = self._padded(min(encoded.num_reads - first, LOGIT_ROWS))
                if first:  # By now the GPU has work enough to hide these few launches.
                    run_launches(self._ops.tail + self._ops.sampler, first, size)
                else:
                    self._tails[size]()
            self._in_flight.append(step.download())

    def collect(self) -> list[Token]:
        with _watching():
            return self._in_flight.popleft()()

    def run_stage(self, plan: Plan, residual: np.ndarray | None) -> np.ndarray | list[Token]:
        with _watching(), self._context.running():
            if residual is not None:
                self._ops.residual[: len(residual)].copy_(torch.from_numpy(residual))
            self.launch(plan)
            if self._has_head:
                return self.collect()
            self._in_flight.pop()
            num_rows = sum(len(chunk.tokens) for chunk in plan.chunks)
            return self._ops.residual[:num_rows].to("cpu", copy=True).contiguous().numpy()

    def redraw(self, read: Read, history: array[int], raw: np.ndarray, edited: np.ndarray) -> Token:
        with _watching(), self._context.running():
            step = self._ops.upload(plan_of_one_read(read, history), self._last, edited)
            self._ops.logits[0].copy_(torch.from_numpy(raw))
            run_launches(self._ops.sampler, 0, 1)
            return step.download()()[0]

    def read_block(self, block: int, group: int) -> bytes:
        staged = self._context.host_buffer(self._block_bytes)
        # A transfer's thread may ask just after the memory has gone. It then finds its lease gone too.
        with self._pool_lock, self._context.aside():
            if "kv_cache" not in self._released:
                staged.copy_(self._blocks[block])
        return staged.numpy().tobytes()

    def write_block(self, block: int, group: int, data: BlockData) -> None:
        staged = self._context.host_buffer(self._block_bytes)
        staged.numpy()[:] = np.frombuffer(data, np.uint8)
        with self._context.aside():
            self._blocks[block].copy_(staged)

    def begin(self, is_partial: bool) -> None:
        """Staged rows are written over the present ones, so the rest stay in any case."""

    def stage(self, weight: Weight, start: int, rows: np.ndarray) -> None:
        if self._has_weights:  # On the host, since the pool has taken the room for a second copy.
            self._staged.append((weight, start, rows.copy()))
            return
        with self._context.running():
            self._memory.put(weight, start, rows)

    def seal(self) -> None:
        """Staged rows need no further work."""

    def commit(self) -> None:
        with self._context.running():
            while self._staged:
                self._memory.put(*self._staged.popleft())
        self._has_weights = True
        self._get_ready()

    def discard(self) -> None:
        self._staged.clear()

    def release(self, part: Part, keep: bool) -> None:
        self._context.fence()()
        # Graphs hold addresses, and the memory will come back at others.
        self._bodies, self._tails, self._last = {}, {}, None
        with self._pool_lock, self._context.running():
            self._released.add(part)
            self._memory.release(part, keep)
        self._has_weights &= keep or part != "weights"
        self._context.free_bytes()

    def restore(self, part: Part) -> None:
        with self._context.running():
            self._memory.restore(part)
        self._released.remove(part)
        self._get_ready()

    def _get_ready(self) -> None:
        if self._has_weights and not self._released and not self._bodies:
            with self._context.running():
                self._record_graphs()
        self._context.fence()()

    def close(self) -> None:
        self._in_flight.clear()
        self.discard()
        with contextlib.suppress(torch.AcceleratorError):
            for part in set(get_args(Part)) - self._released:
                self.release(part, keep=False)
