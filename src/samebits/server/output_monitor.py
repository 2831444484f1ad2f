"""Ends the responses that stall, or that hold too much unsent output together. It polls, to cost no token."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass

from samebits.engine.job import Job
from samebits.errors import QueueFullError, RequestError, SamebitsError

POLL_SECONDS = 0.5
WRITE_TIMEOUT_SECONDS = 600
BYTES_PER_TOKEN, BYTES_PER_ALTERNATIVE = 400, 8  # Approximately, before they are encoded.


@dataclass(eq=False)
class MonitoredOutput:
    job: Job
    timeout: asyncio.Timeout  # Expiring it interrupts the response.
    write_started_at: float | None = None  # None between writes.
    error: SamebitsError | None = None

    def estimate_bytes(self) -> int:
        token_bytes = BYTES_PER_TOKEN + BYTES_PER_ALTERNATIVE * (self.job.params.logprobs or 0)
        return self.job.count_held_tokens() * token_bytes


class OutputMonitor:
    """Only the event loop uses it."""

    def __init__(self, max_buffered_output_bytes: int) -> None:
        self._byte_limit = max_buffered_output_bytes
        self._outputs: set[MonitoredOutput] = set()
        self._timer: asyncio.TimerHandle | None = None

    @contextlib.asynccontextmanager
    async def monitor_job(self, job: Job) -> AsyncIterator[MonitoredOutput]:
        """If the job violates a limit, cancel the enclosed block and raise an error that names the limit."""
        output = MonitoredOutput(job, asyncio.timeout(None))
        self._outputs.add(output)
        self._timer = self._timer or asyncio.get_running_loop().call_later(POLL_SECONDS, self._poll_outputs)
        try:
            async with output.timeout:
                yield output
        except TimeoutError as error:
            raise output.error or error from None
        finally:
            self._outputs.discard(output)

    def _poll_outputs(self) -> None:
        loop, deadline = asyncio.get_running_loop(), time.monotonic() - WRITE_TIMEOUT_SECONDS
        self._timer = loop.call_later(POLL_SECONDS, self._poll_outputs) if self._outputs else None
        for output in list(self._outputs):
            if output.write_started_at is not None and output.write_started_at < deadline:
                message = f"the client has not read the stream for {WRITE_TIMEOUT_SECONDS} seconds"
                self._interrupt_output(output, RequestError(message))
        sizes = {output: output.estimate_bytes() for output in self._outputs}
        total_bytes = sum(sizes.values())
        while total_bytes > self._byte_limit:
            largest = max(sizes, key=sizes.__getitem__)
            message = (
                f"open requests hold {total_bytes} bytes of unsent output, {sizes[largest]} of them in this "
                f"one, which exceeds max_buffered_output_bytes={self._byte_limit}; try again later"
            )
            self._interrupt_output(largest, QueueFullError(message))
            total_bytes -= sizes.pop(largest)

    def _interrupt_output(self, output: MonitoredOutput, error: SamebitsError) -> None:
        self._outputs.remove(output)
        output.error = error
        output.timeout.reschedule(0)
