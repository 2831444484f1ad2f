"""Continuous batching on one token budget.

Progress holds by construction. Sequences have a fixed order, and one takes memory only from later
ones, so the first always advances. A sequence starts only when all its present tokens fit, and no
later one overtakes it for memory. Nothing is reserved for tokens that may never be generated.
"""

import itertools
import math
from collections import deque
from functools import partial

from samebits.core.fetch import Fetch
from samebits.core.kv_cache import Hit, KvCache
from samebits.core.plan import Plan, Token, Weights
from samebits.core.results import apply_step
from samebits.core.roster import Roster
from samebits.core.sequence import Request, Sequence
from samebits.core.speculation import Speculator
from samebits.core.step import Limits, Step


class Scheduler:
    def __init__(
        self,
        cache: KvCache,
        limits: Limits,
        speculator: Speculator | None = None,
        weights: Weights | None = None,
    ) -> None:
        self.cache, self.limits, self.speculator = cache, limits, speculator
        self.roster = Roster(cache)
        self.totals = self.roster.totals
        self.weights = weights or Weights()
        self.in_flight: deque[Step] = deque()
        self._fetches: list[Fetch] = []
        self._arrivals = itertools.count()
        self._num_plans = 0
        self.retried_requests: set[Request] = set()  # Those with a failed step, and no draw since.
        self._is_retry_turn = False

    def add(self, request: Request) -> None:
        request.rank = (-request.priority, next(self._arrivals))
        self.totals.prompt_tokens += len(request.prompt)
        for sequence in request.sequences:
            sequence.rank = (*request.rank, sequence.index)
            self.roster.waiting.push(sequence)
            self.roster.finish_if_done(sequence)

    def abort(self, request: Request, error: str | None = None) -> None:
        self.roster.abort(request, error)

    def forget_prefixes(self) -> None:
        """Running sequences go on. Like `recompute`, this needs that no plan is in flight."""
        for sequence in [sequence for sequence in self.roster.running if sequence.is_fetching]:
            self.roster.suspend(sequence)
        self.cache.forget(self.weights.fingerprint)

    def recompute(self, weights: Weights) -> None:
        """Preempt everyone and drop all KV. Whatever is computed from now on is these weights' alone."""
        assert not self.in_flight
        self.roster.suspend_all()
        for sequence in self.roster.waiting if weights != self.weights else ():
            sequence.forget_weights()
            if sequence.request.peer:  # Its KV is of the old weights. A change of state lets it go.
                self.roster.changed[sequence] = None
        self.weights = weights
        self.forget_prefixes()

    def take_changed(self) -> list[Sequence]:
        """The sequences that have started, gained records or finished since the last call."""
        changed, self.roster.changed = self.roster.changed, {}
        return list(changed)

    def take_fetches(self) -> list[Fetch]:
        """Blocks that arrive go to `KvCache.adopt`. Each fetch has to end with `finish_fetch`."""
        fetches, self._fetches = self._fetches, []
        return fetches

    def finish_fetch(self, fetch: Fetch) -> None:
        """The sequence starts again, from an ordinary prefix hit on whatever has arrived."""
        if not fetch.is_stale:
            self.roster.suspend(fetch.sequence)
            fetch.sequence.hit_before_fetch = fetch.sequence.num_hit

    def schedule(self) -> Plan | None:
        """The next plan, or None if nothing can run before a result, a fetch or a request arrives."""
        # Leaving out those who wait for their token would split the batch, and read the weights twice.
        if self.limits.num_stages == 1 and self.in_flight and self.in_flight[-1].needs_host:
            return None
        if not (self.retried_requests and (retried := self._select_retry())):
            return self._plan_step(None)
        # Retries alternate with ordinary steps, so that neither starves the other.
        first, second = (retried, None) if self._is_retry_turn else (None, retried)
        return self._plan_step(first) or self._plan_step(second)

    def _select_retry(self) -> Request | None:
        """The first retried request that is running or at the head of the queue."""
        self.retried_requests = {
            request
            for request in self.retried_requests
            if not all(sequence.finished for sequence in request.sequences)
        }
        candidates = sorted(filter(None, [*self.roster.running, self.roster.waiting.first()]))
        return next((each.request for each in candidates if each.request in self.retried_requests), None)

    def _is_excluded(self, sequence: Sequence, step: Step) -> bool:
        if step.retried_request:
            return sequence.request is not step.retried_request
        return sequence.request in self.retried_requests

    def _plan_step(self, retried_request: Request | None) -> Plan | None:
        step = Step(Plan(self._num_plans + 1, self.weights), self.limits, retried_request)
        starved = self._continue_running(step)
        self._start_waiting(step, starved)
        step.add_deferred()
        self._add_streams(step)
        if not step.entries:
            return None
        self._num_plans += 1
        self._is_retry_turn = retried_request is None
        self.in_flight.append(step)
        self.totals.computed_tokens += step.num_tokens
        self.totals.recomputed_tokens += step.num_recomputed
        return step.plan

    def roll_back(self, error: str) -> bool:
        """Discard the oldest step, which has failed, and the later ones, which may depend on it.

        Their sequences are recomputed. Each request of the failed step then gets steps of its own until
        its next draw, and ends with `error` if one of those fails; return whether that is the case.
        The runner must have finished with all these steps.
        """
        steps, self.in_flight = self.in_flight, deque()
        self.cache.pool.complete(steps[-1].plan.number)
        for sequence in [entry.sequence for step in steps for entry in step.entries]:
            sequence.num_pending = 0
            sequence.request.num_scores_planned = len(sequence.request.scores)
            if sequence.tables:
                self.roster.suspend(sequence)
            sequence.release_prompt()
        failed = {entry.sequence.request: None for entry in steps[0].entries if not entry.sequence.finished}
        ended = [request for request in failed if request in self.retried_requests]
        self.retried_requests.update(failed)
        for request in ended:
            self.abort(request, error)
        return bool(ended)

    def apply(self, outcomes: list[Token]) -> None:
        """Take in the result of the oldest plan in flight."""
        step, generated_count = self.in_flight.popleft(), self.totals.generated_tokens
        apply_step(self.roster, self.speculator, step, outcomes)
        # A replayed chunk is no progress: the position that failed may still lie ahead.
        if step.retried_request and self.totals.generated_tokens > generated_count:
            self.retried_requests.discard(step.retried_request)

    def _continue_running(self, step: Step) -> Sequence | None:
        """Give the running sequences their blocks and places. Return the first that lacks memory."""
        starved = None
        # Each stage has a plan of its own to work on, so the streams are divided evenly among those.
        share = math.ceil(len(self.roster.running) / self.limits.num_stages)
        for sequence in self.roster.running[:]:
            wanted = sequence.num_wanted(step.feeder)
            if wanted <= sequence.num_planned or sequence.is_fetching or not sequence.tables:
                continue
            if not self._grow(sequence, wanted):
                starved = starved or sequence
            elif self.retried_requests and self._is_excluded(sequence, step):
                continue
            elif (end := self.cache.horizon(sequence, wanted)) == wanted == sequence.num_planned + 1:
                if step.num_tokens < share:
                    step.reserve_stream(sequence)
            else:
                step.defer(sequence, end)
        return starved

    def _grow(self, sequence: Sequence, num_wanted: int) -> bool:
        if not (count := self.cache.shortfall(sequence, num_wanted)):
            return True
        if not self._make_room(sequence, count, []):
            return False
        self.cache.grow(sequence, num_wanted)
        return True

    def _start_waiting(self, step: Step, starved: Sequence | None) -> None:
        waiting = self.roster.waiting
        passed: list[Sequence] = []  # These wait for a result, not for room, and keep their seats.
        following: Request | None = None  # Its samples wait for their prompt, and need not each ask.
        while sequence := waiting.first():
            step.add_deferred(before=sequence)
            if (
                (starved and starved < sequence)
                or self._is_excluded(sequence, step)
                or not self._make_seat(sequence, len(passed))
                or step.is_full()
            ):
                break
            sequence.copy_prompt()
            if self._recall_scores(sequence):
                continue
            wanted = sequence.num_wanted(step.feeder)
            if not wanted or sequence.request is following or (hit := self.cache.look_up(sequence)).coming:
                following = sequence.request if wanted else None
                passed.append(sequence)
                waiting.remove(sequence)
            elif self._make_room(sequence, self.cache.num_missing(sequence, hit, wanted), hit.shared):
                self._start(sequence, hit, wanted, step)
            else:
                if not self.cache.pool.will_fit(self.cache.num_missing(sequence, hit, wanted), hit.shared):
                    sequence.hit_before_fetch = None  # What it fetched may be evicted while it waits.
                break
        for sequence in passed:
            waiting.push(sequence)

    def _recall_scores(self, sequence: Sequence) -> bool:
        """Return whether the kept scores were all that the sequence was waiting for."""
        if sequence.request.scoring:
            self.cache.scores.recall(sequence)
            for sibling in sequence.request.sequences:
                if sibling.tables or sibling is sequence:
                    self.roster.finish_if_done(sibling)
            if sequence.finished:
                self._count_hit(sequence, sequence.request.num_scores)
        return sequence.finished

    def _start(self, sequence: Sequence, hit: Hit, wanted: int, step: Step) -> None:
        self.roster.admit(sequence)
        if hit.worth_fetching:
            self.cache.start(sequence, hit, wanted, None)
            sequence.is_fetching = True
            self._fetches.append(self.cache.plan_fetch(sequence))
            step.spend(0)
        else:
            self._count_hit(sequence, hit.num_tokens)
            self.cache.start(sequence, hit, wanted, step.plan)
            step.add(sequence, self.cache.horizon(sequence, wanted))

    def _count_hit(self, sequence: Sequence, num_tokens: int) -> None:
        request = sequence.request
        if request.num_cached_tokens is None:
            request.num_cached_tokens = min(num_tokens, len(request.prompt))
            self.totals.cached_tokens += request.num_cached_tokens
        if sequence.hit_before_fetch is not None:
            gain = max(0, num_tokens - sequence.hit_before_fetch)
            self.totals.transferred_tokens += gain * sequence.fetched_from_peer
            self.totals.restored_tokens += gain * (not sequence.fetched_from_peer)
            sequence.hit_before_fetch = None

    def _add_streams(self, step: Step) -> None:
        """Last of all, so that drafts get only the tokens and blocks that nobody else wanted."""
        streams, drafts = step.streams(), {}
        if speculator := self.speculator:
            speculator.begin_step(step.num_tokens)
            drafts = speculator.draft(streams, partial(self._grant_draft, step))
            self.totals.drafted_tokens += sum(len(draft.tokens) for draft in drafts.values())
        step.add_streams(streams, drafts)
        if speculator and not step.needs_host:
            drawing = [entry.sequence for entry in step.entries if entry.sequence.num_pending]
            step.needs_host = speculator.is_worth_waiting(drawing)

    def _grant_draft(self, step: Step, sequence: Sequence, length: int) -> int:
        if sequence.ending or sequence.request.num_scores_planned < sequence.request.num_scores:
            return 0
        known = len(sequence.tokens)
        end = min(known + min(length, step.room), sequence.request.max_length - 1)
        end = self.cache.horizon(sequence, end)
        while end > known and not self.cache.pool.fits(self.cache.shortfall(sequence, end)):
            end -= 1
        self.cache.grow(sequence, end)
        step.reserve(end - known)
        return end - known

    def _make_seat(self, sequence: Sequence, num_kept: int) -> bool:
        has_seat = len(self.roster.running) + num_kept < self.limits.num_seats
        return has_seat or self.roster.preempt_later(sequence)

    def _make_room(self, sequence: Sequence, count: int, shared: list[int]) -> bool:
        """Blocks that await release count as found: the sequence then waits, and preempts no more."""
        while not self.cache.pool.will_fit(count, shared) and self.roster.preempt_for(sequence):
            pass
        return self.cache.pool.fits(count, shared)
