"""How much to draft. A draft never changes a token, so all that is decided here is speed."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from samebits.core.sequence import Sequence

MAX_STRENGTH = 8
MAX_ADAPTIVE_LENGTH = 11
PRIOR_WEIGHT = 4
HOPEFUL_SHARE = 1 / 4
FADE_STEPS, FADE = 64, 0.8  # Old verdicts fade, so a kind of draft that was given up is tried again.


class Proposer(Protocol):
    cost: float  # Of drafting one position, as a share of the target's shortest step.

    def strength(self, sequence: Sequence, least: int) -> int:
        """How strong its evidence is, up to MAX_STRENGTH. It may say 0 for anything below `least`."""

    def propose(self, wanted: list[tuple[Sequence, int]]) -> list[list[int]]:
        """For each sequence, up to that many tokens."""

    def close(self) -> None: ...


class Draft(NamedTuple):
    tokens: list[int]
    greedy: bool
    strength: int


class Speculator:
    """Unless the length is fixed, a token is drafted if its chance outweighs the time of its row."""

    def __init__(self, proposer: Proposer, fixed_length: int | None, rows_per_pass: float) -> None:
        """`rows_per_pass` rows take as long to compute as the weights take to read."""
        self.proposer, self._fixed_length, self._rows_per_pass = proposer, fixed_length, rows_per_pass
        # Tokens kept and tokens judged, by whether they were greedy and by strength.
        self._counts = {(greedy, s): [0.0, 0.0] for greedy in (False, True) for s in range(MAX_STRENGTH + 1)}
        self._num_steps = 0
        self._lengths: dict[bool, list[int]] = {}
        self._strengths: dict[Sequence, int] = {}
        self._break_even = 0.0

    def begin_step(self, num_rows: int) -> None:
        self._break_even = (num_rows + 1) / (num_rows + self._rows_per_pass) + self.proposer.cost
        self._lengths, self._strengths = {}, {}
        self._num_steps += 1
        if self._num_steps % FADE_STEPS == 0:
            self._counts = {kind: [count * FADE for count in counts] for kind, counts in self._counts.items()}

    def draft(
        self, sequences: list[Sequence], grant: Callable[[Sequence, int], int]
    ) -> dict[Sequence, Draft]:
        """`grant` cuts a length down to the room that there is."""
        lengths = (
            (sequence, self._length(sequence, 0)) for sequence in sequences if not sequence.num_pending
        )
        wanted = [
            (sequence, granted)
            for sequence, length in lengths
            if length and (granted := grant(sequence, length))
        ]
        return {
            sequence: Draft(tokens, sequence.request.sampling.greedy, self._strengths[sequence])
            for (sequence, _), tokens in zip(
                wanted, self.proposer.propose(wanted) if wanted else [], strict=True
            )
            if tokens
        }

    def is_worth_waiting(self, drawing: list[Sequence]) -> bool:
        """Whether enough could draft from the tokens in flight to give up overlapping the next step."""
        num_hopeful = sum(1 for sequence in drawing if self._length(sequence, 1))
        return num_hopeful >= (1 if self._fixed_length else max(1, len(drawing) * HOPEFUL_SHARE))

    def observe(self, draft: Draft, num_kept: int) -> None:
        for index in range(min(num_kept + 1, len(draft.tokens))):
            counts = self._counts[draft.greedy, min(draft.strength + index, MAX_STRENGTH)]
            counts[0] += index < num_kept
            counts[1] += 1

    def _length(self, sequence: Sequence, gain: int) -> int:
        if not sequence.request.may_draft:
            return 0
        greedy = sequence.request.sampling.greedy
        if greedy not in self._lengths:
            self._lengths[greedy] = [
                self._best_length(greedy, strength) for strength in range(MAX_STRENGTH + 1)
            ]
        lengths = self._lengths[greedy]
        if sequence not in self._strengths:
            least = next((strength for strength, length in enumerate(lengths) if length), None)
            self._strengths[sequence] = (
                0 if least is None else self.proposer.strength(sequence, max(1, least - 1))
            )
        return lengths[min(self._strengths[sequence] + gain, MAX_STRENGTH)]

    def _best_length(self, greedy: bool, strength: int) -> int:
        if not strength:
            return 0
        if self._fixed_length:
            return self._fixed_length
        chance = expected = 1.0
        for length in range(MAX_ADAPTIVE_LENGTH):
            reached = min(strength + length, MAX_STRENGTH)
            kept, judged = self._counts[greedy, reached]
            chance *= (kept + PRIOR_WEIGHT * reached / (reached + 2)) / (judged + PRIOR_WEIGHT)
            if chance < self._break_even * expected:
                return length
            expected += chance
        return MAX_ADAPTIVE_LENGTH
