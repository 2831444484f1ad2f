"""What the engine tells about itself."""

import threading
import time
from collections import deque
from dataclasses import asdict, replace
from typing import Any, NamedTuple

from samebits.core.roster import Totals
from samebits.core.scheduler import Scheduler
from samebits.core.step import Step

KEPT_ITERATIONS = 1000


class Snapshot(NamedTuple):
    """The engine between two steps. It is immutable, so any thread may read it."""

    num_running: int
    num_waiting: int
    used_blocks: int
    cached_blocks: int
    totals: Totals


class Stats:
    def __init__(self, scheduler: Scheduler, block_bytes: int) -> None:
        self._scheduler, self.block_bytes = scheduler, block_bytes
        self.num_blocks = scheduler.cache.pool.num_blocks
        self._iterations: deque[tuple[int, float, int, Snapshot]] = deque(maxlen=KEPT_ITERATIONS)
        self._clock, self._taking = time.monotonic(), threading.Lock()
        self.refresh()

    def refresh(self) -> None:
        scheduler, pool = self._scheduler, self._scheduler.cache.pool
        counts = len(scheduler.roster.running), len(scheduler.roster.waiting), pool.num_held, pool.num_cached
        self.latest = Snapshot(*counts, replace(scheduler.totals))

    def start_clock(self) -> None:
        self._clock = time.monotonic()

    def end_iteration(self, step: Step) -> None:
        started, self._clock = self._clock, time.monotonic()
        self.refresh()
        self._iterations.append((step.plan.number, self._clock - started, step.num_tokens, self.latest))

    def take(self) -> list[dict[str, Any]]:
        """The iterations since the last call, under TensorRT-LLM's names where it has them."""
        with self._taking:  # Or two callers would both count on the same ones.
            return [self._describe(*self._iterations.popleft()) for _ in range(len(self._iterations))]

    def _describe(self, number: int, seconds: float, num_tokens: int, state: Snapshot) -> dict[str, Any]:
        return {
            "iter": number,
            "iterLatencyMS": seconds * 1000,
            "numScheduledTokens": num_tokens,
            "numActiveRequests": state.num_running,
            "numQueuedRequests": state.num_waiting,
            "kvCacheStats": {
                "maxNumBlocks": self.num_blocks,
                "usedNumBlocks": state.used_blocks,
                "freeNumBlocks": self.num_blocks - state.used_blocks,
                "cachedNumBlocks": state.cached_blocks,
                "tokensPerBlock": self._scheduler.cache.geometry.block_size,
            },
            "totals": asdict(state.totals),
        }
