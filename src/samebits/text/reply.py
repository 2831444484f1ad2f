"""Splits a chat reply into thought, content and tool calls, as its text arrives.

What has been given out depends only on the text so far, and not on how that was cut up. So a
stream equals a plain reply, and another worker can take over by reading the same text again.
"""

import hashlib
import json
import re
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from typing import Any

from samebits.text.dialects import END_THINK, THINK, ReplyStyle, ToolFormat

type Reading[T] = Generator[None, None, T]  # It yields when it needs more text.

_HEAD = re.compile(r'\{\s*"name"\s*:\s*"([^"\\]*)"\s*,\s*"(?:arguments|parameters)"\s*:\s*\{')


@dataclass
class Reply:
    """A reply, or what one piece of text adds to it. A call has its id and name only where it begins."""

    reasoning: str = ""
    content: str = ""
    calls: dict[int, dict[str, Any]] = field(default_factory=dict)  # By index, in OpenAI's shape.

    def fields(self, with_indices: bool = False) -> dict[str, Any]:
        """Those of a message that have something in them."""
        calls = [({"index": index} if with_indices else {}) | call for index, call in self.calls.items()]
        reasoning = dict.fromkeys(("reasoning", "reasoning_content"), self.reasoning)
        fields = {**reasoning, "content": self.content, "tool_calls": calls}
        return {name: value for name, value in fields.items() if value}


class _Nesting:
    """Follows JSON a character at a time."""

    def __init__(self) -> None:
        self.depth, self._in_string, self._is_escaped = 0, False, False

    def find(self, text: str, depths: tuple[int, ...]) -> int | None:
        """The position after the first brace that leads to one of these depths."""
        for end, letter in enumerate(text, 1):
            if self._is_escaped:
                self._is_escaped = False
            elif self._in_string:
                self._in_string, self._is_escaped = letter != '"', letter == "\\"
            elif letter in "{}":
                self.depth += 1 if letter == "{" else -1
                if self.depth in depths:
                    return end
            else:
                self._in_string = letter == '"'
        return None


class ReplyParser:
    def __init__(self, style: ReplyStyle, identity: bytes) -> None:
        """The ids of calls follow from `identity`, so that they are as reproducible as the text."""
        self._style, self._identity = style, identity
        self._rest = style.prefill  # Not read yet.
        self._generated_length = 0  # Characters passed to `feed`.
        self._taken: list[str] = []  # Read as the start of a call, and content if it turns out to be none.
        self._is_over = False
        self._num_begun = self._num_sound = 0
        self._has_omitted_call = False
        self._reply = Reply()
        self._reading = self._read()

    def feed(self, text: str, is_last: bool = False) -> Reply:
        if not text and not is_last:  # A call in the prefill is reported with the first generated text.
            return Reply()
        self._generated_length += len(text)
        self._rest, self._is_over, self._reply = self._rest + text, is_last, Reply()
        next(self._reading, None)
        return self._reply

    def finish_reason(self, reason: str) -> str:
        """Only whole calls count, in a reply that the model ended itself."""
        are_calls_complete = 0 < self._num_sound == self._num_begun and not self._has_omitted_call
        return "tool_calls" if reason == "stop" and are_calls_complete else reason

    def _read(self) -> Reading[None]:
        style, form = self._style, self._style.tool_format
        if style.may_think and ((yield from self._take(THINK)) or style.is_thinking):
            yield from self._skip_newlines()
            yield from self._pass_until(END_THINK, self._add_reasoning)
            yield from self._take(END_THINK)
            yield from self._skip_newlines()
        if form and form.is_bare and (yield from self._peek("{")):
            yield from self._read_calls(form)
        while (yield from self._pass_until(form.marker if form else "", self._add_content)):
            assert form
            yield from self._read_calls(form)

    def _read_calls(self, form: ToolFormat) -> Reading[None]:
        """Markup that is truncated after a call is omitted: templates render content before the calls."""
        self._taken = []
        num_before = self._num_begun
        while True:
            while (yield from self._take(*form.punctuation)):
                pass
            if not (yield from self._peek("{")):
                break
            if not (yield from self._read_call(form)):
                if not self._has_omitted_call:
                    self._add_content("".join(self._taken))
                return
            yield from self._take(*filter(None, map(str.strip, form.closing)))
            self._taken = []
        is_truncated = self._is_over and any(part.startswith(self._rest.strip()) for part in form.punctuation)
        if self._num_begun and is_truncated:
            self._rest = ""
        elif self._num_begun == num_before:
            self._add_content("".join(self._taken))

    def _read_call(self, form: ToolFormat) -> Reading[bool]:
        """Arguments stream if the name comes first, as it nearly always does."""
        nesting = _Nesting()
        text = yield from self._read_json(nesting, (0, 2), self._taken.append)
        if (head := _HEAD.fullmatch(text.lstrip())) and head[1] in self._style.tool_names:
            self._begin_call(form, head[1], "{")
            arguments = "{" + (yield from self._read_json(nesting, (1,), self._add_arguments))
            self._num_sound += _as_object(arguments) is not None
            yield from self._read_json(nesting, (0,), self._taken.append)
            return True
        if nesting.depth:
            text += yield from self._read_json(nesting, (0,), self._taken.append)
        self._has_omitted_call = bool(nesting.depth and self._num_begun)
        call = _as_object(text) or {}
        name, given = call.get("name"), call.get("arguments", call.get("parameters", {}))
        values = _as_object(given) if isinstance(given, str) else given
        if not (isinstance(name, str) and name in self._style.tool_names and isinstance(values, dict)):
            return False
        self._begin_call(form, name, json.dumps(values))
        self._num_sound += 1
        return True

    def _read_json(
        self, nesting: _Nesting, depths: tuple[int, ...], give: Callable[[str], None]
    ) -> Reading[str]:
        parts = []
        while True:
            end = nesting.find(self._rest, depths)
            parts.append(self._cut(len(self._rest) if end is None else end))
            give(parts[-1])
            if end is not None or self._is_over:
                return "".join(parts)
            yield

    def _pass_until(self, marker: str, give: Callable[[str], None]) -> Reading[bool]:
        """Give the text before a marker, less the space that leads up to it. Return whether it came."""
        while not (marker and marker in self._rest):
            if self._is_over:
                length = _num_settled(self._rest, marker)
                omits_marker = self._num_begun and self._rest[length:].strip()
                give(self._cut(length if omits_marker else len(self._rest)))
                return False
            give(self._cut(_num_settled(self._rest, marker)))
            yield
        give(self._cut(len(self._rest.partition(marker)[0].rstrip())))
        return True

    def _peek(self, *options: str) -> Reading[str | None]:
        """The option that comes next, after any space."""
        while True:
            text = self._rest.lstrip()
            # One option can be a prefix of another, as "[" is of "[TOOL_CALLS]".
            if not any(option.startswith(text) and option != text for option in options):
                return next((option for option in options if text.startswith(option)), None)
            if self._is_over:
                return None
            yield

    def _take(self, *options: str) -> Reading[bool]:
        if found := (yield from self._peek(*options)):
            self._taken.append(self._cut(self._rest.index(found) + len(found)))
        return bool(found)

    def _skip_newlines(self) -> Reading[None]:
        while not self._rest.strip("\n") and not self._is_over:
            yield
        self._rest = self._rest.lstrip("\n")

    def _cut(self, length: int) -> str:
        text, self._rest = self._rest[:length], self._rest[length:]
        return text

    def _remove_prefill(self, text: str) -> str:
        """The generated part of `text`, which ends where the unread text starts."""
        generated_length = max(0, self._generated_length - len(self._rest))
        return text[max(0, len(text) - generated_length) :]

    def _add_reasoning(self, text: str) -> None:
        self._reply.reasoning += self._remove_prefill(text)

    def _add_content(self, text: str) -> None:
        if not self._style.must_call:  # Or it can only be the start of a call that was cut off.
            self._reply.content += self._remove_prefill(text)

    def _begin_call(self, form: ToolFormat, name: str, arguments: str) -> None:
        digest = hashlib.sha256(b"%d " % self._num_begun + self._identity).hexdigest()
        continued_id = None if self._num_begun else self._style.continued_call_id
        self._reply.calls[self._num_begun] = {
            "id": continued_id or form.id_prefix + digest[: form.id_length],
            "type": "function",
            "function": {"name": name, "arguments": arguments},
        }
        self._num_begun += 1

    def _add_arguments(self, text: str) -> None:
        if text:
            call = self._reply.calls.setdefault(self._num_begun - 1, {"function": {"arguments": ""}})
            call["function"]["arguments"] += text


def _num_settled(text: str, marker: str) -> int:
    """How much of a text can be neither the start of the marker nor the space before it."""
    if not marker:
        return len(text)
    starts = range(max(0, len(text) - len(marker)), len(text) + 1)
    return len(text[: next(start for start in starts if marker.startswith(text[start:]))].rstrip())


def _as_object(text: str) -> dict[str, Any] | None:
    try:
        value = json.loads(text)
    except ValueError, RecursionError:
        return None
    return value if isinstance(value, dict) else None
