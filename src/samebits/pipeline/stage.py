"""A stage's side: it carries out the engine's calls until the connection closes."""

import contextlib
import os
import socket
import threading
import time
from array import array
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import msgspec
import numpy as np

from samebits.backends.device import Room, Seat, StageRunner
from samebits.backends.program import Weight
from samebits.config import Settings
from samebits.core.geometry import Geometry
from samebits.devices import open_device, with_device_defaults
from samebits.errors import SamebitsError
from samebits.pipeline import wire
from samebits.pipeline.channel import HEARTBEAT_SECONDS, Channel
from samebits.pipeline.placement import NodeShare

# These go on beside a step. All other calls take turns, in the order in which they came.
_AT_ONCE, _STAGING = ("read_block", "write_block"), ("stage", "seal")
_PLAIN = ("read_block", "write_block", "begin", "seal", "commit", "discard", "release", "restore")


class Stage:
    """Its public methods are the calls that need their arguments rebuilt."""

    runner: StageRunner

    def set_up(
        self, settings: dict[str, Any], seat: list[int], cores: list[int], node_share: list[int] | None
    ) -> list[Any]:
        if cores:
            os.sched_setaffinity(0, cores)
        if node_share:  # Only the stages on this node divide its cores and memory.
            share = NodeShare(*node_share)
            settings.setdefault("num_threads", share.count_cores())
            settings |= {"pipeline_parallel_size": share.process_count, "pp_partition": None}
        self._device = open_device(with_device_defaults(Settings.parse(settings)), Seat(*seat))
        return [self._device.numerics, self._device.rows_per_pass]

    def room(self, programs: list[Any]) -> Room:
        return self._device.room(list(map(wire.to_program, programs)))

    def open(self, program: list[Any], geometry: dict[str, Any]) -> None:
        self.runner = self._device.open(wire.to_program(program), msgspec.convert(geometry, Geometry))

    def stage(self, weight: dict[str, Any], start: int, rows: np.ndarray) -> None:
        self.runner.stage(msgspec.convert(weight, Weight), start, rows)

    def run_stage(self, plan: dict[str, Any], residual: np.ndarray | None) -> Any:
        return self.runner.run_stage(wire.to_plan(plan), residual)

    def redraw(self, read: list[Any], history: array[int], raw: np.ndarray, edited: np.ndarray) -> Any:
        return self.runner.redraw(wire.to_read(read), history, raw, edited)


def serve_stage(connection: socket.socket) -> None:
    """The process should end when this returns, without waiting for its threads."""
    channel, stage = Channel(connection), Stage()
    in_turn, beside = ThreadPoolExecutor(1), ThreadPoolExecutor(1)

    def answer(number: int, name: str, *arguments: Any) -> None:
        try:
            reply: tuple[Any, Any] = (
                None,
                getattr(stage.runner if name in _PLAIN else stage, name)(*arguments),
            )
        except Exception as error:  # The message of a bug may quote a token.
            reply = (type(error).__name__, str(error) if isinstance(error, SamebitsError) else None)
        try:
            channel.send(number, *reply)
        except Exception:  # The engine would wait for this answer for ever.
            channel.hang_up()

    threading.Thread(target=_beat, args=[channel], daemon=True).start()
    with contextlib.suppress(OSError):
        while call := channel.receive():
            if call[1] in _AT_ONCE:
                answer(*call)
            else:
                (beside if call[1] in _STAGING else in_turn).submit(answer, *call)


def _beat(channel: Channel) -> None:
    with contextlib.suppress(OSError):
        while True:
            time.sleep(HEARTBEAT_SECONDS)
            channel.send()
