"""Queued prompts, buffered logprobs and slow readers, on a server that has a real memory limit."""

import contextlib
import json
import resource
import socket
import time

import psutil
import pytest
from live_servers import ADMIN, chunks_in, join_chunks, open_request, serving
from model_files import random_model
from support import eventually

from samebits import LLM
from samebits.server.admission import MAX_UNREAD_ENTRIES

PROMPT = [5, 6, 7]
ENDLESS = {"prompt": PROMPT, "max_tokens": 8000, "ignore_eos": True, "seed": 1}
SETTINGS = {"skip_tokenizer_init": True, "kv_cache_config": {"max_tokens": 65_536}, "num_threads": 1}


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tiny")
    random_model(directory, tokenizer=False, vocab_size=128, num_hidden_layers=1, eos_token_id=127)
    return directory


@pytest.fixture(scope="module")
def worker(tiny_model):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MALLOC_ARENA_MAX", "1")
        with serving(tiny_model, *ADMIN, **SETTINGS) as server:
            server.complete(prompt=PROMPT)
            yield server


@contextlib.contextmanager
def limit_memory(server, spare_mebibytes):
    """Beyond the limit the server gets a MemoryError."""
    process = psutil.Process(server.process.pid)
    limit = process.memory_info().data + (spare_mebibytes << 20)
    process.rlimit(resource.RLIMIT_DATA, (limit, resource.RLIM_INFINITY))
    try:
        yield
    finally:
        process.rlimit(resource.RLIMIT_DATA, (resource.RLIM_INFINITY,) * 2)


def wait_until_stalled(server):
    """Return the count of generated tokens, once a request waits and none runs."""

    def is_stalled():
        before = server.metric("generation_tokens_total")
        time.sleep(0.3)
        after = server.metrics()
        return after["requests_waiting"] and after["generation_tokens_total"] == before

    eventually(is_stalled, 120)
    return server.metric("generation_tokens_total")


def test_a_slow_reader_pauses_its_stream_and_then_gets_all_of_it(worker):
    """Retaining the logprobs of its 25,600 tokens as lists would take 150 MiB."""
    body = ENDLESS | {"max_tokens": 200, "n": 128, "logprobs": 100, "return_token_ids": True}
    before = worker.metric("generation_tokens_total")
    with (
        limit_memory(worker, 48),
        contextlib.closing(open_request(worker, body | {"stream": True})) as client,
    ):
        client.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 18)
        assert MAX_UNREAD_ENTRIES < (wait_until_stalled(worker) - before) * 101 < 3 * MAX_UNREAD_ENTRIES
        assert worker.metric("kv_cache_used_blocks") == 0
        expected = worker.complete(**body | {"n": 1})["choices"]
        lines = [
            line
            for line in client.getresponse()
            if line.startswith((b"data: [", b'data: {"error')) or b'"index":0,' in line
        ]
    assert lines[-1] == b"data: [DONE]\n"
    assert join_chunks(chunks_in(map(bytes.decode, lines))) == expected


def test_a_drain_does_not_wait_for_a_paused_stream_which_loses_nothing(worker):
    body = ENDLESS | {"max_tokens": 64, "n": 128, "logprobs": 100, "stream": True}
    with contextlib.closing(open_request(worker, body)) as client:
        wait_until_stalled(worker)
        worker.control("/pause?mode=wait")
        try:
            events = client.getresponse().read()
        finally:
            worker.control("/resume")
    assert (events.count(b'"token_logprobs"'), events.endswith(b"data: [DONE]\n\n")) == (64 * 128, True)


def test_a_paused_stream_is_aborted_when_its_client_leaves(worker):
    with contextlib.closing(open_request(worker, ENDLESS | {"n": 256, "logprobs": 20, "stream": True})):
        wait_until_stalled(worker)
    worker.await_idle()


@pytest.mark.parametrize(
    "body",
    [
        ENDLESS | {"n": 1024, "logprobs": 100},
        ENDLESS | {"n": 1024},
        {"prompt": PROMPT, "max_tokens": 8000, "min_tokens": 8000, "n": 5, "logprobs": 100},
        ENDLESS | {"best_of": 5, "logprobs": 100, "stream": True},
        ENDLESS | {"prompt": [[9] * 4000] * 8, "max_tokens": 4000, "logprobs": 100, "echo": True},
        {"prompt": [9] * 8000, "n": 8, "prompt_logprobs": 100, "stream": True},
    ],
)
def test_a_response_that_is_too_large_is_refused_before_the_model_runs(worker, body):
    before = worker.metric("prompt_tokens_total")
    response = worker.post(body)
    assert (response.status_code, response.json()["error"]["code"]) == (400, "response_too_large")
    assert "max_response_entries=4000000" in response.json()["error"]["message"]
    assert worker.metric("prompt_tokens_total") == before


def test_generous_limits_on_short_answers_are_served(worker):
    stops = {"logit_bias": {"127": 100}}
    assert (
        len(worker.complete(prompt=PROMPT, max_tokens=8000, n=1024, logprobs=0, **stops)["choices"]) == 1024
    )
    rollout = worker.complete(prompt=[PROMPT] * 32, n=8, max_tokens=8000, logprobs=1, **stops)
    assert rollout["usage"]["completion_tokens"] == 256
    body = {"token_ids": PROMPT, "sampling_params": {"n": 16, "logprobs": 100} | stops}
    assert len(worker.http.post("/inference/v1/generate", json=body).json()["choices"]) == 16


def test_prompt_logprobs_take_memory_in_proportion_to_their_json(worker):
    with limit_memory(worker, 128):
        response = worker.post({"prompt": [9] * 4000, "max_tokens": 0, "prompt_logprobs": 100})
    assert (response.status_code, response.content.count(b'"rank"') >= 399_900) == (200, True)


def test_a_response_that_outgrows_the_limit_fails_alone(tiny_model):
    with serving(tiny_model, max_response_entries=100, **SETTINGS) as server:
        body = {"prompt": PROMPT, "n": 2, "logit_bias": {"127": -100}}
        response = server.post(body | {"max_tokens": 51})
        assert (response.status_code, response.json()["error"]["code"]) == (400, "response_too_large")
        assert server.complete(**body, max_tokens=50)["usage"]["completion_tokens"] == 100
        assert len(server.stream(**body, max_tokens=200)) == 400
        response = server.post({"prompt": [9] * 60, "prompt_logprobs": 1, "stream": True})
        assert (response.status_code, response.json()["error"]["param"]) == (400, "prompt_logprobs")


def test_the_queue_is_bounded_in_tokens_and_samples_share_their_prompt(worker):
    """A copy of the prompt for each sample would take 512 MiB for one request."""
    body = {"prompt": [[9] * 8191] * 16, "n": 1024, "max_tokens": 1, "stream": True}
    worker.control("/pause")
    with limit_memory(worker, 384), contextlib.ExitStack() as stack:
        stack.callback(worker.control, "/resume")
        clients = [stack.enter_context(contextlib.closing(open_request(worker, body))) for _ in range(12)]
        responses = [client.getresponse() for client in clients]
        assert sorted(response.status for response in responses) == [200] * 7 + [429] * 5
        refusal = next(response for response in responses if response.status == 429)
        assert "max_queued_tokens" in json.load(refusal)["error"]["message"]
        assert refusal.headers["Retry-After"] == "1"
        for response in responses:
            response.close()
    worker.await_idle()
    with limit_memory(worker, 128):
        reply = worker.complete(**body | {"prompt": [[9] * 8191] * 4, "stream": False})
    assert reply["usage"]["completion_tokens"] == 4096


def test_beams_and_resumed_samples_share_their_prompt(worker):
    """A copy of the prompt for each would take 62 MiB for the beams, and as much for the samples."""
    prompt = [9] * 8000
    beams = {"prompt": [prompt] * 32, "use_beam_search": True, "best_of": 64, "max_tokens": 2}
    samples = {"prompt": [prompt] * 2, "n": 1024, "resume_token_ids": [[1]] * 2048, "max_tokens": 2}
    for body in (beams, samples):
        with limit_memory(worker, 48):
            assert worker.complete(**body)["choices"]


def test_a_python_stream_that_is_not_read_does_not_block_a_drain(tiny_model):
    with LLM(tiny_model, **SETTINGS) as llm:
        params = {"max_tokens": 70, "n": 128, "ignore_eos": True}
        stream = llm.generate_async(PROMPT, params, streaming=True)
        llm.pause_generation("wait")
        assert [output.length for output in stream.result().outputs] == [70] * 128


def test_python_has_no_bound_on_the_queue_or_the_response(tiny_model):
    with LLM(tiny_model, max_queued_tokens=1, max_response_entries=1, **SETTINGS) as llm:
        results = llm.generate([PROMPT] * 20, {"max_tokens": 3, "ignore_eos": True}, use_tqdm=False)
    assert [result.outputs[0].length for result in results] == [3] * 20
