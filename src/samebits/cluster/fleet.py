"""All the workers behind a router: which there are, and calls to them."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Callable, Collection, Coroutine
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any

import aiohttp
import msgspec
from fastapi import Response
from prometheus_client import CollectorRegistry, Counter, Gauge, Metric
from prometheus_client.parser import text_string_to_metric_families

from samebits.cluster.config import RouterConfig
from samebits.cluster.controls import Answer, FleetControls
from samebits.cluster.health import Inspector, Role
from samebits.cluster.workers import WORKER_FAULTS, Worker, WorkerGroup
from samebits.errors import EngineStoppedError, StartupError
from samebits.server.controls import Control
from samebits.server.gate import INSTANCE_HEADER
from samebits.transfer.cluster_key import ClusterKey


class Reply:
    """A worker's answer, whose reads end if that worker is given up."""

    def __init__(self, worker: Worker, response: aiohttp.ClientResponse, losses_before: int) -> None:
        self._worker, self._response, self._losses_before = worker, response, losses_before
        self.status, self.headers = response.status, response.headers

    async def read(self) -> bytes:
        async with self._worker.awaited(self._losses_before):
            return await self._response.read()

    async def read_some(self) -> bytes:
        async with self._worker.awaited(self._losses_before):
            return await self._response.content.readany()


class Fleet:
    def __init__(self, config: RouterConfig, key: ClusterKey, has_api_key: bool) -> None:
        self.prefill, self.decode = WorkerGroup(), WorkerGroup()
        self.configure(config)
        self.draining = self.stopped = False
        self.num_open = 0
        self.on_start: Callable[[], None] = lambda: None
        self._key, self._has_api_key = key, has_api_key
        self.controls = FleetControls(
            self._post_control, partial(self._check, has_turn=True), self.prefill, self.decode
        )
        self._tasks: set[asyncio.Task[None]] = set()

        self.registry = registry = CollectorRegistry()
        self.requests = Counter("samebits_router_requests", "Generation requests received", registry=registry)
        self.failovers = Counter(
            "samebits_failovers", "Times that a request moved to another worker", registry=registry
        )
        self.handoffs = Counter(
            "samebits_handoffs", "Requests that a prefill worker served", registry=registry
        )
        healthy = Gauge("samebits_workers_healthy", "Workers that take requests", registry=registry)
        healthy.set_function(lambda: len(self.prefill.ready()) + len(self.decode.ready()))

    @property
    def workers(self) -> list[Worker]:
        return self.prefill.workers + self.decode.workers

    @property
    def _watched(self) -> list[Worker]:
        return self.prefill.watched() + self.decode.watched()

    def configure(self, config: RouterConfig) -> None:
        self.config = config
        self.prefill.configure(config.context_servers)
        self.decode.configure(config.generation_servers)

    async def start(self) -> None:
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(),  # Health checks, not silence, tell that a worker has frozen.
            headers={"Authorization": f"Bearer {self._key.bearer}", "Content-Type": "application/json"},
        )
        self._inspector = Inspector(self._session, self._has_api_key, self.controls, self.spawn)
        self.on_start()
        for worker in self.workers:
            if mismatch := await self._check(worker):
                await self._session.close()
                raise StartupError(f"worker {worker.url} {mismatch}")
        self.spawn(self._watch())

    async def stop(self) -> None:
        self.stopped = True
        for worker in self._watched:
            worker.problem = "the router is stopping"
            worker.give_up(worker.problem)
        for task in self._tasks:
            task.cancel()
        await self._session.close()

    def give_up_from_thread(self, loop: asyncio.AbstractEventLoop, url: str) -> None:
        for worker in self.workers:
            if worker.url == url and not self.stopped:
                loop.call_soon_threadsafe(worker.give_up, "its process has ended")

    def check_ready(self) -> None:
        if self.draining:
            raise EngineStoppedError("the router is shutting down")

    async def control(self, control: Control) -> Response:
        return await self.controls.carry_out(control)

    async def _post_control(self, worker: Worker, control: Control) -> Answer:
        body = json.dumps(control.model_dump()).encode()  # msgspec cannot write half of a surrogate pair.
        async with self.call(worker, control.path, body, "control") as reply:
            return Answer(reply.status, msgspec.json.decode(await reply.read(), type=dict[str, Any]))

    async def engine_metrics(self) -> list[list[Metric]]:
        return await asyncio.gather(*map(self._scrape, self.workers))

    async def _scrape(self, worker: Worker) -> list[Metric]:
        if not worker.problem:
            with suppress(*WORKER_FAULTS):
                async with self.call(worker, "/metrics", None, "playground") as reply:
                    if reply.status == 200:
                        return list(text_string_to_metric_families((await reply.read()).decode()))
        return []

    def spawn(self, work: Coroutine[Any, Any, Any]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def pick_decoder(self, hashes: list[int], avoid: Collection[Worker] = ()) -> Worker:
        """If none is ready, one may be restarting, so wait a little. A pause stops that clock."""
        deadline = time.monotonic() + self.config.health_timeout
        while not (worker := self.decode.pick(hashes, avoid) or self.decode.pick(hashes)):
            if self.controls.history.is_paused:
                deadline = time.monotonic() + self.config.health_timeout
            if self.stopped or time.monotonic() > deadline:
                raise EngineStoppedError(
                    "the router has shut down" if self.stopped else "no generation worker is ready"
                )
            await asyncio.sleep(0.02)
        return worker

    @asynccontextmanager
    async def call(
        self, worker: Worker, path: str, body: bytes | None, request_id: str
    ) -> AsyncIterator[Reply]:
        """A GET if there is no body. Leaving early closes the connection, which aborts the request."""
        losses, method = worker.num_losses, "GET" if body is None else "POST"
        worker.num_open += 1
        try:
            async with worker.awaited(losses):
                options: dict[str, Any] = {
                    "data": body,
                    "headers": {"X-Request-Id": request_id, INSTANCE_HEADER: worker.instance or ""},
                    "allow_redirects": False,
                }
                response = await self._session.request(method, worker.url + path, **options)
            async with response:
                if response.status == 503:
                    worker.report(worker.problem or "it is stopping, or has restarted")
                    raise ConnectionRefusedError
                yield Reply(worker, response, losses)
        except WORKER_FAULTS:
            worker.report(worker.problem or "a request to it failed")  # Until its next health check.
            raise
        finally:
            worker.num_open -= 1

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(self.config.health_interval)
            for worker in set(self._watched) - self._inspector.busy_with:
                self.spawn(self._check(worker))

    async def _check(self, worker: Worker, has_turn: bool = False) -> str | None:
        role = Role(worker in self.decode.watched(), transfers=bool(self.prefill.workers), peers=self.workers)
        return await self._inspector.check(worker, role, self.config.health_timeout, has_turn)
