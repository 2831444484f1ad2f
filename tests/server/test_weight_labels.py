"""Each choice names the weights that made it, and a stream always says how it ended."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import httpx
import pytest
from engine.test_faults import serving_here
from live_servers import chunks_in, join_chunks, routing
from support import MESSAGES, P5, eventually, ids, run

from samebits import LLM
from samebits.cluster.relay import Relay
from samebits.server.sse import event
from samebits.server.writers import Writer

pytestmark = pytest.mark.usefixtures("single_threaded")

ROUTES = {
    "/v1/completions": {"prompt": ids(70), "echo": True, "logprobs": 1},
    "/v1/chat/completions": {"messages": MESSAGES, "prompt_logprobs": 1},
    "/inference/v1/generate": {"token_ids": ids(70), "prompt_logprobs": 0},
}


@pytest.fixture(scope="module")
def served(small_model):
    with LLM(small_model, max_num_tokens=32) as llm, serving_here(llm) as (url, _):
        worker = SimpleNamespace(url=url)
        with routing([], [worker], health_timeout=60) as router:
            yield SimpleNamespace(llm=llm, urls={"worker": url, "router": router.url})


def post_request(url, body):
    return httpx.post(url, json=body, timeout=60, trust_env=False)


def get_choices(url, body):
    response = post_request(url, body)
    assert response.status_code == 200, response.text
    return (
        join_chunks(chunks_in(response.text.splitlines())) if body["stream"] else response.json()["choices"]
    )


@pytest.mark.parametrize("front", ["worker", "router"])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", ROUTES)
def test_every_route_labels_each_choice(served, path, stream, front):
    body = ROUTES[path] | {"stream": stream, "n": 2, "max_tokens": 3, "ignore_eos": True}
    chat_ids = served.llm.tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True)
    prompt_length = len(chat_ids) if "messages" in body else 70
    expected = (served.llm.fingerprint, [served.llm.weight_version] * (prompt_length - 1))
    choices = get_choices(served.urls[front] + path, body)
    assert [(choice["system_fingerprint"], choice["prompt_weight_versions"]) for choice in choices] == [
        expected
    ] * 2


@pytest.mark.parametrize("stream", [False, True])
def test_scores_across_an_update_name_their_own_weights(served, small_model, trained, stream, monkeypatch):
    llm, url = served.llm, served.urls["worker"] + "/v1/completions"
    prompts = [ids(64) + ids(20, seed) for seed in range(8)]  # Their first blocks have cached scores.
    body = {"prompt": prompts, "max_tokens": 0, "echo": True, "logprobs": 1, "seed": 1, "stream": stream}
    expected = {}
    for version, weights in (("new", trained), ("old", small_model)):
        llm.update_weights(weights, version)
        expected[version] = get_choices(url, body)

    loop, steps = llm._engine._loop, itertools.count()
    launch = loop._launch

    def launch_then_pause():
        if next(steps) == 3:
            loop.holds.add("paused")
        return launch()

    monkeypatch.setattr(loop, "_launch", launch_then_pause)
    with ThreadPoolExecutor() as pool:
        pending = pool.submit(get_choices, url, body)
        eventually(lambda: loop.holds)
        llm.update_weights(trained, "new")
        llm.resume_generation()
        choices = pending.result()
    versions = [choice["prompt_weight_versions"][0] for choice in choices]
    assert set(versions) == {"old", "new"}
    assert choices == [expected[version][index] for index, version in enumerate(versions)]
    assert len({choice["system_fingerprint"] for choice in choices}) == 2


def test_python_outputs_and_cached_scores_follow_a_new_label(served, small_model):
    for version in ("first", "second"):
        served.llm.update_weights(small_model, version)
        for _ in range(2):
            output = run(served.llm, ids(70), max_tokens=0, prompt_logprobs=0)
            assert output.prompt_weight_versions == [version] * 69
            assert output.system_fingerprint == served.llm.fingerprint
    assert run(served.llm, P5).prompt_weight_versions == []


@pytest.mark.parametrize(("body", "expected"), [({"prompt": P5}, "new"), ({"token_ids": P5}, "old")])
def test_after_a_failover_the_versions_are_those_of_the_scores_sent(body, expected):
    def create_event(index, version):
        choice = {
            "index": index,
            "token_ids": [1],
            "finish_reason": None,
            "prompt_weight_versions": [version],
        }
        return event({"id": "a", "choices": [choice]}).strip()

    relay = Relay(None, "", body | {"n": 2, "stream": True})
    events, _ = relay._edit([create_event(0, "old"), create_event(0, "new"), create_event(1, "new")])
    choices = join_chunks(chunks_in(events.decode().splitlines()))
    assert [choice["prompt_weight_versions"] for choice in choices] == [["old"], [expected]]


@pytest.mark.parametrize("method", ["chunks", "summary"])
@pytest.mark.parametrize("kind", [MemoryError, KeyError])
def test_any_exception_ends_a_stream_with_an_error_event(served, monkeypatch, caplog, method, kind):
    def raise_error(*_):
        raise kind("private" + "text")

    monkeypatch.setattr(Writer, method, raise_error)
    body = {"prompt": P5, "stream": True, "stream_options": {"include_usage": True}}
    text = post_request(served.urls["worker"] + "/v1/completions", body).text
    assert kind.__name__ in list(chunks_in(text.splitlines()))[-1]["error"]["message"]
    assert "privatetext" not in text + caplog.text


def test_an_exception_in_the_router_ends_a_stream_with_an_error_event(served, monkeypatch):
    monkeypatch.setattr(Writer, "chunks", lambda *_: [{"no choices": True}])
    text = post_request(served.urls["router"] + "/v1/completions", {"prompt": P5, "stream": True}).text
    assert "KeyError" in list(chunks_in(text.splitlines()))[-1]["error"]["message"]
