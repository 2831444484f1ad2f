"""Control actions on one worker, as `Controls` would bring them to its loop."""

from collections import Counter, deque

from samebits.engine.interlude import Interlude


def state_of(sequence):
    if sequence.finished:
        return "finished"
    if sequence.tables:
        return "fetching" if sequence.is_fetching else "in flight" if sequence.num_pending else "running"
    return "preempted" if sequence.most_planned else "queued"


class Trainer:
    ACTIONS = ("update", "update", "update", "recompute", "reset", "pause", "release")

    def __init__(self, rng, worker):
        self.rng, self.loop, self.runner, self.scheduler = rng, worker.loop, worker.runner, worker.scheduler
        self.orders, self.last = deque(), None
        self.aborted, self.events, self.num_drops = set(), Counter(), 0

    def order(self, action, settle, weights):
        self.orders.append((action, settle, weights))

    def tick(self):
        if (self.last and not self.last.done.done()) or self.rng.random() < 0.5:
            return
        if self.loop.holds and self.rng.random() < 0.3:
            self.send(self.loop.holds.clear, "keep")
        elif self.orders:
            action, settle, weights = self.orders.popleft()
            self.events[f"{action} at depth {len(self.scheduler.in_flight)}"] += 1
            self.send(lambda: self.act(action, weights), "keep" if self.loop.holds else settle)

    def send(self, action, settle):
        if settle == "abort":
            self.aborted.update(self.loop._jobs.values())
        if settle == "wait" and self.scheduler.roster.waiting.paused:
            self.events["drains with a paused stream"] += 1
            self.num_drops += 1
        self.last = Interlude(action, settle)
        self.loop.interrupt(self.last)

    def act(self, action, weights):
        assert not self.runner.queued
        assert self.last.settle != "wait" or not self.scheduler.roster.first()
        self.note_states(action)
        if action == "update":
            self.runner.weights = weights
        if action in ("pause", "release"):
            self.loop.holds.add(action)
        if action == "reset":
            self.loop.forget_prefixes()
        elif action != "pause":
            self.loop.recompute(self.runner.weights, keep_tiers=action == "release")
        if action == "release":
            self.runner.scramble()
        self.num_drops += action != "pause"

    def note_states(self, action):
        roster, stages = self.scheduler.roster, self.scheduler.limits.num_stages
        for sequence in (*roster.running, *roster.waiting):
            request = sequence.request
            states = {
                state_of(sequence): True,
                f"on {stages} stages": True,
                "half prefilled": 0 < sequence.num_computed < len(request.prompt),
                "half scored": 0 < len(request.scores) < request.num_scores,
                "after a prefix hit": sequence.tables and sequence.num_hit,
                "in mid-transfer": sequence.is_fetching and sequence.fetched_from_peer,
                "beams": request.search and sequence.records,
                "a beam that has had its turn": sequence.outcome,
            }
            self.events.update(f"{action} {state}" for state, holds in states.items() if holds)
        self.events[f"{action} with leases"] += len(roster.leases)
