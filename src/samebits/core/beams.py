"""Beam search. Beams are ordinary sequences that each report their best candidates; this picks among them.

With no diversity rate and one width, the rules are those of transformers' `generate`.
"""

import functools
import heapq
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from decimal import Context, Decimal
from typing import Literal, NamedTuple

from samebits.core.plan import Token
from samebits.core.sequence import Ending, Sequence, Watcher


class Branch(NamedTuple):
    """A beam and one more token."""

    parent: Sequence
    token: Token
    score: float
    watcher: Watcher  # It has seen the token.
    ending: Ending | None

    def extend(self, beam: Sequence) -> None:
        beam.tokens.append(self.token.id)
        beam.records.append(self.token)
        beam.score, beam.watcher, beam.ending, beam.outcome = self.score, self.watcher, self.ending, None


@dataclass
class BeamSearch:
    widths: tuple[int, ...]  # For each step; the last one repeats.
    length_penalty: float = 0.0
    early_stopping: bool | Literal["never"] = True
    diversity_rate: float = 0.0
    finished: list[Sequence] = field(default_factory=list)  # The best first.

    def advance(self, beams: list[Sequence]) -> list[Branch]:
        """The branches that go on, the best first. There are none once the search is over."""
        length = len(beams[0].records) + 1
        width = self.widths[min(length, len(self.widths)) - 1]
        survivors: list[Branch] = []
        for place, (parent, token, score) in enumerate(self._candidates(beams)):
            watcher = parent.watcher.copy()
            is_full = len(parent.tokens) + 1 >= parent.request.max_length
            branch = Branch(
                parent,
                token,
                score,
                watcher,
                watcher.push(token.id) or (Ending("length") if is_full else None),
            )
            if not branch.ending:
                survivors.append(branch)
            elif place < width:
                self.finished.append(parent.fork())
                branch.extend(self.finished[-1])
                self.finished[-1].finished = True
                self.finished[-1].share_prompt()
            if len(survivors) == width or (is_full and place >= width):
                break
        self.finished = self.ranked(self.finished)[: max(self.widths)]
        return survivors if survivors and self._could_improve(survivors, length) else []

    def ranked(self, beams: list[Sequence]) -> list[Sequence]:
        return sorted(beams, key=lambda beam: -self._normalize(beam.score, len(beam.records)))

    def _candidates(self, beams: list[Sequence]) -> Iterator[tuple[Sequence, Token, float]]:
        """The best first. Ties go by the parent's place, then by token id."""
        parents = sorted(beams, key=lambda beam: (-beam.score, beam.tokens))
        for _, place, index in heapq.merge(*map(self._keys, parents, itertools.count())):
            parent = parents[place]
            assert parent.outcome
            assert parent.outcome.candidates
            id, score, logprob, rank = (column[index] for column in parent.outcome.candidates)
            token = parent.outcome._replace(id=int(id), logprob=logprob, rank=int(rank), candidates=None)
            yield parent, token, parent.score + score

    def _keys(self, parent: Sequence, place: int) -> Iterator[tuple[float, int, int]]:
        """Lazily, since of the width-squared candidates only a few times the width are ever looked at."""
        assert parent.outcome
        assert parent.outcome.candidates
        for index, score in enumerate(parent.outcome.candidates.scores):
            yield -(parent.score + score + self.diversity_rate * place), place, index

    def _could_improve(self, survivors: list[Branch], length: int) -> bool:
        if len(self.finished) < max(self.widths):
            return True
        if self.early_stopping is True:
            return False
        if self.early_stopping == "never" and self.length_penalty > 0:
            request = survivors[0].parent.request
            length = request.max_length - len(request.prompt)
        worst, best = self.finished[-1], max(branch.score for branch in survivors)
        return self._normalize(best, length) > self._normalize(worst.score, len(worst.records))

    def _normalize(self, score: float, length: int) -> float:
        # The C library's pow may differ in its last bit between machines, and Decimal's does not.
        return score / _power(max(length, 1), self.length_penalty)


@functools.lru_cache(maxsize=4096)
def _power(base: int, exponent: float) -> float:
    return float(Context(prec=20).power(base, Decimal(exponent)))
