"""The disk tier. A thread of its own does all the I/O, and whatever goes wrong is only a miss."""

import itertools
import logging
import queue
import sqlite3
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from samebits.core.fetch import Fetch
from samebits.tiers import encoding
from samebits.tiers.database import PAGE_BYTES, Database, private_file, smallest_size
from samebits.tiers.delivery import Delivery

logger = logging.getLogger(__name__)

MAX_UNWRITTEN_BYTES = 128 << 20  # Past this the disk is not keeping up, and blocks are dropped.
_READ, _WRITE, _CLOSE = range(3)  # In order of urgency.
_DAMAGED = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


class DiskTier:
    def __init__(self, path: Path, max_bytes: int, fingerprint: str) -> None:
        self._path, self._max_bytes, self.fingerprint = path, max_bytes, fingerprint
        self._database: Database | None = None
        self._unwritten: dict[bytes, bytes] = {}
        self._warned: set[str] = set()
        self._tasks: queue.PriorityQueue[tuple[int, int, Callable[[], None]]] = queue.PriorityQueue()
        self._order = itertools.count()
        self._submit(_READ, self._look_around)
        self._thread = threading.Thread(target=self._run, name="samebits-disk", daemon=True)
        self._thread.start()

    def capacity(self, block_bytes: int) -> int:
        return (self._max_bytes - smallest_size(block_bytes)) // (block_bytes * 101 // 100 + PAGE_BYTES) + 1

    def has_room_for(self, num_bytes: int) -> bool:
        return len(self._unwritten) * num_bytes < MAX_UNWRITTEN_BYTES

    def store(self, key: bytes, data: bytes) -> None:
        if self.has_room_for(len(data)) and key not in self._unwritten:
            self._unwritten[key] = data
            self._submit(_WRITE, partial(self._write, key, self.fingerprint))

    def load(self, fetch: Fetch, elsewhere: Collection[bytes], delivery: Delivery) -> None:
        """Deliver the blocks that are worth adding to those found `elsewhere`."""
        self._submit(_READ, partial(self._load, fetch, elsewhere, delivery))

    def clear(self) -> None:
        """Drop the blocks of the present fingerprint, before any later read."""
        self._unwritten.clear()
        self._submit(_READ, partial(self._delete_all, self.fingerprint))

    def renew(self, keys: list[bytes]) -> None:
        """Mark blocks as used, the first one last, so that a prefix outlives what follows it."""
        if keys:
            self._submit(_WRITE, partial(self._touch, keys[::-1]))

    def close(self, deadline: float) -> None:
        """Finish the writes, but wait for a slow disk only until the deadline."""
        self._submit(_CLOSE, self._disconnect)
        self._thread.join(deadline - time.monotonic())

    def warn(self, kind: str, problem: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            logger.warning(
                "The disk KV cache at %s %s. What it cannot give is recomputed.", self._path, problem
            )

    def _submit(self, urgency: int, task: Callable[[], None]) -> None:
        self._tasks.put((urgency, next(self._order), task))

    def _run(self) -> None:
        urgency = _READ
        while urgency != _CLOSE:
            urgency, _, task = self._tasks.get()
            task()

    def _look_around(self) -> None:
        with self._tolerating_faults():
            if self._connect().has_other_fingerprints(self.fingerprint):
                self.warn("fingerprint", "holds blocks of another fingerprint, which share its space")

    def _delete_all(self, fingerprint: str) -> None:
        with self._tolerating_faults():
            self._connect().delete_all(fingerprint)

    def _write(self, key: bytes, fingerprint: str) -> None:
        if (data := self._unwritten.get(key)) is None:  # It has been cleared meanwhile.
            return
        with self._tolerating_faults():
            database = self._connect()
            if database.has(key):
                database.touch([key])
            else:
                database.write(key, encoding.encode(key, data), fingerprint)
        self._unwritten.pop(key, None)

    def _load(self, fetch: Fetch, elsewhere: Collection[bytes], delivery: Delivery) -> None:
        with self._tolerating_faults():
            database = self._connect()
            wanted = () if delivery.is_abandoned else fetch.keys
            available = {
                key for key in wanted if key in elsewhere or key in self._unwritten or database.has(key)
            }
            keys = [key for key in fetch.choose(available) if key not in elsewhere]
            self.renew(keys)
            for key in keys:
                if (data := self._unwritten.get(key) or self._read(key)) and not delivery.put(key, data):
                    break
        delivery.complete()

    def _touch(self, keys: list[bytes]) -> None:
        with self._tolerating_faults():
            self._connect().touch(keys)

    def _read(self, key: bytes) -> memoryview | None:
        if (encoded := self._connect().read(key)) is None:
            return None
        if (data := encoding.decode(key, encoded)) is None:
            self.warn("damage", "holds a block that is damaged, or of another version")
            self._connect().delete(key)
        return data

    def _connect(self) -> Database:
        if not self._database:  # The folder is made again, in case someone has cleared it away.
            self._database = Database(private_file(self._path.parents[1]), self._max_bytes)
        return self._database

    def _disconnect(self) -> None:
        if database := self._database:
            self._database = None
            database.close()

    @contextmanager
    def _tolerating_faults(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError, UnicodeError, MemoryError) as error:
            self._disconnect()  # Another server may have replaced the file.
            if getattr(error, "sqlite_errorcode", 0) & 0xFF in _DAMAGED or isinstance(error, UnicodeError):
                self.warn("damage", "is damaged, and starts again empty")
                with suppress(OSError):
                    self._path.unlink()
            else:
                self.warn("failure", f"fails: {error}")
