"""Messages between the engine and a stage: MessagePack, with a length in front. Nothing is pickled."""

import contextlib
import select
import socket
import threading
from array import array
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np

from samebits.transfer.sockets import read_exactly

HEARTBEAT_SECONDS, SILENCE_SECONDS = 1, 4
_ARRAY, _NUMPY = range(2)


def _extend(value: Any) -> msgspec.msgpack.Ext:
    if isinstance(value, array):
        return msgspec.msgpack.Ext(_ARRAY, value.typecode.encode() + value.tobytes())
    return msgspec.msgpack.Ext(
        _NUMPY, encode([value.dtype.str, value.shape, np.ascontiguousarray(value).data])
    )


def _reduce(code: int, data: memoryview) -> Any:
    if code == _ARRAY:
        return array(chr(data[0]), bytes(data[1:]))
    dtype, shape, content = msgspec.msgpack.decode(data, type=tuple[str, list[int], bytearray])
    return np.frombuffer(content, dtype).reshape(shape)


def encode(message: Any) -> bytes:
    return msgspec.msgpack.encode(message, enc_hook=_extend)


class Channel:
    """Any thread may send, and one receives. A closed connection raises OSError."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket, self._sending = connection, threading.Lock()
        self._readable = select.poll()
        self._readable.register(connection, select.POLLIN)

    def send(self, *message: Any) -> None:
        body = encode(message)
        with self._sending:
            self._socket.sendall(len(body).to_bytes(8) + body)

    def receive(self, on_silence: Callable[[], None] = lambda: None) -> list[Any]:
        def await_bytes() -> None:  # A timeout on the socket would also cut a slow send short.
            while not self._readable.poll(1000 * SILENCE_SECONDS):
                on_silence()

        size = int.from_bytes(read_exactly(self._socket, 8, await_bytes))
        body = read_exactly(self._socket, size, await_bytes)
        message: list[Any] = msgspec.msgpack.decode(body, ext_hook=_reduce)
        return message

    def hang_up(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.hang_up()
        with self._sending:
            self._socket.close()
