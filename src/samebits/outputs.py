"""What the Python API returns."""

import threading
import time
from collections.abc import AsyncIterator, Callable, Generator, Iterator
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from samebits.core.plan import Token
from samebits.disaggregated_params import DisaggregatedParams
from samebits.engine.handoffs import hand_off
from samebits.engine.job import Delta, Job, add_logprobs
from samebits.engine.model_info import ModelInfo
from samebits.text.reply import Reply


@dataclass(frozen=True, slots=True)
class Logprob:
    logprob: float
    rank: int  # From 1.


@dataclass
class CompletionOutput:
    """One sample. While streaming it grows in place, and the `_diff` fields are the latest growth."""

    index: int
    seed: int = field(compare=False)  # Or two greedy runs would differ in the seeds that neither used.
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[Any] = field(default_factory=list)
    """For each token, {id: Logprob} with that token first; in the simple format, a float."""
    prompt_logprobs: list[Any] = field(default_factory=list)
    """The same for each token of the prompt. The first has no logprob, and is None."""
    cumulative_logprob: float | None = None
    weight_versions: list[str] = field(default_factory=list)
    prompt_weight_versions: list[str] = field(default_factory=list, compare=False)
    """With prompt logprobs: the weight version of each scored position, which is all but the first."""
    system_fingerprint: str = field(default="", compare=False)
    """The fingerprint of the weights that made the last token or score."""
    finish_reason: str | None = None
    stop_reason: str | int | None = None
    message: dict[str, Any] | None = field(default=None, repr=False, compare=False)
    """Of a finished chat: the text as an assistant's message, with its thought and its calls apart."""
    disaggregated_params: DisaggregatedParams | None = field(default=None, repr=False, compare=False)
    text_diff: str = field(default="", repr=False, compare=False)
    token_ids_diff: list[int] = field(default_factory=list, repr=False, compare=False)
    logprobs_diff: list[Any] = field(default_factory=list, repr=False, compare=False)
    logit_rows: list[np.ndarray] = field(default_factory=list, repr=False, compare=False)

    @property
    def generation_logits(self) -> np.ndarray | None:
        """[tokens, vocabulary]"""
        return np.stack(self.logit_rows) if self.logit_rows else None

    @property
    def length(self) -> int:
        return len(self.token_ids)


@dataclass
class _Live:
    """What ties a result to the engine while its request runs."""

    job: Job
    model: ModelInfo
    abort: Callable[[Job], None]
    last_choice: int = 0  # The choice whose `_diff` fields are set.
    lock: threading.Lock = field(default_factory=threading.Lock)

    def __del__(self) -> None:
        self.abort(self.job)  # Nobody is left to read it.


class RequestOutput:
    """A request's result, and a future of it: call `result()`, await it, or iterate over it.

    Once finished it is plain data, and can be copied and pickled.
    """

    def __init__(self, job: Job, model: ModelInfo, abort: Callable[[Job], None]) -> None:
        self._live: _Live | None = _Live(job, model, abort)
        self._aborted = False
        self.request_id = job.number
        self.prompt = job.prompt_text
        self.prompt_token_ids: list[int] = job.requests[0].prompt.tolist()
        self.sampling_params = job.params  # With the engine's defaults filled in.
        self.outputs = [CompletionOutput(index, job.seeds[0]) for index in range(job.params.n)]
        self.timings = job.timings
        self.context_logits: np.ndarray | None = None  # [prompt tokens, vocabulary]
        self.disaggregated_params: DisaggregatedParams | None = None
        self.cached_tokens = 0
        self.error: str | None = None

    def __repr__(self) -> str:
        names = ("request_id", "prompt", "outputs", "finished")
        return f"RequestOutput({', '.join(f'{name}={getattr(self, name)!r}' for name in names)})"

    @property
    def finished(self) -> bool:
        """Whether `outputs` has all that it will ever have."""
        return self._live is None or self.error is not None

    def abort(self) -> None:
        """End the request. It keeps its tokens, and finishes as `cancelled`."""
        self._aborted = True
        if live := self._live:
            live.abort(live.job)

    def aborted(self) -> bool:
        return self._aborted

    def result(self, timeout: float | None = None) -> Self:
        deadline = None if timeout is None else time.monotonic() + timeout
        while live := self._live:
            if not live.job.wait(deadline and deadline - time.monotonic()):
                raise TimeoutError(f"the request did not finish within {timeout} s")
            self._advance(live)
        return self

    async def aresult(self) -> Self:
        async for _ in self:
            pass
        return self

    def __await__(self) -> Generator[Any, None, Self]:
        return self.aresult().__await__()

    def __iter__(self) -> Iterator[Self]:
        while live := self._live:
            live.job.wait()
            if self._advance(live):
                yield self

    async def __aiter__(self) -> AsyncIterator[Self]:
        while live := self._live:
            await live.job.wait_async()
            if self._advance(live):
                yield self

    def _advance(self, live: _Live) -> bool:
        """Take in the next delta if there is one, or else raise the request's error."""
        job = live.job
        with live.lock:
            over = job.finished
            if delta := job.take_delta():
                self._take(live, delta)
            if over and not job.error and not job.deltas:
                self._finish(live)
        if job.error and not delta:
            self.error = str(job.error)
            raise job.error
        return delta is not None

    def _finish(self, live: _Live) -> None:
        # A search that was cut short may have found fewer than n.
        self.outputs = [output for output in self.outputs if output.finish_reason]
        for output in self.outputs if live.job.is_chat else ():
            _add_message(output, live.job)
        if handoff := hand_off(live.model, live.job, 0):
            params, tokens = self.sampling_params, handoff.first_gen_log_probs
            handoff.first_gen_log_probs = tokens and _logprobs(
                tokens, params.logprobs or 0, params.logprobs_simple_format
            )
            self.disaggregated_params = handoff
            for output in self.outputs:
                output.disaggregated_params = handoff
        self._live = None

    def _take(self, live: _Live, delta: Delta) -> None:
        (request,), params = live.job.requests, live.job.params
        output = self.outputs[delta.choice]
        self.cached_tokens = request.num_cached_tokens or 0
        before, live.last_choice = self.outputs[live.last_choice], delta.choice
        before.text_diff, before.token_ids_diff, before.logprobs_diff = "", [], []
        output.system_fingerprint = delta.fingerprint or live.model.fingerprint
        if request.scoring and not output.prompt_weight_versions:
            output.prompt_weight_versions = [score.weight_version for score in request.scores]
        if params.prompt_logprobs is not None and not output.prompt_logprobs:
            output.prompt_logprobs = [
                None,
                *_logprobs(request.scores, params.prompt_logprobs, params.prompt_logprobs_simple_format),
            ]
        if params.logprobs is not None:
            output.logprobs_diff = _logprobs(delta.tokens, params.logprobs, params.logprobs_simple_format)
            output.logprobs += output.logprobs_diff
        if request.sampling.report:
            output.cumulative_logprob = add_logprobs(output.cumulative_logprob or 0.0, delta.tokens)
        output.text_diff = "".join(delta.pieces)
        output.token_ids_diff = [token.id for token in delta.tokens]
        output.text += output.text_diff
        output.token_ids += output.token_ids_diff
        output.weight_versions += [token.weight_version for token in delta.tokens]
        if params.return_context_logits and self.context_logits is None and delta.tokens:
            self.context_logits = np.stack([token.logits for token in (*request.scores, delta.tokens[0])])
        if params.return_generation_logits and delta.tokens:
            output.logit_rows += [token.logits for token in delta.tokens]
        if delta.ending:
            output.finish_reason, output.stop_reason = delta.ending


def _add_message(output: CompletionOutput, job: Job) -> None:
    reply = Reply(content=output.text)
    if parser := job.reply_parser(output.index):
        reply = parser.feed(output.text, is_last=True)
        output.finish_reason = parser.finish_reason(str(output.finish_reason))
    output.message = {"role": "assistant", "content": ""} | reply.fields()


def _logprobs(tokens: list[Token], count: int, simple: bool) -> list[Any]:
    if simple:
        return [token.logprob for token in tokens]
    return [{id: Logprob(*entry) for id, entry in token.ranked(count).items()} for token in tokens]
