"""A guard against bugs. The first sequence always advances, so if it does not, it is stuck."""

from samebits.core.scheduler import Scheduler
from samebits.core.sequence import Request

PATIENCE = 100  # Steps. A healthy sequence waits for no more than the plans in flight.


class Watchdog:
    """It counts steps and not seconds, so neither a slow machine nor a fetch can trip it."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._last_seen: object = None
        self._num_checks = 0

    def check(self) -> tuple[Request, str] | None:
        """Call it once for each step, after scheduling. It returns a stuck request, and why."""
        scheduler = self._scheduler
        if not (first := scheduler.roster.first()):
            self._last_seen = None
            return None
        together = first.request.sequences if first.request.search else [first]
        # A fetch or a lease ends by its own timeout.
        is_excused = any(sequence.is_fetching for sequence in together) or scheduler.roster.leases
        seen = [(sequence, sequence.num_computed, len(sequence.tokens)) for sequence in together]
        if is_excused or seen != self._last_seen:
            self._last_seen, self._num_checks = seen, 0
        self._num_checks += 1
        if is_excused or (scheduler.in_flight and self._num_checks < PATIENCE):
            return None
        pool, needed = scheduler.cache.pool, scheduler.cache.geometry.most_held(len(first.tokens))
        return first.request, (
            f"it is first in line and stuck: its {len(first.tokens)} tokens need {needed} KV blocks, "
            f"and {pool.num_held} of {pool.num_blocks} are held. Raise kv_cache_config.max_tokens or lower "
            "max_seq_len, and report this as a bug"
        )
