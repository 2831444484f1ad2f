"""JSON from a client, whose size and depth are not to be trusted."""

import itertools
import json
from collections.abc import Callable, Iterator
from typing import Any

Json = dict[str, Any]

MAX_NESTING = 200  # Deeper than llguidance takes a schema, and not so deep that pydantic fails to copy it.
MAX_JSON_PARTS = 1 << 19  # Arrays, objects and strings. Each takes some 30 times the memory of its text.
LONG_JSON = 1 << 16  # Characters. Less is parsed and validated within milliseconds.
_DEPTH_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_NO_BRACKETS = bytes(set(range(256)) - set(b"[{]}"))


def parse_json(text: str, parse_float: Callable[[str], Any] = float) -> Any:
    """JSON from a client. The message of a ValueError goes after the name of what was parsed."""
    _check_structure(text)
    # The parser keeps the GIL until it calls Python code, so in a long text it does that for each number.
    parse_int = (lambda digits: int(digits)) if len(text) >= LONG_JSON else None
    try:
        return json.loads(
            text,
            parse_int=parse_int,
            parse_float=lambda digits: parse_float(digits),
            parse_constant=parse_float,
        )
    except json.JSONDecodeError as error:
        raise ValueError(f"is not valid JSON: {error.msg} at character {error.pos}") from None
    except ValueError:
        raise ValueError("has a number with too many digits") from None


def _check_structure(text: str) -> None:
    """Before parsing, so that a refusal takes little time and memory."""
    if len(text) < LONG_JSON and text.count("[") + text.count("{") <= MAX_NESTING:
        return
    unescaped = text.replace("\\\\", "").replace('\\"', "")
    too_many = ValueError(f"has more than {MAX_JSON_PARTS} arrays, objects and strings")
    if (num_strings := unescaped.count('"') // 2) > MAX_JSON_PARTS:
        raise too_many
    outside_strings = "".join(unescaped.split('"')[::2]).encode(errors="ignore")
    steps = outside_strings.translate(_DEPTH_STEPS, _NO_BRACKETS)
    if num_strings + len(steps) // 2 > MAX_JSON_PARTS:
        raise too_many
    if max(itertools.accumulate(memoryview(steps).cast("b")), default=0) > MAX_NESTING:
        raise ValueError(f"is nested more than {MAX_NESTING} deep")


def objects_in(value: Json | list[Any]) -> Iterator[Json]:
    """At any depth."""
    left = [value]
    while left:
        if isinstance(part := left.pop(), dict):
            yield part
        left += [
            inner
            for inner in (part.values() if isinstance(part, dict) else part)
            if isinstance(inner, dict | list)
        ]
