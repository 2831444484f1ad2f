"""`sanitize_control_tokens`: a control token in a chat's inputs is encoded as ordinary text."""

import re
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import tokenizers

from samebits.errors import InvalidRequestError

# Private-use characters that delimit an escaped token while the template renders.
_OPEN, _CLOSE = "\U000f0000", "\U000f0001"
_DELIMITERS = f"[{_OPEN}{_CLOSE}]"


def remove_delimiters(text: str) -> str:
    return text.replace(_OPEN, "").replace(_CLOSE, "")


class ControlTokenSanitizer:
    def __init__(self, backend: tokenizers.Tokenizer, declared_tokens: list[str] | None) -> None:
        """`declared_tokens` is `chat_control_tokens`. If it is None, they are inferred from the template."""
        self._backend, self._declared_tokens = backend, declared_tokens
        self._added_tokens = list(backend.get_added_tokens_decoder().values())
        any_token = _match_any(token.content for token in self._added_tokens)
        self._escaped_pattern = re.compile(f"{_OPEN}({any_token}){_CLOSE}|{_DELIMITERS}")
        self._patterns: dict[str, re.Pattern[str]] = {}

    def escape[Value](self, value: Value, template_literals: str) -> Value:
        """A copy of JSON data, with delimiters around each control token in its string values."""
        if template_literals not in self._patterns:
            contents = (
                token.content
                for token in self._added_tokens
                if token.special or self._is_template_token(token.content, template_literals)
            )
            self._patterns[template_literals] = re.compile(_match_any(contents))
        escaped: Value = _escape_strings(value, self._patterns[template_literals])
        return escaped

    def encode(self, text: str, encode_text: Callable[[str], list[int]]) -> list[int]:
        """The ids of a prompt that was rendered from escaped inputs."""
        first_segment, *segments = self._escaped_pattern.split(text)
        token_ids = encode_text(first_segment)
        encode_inner = partial(_encode_inner_segment, encode_text("\n"))
        for token, segment in zip(segments[::2], segments[1::2], strict=True):
            if token:
                plain_ids = encode_inner(self._encode_ignoring_added_tokens, token)
                if self._backend.token_to_id(token) in plain_ids:
                    message = f"messages: sanitize_control_tokens cannot encode {token!r} as ordinary text"
                    raise InvalidRequestError(message, "messages")
                token_ids += plain_ids
            if segment:
                token_ids += encode_inner(encode_text, segment)
        return token_ids

    def _is_template_token(self, content: str, template_literals: str) -> bool:
        if self._declared_tokens is not None:
            return content in self._declared_tokens
        return content in template_literals and not content.isspace()

    def _encode_ignoring_added_tokens(self, text: str) -> list[int]:
        normalizer, pre_tokenizer = self._backend.normalizer, self._backend.pre_tokenizer
        text = normalizer.normalize_str(text) if normalizer else text
        words = [word for word, _ in pre_tokenizer.pre_tokenize_str(text)] if pre_tokenizer else [text]
        return [token.id for word in words for token in self._backend.model.tokenize(word)]


def _match_any(contents: Iterable[str]) -> str:
    """A regular expression that prefers the longest match, and never matches if `contents` is empty."""
    return "|".join([*map(re.escape, sorted(contents, key=len, reverse=True)), "(?!)"])


def _escape_strings(value: Any, pattern: re.Pattern[str]) -> Any:
    match value:
        case str():
            return pattern.sub(lambda match: _OPEN + match[0] + _CLOSE, remove_delimiters(value))
        case dict():
            return {key: _escape_strings(item, pattern) for key, item in value.items()}
        case list() | tuple():
            return [_escape_strings(item, pattern) for item in value]
    return value


def _encode_inner_segment(newline_ids: list[int], encode: Callable[[str], list[int]], text: str) -> list[int]:
    """A temporary leading newline absorbs the space that SentencePiece prepends to a text."""
    token_ids, count = encode("\n" + text), len(newline_ids)
    return token_ids[count:] if token_ids[:count] == newline_ids else encode(text)
