"""Killed workers and a faulty network change no answer, and leave no block held."""

import contextlib
import random
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest
from cluster.loads import answers, mixed_load
from live_servers import routing, serving
from support import COMMAND, P5, TRANSFERS, eventually, ids

from samebits.cluster import local_worker


@pytest.fixture(scope="module")
def reference(small_model):
    with serving(small_model) as server:
        yield server


def children(server):
    return [child for child in psutil.Process(server.process.pid).children() if child.status() != "zombie"]


def holds_nothing(router):
    return not router.workers_total("kv_cache_used_blocks")


def test_workers_are_killed_at_random_and_restarted(small_model, reference):
    rng = random.Random(0)
    with serving(small_model, "--prefill_workers", "1", "--decode_workers", "2", key="key") as router:
        for seed in range(4):
            load = mixed_load(seed, 300)
            eventually(lambda: router.metric("workers_healthy") == 3, 60)
            with ThreadPoolExecutor() as pool:
                received = pool.submit(answers, router, load)
                for victim in rng.sample(children(router), 2):
                    time.sleep(0.5 * rng.random())
                    victim.kill()
            assert received.result() == answers(reference, load)
        assert router.metric("failovers_total") > 0
        assert router.metric("handoffs_total") > 0
        assert "started again" in router.log
        eventually(lambda: router.metric("workers_healthy") == 3, 60)
        assert router.tokens_moved(lambda: router.complete(prompt=ids(99, 99))) == 98
        eventually(lambda: holds_nothing(router))
        workers = children(router)
        router.process.terminate()
        assert router.process.wait(60) == 0
        assert not any(worker.is_running() for worker in workers)


def test_the_supervisor_shares_out_the_machine_and_leaves_no_orphan(small_model, reference):
    with serving(small_model, "--decode_workers", "2") as router:
        ours, whole = (server.http.get("/server_info").json()["settings"] for server in (router, reference))
        assert ours["num_threads"] == max(1, whole["num_threads"] // 2)
        assert ours["kv_cache_config"]["max_tokens"] == pytest.approx(
            whole["kv_cache_config"]["max_tokens"] / 2, abs=32
        )
        workers = children(router)
        assert len(workers) == 2
        workers[0].suspend()
        eventually(lambda: workers[0].status() == "stopped")
    eventually(lambda: all(not worker.is_running() or worker.status() == "zombie" for worker in workers))


def test_a_worker_that_cannot_start_ends_the_command(tmp_path):
    command = [*COMMAND, "serve", tmp_path, "--port", "0", "--decode_workers", "2"]
    process = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (process.returncode, process.stderr.count("has no config.json")) == (1, 1)
    assert "Traceback" not in process.stderr


def test_a_restart_that_hangs_is_ended_and_tried_again(monkeypatch, tmp_path):
    """In place of a worker, a process that notes its start and never answers."""
    (program := tmp_path / "python").write_text(f"#!/bin/sh\necho $$ >> {tmp_path}/starts\nexec sleep 300\n")
    program.chmod(0o755)
    monkeypatch.setattr(local_worker, "sys", SimpleNamespace(executable=program))
    for name in ("RELOAD_SECONDS", "PROBE_SECONDS", "UNWELL_SECONDS"):
        monkeypatch.setattr(local_worker, name, 0.1)
    worker, exits = local_worker.LocalWorker({}), []
    worker.on_exit = exits.append
    threading.Thread(target=worker._keep_alive, daemon=True).start()
    try:
        eventually(lambda: len(exits) >= 2)
    finally:
        worker.ask_to_stop()
        worker.await_stop()
    assert len(set((tmp_path / "starts").read_text().split())) >= 2


class FaultyProxy:
    """Listens on the KV port's number at another loopback address, which the worker advertises."""

    def __init__(self, faults):
        self.listener = socket.create_server(("127.0.0.2", 0))
        self.port, self.faults, self.rng = self.listener.getsockname()[1], faults, random.Random(0)
        self.reached = threading.Event()
        threading.Thread(target=self.accept, daemon=True).start()

    def settings(self, timeout_ms):
        config = {
            "backend": "NIXL",
            "port": self.port,
            "advertise_host": "127.0.0.2",
            "kv_transfer_timeout_ms": timeout_ms,
        }
        return {"cache_transceiver_config": config}

    def accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, _ = self.listener.accept()
                far = socket.create_connection(("127.0.0.1", self.port))
                fault = (self.rng.choice(self.faults), self.rng.choice([10, 100, 3000, 9000, 9000]))
                for arguments in ((near, far, None, 0), (far, near, *fault)):
                    threading.Thread(target=self.pump, args=arguments, daemon=True).start()

    def pump(self, source, target, fault, at):
        with contextlib.suppress(OSError):
            while data := bytearray(source.recv(4096)):
                if fault and 0 <= at < len(data):
                    self.reached.set()
                    if fault == "cut":
                        break
                    time.sleep({"delay": 0.3, "stall": 2}.get(fault, 0))
                    data[at] ^= fault == "corrupt"
                at -= len(data)
                target.sendall(data)
        with contextlib.suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)


def test_transfers_that_are_late_cut_or_corrupt(small_model, reference):
    proxy, pool = FaultyProxy([None, "delay", "stall", "cut", "corrupt", "corrupt"]), {"max_tokens": 512}
    with (
        proxy.listener,
        serving(small_model, **proxy.settings(1000), kv_cache_config=pool) as prefill,
        serving(small_model, **TRANSFERS) as decode,
        routing([prefill], [decode]) as router,
    ):
        for seed in (10, 20, 30):
            assert answers(router, mixed_load(seed, 16)) == answers(reference, mixed_load(seed, 16))
        assert decode.metric("kv_transfer_failures_total") > 3
        assert decode.metric("kv_transferred_tokens_total") > 0
        eventually(lambda: holds_nothing(router))


@pytest.mark.parametrize("victim", ["prefill", "decode"])
def test_a_worker_killed_in_mid_transfer_strands_nothing(small_model, reference, victim):
    proxy, body = FaultyProxy(["stall"]), {"prompt": ids(2000), "max_tokens": 64, "seed": 0, "logprobs": 1}
    with (
        proxy.listener,
        serving(small_model, **proxy.settings(60_000)) as prefill,
        serving(small_model, **TRANSFERS) as decode,
        routing([prefill], [decode], health_timeout=1) as router,
        ThreadPoolExecutor() as pool,
    ):
        response = pool.submit(router.post, body)
        assert proxy.reached.wait(60)
        (prefill if victim == "prefill" else decode).process.kill()
        if victim == "prefill":
            assert response.result().json()["choices"] == reference.complete(**body)["choices"]
            assert router.complete(prompt=P5)["choices"]
        else:
            assert response.result().status_code == 503
        (decode if victim == "prefill" else prefill).await_idle()
