"""Prometheus metrics."""

from collections.abc import Iterator
from dataclasses import astuple

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    Metric,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from samebits.engine.job import Job
from samebits.engine.stats import Stats
from samebits.transfer.exchange import Exchange

_SECONDS = tuple(digit * 10.0**power for power in range(-3, 3) for digit in (1, 2.5, 5))

# By the field of `Totals` that each shows.
COUNTERS = {
    "prompt_tokens": ("prompt_tokens", "Tokens in the prompts received"),
    "cached_tokens": ("prompt_cached_tokens", "Prompt tokens found in the prefix cache, or fetched into it"),
    "generated_tokens": ("generation_tokens", "Tokens generated"),
    "computed_tokens": ("computed_tokens", "Tokens run through the model"),
    "recomputed_tokens": ("recomputed_tokens", "Tokens run again after a preemption"),
    "restored_tokens": ("kv_restored_tokens", "Tokens whose KV came back from the host or disk tier"),
    "transferred_tokens": ("kv_transferred_tokens", "Tokens whose KV came from another worker"),
    "drafted_tokens": ("spec_drafted_tokens", "Tokens drafted"),
    "accepted_tokens": ("spec_accepted_tokens", "Drafted tokens that equalled the draw"),
    "preemptions": ("preemptions", "Times that a sequence gave up its KV to an earlier one"),
}


class Metrics:
    def __init__(self, stats: Stats, exchange: Exchange | None) -> None:
        self._stats, self._exchange = stats, exchange
        self.registry = registry = CollectorRegistry()
        registry.register(self)

        def histogram(name: str, meaning: str) -> Histogram:
            return Histogram(f"samebits_{name}_seconds", meaning, buckets=_SECONDS, registry=registry)

        self._latency = histogram("e2e_request_latency", "From a request's arrival to its end")
        self._queue = histogram("request_queue_time", "From its arrival to its first step")
        self._first_token = histogram("time_to_first_token", "From its arrival to its first token")
        self._per_token = histogram("time_per_output_token", "Its mean time between tokens")
        self._successes = Counter(
            "samebits_request_success", "Choices finished", ["finished_reason"], registry=registry
        )
        self.refused = Counter("samebits_request_refused", "Requests that got 429", registry=registry)
        self._errors = Counter(
            "samebits_request_error", "Requests that failed after being accepted", registry=registry
        )

    def collect(self) -> Iterator[Metric]:
        state = self._stats.latest
        for name, meaning, value in (
            ("requests_running", "Sequences that hold KV", state.num_running),
            ("requests_waiting", "Sequences that wait to start or restart", state.num_waiting),
            ("kv_cache_used_blocks", "Blocks held by requests or leases", state.used_blocks),
            ("kv_cache_cached_blocks", "Free blocks kept for reuse", state.cached_blocks),
            ("kv_cache_block_bytes", "The size of one block", self._stats.block_bytes),
            ("kv_cache_max_blocks", "Blocks in the pool", self._stats.num_blocks),
        ):
            yield GaugeMetricFamily(f"samebits_{name}", meaning, value)
        failures = self._exchange.num_failures if self._exchange else 0
        yield CounterMetricFamily(
            "samebits_kv_transfer_failures", "Transfers that became a local prefill", failures
        )
        for field, (name, meaning) in COUNTERS.items():
            yield CounterMetricFamily(f"samebits_{name}", meaning, getattr(state.totals, field))

    def observe(self, job: Job) -> None:
        if job.error:
            self._errors.inc()
            return
        for reason in job.finish_reasons:
            self._successes.labels(reason).inc()
        started, first_token, finished = astuple(job.timings)
        for histogram, seconds in (
            (self._queue, started),
            (self._first_token, first_token),
            (self._latency, finished),
        ):
            if seconds is not None:
                histogram.observe(seconds)
        longest = job.longest_choice_length
        if longest > 1 and first_token and finished:
            self._per_token.observe((finished - first_token) / (longest - 1))
