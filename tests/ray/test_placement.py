"""Stages and workers on two real Ray nodes."""

import contextlib
import subprocess

import httpx
import psutil
import pytest
import ray
from cluster.loads import answers, mixed_load
from cluster.test_updates import LONG, Stream, check_spans, has_tokens
from engine.test_pipeline import SCORED, outputs
from live_servers import ADMIN, serving
from model_files import random_model
from support import COMMAND, P5, eventually, ids, run, totals

from samebits import LLM, EngineStoppedError, StartupError
from samebits.cluster.supervisor import supervised_workers
from samebits.config import Settings
from samebits.machine import usable_cores
from samebits.pipeline import ray_cluster
from samebits.pipeline.placement import NodeShare

ON_RAY = {"orchestrator_type": "ray", "num_threads": 1}
STAGE, SUPERVISOR, WORKER = "ray::SamebitsStage", "ray::SamebitsWorker", "-m samebits worker"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    folders = [tmp_path_factory.mktemp("weights") for _ in range(2)]
    for seed, folder in enumerate(folders):
        random_model(folder, seed=seed, num_hidden_layers=3)
    return folders


@pytest.fixture(autouse=True)
def nothing_is_left(nodes):
    yield
    ray_cluster.join_cluster()
    eventually(lambda: not any(running(nodes, name) for name in (STAGE, SUPERVISOR, WORKER)), 60)
    eventually(lambda: ray.available_resources().get("CPU") == 4, 60)


def running(nodes, name):
    found = []
    for process in (process for node in nodes for process in node.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            found += [process] * (name in " ".join(process.cmdline()))
    return found


def have_ended(processes):
    with contextlib.suppress(psutil.NoSuchProcess):
        return all(not process.is_running() or process.status() == "zombie" for process in processes)


def test_stages_give_one_processes_bits_under_preemption_and_after_an_update(nodes, folders):
    pool = {"max_tokens": 288, "tokens_per_block": 16, "host_cache_size": 2**24}
    settings = {"pipeline_parallel_size": 3, "kv_cache_config": pool, "max_num_tokens": 48}
    with LLM(folders[0]) as whole, LLM(folders[0], **ON_RAY, **settings) as staged:
        assert sorted(len(running([node], STAGE)) for node in nodes) == [1, 2]
        assert outputs(staged) == outputs(whole)
        assert totals(staged)["preemptions"] > 0
        for llm in (whole, staged):
            llm.update_weights(folders[1])
        assert (staged.fingerprint, outputs(staged)) == (whole.fingerprint, outputs(whole))


def test_the_real_model_on_a_node_for_each_stage(nodes, model, solo):
    with LLM(model, pipeline_parallel_size=2, **ON_RAY | {"num_threads": 2}) as llm:
        assert [len(running([node], STAGE)) for node in nodes] == [1, 1]
        assert [run(llm, P5, **SCORED)] == solo(P5, SCORED)


def test_default_threads_and_memory_are_resolved_on_each_node(nodes, folders, monkeypatch):
    """The driver has 64 cores, each node has 2, and no node has a GPU."""
    with LLM(folders[0]) as whole:
        expected, pool_tokens = run(whole, P5, **SCORED), whole.args.kv_cache_config.max_tokens
    monkeypatch.setattr("samebits.devices.usable_cores", lambda: 64)
    with LLM(folders[0], pipeline_parallel_size=2, pp_partition=[2, 1], orchestrator_type="ray") as llm:
        assert [len(running([node], STAGE)) for node in nodes] == [1, 1]
        assert run(llm, P5, **SCORED) == expected
        # The first stage has a node's whole memory_fraction for two of the three layers.
        assert llm.args.kv_cache_config.max_tokens == pytest.approx(pool_tokens * 3 / 2, rel=0.01)


def test_workers_divide_their_own_node_and_reserve_no_gpu_for_the_cpu(nodes, folders, monkeypatch):
    monkeypatch.setattr("samebits.cluster.supervisor.usable_cores", lambda: 64)
    monkeypatch.setattr(ray, "cluster_resources", lambda: {"CPU": 4, "GPU": 8})
    monkeypatch.setenv("SAMEBITS_CLUSTER_KEY", "cluster-key-of-this-test" * 2)
    settings = Settings.parse({"model": folders[0], "orchestrator_type": "ray"})
    options = {"name": "m", "keys": ["key", None], "log_level": "warning", "grace": 1}
    with supervised_workers(settings, 0, 3, options) as (_, workers):
        headers = {"Authorization": "Bearer key"}
        infos = [
            httpx.get(f"{worker.url}/server_info", headers=headers, trust_env=False) for worker in workers
        ]
        (group,) = [
            group for group in ray.util.placement_group_table().values() if group["state"] == "CREATED"
        ]
    assert list(group["bundles"].values()) == [{"CPU": 1}] * 3
    resolved = [info.json()["settings"] for info in infos]
    shares = [
        (each["device"], each["num_threads"], each["kv_cache_config"]["memory_fraction"]) for each in resolved
    ]
    assert sorted(shares) == [("cpu", 1, 0.125), ("cpu", 1, 0.125), ("cpu", min(2, usable_cores()), 0.25)]


def test_a_default_reservation_is_minimal_and_its_threads_ignore_other_reservations(nodes):
    ray_cluster.join_cluster()
    settings = Settings.parse({"model": "m", "orchestrator_type": "ray"})
    with contextlib.ExitStack() as stack:
        for _ in range(2):  # The second takes the last free CPU of each node.
            reservation = ray_cluster.Reservation("worker", 2, settings, 1, "SPREAD")
            stack.callback(reservation.close)
            assert reservation.shares == [NodeShare(node_cpu_count=2, process_count=1)] * 2


@pytest.mark.parametrize("fault", ["kill", "suspend"])
def test_a_dead_or_frozen_stage_fails_the_requests(nodes, folders, fault):
    with LLM(folders[0], pipeline_parallel_size=2, **ON_RAY) as llm:
        stream = llm.generate_async(P5, {"max_tokens": 8000, "ignore_eos": True}, streaming=True)
        next(iter(stream))
        getattr(running(nodes, STAGE)[0], fault)()
        with pytest.raises(EngineStoppedError, match=r"pipeline stage \d is lost"):
            stream.result(30)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (
            {"num_threads": 3},
            "insufficient resources for 2 pipeline stages of 3 CPUs and 0 GPUs each: 4 CPUs",
        ),
        ({"num_threads": None, "device": "cuda"}, "for 2 pipeline stages of 1 CPUs and 1 GPUs each"),
        ({"kv_cache_config": {"max_tokens": 10**12}}, "GiB"),
    ],
)
def test_what_does_not_fit_is_named(folders, monkeypatch, settings, words):
    monkeypatch.setattr(ray_cluster, "PLACEMENT_SECONDS", 5)
    with pytest.raises(StartupError, match=words):
        LLM(folders[0], pipeline_parallel_size=2, **ON_RAY | settings)


@pytest.mark.parametrize(
    ("flag", "name"), [("--pipeline_parallel_size", STAGE), ("--decode_workers", WORKER)]
)
def test_nothing_outlives_a_killed_driver(nodes, folders, flag, name):
    with serving(folders[0], flag, "2", **ON_RAY) as server:
        assert server.complete(prompt=P5)["choices"]
        processes = running(nodes, name)
    assert len(processes) == 2
    eventually(lambda: have_ended(processes), 60)


@pytest.mark.timeout(900)
def test_workers_behind_the_router(nodes, folders):
    flags, load = (*ADMIN, "--prefill_workers", "1", "--decode_workers", "2"), mixed_load(0, 40)
    with (
        serving(folders[0]) as old,
        serving(folders[1]) as new,
        serving(folders[0], *flags, **ON_RAY) as router,
    ):
        urls = [worker["url"] for worker in router.workers()]
        assert {httpx.URL(url).host for url in urls} == {"127.0.0.1", "127.0.0.2"}
        for url in urls:  # The router has no API key, and still they admit only the cluster key.
            assert (
                httpx.post(f"{url}/v1/completions", json={"prompt": P5}, trust_env=False).status_code == 401
            )
        assert answers(router, load) == answers(old, load)
        assert router.tokens_moved(lambda: router.complete(prompt=ids(99, 99))) == 98

        body = LONG | {"max_tokens": 1500}
        stream = Stream(router, body).read(has_tokens)
        router.control("/pause")
        router.control("/update_weights", weight_dir=str(folders[1]))
        for worker in running(nodes, WORKER):
            worker.kill()
        eventually(lambda: router.metric("workers_healthy") < 3)
        eventually(lambda: router.metric("workers_healthy") == 3, 120)
        router.control("/resume")
        check_spans(stream.read().chunks, {"0": old, "1": new}, body)

        workers = running(nodes, WORKER)
        running(nodes, SUPERVISOR)[0].kill()
        eventually(lambda: "is not replaced" in router.log and router.metric("workers_healthy") == 2)
        assert (
            router.complete(**load[1])["choices"][0]["text"] == new.complete(**load[1])["choices"][0]["text"]
        )
        router.process.terminate()
        assert router.process.wait(60) == 0
        eventually(lambda: have_ended(workers))
        assert "Traceback" not in router.log


def test_a_worker_that_cannot_start_says_why(tmp_path):
    flags = ["--port", "0", "--decode_workers", "2", "--orchestrator_type", "ray", "--num_threads", "1"]
    process = subprocess.run(
        [*COMMAND, "serve", tmp_path, *flags], capture_output=True, text=True, timeout=120
    )
    assert (process.returncode, "has no config.json" in process.stderr) == (1, True), process.stderr
    assert "Traceback" not in process.stderr
