"""Requests from a JSONL file."""

import itertools
import json
from pathlib import Path
from typing import Any

from samebits.bench.client import Body
from samebits.errors import StartupError
from samebits.models.files import read_text

_PROMPT_KEYS = ("input_ids", "prompt", "text", "turns", "messages")
_LENGTH_KEYS = ("output_tokens", "output_len", "max_completion_tokens", "max_tokens")


def read_dataset(path: Path, limit: int | None = None) -> list[Body]:
    """Each row gives `prompt` or `messages`, and perhaps `max_tokens`."""
    lines = (pair for pair in enumerate(read_text(path).split("\n"), 1) if pair[1].strip())
    rows = []
    for number, line in itertools.islice(lines, limit):
        try:
            rows.append(_read_row(line))
        except ValueError as error:
            raise StartupError(f"{path}, line {number}: {error}") from None
    if not rows:
        raise StartupError(f"{path} is empty")
    return rows


def _read_row(line: str) -> Body:
    try:
        row = json.loads(line.lstrip("\ufeff"))  # Files that were joined keep their byte-order marks.
    except (ValueError, RecursionError) as error:
        raise ValueError(f"not JSON ({getattr(error, 'msg', error)}); write one object a line") from None
    if not isinstance(row, dict):
        raise ValueError("not a JSON object; write one object a line")
    given = {key.strip().lower(): value for key, value in row.items() if value not in (None, "", [])}
    return _prompt(given) | _length(given)


def _prompt(row: dict[str, Any]) -> Body:
    key = next((key for key in _PROMPT_KEYS if key in row), None)
    match key, row.get(key or ""):
        case None, _:
            raise ValueError(f"needs one of {', '.join(_PROMPT_KEYS)}")
        case ("prompt" | "text", str(text)) | ("turns", [str(text), *_]):
            return {"prompt": text}
        case "prompt" | "input_ids", list(ids) if all(type(id) is int for id in ids):
            return {"prompt": ids}
        case "prompt" | "messages", list(messages) if all(isinstance(turn, dict) for turn in messages):
            # Training data ends with the answer.
            has_answer = len(messages) > 1 and messages[-1].get("role") == "assistant"
            return {"messages": messages[:-1] if has_answer else messages}
    forms = {"input_ids": "a list of integers", "turns": "a list of texts", "messages": "a list of objects"}
    raise ValueError(f"{key} must be {forms.get(key or '', 'text')}")


def _length(row: dict[str, Any]) -> Body:
    for key in (key for key in _LENGTH_KEYS if key in row):
        digits = str(row[key]).strip().removesuffix(".0")  # Tables export counts as text, or as 8.0.
        if not digits.isdecimal() or not int(digits):
            raise ValueError(f"{key} must be a whole number above 0, not {row[key]!r:.40}")
        return {"max_tokens": int(digits)}
    return {}
