"""How two answers differ. Only what both of them hold is compared, and it is counted."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from samebits.audit.answers import Answer, Scored

type Unit = Literal["token", "character"]


@dataclass(frozen=True)
class Split:
    """The first place at which two answers part. A side is None if that answer has ended."""

    unit: Unit
    index: int  # From 0.
    expected: str | None
    found: str | None


@dataclass(frozen=True)
class Comparison:
    split: Split | None
    gaps: list[float]  # One for each logprob that both answers gave after the same tokens.
    num_tokens: int  # 0 if only text could be compared.
    num_characters: int

    @property
    def differs(self) -> bool:
        return self.split is not None or any(self.gaps)

    @property
    def is_empty(self) -> bool:
        return not (self.split or self.num_tokens or self.num_characters)


def compare(expected: Answer, found: Answer) -> Comparison:
    has_ids = expected.token_ids and found.token_ids  # Two tokens may share a name.
    keys = (expected.token_ids, found.token_ids) if has_ids else _scored_names(expected, found)
    at = _first_difference(*keys)
    split = _split("token", at, _names(expected), _names(found))
    split = split or _split(
        "character", _first_difference(expected.text, found.text), expected.text, found.text
    )
    # At the split the context is still the same, so the alternatives there can be compared. Later it is not.
    pairs = list(zip(expected.tokens, found.tokens, strict=False))[: None if at is None else at + 1]
    gaps = [gap for index, pair in enumerate(pairs) for gap in _gaps(*pair, is_same_token=index != at)]
    return Comparison(split, gaps, min(map(len, keys)), min(len(expected.text), len(found.text)))


def _names(answer: Answer) -> list[str]:
    return [token.name for token in answer.tokens] or [f"token_id:{id}" for id in answer.token_ids]


def _scored_names(*answers: Answer) -> tuple[list[str], ...]:
    are_comparable = all(answer.tokens for answer in answers)
    return tuple(_names(answer) if are_comparable else [] for answer in answers)


def _first_difference(first: Sequence[object], second: Sequence[object]) -> int | None:
    if first == second:
        return None
    unequal = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(unequal, min(len(first), len(second)))


def _split(unit: Unit, index: int | None, *sides: Sequence[str]) -> Split | None:
    if index is None:
        return None
    return Split(unit, index, *(side[index] if index < len(side) else None for side in sides))


def _gaps(first: Scored, second: Scored, is_same_token: bool) -> Iterator[float]:
    pairs = [(first.logprob, second.logprob)] if is_same_token else []
    pairs += [(logprob, second.alternatives.get(name)) for name, logprob in first.alternatives.items()]
    if len(first.alternatives) == len(second.alternatives):  # By rank too, since the tokens may be others.
        pairs += zip(
            *(sorted(each.alternatives.values(), key=lambda value: value or 0) for each in (first, second)),
            strict=True,
        )
    return (abs(a - b) for a, b in pairs if a is not None and b is not None)
