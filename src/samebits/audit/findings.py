"""Runs a check, and says what it found."""

from dataclasses import dataclass
from typing import Literal

from samebits.audit.checks import Pairs
from samebits.audit.comparison import Comparison, Split, compare
from samebits.bench.client import KeyRefusedError, RefusedError
from samebits.errors import RequestError

type Result = Literal["same", "same tokens", "same text", "differs", "cannot run", "failed"]


@dataclass(frozen=True)
class Finding:
    check: str
    result: Result
    pairs: int
    differing_pairs: int
    tokens_compared: int
    logprobs_compared: int
    first_difference: Split | None
    largest_logprob_gap: float | None  # None if no logprob was compared.
    note: str | None


async def run_check(name: str, pairs: Pairs) -> Finding:
    comparisons, obstacle = [], None
    try:
        async for pair in pairs:
            comparisons.append(compare(*pair))
    except KeyRefusedError:
        raise
    except RequestError as error:
        obstacle = error
    comparisons = [comparison for comparison in comparisons if not comparison.is_empty]
    if not (comparisons or obstacle):
        obstacle = RefusedError("every answer was empty")
    return _finding(name, comparisons, obstacle)


def _finding(name: str, comparisons: list[Comparison], obstacle: RequestError | None) -> Finding:
    result = _result(comparisons, obstacle)
    if result in ("cannot run", "failed"):  # Figures beside them would look like a pass.
        comparisons = []
    gaps = [gap for comparison in comparisons for gap in comparison.gaps]
    splits = [comparison.split for comparison in comparisons if comparison.split]
    limit = "logprobs were missing, and so were not compared" if result.startswith("same ") else None
    return Finding(
        name,
        result,
        pairs=len(comparisons),
        differing_pairs=sum(comparison.differs for comparison in comparisons),
        tokens_compared=sum(comparison.num_tokens for comparison in comparisons),
        logprobs_compared=len(gaps),
        first_difference=min(splits, key=lambda split: (split.unit != "token", split.index), default=None),
        largest_logprob_gap=max(gaps, default=None),
        note=str(obstacle) if obstacle else limit,
    )


def _result(comparisons: list[Comparison], obstacle: RequestError | None) -> Result:
    if any(comparison.differs for comparison in comparisons):
        return "differs"
    if obstacle:
        return "cannot run" if isinstance(obstacle, RefusedError) else "failed"
    if all(comparison.gaps for comparison in comparisons):
        return "same"
    return "same tokens" if all(comparison.num_tokens for comparison in comparisons) else "same text"
