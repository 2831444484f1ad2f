"""Serving a socket until a signal comes, and stopping without cutting a stream short."""

import asyncio
import gc
import logging
import signal
import socket
import time
from types import FrameType

import uvicorn
from starlette.types import ASGIApp

from samebits.server.served import Served
from samebits.transfer.sockets import url_of

logger = logging.getLogger(__name__)

KEEP_ALIVE_SECONDS = 75  # Longer than clients and proxies keep an idle connection, so they close it first.
FLUSH_SECONDS = 2  # For the last bytes to reach clients.


class Server(uvicorn.Server):
    def __init__(self, app: ASGIApp, service: Served, grace_seconds: float, title: str) -> None:
        config = uvicorn.Config(
            app,
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            date_header=False,  # It would need a timer, and an idle server has none.
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=FLUSH_SECONDS,
        )
        super().__init__(config)
        self._service, self._grace_seconds, self._title = service, grace_seconds, title
        self._signalled = asyncio.Event()

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        self._loop = asyncio.get_running_loop()
        await self._service.start()
        gc.freeze()  # Or every full collection walks all that was imported, and stalls the streams.
        for listener in sockets or ():
            logger.info("%s at %s", self._title, url_of(listener))
        await super().serve(sockets)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        # A second Ctrl-C ends the wait. SIGTERM often comes twice: to the group, and through make.
        if self._service.draining and sig == signal.SIGINT:
            self._grace_seconds = 0
        self._service.draining = True
        self._loop.call_soon_threadsafe(self._signalled.set)

    async def main_loop(self) -> None:
        """The port stays open while requests finish, so that /health can tell a balancer."""
        await self._signalled.wait()
        started = time.monotonic()
        logger.info("Stopping; %d requests have %g s to finish", self._service.num_open, self._grace_seconds)
        while self._service.num_open and time.monotonic() < started + self._grace_seconds:
            await asyncio.sleep(0.05)
        await self._service.stop()
