"""What the connections between workers, and those to stages, have in common."""

import socket
import time
from collections.abc import Callable


def listen(host: str, port: int = 0, backlog: int | None = None) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, port), family=family, backlog=backlog)


def url_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def read_exactly(connection: socket.socket, size: int, watch: Callable[[], None] = lambda: None) -> bytearray:
    """`watch` comes before each piece, and raises to give up. A socket's timeout restarts with each."""
    rest = memoryview(data := bytearray(size))
    while rest:
        watch()
        if not (count := connection.recv_into(rest)):
            raise ConnectionError("the connection was closed")
        rest = rest[count:]
    return data


def within(seconds: float, error: Exception) -> Callable[[], None]:
    """A watch that gives up on a peer who keeps a read going with a trickle."""
    deadline = time.monotonic() + seconds

    def watch() -> None:
        if time.monotonic() > deadline:
            raise error

    return watch
