"""Loads that finish, and at the concurrency that the pool allows."""

import pytest
from support import MESSAGES, P5, TINY_POOL, ids, run

from samebits import LLM

pytestmark = pytest.mark.usefixtures("single_threaded")

LONG = {"max_tokens": 100, "ignore_eos": True, "logprobs": 0, "seed": 0}


def peak(steps):
    return max(step["numActiveRequests"] for step in steps)


def test_a_prefix_shared_by_256_requests_counts_once(small_model):
    prompts = [ids(7000) + ids(3, seed) for seed in range(256)]
    with LLM(small_model, kv_cache_config={"max_tokens": 7000 + 256 * 128 + 64}) as llm:
        results = llm.generate(prompts, LONG)
        steps = llm.get_stats()
        assert results[200].outputs == llm.generate(prompts[200], LONG, cache_salt="x").outputs
    assert peak(steps) == 256
    assert steps[-1]["totals"]["preemptions"] == 0
    assert steps[-1]["totals"]["computed_tokens"] < 7000 + 256 * (32 + 100)


def test_chats_with_no_max_tokens_run_side_by_side(model, llm):
    params = [{"max_tokens": None, "temperature": 0.5, "seed": seed} for seed in range(8)]
    with LLM(model, kv_cache_config=TINY_POOL) as small:
        results = small.chat([MESSAGES] * 8, params)
        assert peak(small.get_stats()) == 8
    expected = llm.chat([MESSAGES] * 8, [options | {"max_tokens": 512 - 34} for options in params])
    assert [result.outputs for result in results] == [result.outputs for result in expected]


@pytest.mark.parametrize("pool", [{"host_cache_size": 20_000}, {"enable_block_reuse": False}], ids=str)
def test_long_replays(small_model, pool):
    prompts, params = [ids(500, seed) for seed in range(6)], LONG | {"max_tokens": 400}
    with LLM(small_model, kv_cache_config={"max_tokens": 2048} | pool, max_num_tokens=32) as llm:
        results = llm.generate(prompts, params)
        counts = llm.get_stats()[-1]["totals"]
        assert [result.outputs for result in results] == [
            llm.generate(prompt, params).outputs for prompt in prompts
        ]
    assert 10 * 32 < counts["recomputed_tokens"] < 6 * 900


def test_a_host_tier_leaves_almost_nothing_to_recompute(small_model, small_solo):
    prompts = [ids(100, seed) for seed in range(6)]
    with LLM(small_model, kv_cache_config=TINY_POOL | {"host_cache_size": "100MB"}) as llm:
        results = llm.generate(prompts, LONG)
        counts = llm.get_stats()[-1]["totals"]
    assert counts["restored_tokens"] > 100
    assert counts["recomputed_tokens"] <= counts["preemptions"]
    assert [result.outputs for result in results] == [small_solo(prompt, LONG) for prompt in prompts]


def test_a_higher_priority_takes_the_seat_and_changes_no_bit(model, solo):
    with LLM(model, max_batch_size=1) as llm:
        low = llm.generate_async(P5, LONG | {"max_tokens": None}, streaming=True, priority=0.1)
        next(iter(low))
        results = llm.generate([ids(9, 1), ids(9, 2)], LONG | {"max_tokens": 5}, priority=[0.5, 0.9])
        low.abort()
        assert results[1].timings.finished < results[0].timings.first_token
        (output,) = low.result().outputs
        assert llm.get_stats()[-1]["totals"]["preemptions"] == 1
    assert output.logprobs == solo(P5, LONG | {"max_tokens": output.length})[0].logprobs


@pytest.mark.parametrize(("length", "n"), [(4000, 1), (40, 200)])
def test_a_stream_is_in_every_step_and_others_get_half_of_one(small_model, length, n):
    with LLM(small_model, max_num_tokens=256, speculative_config=None) as llm:
        stream = llm.generate_async(P5, LONG | {"max_tokens": None}, streaming=True)
        next(iter(stream))
        run(llm, ids(length), max_tokens=1, n=n)
        stream.abort()
        length, steps = stream.result().outputs[0].length, llm.get_stats()
    assert length >= steps[-1]["iter"] - 2
    assert 16 < max(step["numScheduledTokens"] for step in steps) <= 1 + 128
