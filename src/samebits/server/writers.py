"""A job's deltas in OpenAI's shapes. A plain reply is a stream with one delta for each choice."""

import base64
import functools
import itertools
import math
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict

import msgspec

from samebits.client_json import Json
from samebits.core.plan import Token
from samebits.core.sequence import Request
from samebits.disaggregated_params import DisaggregatedParams
from samebits.engine.handoffs import hand_off
from samebits.engine.job import Delta, Job, add_logprobs
from samebits.engine.model_info import ModelInfo
from samebits.errors import InvalidRequestError
from samebits.server.protocol import ChatRequest, CompletionRequest, GenerationRequest
from samebits.text.detokenizer import Utf8Decoder

MAX_REPEATED_TOKENS = 1 << 24  # Of prompts, in a reply that is built whole.
IMPOSSIBLE = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks.
_EMPTY_MESSAGE: Json = {"role": "assistant", "content": "", "refusal": None}


def _finite(logprob: float) -> float:
    return logprob if logprob > -math.inf else IMPOSSIBLE


def _encode(value: object) -> msgspec.Raw:
    """Encode part of a response early, since JSON text is far smaller than the objects."""
    return msgspec.Raw(msgspec.json.encode(value))


def _id_name(token_id: int) -> str:
    return f"token_id:{token_id}"


class Writer(ABC):
    def __init__(
        self, body: GenerationRequest, job: Job, model: ModelInfo, name: str, kind: str, prefix: str
    ) -> None:
        self.body, self.job, self._model = body, job, model
        self._head = {
            "id": f"{prefix}-{uuid.uuid4().hex}",
            "object": kind,
            "created": int(time.time()),
            "model": name,
            "system_fingerprint": model.fingerprint,
        }
        by_id = body.return_tokens_as_token_ids or not model.tokenizer
        self._name: Callable[[int], str] = _id_name if by_id else model.need_tokenizer("logprobs").token_name
        self._started: set[int] = set()
        self._opened: set[int] = set()  # The choices that have had an opening chunk.
        self.num_tokens = 0
        self._num_prompt_tokens = sum(len(request.prompt) for request in job.requests)
        self._num_cached = 0  # Summed as prompts start, since a stream may ask for it in every chunk.
        # What a prefill worker has computed reaches this one as a hit, and yet was in no cache.
        counts = (handoff.num_cached for handoff in body.disaggregated_params or ())
        self._most_cached = min(
            (count for count in counts if count is not None), default=self._num_prompt_tokens
        )
        self._handoffs: dict[int, Json | None] = {}  # Of each prompt that has started.

    @property
    def has_unopened_choices(self) -> bool:
        return len(self._started) < len(self.job.requests) * self.job.params.n

    def whole(self) -> Json:
        deltas = sorted(self.job.deltas, key=lambda delta: delta.choice)
        # Encoded one at a time, so that other threads get their turns.
        choices = [_encode(self._choice(delta)) for delta in deltas]
        for delta in self.job.deltas:  # In the order in which they were made.
            self._note_weights(delta)
        return self.summary() | self._prompt_fields() | {"choices": choices}

    def chunks(self, delta: Delta) -> Iterator[Json]:
        about_prompt = {} if self._started else self._prompt_fields()
        if delta.choice not in self._started and (opening := self._opening(delta.choice)):
            self._note_weights(delta)
            yield self._chunk(opening | self._get_score_versions(delta)) | about_prompt
            self._opened.add(delta.choice)
            about_prompt = {}
        yield self._chunk(self._choice(delta)) | about_prompt

    def _chunk(self, choice: Json) -> Json:
        chunk, options = self._head | {"choices": [choice]}, self.body.stream_options
        if options.include_usage:
            chunk["usage"] = self.usage() if options.continuous_usage_stats else None
        return chunk

    def summary(self) -> Json:
        """The last chunk of a stream, if it is asked for."""
        timings = {"timings": asdict(self.job.timings)} if self.body.return_perf_metrics else {}
        return self._head | {"choices": [], "usage": self.usage()} | timings

    def usage(self) -> Json:
        return {
            "prompt_tokens": self._num_prompt_tokens,
            "completion_tokens": self.num_tokens,
            "total_tokens": self._num_prompt_tokens + self.num_tokens,
            "prompt_tokens_details": {"cached_tokens": min(self._num_cached, self._most_cached)},
        }

    def _choice(self, delta: Delta) -> Json:
        is_first, prompt_index = delta.choice not in self._started, delta.choice // self.job.params.n
        if prompt_index not in self._handoffs:
            self._start_prompt(prompt_index)
        self._started.add(delta.choice)
        self.num_tokens += len(delta.tokens)
        self._note_weights(delta)
        finish_reason, stop_reason = delta.ending or (None, None)
        choice = {
            "index": delta.choice,
            **self._content(delta, is_first),
            "finish_reason": finish_reason and self._finish_reason(delta.choice, finish_reason),
            "stop_reason": stop_reason,
            "seed": self.job.seeds[prompt_index],
            # Like finish_reason, it is known in the last chunk. Each chunk's own is at the top level.
            "system_fingerprint": self._head["system_fingerprint"] if delta.ending else None,
        }
        if is_first and delta.choice not in self._opened:
            choice |= self._get_score_versions(delta)
        if self.job.params.is_contest:
            choice["cumulative_logprob"] = _finite(add_logprobs(0.0, delta.tokens))
        if self.body.return_token_ids:
            choice["token_ids"] = [token.id for token in delta.tokens]
            choice["weight_versions"] = [token.weight_version for token in delta.tokens]
        if handoff := self._handoffs[prompt_index]:
            choice["disaggregated_params"] = handoff
        return choice

    def _start_prompt(self, index: int) -> None:
        self._num_cached += self.job.requests[index].num_cached_tokens or 0
        handoff = hand_off(self._model, self.job, index)
        self._handoffs[index] = self._encode_handoff(handoff) if handoff else None

    def _note_weights(self, delta: Delta) -> None:
        self._head["system_fingerprint"] = delta.fingerprint or self._model.fingerprint

    def _get_score_versions(self, delta: Delta) -> Json:
        request = self.job.requests[delta.choice // self.job.params.n]
        if not request.scoring:
            return {}
        return {"prompt_weight_versions": [score.weight_version for score in request.scores]}

    def _encode_handoff(self, handoff: DisaggregatedParams) -> Json:
        fields = handoff.model_dump(exclude={"ctx_usage", "opaque_state", "first_gen_log_probs"})
        fields["encoded_opaque_state"] = base64.b64encode(handoff.opaque_state or b"").decode()
        fields["first_gen_log_probs"] = handoff.first_gen_log_probs and [
            [
                {"token_id": id, "logprob": _finite(logprob), "rank": rank}
                for id, (logprob, rank) in token.ranked(self.job.params.logprobs or 0).items()
            ]
            for token in handoff.first_gen_log_probs
        ]
        return fields

    @abstractmethod
    def _content(self, delta: Delta, is_first: bool) -> Json: ...

    def _finish_reason(self, index: int, reason: str) -> str:
        return reason

    def _opening(self, index: int) -> Json | None:
        """What a streamed choice sends before its first tokens."""
        return None

    def _prompt_fields(self) -> Json:
        """What the top level says about the prompt."""
        return {}

    def _describe_prompt(self, request: Request) -> Json:
        fields: Json = {}
        if self.body.return_token_ids:
            fields["prompt_token_ids"] = request.prompt.tolist()
        if (count := self.body.prompt_logprobs) is not None:
            fields["prompt_logprobs"] = [
                None,
                *(_encode(self._ranked(token, count)) for token in request.scores),
            ]
        return fields

    def _ranked(self, token: Token, count: int) -> Json:
        """vLLM's form of a prompt logprob."""
        return {
            str(id): {"logprob": _finite(logprob), "rank": rank, "decoded_token": self._name(id)}
            for id, (logprob, rank) in token.ranked(count).items()
        }

    def _logprob_list(self, delta: Delta) -> Json | None:
        """The form that logprobs have in a chat."""
        if self.job.params.logprobs is None:
            return None
        return {"content": [_encode(self._scored(token)) for token in delta.tokens], "refusal": None}

    def _scored(self, token: Token) -> Json:
        best = list(map(self._entry, token.top_ids, token.top_logprobs, strict=True))
        return self._entry(token.id, token.logprob) | {"top_logprobs": best}

    def _entry(self, token_id: int, logprob: float) -> Json:
        return {"token": self._name(token_id), "logprob": _finite(logprob)}


class CompletionWriter(Writer):
    body: CompletionRequest

    def __init__(self, body: CompletionRequest, job: Job, model: ModelInfo, name: str) -> None:
        super().__init__(body, job, model, name, "text_completion", "cmpl")
        self._echoes: dict[int, tuple[str, list[int]]] = {}
        repeats_prompts = (body.echo or body.return_token_ids) and not body.stream
        if repeats_prompts and body.n * self._num_prompt_tokens > MAX_REPEATED_TOKENS:
            name = "echo" if body.echo else "return_token_ids"
            message = f"{name}: unless streamed, prompt tokens times n must not exceed {MAX_REPEATED_TOKENS}"
            raise InvalidRequestError(message, name)

    def _content(self, delta: Delta, is_first: bool) -> Json:
        prompt_index = delta.choice // self.job.params.n
        request, echoes = self.job.requests[prompt_index], self.body.echo and not delta.continues
        if prompt_index not in self._echoes:
            self._echoes[prompt_index] = self._echo(prompt_index) if self.body.echo else ("", [])
        echo, offsets = self._echoes[prompt_index] if echoes else ("", [])
        content: Json = {"text": echo + "".join(delta.pieces), "logprobs": None}
        if self.body.logprobs is not None:
            start = len(self._echoes[prompt_index][0]) + delta.offset
            offsets = [*offsets, *itertools.accumulate(map(len, delta.pieces), initial=start)][:-1]
            tokens = request.scores + delta.tokens if echoes else delta.tokens
            unscored = [None] * echoes  # Nothing comes before the first token of a prompt.
            content["logprobs"] = {
                "tokens": [self._name(request.prompt[0])] * echoes
                + [self._name(token.id) for token in tokens],
                "token_logprobs": [*unscored, *(_finite(token.logprob) for token in tokens)],
                "top_logprobs": [*unscored, *map(_encode, map(self._alternatives, tokens))],
                "text_offset": offsets,
            }
        return content | self._describe_prompt(request) if is_first else content

    def _alternatives(self, token: Token) -> dict[str, float]:
        logprobs = dict(zip(token.top_ids[: self.body.logprobs], token.top_logprobs, strict=False))
        logprobs[token.id] = token.logprob
        named: dict[str, float] = {}
        for id, logprob in logprobs.items():
            name = self._name(id)
            named[_id_name(id) if name in named else name] = _finite(logprob)
        return named

    def _echo(self, prompt_index: int) -> tuple[str, list[int]]:
        """The prompt's text, and where each of its tokens starts."""
        prompt, ids = self.body.prompt[prompt_index], self.job.requests[prompt_index].prompt
        tokenizer, decoder = self._model.tokenizer, Utf8Decoder("replace")
        pieces = [decoder.decode(part) for part in tokenizer.split(ids)] if tokenizer else [""] * len(ids)
        if not isinstance(prompt, str) or self.body.truncate_prompt_tokens:
            prompt = "".join(pieces) + decoder.decode(b"", final=True)
        return prompt, _locate(pieces, prompt)


def _locate(pieces: Iterable[str], text: str) -> list[int]:
    """A tokenizer may add a token that is not in the text, or drop a few characters."""
    offsets, end = [], 0
    for piece in pieces:
        found = text.find(piece, end, end + len(piece) + 16)
        offsets.append(max(found, end))
        end = end if found < 0 else found + len(piece)
    return offsets


class ChatWriter(Writer):
    def __init__(self, body: ChatRequest, job: Job, model: ModelInfo, name: str) -> None:
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        super().__init__(body, job, model, name, kind, "chatcmpl")
        self._bytes = model.need_tokenizer("messages").token_bytes
        self._parser = functools.cache(job.reply_parser)
        # A reply that only calls tools has null for its content.
        self._empty = _EMPTY_MESSAGE | ({"content": None} if job.style.tool_format else {})

    def _prompt_fields(self) -> Json:
        return self._describe_prompt(self.job.requests[0])

    def _opening(self, index: int) -> Json:
        # The openai client's stream helper would count logprobs in a first chunk twice.
        return {
            "index": index,
            "delta": self._empty,
            "logprobs": None,
            "finish_reason": None,
            "seed": self.job.seeds[0],
        }

    def _content(self, delta: Delta, is_first: bool) -> Json:
        message = ({} if self.body.stream else self._empty) | self._message(delta)
        return {"delta" if self.body.stream else "message": message, "logprobs": self._logprob_list(delta)}

    def _message(self, delta: Delta) -> Json:
        text, parser = "".join(delta.pieces), self._parser(delta.choice)
        if not parser:
            return {"content": text}
        return parser.feed(text, is_last=delta.ending is not None).fields(with_indices=self.body.stream)

    def _finish_reason(self, index: int, reason: str) -> str:
        return parser.finish_reason(reason) if (parser := self._parser(index)) else reason

    def _entry(self, token_id: int, logprob: float) -> Json:
        return super()._entry(token_id, logprob) | {"bytes": list(self._bytes(token_id))}
