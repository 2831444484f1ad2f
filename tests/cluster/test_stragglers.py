"""A worker that restarts, stops or leaves the list brings no old state back, and holds up no control."""

import json
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from live_servers import ADMIN, chunks_in, join_chunks, routing, serving
from support import NO_EXPIRY, P5, TRANSFERS, eventually, ids

ONE_TOKEN = {"prompt": P5, "max_tokens": 1, "return_token_ids": True}
LONG = ONE_TOKEN | {"max_tokens": 8000, "ignore_eos": True, "stream": True}
FINITE = LONG | {"max_tokens": 2000}  # For streams that are read to the end.


@pytest.fixture
def start(small_model, stack):
    return lambda *flags, **settings: stack(
        serving(small_model, *ADMIN, *flags, num_threads=1, **TRANSFERS | settings)
    )


def end(worker):
    worker.process.kill()
    worker.process.wait()


def version_of(reply):
    return reply["choices"][0]["weight_versions"][0]


def problems(router):
    return [worker["problem"] or "" for worker in router.workers()]


@pytest.mark.parametrize("first_call", ["control", "question", "request"])
def test_a_restart_between_health_checks_brings_no_old_weights(start, stack, trained, first_call):
    workers = [start(), start()]
    router = stack(routing([], workers, *ADMIN, health_interval=3600))
    router.control("/update_weights", weight_dir=trained)
    end(workers[0])
    start(port=workers[0].port)
    ask = {
        "control": lambda: router.control("/reset_prefix_cache")["weight_version"],
        "question": lambda: router.http.get("/server_info").json()["weight_version"],
        "request": lambda: version_of(router.complete(**ONE_TOKEN)),
    }[first_call]
    assert [ask(), ask()] == ["1", "1"]


def test_a_stopping_worker_does_not_stream_on_through_an_update(start, stack, trained):
    workers = [start("--shutdown_grace", "3600") for _ in range(2)]
    router = stack(routing([], workers, *ADMIN))
    with router.http.stream("POST", "/v1/completions", json=FINITE) as response:
        chunks = chunks_in(response.iter_lines())
        next(chunks)
        busy = next(worker for worker in workers if worker.metric("requests_running"))
        busy.control("/pause")  # Or the answer might end too soon.
        busy.process.send_signal(signal.SIGTERM)
        eventually(lambda: any(problems(router)))
        router.control("/update_weights", weight_dir=trained)
        (choice,) = join_chunks(chunks)
    assert choice["weight_versions"][-1] == "1"


def test_a_worker_that_has_left_the_list_is_resumed_but_gets_nothing_new(start, stack, trained):
    pool, prefill, staying, leaving = stack(ThreadPoolExecutor()), start(), start(), start()
    router = stack(routing([prefill], [leaving, staying], *ADMIN))
    with router.http.stream("POST", "/v1/completions", json=FINITE) as response:
        chunks = chunks_in(response.iter_lines())
        next(chunks)
        leaving.control("/pause")
        prefill.control("/pause")
        replies = [pool.submit(router.complete, **ONE_TOKEN) for _ in range(2)]  # One picks each decoder.
        eventually(lambda: prefill.metric("requests_waiting") == 2)
        router.control("/pause")
        config = json.loads(router.config_path.read_text())
        del config["generation_servers"]["urls"][0]
        router.config_path.write_text(json.dumps(config))
        router.process.send_signal(signal.SIGHUP)
        eventually(lambda: len(router.workers()) == 2)
        router.control("/update_weights", weight_dir=trained)
        router.control("/resume")
        assert [version_of(reply.result(60)) for reply in replies] == ["1", "1"]
        assert join_chunks(chunks)[0]["weight_versions"][-1] == "1"
    assert (staying.metric("generation_tokens_total"), router.metric("failovers_total")) == (2, 0)


def test_a_pause_does_not_wait_for_handoffs_that_it_keeps_from_being_fetched(start, stack):
    pool, prefill, decode = (
        stack(ThreadPoolExecutor()),
        start(kv_cache_config={"max_tokens": 256}, **NO_EXPIRY),
        start(),
    )
    router = stack(routing([prefill], [decode], *ADMIN))
    decode.control("/pause")
    replies = [pool.submit(router.complete, **ONE_TOKEN | {"prompt": ids(200, seed)}) for seed in range(2)]
    eventually(lambda: router.metric("handoffs_total") == prefill.metric("requests_waiting") == 1)
    assert pool.submit(router.control, "/pause", mode="wait").result(60)["paused"]
    router.control("/resume")
    assert [version_of(reply.result(60)) for reply in replies] == ["0", "0"]


def test_an_update_through_a_worker_that_is_out_of_service_ends_no_pause(small_model, trained, tmp_path):
    gone = shutil.copytree(trained, tmp_path / "step_1")
    with serving(small_model, *ADMIN, "--decode_workers", "1") as router:
        router.control("/update_weights", weight_dir=str(gone))
        router.control("/pause")
        shutil.rmtree(gone)
        psutil.Process(router.process.pid).children()[0].kill()
        eventually(lambda: "cannot be brought up to date" in router.log, 60)
        assert router.control("/update_weights", weight_dir=trained)["paused"]
        assert not any(problems(router))
        assert router.http.get("/server_info").json()["paused"]


@pytest.mark.parametrize("own_version", [None, 11])
def test_an_update_from_before_the_routers_start_is_not_rolled_back(
    start, stack, small_model, trained, own_version
):
    ahead, behind = start(), start()
    ahead.control("/update_weights", weight_dir=trained, weight_version=12)
    if own_version:
        behind.control("/update_weights", weight_dir=str(small_model), weight_version=own_version)
    behind.process.send_signal(signal.SIGSTOP)
    router = stack(routing([], [ahead, behind], *ADMIN, health_timeout=3))
    end(ahead)
    eventually(lambda: problems(router)[0])
    behind.process.send_signal(signal.SIGCONT)
    eventually(lambda: "send a whole one" in problems(router)[1])
    assert router.http.get("/health").status_code == 503
    router.control("/update_weights", weight_dir=trained)
    assert version_of(router.complete(**ONE_TOKEN)) == "13"


def test_a_worker_that_refuses_for_its_own_reasons_blocks_no_update(small_model, start, stack, trained):
    workers = [start(), start()]
    for worker in workers:
        worker.control("/update_weights", weight_dir=trained)
    router = stack(routing([], workers, *ADMIN))
    for worker in workers:
        end(worker)
    stack(serving(small_model, port=workers[0].port))  # Its controls are off.
    start(port=workers[1].port)
    eventually(lambda: all("send a whole one" in problem for problem in problems(router)))
    router.control("/update_weights", weight_dir=trained)
    assert version_of(router.complete(**ONE_TOKEN)) == "2"


def test_a_pause_that_got_no_answer_does_not_last(start, stack):
    worker = start()
    router = stack(routing([], [worker], *ADMIN, health_timeout=3))
    worker.process.send_signal(signal.SIGSTOP)
    router.control("/pause", 503)
    worker.process.send_signal(signal.SIGCONT)
    eventually(lambda: not any(problems(router)))
    assert not worker.http.get("/server_info").json()["paused"]


def test_an_update_that_got_no_answer_reaches_no_request(start, stack, small_model, trained):
    def is_changing():
        return worker.http.get("/server_info").json()["is_changing"]

    pool, worker = stack(ThreadPoolExecutor()), start()
    router = stack(routing([], [worker], *ADMIN, health_timeout=3))
    router.control("/update_weights", weight_dir=trained)
    with worker.http.stream("POST", "/v1/completions", json=LONG | {"n": 128, "temperature": 1}) as response:
        lines = response.iter_lines()
        next(lines)
        body = {"weight_dir": str(small_model), "in_flight": "drain"}
        update = pool.submit(router.control, "/update_weights", 503, **body)
        eventually(is_changing)
        worker.process.send_signal(signal.SIGSTOP)
        update.result()
        worker.process.send_signal(signal.SIGCONT)
        assert (router.post(ONE_TOKEN).status_code, is_changing()) == (503, True)
    eventually(lambda: not any(problems(router)))
    assert version_of(router.complete(**ONE_TOKEN)) == "1"


def test_a_restarted_worker_returns_however_often_updates_come(start, stack, trained):
    workers = [start(), start()]
    router = stack(routing([], workers, *ADMIN, health_interval=0.5))
    end(workers[1])
    router.control("/update_weights", weight_dir=trained)
    restarted = start(port=workers[1].port)

    def is_back():
        router.control("/update_weights", weight_dir=trained)
        return not any(problems(router))

    eventually(is_back, 60)
    assert restarted.http.get("/server_info").json()["is_updated"]
