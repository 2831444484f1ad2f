"""One simulated run: a decode worker, sometimes a prefill worker, and a router's part between them."""

import itertools
import random
from collections import Counter
from dataclasses import asdict, replace

from samebits.core.geometry import NO_WINDOW, Geometry
from samebits.core.kv_cache import KvCache
from samebits.core.lease import LeaseTerms
from samebits.core.ngram import NGramProposer
from samebits.core.plan import Weights
from samebits.core.scheduler import Scheduler
from samebits.core.speculation import Speculator
from samebits.core.step import Limits
from samebits.engine.loop import Loop
from samebits.tiers.hierarchy import Tiers
from sim.audit import audit
from sim.device import FIRST_WEIGHTS, FakeDisk, FakePeers, FakeRunner
from sim.load import random_client, random_tokens
from sim.solo import Oracle
from sim.trainer import Trainer, state_of
from sim.verdict import check_client

# A worker may compute this many times the length limits of its sequences.
WORK_BOUND = 2
MAX_TICKS = 20_000


class Worker:
    def __init__(self, rng, block_size, windows, max_length, limits, weights):
        limits = replace(limits, num_stages=rng.choice([1, 1, 1, 2, 3, 4]))
        least = Geometry(0, block_size, windows).most_held(max_length)
        geometry = Geometry(round(least * rng.choice([1, 1, 1.3, 1.6, 2, 3, 10])), block_size, windows)
        geometry = geometry.with_reach(max(2, limits.num_stages) * limits.max_num_tokens, max_length)
        self.reuse = rng.random() < 0.8
        self.disk, self.peers = FakeDisk(rng), FakePeers(rng)
        disk = self.disk if self.reuse and rng.random() < 0.3 else None
        tiers = Tiers(1, rng.choice([0, 0, 3, 100]) * self.reuse, disk, self.peers)
        self.runner = FakeRunner(geometry, rng, rng.choice([0, 0, 0.01, 0.03]), weights, limits.num_stages)
        proposer = rng.choice([None, None, NGramProposer(), Oracle(rng, windows, self.runner)])
        speculator = proposer and Speculator(proposer, rng.choice([None, 1, 4]), 16)
        cache = KvCache(geometry, weights.fingerprint, self.reuse, tiers.keeps_blocks)
        self.scheduler = Scheduler(cache, limits, speculator, weights)
        depth = limits.num_stages if limits.num_stages > 1 else rng.choice([1, 2, 2, 2, 3])
        self.loop = Loop(self.scheduler, self.runner, tiers, depth)
        self.allowance, self.resumed_jobs = 0, []
        self.trainer = Trainer(rng, self)
        self.failure_counts = Counter()  # For each request, the failed plans that had a chunk of it.
        self.runner.on_failure = self.count_failure

    def count_failure(self, plan):
        (step,) = (step for step in self.scheduler.in_flight if step.plan is plan)
        self.failure_counts.update({entry.sequence.request for entry in step.entries})

    def add(self, job):
        (request,) = job.requests
        self.allowance += WORK_BOUND * len(request.sequences) * request.max_length
        if request.search:  # Beams that do not fit together take turns, and may each replay at every step.
            self.allowance += job.params.n * request.max_length * (request.max_length - len(request.prompt))
        job.on_resume = self.resumed_jobs.append
        self.loop.add(job)

    def tick(self):
        self.disk.tick()
        self.peers.tick()
        self.trainer.tick()
        while self.resumed_jobs:
            job = self.resumed_jobs.pop()
            self.allowance += sum(request.max_length * len(request.sequences) for request in job.requests)
            self.trainer.events["streams resumed"] += not job.finished
            self.loop.apply_backpressure(job)
        if busy := self.loop.iterate():
            audit(self.scheduler)
        return busy or self.loop.is_holding or self.peers.transfers or self.scheduler.roster.leases

    def check(self):
        pool, totals = self.scheduler.cache.pool, self.scheduler.totals
        assert not self.scheduler.roster.waiting.paused
        assert (pool.num_held, pool._draining, self.scheduler.roster.first()) == (0, {}, None)
        assert totals.computed_tokens - totals.drafted_tokens <= self.allowance * (
            1 + self.trainer.num_drops + self.runner.num_failures
        ), "too much is recomputed"


class World:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        windowed = [(rng.randint(1, 12),), (rng.randint(1, 9), NO_WINDOW), (3, 10, 3)]
        self.windows, max_length = rng.choice([(NO_WINDOW,)] * 3 + windowed), rng.randint(6, 40)
        limits = Limits(
            rng.choice([1, 3, 8, 8, 20, 20]), rng.choice([1, 3, 7, 7, 16, 16, 64]), rng.choice([4, 1000])
        )
        self.shape = (rng, rng.choice([1, 2, 4, 4, 8]), self.windows, max_length, limits)
        self.workers, self.weights = [], FIRST_WEIGHTS
        self.control_rate = rng.choice([0, 0.02, 0.1])
        self.decode = self.new_worker()
        self.prefill = self.new_worker() if rng.random() < 0.3 else None
        self.loss_rate = rng.choice([0, 0, 0, 0.01])
        stems = [random_tokens(rng, rng.randint(1, max_length)) for _ in range(3)]
        self.clients = [
            random_client(rng, stems, max_length, limits.num_seats) for _ in range(rng.randint(4, 11))
        ]
        self.prefills = {}
        self.events = Counter()

    def new_worker(self):
        self.workers.append(Worker(*self.shape, self.weights))
        return self.workers[-1]

    def run(self):
        for tick in itertools.count():
            assert tick < MAX_TICKS, "the run does not end"
            for index, client in enumerate(self.clients):
                self.route(tick, index, client)
                # No client reads during a drain, which has to finish regardless.
                if self.rng.random() < 0.3 and not self.decode.loop.is_draining:
                    client.read_delta()
            if tick < 300 and self.rng.random() < self.loss_rate:
                self.lose_a_worker()
            if tick < 200 and self.rng.random() < self.control_rate:
                self.control()
            busy = [worker.tick() for worker in (self.decode, self.prefill) if worker]
            self.revoke_a_lease()
            if any(s.request.search and s.epoch > 1 for s in self.decode.scheduler.roster.running):
                self.events["beams preempted"] += 1
            if not any(busy) and all(client.jobs and client.jobs[-1].finished for client in self.clients):
                return

    def route(self, tick, index, client):
        pattern = client.request
        if (
            client.arrives_at == tick
            and self.prefill
            and not pattern.scoring
            and pattern.max_length > len(pattern.prompt)
        ):
            fields = {"lease": LeaseTerms(index), "owner": "" if self.prefill.reuse else index}
            self.prefills[index] = client.new_job(True, max_length=len(pattern.prompt) + 1, **fields)
            self.prefill.add(self.prefills[index])
        elif client.arrives_at == tick:
            self.submit(client)
        elif index in self.prefills and self.prefills[index].finished:
            owner = self.prefills.pop(index).requests[0].owner
            self.submit(client, peer=(self.prefill.loop.leases, index), owner=owner)
        if client.aborts_at == tick and index in self.prefills:
            self.prefill.loop.abort(self.prefills[index])
        elif client.aborts_at == tick:
            self.events.update(f"abort {state_of(s)}" for s in client.jobs[-1].requests[0].sequences)
            self.decode.loop.abort(client.jobs[-1])

    def control(self):
        """Each worker gets it at a moment of its own, so handoffs cross updates."""
        action, settle = self.rng.choice(Trainer.ACTIONS), self.rng.choice(["keep"] * 6 + ["wait", "abort"])
        if action == "update":  # Sometimes back to earlier weights, whose blocks may still be on the disk.
            self.weights = Weights(str(int(self.weights.version) + 1), str(self.rng.randrange(3)))
        for worker in filter(None, (self.decode, self.prefill)):
            worker.trainer.order(action, settle, self.weights)

    def submit(self, client, **fields):
        if not client.jobs:
            client.oldest = int(self.decode.runner.weights.version)
        client.jobs.append(client.new_job(**fields))
        self.decode.add(client.jobs[-1])

    def lose_a_worker(self):
        if self.prefill and self.rng.random() < 0.5:
            self.prefill.scheduler.roster.leases.clear()
            self.prefill, lost, self.prefills = self.new_worker(), self.prefills, {}
            stranded = [self.clients[index] for index in lost]
        else:
            self.decode = self.new_worker()
            stranded = [client for client in self.clients if client.jobs and not client.jobs[-1].finished]
        self.events["failovers"] += len(stranded)
        for client in stranded:
            self.submit(client)

    def revoke_a_lease(self):
        if (
            self.prefill
            and (leases := list(self.prefill.scheduler.roster.leases))
            and self.rng.random() < 0.03
        ):
            self.prefill.loop.leases.revoke(self.rng.choice(leases))
            self.events["leases revoked"] += 1

    def check(self):
        for worker in (self.decode, self.prefill):
            if worker:
                worker.check()
        counts = self.events
        for worker in self.workers:
            counts.update(worker.trainer.events)
            counts.update(asdict(worker.scheduler.totals))
            counts.update(
                {"failed steps": worker.runner.num_failures, "scores recalled": -worker.runner.num_scored}
            )
        counts["scores recalled"] += sum(len(job.requests[0].scores) for c in self.clients for job in c.jobs)
        counts["drafts rejected"] = counts["drafted_tokens"] - counts["accepted_tokens"]
        for client in self.clients:
            client.is_aborted = any(job in w.trainer.aborted for w in self.workers for job in client.jobs)
            job = client.jobs[-1]
            failure_count = sum(worker.failure_counts[job.requests[0]] for worker in self.workers)
            if failure_count:
                counts["requests failed twice" if job.error else "requests recovered"] += 1
            check_client(client, self.windows, failure_count)


def simulate(seed):
    """Return the names of the things that happened."""
    try:
        world = World(seed)
        world.run()
        world.check()
    except Exception as error:
        error.add_note(f'Replay it with: make sim ARGS="--first {seed} --count 1"')
        raise
    return set(+world.events)
