"""The standard workloads, and how a run of one is scored."""

import random
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from samebits.bench.client import Body
from samebits.bench.datasets import read_dataset
from samebits.bench.driver import Run
from samebits.bench.traffic import TOKEN_IDS
from samebits.errors import RequestError, StartupError

ENDING_TOKENS = 12


@dataclass(frozen=True)
class Workload:
    num_requests: int
    tokens_in: int
    tokens_out: int
    options: dict[str, Any] = field(default_factory=dict)
    endings: int = 0  # If set, each prompt is a context that is sent with this many endings.
    texts: tuple[str, ...] = ()  # Used in place of random prompts.

    def bodies(self, rng: random.Random) -> list[Body]:
        """Fresh each time, so that no run finds another's KV."""
        prompts: list[Any] = [rng.choices(TOKEN_IDS, k=self.tokens_in) for _ in range(self.num_requests)]
        if self.texts:
            prompts = [
                f"{rng.randrange(10**6)}. {text}" for text in rng.sample(self.texts, self.num_requests)
            ]
        if self.endings:
            prompts = [
                prompt + rng.choices(TOKEN_IDS, k=ENDING_TOKENS)
                for prompt in prompts
                for _ in range(self.endings)
            ]
        common = {"max_tokens": self.tokens_out, "ignore_eos": True, "temperature": 0} | self.options
        return [{"prompt": prompt} | common for prompt in prompts]

    def rate(self, run: Run) -> float:
        if wrong := {reply.completion_tokens for reply in run.replies} - {self._tokens_a_reply}:
            raise RequestError(f"a reply had {wrong.pop()} tokens, not {self._tokens_a_reply}")
        return self.num_credited(sum(reply.prompt_tokens for reply in run.replies)) / run.seconds

    def num_credited(self, num_inputs: int) -> int:
        """Output tokens, of the best beam only; input tokens if only one token is asked for."""
        each = self.tokens_out if self.options.get("use_beam_search") else self._tokens_a_reply
        return num_inputs if self.tokens_out == 1 else each * self.num_requests * (self.endings or 1)

    @property
    def _tokens_a_reply(self) -> int:
        return self.tokens_out * int(self.options.get("n", 1))


WORKLOADS = {
    "single": Workload(1, 128, 128),
    "batch": Workload(32, 128, 128),
    "rollouts": Workload(8, 128, 64, {"n": 8, "temperature": 1, "logprobs": 5, "stream": True}),
    "prefill": Workload(4, 1024, 1),
    "beams": Workload(4, 128, 64, {"use_beam_search": True, "best_of": 4, "n": 4, "temperature": 1}),
    "scoring": Workload(16, 200, 1, {"echo": True, "logprobs": 1}, endings=4),
    "long": Workload(4, 3000, 128),
}
PRESSURE, TIGHT_POOL = Workload(16, 128, 256), {"max_tokens": 2048}


def from_file(path: Path) -> Workload:
    """Up to 32 texts at a time from a JSONL data set."""
    texts = tuple(row["prompt"] for row in read_dataset(path) if isinstance(row.get("prompt"), str))
    if not texts:
        raise StartupError(f"{path} has no rows of text")
    return Workload(min(32, len(texts)), 0, 128, {"temperature": 1, "stream": True}, texts=texts)
