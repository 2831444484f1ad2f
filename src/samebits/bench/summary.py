"""The figures of a run. Requests that failed are counted, and are in no rate or percentile."""

import itertools
from collections import Counter
from typing import Any

import numpy as np

from samebits.bench.driver import Reply, Run

PERCENTILES = (50, 90, 99)


def answered(run: Run) -> list[Reply]:
    return [reply for reply in run.replies if not reply.error]


def latencies(run: Run) -> dict[str, list[float]]:
    """In seconds."""
    streams = [reply for reply in answered(run) if reply.token_times]
    return {
        "first_token": [reply.token_times[0] - reply.sent_at for reply in streams],
        "between_tokens": [b - a for reply in streams for a, b in itertools.pairwise(reply.token_times)],
        "per_output_token": [
            (reply.token_times[-1] - reply.token_times[0]) / (reply.completion_tokens - 1)
            for reply in streams
            if len(reply.token_times) > 1
        ],
        "whole_request": [reply.finished_at - reply.sent_at for reply in answered(run)],
    }


def summarize(run: Run) -> dict[str, Any]:
    replies = answered(run)
    counts = {
        "requests": len(replies),
        "input_tokens": sum(reply.prompt_tokens for reply in replies),
        "output_tokens": sum(reply.completion_tokens for reply in replies),
    }
    return {
        "seconds": run.seconds,
        **counts,
        "cached_tokens": sum(reply.cached_tokens for reply in replies),
        "failed_requests": len(run.replies) - len(replies),
        "errors": dict(Counter(str(reply.error) for reply in run.replies if reply.error).most_common()),
        "per_second": {name: count / run.seconds for name, count in counts.items()},
        "milliseconds": {name: _spread(seconds) for name, seconds in latencies(run).items()},
    }


def _spread(seconds: list[float]) -> dict[str, float] | None:
    if not seconds:
        return None
    times = 1000 * np.array(seconds)
    percentiles = {f"p{rank}": float(np.percentile(times, rank)) for rank in PERCENTILES}
    return {"mean": float(times.mean()), **percentiles, "max": float(times.max())}
