"""Random requests, and the clients that send them."""

import math
from array import array
from dataclasses import dataclass, field, replace

from samebits import SamplingParams
from samebits.core.beams import BeamSearch
from samebits.core.plan import Report, Sampling
from samebits.core.sequence import Request, Sequence
from samebits.engine.job import Job
from samebits.text.detokenizer import Detokenizer, TextRules
from sim.device import POISON, VOCABULARY


class Guided(Detokenizer):
    """A grammar that forbids two tokens, chosen by a hash of all the tokens before."""

    state = 0

    def push(self, token):
        self.state = hash((self.state, token))
        return super().push(token)

    def allowed(self, draft):
        masks, state = [], self.state
        for token in [*draft, None]:
            masks.append(bytes([255 & ~(3 << state % 4)]))
            if token is None or not masks[-1][0] >> token & 1:
                break
            state = hash((state, token))
        return masks


@dataclass
class LoggedSearch(BeamSearch):
    """It notes the weights of each round of candidates."""

    rounds: list = field(default_factory=list)

    def advance(self, beams):
        (weights,) = {beam.outcome.weights for beam in beams}
        self.rounds.append(weights)
        return super().advance(beams)


@dataclass
class Client:
    request: Request  # A pattern. Each job gets a copy.
    rules: TextRules
    params: SamplingParams
    interval: int | None
    resumed: list[list[int]]
    arrives_at: int
    aborts_at: int | None
    jobs: list[Job] = field(default_factory=list)  # More than one if a worker was lost.
    max_unread_tokens: float = math.inf
    received: dict = field(default_factory=dict)  # For each job, the deltas that have been read.
    is_aborted: bool = False  # By a control.
    oldest: int = 0  # The version of the weights at its arrival.

    def watcher(self):
        return (Guided if self.request.is_guided else Detokenizer)(self.rules)

    def read_delta(self):
        if self.jobs and (delta := self.jobs[-1].take_delta()):
            self.received.setdefault(self.jobs[-1], []).append(delta)

    def list_deltas(self, job):
        return [*self.received.get(job, ()), *job.deltas]

    def deltas(self, index):
        return [delta for job in self.jobs for delta in self.list_deltas(job) if delta.choice == index]

    def new_job(self, is_prefill=False, **fields):
        """As a router does: it resumes from what has been delivered."""
        search = self.request.search and replace(self.request.search, finished=[], rounds=[])
        request = replace(self.request, sequences=[], scores=[], search=search, **fields)
        for index, resumed in enumerate(self.resumed):
            delivered = [] if self.params.is_contest else [t.id for d in self.deltas(index) for t in d.tokens]
            Sequence(request, self.watcher(), [] if is_prefill else resumed + delivered)
        job = Job(self.params, self.interval)
        job.max_unread_tokens = math.inf if is_prefill else self.max_unread_tokens
        job.add_request(request)
        return job


def random_tokens(rng, count):
    return rng.choices(range(VOCABULARY), k=count)


def random_client(rng, stems, max_length, max_width):
    stem = rng.choice(stems)
    prompt = stem[: rng.choice([len(stem), rng.randrange(len(stem))])] + random_tokens(rng, rng.randrange(4))
    prompt = prompt[: max_length - 1] or [0]
    scoring = Sampling(report=Report.RAW) if rng.random() < 0.3 else None
    if scoring and len(prompt) > 1 and rng.random() < 0.05:
        prompt[-1] = POISON
    sampling = Sampling(
        greedy=rng.random() < 0.3,
        seed=rng.randrange(3),
        report=Report.RAW,
        presence_penalty=rng.choice([0, 0, 1]),
    )
    limit = rng.choice([max_length, max_length, rng.randint(len(prompt), max_length)])
    request = Request(array("i", prompt), sampling, limit, scoring, rng.choice([b"", b"", b"salt"]))
    request.priority = rng.choice([0.5, 0.5, 0.5, 0.1, 0.9])
    rules = TextRules(
        lambda token: b"abcde"[token : token + 1],
        stop_ids={0: 0} if rng.random() < 0.2 else {},
        stop_strings=("bcd",) if rng.random() < 0.3 else (),
        min_tokens=rng.choice([0, 5]),
    )
    width, resumed = rng.choice([1, 1, 1, 2, 4]), []
    if limit > len(prompt) and width <= max_width and rng.random() < 0.2:
        widths = rng.choice([(width,), (width,), (1, width, max(1, width - 1))])
        request.search = LoggedSearch(widths, rng.choice([0, 1]), rng.choice([True, False, "never"]))
        request.sampling = replace(sampling, num_candidates=VOCABULARY)
        request.max_length = min(limit, len(prompt) + 12)
    best_of = width + 1 if not request.search and rng.random() < 0.1 else width
    params = SamplingParams(n=width, best_of=best_of, use_beam_search=bool(request.search))
    for _ in range(1 if request.search else best_of):
        resumes = not params.is_contest and rng.random() < 0.1
        resumed.append(random_tokens(rng, rng.randint(0, limit - len(prompt))) if resumes else [])
    request.edits_logits = rng.random() < 0.05
    request.is_guided = rng.random() < 0.15
    arrives_at = rng.choice([0, rng.randrange(30), rng.randrange(150)])
    aborts_at = arrives_at + rng.randrange(40) if rng.random() < 0.12 else None
    interval, max_unread_tokens = rng.choice([None, 1, 1, 3]), rng.choice([math.inf] * 6 + [0, 6])
    return Client(
        request, rules, params, interval, resumed, arrives_at, aborts_at, max_unread_tokens=max_unread_tokens
    )
