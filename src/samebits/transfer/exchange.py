"""A worker's part in disaggregation: it issues handoffs, honours others', and fetches their KV."""

import contextlib
import logging
import threading
import time
from collections import Counter
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor

from samebits.core.fetch import Fetch
from samebits.errors import InvalidRequestError
from samebits.identity import Identity
from samebits.tiers.delivery import Delivery
from samebits.transfer.cluster_key import ClusterKey
from samebits.transfer.handoff import Handoff, differences, verify
from samebits.transfer.transport import TransferError, Transport

logger = logging.getLogger(__name__)

MAX_TRANSFERS = 16
WARN_AFTER_FAILURES = 3  # In a row, from one peer.
REST_SECONDS = 3


class Exchange:
    def __init__(
        self, transport: Transport, key: ClusterKey, host: str, timeout: float, identity: Identity
    ) -> None:
        self.transport, self.timeout = transport, timeout
        self._key, self._host, self._identity = key, host, identity
        self._threads = ThreadPoolExecutor(MAX_TRANSFERS, "samebits-fetch")
        self._counting = threading.Lock()
        self._failures_in_a_row: Counter[tuple[str, int]] = Counter()
        self._silent_until: dict[tuple[str, int], float] = {}
        self.num_failures = 0
        self.cluster_id = key.mac(b"id").hex()[:16]

    def issue(self, lease_id: int, seed: int, is_private: bool) -> bytes:
        expires = time.time() + self.timeout
        return Handoff(
            self._host,
            self.transport.port,
            lease_id,
            expires,
            seed,
            is_private,
            self._identity.parts,
            self._identity.is_updated,
        ).sign(self._key)

    def accept(self, state: bytes | None) -> Handoff:
        if not state:
            problem = "is missing; take it from the context_only result"
        elif not (handoff := verify(state, self._key)):
            problem = "is damaged, or was not signed with this cluster's key"
        elif (differing := differences(self._identity.parts, handoff.identity)) and not (
            # An update reaches one worker before the other. That is no mistake, and only a miss.
            differing == "weights" and (self._identity.is_updated or handoff.is_updated)
        ):
            problem = f"comes from a worker that differs from this one in: {differing}"
        else:
            return handoff
        raise InvalidRequestError(f"disaggregated_params.opaque_state: {problem}", "disaggregated_params")

    def load(self, fetch: Fetch, elsewhere: Collection[bytes], delivery: Delivery) -> None:
        """Deliver the blocks that are worth adding to those found `elsewhere`: as many as arrive whole."""
        self._threads.submit(self._load, fetch, elsewhere, delivery)

    def decline(self, handoff: Handoff) -> None:
        """Tell the holder that its blocks are not needed, so that it need not wait for the timeout."""
        self._threads.submit(self._decline, handoff)

    def close(self) -> None:
        self.transport.close()
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _load(self, fetch: Fetch, elsewhere: Collection[bytes], delivery: Delivery) -> None:
        def choose(leased: list[bytes]) -> list[bytes]:
            if not leased:
                raise TransferError("its lease is gone: its pool was full, or its weights changed")
            if fetch.keys.isdisjoint(leased):
                raise TransferError("its lease is of another prompt, cache_salt or tokens_per_block")
            return [key for key in fetch.choose({*leased, *elsewhere}) if key not in elsewhere]

        try:
            if time.time() > fetch.peer.expires:
                raise TransferError("its handoff had expired; see kv_transfer_timeout_ms, and the clocks")
            if self._is_silent(fetch.peer):
                raise TransferError("it has stopped answering")
            for key, data in self.transport.fetch(fetch.peer, choose):
                if not delivery.put(key, data):
                    if fetch.is_stale:  # No fault of the peer's.
                        return
                    raise TransferError("it took longer than kv_transfer_timeout_ms")
        except OSError as error:
            self._count(fetch.peer, error)
        else:
            self._count(fetch.peer, None)
        finally:
            delivery.complete()

    def _decline(self, handoff: Handoff) -> None:
        if time.time() <= handoff.expires and not self._is_silent(handoff):
            with contextlib.suppress(OSError):
                list(self.transport.fetch(handoff, lambda _: []))

    def _is_silent(self, handoff: Handoff) -> bool:
        """Or every request that names a frozen peer would wait for it, and hold up the others."""
        return time.monotonic() < self._silent_until.get((handoff.host, handoff.port), 0)

    def _count(self, handoff: Handoff, error: OSError | None) -> None:
        peer = (handoff.host, handoff.port)
        with self._counting:
            if error is None:
                del self._failures_in_a_row[peer]
                return
            self.num_failures += 1
            self._failures_in_a_row[peer] += 1
            if isinstance(error, TimeoutError) and self._failures_in_a_row[peer] >= WARN_AFTER_FAILURES:
                self._silent_until[peer] = time.monotonic() + REST_SECONDS
            if self._failures_in_a_row[peer] == WARN_AFTER_FAILURES:
                logger.warning(
                    "KV transfers from %s keep failing, so prompts are computed here: %s", handoff.host, error
                )
