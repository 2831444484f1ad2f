from collections import Counter

import pytest

from samebits.core.block_pool import BlockPool
from samebits.core.kv_cache import KvCache
from samebits.core.scheduler import Scheduler
from samebits.core.sequence import Sequence
from samebits.engine.job import Job
from sim.world import simulate

SEEDS = range(1000)
FEATURES = ["accepted_tokens", "drafts rejected", "beams preempted", "scores recalled"]
FEATURES += ["transferred_tokens", "leases revoked", "failovers", "streams resumed"]
FEATURES += ["requests recovered", "requests failed twice", "drains with a paused stream"]
STATES = ["queued", "running", "preempted", "fetching", "half prefilled", "half scored", "after a prefix hit"]
STATES += ["in mid-transfer", "with leases", "beams", "a beam that has had its turn"]
FEATURES += [f"update {state}" for state in STATES]
FEATURES += [f"update {where}" for n in (1, 2, 3, 4) for where in (f"on {n} stages", f"at depth {n - 1}")]
FEATURES += [f"{action} running" for action in ("recompute", "reset", "pause", "release")]


def test_every_seed_is_clean_and_the_hard_cases_occur():
    happened = Counter(event for seed in SEEDS for event in simulate(seed))
    assert happened["preemptions"] >= len(SEEDS) / 2
    aborts = [f"abort {state}" for state in ("queued", "in flight", "preempted", "fetching")]
    for event in (
        "cached_tokens",
        "recomputed_tokens",
        "restored_tokens",
        "failed steps",
        *aborts,
        *FEATURES,
    ):
        assert happened[event] >= 5, event


def frees_in_flight(release):
    return lambda pool, blocks, last_step: release(pool, blocks, 0)


def accepts_stale_results(apply):
    def mutant(scheduler, outcomes):
        entries = scheduler.in_flight[0].entries
        entries[:] = [e._replace(epoch=e.sequence.epoch) for e in entries]
        apply(scheduler, outcomes)

    return mutant


def publishes_early(schedule):
    def mutant(scheduler):
        plan = schedule(scheduler)
        for sequence in scheduler.roster.running:
            scheduler.cache._publish(sequence, sequence.num_computed, sequence.num_planned)
        return plan

    return mutant


def drops_a_logprob_when_preempted(publish):
    def mutant(job, sequence):
        if sequence.records and not sequence.tables and not sequence.finished:
            sequence.records[-1] = sequence.records[-1]._replace(logprob=0.0)
        return publish(job, sequence)

    return mutant


def keeps_the_kv_of_a_failed_step(roll_back):
    def mutant(scheduler, error):
        for sequence, epoch, chunk, _ in scheduler.in_flight[0].entries:
            if epoch == sequence.epoch:
                scheduler.cache.confirm(sequence, min(chunk.start + len(chunk.tokens), len(sequence.tokens)))
        return roll_back(scheduler, error)

    return mutant


def keeps_the_old_index(forget):
    return lambda cache, fingerprint: None


def keeps_what_old_weights_made(forget_weights):
    return lambda sequence: sequence.keys.clear()


@pytest.mark.parametrize(
    ("owner", "method", "mutate"),
    [
        (BlockPool, "release", frees_in_flight),
        (Scheduler, "apply", accepts_stale_results),
        (Scheduler, "schedule", publishes_early),
        (Scheduler, "roll_back", keeps_the_kv_of_a_failed_step),
        (KvCache, "forget", keeps_the_old_index),
        (Sequence, "forget_weights", keeps_what_old_weights_made),
        (Job, "publish", drops_a_logprob_when_preempted),
    ],
)
def test_a_planted_fault_is_caught_with_a_command_that_replays_it(monkeypatch, owner, method, mutate):
    monkeypatch.setattr(owner, method, mutate(getattr(owner, method)))
    with pytest.raises(
        (AssertionError, IndexError, ValueError), match=r'make sim ARGS="--first \d+ --count 1"'
    ):
        list(map(simulate, SEEDS))
