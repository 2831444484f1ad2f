"""Drafts what followed the last time that a sequence's latest tokens occurred in it."""

import itertools

from samebits.core.sequence import Sequence
from samebits.core.speculation import MAX_STRENGTH


class NGramProposer:
    """It keeps no index: searching a few kilobytes costs less than maintaining one in Python."""

    cost = 0.0

    def __init__(self, longest: int = MAX_STRENGTH) -> None:
        self._longest = longest

    def strength(self, sequence: Sequence, least: int) -> int:
        return min(self._match(sequence, least)[0], MAX_STRENGTH)

    def propose(self, wanted: list[tuple[Sequence, int]]) -> list[list[int]]:
        # A match near the end means a loop, which is drafted round again.
        follows = (
            (sequence.tokens[self._match(sequence, 1)[1] :][:count], count) for sequence, count in wanted
        )
        return [list(itertools.islice(itertools.cycle(tokens), count)) for tokens, count in follows]

    def close(self) -> None:
        """It holds nothing."""

    def _match(self, sequence: Sequence, least: int) -> tuple[int, int]:
        """The length of the longest suffix that occurs earlier, and where its latest occurrence ends."""
        data, size = sequence.tokens.tobytes(), sequence.tokens.itemsize
        best, end, length = (0, len(sequence.tokens)), len(data) - size, least
        while length <= self._longest and (start := data.rfind(data[-length * size :], 0, end)) >= 0:
            end = start + length * size
            if start % size:  # It straddles tokens.
                end -= 1
            else:
                best, length = (length, end // size), length + 1
        return best
