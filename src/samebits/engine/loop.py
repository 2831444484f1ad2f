"""The one loop. Overlap is nothing but the number of plans that it keeps in flight."""

import logging
from collections.abc import Callable
from functools import partial

from samebits.core.plan import Runner, Token, Weights
from samebits.core.prefixes import group_of
from samebits.core.scheduler import Scheduler
from samebits.core.sequence import Request
from samebits.core.step import Step
from samebits.core.watchdog import Watchdog
from samebits.engine.interlude import Interlude
from samebits.engine.job import DeadEndError, Job, ResponseTooLargeError, wake
from samebits.engine.leases import LeaseDesk
from samebits.engine.processors import redraw_processed
from samebits.engine.stats import Stats
from samebits.errors import DeviceLostError, EngineStoppedError, RequestError, without_message
from samebits.text.detokenizer import DEAD_ENDS
from samebits.tiers.hierarchy import Tiers

logger = logging.getLogger(__name__)

# Copying a token's KV is some forty times cheaper than computing it.
RESTORED_TOKENS, RESTORE_RATIO = 128, 8
MAX_FAILED_STEPS = 10  # In a row, not counting retried ones. By then the device is at fault.


class Loop:
    """It has no thread of its own, and waits for nothing but the runner."""

    def __init__(self, scheduler: Scheduler, runner: Runner, tiers: Tiers, plans_in_flight: int) -> None:
        self._scheduler, self._runner, self._plans_in_flight = scheduler, runner, plans_in_flight
        self.tiers = tiers
        self.cache = scheduler.cache
        self.stats = Stats(scheduler, tiers.block_bytes)
        self.leases = LeaseDesk(scheduler.roster, runner, tiers.peers.timeout if tiers.peers else 0)
        self._watchdog = Watchdog(scheduler)
        self._jobs: dict[Request, Job] = {}
        self.holds: set[str] = set()  # While there is any reason here, no step starts.
        self._interlude: Interlude | None = None
        self._late: list[Job] = []  # They came while the others drain.
        self._num_failed_steps = 0
        self._last_step_tokens = 0

    @property
    def is_holding(self) -> bool:
        """Whether a request that arrives now has to wait for a control. Any thread may ask."""
        return bool(self.holds or self._interlude)

    @property
    def is_draining(self) -> bool:
        return self._interlude is not None and self._interlude.settle == "wait"

    def add(self, job: Job) -> None:
        if self.is_draining:
            self._late.append(job)
        else:
            self._admit(job)

    def _admit(self, job: Job) -> None:
        for request in job.requests:
            self._jobs[request] = job
            self._scheduler.add(request)

    def abort(self, job: Job) -> None:
        if job in self._late:
            self._late.remove(job)
            self._admit(job)
        for request in job.requests:
            if request in self._jobs:  # A job can be dropped before it was ever submitted.
                self._scheduler.abort(request)

    def apply_backpressure(self, job: Job) -> None:
        """Pause or resume the job's requests, according to `job.is_paused`. A drain waits for no reader."""
        roster = self._scheduler.roster
        set_state = (
            roster.pause if job.is_paused and not (job.finished or self.is_draining) else roster.resume
        )
        for request in job.requests:
            set_state(request)

    def interrupt(self, interlude: Interlude) -> None:
        """One at a time, unless the last has been cancelled."""
        self._end_interlude()
        self._interlude = interlude
        for job in set(self._jobs.values()) if interlude.settle == "abort" else ():
            self.abort(job)
        for job in dict.fromkeys(job for job in self._jobs.values() if job.is_paused):
            self.apply_backpressure(job)

    def forget_prefixes(self) -> None:
        """This and `recompute` are for interludes."""
        self._scheduler.forget_prefixes()
        self.tiers.clear(self._scheduler.weights.fingerprint)

    def recompute(self, weights: Weights, keep_tiers: bool = False) -> None:
        self._scheduler.recompute(weights)
        self._deliver()
        if not keep_tiers:
            self.tiers.clear(weights.fingerprint)

    def iterate(self) -> bool:
        """Fill the pipeline and take in one step. False means that it waits for a job or a fetch."""
        scheduler = self._scheduler
        self.leases.tend()
        self._restore_fetched()
        if not self.holds and (not self._interlude or self._interlude.settle == "wait"):
            while len(scheduler.in_flight) < self._plans_in_flight and self._launch():
                pass
            if stuck := self._watchdog.check():
                scheduler.abort(*stuck)
        # Delivery comes after the launch, so that it overlaps with the device's work.
        aborted = self._deliver()
        if not scheduler.in_flight:
            return self._play_interlude() or aborted or self.tiers.seconds_to_deadline() == 0
        step = scheduler.in_flight[0]
        try:
            outcomes = self._collect(step)
        except Exception as error:
            self._recover(step, error)
            return True
        self._num_failed_steps = 0
        scheduler.apply(outcomes)
        self.stats.end_iteration(step)
        self._last_step_tokens = step.num_tokens
        return True

    def seconds_to_deadline(self) -> float | None:
        """How long it may be left alone, once `iterate` has returned False."""
        deadlines = (self.tiers.seconds_to_deadline(), self.leases.seconds_to_deadline())
        return min((seconds for seconds in deadlines if seconds is not None), default=None)

    def close(self, reason: str, is_sound: bool) -> None:
        """Fail the jobs that are left. Only the KV of a sound engine is worth keeping."""
        if self._interlude:
            self._interlude.fail(EngineStoppedError(reason))
        jobs = {*self._jobs.values(), *self._late}
        for job in jobs:
            job.fail(EngineStoppedError(reason))
        wake(jobs)
        self._scheduler.roster.leases.clear()
        cached = self._scheduler.cache.pool.list_cached() if is_sound else []
        self.tiers.close([(key, self._reader(key, block)) for key, block in cached])
        if speculator := self._scheduler.speculator:
            speculator.proposer.close()
        self._runner.close()

    def _play_interlude(self) -> bool:
        interlude = self._interlude
        if not interlude or (interlude.settle == "wait" and self._jobs):
            return False
        interlude.play()
        self._end_interlude()
        self.leases.pause(bool(self.holds))
        return True

    def _end_interlude(self) -> None:
        late, self._late, self._interlude = self._late, [], None
        for job in late:
            self._admit(job)

    def _reader(self, key: bytes, block: int) -> Callable[[], bytes]:
        return partial(self._runner.read_block, block, group_of(key))

    def _restore_fetched(self) -> None:
        """A little in each step, so that a long prompt's KV does not hold up the streams."""
        scheduler, geometry = self._scheduler, self.cache.geometry
        num_tokens = max(RESTORED_TOKENS, RESTORE_RATIO * self._last_step_tokens)
        num_blocks = num_tokens * len(geometry.windows) // geometry.block_size
        for fetch, arrival in self.tiers.take_arrivals(num_blocks):
            if arrival is None:
                scheduler.finish_fetch(fetch)
            elif (block := self.cache.adopt(fetch, arrival[0])) is not None:
                self._runner.write_block(block, group_of(arrival[0]), arrival[1])

    def _store_evicted(self) -> None:
        """This has to come between an allocation and the first write to its blocks."""
        for key, block in self._scheduler.cache.pool.take_evicted():
            self.tiers.store(key, self._reader(key, block))

    def _launch(self) -> bool:
        if (in_flight := self._scheduler.in_flight) and in_flight[-1].launch_error:
            return False  # The next plan could refer to that step's draws.
        plan = self._scheduler.schedule()
        self._store_evicted()
        for fetch in self._scheduler.take_fetches():
            self.tiers.fetch(fetch)
        if plan is None:
            return False
        try:
            self._runner.launch(plan)
        except DeviceLostError:
            raise
        except Exception as error:
            in_flight[-1].launch_error = error  # It is handled once the earlier steps have been applied.
        return True

    def _collect(self, step: Step) -> list[Token]:
        if step.launch_error:
            raise step.launch_error
        outcomes = self._runner.collect()
        if step.needs_host:
            redraw_processed(self._scheduler, self._runner, self._jobs, outcomes)
        return outcomes

    def _recover(self, step: Step, error: Exception) -> None:
        """Wait for the steps after the one that failed, and discard them all."""
        if isinstance(error, DeviceLostError):
            raise error
        outcome = "in a retry" if step.retried_request else "and its requests are retried one at a time"
        logger.error("Step %d failed %s\n%s", step.plan.number, outcome, without_message(error))
        for later in list(self._scheduler.in_flight)[1:]:
            try:
                if not later.launch_error:
                    self._runner.collect()
            except DeviceLostError:
                raise
            except Exception as later_error:
                logger.error("Step %d failed too, with %s", later.plan.number, type(later_error).__name__)
        self._num_failed_steps += self._scheduler.roll_back(
            f"its step failed with {type(error).__name__}, after one retry"
        )
        if self._num_failed_steps == MAX_FAILED_STEPS:
            raise error

    def _fail_job(self, job: Job, cause: str) -> None:
        level, kind = (logging.INFO, DeadEndError) if cause in DEAD_ENDS else (logging.ERROR, RequestError)
        logger.log(level, "Request %s failed: %s", job.name, cause)
        job.fail(kind(f"the request failed: {cause}"))

    def _fail_oversized_job(self, job: Job) -> None:
        cause = f"max_response_entries allows its response {job.max_buffered_tokens} tokens"
        logger.info("Request %s failed: %s", job.name, cause)
        job.fail(ResponseTooLargeError(f"the request failed: {cause}; stream it, or lower max_tokens or n"))
        self.abort(job)

    def _deliver(self) -> bool:
        """Return whether a job failed or was paused, which may have made room for others."""
        ready: dict[Job, None] = {}
        self.stats.refresh()
        for sequence in self._scheduler.take_changed():
            if sequence.request.peer and self.tiers.peers:  # It has started or ended without a fetch.
                self.tiers.peers.decline(sequence.request.peer)
                sequence.request.peer = None
            if not (job := self._jobs.get(sequence.request)):
                continue
            if sequence.request.error:
                self._fail_job(job, sequence.request.error)
                self.abort(job)
            elif (limit := job.max_buffered_tokens) is not None and job.count_buffered_tokens(
                sequence
            ) > limit:
                self._fail_oversized_job(job)
            elif not job.publish(sequence):
                continue
            ready[job] = None
            if job.finished:
                for request in job.requests:
                    del self._jobs[request]
                    self._scheduler.roster.resume(request)
        paused = [job for job in ready if job.is_paused]
        for job in paused:
            self.apply_backpressure(job)
        wake(ready)
        return bool(paused) or any(job.error for job in ready)
