"""A job carries one call's requests into the engine's thread, and their output back."""

import asyncio
import contextlib
import hashlib
import itertools
import math
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple, cast

from samebits.core.plan import Token
from samebits.core.sequence import Ending, Request, Sequence
from samebits.errors import RequestError
from samebits.sampling_params import SamplingParams
from samebits.text.detokenizer import Detokenizer, TextRules
from samebits.text.dialects import ReplyStyle
from samebits.text.reply import ReplyParser

_ids = itertools.count(1)
_EMPTY_DETOKENIZER = Detokenizer(TextRules(lambda _: b""))  # Replaces the watcher of a delivered choice.


class DeadEndError(RequestError):
    """The request's own grammar or bans leave it no token, which is no fault of the engine's."""


class ResponseTooLargeError(RequestError):
    """An unstreamed job has generated more than `max_buffered_tokens`."""


class Delta(NamedTuple):
    """The next tokens of one choice, with the text of each."""

    choice: int  # Prompt index * n + sample index.
    tokens: list[Token]
    pieces: list[str]
    ending: Ending | None
    offset: int  # The characters of the choice before these, resumed ones included.
    continues: bool  # Whether any token of the choice, resumed or not, came before.
    fingerprint: str | None  # Of the weights that made the choice's last token or score, if it has one.


@dataclass(slots=True)
class Timings:
    """Seconds from a request's arrival to each event, or None before it."""

    started: float | None = None
    first_token: float | None = None
    finished: float | None = None


@dataclass(slots=True)
class _Cursor:
    choice: int
    num_resumed: int
    num_characters: int = 0
    is_streamed: bool = False  # If so, records are removed from the sequence as they are sent.
    num_sent: int = 0
    fingerprint: str | None = None


class Job:
    """The engine appends to `deltas`, and the reader removes them with `take_delta`."""

    def __init__(self, params: SamplingParams, interval: int | None) -> None:
        self.params = params
        self.requests: list[Request] = []
        self.seeds: list[int] = []
        self.prompt_text: str | None = None  # Of the first prompt; of a chat, as its template wrote it.
        self.is_chat, self.style = False, ReplyStyle()
        self.deltas: deque[Delta] = deque()
        self.finish_reasons: list[str] = []
        self.longest_choice_length = 0  # In tokens, among the finished choices.
        self.is_paused = False  # True while the reader is too far behind.
        self.max_unread_tokens = math.inf  # Generation pauses above this, and resumes at half of it.
        self.on_resume: Callable[[Job], None] = lambda _: None
        self.max_buffered_tokens: int | None = None  # The job fails if it generates more.
        self._unread_token_count = self._buffered_token_count = 0
        self._buffered_lengths: dict[Sequence, int] = {}
        self.first_tokens: dict[int, Token] = {}  # By choice.
        self.finished = False  # Set after the last delta and the error.
        self.error: RequestError | None = None
        self.number = next(_ids)
        self.name = str(self.number)  # For the log.
        self.timings = Timings()
        self.on_start: Callable[[Job], None] = lambda _: None
        self._arrived_at = time.monotonic()
        self._interval = interval  # None delivers each choice whole.
        self._num_left = 0  # Choices that stream by themselves, and contests.
        self.cause: BaseException | None = None  # What the caller's own code raised.
        self._contests: dict[Request, int] = {}  # With the index of their first choice.
        self._cursors: dict[Sequence, _Cursor] = {}
        self._resumed_texts: dict[int, str] = {}
        self._changed = threading.Condition()
        self._waiters: set[asyncio.Future[None]] = set()

    def add_request(self, request: Request) -> None:
        first_choice = len(self.requests) * self.params.n
        self.requests.append(request)
        self._num_left += 1
        if request.search or self.params.is_contest:
            self._contests[request] = first_choice
            return
        self._num_left += len(request.sequences) - 1
        for choice, sequence in enumerate(request.sequences, first_choice):
            self._resumed_texts[choice] = text = "".join(pieces := _text(sequence).pieces)
            self._cursors[sequence] = _Cursor(choice, len(pieces), len(text), bool(self._interval))

    def reply_parser(self, choice: int) -> ReplyParser | None:
        """For the deltas of one choice of a chat, unless its reply can only be plain text."""
        if not self.style.markers:
            return None
        prompt = hashlib.sha256(self.requests[0].prompt).digest()
        parser = ReplyParser(self.style, b"%d %d %b" % (self.seeds[0], choice, prompt))
        parser.feed(self._resumed_texts.get(choice, ""))
        return parser

    def count_prompt_entries(self) -> int:
        """The prompts' logprobs and their alternatives, counted once for each prompt."""
        return sum(request.num_scores for request in self.requests) * (1 + (self.params.prompt_logprobs or 0))

    def count_buffered_tokens(self, sequence: Sequence) -> int:
        """Add the sequence's new tokens to the job's total, and return that. Not for streams or beams."""
        self._buffered_token_count += len(sequence.records) - self._buffered_lengths.get(sequence, 0)
        self._buffered_lengths[sequence] = len(sequence.records)
        return self._buffered_token_count

    def count_held_tokens(self) -> int:
        """The generated tokens that the job has in memory. Any thread may call this."""
        if self._interval and not self.params.is_contest:
            return self._unread_token_count
        if self.timings.first_token is None:
            return 0
        return sum(len(sequence.records) for request in self.requests for sequence in request.sequences)

    def publish(self, sequence: Sequence) -> bool:
        """Pass on what a sequence has ready. Return whether there was anything."""
        if self.timings.first_token is None:
            self._note_progress(sequence)
        if cursor := self._cursors.get(sequence):
            deltas, is_over = self._next_delta(sequence, cursor), sequence.finished
        else:
            deltas = self._winners(sequence.request)
            is_over = bool(deltas)
        with self._changed:  # So a reader that wakes for the last delta knows it for the last.
            for delta in deltas:
                self.deltas.append(delta)
                self._unread_token_count += len(delta.tokens)
            if self._unread_token_count > self.max_unread_tokens:
                self.is_paused = True
            self._num_left -= is_over
            if not self._num_left:
                self._finish()
        return bool(deltas)

    def take_delta(self) -> Delta | None:
        """Remove and return the oldest delta. The job keeps no reference to a streamed one."""
        with self._changed:
            if not self.deltas:
                return None
            delta = self.deltas.popleft()
            self._unread_token_count -= len(delta.tokens)
            if self.is_paused and 2 * self._unread_token_count <= self.max_unread_tokens:
                self.is_paused = False
                self.on_resume(self)
            return delta

    def _next_delta(self, sequence: Sequence, cursor: _Cursor) -> list[Delta]:
        text = _text(sequence)
        if sequence.finished:
            text.close()
        start, end = cursor.num_sent, text.num_released - cursor.num_resumed
        if not sequence.finished and not (self._interval and end - start >= (self._interval if start else 1)):
            return []
        cursor.num_sent = end
        tokens = sequence.records[: end - start]
        if cursor.is_streamed:
            del sequence.records[: end - start]
        if tokens:
            cursor.fingerprint = tokens[-1].weights.fingerprint
            if not start:
                self.first_tokens[cursor.choice] = tokens[0]
        elif not start and sequence.request.scores:
            cursor.fingerprint = sequence.request.scores[-1].weights.fingerprint
        pieces = text.pieces[cursor.num_resumed + start : cursor.num_resumed + end]
        offset, continues = cursor.num_characters, cursor.num_resumed + start > 0
        cursor.num_characters += sum(map(len, pieces))
        if sequence.finished and sequence.ending:
            self.finish_reasons.append(sequence.ending.finish_reason)
            self.longest_choice_length = max(self.longest_choice_length, end)
            sequence.watcher = _EMPTY_DETOKENIZER
        return [Delta(cursor.choice, tokens, pieces, sequence.ending, offset, continues, cursor.fingerprint)]

    def _winners(self, request: Request) -> list[Delta]:
        """The best `n` of a search or of `best_of` samples, once all are finished."""
        if request not in self._contests or not all(sequence.finished for sequence in request.sequences):
            return []
        if search := request.search:  # Beams are left only if it was cancelled.
            ranked = search.ranked(search.finished + request.sequences)
        else:
            ranked = sorted(request.sequences, key=lambda sequence: -add_logprobs(0.0, sequence.records))
        winners = enumerate(ranked[: self.params.n], self._contests.pop(request))
        return [delta for choice, winner in winners for delta in self._next_delta(winner, _Cursor(choice, 0))]

    def fail(self, error: RequestError) -> None:
        self.error = error
        error.__cause__ = self.cause
        self._finish()

    def _note_progress(self, sequence: Sequence) -> None:
        if self.timings.started is None and sequence.request.num_cached_tokens is not None:
            self.timings.started = time.monotonic() - self._arrived_at
            self.on_start(self)
        if sequence.records:
            self.timings.first_token = time.monotonic() - self._arrived_at

    def _finish(self) -> None:
        self.timings.finished = time.monotonic() - self._arrived_at
        self.finished = True

    def wait(self, timeout: float | None = None) -> bool:
        """Block until there is a delta or the job is over. False means a timeout."""
        with self._changed:
            return self._changed.wait_for(self._has_news, timeout)

    async def wait_async(self, until_finished: bool = False) -> None:
        while True:
            with self._changed:
                if self.finished or (self.deltas and not until_finished):
                    return
                waiter = asyncio.get_running_loop().create_future()
                self._waiters.add(waiter)
            try:
                await waiter
            finally:  # It may have been cancelled.
                with self._changed:
                    self._waiters.discard(waiter)

    def _has_news(self) -> bool:
        return self.finished or bool(self.deltas)

    def notify(self) -> set[asyncio.Future[None]]:
        """Wake the threads that wait, and return the coroutines' futures for `wake` to resolve."""
        with self._changed:
            self._changed.notify_all()
            waiters, self._waiters = self._waiters, set()
        return waiters


def _text(sequence: Sequence) -> Detokenizer:
    return cast(Detokenizer, sequence.watcher)


def add_logprobs(total: float, tokens: list[Token]) -> float:
    """One at a time: `sum` compensates for rounding, and so would depend on the chunks."""
    for token in tokens:
        total += token.logprob
    return total


def wake(jobs: Iterable[Job]) -> None:
    """Wake the jobs' readers, with one call to each event loop however many streams it serves."""
    by_loop = defaultdict(list)
    for job in jobs:
        for waiter in job.notify():
            by_loop[waiter.get_loop()].append(waiter)
    for loop, waiters in by_loop.items():
        with contextlib.suppress(RuntimeError):  # A loop that has closed has nobody to wake.
            loop.call_soon_threadsafe(_resolve, waiters)


def _resolve(waiters: list[asyncio.Future[None]]) -> None:
    for waiter in waiters:
        if not waiter.done():
            waiter.set_result(None)
