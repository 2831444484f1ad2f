"""One generation request, from its submission to the last byte of its reply."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

from fastapi import Response
from starlette.types import Receive, Scope, Send

from samebits.client_json import Json
from samebits.engine.job import Job
from samebits.errors import QueueFullError, RequestError, without_message
from samebits.server.bodies import json_response
from samebits.server.output_monitor import WRITE_TIMEOUT_SECONDS, MonitoredOutput
from samebits.server.service import Service
from samebits.server.sse import (
    DONE,
    KEEP_ALIVE,
    await_disconnect,
    error_event,
    event,
    send_events,
    start_stream,
)
from samebits.server.writers import Writer

logger = logging.getLogger(__name__)

KEEP_ALIVE_SECONDS = 2
WRITE_BYTES = 1 << 16  # Bounds the buffer of a client that has fallen behind, and its turn on the loop.
# More threads would only contend for the GIL, each with a response and its copy in memory.
_encoders = ThreadPoolExecutor(2, "samebits-response")


class Generation(Response):
    """The reply to a generation request. The job runs for as long as the client is there."""

    def __init__(self, service: Service, writer: Writer, on_close: Callable[[], None]) -> None:
        super().__init__()
        self._service, self._writer, self._job = service, writer, writer.job
        self._on_close = on_close

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._respond(scope, receive, send)
        finally:
            self._on_close()

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._job.name, self._job.on_resume = scope["request_id"], self._service.engine.resume_job
        self._service.open(self._job)
        watcher = asyncio.create_task(self._abort_on_disconnect(receive))
        try:
            if self._writer.body.stream:
                await self._stream(send)
            else:
                response = await self._whole()
                watcher.cancel()  # The end of a response looks like a disconnect.
                await response(scope, receive, send)
        finally:
            watcher.cancel()
            self._service.close(self._job)
            _log(self._job, self._writer.usage())

    async def _abort_on_disconnect(self, receive: Receive) -> None:
        await await_disconnect(receive)
        self._service.engine.abort(self._job)
        for request in self._job.requests:
            if request.lease:  # Nobody has its handoff.
                self._service.engine.leases.revoke(request.lease.id)

    async def _whole(self) -> Response:
        job = self._job
        async with self._service.output_monitor.monitor_job(job):
            await job.wait_async(until_finished=True)
            if job.error:
                raise job.error
            return await asyncio.wrap_future(_encoders.submit(lambda: json_response(self._writer.whole())))

    async def _stream(self, send: Send) -> None:
        await start_stream(send)
        beats = asyncio.create_task(self._keep_alive(send))
        try:
            async with self._service.output_monitor.monitor_job(self._job) as output:
                await self._send_deltas(send, output)
            last_events = self._last_events()
        except Exception as error:
            self._service.engine.abort(self._job)
            self._job.deltas.clear()  # After a MemoryError, the event itself needs memory.
            cause = error if isinstance(error, QueueFullError | RequestError) else without_message(error)
            logger.error("Request %s failed in mid-stream\n%s", self._job.name, cause)
            last_events = error_event(error)
        finally:
            beats.cancel()
        with contextlib.suppress(TimeoutError):  # The server closes the connection of an incomplete response.
            async with asyncio.timeout(WRITE_TIMEOUT_SECONDS):
                await send_events(send, last_events, last=True)

    async def _keep_alive(self, send: Send) -> None:
        """Or a proxy would take a paused stream for a dead one."""
        while True:
            await asyncio.sleep(KEEP_ALIVE_SECONDS)
            if self._service.engine.is_holding:
                await send_events(send, KEEP_ALIVE)

    async def _send_deltas(self, send: Send, output: MonitoredOutput) -> None:
        job = self._job
        while not job.finished or job.deltas:
            await job.wait_async()
            if job.params.prompt_logprobs is not None and self._writer.has_unopened_choices:
                events = await asyncio.to_thread(self._render)
            else:
                events = self._render()
            output.write_started_at = time.monotonic()
            await send_events(send, events)
            output.write_started_at = None
            if len(events) >= WRITE_BYTES:
                await asyncio.sleep(0)

    def _render(self) -> bytes:
        events = bytearray()
        while len(events) < WRITE_BYTES and self._job.deltas and (delta := self._job.take_delta()):
            events += b"".join(map(event, self._writer.chunks(delta)))
        return bytes(events)

    def _last_events(self) -> bytes:
        if error := self._job.error:
            return error_event(error)
        body = self._writer.body
        wants_summary = body.stream_options.include_usage or body.return_perf_metrics
        return (event(self._writer.summary()) if wants_summary else b"") + DONE


def _log(job: Job, usage: Json) -> None:
    if not job.error:  # The engine has logged that.
        times = ", ".join(f"{name} {at:.3f} s" for name, at in asdict(job.timings).items() if at is not None)
        logger.info(
            "Request %s: %d tokens in, %d out; %s",
            job.name,
            usage["prompt_tokens"],
            usage["completion_tokens"],
            times,
        )
