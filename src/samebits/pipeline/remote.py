"""The engine's side of one stage: calls whose answers come back as futures."""

import itertools
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

from samebits import errors
from samebits.backends.lending import Part
from samebits.errors import DeviceLostError
from samebits.pipeline.channel import SILENCE_SECONDS, Channel
from samebits.pipeline.placement import NodeShare

# While these import, compile or allocate, the stage may not get round to a heartbeat.
_SLOW = frozenset(("set_up", "room", "open", "commit", "release", "restore"))
SLOW_SECONDS = 300


class Placed(NamedTuple):
    """A stage's process, wherever it was started."""

    connection: socket.socket
    seat: tuple[int, int]
    cores: list[int]  # To keep to, if any.
    end: Callable[[], None]
    node_share: NodeShare | None = None  # Set on Ray.


class RemoteStage:
    def __init__(self, name: str, placed: Placed, on_loss: Callable[[DeviceLostError], None]) -> None:
        self._name, self._placed, self._on_loss = name, placed, on_loss
        self._channel, self._numbers = Channel(placed.connection), itertools.count()
        self._open: dict[int, tuple[str, Future[Any]]] = {}
        self._lock, self._loss, self._is_closing = threading.Lock(), "", False
        self._silent_seconds = 0
        self._receiver = threading.Thread(target=self._receive, name="samebits-stage", daemon=True)
        self._receiver.start()

    def submit(self, name: str, *arguments: Any) -> Future[Any]:
        future: Future[Any] = Future()
        with self._lock:
            if self._loss:
                future.set_exception(DeviceLostError(self._loss))
                return future
            self._open[number := next(self._numbers)] = name, future
        try:
            self._channel.send(number, name, *arguments)
        except OSError:
            self._channel.hang_up()  # The receiver then fails every open call.
        return future

    def release(self, part: Part, keep: bool) -> None:
        self.submit("release", part, keep).result()

    def restore(self, part: Part) -> None:
        self.submit("restore", part).result()

    def close(self) -> None:
        self._is_closing = True
        self._channel.hang_up()
        self._placed.end()
        self._receiver.join()
        self._channel.close()

    def _receive(self) -> None:
        try:
            while True:
                self._silent_seconds = 0
                if reply := self._channel.receive(self._check_silence):
                    self._settle(*reply)
        except Exception as error:  # Whatever it is, no further answer will be read.
            with self._lock:
                self._loss = f"{self._name} is lost: {error}"
        self._channel.hang_up()
        if not self._is_closing:
            self._on_loss(DeviceLostError(self._loss))
        for _, future in self._open.values():
            future.set_exception(DeviceLostError(self._loss))

    def _check_silence(self) -> None:
        with self._lock:
            is_slow = not _SLOW.isdisjoint(name for name, _ in self._open.values())
        self._silent_seconds += SILENCE_SECONDS
        if not is_slow or self._silent_seconds >= SLOW_SECONDS:
            raise TimeoutError(f"it has been silent for {self._silent_seconds} s")

    def _settle(self, number: int, kind: str | None, value: Any) -> None:
        with self._lock:
            name, future = self._open.pop(number)
        if kind is None:
            future.set_result(value)
        elif value is None:
            future.set_exception(errors.RequestError(f"in {self._name}, {name} failed with {kind}"))
        else:
            future.set_exception(getattr(errors, kind, errors.RequestError)(value))
