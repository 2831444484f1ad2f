import os

import psutil
import pytest


@pytest.fixture(scope="session", autouse=True)
def isolation():
    reachable = [name for name, state in psutil.net_if_stats().items() if state.isup]
    if reachable != ["lo"] or os.environ.get("RAY_USAGE_STATS_ENABLED") != "0":
        pytest.exit("Ray would reach beyond this machine. Run these tests with `make test-ray`", 1)


@pytest.fixture(scope="module")
def nodes(isolation):
    """The raylets of two nodes, which have two CPUs and an address each."""
    import ray
    from ray.cluster_utils import Cluster

    cluster, sizes = Cluster(), {"num_cpus": 2, "num_gpus": 0, "object_store_memory": 80 << 20}
    try:
        started = [
            cluster.add_node(node_ip_address=host, include_dashboard=False, **sizes)
            for host in ("127.0.0.1", "127.0.0.2")
        ]
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("RAY_ADDRESS", cluster.address)
            yield [psutil.Process(node.all_processes["raylet"][0].process.pid) for node in started]
    finally:
        ray.shutdown()
        cluster.shutdown()
