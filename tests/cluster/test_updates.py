"""The controls over HTTP: on one server, and through the router."""

import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from live_servers import ADMIN, ADMIN_KEY, chunks_in, join_chunks, routing, serving
from support import NO_EXPIRY, P5, TRANSFERS, eventually, ids

pytestmark = pytest.mark.usefixtures("single_threaded")

LONG = {"prompt": ids(70), "max_tokens": 1500, "ignore_eos": True, "return_token_ids": True, "logprobs": 1}
LONG |= {"seed": 1, "n": 2, "frequency_penalty": 0.3, "detokenize": False}
SHORT = {"prompt": ids(200), "temperature": 0, "max_tokens": 8, "logprobs": 1, "seed": 0}


@pytest.fixture(scope="module")
def fresh(small_model, trained):
    with serving(small_model) as old, serving(trained) as new:
        yield {"0": old, "1": new}


@pytest.fixture(scope="module")
def admin(small_model):
    with serving(small_model, *ADMIN, key="key") as server:
        yield server


@pytest.fixture
def server(admin, small_model):
    admin.control("/resume")
    admin.control("/update_weights", weight_dir=str(small_model), weight_version="0")
    return admin


class Stream:
    def __init__(self, server, body):
        request = server.http.build_request("POST", "/v1/completions", json=body | {"stream": True})
        self.lines, self.chunks = server.http.send(request, stream=True).iter_lines(), []

    def read(self, until=lambda line: False):
        for line in self.lines:
            self.chunks += chunks_in([line])
            if until(line):
                break
        return self


def check_spans(chunks, fresh, body=LONG):
    """Each run of one version is what a fresh server gives, when it is handed the tokens before."""
    choices = join_chunks(chunks)
    for version, server in fresh.items():
        starts = [choice["weight_versions"].index(version) for choice in choices]
        before = [choice["token_ids"][:start] for choice, start in zip(choices, starts, strict=True)]
        longest = max(
            start + choice["weight_versions"].count(version)
            for choice, start in zip(choices, starts, strict=True)
        )
        reply = server.complete(**body | {"resume_token_ids": before, "max_tokens": longest})
        for choice, start, expected in zip(choices, starts, reply["choices"], strict=True):
            count = choice["weight_versions"].count(version)
            assert choice["token_ids"][start : start + count] == expected["token_ids"][:count]
            found, wanted = (each["logprobs"]["token_logprobs"] for each in (choice, expected))
            assert found[start : start + count] == wanted[:count]
    for choice in choices:
        assert choice["weight_versions"] == sorted(choice["weight_versions"])
        assert len(choice["weight_versions"]) == len(choice["token_ids"]) == body["max_tokens"]
    assert chunks[-1]["system_fingerprint"] == reply["system_fingerprint"] != chunks[0]["system_fingerprint"]


def has_tokens(line):
    return '"index":1' in line


def test_controls_need_the_admin_key(server, fresh, trained):
    for path in ("/update_weights", "/pause", "/resume", "/release_memory", "/reset_prefix_cache"):
        assert "--admin_key" in fresh["0"].control(path, 403)["error"]["message"]
        assert server.http.post(path, json={"weight_dir": trained}).status_code == 401
    as_admin = {"Authorization": f"Bearer {ADMIN_KEY}"}
    assert server.http.post("/v1/completions", json=SHORT, headers=as_admin).status_code == 200
    assert ADMIN_KEY not in server.log


def test_a_stream_goes_through_an_update(server, fresh, trained):
    stream = Stream(server, LONG).read(has_tokens)
    server.control("/pause?mode=keep&clear_cache=false")
    stream.read(lambda line: line.startswith(":"))
    assert server.http.get("/health").status_code == 200
    server.control("/update_weights", 409, weight_dir=trained, in_flight="drain")
    assert server.control("/update_weights", weight_dir=trained)["weight_version"] == "1"
    server.control("/resume")
    check_spans(stream.read().chunks, fresh)


def test_no_prefix_outlives_an_update(server, fresh, trained):
    assert server.complete(**SHORT)["choices"] == fresh["0"].complete(**SHORT)["choices"]
    server.control("/update_weights", weight_dir=trained)
    reply = server.complete(**SHORT)
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    assert reply["choices"] == fresh["1"].complete(**SHORT)["choices"]


def test_a_request_in_flight_shares_only_its_new_prefix(server, fresh, trained):
    stream = Stream(server, LONG | {"prompt": SHORT["prompt"]}).read(has_tokens)
    server.control("/pause")
    server.control("/update_weights", weight_dir=trained)
    server.control("/resume")
    stream.read(lambda line: '"weight_versions":["1"' in line)
    reply = server.complete(**SHORT)
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] > 0
    assert reply["choices"] == fresh["1"].complete(**SHORT)["choices"]
    stream.read()


def test_stops_hold_through_an_update_behind_the_router(small_model, fresh, trained):
    body = LONG | {"stop": ["ing"], "min_tokens": 1500, "max_tokens": 3000, "detokenize": True}
    with serving(small_model, *ADMIN, "--prefill_workers", "1", pipeline_parallel_size=2) as router:
        stream = Stream(router, body).read(has_tokens)
        router.control("/pause")
        router.control("/update_weights", weight_dir=trained)
        router.control("/resume")
        choices = join_chunks(stream.read().chunks)
    before = [choice["token_ids"][: choice["weight_versions"].index("1")] for choice in choices]
    expected = fresh["1"].complete(**body, resume_token_ids=before)["choices"]
    for choice, old, new in zip(choices, before, expected, strict=True):
        assert (choice["token_ids"], choice["finish_reason"]) == (old + new["token_ids"], "stop")
        assert choice["logprobs"]["token_logprobs"][len(old) :] == new["logprobs"]["token_logprobs"]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"weights": {}}, "weight_dir"),
        ({"weight_dir": "org/model"}, "no directory"),
        ({"weight_dir": "/"}, "model.safetensors"),
        ({"weight_dir": "a\0b"}, "no directory"),
        ({"weight_dir": "/", "weight_version": "a\nb"}, "weight_version"),
        ({"weight_dir": "/", "in_flight": "keep"}, "in_flight"),
    ],
)
def test_a_bad_update_is_a_400(server, body, words):
    assert words in server.control("/update_weights", 400, **body)["error"]["message"]
    assert server.http.get("/server_info").json()["weight_version"] == "0"


def test_a_bad_folder_is_blamed_on_the_bodys_own_field(server):
    error = server.control("/update_weights", 400, weight_dir="/")["error"]
    assert (error["param"], error["message"].partition(":")[0]) == (
        "weight_dir",
        "the update has changed nothing",
    )


def test_a_stream_that_arrives_in_a_pause_is_kept_alive_behind_a_prefill_worker(small_model, fresh):
    with serving(small_model, *ADMIN, "--prefill_workers", "1") as router:
        router.control("/pause")
        stream = Stream(router, SHORT).read(lambda line: line.startswith(":"))
        assert stream.chunks == []
        router.control("/resume")
        assert join_chunks(stream.read().chunks) == fresh["0"].complete(**SHORT)["choices"]


def test_the_router_passes_on_half_a_surrogate_pair_to_be_refused(server):
    headers = {"Authorization": f"Bearer {ADMIN_KEY}", "Content-Type": "application/json"}
    with routing([], [server], *ADMIN, key="key") as router:
        response = router.http.post("/release_memory", content='{"tags": ["\\ud800"]}', headers=headers)
    assert (response.status_code, response.json()["error"]["param"]) == (400, "tags")


def test_options_may_be_in_the_query(server, trained):
    assert server.control("/release_memory?tags=kv_cache")["released"] == ["kv_cache"]
    assert server.control("/resume_memory?tags=weights&tags=kv_cache")["released"] == []
    assert server.control("/update_weights?weight_version=77", weight_dir=trained)["weight_version"] == "77"
    assert "did you mean tags" in server.control("/release_memory?tag=weights", 400)["error"]["message"]


def test_a_decoder_that_restarts_during_a_prefill_is_not_used_unchecked(small_model, trained, fresh):
    def problem():
        return router.workers("generation_servers")[0]["problem"] or ""

    with (
        ThreadPoolExecutor() as pool,
        serving(small_model, *ADMIN, **TRANSFERS) as prefill,
        serving(small_model, **TRANSFERS) as first,
        serving(small_model, **TRANSFERS) as second,
        routing([prefill], [first, second], health_timeout=60) as router,
    ):
        prefill.control("/pause")
        replies = [pool.submit(router.complete, **SHORT) for _ in range(2)]  # One picks each decoder.
        eventually(lambda: prefill.metric("requests_waiting") == 2)
        first.process.kill()
        first.process.wait()
        with serving(trained, port=first.port, **TRANSFERS):
            eventually(lambda: "differs" in problem())
            prefill.control("/resume")
            found = [reply.result()["choices"] for reply in replies]
    assert found == [fresh["0"].complete(**SHORT)["choices"]] * 2


def test_a_request_that_waits_for_an_update_lets_its_prefill_worker_drain(small_model, trained, fresh):
    with (
        ThreadPoolExecutor() as pool,
        serving(small_model, *ADMIN, kv_cache_config={"max_tokens": 256}, **NO_EXPIRY) as prefill,
        serving(small_model, *ADMIN, **TRANSFERS) as leader,
        serving(small_model, *ADMIN, **TRANSFERS) as doomed,
        routing([prefill], [leader, doomed], *ADMIN, health_timeout=60) as router,
    ):
        router.complete(prompt=P5)  # So the next is the second decoder's.
        doomed.process.send_signal(signal.SIGSTOP)
        moved = pool.submit(router.complete, **SHORT)
        eventually(lambda: router.metric("handoffs_total") == 2)
        crowded_out = pool.submit(prefill.complete, prompt=ids(200, 1), max_tokens=1)
        eventually(lambda: prefill.metric("requests_waiting") == 1)
        update = pool.submit(router.control, "/update_weights", weight_dir=trained, in_flight="drain")
        eventually(lambda: leader.http.get("/server_info").json()["weight_version"] == "1")
        doomed.process.kill()
        assert moved.result(60)["choices"] == fresh["1"].complete(**SHORT)["choices"]
        assert (update.result()["weight_version"], len(crowded_out.result()["choices"])) == ("1", 1)


def test_updates_at_once_are_put_in_order(server, fresh, small_model, trained):
    folders = [trained, str(small_model)] * 3
    with ThreadPoolExecutor(6) as pool:
        states = list(pool.map(lambda folder: server.control("/update_weights", weight_dir=folder), folders))
    versions = [int(state["weight_version"]) for state in states]
    assert sorted(versions) == [1, 2, 3, 4, 5, 6]
    last = fresh["1" if folders[versions.index(6)] == trained else "0"]
    assert server.complete(**SHORT)["choices"] == last.complete(**SHORT)["choices"]


def test_a_stream_survives_an_update_and_then_the_kill_of_its_workers(small_model, fresh, trained):
    with serving(small_model, *ADMIN, "--prefill_workers", "1", "--decode_workers", "2") as router:
        stream = Stream(router, LONG).read(has_tokens)
        router.control("/pause")
        router.control("/update_weights", 400, weight_dir="/")
        router.control("/update_weights", weight_dir=trained)
        router.control("/resume")
        stream.read(lambda line: '"weight_versions":["1"' in line)
        router.control("/pause")
        for worker in psutil.Process(router.process.pid).children():
            worker.kill()
        eventually(lambda: router.metric("workers_healthy") < 3)
        eventually(lambda: router.metric("workers_healthy") == 3, 60)
        assert router.http.get("/server_info").json()["paused"]
        router.control("/resume")
        check_spans(stream.read().chunks, fresh)
        assert router.metric("failovers_total") > 0
        assert router.complete(**SHORT)["choices"] == fresh["1"].complete(**SHORT)["choices"]
        assert router.tokens_moved(lambda: router.complete(prompt=ids(99, 99))) == 98


def test_a_restarted_worker_stays_out_until_it_has_the_weights(small_model, fresh, trained, tmp_path):
    gone = shutil.copytree(trained, tmp_path / "step_1")
    with serving(small_model, *ADMIN, "--decode_workers", "1") as router:
        router.control("/update_weights", weight_dir=str(gone))
        shutil.rmtree(gone)
        psutil.Process(router.process.pid).children()[0].kill()
        eventually(lambda: "cannot be brought up to date" in router.log, 60)
        assert router.http.get("/health").status_code == 503
        assert router.control("/update_weights", weight_dir=trained)["weight_version"] == "2"
        assert router.complete(**SHORT)["choices"] == fresh["1"].complete(**SHORT)["choices"]


def test_workers_that_are_updated_one_by_one_go_on_serving(small_model, fresh, trained):
    with (
        serving(small_model, *ADMIN, **TRANSFERS) as prefill,
        serving(small_model, *ADMIN, **TRANSFERS) as decode,
        routing([prefill], [decode], *ADMIN, health_interval=30) as router,
    ):
        prefill.control("/update_weights", weight_dir=trained)
        assert router.complete(**SHORT)["choices"] == fresh["0"].complete(**SHORT)["choices"]
        assert (router.metric("handoffs_total"), decode.metric("kv_transferred_tokens_total")) == (1, 0)
        decode.control("/update_weights", weight_dir=trained)
        assert router.complete(**SHORT)["choices"] == fresh["1"].complete(**SHORT)["choices"]


def test_a_dead_stage_fails_its_requests_over(small_model, fresh):
    body = LONG | {"prompt": P5}
    with serving(small_model, "--decode_workers", "2", pipeline_parallel_size=2) as router:
        stream = Stream(router, body).read(has_tokens)
        busy = [worker["open_requests"] for worker in router.workers()].index(1)
        psutil.Process(router.process.pid).children()[busy].children()[1].kill()
        assert join_chunks(stream.read().chunks) == join_chunks(fresh["0"].stream(**body))
        assert router.metric("failovers_total") == 1
        eventually(lambda: "started again" in router.log and router.metric("workers_healthy") == 2, 60)


def test_a_restarted_worker_does_not_bring_discarded_weights_back(small_model, fresh, trained):
    with serving(small_model, *ADMIN, "--decode_workers", "1") as router, ThreadPoolExecutor() as pool:
        router.control("/release_memory", discard_weights=True)
        router.control("/resume_memory")
        psutil.Process(router.process.pid).children()[0].kill()
        eventually(lambda: router.metric("workers_healthy") == 0)
        eventually(lambda: router.metric("workers_healthy") == 1, 60)
        assert router.http.get("/server_info").json()["needs_weights"]
        held = pool.submit(router.complete, **SHORT)
        router.control("/update_weights", weight_dir=trained)
        assert held.result()["choices"] == fresh["1"].complete(**SHORT)["choices"]
