"""The router takes each control to every worker, and brings one that has missed any up to date."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from fastapi import Response
from fastapi.responses import JSONResponse

from samebits.client_json import Json
from samebits.cluster.history import History, without_waiting
from samebits.cluster.workers import WORKER_FAULTS, Worker, WorkerGroup
from samebits.errors import EngineStoppedError
from samebits.server.controls import Control, ResumeMemory, Update

RETRY_SECONDS = 5


class Answer(NamedTuple):
    status: int
    content: Json

    @property
    def problem(self) -> str | None:
        return None if self.status == 200 else str(self.content.get("error", {}).get("message", self.status))


type Post = Callable[[Worker, Control], Awaitable[Answer]]
type Admit = Callable[[Worker], Awaitable[object]]


class FleetControls:
    """One generation worker goes first. If it refuses, nothing has changed; if not, the rest must follow."""

    def __init__(self, post: Post, admit: Admit, prefill: WorkerGroup, decode: WorkerGroup) -> None:
        self._post, self._admit, self._prefill, self._decode = post, admit, prefill, decode
        self.history = History()
        self._turn = asyncio.Lock()
        self._num_begun = self._num_ended = 0
        self._catching_up: set[Worker] = set()
        self._agreed = asyncio.Event()
        self._agreed.set()
        self._retry_at: dict[Worker, float] = {}

    async def carry_out(self, control: Control) -> Response:
        async with self._turn:
            self._num_begun += 1
            if isinstance(control, Update):
                self._agreed.clear()
                # Counted here, since a worker that has restarted would count from 0 again.
                if control.weight_version is None and self.history.last_number is not None:
                    control.weight_version = self.history.last_number + 1
            try:
                leader, answer = await self._lead(control)
                if answer.problem:
                    return JSONResponse(answer.content, answer.status)
                await self._spread(control, leader, answer.content)
                await self._restore(leader)
                return JSONResponse(self.history.state)
            finally:
                self._num_ended += 1
                self._agreed.set()

    async def until_agreed(self) -> None:
        """A request that changes workers in mid-update waits, or it might go back to the old weights."""
        await self._agreed.wait()

    def watch(self, worker: Worker) -> Callable[[], bool]:
        """A way to ask, later, whether a control may have reached the worker since this call."""
        num_ended, was_catching_up = self._num_ended, worker in self._catching_up
        return lambda: was_catching_up or self._num_begun != num_ended

    async def catch_up(self, worker: Worker) -> None:
        if worker in self._catching_up or time.monotonic() < self._retry_at.get(worker, 0):
            return
        self._retry_at[worker] = time.monotonic() + RETRY_SECONDS
        self._catching_up.add(worker)
        try:
            async with self._turn:
                await self._restore(worker)
        finally:
            self._catching_up.discard(worker)

    async def _restore(self, worker: Worker) -> None:
        """Back into service within one turn, or the next control would pass it over again."""
        if not worker.problem:
            return
        worker.give_up(worker.problem)  # Its answers would go through old weights.
        with contextlib.suppress(*WORKER_FAULTS):
            if problem := await self._replay(worker):
                worker.report(f"it cannot be brought up to date: {problem}")
            else:
                await self._admit(worker)

    async def _replay(self, worker: Worker) -> str | None:
        answer = await self._post(worker, ResumeMemory(tags=[]))  # It changes nothing, and gives the state.
        for control in () if answer.problem else self.history.steps_from(answer.content):
            if (answer := await self._post(worker, control)).problem:
                break
        if not answer.problem and self.history.is_behind(answer.content):
            return "the folder of an update has changed; send a whole one"
        return answer.problem

    async def _lead(self, control: Control) -> tuple[Worker, Answer]:
        # One that is out of service may still take a whole update, which may be what it is waiting for.
        is_whole, refusal = isinstance(control, Update) and not control.partial, None
        for worker in sorted(self._decode.workers, key=lambda worker: bool(worker.problem)):
            if worker.problem and not is_whole:
                continue
            try:
                answer = await self._post(worker, control)
            except WORKER_FAULTS:
                self.history.add_unanswered()
                continue
            if not (answer.problem and worker.problem):  # Or the refusal may be its own fault.
                return worker, answer
            refusal = refusal or (worker, answer)
        if refusal:
            return refusal
        raise EngineStoppedError("no generation worker is ready")

    async def _spread(self, control: Control, leader: Worker, state: Json) -> None:
        if isinstance(control, Update):
            control.weight_version = state["weight_version"]
        self.history.add(control, state)
        leader.note_weights(state)
        self._retry_at.clear()
        # Draining, a prefill worker could wait for blocks that it holds for a decoder which has stopped.
        orders = dict.fromkeys(self._prefill.watched(), without_waiting(control))
        orders |= dict.fromkeys(self._decode.watched(), control)
        await asyncio.gather(*(self._follow(*order) for order in orders.items() if order[0] is not leader))

    async def _follow(self, worker: Worker, control: Control) -> None:
        """The requests of a worker that does not follow move to those that have."""
        if worker.problem:
            worker.give_up(worker.problem)
            return
        problem: Any = "it cannot be reached"
        with contextlib.suppress(*WORKER_FAULTS):
            answer = await self._post(worker, control)
            problem = answer.problem or (
                self.history.is_behind(answer.content) and "it has ended up in another state"
            )
        if problem:
            worker.give_up(f"it has missed {control.path}: {problem}")
        else:
            worker.note_weights(answer.content)
