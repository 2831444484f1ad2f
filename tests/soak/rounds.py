"""The soak is rounds of load and faults. Between two, the deployment must hold nothing."""

import itertools
import json
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from soak.deployment import DECODE, PAUSES, PREFILL, SPARED
from soak.load import LostError, ask, draw_request
from soak.reference import Answer

NUM_CLIENTS = 24
MIN_ROUNDS = 12  # Before a kind of event that has not happened counts as a failure.
SPARED_COUNTERS = ("preemptions", "prompt_cached_tokens", "kv_transferred_tokens", "kv_transfer_failures")


class Soak:
    def __init__(self, deployment, reference, ledger, seed, round_size):
        self._deployment, self._reference, self._ledger = deployment, reference, ledger
        self._rng, self._round_size = random.Random(seed), round_size
        self._pauses = itertools.cycle(PAUSES)
        self._signals = itertools.cycle(
            [signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGKILL, signal.SIGTERM]
        )

    def run(self, minutes, on_round):
        ledger, start, number = self._ledger, time.monotonic(), 0

        def share_done():
            return (time.monotonic() - start) / (60 * minutes)

        # One round's answers are checked while the next runs.
        with ThreadPoolExecutor(1) as checker:
            checking = checker.submit(list)
            while share_done() < 1 or (ledger.missing() and number < MIN_ROUNDS):
                # The prefill worker is left alone after a while, so that its memory can be judged too.
                victim = PREFILL if number % 3 == 0 and (share_done() < 0.25 or not number) else DECODE
                answers = self._play_round(victim)
                checking.result()
                checking = checker.submit(self._check, answers)
                if leftovers := self._deployment.leftovers():
                    ledger.fail(f"after round {number}: {leftovers}")
                    break
                self._take_readings(with_memory=share_done() > 0.5)
                on_round(number := number + 1, time.monotonic() - start)
            checking.result()

    def _play_round(self, victim):
        rng = self._rng
        tasks = [
            partial(self._request, *draw_request(rng), rng.randint(1, 20) if rng.random() < 0.15 else None)
            for _ in range(self._round_size)
        ]
        # Faults take their turn among the requests, so they come under load however fast the machine is.
        faults = [partial(self._update, how) for how in ("recompute", "drain", next(self._pauses))]
        for fault in (*faults, partial(self._kill, victim, next(self._signals))):
            tasks.insert(rng.randrange(NUM_CLIENTS, len(tasks)), fault)
        with ThreadPoolExecutor(NUM_CLIENTS) as clients:
            return [answer for answer in clients.map(lambda task: task(), tasks) if answer]

    def _request(self, kind, body, patience):
        deployment, oldest = self._deployment, self._deployment.version_agreed
        try:
            choices = ask(deployment.router, body, patience)
        except LostError as error:
            return self._ledger.fail(f"a request was lost: {error}\n{json.dumps(body)}")
        if choices is None:
            return self._ledger.count(
                f"disconnects {'from a stream' if body['stream'] else 'before a reply'}"
            )
        return Answer(kind, body, choices, range(oldest, deployment.version_sent + 1))

    def _update(self, how):
        self._deployment.update(how)
        self._ledger.count(f"updates: {how}")

    def _kill(self, role, how):
        process = self._deployment.process(role)
        process.send_signal(how)
        process.wait()
        self._ledger.count(f"signals: {how.name}")
        self._ledger.count(f"kills of the {role} worker")

    def _check(self, answers):
        count = self._ledger.count
        for answer in answers:
            if fault := self._reference.fault(answer):
                self._ledger.fail(f"an answer is wrong: {fault:.2000}\n{json.dumps(answer.body)}")
            count(f"answers: {answer.kind}")
            count("answers streamed" if answer.body["stream"] else "answers not streamed")
            count("answers with several choices", len(answer.choices) > 1)
            count("answers that span an update", len(answer.versions) > 1)
            count("beams that span an update", len(answer.versions) > 1 and answer.kind == "beams")
            count("tokens checked", sum(len(choice["token_ids"]) for choice in answer.choices))

    def _take_readings(self, with_memory):
        deployment, events = self._deployment, self._ledger.events
        spared = deployment.metrics(SPARED)
        for name in SPARED_COUNTERS:
            events[f"{SPARED}: {name}"] = int(spared[f"{name}_total"])
        for name in ("failovers", "handoffs"):
            events[f"router: {name}"] = int(deployment.router.metric(f"{name}_total"))
        # An update also replaces a step's buffers, which take memory only as far as steps have used them
        # since. Without one here, the readings would swing by their size, and hide a small leak.
        deployment.update("recompute")
        if with_memory:
            self._ledger.note_memory(deployment.resident_bytes())
