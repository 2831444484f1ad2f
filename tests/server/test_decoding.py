"""Beams and speculation over HTTP."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from live_servers import join_chunks, serving
from support import MESSAGES, P5, ids

COLOURS = "red blue green red blue green red blue green red"


@pytest.fixture(scope="module")
def drafting(model):
    with serving(
        model, "--speculative_config", "{decoding_type: NGram, max_draft_len: 4}", num_threads=1
    ) as server:
        yield server


def test_each_token_of_a_chunk_has_its_own_alternatives(server, drafting):
    body = {"messages": MESSAGES, "temperature": 0, "max_tokens": 64, "logprobs": True, "top_logprobs": 3}
    chunks = drafting.stream(**body)
    assert max(len((chunk["choices"][0]["logprobs"] or {}).get("content", [])) for chunk in chunks) > 1
    entries = join_chunks(chunks)[0]["logprobs"]["content"]
    assert entries == server.complete(**body)["choices"][0]["logprobs"]["content"]
    assert all(entry["top_logprobs"][0]["token"] == entry["token"] for entry in entries)


@pytest.mark.parametrize(
    "limits", [{"stop": [" green"]}, *({"max_tokens": count} for count in range(1, 10))], ids=str
)
def test_a_draft_never_overshoots(server, drafting, limits):
    body = {
        "prompt": COLOURS,
        "temperature": 0,
        "max_tokens": 30,
        "logprobs": 1,
        "seed": 0,
        "return_token_ids": True,
    }
    ours, plain = (engine.complete(**body | limits) for engine in (drafting, server))
    assert ours["choices"] == plain["choices"]
    assert ours["usage"]["completion_tokens"] == plain["usage"]["completion_tokens"]
    assert ours["system_fingerprint"] == plain["system_fingerprint"]


@pytest.mark.parametrize(("stop", "reason"), [({"stop": ["6"]}, "6"), ({"stop_token_ids": [28]}, 28)])
def test_beams_obey_stops_and_a_stream_gets_them_at_the_end(server, stop, reason):
    body = {
        "prompt": "1, 2, 3,",
        "use_beam_search": True,
        "best_of": 3,
        "n": 3,
        "max_tokens": 40,
        "seed": 0,
    } | stop
    choices = server.complete(**body, logprobs=0)["choices"]
    assert [chunk["choices"][0] for chunk in server.stream(**body, logprobs=0)] == choices
    assert (choices[0]["finish_reason"], choices[0]["stop_reason"]) == ("stop", reason)
    assert not any("6" in choice["text"] for choice in choices)
    scores = [choice["cumulative_logprob"] for choice in choices]
    assert scores == sorted(scores, reverse=True)
    assert scores[0] == pytest.approx(sum(choices[0]["logprobs"]["token_logprobs"]))


def test_beams_wider_than_the_batch_get_400(tiny_server):
    response = tiny_server.post({"prompt": P5, "use_beam_search": True, "best_of": 33, "stream": True})
    assert (response.status_code, response.json()["error"]["param"]) == (400, "best_of")


def test_a_mixed_batch_under_one_request_id(server, drafting):
    chat = {"messages": MESSAGES, "max_tokens": 32, "seed": 1}
    bodies = [
        chat,
        chat,
        chat | {"logprobs": True, "top_logprobs": 2, "temperature": 0},
        chat | {"logprobs": True, "response_format": {"type": "json", "schema": {"items": {"const": "fig"}}}},
        chat | {"use_beam_search": True, "best_of": 3, "n": 2, "early_stopping": "never"},
        {"prompt": ids(50), "echo": True, "logprobs": 1, "max_tokens": 1, "seed": 1},
        {"prompt": COLOURS, "seed": 1, "temperature": 0.3, "max_tokens": 32},
    ]
    drafting.http.headers["X-Request-Id"] = "the-same"
    with ThreadPoolExecutor(len(bodies)) as pool:
        replies = list(pool.map(lambda body: drafting.complete(**body), bodies))
    assert [reply["choices"] for reply in replies] == [server.complete(**body)["choices"] for body in bodies]
    assert 0 < drafting.metric("spec_accepted_tokens_total") < drafting.metric("spec_drafted_tokens_total")
    drafting.await_idle()
