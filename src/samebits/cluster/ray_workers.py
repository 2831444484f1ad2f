"""Workers on a Ray cluster. An actor holds each one's room, and supervises it there as a local worker."""

import contextlib
import logging
import os
import queue
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from samebits.backends.device import ALONE
from samebits.cluster.local_worker import LocalWorker
from samebits.cluster.supervisor import StartWorker, divide_defaults
from samebits.config import Settings
from samebits.errors import StartupError
from samebits.pipeline.placement import NodeShare
from samebits.pipeline.ray_cluster import Actor, Reservation, join_cluster, node_address

logger = logging.getLogger(__name__)

KEY_VARIABLE = "SAMEBITS_CLUSTER_KEY"
LOG_DELAY_SECONDS = 2


class SamebitsWorker(LocalWorker):
    """The actor. Its name is what Ray's tools and `ps` show."""

    def __init__(
        self, orders: dict[str, Any], cluster_key: str, working_directory: str, share: NodeShare
    ) -> None:
        os.environ[KEY_VARIABLE] = cluster_key
        with contextlib.suppress(OSError):  # Relative paths then work where a file system is shared.
            os.chdir(working_directory)
        host = node_address()
        if transfers := orders["settings"].get("cache_transceiver_config"):
            transfers.setdefault("host", host)
        values = divide_defaults(orders["settings"], share.count_cores(), share.process_count)
        super().__init__(orders | {"settings": values, "cores": [], "seat": ALONE, "is_exposed": True}, host)
        self._exits: queue.SimpleQueue[str] = queue.SimpleQueue()
        self.on_exit = self._exits.put

    def address(self) -> str:
        return self.url

    def await_exit(self) -> None:
        self._exits.get()


class RayWorker:
    """The router's side of that actor."""

    def __init__(self, actor: Actor) -> None:
        self._actor, self._is_stopping, self.url = actor, False, ""
        self.on_exit: Callable[[str], None] = lambda _: None

    def await_ready(self) -> None:
        try:
            self.url = self._actor.call("address")
            self._actor.call("await_ready")
        except (ConnectionError, StartupError) as error:
            # The worker has printed the cause, which Ray forwards a little later.
            time.sleep(LOG_DELAY_SECONDS)
            raise StartupError(str(error)) from None
        threading.Thread(target=self._pass_exits_on, daemon=True).start()

    def ask_to_stop(self) -> None:
        self._is_stopping = True
        with contextlib.suppress(ConnectionError):
            self._actor.call("ask_to_stop")

    def await_stop(self) -> None:
        with contextlib.suppress(ConnectionError):
            self._actor.call("await_stop")

    def _pass_exits_on(self) -> None:
        with contextlib.suppress(ConnectionError):
            while True:
                self._actor.call("await_exit")
                self.on_exit(self.url)
        if not self._is_stopping:
            logger.error("Worker %s has lost its Ray actor or node, and is not replaced", self.url)
            self.on_exit(self.url)


@contextlib.contextmanager
def ray_starter(count: int, settings: Settings) -> Iterator[StartWorker]:
    """A worker's stages stay on its node."""
    join_cluster()
    # Other machines lack this one's key file. The router, too, reads the key from the environment.
    key = os.environ[KEY_VARIABLE] = os.environ.get(KEY_VARIABLE) or secrets.token_hex(32)
    reservation = Reservation("worker", count, settings, settings.pipeline_parallel_size, "SPREAD")
    with contextlib.closing(reservation):
        yield lambda index, orders: RayWorker(
            reservation.place(index, SamebitsWorker, orders, key, os.getcwd(), reservation.shares[index])
        )
