"""The promise, mostly on the real model: each request equals its solo run, with ==."""

import pytest
from support import P5, PROSE, chosen, ids, run, totals

from samebits import LLM

SCORED = {"logprobs": 3, "ignore_eos": True, "max_tokens": 20}
REQUESTS = [
    (P5, SCORED | {"seed": 0}),
    (PROSE, SCORED | {"seed": 1, "temperature": 0.8, "top_p": 0.9, "n": 3, "logprobs_mode": "processed"}),
    (ids(64), SCORED | {"seed": 2, "temperature": 1, "n": 2, "prompt_logprobs": 2, "frequency_penalty": 0.7}),
    (ids(530), SCORED | {"seed": 3, "top_k": 40, "repetition_penalty": 1.3}),
    (ids(97), SCORED | {"seed": 4, "min_p": 0.05, "resume_token_ids": [ids(9, 1)], "prompt_logprobs": 0}),
    ("1, 2, 3,", {"seed": 5, "stop": ", 7", "logprobs": 0}),
]


@pytest.fixture(scope="module")
def expected(solo):
    return [solo(prompt, params) for prompt, params in REQUESTS]


def together(llm, **options):
    return llm.generate(*map(list, zip(*REQUESTS, strict=True)), use_tqdm=False, **options)


def outputs(results):
    return [result.outputs for result in results]


def check_among_others(llm, solo, other_count, max_tokens):
    params = {"max_tokens": max_tokens, "logprobs": 1, "ignore_eos": True, "seed": 0}
    prompts, index = [ids(1 + seed % 9, seed) for seed in range(other_count)], other_count // 2
    prompts.insert(index, P5)
    expected = solo(P5, params)
    for cached in (0, 4):
        llm.get_stats()
        result = llm.generate(prompts, params, use_tqdm=False, cache_salt=f"among {other_count}")[index]
        assert (result.outputs, result.cached_tokens) == (expected, cached)
        assert max(step["numActiveRequests"] for step in llm.get_stats()) == other_count + 1


@pytest.mark.parametrize(("other_count", "max_tokens"), [(1, 128), (7, 40), (47, 12), (127, 8)])
def test_among_others_with_a_cold_and_a_warm_cache(llm, solo, other_count, max_tokens):
    check_among_others(llm, solo, other_count, max_tokens)


@pytest.mark.parametrize(("other_count", "max_tokens"), [(7, 128), (47, 128), (127, 32)])
def test_a_long_output_among_others_on_a_small_model(small_model, small_solo, other_count, max_tokens):
    with LLM(small_model, speculative_config=None) as llm:
        check_among_others(llm, small_solo, other_count, max_tokens)


def check_cold_and_warm_cache(llm, expected):
    assert outputs(together(llm)) == expected
    warm = together(llm)
    assert outputs(warm) == expected
    assert warm[3].cached_tokens == (529 if llm.args.kv_cache_config.enable_block_reuse else 0)


def test_with_the_default_settings(model, llm, expected):
    with LLM(model) as other:
        assert other.fingerprint == llm.fingerprint
        check_cold_and_warm_cache(other, expected)


@pytest.fixture(scope="module")
def truncated_reference(truncated_model, truncated_solo):
    """The fingerprint under the default settings, and the solo outputs."""
    with LLM(truncated_model) as llm:
        return llm.fingerprint, [truncated_solo(*request) for request in REQUESTS]


@pytest.mark.parametrize(
    "settings",
    [
        {"speculative_config": None},
        {"max_num_tokens": 7, "kv_cache_config": {"tokens_per_block": 16}},
        {
            "max_num_tokens": 61,
            "kv_cache_config": {"tokens_per_block": 64},
            "disable_overlap_scheduler": True,
        },
        {"max_num_tokens": 4096, "kv_cache_config": {"tokens_per_block": 1024}},
        {"num_threads": 1, "max_batch_size": 2},
        {"num_threads": 2, "kv_cache_config": {"enable_block_reuse": False}},
        {"num_threads": 5},
    ],
    ids=str,
)
def test_with_any_settings(truncated_model, truncated_reference, settings):
    fingerprint, expected = truncated_reference
    with LLM(truncated_model, **settings) as llm:
        assert llm.fingerprint == fingerprint
        check_cold_and_warm_cache(llm, expected)


@pytest.mark.parametrize("overlap", [True, False])
def test_preempted(truncated_model, truncated_solo, overlap):
    requests = [(prompt, params | {"max_tokens": 60}) for prompt, params in REQUESTS[:3]]
    pool = {"max_tokens": 416, "tokens_per_block": 16}
    with LLM(
        truncated_model, kv_cache_config=pool, disable_overlap_scheduler=not overlap, speculative_config=None
    ) as llm:
        results = llm.generate(*map(list, zip(*requests, strict=True)), use_tqdm=False)
        counts = totals(llm)
    assert counts["preemptions"] > 0
    assert counts["recomputed_tokens"] > 0
    assert outputs(results) == [truncated_solo(*request) for request in requests]


def test_streamed(llm, expected):
    streams = [llm.generate_async(prompt, params, streaming=True) for prompt, params in REQUESTS]
    for stream, whole in zip(streams, expected, strict=True):
        texts = [[output.text_diff for output in partial.outputs] for partial in stream]
        assert len(texts) > 1
        assert ["".join(parts) for parts in zip(*texts, strict=True)] == [output.text for output in whole]
        assert stream.outputs == whole


@pytest.mark.parametrize("cut", [0, 1, 11, 20])
def test_cut_and_resumed(llm, solo, cut):
    params = SCORED | {"seed": 9, "temperature": 1, "n": 2, "presence_penalty": 1, "repetition_penalty": 1.2}
    heads = llm.generate(P5, params | {"max_tokens": cut}, use_tqdm=False).outputs
    resumed = params | {"resume_token_ids": [head.token_ids for head in heads]}
    tails = llm.generate(P5, resumed, use_tqdm=False).outputs
    for head, tail, whole in zip(heads, tails, solo(P5, params), strict=True):
        assert head.length == cut
        assert (head.logprobs + tail.logprobs, head.text + tail.text) == (whole.logprobs, whole.text)
        assert tail.finish_reason == "length"


def test_a_stop_string_is_seen_across_the_cut(llm):
    whole = run(llm, "1, 2, 3,", stop=", 7")
    tail = run(llm, "1, 2, 3,", stop=", 7", resume_token_ids=[whole.token_ids[:-1]])
    assert (tail.token_ids, tail.text, tail.stop_reason) == (whole.token_ids[-1:], "", ", 7")


@pytest.mark.parametrize("mode", ["raw", "temperature", "processed"])
def test_scoring_gives_the_bits_that_generating_gave(llm, mode):
    params = {"temperature": 0.7, "logprobs_mode": mode}
    output = run(llm, ids(500), max_tokens=40, logprobs=5, ignore_eos=True, **params)
    scores = run(llm, ids(500) + output.token_ids, max_tokens=0, prompt_logprobs=5, **params).prompt_logprobs
    assert scores[500:] == output.logprobs
    assert len(chosen(scores)) == 539


def test_a_sample_does_not_depend_on_n(llm):
    params = SCORED | {"seed": 3, "temperature": 1}
    few, many = (llm.generate(P5, params | {"n": n}, use_tqdm=False).outputs for n in (2, 5))
    assert many[:2] == few
    assert len({output.text for output in many}) == 5


def test_copies_of_an_unseeded_prompt_differ_and_their_seeds_replay(llm):
    params = SCORED | {"temperature": 1}
    first, second = (result.outputs[0] for result in llm.generate([P5, P5], params, use_tqdm=False))
    assert first.token_ids != second.token_ids
    assert run(llm, P5, **params, seed=second.seed) == second


def test_one_seed_gives_varied_samples_for_prompts_of_equal_length(llm):
    prompts = [f"Ticket {index}. My favourite animal is the" for index in range(40)]
    results = llm.generate(prompts, {"max_tokens": 1, "temperature": 1, "seed": 1234}, use_tqdm=False)
    assert len({result.outputs[0].token_ids[0] for result in results}) >= 25
