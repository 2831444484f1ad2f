"""The clock and the threads that the core's leases know nothing of."""

import time
from collections import deque
from collections.abc import Callable

from samebits.core.lease import Lease
from samebits.core.plan import Runner
from samebits.core.prefixes import group_of
from samebits.core.roster import Roster


class LeaseDesk:
    """A `Holder` for the transport. `tend` and `seconds_to_deadline` are for the loop's thread."""

    def __init__(self, roster: Roster, runner: Runner, timeout: float) -> None:
        self._roster, self._runner, self._timeout = roster, runner, timeout
        self._deadlines: deque[tuple[float, Lease]] = deque()
        self._given_up: deque[int] = deque()
        self._paused_at: float | None = None
        self.on_revoke: Callable[[], None] = lambda: None

    def leased_keys(self, lease_id: int) -> list[bytes]:
        lease = self._roster.leases.get(lease_id)
        return list(lease.blocks) if lease else []

    def read_leased(self, lease_id: int, key: bytes) -> bytes | None:
        lease = self._roster.leases.get(lease_id)
        if not lease or key not in lease.blocks:
            return None
        data = self._runner.read_block(lease.blocks[key], group_of(key))
        # A lease is dropped before its blocks can be reused, so if it still stands, the copy is sound.
        return data if self._is_held(lease) else None

    def revoke(self, lease_id: int) -> None:
        self._given_up.append(lease_id)
        self.on_revoke()

    def pause(self, is_paused: bool) -> None:
        """No lease expires meanwhile."""
        if is_paused:
            self._paused_at = self._paused_at or time.monotonic()
        elif self._paused_at:
            lost, self._paused_at = time.monotonic() - self._paused_at, None
            self._deadlines = deque((deadline + lost, lease) for deadline, lease in self._deadlines)

    def tend(self) -> None:
        """Start the clock of new leases, and drop those that are given up or have expired."""
        now, deadlines = self._paused_at or time.monotonic(), self._deadlines
        deadlines += ((now + self._timeout, lease) for lease in self._roster.take_new_leases())
        while self._given_up:
            self._roster.revoke(self._given_up.popleft())
        while deadlines and (deadlines[0][0] <= now or not self._is_held(deadlines[0][1])):
            if self._is_held(lease := deadlines.popleft()[1]):
                self._roster.revoke(lease.id)

    def seconds_to_deadline(self) -> float | None:
        is_running = self._deadlines and not self._paused_at
        return max(0, self._deadlines[0][0] - time.monotonic()) if is_running else None

    def _is_held(self, lease: Lease) -> bool:
        return self._roster.leases.get(lease.id) is lease
