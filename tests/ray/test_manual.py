import pytest
from live_servers import serving
from manual.pages import runs
from manual.shell import answer, own_shell, swap
from model_files import random_model
from support import eventually


@pytest.mark.usefixtures("nodes")
@runs(command="sh: samebits serve MODEL --orchestrator_type ray .*")
def test_serving_on_ray(tmp_path, command):
    """With a small random model and one thread for each process, since the cluster has four CPUs."""
    import ray  # Here, since the manual's coverage reads this file without Ray.

    from samebits.pipeline.ray_cluster import join_cluster

    random_model(tmp_path, num_hidden_layers=4)
    command = swap(swap(command, "MODEL", tmp_path), "--num_threads 8", "--num_threads 1")
    join_cluster()
    eventually(lambda: ray.available_resources().get("CPU") == 4, 60)
    with serving(tmp_path) as plain, own_shell(tmp_path).serving(command) as server:
        assert answer(server) == answer(plain)
        eventually(lambda: not ray.available_resources().get("CPU"))
