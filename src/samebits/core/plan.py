"""The plain data that passes between the core and a runner."""

from array import array
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple, Protocol

NO_TOKEN = -1
NO_BLOCK = -1
MAX_IN_FLIGHT = 2  # Plans that a runner must be able to hold.

type BlockData = bytes | memoryview


class Report(IntEnum):
    """The distribution that logprobs describe."""

    NOTHING = 0
    RAW = 1
    TEMPERATURE = 2
    PROCESSED = 3


@dataclass(frozen=True, slots=True)
class Sampling:
    """How logits become a token. The defaults change nothing."""

    greedy: bool = True
    seed: int = 0
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repeat_from: int = 0  # The first position that the repetition penalty sees.
    count_from: int = 0  # The first that the other two count; never before `repeat_from`.
    bias_tokens: array[int] = field(default_factory=lambda: array("i"))
    bias_values: array[float] = field(default_factory=lambda: array("f"))
    report: Report = Report.NOTHING
    num_top: int = 0
    num_candidates: int = 0  # For beams: how many of the best processed tokens to list.

    @property
    def needs_history(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty)


class Read(NamedTuple):
    """A use of one row of logits: to draw the token at `position`, or to score `target` there."""

    sampling: Sampling
    position: int
    sample: int = 0
    target: int = NO_TOKEN
    banned: array[int] = array("i")
    keeps_logits: bool = False
    allowed: bytes = b""  # If set, a bit for each token id that may be drawn, in 32-bit words.
    # `hash_tokens` of the tokens before `position`. The runner extends it by a token that it feeds back.
    prefix_hash: int = 0


class Chunk(NamedTuple):
    """Consecutive tokens of one sequence, whose KV the step computes.

    A negative token, -1 - i, stands for the outcome of read i of the plan before, which the host
    has not seen yet. `reads` belong to the last `len(reads)` tokens.
    """

    start: int
    tokens: array[int]
    tables: list[list[int]]  # The blocks of each group; NO_BLOCK where its window has passed.
    reads: list[Read]
    history: array[int] | None = None  # The tokens before `start`, if a penalty needs them.


class Weights(NamedTuple):
    """Which weights a step runs on."""

    version: str = "0"  # Only a label.
    fingerprint: str = ""


@dataclass(slots=True)
class Plan:
    """One step. Its block copies, as (source, target), run first."""

    number: int
    weights: Weights
    copies: list[tuple[int, int]] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)


class Candidates(NamedTuple):
    """The best tokens of a processed distribution, best first."""

    ids: list[int]
    scores: list[float]  # Their processed logprobs.
    logprobs: list[float]  # As reported.
    ranks: list[int]


class Token(NamedTuple):
    """The outcome of a read. A token and all that is known of it travel as this one record."""

    id: int  # NO_TOKEN if the logits were not finite.
    logprob: float
    rank: int
    top_ids: list[int]
    top_logprobs: list[float]
    weights: Weights
    candidates: Candidates | None = None
    logits: Any = None  # A NumPy row, if the read keeps it.

    @property
    def weight_version(self) -> str:
        return self.weights.version

    def ranked(self, count: int) -> dict[int, tuple[float, int]]:
        """The logprob and rank of this token, and then of up to `count` of the best."""
        best = {id: (self.top_logprobs[place], place + 1) for place, id in enumerate(self.top_ids[:count])}
        return {self.id: (self.logprob, self.rank)} | best


class Runner(Protocol):
    """A device that runs plans, in the order given."""

    def launch(self, plan: Plan) -> None:
        """Queue a plan, and return at once."""

    def collect(self) -> list[Token]:
        """Wait for the oldest plan in flight. Return the outcomes of its reads, in order."""

    def redraw(self, read: Read, history: array[int], raw: Any, edited: Any) -> Token:
        """Draw again from logits that the host has edited. Raw logprobs still describe `raw`."""

    def read_block(self, block: int, group: int) -> bytes:
        """The KV in a block that no plan in flight writes."""

    def write_block(self, block: int, group: int, data: BlockData) -> None:
        """Fill a block that no plan in flight uses."""

    def close(self) -> None: ...
