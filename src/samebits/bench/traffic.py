"""What a run sends, and when."""

import itertools
import random
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from samebits.bench.client import Body
from samebits.bench.datasets import read_dataset

TOKEN_IDS = range(100, 32_000)  # Ordinary tokens in any current vocabulary.
NUM_SYNTHETIC = 64


class Lengths(NamedTuple):
    mean: int
    stdev: int = 0

    def draw(self, rng: random.Random) -> int:
        return max(1, round(rng.gauss(self.mean, self.stdev)))


def random_prompts(count: int, lengths: Lengths, rng: random.Random) -> list[Body]:
    return [{"prompt": rng.choices(TOKEN_IDS, k=lengths.draw(rng))} for _ in range(count)]


def arrivals(count: int, rate: float, rng: random.Random) -> list[float]:
    """A Poisson process, as independent users make."""
    return list(itertools.accumulate((rng.expovariate(rate) for _ in range(count - 1)), initial=0.0))


@dataclass(frozen=True)
class Traffic:
    dataset: Path | None
    num_requests: int | None
    input_mean: int
    input_stdev: int
    output_mean: int
    output_stdev: int
    concurrency: int | None
    request_rate: float | None
    ignore_eos: bool
    extra_body: Body
    seed: int

    def draw(self) -> tuple[list[Body], list[float]]:
        """The bodies, and when each is due."""
        rng, outputs = random.Random(self.seed), Lengths(self.output_mean, self.output_stdev)
        bodies = [self._body({"max_tokens": outputs.draw(rng)} | row) for row in self._rows(rng)]
        return bodies, arrivals(len(bodies), self.request_rate, rng) if self.request_rate else []

    def warm_up(self, like: Body) -> Body:
        """A short request on the same route, which leaves nothing in the cache for the others."""
        hello = {"messages": [{"role": "user", "content": "Hi"}]} if "messages" in like else {"prompt": "Hi"}
        return self._body(hello | {"max_tokens": 4})

    def _body(self, row: Body) -> Body:
        full_length = {"ignore_eos": True} if self.ignore_eos else {}  # Strict servers refuse even `false`.
        return {"stream": True, "temperature": 0} | full_length | row | self.extra_body

    def _rows(self, rng: random.Random) -> list[Body]:
        if not self.dataset:
            lengths = Lengths(self.input_mean, self.input_stdev)
            return random_prompts(self.num_requests or NUM_SYNTHETIC, lengths, rng)
        rows = read_dataset(self.dataset, self.num_requests)
        return list(itertools.islice(itertools.cycle(rows), self.num_requests or len(rows)))
