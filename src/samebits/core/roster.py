"""Who runs and who waits. Every change of a sequence's state goes through here."""

import bisect
import math
from dataclasses import dataclass

from samebits.core.kv_cache import KvCache
from samebits.core.lease import Lease, LeaseTerms
from samebits.core.sequence import Ending, Request, Sequence
from samebits.core.waiting import WaitingLine


@dataclass(slots=True)
class Totals:
    """Counts since start-up."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    computed_tokens: int = 0
    recomputed_tokens: int = 0
    restored_tokens: int = 0
    transferred_tokens: int = 0
    generated_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    preemptions: int = 0


class Roster:
    def __init__(self, cache: KvCache) -> None:
        self.cache = cache
        self.totals = Totals()
        self.running: list[Sequence] = []  # In order. Only these and the leases hold blocks.
        self.leases: dict[int, Lease] = {}
        self._new_leases: list[Lease] = []
        self.waiting = WaitingLine()
        self.changed: dict[Sequence, None] = {}

    def first(self) -> Sequence | None:
        return min(filter(None, [*self.running[:1], self.waiting.first()]), default=None)

    def admit(self, sequence: Sequence) -> None:
        self.waiting.remove(sequence)
        bisect.insort(self.running, sequence)
        self.changed[sequence] = None

    def suspend(self, sequence: Sequence) -> None:
        """Drop its KV, and put it back in line."""
        self._stop_running(sequence)
        self.waiting.push(sequence)

    def suspend_all(self) -> None:
        for sequence in self.running[::-1]:
            self.suspend(sequence)
        for lease_id in list(self.leases):
            self.revoke(lease_id)

    def pause(self, request: Request) -> None:
        """Release the request's KV blocks, and schedule none of its sequences until `resume`."""
        if request not in self.waiting.paused:
            self.waiting.paused.add(request)
            for sequence in request.sequences:
                if sequence.tables:
                    self.suspend(sequence)
                sequence.release_prompt()

    def resume(self, request: Request) -> None:
        if request in self.waiting.paused:
            self.waiting.paused.remove(request)
            for sequence in request.sequences:
                if not sequence.finished:
                    self.waiting.push(sequence)

    def preempt_later(self, sequence: Sequence) -> bool:
        """Suspend the last running sequence, if it comes after this one."""
        return self._preempt(self.running[-1] if self.running and sequence < self.running[-1] else None)

    def preempt_for(self, sequence: Sequence) -> bool:
        """Free the blocks of the last sequence or lease, if it comes after this one.

        Beams advance together, so one that has had its turn yields to any of its siblings too.
        """
        lease = max(self.leases.values(), key=lambda lease: lease.rank, default=None)
        if lease and lease.rank > max(other.rank for other in (sequence, *self.running[-1:])):
            self.revoke(lease.id)
            return True
        beams = sequence.request.sequences if sequence.request.search else []
        rested = (beam for beam in beams if beam.tables and beam.outcome)
        return self.preempt_later(sequence) or self._preempt(next(rested, None))

    def _preempt(self, victim: Sequence | None) -> bool:
        if victim:
            self.suspend(victim)
            victim.release_prompt()
            self.totals.preemptions += 1
        return victim is not None

    def abort(self, request: Request, error: str | None = None) -> None:
        """End a request in whatever state it is. The tokens that it has stay readable."""
        for sequence in request.sequences:
            if not sequence.finished:
                request.error = error
                sequence.ending = Ending("cancelled")
                self.finish(sequence)
                if request.lease:
                    self.revoke(request.lease.id)

    def grant_lease(self, sequence: Sequence, terms: LeaseTerms) -> None:
        self.revoke(terms.id)
        priority, arrival = sequence.request.rank
        rank = (priority, arrival + terms.num_following, math.inf)
        self.leases[terms.id] = lease = Lease(terms.id, rank, self.cache.hold_prompt(sequence))
        self._new_leases.append(lease)
        sequence.request.has_leased = True

    def take_new_leases(self) -> list[Lease]:
        leases, self._new_leases = self._new_leases, []
        return leases

    def revoke(self, lease_id: int) -> None:
        if lease := self.leases.pop(lease_id, None):
            self.cache.pool.release(list(lease.blocks.values()), 0)

    def finish_if_done(self, sequence: Sequence) -> None:
        request = sequence.request
        if sequence.ending and not sequence.finished and len(request.scores) == request.num_scores:
            self.finish(sequence)

    def finish(self, sequence: Sequence) -> None:
        sequence.finished = True
        self.changed[sequence] = None
        if sequence.tables:
            self._stop_running(sequence)
        else:
            self.waiting.remove(sequence)
        if len(sequence.request.sequences) > 1:  # It stays in memory until its siblings have finished.
            sequence.release_prompt()

    def _stop_running(self, sequence: Sequence) -> None:
        del self.running[bisect.bisect_left(self.running, sequence)]
        sequence.is_fetching = False
        self.cache.release(sequence)
