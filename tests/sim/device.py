"""A model whose output is a hash of the KV that it reads, so any wrong block changes the answer."""

import marshal
from collections import deque

from samebits.core.plan import NO_TOKEN, Candidates, Report, Token, Weights
from samebits.core.token_hash import hash_tokens

VOCABULARY = 5  # So small that prefixes are shared by chance, and stops are hit.
POISON = VOCABULARY  # A prompt token that makes logits NaN.
FIRST_WEIGHTS = Weights("0", "0")
CORRUPT_WEIGHTS = Weights("0", "-99")


def forward(weights, token, position, windows, write, read):
    """One layer for each group. `write(group, value)` stores its KV; `read(group, at)` loads any."""
    state = hash((int(weights.fingerprint), token, position))
    for group, window in enumerate(windows):
        write(group, state)
        state = hash((state, *(read(group, at) for at in range(max(0, position - window + 1), position + 1))))
    return state


def pick(weights, state, read, history):
    how = read.sampling
    if read.target == POISON:
        return Token(NO_TOKEN, 0.0, 0, [], [], weights)
    token, mask = read.target, read.allowed[0] if read.allowed else -1
    allowed = [id for id in range(VOCABULARY) if id not in read.banned and mask >> id & 1]
    if token == NO_TOKEN:
        noise = 0 if how.greedy else hash((how.seed, read.sample, read.prefix_hash))
        token = allowed[hash((state, noise, tuple(history) if how.needs_history else 0)) % len(allowed)]
    # Coarse, so that beams tie.
    scores = [(-(hash((state, id)) % 4 + 1), id) for id in allowed]
    scores, ids = zip(*sorted(scores, reverse=True), strict=True)
    candidates = (
        Candidates(ids, scores, [logprob(state, id) for id in ids], ids) if how.num_candidates else None
    )
    reported = 0.0 if how.report == Report.NOTHING else logprob(state, token)
    return Token(token, reported, 0, [], [], weights, candidates)


def logprob(state, token):
    return -(hash((state, token)) % 10**6) / 10**5


class FakeRunner:
    """Runs plans in order, each at some moment between its launch and its collection."""

    def __init__(self, geometry, rng, failure_rate, weights, num_stages):
        self.weights, self.num_stages = weights, num_stages
        self.geometry, self.rng, self.failure_rate = geometry, rng, failure_rate
        self.pool = [[0] * geometry.block_size for _ in range(geometry.num_blocks)]
        self.queued, self.done, self.previous = deque(), deque(), []
        self.num_failures = self.num_scored = 0
        self.on_failure = lambda plan: None

    def launch(self, plan):
        if self.rng.random() < self.failure_rate:
            self._fail(plan)
        assert self.num_stages == 1 or all(min(chunk.tokens) >= 0 for chunk in plan.chunks), (
            "stages feed no token"
        )
        self.queued.append(plan)
        while self.queued and self.rng.random() < 0.5:
            self._run_next()

    def collect(self):
        if not self.done:
            self._run_next()
        plan, outcomes = self.done.popleft()
        if outcomes is None:
            self._fail(plan)
        return outcomes

    def read_block(self, block, group):
        return marshal.dumps(self.pool[block])

    def write_block(self, block, group, data):
        self.pool[block] = marshal.loads(data)

    def scramble(self):
        self.pool = [[self.rng.random()] * self.geometry.block_size for _ in self.pool]

    def _fail(self, plan):
        self.num_failures += 1
        self.on_failure(plan)
        raise OSError("a planted fault")

    def _run_next(self):
        plan = self.queued.popleft()
        # A plan that fails skips its copies and writes wrong KV, and the next one is fed wrong tokens.
        has_failed, weights = self.rng.random() < self.failure_rate, self.weights
        for source, target in () if has_failed else plan.copies:
            self.pool[target] = self.pool[source][:]
        self.weights = CORRUPT_WEIGHTS if has_failed else weights
        self.previous = [outcome for chunk in plan.chunks for outcome in self._run_chunk(chunk, plan.weights)]
        self.weights = weights
        self.done.append((plan, None if has_failed else self.previous))

    def _run_chunk(self, chunk, label):
        size = self.geometry.block_size
        tokens = [token if token >= 0 else self.previous[-1 - token].id for token in chunk.tokens]

        def block(group, at):
            assert chunk.tables[group][at // size] >= 0, "a plan uses a block that its window let go"
            return self.pool[chunk.tables[group][at // size]]

        def write(group, value):
            block(group, position)[position % size] = value

        states = []
        for position, token in enumerate(tokens, chunk.start):
            states.append(
                forward(
                    self.weights,
                    token,
                    position,
                    self.geometry.windows,
                    write,
                    lambda g, at: block(g, at)[at % size],
                )
            )
        self.num_scored += sum(read.target != NO_TOKEN for read in chunk.reads)
        history = [*(chunk.history or ()), *tokens]
        rows = states[len(states) - len(chunk.reads) :]
        fed_tokens = tokens[-1:] if chunk.tokens[-1] < 0 else []
        reads = [read._replace(prefix_hash=hash_tokens(fed_tokens, read.prefix_hash)) for read in chunk.reads]
        return [
            pick(label, state, read, history[: read.position])
            for state, read in zip(rows, reads, strict=True)
        ]


class FakeDisk:
    """Answers late, loses blocks, and keeps some that it should clear."""

    def __init__(self, rng):
        self.rng, self.blocks, self.loads = rng, {}, []

    def clear(self):
        self.blocks = {key: data for key, data in self.blocks.items() if self.rng.random() < 0.5}

    def has_room_for(self, num_bytes):
        return self.rng.random() < 0.95

    def store(self, key, data):
        self.blocks[key] = data

    def load(self, fetch, elsewhere, delivery):
        self.loads.append((fetch, elsewhere, delivery))

    def tick(self):
        if self.loads and self.rng.random() < 0.6:
            fetch, elsewhere, delivery = self.loads.pop(self.rng.randrange(len(self.loads)))
            for key in fetch.choose(self.blocks.keys() | elsewhere):
                if key not in elsewhere and self.rng.random() < 0.95:
                    delivery.put(key, self.blocks[key])
            delivery.complete()


class FakePeers:
    """Moves one block a tick from the lease desk that a handoff names, and cuts some transfers."""

    timeout = 1e6

    def __init__(self, rng):
        self.rng, self.transfers = rng, []

    def load(self, fetch, elsewhere, delivery):
        self.transfers.append(self._transfer(fetch, elsewhere, delivery))

    def decline(self, handoff):
        handoff[0].revoke(handoff[1])

    def tick(self):
        self.transfers = [transfer for transfer in self.transfers if next(transfer, False)]

    def _transfer(self, fetch, elsewhere, delivery):
        desk, lease_id = fetch.peer
        yield True
        for key in fetch.choose({*desk.leased_keys(lease_id), *elsewhere}):
            if key not in elsewhere:
                data = desk.read_leased(lease_id, key)
                if self.rng.random() < 0.03 or not data or not delivery.put(key, data):
                    break
                yield True
        desk.revoke(lease_id)
        delivery.complete()
