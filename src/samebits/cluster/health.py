"""Health checks, and the rule that only workers which give the same answers serve together."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, NamedTuple

import aiohttp
import msgspec

from samebits.cluster.controls import FleetControls
from samebits.cluster.workers import WORKER_FAULTS, Worker
from samebits.transfer.handoff import differences

type Spawn = Callable[[Coroutine[Any, Any, None]], None]


class Role(NamedTuple):
    generates: bool
    transfers: bool
    peers: list[Worker]


class Inspector:
    def __init__(
        self, session: aiohttp.ClientSession, has_api_key: bool, controls: FleetControls, spawn: Spawn
    ) -> None:
        self._session, self._has_api_key = session, has_api_key
        self._controls, self._history, self._spawn = controls, controls.history, spawn
        self.busy_with: set[Worker] = set()

    async def check(self, worker: Worker, role: Role, timeout: float, has_turn: bool) -> str | None:
        """Return why the worker does not belong with its peers, if that is what keeps it out."""
        self.busy_with.add(worker)
        try:
            async with asyncio.timeout(timeout):
                weights = await self._ping(worker)
                if weights is not None and (worker.problem or weights != worker.weights_seen):
                    return await self._examine(worker, weights, role, has_turn)
        except WORKER_FAULTS as error:
            is_frozen = isinstance(error, TimeoutError)
            worker.give_up(f"no answer within {timeout:g} s" if is_frozen else "it cannot be reached")
        finally:
            self.busy_with.discard(worker)
        return None

    async def _ping(self, worker: Worker) -> str | None:
        """What stands for its weights, if it takes requests."""
        status, health = await self._get(worker, "/health")
        if status != 200:  # It is stopping, and finishes what it has.
            worker.report(f"/health gives {status}")
            return None
        if health.get("instance") != worker.instance:
            worker.problem, worker.instance = worker.problem or "it has restarted", health.get("instance")
        return str(health.get("weights"))

    async def _examine(self, worker: Worker, weights: str, role: Role, has_turn: bool) -> str | None:
        may_have_changed = self._controls.watch(worker)
        status, info = await self._get(worker, "/server_info")
        if info.get("is_changing"):  # Perhaps by a control for which the router has stopped waiting.
            return None
        is_unsettled = may_have_changed() and not has_turn  # In the midst of a control, workers differ.
        is_behind = not is_unsettled and "is_updated" in info and self._history.is_behind(info)
        if is_behind and "up to date" not in (worker.problem or ""):
            worker.report("it is being brought up to date")
        if is_unsettled or is_behind:
            if worker.problem:
                self._spawn(self._controls.catch_up(worker))
            return None
        mismatch, worker.weights_seen = self._admit(worker, status, info, role), weights
        worker.report(mismatch and f"it {mismatch}")
        return mismatch

    async def _get(self, worker: Worker, path: str) -> tuple[int, dict[str, Any]]:
        async with self._session.get(worker.url + path, allow_redirects=False) as response:
            return response.status, msgspec.json.decode(await response.read(), type=dict[str, Any])

    def _admit(self, worker: Worker, status: int, info: dict[str, Any], role: Role) -> str | None:
        if status != 200 or "is_updated" not in info:
            return "has another cluster key" if status == 401 else "is not a samebits server of this version"
        if info["has_api_key"] and not self._has_api_key:
            return "has an API key, which a router without --api_key would let anyone past"
        if worker.problem and self._history.is_older(info):  # If it is in service, someone has meant it.
            return "lacks an update that this router cannot repeat; send a whole one"
        traits = info["identity"] | {
            "served_model_name": info["name"],
            "weight_version": info["weight_version"],
        }
        if role.generates:  # The fingerprint leaves out the context's length, which can end an answer.
            traits["max_seq_len"] = info["settings"]["max_seq_len"]
        if role.transfers:
            if not info["cluster_id"]:
                return "needs a backend in cache_transceiver_config"
            block_size = info["settings"]["kv_cache_config"]["tokens_per_block"]
            traits |= {"tokens_per_block": block_size, "cluster key": info["cluster_id"]}
        for peer in role.peers:
            shared = {name: peer.traits.get(name, value) for name, value in traits.items()}
            if peer is not worker and not peer.problem and (differing := differences(shared, traits)):
                return f"differs from {peer.url} in: {differing}"
        self._history.note_serving(info)
        worker.note_weights(info)
        worker.traits = traits
        return None
