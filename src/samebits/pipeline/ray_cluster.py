"""Room on a Ray cluster that is already running. Ray places processes, and carries none of their traffic."""

import contextlib
import logging
import os
import signal
import socket
import threading
from collections import Counter
from typing import Any, Literal
from urllib.parse import urlsplit

from samebits.config import Settings
from samebits.errors import StartupError, install_hint
from samebits.pipeline.placement import NodeShare

try:
    import ray
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
except ImportError:
    raise StartupError(f"setting orchestrator_type: ray needs Ray: {install_hint('ray')}") from None

CONNECT_SECONDS = 5
PLACEMENT_SECONDS = 30  # An engine that has just shut down may still hold the room.
_connecting = threading.Lock()


class Actor:
    def __init__(self, handle: Any, name: str) -> None:
        self._handle, self._name = handle, name

    def call(self, method: str, *arguments: Any) -> Any:
        """Raises ConnectionError if the actor is gone."""
        if not ray.is_initialized():  # Or Ray would start a cluster of its own.
            raise ConnectionError(f"{self._name} is lost: this process has left the Ray cluster")
        try:
            return ray.get(getattr(self._handle, method).remote(*arguments))
        except ray.exceptions.RayError as error:
            if isinstance(cause := getattr(error, "cause", None), StartupError):
                raise StartupError(f"{self._name}: {cause}") from None
            raise ConnectionError(f"{self._name} is lost: {error}") from None

    def start(self, method: str, *arguments: Any) -> None:
        getattr(self._handle, method).remote(*arguments)

    def kill(self) -> None:
        if ray.is_initialized():
            ray.kill(self._handle)


class Reservation:
    """Room for `count` processes, all or none. Ray ends them and takes it back if this process dies."""

    def __init__(
        self, kind: str, count: int, settings: Settings, stage_count: int, strategy: Literal["PACK", "SPREAD"]
    ) -> None:
        """Each process runs `stage_count` stages, each of which reserves `num_threads` CPUs, or else one."""
        self._kind, self._gpu_count = kind, stage_count * (settings.device == "cuda")
        self._actors: set[Actor] = set()
        thread_count = settings.num_threads if "num_threads" in settings.model_fields_set else None
        self._cpu_count = stage_count * (thread_count or 1)
        bundle = {"CPU": self._cpu_count} | ({"GPU": self._gpu_count} if self._gpu_count else {})
        self._group = ray.util.placement_group([bundle] * count, strategy)
        with contextlib.ExitStack() as undo:
            undo.callback(self.close)
            if not self._group.wait(PLACEMENT_SECONDS):
                raise self._describe_shortage(count)
            node_id_by_bundle = ray.util.placement_group_table(self._group)["bundles_to_node_id"]
            process_counts = Counter(node_id_by_bundle.values())
            cpu_counts = {node["NodeID"]: int(node["Resources"].get("CPU", 0)) for node in ray.nodes()}
            node_ids = (node_id_by_bundle[index] for index in range(count))
            self.shares = [NodeShare(cpu_counts[node_id], process_counts[node_id]) for node_id in node_ids]
            undo.pop_all()

    def _describe_shortage(self, count: int) -> StartupError:
        free = ray.available_resources()
        return StartupError(
            f"the Ray cluster has insufficient resources for {count} {self._kind}s of {self._cpu_count} CPUs "
            f"and {self._gpu_count} GPUs each: {free.get('CPU', 0):g} CPUs and {free.get('GPU', 0):g} GPUs "
            "are free, over all nodes. num_threads sets the CPUs"
        )

    def place(self, index: int, actor_class: type, *arguments: Any) -> Actor:
        where = PlacementGroupSchedulingStrategy(self._group, index)
        resources = {"num_cpus": self._cpu_count, "num_gpus": self._gpu_count}
        # Two calls at once, since one may wait for as long as the actor lives.
        options = resources | {"scheduling_strategy": where, "max_concurrency": 2}
        handle = ray.remote(actor_class).options(**options).remote(*arguments)
        self._actors.add(actor := Actor(handle, f"{self._kind} {index}"))
        return actor

    def end(self, actor: Actor) -> None:
        """The room goes back with the last actor."""
        if actor in self._actors:
            self._actors.remove(actor)
            actor.kill()
            if not self._actors:
                self.close()

    def close(self) -> None:
        """Ray ends the actors that are left."""
        if ray.is_initialized():
            ray.util.remove_placement_group(self._group)


def join_cluster() -> None:
    """Keep the caller's own connection, if there is one. Never start a cluster."""
    with _connecting:
        if ray.is_initialized():
            return
        on_terminate = signal.getsignal(signal.SIGTERM)
        try:
            _probe(os.environ.get("RAY_ADDRESS") or "auto")
            ray.init(address="auto", logging_level=logging.WARNING)
        except (OSError, ValueError, RuntimeError) as error:
            raise StartupError(
                "setting orchestrator_type: cannot join a Ray cluster; run `ray start` on this machine, or "
                f"set RAY_ADDRESS to the head's host:port ({error})"
            ) from None
        finally:
            if on_terminate is not None and threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGTERM, on_terminate)  # Ray puts its own in place.


def node_address() -> str:
    """The address by which the cluster knows the machine that calls this."""
    return str(ray.util.get_node_ip_address())


def _probe(address: str) -> None:
    """Ray would try a dead address for minutes, and take `local` as an order to start a cluster."""
    if address != "auto":
        parts = urlsplit(address if "://" in address else f"//{address}")
        if not (parts.hostname and parts.port):
            raise ValueError(f"it is {address!r}")
        socket.create_connection((parts.hostname, parts.port), CONNECT_SECONDS).close()
