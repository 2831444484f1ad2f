"""What must hold between any two steps."""

from collections import Counter

from samebits.core.plan import NO_BLOCK
from samebits.core.prefixes import group_key


def audit(scheduler):
    audit_pool(scheduler)
    assert scheduler.roster.running == sorted(scheduler.roster.running)
    assert len(scheduler.roster.running) <= scheduler.limits.max_batch_size
    assert not any(s.num_computed or s.tables for s in scheduler.roster.waiting._members), "KV without blocks"
    for sequence in scheduler.roster.running:
        assert sequence.tokens is not sequence.request.prompt, "a running sequence could write to the prompt"
        audit_sequence(scheduler.cache, sequence)
    for sequence in (s for request in scheduler.roster.waiting.paused for s in request.sequences):
        if not (sequence.finished or sequence.num_pending or sequence.request.search):
            assert sequence.tokens is sequence.request.prompt, "a paused sequence has a copy of the prompt"
    for step in scheduler.in_flight:
        requests = {entry.sequence.request for entry in step.entries}
        assert len(requests) == 1 or requests.isdisjoint(scheduler.retried_requests), "a retry is batched"
        audit_plan(scheduler, step.plan)


def held_by(sequence):
    return [block for table in sequence.tables for block in table if block != NO_BLOCK]


def audit_pool(scheduler):
    pool = scheduler.cache.pool
    leased = Counter(block for lease in scheduler.roster.leases.values() for block in lease.blocks.values())
    assert pool._holders == leased + Counter(
        block for sequence in scheduler.roster.running for block in held_by(sequence)
    )
    untouched = range(pool._num_touched, pool.num_blocks)
    states = [*pool._holders, *pool._draining, *pool._cached, *pool._empty, *untouched]
    assert sorted(states) == list(range(pool.num_blocks)), "a block is lost, or in two states"
    assert pool.block_of == {key: block for block, keys in pool._keys_of.items() for key in keys}
    assert pool._keys_of.keys().isdisjoint(pool._empty)
    assert all(sequence.tables for sequence in scheduler.cache._computing.values())


def audit_sequence(cache, sequence):
    assert len(held_by(sequence)) <= cache.geometry.most_held(sequence.request.max_length)
    size = cache.geometry.block_size
    for length, key in cache._keys.boundaries(sequence, sequence.num_computed, sequence.num_planned):
        own = sequence.tables[0][(length - 1) // size]
        assert cache.pool.block_of.get(group_key(key, 0)) != own, "a block is published before it is computed"


def audit_plan(scheduler, plan):
    geometry, pool = scheduler.cache.geometry, scheduler.cache.pool
    assert sum(len(chunk.tokens) for chunk in plan.chunks) <= scheduler.limits.max_num_tokens
    used = [block for pair in plan.copies for block in pair]
    for chunk in plan.chunks:
        end = geometry.blocks_for(chunk.start + len(chunk.tokens))
        for window, table in zip(geometry.windows, chunk.tables, strict=True):
            used += table[geometry.first_block(window, chunk.start) : end]
    assert all(block in pool._holders or block in pool._draining for block in used), (
        "a block is freed in flight"
    )
