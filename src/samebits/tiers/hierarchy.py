"""Host memory, disk and peers behind one `fetch`. It is for the engine's thread, and never waits."""

import math
import time
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

from samebits.core.fetch import Fetch
from samebits.core.plan import BlockData
from samebits.tiers.delivery import Delivery
from samebits.tiers.disk import DiskTier

PATIENCE_SECONDS = 2.0  # For a fetch, beyond the time that its bytes may take.
SLOWEST_BYTES_A_SECOND = 50e6
SPILL_SECONDS = 4.0
PEER_BUFFER_BYTES = 4 << 20  # So a transfer keeps pace with the loop, and does not crowd it off its cores.


class Peers(Protocol):
    timeout: float

    def load(self, fetch: Fetch, elsewhere: Collection[bytes], delivery: Delivery) -> None: ...

    def decline(self, handoff: Any) -> None: ...

    def close(self) -> None: ...


@dataclass(eq=False)
class _Pending:
    fetch: Fetch
    from_host: dict[bytes, bytes]
    from_afar: Delivery
    deadline: float
    taken: set[bytes] = field(default_factory=set)
    rest: list[bytes] | None = None  # What the host adds, once it is known what came from afar.


class Tiers:
    """With no host memory and no disk, it keeps nothing."""

    def __init__(
        self, block_bytes: int, host_bytes: int, disk: DiskTier | None, peers: Peers | None = None
    ) -> None:
        self.block_bytes, self._disk, self.peers = block_bytes, disk, peers
        self._host_blocks = host_bytes // block_bytes
        self._host: OrderedDict[bytes, bytes] = OrderedDict()  # In order of eviction.
        self._pending: list[_Pending] = []
        self._overdue: Delivery | None = None
        self.on_answer: Callable[[], None] = lambda: None  # Called from another thread.

    @property
    def keeps_blocks(self) -> bool:
        return bool(self._host_blocks or self._disk)

    def store(self, key: bytes, read: Callable[[], bytes]) -> None:
        if key in self._host:
            self._host.move_to_end(key)
        elif self._host_blocks or (self._disk and self._disk.has_room_for(self.block_bytes)):
            self._host[key] = read()
            if len(self._host) > self._host_blocks:
                evicted = self._host.popitem(last=False)
                if self._disk:
                    self._disk.store(*evicted)

    def clear(self, fingerprint: str) -> None:
        """Keep nothing for this fingerprint, which is the one from now on. Other servers may use the old."""
        self._host.clear()
        if self._disk:
            self._disk.fingerprint = fingerprint
            self._disk.clear()

    def fetch(self, fetch: Fetch) -> None:
        from_host = {key: self._host[key] for key in fetch.keys if key in self._host}
        allowed = PATIENCE_SECONDS + len(fetch.keys) * self.block_bytes / SLOWEST_BYTES_A_SECOND
        from_afar = Delivery(self.on_answer, PEER_BUFFER_BYTES / self.block_bytes if fetch.peer else math.inf)
        # A disk that has not got to an overdue read would only keep this one waiting too.
        is_disk_stuck = self._overdue is not None and not self._overdue.is_complete
        if fetch.peer and self.peers:
            allowed = self.peers.timeout
            self.peers.load(fetch, from_host, from_afar)
        elif self._disk and len(from_host) < len(fetch.keys) and not is_disk_stuck:
            self._disk.load(fetch, from_host, from_afar)
        else:
            from_afar.is_complete = True
        self._pending.append(_Pending(fetch, from_host, from_afar, time.monotonic() + allowed))

    def seconds_to_deadline(self) -> float | None:
        deadlines = [0 if p.from_afar.is_complete or len(p.from_afar) else p.deadline for p in self._pending]
        return max(0, min(deadlines) - time.monotonic()) if deadlines else None

    def take_arrivals(self, limit: int) -> Iterator[tuple[Fetch, tuple[bytes, BlockData] | None]]:
        """Up to `limit` blocks, or one for each fetch. None follows the last block of a fetch."""
        for pending in self._pending[:]:
            while block := self._next_block(pending):
                yield pending.fetch, block
                if (limit := limit - 1) <= 0:
                    break
            if pending.rest == []:
                self._pending.remove(pending)
                yield pending.fetch, None

    def _next_block(self, pending: _Pending) -> tuple[bytes, BlockData] | None:
        fetch, from_afar = pending.fetch, pending.from_afar
        is_complete = from_afar.is_complete
        if fetch.is_stale:
            from_afar.abandon()
            pending.rest = []
        elif pending.rest is None and len(from_afar):
            key, data = from_afar.take()
            pending.taken.add(key)
            return key, data
        elif pending.rest is None and (is_complete or time.monotonic() > pending.deadline):
            from_afar.abandon()
            if not is_complete and self._disk and not fetch.peer:
                self._disk.warn("slow", "is too slow")
                self._overdue = from_afar
            chosen = fetch.choose(pending.taken | pending.from_host.keys())
            pending.rest = [key for key in reversed(chosen) if key not in pending.taken]
        return (key := pending.rest.pop(), pending.from_host[key]) if pending.rest else None

    def close(self, in_pool: list[tuple[bytes, Callable[[], bytes]]]) -> None:
        """Spill what is still in memory to disk for the next start, the most recently used first."""
        for pending in self._pending:
            pending.from_afar.abandon()
        if disk := self._disk:
            deadline = time.monotonic() + SPILL_SECONDS
            blocks = [(key, partial(bytes, data)) for key, data in self._host.items()] + in_pool
            blocks = blocks[::-1][: disk.capacity(self.block_bytes)]
            for key, read in blocks:
                while not disk.has_room_for(self.block_bytes) and time.monotonic() < deadline:
                    time.sleep(0.005)
                if time.monotonic() < deadline:
                    disk.store(key, read())
            disk.renew([key for key, _ in blocks])
            disk.close(deadline + 1)
        self._host.clear()
        if self.peers:
            self.peers.close()
