"""One step as the scheduler sees it: the plan, and whose work each of its chunks is."""

import math
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from samebits.core.geometry import NO_WINDOW
from samebits.core.plan import NO_TOKEN, Chunk, Plan, Read
from samebits.core.sequence import Request, Sequence
from samebits.core.speculation import Draft
from samebits.core.token_hash import hash_tokens

LEAST_EFFORT = 8  # Starting a sequence costs the host about as much as this many tokens cost the device.
MAX_KEPT_ROWS = 256  # Of prompts' logits that one step brings to the host.


@dataclass(frozen=True, slots=True)
class Limits:
    max_batch_size: int
    max_num_tokens: int
    keys_per_token: float = math.inf  # Attending to this many keys costs as much as the rest of a token.
    widest_window: int = NO_WINDOW
    num_stages: int = 1

    @property
    def num_seats(self) -> int:
        """Every running sequence can have a token in every step."""
        return min(self.max_batch_size, self.max_num_tokens)

    def effort(self, position: int) -> float:
        """The cost of a token there, where that of a text's first is 1."""
        return 1 + min(position, self.widest_window) / self.keys_per_token


class Entry(NamedTuple):
    sequence: Sequence
    epoch: int
    chunk: Chunk
    draft: Draft | None


class Step:
    """Streams are served first. All else then gets the effort of half a step, or four times theirs.

    That bounds the gap between a stream's tokens, however long a prompt that arrives.
    """

    def __init__(self, plan: Plan, limits: Limits, retried_request: Request | None = None) -> None:
        self.plan, self._limits = plan, limits
        self.retried_request = retried_request  # If set, the step contains no other request.
        # A runner feeds a token to the very next plan only, and not from one stage to another.
        self.feeder = plan.number - 1 if limits.num_stages == 1 else None
        self.entries: list[Entry] = []
        self.launch_error: Exception | None = None
        self.needs_host = False  # The next plan has to wait for this one's result.
        self.num_tokens = 0
        self.num_reads = 0
        self.num_recomputed = 0
        self._num_kept = 0
        self._stream_effort = 0.0
        self._effort_left = math.inf
        self._streams: list[tuple[Sequence, int]] = []
        self._deferred: deque[tuple[Sequence, int, int]] = deque()

    @property
    def room(self) -> int:
        return self._limits.max_num_tokens - self.num_tokens

    def is_full(self) -> bool:
        if not self.room:  # A stream that has been preempted gives its reservation back.
            kept = [(sequence, sequence.epoch) for sequence in self.streams()]
            self.num_tokens -= len(self._streams) - len(kept)
            self._streams = kept
        return not self.room or self._effort_left <= 0 or self._num_kept >= MAX_KEPT_ROWS

    def reserve(self, num_tokens: int) -> None:
        self.num_tokens += num_tokens

    def reserve_stream(self, sequence: Sequence) -> None:
        self._streams.append((sequence, sequence.epoch))
        self.num_tokens += 1
        self._stream_effort += self._limits.effort(sequence.num_planned)
        self._effort_left = max(self._limits.max_num_tokens / 2, 4 * self._stream_effort)

    def streams(self) -> list[Sequence]:
        """Those with a reservation that have not been preempted since."""
        return [sequence for sequence, epoch in self._streams if epoch == sequence.epoch]

    def add_streams(self, streams: list[Sequence], drafts: dict[Sequence, Draft]) -> None:
        """This settles the reservations."""
        self.num_tokens = sum(len(chunk.tokens) for chunk in self.plan.chunks)
        for sequence in streams:
            self._add_chunk(sequence, sequence.num_planned + 1, drafts.get(sequence))

    def defer(self, sequence: Sequence, end: int) -> None:
        """Keep a longer gap until the streams, and any earlier arrivals, have been served."""
        self._deferred.append((sequence, sequence.epoch, end))

    def add_deferred(self, before: Sequence | None = None) -> None:
        while self._deferred and (before is None or self._deferred[0][0] < before):
            sequence, epoch, end = self._deferred.popleft()
            if epoch == sequence.epoch and not self.is_full():
                self.add(sequence, end)

    def add(self, sequence: Sequence, end: int) -> None:
        """Plan as much of a sequence's gap as there is room for."""
        start, effort = sequence.num_planned, self._limits.effort(sequence.num_planned)
        room = min(self.room, self._effort_left / effort)
        keeps_logits = 1 in sequence.request.kept_logits
        room = min(room, MAX_KEPT_ROWS - self._num_kept) if keeps_logits else room
        self._add_chunk(sequence, min(end, start + math.ceil(room)))
        self._num_kept += (sequence.num_planned - start) * keeps_logits
        self.spend((sequence.num_planned - start) * effort)

    def spend(self, effort: float) -> None:
        self._effort_left -= max(effort, LEAST_EFFORT)

    def _add_chunk(self, sequence: Sequence, end: int, draft: Draft | None = None) -> None:
        start, request = sequence.num_planned, sequence.request
        if end <= start:
            return
        end, reads = _plan_scores(sequence, end) if request.scoring else (end, [])
        tokens, history = sequence.tokens[start:end], None
        if end > len(sequence.tokens):
            tokens.append(-1 - sequence.last_draw[1])
        if end == len(sequence.tokens) + sequence.num_pending:
            sequence.last_draw = (self.plan.number, self.num_reads + len(reads))
            guesses = draft.tokens if draft else []
            masks = sequence.watcher.allowed(guesses)
            del guesses[len(masks) - 1 :]  # A grammar has refused the rest.
            tokens.extend(guesses)
            prefix_hash = sequence.token_hash
            reads.append(_plan_draw(sequence, end, masks[0], prefix_hash))
            for index, guess in enumerate(guesses, 1):
                prefix_hash = hash_tokens((guess,), prefix_hash)
                reads.append(_plan_draw(sequence, end + index, masks[index], prefix_hash))
            history = sequence.tokens[:start] if request.sampling.needs_history else None
            self.needs_host = self.needs_host or draft is not None or request.needs_host

        chunk = Chunk(start, tokens, sequence.tables, reads, history)
        self.plan.chunks.append(chunk)
        self.entries.append(Entry(sequence, sequence.epoch, chunk, draft))
        self.num_tokens += len(tokens)
        self.num_reads += len(reads)
        if start < sequence.most_planned:
            self.num_recomputed += min(end, sequence.most_planned) - start
        sequence.most_planned = max(end, sequence.most_planned)
        sequence.num_planned, sequence.last_step = start + len(tokens), self.plan.number


def _plan_draw(sequence: Sequence, position: int, allowed: bytes, prefix_hash: int) -> Read:
    request = sequence.request
    sequence.num_pending += 1
    banned = sequence.watcher.banned(position - len(request.prompt))
    keeps_logits = request.edits_logits or position in request.kept_logits
    return Read(
        request.sampling, position, sequence.index, NO_TOKEN, banned, keeps_logits, allowed, prefix_hash
    )


def _plan_scores(sequence: Sequence, end: int) -> tuple[int, list[Read]]:
    """Whichever sequence first passes a prompt position scores it. Return the chunk's new end."""
    request = sequence.request
    first, last = request.num_scores_planned, min(end, request.num_scores)
    if not request.scoring or first >= last:
        return end, []
    request.num_scores_planned = last
    reads = [
        Read(
            request.scoring,
            position,
            target=request.prompt[position],
            keeps_logits=position in request.kept_logits,
        )
        for position in range(first + 1, last + 1)
    ]
    # Reads have to be a chunk's last rows, so resumed tokens wait for the next chunk.
    return (end if len(sequence.tokens) == len(request.prompt) else last), reads
