"""A request's body as it arrives: the limit on its size, and what becomes of the rest after a refusal."""

import asyncio
import contextlib

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import Message, Receive, Scope, Send

MAX_BODY_BYTES = 16 << 20
LINGER_SECONDS = 10


def _check_size(num_bytes: int) -> None:
    if num_bytes > MAX_BODY_BYTES:
        raise HTTPException(413, f"the body must not exceed {MAX_BODY_BYTES >> 20} MiB")


class Inflow:
    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._receive, self._send, headers = receive, send, Headers(scope=scope)
        self._declared, self._received = int(headers.get("content-length", 0)), 0
        self._has_more = self._declared > 0 or "transfer-encoding" in headers
        self._will_close = scope["http_version"] == "1.0" or "close" in headers.get("connection", "").lower()

    async def receive(self) -> Message:
        _check_size(self._declared)
        message = await self._next()
        _check_size(self._received)
        return message

    async def send(self, message: Message) -> None:
        """Closing on unread bytes resets a connection, and the client then never sees why it was refused."""
        is_last = message["type"] == "http.response.body" and not message.get("more_body")
        if is_last and self._has_more and self._will_close:
            await self._send({**message, "more_body": True})
            await self._discard_rest()
            message = {**message, "body": b""}
        await self._send(message)

    async def _next(self) -> Message:
        message = await self._receive()
        self._received += len(message.get("body", b""))
        self._has_more = message.get("more_body", False)
        return message

    async def _discard_rest(self) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(LINGER_SECONDS):
                while self._has_more:
                    await self._next()
