"""Server-sent events over plain ASGI."""

from typing import Any

import msgspec
from starlette.types import Receive, Send

from samebits.server.failures import describe

DONE = b"data: [DONE]\n\n"
KEEP_ALIVE = b": waiting\n\n"  # A comment, which clients pass over.
_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx holds the events back.
]


def event(chunk: dict[str, Any]) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(chunk)


def error_event(error: Exception) -> bytes:
    """Clients would take a stream that merely ends for a complete answer."""
    return b"data: %b\n\n" % bytes(describe(error).body)


async def start_stream(send: Send) -> None:
    await send({"type": "http.response.start", "status": 200, "headers": _HEADERS})


async def send_events(send: Send, events: bytes, last: bool = False) -> None:
    await send({"type": "http.response.body", "body": events, "more_body": not last})


async def await_disconnect(receive: Receive) -> None:
    """A failed write would not do: a request that is queued, or not streamed, writes nothing."""
    while (await receive())["type"] != "http.disconnect":
        pass
