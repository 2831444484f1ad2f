"""One model as the routes see it, and which requests it takes."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from prometheus_client import Metric

from samebits.engine.controls import Controls
from samebits.engine.engine import Engine
from samebits.engine.intake import make_job
from samebits.engine.job import Job
from samebits.engine.model_info import ModelInfo
from samebits.engine.prompts import Prompt
from samebits.errors import EngineStoppedError, InvalidRequestError, QueueFullError, renaming
from samebits.server.controls import Control
from samebits.server.metrics import Metrics
from samebits.server.output_monitor import OutputMonitor
from samebits.server.protocol import GenerationRequest

NUM_READERS, NUM_COMPILERS = 32, 4


class Service:
    def __init__(self, engine: Engine, model: ModelInfo, controls: Controls, name: str) -> None:
        self.engine, self.model, self.controls, self.name = engine, model, controls, name
        self.metrics = Metrics(engine.stats, model.exchange)
        self.registry = self.metrics.registry
        self.output_monitor = OutputMonitor(model.settings.max_buffered_output_bytes)
        self.created = int(time.time())
        self.has_api_key = False
        self.draining = False
        self.num_open = self.num_controls = 0
        self._queued: set[Job] = set()
        self._readers = ThreadPoolExecutor(NUM_READERS, "samebits-intake")
        self._compilers = ThreadPoolExecutor(NUM_COMPILERS, "samebits-grammar")
        self._controller = ThreadPoolExecutor(1, "samebits-control")

    async def start(self) -> None:
        """The engine is running already."""

    async def stop(self) -> None:
        await asyncio.to_thread(self.engine.shutdown)

    def check_ready(self) -> None:
        if self.draining or self.engine.stopped:
            raise EngineStoppedError(self.engine.stopped or "the server is shutting down")

    async def control(self, control: Control) -> dict[str, Any]:
        def carry_out() -> dict[str, Any]:
            control.apply(self.controls)
            return {"status": "ok", **self.controls.state()}

        self.num_controls += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(self._controller, carry_out)
        finally:
            self.num_controls -= 1

    async def engine_metrics(self) -> list[list[Metric]]:
        return [list(self.registry.collect())]

    def check_model(self, name: str | None) -> None:
        if name not in (None, self.name):
            raise InvalidRequestError(f"model: this server has only {self.name}", "model", "model_not_found")

    async def prepare(self, body: GenerationRequest, prompts: list[Prompt]) -> Job:
        """Off the event loop. Grammars have threads of their own, so costly ones hold up no plain request."""
        threads = self._compilers if body.is_guided else self._readers
        return await asyncio.get_running_loop().run_in_executor(threads, self._make_job, body, prompts)

    async def read[Body, Result](self, work: Callable[[Body, Service], Result], body: Body) -> Result:
        """On the intake's threads, since the event loop's few are needed to write replies."""
        return await asyncio.get_running_loop().run_in_executor(self._readers, work, body, self)

    def _make_job(self, body: GenerationRequest, prompts: list[Prompt]) -> Job:
        self.check_model(body.model)
        self._check_room()  # Before tokenizing too, so that overload is cheap to turn away.
        params = body.sampling_params(self.model.sampling_defaults)
        with renaming(guided_decoding=body.format_field, prompt=body.prompt_field):
            job = make_job(self.model, prompts, params, body, body.stream)
        if body.stream and job.requests[0].lease:
            raise InvalidRequestError("stream: a context_only request cannot be streamed", "stream")
        return job

    def open(self, job: Job) -> None:
        self._check_room()
        job.on_start = self._queued.discard
        self._queued.add(job)
        self.engine.submit(job)
        self.num_open += 1

    def close(self, job: Job) -> None:
        self.num_open -= 1
        self._queued.discard(job)
        self.engine.abort(job)
        self.metrics.observe(job)

    def _check_room(self) -> None:
        self.check_ready()
        if len(self._queued) >= (limit := self.model.settings.max_queued_requests):
            self.metrics.refused.inc()
            raise QueueFullError(
                f"{limit} requests are already waiting (max_queued_requests); try again later"
            )
