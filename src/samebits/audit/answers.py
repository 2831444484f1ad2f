"""One answer, read from any of the shapes in which servers send it."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import msgspec
from msgspec import Struct

from samebits.errors import RequestError


class _Entry(Struct):
    token: str
    logprob: float | None = None
    top_logprobs: list[_Entry] | None = None


class _Logprobs(Struct):
    """A chat has `content`. A completion has the rest, or on some servers `content` too."""

    content: list[_Entry] | None = None
    tokens: list[str] | None = None
    token_logprobs: list[float | None] | None = None
    top_logprobs: list[dict[str, float | None] | None] | None = None


class _Message(Struct):
    content: str | None = None
    reasoning_content: str | None = None


class _Choice(Struct):
    text: str | None = None
    message: _Message | None = None
    delta: _Message | None = None
    logprobs: _Logprobs | None = None
    token_ids: list[int] | None = None
    prompt_token_ids: list[int] | None = None
    finish_reason: str | None = None


class _PromptDetails(Struct):
    cached_tokens: int | None = None


class _Usage(Struct):
    prompt_tokens: int | None = None
    prompt_tokens_details: _PromptDetails | None = None


class _Event(Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None


@dataclass(frozen=True)
class Scored:
    name: str
    logprob: float | None
    alternatives: dict[str, float | None] = field(default_factory=dict)


@dataclass
class Answer:
    """A list is empty, and a count None, if the server did not send it."""

    text: str = ""
    tokens: list[Scored] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    prompt_token_ids: list[int] = field(default_factory=list)
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    finish_reason: str | None = None


def read_answer(events: Iterable[bytes]) -> Answer:
    try:
        parsed = [msgspec.json.decode(event, type=_Event) for event in events]
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise RequestError(f"the reply is not in the form of OpenAI's API: {error}") from None
    if not any(event.choices for event in parsed):
        raise RequestError("the reply has no choices")
    answer = Answer()
    for event in parsed:
        if event.choices:
            _add_choice(answer, event.choices[0])
        if usage := event.usage:
            answer.prompt_tokens = usage.prompt_tokens
            answer.cached_tokens = (usage.prompt_tokens_details or _PromptDetails()).cached_tokens
    return answer


def _add_choice(answer: Answer, choice: _Choice) -> None:
    message = choice.message or choice.delta or _Message(choice.text)
    answer.text += (message.reasoning_content or "") + (message.content or "")
    answer.tokens += _scored(choice.logprobs or _Logprobs())
    answer.token_ids += choice.token_ids or []
    answer.prompt_token_ids = choice.prompt_token_ids or answer.prompt_token_ids
    answer.finish_reason = choice.finish_reason or answer.finish_reason


def _scored(logprobs: _Logprobs) -> list[Scored]:
    if logprobs.content:
        return [
            Scored(entry.token, entry.logprob, {top.token: top.logprob for top in entry.top_logprobs or ()})
            for entry in logprobs.content
        ]
    values = dict(enumerate(logprobs.token_logprobs or ()))
    tops = dict(enumerate(logprobs.top_logprobs or ()))
    return [Scored(name, values.get(at), tops.get(at) or {}) for at, name in enumerate(logprobs.tokens or ())]
