"""The router's view of its workers: which are well, and which gets the next request."""

import asyncio
import itertools
import logging
from collections import OrderedDict
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from typing import Any

import aiohttp
import msgspec

from samebits.cluster.config import Group

logger = logging.getLogger(__name__)

WORKER_FAULTS = (aiohttp.ClientError, TimeoutError, ConnectionError, msgspec.DecodeError)
PREFIX_TOKENS = 32
REMEMBERED_PREFIXES = 65_536
TOKENS_A_REQUEST = 256  # A cached prefix this long is worth queueing behind one more request.
MAX_HASHED = 2**16  # Tokens of a prompt. Hashing runs on the event loop.


def prefix_hashes(tokens: list[int], salt: object) -> list[int]:
    pieces = (
        tuple(tokens[end - PREFIX_TOKENS : end])
        for end in range(PREFIX_TOKENS, min(len(tokens), MAX_HASHED) + 1, PREFIX_TOKENS)
    )
    chain = itertools.accumulate(pieces, lambda parent, piece: hash((parent, piece)), initial=hash(str(salt)))
    return list(chain)[1:]


class Worker:
    def __init__(self, url: str) -> None:
        self.url = url
        self.problem: str | None = "not checked yet"  # Why it gets no new requests.
        self.instance: str | None = None  # It changes when the worker restarts.
        self.weights_seen: str | None = None  # As its health check gives them.
        self.is_updated = False
        self.traits: dict[str, str] = {}  # All that workers must agree on.
        self.num_open = 0
        self.num_losses = 0
        self._waits: set[asyncio.Timeout] = set()
        # What it has been sent is a guess at what it has cached. A wrong guess costs only time.
        self._prefixes: OrderedDict[int, None] = OrderedDict()

    def report(self, problem: str | None) -> None:
        if problem != self.problem:
            level = logging.WARNING if problem else logging.INFO
            logger.log(
                level, "Worker %s %s", self.url, f"is out of service: {problem}" if problem else "is ready"
            )
        self.problem = problem

    def note_weights(self, state: dict[str, Any]) -> None:
        if self.traits.get("weights") != state["weights_digest"]:
            self._prefixes.clear()
        self.traits = self.traits | {
            "weights": state["weights_digest"],
            "weight_version": state["weight_version"],
        }
        self.is_updated = state["is_updated"]

    def give_up(self, problem: str) -> None:
        """It is dead or frozen: end every wait for it."""
        self.report(problem)
        self.num_losses += 1
        self._prefixes.clear()
        while self._waits:
            self._waits.pop().reschedule(0)

    @asynccontextmanager
    async def awaited(self, losses_before: int) -> AsyncIterator[None]:
        """Raises TimeoutError if the worker is given up, or has been since `losses_before`."""
        if self.num_losses != losses_before:
            raise TimeoutError
        async with asyncio.timeout(None) as wait:
            self._waits.add(wait)
            try:
                yield
            finally:
                self._waits.discard(wait)

    def num_cached(self, hashes: list[int]) -> int:
        return PREFIX_TOKENS * sum(1 for _ in itertools.takewhile(self._prefixes.__contains__, hashes))

    def remember(self, hashes: list[int]) -> None:
        for prefix in reversed(hashes):
            self._prefixes[prefix] = None
            self._prefixes.move_to_end(prefix)
        while len(self._prefixes) > REMEMBERED_PREFIXES:
            self._prefixes.popitem(last=False)


class WorkerGroup:
    def __init__(self) -> None:
        self.workers: list[Worker] = []
        self._retired: list[Worker] = []
        self.policy = "round_robin"
        self._turns = itertools.count()

    def configure(self, group: Group) -> None:
        """Workers that stay keep their state, and those that leave finish what they have."""
        known = {worker.url: worker for worker in self.watched()}
        self.workers = [known.get(url) or Worker(url) for url in group.urls]
        self._retired = [worker for worker in known.values() if worker not in self.workers]
        self.policy = group.router.type

    def watched(self) -> list[Worker]:
        """One that has left the list still gets health checks and controls, until its requests end."""
        self._retired = [worker for worker in self._retired if worker.num_open]
        return self.workers + self._retired

    def ready(self) -> list[Worker]:
        return [worker for worker in self.workers if not worker.problem]

    def pick(self, hashes: list[int], avoid: Collection[Worker] = ()) -> Worker | None:
        if not (ready := [worker for worker in self.ready() if worker not in avoid]):
            return None
        turn = next(self._turns) % len(ready)
        ready = ready[turn:] + ready[:turn]  # So ties take turns too.
        if self.policy == "load_balancing":
            return min(ready, key=lambda worker: worker.num_open)
        if self.policy == "kv_cache_aware":
            return min(
                ready, key=lambda worker: worker.num_open * TOKENS_A_REQUEST - worker.num_cached(hashes)
            )
        return ready[0]
