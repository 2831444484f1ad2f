"""One worker as a process of this machine: it is started, watched, restarted and stopped."""

import contextlib
import logging
import math
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from http.client import HTTPConnection, HTTPException
from typing import Any

import msgspec

from samebits.errors import StartupError
from samebits.transfer.sockets import listen, url_of

logger = logging.getLogger(__name__)

STOP_SECONDS = 10
PROBE_SECONDS, UNWELL_SECONDS = 1, 30
MAX_BACKOFF_SECONDS = 30
RELOAD_SECONDS = 600  # The least patience with a restart.


class LocalWorker:
    """It reads its orders from a pipe and exits when that closes, so it cannot outlive this process."""

    def __init__(self, orders: dict[str, Any], host: str = "127.0.0.1") -> None:
        # The port is kept here, and so stays the same across restarts.
        self._listener = listen(host, backlog=4096)
        self.url = url_of(self._listener)
        self._orders = orders | {"listener": self._listener.fileno()}
        self.on_exit: Callable[[str], None] = lambda _: None
        self._load_seconds = 0.0
        self._stopping = threading.Event()
        self._launching = threading.Lock()
        self._launch()

    def await_ready(self) -> None:
        started = time.monotonic()
        if not self._await_health(math.inf):
            raise StartupError("a worker did not start")
        self._load_seconds = time.monotonic() - started
        threading.Thread(target=self._keep_alive, daemon=True).start()

    def ask_to_stop(self) -> None:
        with self._launching:
            self._stopping.set()
            self._process.terminate()

    def await_stop(self) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(STOP_SECONDS)
        self._process.kill()

    def _launch(self) -> None:
        command = [sys.executable, "-P", "-m", "samebits", "worker"]
        # In a group of its own, so that Ctrl-C reaches only the router, which drains first. And should
        # this process die, the kernel ends such a group even if it is stopped.
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, pass_fds=[self._listener.fileno()], process_group=0, bufsize=0
        )
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(msgspec.json.encode(self._orders) + b"\n")

    def _is_well(self, timeout: float) -> bool:
        # Not urllib, whose opener loads every root certificate, and would follow a proxy.
        connection = HTTPConnection(self.url.removeprefix("http://"), timeout=timeout)
        with contextlib.suppress(OSError, HTTPException), contextlib.closing(connection):
            connection.request("GET", "/health")
            if connection.getresponse().status == 200:
                return True
            self._process.terminate()  # Its engine has failed, or has lost a stage, for good.
        return False

    def _await_health(self, seconds: float) -> bool:
        """False if it ends first, or the time is up."""
        deadline = time.monotonic() + seconds
        while self._process.poll() is None and time.monotonic() < deadline:
            if self._is_well(0.2):
                return True
            time.sleep(0.02)
        return False

    def _await_end(self) -> int:
        """A worker that stays frozen is ended from here."""
        self._await_health(max(10 * self._load_seconds, RELOAD_SECONDS))
        last_well = time.monotonic()
        while True:
            with contextlib.suppress(subprocess.TimeoutExpired):
                return self._process.wait(PROBE_SECONDS)
            if self._is_well(PROBE_SECONDS):
                last_well = time.monotonic()
            elif time.monotonic() - last_well > UNWELL_SECONDS:
                self._process.kill()

    def _keep_alive(self) -> None:
        backoff = 0.0
        while True:
            started = time.monotonic()
            status = self._await_end()
            if not self._stopping.is_set():
                self.on_exit(self.url)
            backoff = min(2 * backoff + 0.1, MAX_BACKOFF_SECONDS) if time.monotonic() - started < 10 else 0
            if self._stopping.wait(backoff):
                return
            logger.warning("Worker %s ended with status %d, and is started again", self.url, status)
            with self._launching:
                if not self._stopping.is_set():
                    self._launch()
