"""Several stages as one runner. Each plan passes through them in turn, and none overtakes another."""

from array import array
from collections import deque
from concurrent.futures import Future
from typing import Any

import msgspec
import numpy as np

from samebits.backends.lending import Part, release_all, restore_all
from samebits.backends.program import Weight
from samebits.core.plan import BlockData, Plan, Read, Token, Weights
from samebits.pipeline import wire
from samebits.pipeline.channel import encode
from samebits.pipeline.partition import StageProgram
from samebits.pipeline.remote import RemoteStage


class PipelineRunner:
    """Its blocks read as one process's do, so KV moves among workers with any number of stages."""

    def __init__(
        self, stages: list[RemoteStage], parts: list[StageProgram], num_slots: int, slot_bytes: int
    ) -> None:
        self._stages, self._parts = stages, parts
        self._num_slots, self._slot_bytes = num_slots, slot_bytes
        self._weights = [set(part.program.weights()) for part in parts]
        self._in_flight: deque[tuple[Weights, Future[Any]]] = deque()

    def launch(self, plan: Plan) -> None:
        encoded, outcome = msgspec.Raw(encode(plan)), Future[Any]()

        def run(index: int, residual: np.ndarray | None) -> None:
            self._stages[index].submit("run_stage", encoded, residual).add_done_callback(
                lambda done: pass_on(index + 1, done)
            )

        def pass_on(index: int, done: Future[Any]) -> None:
            if error := done.exception():
                outcome.set_exception(error)
            elif index == len(self._stages):
                outcome.set_result(done.result())
            else:
                run(index, done.result())

        self._in_flight.append((plan.weights, outcome))
        run(0, None)

    def collect(self) -> list[Token]:
        weights, outcome = self._in_flight.popleft()
        return [wire.to_token(fields, weights) for fields in outcome.result()]

    def redraw(self, read: Read, history: array[int], raw: np.ndarray, edited: np.ndarray) -> Token:
        return wire.to_token(
            self._stages[-1].submit("redraw", read, history, raw, edited).result(), Weights()
        )

    def read_block(self, block: int, group: int) -> bytes:
        whole = bytearray(self._num_slots * self._slot_bytes)
        for part, piece in zip(self._parts, self._on_all("read_block", block, group), strict=True):
            span = self._bytes_of(part, group)
            whole[span] = piece[: span.stop - span.start]
        return bytes(whole)

    def write_block(self, block: int, group: int, data: BlockData) -> None:
        calls = []
        for stage, part in zip(self._stages, self._parts, strict=True):
            size = part.program.kv_groups().num_slots * self._slot_bytes
            piece = bytes(data[self._bytes_of(part, group)]).ljust(size, b"\0")
            calls.append(stage.submit("write_block", block, group, piece))
        for call in calls:
            call.result()

    def begin(self, is_partial: bool) -> None:
        self._on_all("begin", is_partial)

    def stage(self, weight: Weight, start: int, rows: np.ndarray) -> None:
        for stage, weights in zip(self._stages, self._weights, strict=True):
            if weight in weights:
                stage.submit("stage", weight, start, rows).result()

    def seal(self) -> None:
        self._on_all("seal")

    def commit(self) -> None:
        self._on_all("commit")

    def discard(self) -> None:
        self._on_all("discard")

    def release(self, part: Part, keep: bool) -> None:
        release_all(self._stages, part, keep)

    def restore(self, part: Part) -> None:
        restore_all(self._stages, part)

    def close(self) -> None:
        for stage in self._stages:
            stage.close()

    def _bytes_of(self, part: StageProgram, group: int) -> slice:
        return slice(part.slots[group].start * self._slot_bytes, part.slots[group].stop * self._slot_bytes)

    def _on_all(self, *call: Any) -> list[Any]:
        return [future.result() for future in [stage.submit(*call) for stage in self._stages]]
