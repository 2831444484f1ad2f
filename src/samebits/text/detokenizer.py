"""One sequence's text, a token at a time, and the stops that end it."""

import bisect
import codecs
import copy
import functools
from array import array
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Self

from samebits.core.sequence import Ending

Utf8Decoder = codecs.getincrementaldecoder("utf-8")

TOO_COMPLEX = "its grammar is too complex to follow, or matches no text that goes on from here"
ONLY_STOPS = "its grammar can go on only with a token that would stop it"
ALL_BANNED = "its bans or logits processors leave no token to draw"
DEAD_ENDS = (TOO_COMPLEX, ONLY_STOPS, ALL_BANNED)


@dataclass(frozen=True)
class TextRules:
    token_bytes: Callable[[int], bytes]
    hidden_ids: frozenset[int] = frozenset()  # These add no text.
    stop_ids: dict[int, str | int | None] = field(default_factory=dict)  # With their stop reasons.
    stop_strings: tuple[str, ...] = ()  # Sorted.
    include_stop: bool = False
    min_tokens: int = 0
    bad_ids: tuple[int, ...] = ()

    @functools.cached_property
    def bans(self) -> tuple[array[int], array[int]]:
        """Before `min_tokens`, and after. There can be thousands, and every step copies them."""
        return array("i", {*self.bad_ids, *self.stop_ids}), array("i", self.bad_ids)


def _begins_a_stop(text: str, stops: tuple[str, ...]) -> bool:
    following = bisect.bisect_right(stops, text)
    return following < len(stops) and stops[following].startswith(text)


class Detokenizer:
    """Keeps text and tokens in step.

    A token is released only together with all of its text, and text only once it is whole
    characters that cannot become part of a stop string. A stop trims text, and never tokens.
    """

    def __init__(self, rules: TextRules) -> None:
        self._rules = rules
        self._decoder = Utf8Decoder("replace")
        self._held = ""  # The longest end of the text that begins a stop string.
        self._length = 0
        self._cuts: deque[tuple[int, int]] = deque()  # Where characters and tokens end together.
        self.pieces: list[str] = []  # Each token's text.
        self.num_released = 0

    def copy(self) -> Self:
        twin = copy.copy(self)
        twin.pieces, twin._cuts, twin._decoder = self.pieces[:], self._cuts.copy(), copy.copy(self._decoder)
        return twin

    def banned(self, num_generated: int) -> array[int]:
        return self._rules.bans[num_generated >= self._rules.min_tokens]

    def allowed(self, draft: list[int]) -> list[bytes]:
        return [b""] * (len(draft) + 1)

    def dead_end(self) -> str | None:
        return None

    def push(self, token: int) -> Ending | None:
        rules = self._rules
        may_stop = len(self.pieces) >= rules.min_tokens
        stops = may_stop and token in rules.stop_ids
        hidden = token in rules.hidden_ids or (stops and not rules.include_stop)
        piece = "" if hidden else self._decoder.decode(rules.token_bytes(token))
        self.pieces.append(piece)
        if stops:
            return Ending("stop", rules.stop_ids[token])
        if rules.stop_strings and (stop := self._match(piece, may_stop)):
            return Ending("stop", stop)
        self._release(len(piece))
        return None

    def close(self) -> None:
        """No token follows, so nothing is held back. A broken character becomes U+FFFD."""
        if rest := self._decoder.decode(b"", final=True):
            self.pieces[-1] += rest
        self.num_released = len(self.pieces)

    def _match(self, piece: str, may_stop: bool) -> str | None:
        """The stop string that this piece completes first, having trimmed the text at it."""
        text, old, stops = self._held + piece, len(self._held), self._rules.stop_strings
        starts = ((text.find(stop, max(0, old - len(stop) + 1)), stop) for stop in stops)
        found = [(start + len(stop), start, stop) for start, stop in starts if start >= 0]
        if found and may_stop:
            end, start, stop = min(found)
            self._trim(len(text) - (end if self._rules.include_stop else start))
            return stop
        while text and not _begins_a_stop(text, stops):
            text = text[1:]
        self._held = text
        return None

    def _trim(self, count: int) -> None:
        self._decoder.reset()
        index = len(self.pieces)
        while count:
            index -= 1
            kept = max(0, len(self.pieces[index]) - count)
            count -= len(self.pieces[index]) - kept
            self.pieces[index] = self.pieces[index][:kept]

    def _release(self, num_new: int) -> None:
        self._length += num_new
        if not self._decoder.getstate()[0]:
            self._cuts.append((self._length, len(self.pieces)))
        while self._cuts and self._cuts[0][0] <= self._length - len(self._held):
            self.num_released = self._cuts.popleft()[1]
