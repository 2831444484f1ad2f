"""Streams, graphs and launches on one GPU, and their stand-ins under Triton's interpreter."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
import triton

from samebits.backends.cuda.kernel_configs import read_tuned_table
from samebits.machine import usable_cores


class InterpreterContext:
    """With TRITON_INTERPRET=1 the kernels run on the CPU, one at a time. That is only good for tests."""

    model = "interpreter"
    capability = (0, 0)
    num_processors = 8
    device = torch.device("cpu")

    def __init__(self) -> None:
        self.tuned_table = read_tuned_table(self.model)
        self._is_compiling = False

    def free_bytes(self) -> int:
        return 2**30

    def running(self) -> AbstractContextManager[Any]:
        """Work inside is queued behind the steps in flight."""
        return nullcontext()

    def aside(self) -> AbstractContextManager[Any]:
        """Work inside does not wait for them."""
        return nullcontext()

    def host_buffer(self, num_bytes: int) -> torch.Tensor:
        """Memory that is copied to and from without waiting."""
        return torch.empty(num_bytes, dtype=torch.uint8, pin_memory=self.device.type == "cuda")

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
        options |= {"enable_fp_fusion": False, "launch_pdl": self.capability >= (9, 0)}
        if not self._is_compiling:
            kernel[grid](*arguments, **options)
        elif not triton.knobs.runtime.interpret:
            kernel.warmup(*arguments, grid=grid, **options)

    @contextmanager
    def compile_in_parallel(self) -> Iterator[None]:
        """Launches inside only compile their kernels, on all cores. An error is raised by the real launch."""
        self._is_compiling = True
        try:
            with (
                ThreadPoolExecutor(usable_cores()) as pool,
                triton.AsyncCompileMode(pool, ignore_errors=True),
            ):
                yield
        finally:
            self._is_compiling = False

    def record(self, work: Callable[[], None]) -> Callable[[], None]:
        """A quick way to do the same launches again."""
        return work

    def fence(self) -> Callable[[], None]:
        """A way to wait for all that is queued so far."""
        return lambda: None


class CudaContext(InterpreterContext):
    def __init__(self, index: int) -> None:
        about = torch.cuda.get_device_properties(index)
        self.model, self.capability = about.name, (about.major, about.minor)
        self.num_processors, self.device = about.multi_processor_count, torch.device("cuda", index)
        self.total_bytes = about.total_memory
        super().__init__()
        self._steps, self._copies = torch.cuda.Stream(self.device), torch.cuda.Stream(self.device)

    def free_bytes(self) -> int:
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(self.device)[0]

    def running(self) -> AbstractContextManager[Any]:
        return self._use_stream(self._steps)

    def aside(self) -> AbstractContextManager[Any]:
        return self._use_stream(self._copies)

    @contextmanager
    def _use_stream(self, stream: torch.cuda.Stream) -> Iterator[None]:
        # A thread's current device is GPU 0 by default, and switching streams would create a context there.
        with torch.cuda.device(self.device), torch.cuda.stream(stream):
            yield

    def record(self, work: Callable[[], None]) -> Callable[[], None]:
        graph = torch.cuda.CUDAGraph()
        # Relaxed, so that a trainer or another engine in this process may go on using the GPU.
        graph.capture_begin(capture_error_mode="relaxed")
        try:
            work()
        finally:
            graph.capture_end()
        return graph.replay

    def fence(self) -> Callable[[], None]:
        return self._steps.record_event().synchronize
