from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from live_servers import ADMIN, join_chunks, serving
from model_files import reference_logits
from openai.types import Completion
from scipy.special import log_softmax, softmax
from support import P5, TINY_POOL, chosen, eventually, ids, run

pytestmark = pytest.mark.usefixtures("single_threaded")

TEXT = "The capital of France is"


def test_the_openai_client(server, llm):
    reply = server.openai.completions.create(model="m", prompt=TEXT, temperature=0, logprobs=2)
    Completion.model_validate(reply.to_dict())
    assert reply.choices[0].text == run(llm, TEXT, max_tokens=16).text
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (5, 16)
    assert reply.system_fingerprint == llm.fingerprint
    options = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = server.openai.completions.create(model="m", prompt=TEXT, temperature=0, **options)
    assert "".join(chunk.choices[0].text for chunk in chunks) == reply.choices[0].text
    assert (last.choices, last.usage.total_tokens, last.usage.prompt_tokens_details.cached_tokens) == (
        [],
        21,
        4,
    )


def test_http_streamed_and_not_gives_the_bits_of_python(server, solo):
    params = {
        "temperature": 0.9,
        "top_p": 0.9,
        "seed": -3,
        "n": 2,
        "max_tokens": 12,
        "logprobs": 4,
        "prompt_logprobs": 1,
    }
    body = {"prompt": [P5, ids(40)], "return_token_ids": True, "return_tokens_as_token_ids": True} | params
    choices = server.complete(**body)["choices"]
    assert join_chunks(server.stream(**body)) == choices
    expected = [(prompt, output) for prompt in body["prompt"] for output in solo(prompt, params)]
    for index, (choice, (prompt, output)) in enumerate(zip(choices, expected, strict=True)):
        assert (choice["index"], choice["seed"], choice["prompt_token_ids"]) == (index, -3, prompt)
        assert (choice["text"], choice["token_ids"]) == (output.text, output.token_ids)
        assert choice["weight_versions"] == output.weight_versions
        assert choice["logprobs"]["token_logprobs"] == chosen(output.logprobs)
        assert choice["logprobs"]["top_logprobs"] == [
            {f"token_id:{token}": found.logprob for token, found in entry.items()}
            for entry in output.logprobs
        ]
        for sent, entry in zip(choice["prompt_logprobs"][1:], output.prompt_logprobs[1:], strict=True):
            assert {int(token): (found["logprob"], found["rank"]) for token, found in sent.items()} == {
                token: (found.logprob, found.rank) for token, found in entry.items()
            }


def test_unseeded_copies_differ_and_resume_from_their_seed(server):
    body = {"max_tokens": 24, "ignore_eos": True, "return_token_ids": True}
    first, second = server.complete(prompt=[P5, P5], **body)["choices"]
    assert first["token_ids"] != second["token_ids"]
    rest = server.complete(prompt=P5, seed=second["seed"], resume_token_ids=[second["token_ids"][:9]], **body)
    assert (rest["choices"][0]["token_ids"], rest["usage"]["completion_tokens"]) == (
        second["token_ids"][9:],
        15,
    )


def test_an_echoed_character_of_four_tokens(server):
    (choice,) = server.complete(prompt=[187, 249, 116, 218], echo=True, max_tokens=0, logprobs=0)["choices"]
    assert choice["text"] == "🦀"
    assert choice["logprobs"]["tokens"] == [f"bytes:\\x{byte:02x}" for byte in "🦀".encode()]


@pytest.mark.parametrize("temperature", [0.01, 1e-45])
@pytest.mark.parametrize("mode", ["raw", "temperature", "processed", "processed_logprobs"])
def test_removed_candidates_leave_valid_json(server, mode, temperature):
    body = {
        "echo": True,
        "logprobs": 5,
        "top_k": 1,
        "top_p": 0.05,
        "temperature": temperature,
        "max_tokens": 4,
    }
    logprobs = server.complete(prompt=P5, logprobs_mode=mode, **body)["choices"][0]["logprobs"]
    assert [type(value) for value in logprobs["token_logprobs"]] == [type(None)] + [float] * 8
    assert all(type(value) is float for top in logprobs["top_logprobs"][1:] for value in top.values())


@pytest.mark.parametrize("bias", [None, {"2": 100}])
def test_scoring_as_lm_eval_asks_for_it(server, oracle, bias):
    prompts = [[*P5, 7042], P5[:2]]
    body = {"echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0, "seed": 1234, "logit_bias": bias}
    for prompt, choice in zip(prompts, server.complete(prompt=prompts, **body)["choices"], strict=True):
        assert {len(values) for values in choice["logprobs"].values()} == {len(prompt) + 1}
        expected = log_softmax(reference_logits(oracle, prompt), axis=1)
        found, tops = choice["logprobs"]["token_logprobs"][1:-1], choice["logprobs"]["top_logprobs"][1:-1]
        assert found == pytest.approx(expected[np.arange(len(prompt) - 1), prompt[1:]], abs=0.1)
        is_greedy = [value == max(top.values()) for value, top in zip(found, tops, strict=True)]
        assert is_greedy == list(expected[:-1].argmax(1) == prompt[1:])


@pytest.mark.parametrize("logprobs", [None, 0, 1])
@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("prompt", [TEXT, [TEXT], P5, [P5]], ids=str)
def test_echo_alone(server, logprobs, streamed, prompt):
    body = {"prompt": prompt, "echo": True, "max_tokens": 0, "logprobs": logprobs}
    replies = (
        server.stream(**body, stream_options={"include_usage": True})
        if streamed
        else [server.complete(**body)]
    )
    (choice,) = join_chunks(replies)
    assert (choice["text"], choice["finish_reason"], replies[-1]["usage"]["completion_tokens"]) == (
        TEXT,
        "length",
        0,
    )
    offsets = choice["logprobs"] and choice["logprobs"]["text_offset"]
    assert offsets == (None if logprobs is None else [0, 3, 11, 14, 21])


def test_each_logprob_mode_matches_its_definition(model, oracle):
    body = {
        "temperature": 0.6,
        "top_p": 0.8,
        "seed": 1,
        "max_tokens": 16,
        "logprobs": 0,
        "return_token_ids": True,
    }
    with serving(model, dtype="float32", logprobs_mode="temperature") as server:
        modes = ("raw", None, "processed")
        choices = [server.complete(prompt=P5, logprobs_mode=mode, **body)["choices"][0] for mode in modes]
    tokens = choices[0]["token_ids"]
    logits = reference_logits(oracle, P5 + tokens)[4:-1]
    ordered = -np.sort(-logits / 0.6)
    floors = ordered[np.arange(16), (softmax(ordered, axis=1).cumsum(1) < 0.8).sum(1)]
    truncated = np.where(logits / 0.6 >= floors[:, None], logits / 0.6, -np.inf)
    for choice, expected in zip(choices, (logits, logits / 0.6, truncated), strict=True):
        assert choice["token_ids"] == tokens
        expected = log_softmax(expected, axis=1)[np.arange(16), tokens]
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("stop", [["a1", "b2", "c3", "d4", "e5", "f6"], [], None, "a1"])
def test_any_number_of_stops(server, stop):
    assert (
        server.complete(prompt=[P5[:2]], max_tokens=4, stop=stop, temperature=0)["usage"]["completion_tokens"]
        == 4
    )


def test_scores_and_penalties_survive_chunking_and_preemption(small_model, stack):
    server = stack(serving(small_model, speculative_config=None))
    tiny_server = stack(serving(small_model, *ADMIN, kv_cache_config=TINY_POOL, max_num_tokens=32))
    body = {
        "echo": True,
        "logprobs": 1,
        "max_tokens": 150,
        "seed": 5,
        "frequency_penalty": 0.7,
        "ignore_eos": True,
    }
    prompts = [ids(120, seed) for seed in range(8)]
    tiny_server.control("/pause")  # So that all requests compete for the pool.
    with ThreadPoolExecutor(8) as pool:
        streams = pool.map(lambda prompt: tiny_server.stream(prompt=prompt, **body), prompts)
        eventually(lambda: tiny_server.metric("requests_waiting") == 8)
        tiny_server.control("/resume")
    assert tiny_server.metric("preemptions_total") > 0
    for prompt, chunks in zip(prompts, streams, strict=True):
        assert join_chunks(chunks) == server.complete(prompt=prompt, **body)["choices"]


def test_what_can_never_fit_is_refused_and_harms_no_later_request(tiny_server):
    assert tiny_server.http.get("/v1/models").json()["data"][0]["max_model_len"] == TINY_POOL["max_tokens"]
    refusal = tiny_server.post({"prompt": ids(600), "max_tokens": 1, "stream": True})
    assert (refusal.status_code, refusal.json()["error"]["code"]) == (400, "context_length_exceeded")
    assert tiny_server.complete(prompt=P5, max_tokens=1, temperature=0)["choices"][0]["text"] == " Paris"
    tiny_server.await_idle()


def test_what_barely_fits_finishes(small_model):
    body = {"prompt": P5, "max_tokens": 1, "temperature": 0, "logprobs": 1, "seed": 0}
    with serving(small_model, kv_cache_config=TINY_POOL, max_num_tokens=32) as server:
        expected = server.complete(**body)["choices"]
        reply = server.complete(prompt=ids(300), max_tokens=200, n=4, ignore_eos=True)
        assert reply["usage"]["completion_tokens"] == 800
        assert server.complete(**body)["choices"] == expected
        server.await_idle()
