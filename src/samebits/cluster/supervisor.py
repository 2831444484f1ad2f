"""The workers behind a router that one command starts, here or on Ray."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from samebits.cluster.config import Group, RouterConfig, Routing
from samebits.cluster.local_worker import LocalWorker
from samebits.config import KvCacheConfig, Settings
from samebits.errors import StartupError
from samebits.machine import share_of_cores, usable_cores


class Supervised(Protocol):
    url: str
    on_exit: Callable[[str], None]  # Called with the URL, from another thread, whenever its process ends.

    def await_ready(self) -> None: ...

    def ask_to_stop(self) -> None: ...

    def await_stop(self) -> None: ...


type StartWorker = Callable[[int, dict[str, Any]], Supervised]  # From its index and its orders.


@contextlib.contextmanager
def supervised_workers(
    settings: Settings, num_prefill: int, num_decode: int, options: dict[str, Any]
) -> Iterator[tuple[RouterConfig, list[Supervised]]]:
    if settings.cache_transceiver_config.port:
        raise StartupError("setting cache_transceiver_config.port: several workers cannot share one")
    labels = [f"{'prefill' if i < num_prefill else 'decode'} {i}" for i in range(num_prefill + num_decode)]
    values = settings.model_dump(mode="json", exclude_unset=True, exclude={"orchestrator_type"})
    if num_prefill:
        values.setdefault("cache_transceiver_config", {})["backend"] = "DEFAULT"
    orders = [options | {"settings": values, "label": label} for label in labels]
    with _starter(settings, len(labels)) as start, _running(start, orders) as workers:
        urls, routing = [worker.url for worker in workers], Routing(type="load_balancing")
        prefill, decode = (
            Group(urls=part, router=routing) for part in (urls[:num_prefill], urls[num_prefill:])
        )
        yield RouterConfig(context_servers=prefill, generation_servers=decode), workers


def _starter(settings: Settings, count: int) -> contextlib.AbstractContextManager[StartWorker]:
    def start_here(index: int, orders: dict[str, Any]) -> LocalWorker:
        values = divide_defaults(orders["settings"], usable_cores() // count, count)
        return LocalWorker(
            orders | {"settings": values, "cores": share_of_cores(index, count), "seat": (index, count)}
        )

    if not settings.orchestrator_type:
        return contextlib.nullcontext(start_here)
    from samebits.cluster.ray_workers import ray_starter  # Ray is optional, and slow to import.

    return ray_starter(count, settings)


@contextlib.contextmanager
def _running(start: StartWorker, orders: list[dict[str, Any]]) -> Iterator[list[Supervised]]:
    workers = []
    try:
        for index, own in enumerate(orders):
            workers.append(start(index, own))
            # The first starts alone, so the model is fetched, the kernels built and a mistake told once.
            if index == 0:
                workers[0].await_ready()
        for worker in workers[1:]:
            worker.await_ready()
        yield workers
    finally:
        for worker in workers:
            worker.ask_to_stop()
        for worker in workers:
            worker.await_stop()


def divide_defaults(values: dict[str, Any], core_count: int, worker_count: int) -> dict[str, Any]:
    """The settings of one of a machine's `worker_count` workers, which has `core_count` cores.

    The defaults that assume a whole machine are divided. What the user set is for each worker.
    """
    cache = {"memory_fraction": KvCacheConfig().memory_fraction / worker_count} | values.get(
        "kv_cache_config", {}
    )
    num_threads = max(1, core_count // values.get("pipeline_parallel_size", 1))
    return {"num_threads": num_threads} | values | {"kv_cache_config": cache}
