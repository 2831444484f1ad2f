"""Real workers behind a real router."""

import contextlib
import json
import random
import re
import signal
import subprocess
import time

import openai
import pytest
from cluster.loads import answer, answers, mixed_load
from live_servers import join_chunks, open_request, routing, serving
from support import COMMAND, MESSAGES, P5, TINY_POOL, TRANSFERS, eventually, ids

pytestmark = pytest.mark.usefixtures("single_threaded")


@pytest.fixture(scope="module")
def cluster(model):
    settings = TRANSFERS | {"key": "key", "num_threads": 1, "kv_cache_config": TINY_POOL}
    with (
        serving(model, **settings) as prefill,
        serving(model, **settings) as decode,
        routing([prefill], [decode], key="key") as router,
    ):
        yield router, prefill, decode


def test_a_mixed_load_equals_one_servers_answers(server, cluster):
    router, prefill, decode = cluster
    load = mixed_load(3, 24)
    assert answers(router, load) == answers(server, load)
    assert decode.metric("kv_transferred_tokens_total") > 200
    assert decode.metric("preemptions_total") > 0
    for worker in (prefill, decode):
        worker.await_idle()
    for worker in (prefill, decode):
        lines = [line for line in worker.log.splitlines() if "Serving" not in line]
        assert len(lines) > 10
        assert not [line for line in lines if re.search(r"127\.0|Paris|fruits|\b3575\b", line)]


def test_it_looks_like_one_server(cluster):
    router, _, decode = cluster
    assert router.http.get("/v1/models/m").json() == decode.http.get("/v1/models/m").json()
    assert router.http.post("/tokenize", json={"prompt": "The capital"}).json()["tokens"] == P5[:2]
    assert router.http.get("/v1/models/%252e%252e/%252e%252e/metrics").status_code == 404
    assert router.http.get("/v1/models", headers={"Authorization": "Bearer other"}).status_code == 401
    first, second = router.complete(prompt=[P5, P5], max_tokens=12, ignore_eos=True)["choices"]
    assert first["text"] != second["text"]
    assert (
        decode.complete(prompt=P5, max_tokens=12, ignore_eos=True, seed=second["seed"])["choices"][0]["text"]
        == second["text"]
    )
    assert (router.metric("workers_healthy"), router.metric("failovers_total")) == (2, 0)


@pytest.mark.parametrize(
    ("body", "field"),
    [
        ({"prompt": ids(600)}, "prompt"),
        ({"prompt": [[], {}]}, "prompt"),
        ({"prompt": [[1]] * 20_000}, "prompt"),
        ({"prompt": P5, "n": "many"}, "n"),
        ({"messages": MESSAGES, "use_beam_search": True, "best_of": 300}, "best_of"),
        ({"prompt": P5, "disaggregated_params": {"request_type": "context_only"}}, "disaggregated_params"),
    ],
)
def test_a_refusal_comes_before_the_stream_and_holds_nothing(cluster, body, field):
    response = cluster[0].post(body | {"stream": True})
    assert (response.status_code, response.json()["error"]["param"]) == (400, field)
    cluster[1].await_idle()


def test_what_barely_fits_finishes_and_prompts_do_not_wait_on_each_others_leases(cluster):
    body = {
        "prompt": [ids(300, 8), ids(300, 9)],
        "max_tokens": 10,
        "n": 4,
        "ignore_eos": True,
        "return_perf_metrics": True,
    }
    assert cluster[0].complete(**body)["usage"]["completion_tokens"] == 80


def test_a_streams_later_prompts_keep_their_leases_until_they_start(small_model):
    prompts = [ids(100, seed) for seed in range(3)]
    with (
        serving(small_model, **TRANSFERS) as prefill,
        serving(small_model, **TRANSFERS, max_batch_size=1) as decode,
        routing([prefill], [decode]) as router,
    ):
        router.stream(prompt=prompts, max_tokens=200, ignore_eos=True)
        assert decode.metric("kv_transferred_tokens_total") == 3 * 99


def test_the_router_counts_as_cached_only_what_nobody_computed(cluster):
    body = {"prompt": ids(100, 77), "max_tokens": 1}
    cold = cluster[0].complete(**body)
    *_, warm = cluster[0].stream(**body, stream_options={"include_usage": True})
    assert [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in (cold, warm)] == [0, 99]


def test_a_users_own_server_can_pass_the_handoff_through_json(server, cluster):
    _, prefill, decode = cluster
    body = {"prompt": ids(80, 7), "logprobs": 1, "max_tokens": 5, "seed": 1}
    (choice,) = prefill.complete(**body, disaggregated_params={"request_type": "context_only"})["choices"]
    handoff = choice["disaggregated_params"] | {"request_type": "generation_only"}
    (expected,) = server.complete(**body, return_token_ids=True)["choices"]
    own = handoff["first_gen_log_probs"][0][0]
    assert (handoff["first_gen_tokens"], own["token_id"]) == (
        expected["token_ids"][:1],
        expected["token_ids"][0],
    )
    assert own["logprob"] == expected["logprobs"]["token_logprobs"][0]
    reply = decode.complete(**body, return_token_ids=True, disaggregated_params=handoff)
    assert (reply["choices"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]) == ([expected], 79)
    for field, value in (("request_type", "both"), ("encoded_opaque_state", "?"), ("first_gen_tokens", "x")):
        error = decode.post(body | {"disaggregated_params": handoff | {field: value}}).json()["error"]
        assert error["param"] == "disaggregated_params"
        assert field in error["message"]
    assert handoff["encoded_opaque_state"][:20] not in prefill.log + decode.log


def test_clients_that_vanish_at_any_point_leave_nothing_held(small_model, stack):
    prefill, decode = (stack(serving(small_model, **TRANSFERS, num_threads=1)) for _ in range(2))
    router, rng = stack(routing([prefill], [decode])), random.Random(0)
    for seed in range(50):
        connection = open_request(router, {"prompt": ids(2000, seed), "max_tokens": 64, "stream": True})
        time.sleep(rng.choice([0.002, 0.02, 0.1]) * rng.random())
        connection.close()
    connection = open_request(router, {"prompt": ids(2000, 50), "max_tokens": 4000, "stream": True})
    assert connection.getresponse().read(5) == b"data:"
    connection.close()
    for worker in (prefill, decode):
        worker.await_idle()
    assert decode.metric("kv_transferred_tokens_total") > 0
    assert "Traceback" not in router.log + prefill.log + decode.log


LONG = {"prompt": P5, "max_tokens": 1500, "ignore_eos": True, "logprobs": 0}


def interrupted(router, workers, action):
    """The text and the seed of an unseeded stream whose worker meets `action` after ten chunks."""
    pieces = []
    for chunk in router.openai.completions.create(model="m", prompt=P5, stream=True, extra_body=LONG):
        pieces.append(chunk.choices[0].text)
        if len(pieces) == 10:
            action(next(worker for worker in workers if worker.metric("requests_running")))
    return "".join(pieces), chunk.choices[0].seed


@pytest.mark.parametrize("how", ["SIGKILL", "SIGSTOP", "SIGTERM", "unlisted, then SIGSTOP"])
def test_a_stream_goes_on_from_a_worker_that_is_killed_frozen_or_stopping(small_model, stack, how):
    workers = [stack(serving(small_model, "--shutdown_grace", "0", num_threads=1)) for _ in range(2)]
    router = stack(routing([], workers, health_timeout=2))

    def interrupt(worker):
        workers.remove(worker)
        worker.process.send_signal(getattr(signal, how.split()[-1]))
        if "unlisted" in how:
            router.config_path.write_text(
                json.dumps({"health_timeout": 2, "generation_servers": {"urls": [workers[0].url]}})
            )
            router.process.send_signal(signal.SIGHUP)

    text, seed = interrupted(router, workers, interrupt)
    assert text == workers[0].complete(**LONG, seed=seed)["choices"][0]["text"]
    assert router.metric("failovers_total") >= 1


def test_full_workers_give_429_but_an_answer_that_has_begun_waits(model, stack):
    workers = [
        stack(serving(model, max_batch_size=1, max_queued_requests=1, num_threads=1)) for _ in range(2)
    ]
    router, endless = stack(routing([], workers)), LONG | {"max_tokens": 8000, "stream": True}
    stream = router.openai.completions.create(
        model="m", prompt=P5, stream=True, extra_body=LONG | {"max_tokens": 200}
    )
    next(stream)
    workers.sort(key=lambda worker: -worker.metric("requests_running"))
    others = [open_request(workers[1], endless)]
    held = others[0].getresponse()
    held.read(1)
    others += [open_request(worker, endless) for worker in workers]
    eventually(lambda: all(worker.metric("requests_waiting") for worker in workers))
    refusal = router.post({"prompt": P5})
    assert (refusal.status_code, refusal.headers["retry-after"], router.metric("failovers_total")) == (
        429,
        "1",
        0,
    )
    workers[0].process.kill()
    eventually(lambda: workers[1].metric("request_refused_total") > 1)
    for connection in (held, *others):
        connection.close()
    assert list(stream)[-1].choices[0].finish_reason == "length"


def test_with_no_worker_left_a_client_gets_an_error_until_one_comes_back(small_model, stack):
    worker = stack(serving(small_model))
    router = stack(routing([], [worker], health_timeout=1))
    with pytest.raises(openai.APIError, match="no generation worker"):
        interrupted(router, [worker], lambda worker: worker.process.kill())
    assert router.http.get("/health").status_code == router.post({"prompt": P5}).status_code == 503
    stack(serving(small_model, port=worker.port))
    eventually(lambda: router.http.get("/health").status_code == 200)
    assert router.complete(prompt=P5)["choices"]


def test_policies_a_local_prefill_and_a_reloaded_list(small_model, stack):
    prefill, *workers = (stack(serving(small_model, **TRANSFERS, num_threads=1)) for _ in range(3))

    def served(router, prompts):
        before = [worker.metric("prompt_tokens_total") for worker in workers]
        for prompt in prompts:
            answer(router, {"prompt": prompt, "max_tokens": 1, "stream": False})
        return [
            worker.metric("prompt_tokens_total") > count
            for worker, count in zip(workers, before, strict=True)
        ]

    assert served(stack(routing([], workers)), [P5] * 2) == [True, True]
    balanced = stack(routing([], workers, policy="load_balancing"))
    with contextlib.closing(
        open_request(balanced, LONG | {"max_tokens": 8000, "n": 64, "stream": True})
    ) as busy:
        busy.getresponse().read(1)
        assert served(balanced, [P5] * 3) == [not worker.metric("requests_running") for worker in workers]

    aware = stack(
        routing(
            [prefill],
            workers,
            policy="kv_cache_aware",
            conditional_disagg_config={"max_local_prefill_length": 50},
        )
    )
    assert sorted(served(aware, ["word " * 200 + ending for ending in ("a", "b", "c", "more " * 99)])) == [
        False,
        True,
    ]
    assert aware.metric("handoffs_total") == 2

    config = json.loads(aware.config_path.read_text())
    config["generation_servers"]["urls"] = [workers[1].url]
    for text, message in (("port: [", "stays as it was"), (json.dumps(config), "is reloaded")):
        aware.config_path.write_text(text)
        aware.process.send_signal(signal.SIGHUP)
        eventually(lambda message=message: message in aware.log)
    assert served(aware, [P5] * 2) == [False, True]


def test_workers_that_differ_are_refused_by_name(small_model, stack, tmp_path):
    workers = [
        stack(serving(small_model, **other)) for other in ({}, {"dtype": "float32", "max_seq_len": 99})
    ]
    for config, message in (
        (
            {"generation_servers": {"urls": [worker.url for worker in workers]}},
            "in: dtype, weights, max_seq_len",
        ),
        (
            {name: {"urls": [workers[0].url]} for name in ("context_servers", "generation_servers")},
            "needs a backend",
        ),
        (
            {"generation_servers": {"urls": ["nowhere"]}},
            "generation_servers.urls: 'nowhere' is not host:port",
        ),
    ):
        (tmp_path / "router.yaml").write_text(json.dumps(config | {"port": 0}))
        command = [*COMMAND, "disaggregated", "-c", tmp_path / "router.yaml"]
        process = subprocess.run(command, capture_output=True, text=True, timeout=60)
        assert process.returncode == 1
        assert message in process.stderr.splitlines()[-1]
        assert "Traceback" not in process.stderr


def test_the_router_reads_numbers_and_switches_as_a_worker_does(server, cluster):
    body = {"prompt": P5, "max_tokens": 5, "seed": 1, "n": "2.0", "return_token_ids": "false"}
    assert join_chunks(cluster[0].stream(**body)) == join_chunks(server.stream(**body))
