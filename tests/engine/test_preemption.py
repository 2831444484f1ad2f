"""Two ways in which an engine under memory pressure loses logprobs or deadlocks."""

import pytest
from support import TINY_POOL, ids

from samebits import LLM
from samebits.core.kv_cache import KvCache


@pytest.fixture
def victims(monkeypatch):
    """For each preemption: the tokens that it has to replay, and whether a draw was in flight."""
    seen, release = [], KvCache.release

    def spy(cache, sequence):
        if not sequence.finished:
            seen.append((len(sequence.tokens), sequence.num_pending > 0))
        release(cache, sequence)

    monkeypatch.setattr(KvCache, "release", spy)
    return seen


@pytest.mark.parametrize("interval", [1, 4])
@pytest.mark.parametrize("overlap", [True, False])
def test_a_preempted_stream_gets_each_token_once_with_its_logprob(
    small_model, small_solo, victims, overlap, interval
):
    params = {
        "max_tokens": 70,
        "logprobs": 2,
        "ignore_eos": True,
        "seed": 7,
        "temperature": 1,
        "detokenize": False,
    }
    prompts = [ids(50 + seed, seed) for seed in range(6)]
    settings = {
        "disable_overlap_scheduler": not overlap,
        "stream_interval": interval,
        "speculative_config": None,
    }
    with LLM(small_model, kv_cache_config=TINY_POOL, **settings) as llm:
        llm.pause_generation()  # So that all start in one step.
        streams = [llm.generate_async(prompt, params, streaming=True) for prompt in prompts]
        llm.resume_generation()
        received = [[(p.outputs[0].token_ids_diff, p.outputs[0].logprobs_diff) for p in s] for s in streams]
    assert victims
    assert any(in_flight for _, in_flight in victims) == overlap
    for prompt, chunks in zip(prompts, received, strict=True):
        (expected,) = small_solo(prompt, params)
        assert {len(tokens) for tokens, _ in chunks[1:-1]} == {interval}
        arrived = [pair for tokens, logprobs in chunks for pair in zip(tokens, logprobs, strict=True)]
        assert arrived == list(zip(expected.token_ids, expected.logprobs, strict=True))


def test_a_replay_far_above_the_token_budget_finishes_and_nothing_is_reserved(
    small_model, small_solo, victims
):
    params = {"max_tokens": 1_000_000, "logprobs": 0, "ignore_eos": True, "seed": 0}
    prompts = [ids(100, seed) for seed in range(4)]
    pool = TINY_POOL | {"enable_block_reuse": False}
    with LLM(
        small_model, kv_cache_config=pool, max_num_tokens=16, max_seq_len=200, speculative_config=None
    ) as llm:
        results = llm.generate(prompts, params, use_tqdm=False)
        steps = llm.get_stats()
    assert max(replay for replay, _ in victims) > 7 * 16
    assert steps[-1]["totals"]["recomputed_tokens"] > 7 * 16
    assert max(step["numScheduledTokens"] for step in steps) == 16
    assert max(step["numActiveRequests"] for step in steps) == 4
    for prompt, result in zip(prompts, results, strict=True):
        assert result.outputs == small_solo(prompt, params | {"max_tokens": 100})
