"""An NVIDIA GPU as a device."""

import math
from collections.abc import Iterator

import torch
import triton

from samebits.backends.cuda.context import CudaContext, InterpreterContext
from samebits.backends.cuda.lowering import Lowering
from samebits.backends.cuda.memory import Memory
from samebits.backends.cuda.runner import NUMERICS, CudaRunner, padded_sizes
from samebits.backends.cuda.self_test import ensure_self_test_passed
from samebits.backends.cuda.tuning import tune_kernels
from samebits.backends.device import Room, Seat
from samebits.backends.program import Program
from samebits.backends.tensors import bytes_per_token
from samebits.core.geometry import Geometry
from samebits.errors import StartupError

SPARE_BYTES = 256 << 20  # For graphs, compiled kernels and the steps' own data.


def find_problem() -> str | None:
    """Why no GPU can be used, if none can."""
    if triton.knobs.runtime.interpret:
        return None
    if not torch.version.cuda:
        return f"PyTorch {torch.__version__} is built without CUDA"
    if not torch.cuda.is_available():
        return "PyTorch finds no NVIDIA GPU (check the driver and CUDA_VISIBLE_DEVICES)"
    if torch.cuda.get_device_capability() < (8, 0):
        return f"the {torch.cuda.get_device_name()} is too old; it takes Ampere or newer"
    return None


class Cuda:
    rows_per_pass = 128

    def __init__(self, dtype: str, max_num_tokens: int, memory_fraction: float, seat: Seat) -> None:
        self._dtype, self._max_num_tokens, self._fraction = dtype, max_num_tokens, memory_fraction
        self._context, self._share = InterpreterContext(), math.inf
        if not triton.knobs.runtime.interpret:
            count = torch.cuda.device_count()
            self._context = context = CudaContext((torch.cuda.current_device() + seat.number) % count)
            self._share = context.total_bytes / len(range(seat.number % count, seat.total, count))
        self.numerics: tuple[str, ...] = (NUMERICS, self._context.model, f"Triton {triton.__version__}")

    def room(self, programs: list[Program]) -> Room:
        needed, free = sum(map(self._measure, programs)), int(min(self._context.free_bytes(), self._share))
        if needed >= free:
            raise StartupError(
                f"the model needs {needed / 2**30:.1f} GiB before any KV (less with a lower "
                f"max_num_tokens), and the {self._context.model} has {free / 2**30:.1f} free"
            )
        most = (free - needed) // bytes_per_token(programs[0], self._dtype)
        return Room(int(most * self._fraction), most)

    def _measure(self, program: Program) -> int:
        memory = Memory(torch.device("meta"), self._dtype, padded_sizes(self._max_num_tokens)[-1])
        Lowering(program, self._context, memory, 0, 16)
        return memory.num_bytes + SPARE_BYTES

    def tune_kernels(self, program: Program) -> Iterator[str]:
        return tune_kernels(self._context, program, self._dtype, self._max_num_tokens)

    def open(self, program: Program, geometry: Geometry) -> CudaRunner:
        try:
            if not triton.knobs.runtime.interpret:
                ensure_self_test_passed(
                    self._context, program, self._dtype, self._max_num_tokens, geometry.block_size
                )
            return CudaRunner(program, geometry, self._dtype, self._max_num_tokens, self._context)
        except torch.OutOfMemoryError:
            problem = "another program took GPU memory during start-up; set kv_cache_config.max_tokens"
            raise StartupError(problem) from None
