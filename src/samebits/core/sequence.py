"""Requests and their sequences.

A sequence has no phase. It is its tokens and a count of those whose KV exists, and every step
works on the gap between the two, whether that is a prompt, a replay or one new token.
"""

import copy
from array import array
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

from samebits.core.lease import LeaseTerms
from samebits.core.plan import Sampling, Token
from samebits.core.token_hash import hash_tokens

if TYPE_CHECKING:
    from samebits.core.beams import BeamSearch

FinishReason = Literal["stop", "length", "cancelled"]
_NO_TOKENS = array("i")


class Ending(NamedTuple):
    finish_reason: FinishReason
    stop_reason: str | int | None = None


class Watcher(Protocol):
    """Follows one sequence's output on behalf of the text layer."""

    def push(self, token: int) -> Ending | None:
        """Take the next token, and say whether the sequence stops at it."""

    def banned(self, num_generated: int) -> array[int]:
        """The tokens that may not follow that many generated ones."""

    def allowed(self, draft: list[int]) -> list[bytes]:
        """The mask of the next token, and one more for each token of the draft that could go on.

        An empty mask allows all. One of zeros allows nothing, and `dead_end` then says why.
        """

    def dead_end(self) -> str | None: ...

    def copy(self) -> Watcher: ...


@dataclass(eq=False, slots=True)
class Request:
    """One prompt, and what its sequences have in common."""

    prompt: array[int]
    sampling: Sampling
    max_length: int  # Of prompt and output together.
    scoring: Sampling | None = None  # Set if the prompt's logprobs are wanted.
    cache_salt: bytes = b""
    priority: float = 0.5  # Higher goes first.
    search: BeamSearch | None = None
    edits_logits: bool = False
    is_guided: bool = False  # Its watchers' masks depend on every token before.
    kept_logits: range = range(0)  # The positions whose tokens come with the logits that scored them.
    lease: LeaseTerms | None = None  # Set if it is to leave one behind for its prompt.
    has_leased: bool = False
    peer: Any = None  # Another worker that holds the prompt's KV, until that has been asked.
    owner: object = None  # Only requests with the same one share blocks. None leaves it to the cache.
    rank: tuple[float, ...] = ()
    sequences: list[Sequence] = field(default_factory=list)  # Of a search, the beams that are alive.
    num_forks: int = 0
    scores: list[Token] = field(default_factory=list)  # For each prompt token but the first.
    num_scores_planned: int = 0
    num_cached_tokens: int | None = None  # None until a sequence has started.
    error: str | None = None
    prompt_hash: int = 0  # `hash_tokens(prompt)`, computed unless given. Greedy sampling does not use it.

    def __post_init__(self) -> None:
        if not self.sampling.greedy and not self.prompt_hash:
            self.prompt_hash = hash_tokens(self.prompt)

    @property
    def num_scores(self) -> int:
        return len(self.prompt) - 1 if self.scoring else 0

    @property
    def needs_host(self) -> bool:
        """Whether each draw has to come back before the next position can be planned."""
        return self.is_guided or not self.may_draft

    @property
    def may_draft(self) -> bool:
        return not self.edits_logits and self.search is None


class Sequence:
    def __init__(self, request: Request, watcher: Watcher, resumed: Collection[int] = ()) -> None:
        self.request = request
        self.index = len(request.sequences)
        self.rank: tuple[float, ...] = ()  # Lower goes first, and may take memory from higher.
        self.watcher = watcher
        self.tokens = request.prompt  # Shared, and so read-only, until `copy_prompt`.
        self._output_tokens = _NO_TOKENS  # The tokens after the prompt, while that is shared.
        self.token_hash = request.prompt_hash  # Extended by each appended token.
        self.records: list[Token] = []  # Appended here; a streaming job removes those it has sent.
        self.ending: Ending | None = None
        self.finished = False  # Ended, and the prompt's scores are in.

        self.score = 0.0  # Of a beam: the sum that it is ranked by.
        self.outcome: Token | None = None  # Of a beam: its candidates, until its siblings have theirs.

        # Draws in flight outlive a preemption: the token is the same whoever holds the KV.
        self.num_pending = 0
        self.last_draw = (0, 0)  # Its plan's number, and its read's index there.

        self.tables: list[list[int]] = []  # Empty unless it is running.
        self.keys: list[bytes] = []  # One for each full block of confirmed tokens.
        self.num_hit = 0  # Tokens whose KV it started from.
        self.num_computed = 0  # Tokens whose KV exists.
        self.num_planned = 0  # The same, once the plans in flight are done.
        self.most_planned = 0
        self.last_step = 0  # The last plan that uses the blocks.
        self.epoch = 0  # Counts the times that the KV was given up.
        self.tail_at = 0  # Where it was preempted or forked: a prefix that ends there has a key.
        self.is_fetching = False
        self.hit_before_fetch: int | None = None  # Set from a fetch's answer until the next start.
        self.fetched_from_peer = False

        request.sequences.append(self)
        self._check_length()
        if resumed:
            self.copy_prompt()
            for token in resumed:
                if not self.ending:
                    self.append(token)
            self.share_prompt()

    def __lt__(self, other: Sequence) -> bool:
        return self.rank < other.rank

    def copy_prompt(self) -> None:
        """Make `tokens` complete and writable. The scheduler calls this before it reads them."""
        if self.tokens is self.request.prompt:
            self.tokens, self._output_tokens = self.tokens + self._output_tokens, _NO_TOKENS

    def share_prompt(self) -> None:
        """Free its copy of the prompt. Only for a sequence with no KV and no draw to come."""
        if self.tokens is not (prompt := self.request.prompt):
            self.tokens, self._output_tokens = prompt, self.tokens[len(prompt) :]

    def release_prompt(self) -> None:
        """For a sequence with no KV: free its prompt copy and keys, unless a draw has yet to be appended."""
        if self.finished or not (self.num_pending or self.outcome):
            self.share_prompt()
            self.keys = []

    def fork(self) -> Sequence:
        """A copy that holds no KV, and comes after its siblings."""
        child = copy.copy(self)
        child.tokens, child.records, child.keys = self.tokens[:], self.records[:], self.keys[:]
        child.tables, child.num_computed, child.num_planned = [], 0, 0
        self.request.num_forks += 1
        child.rank = (*self.request.rank, self.request.num_forks)
        return child

    def append(self, token: int) -> None:
        self.tokens.append(token)
        if not self.request.sampling.greedy:
            self.token_hash = hash_tokens((token,), self.token_hash)
        self.ending = self.watcher.push(token)
        self._check_length()

    def _check_length(self) -> None:
        if not self.ending and len(self.tokens) >= self.request.max_length:
            self.ending = Ending("length")

    def forget_weights(self) -> None:
        """Drop all that the old weights made and that is not yet a record."""
        self.keys, self.tail_at, self.outcome = [], 0, None
        if len((request := self.request).scores) < request.num_scores:  # One prompt has one model's scores.
            request.scores, request.num_scores_planned = [], 0

    def num_wanted(self, feeder: int | None) -> int:
        """How many tokens should have KV after the next plan. Zero if there is nothing to do in it.

        `feeder` is the plan whose draws the runner can feed to that one, if there is any.
        """
        request, length = self.request, len(self.tokens) + self.num_pending
        if self.ending or self.outcome or length >= request.max_length:
            return request.num_scores if request.num_scores_planned < request.num_scores else 0
        if self.num_pending and (self.num_pending > 1 or self.last_draw[0] != feeder):
            return 0
        return length
