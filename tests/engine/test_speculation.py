from array import array
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from model_files import copy_model, edit_json
from safetensors.torch import load_file, save_file
from support import P5, ids, run, totals

from samebits import LLM, DraftTargetDecodingConfig, NGramDecodingConfig, StartupError
from samebits.core.ngram import NGramProposer

pytestmark = pytest.mark.usefixtures("single_threaded")

COLOURS = "red blue green red blue green red blue green red"
COMMON = {"max_tokens": 40, "logprobs": 2, "seed": 1, "ignore_eos": True}
MIXED = [
    (COLOURS, COMMON),
    (P5, COMMON | {"use_beam_search": True, "n": 3, "length_penalty": 1, "presence_penalty": 0.5}),
    (COLOURS, COMMON | {"temperature": 0.8, "n": 2, "frequency_penalty": 0.05, "logprobs_mode": "processed"}),
    (ids(70) + ids(9, 1), {"max_tokens": 1, "prompt_logprobs": 1}),
    (ids(70) + ids(9, 2), {"max_tokens": 0, "prompt_logprobs": 1}),
    ("1, 2, 3,", COMMON | {"stop": "9", "min_tokens": 3}),
    (ids(20), COMMON | {"use_beam_search": True, "best_of": 2, "prompt_logprobs": 0}),
    (P5, COMMON | {"temperature": 1, "best_of": 2}),
]


@pytest.fixture(scope="module")
def shallow(model, tmp_path_factory):
    """The real model less a layer in the middle: it often agrees, and often does not."""
    folder = copy_model(model, tmp_path_factory.mktemp("draft"))
    tensors = load_file(folder / "model.safetensors")
    tensors["model.layers.15.mlp.down_proj.weight"] *= 0
    (folder / "model.safetensors").unlink()
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.fixture(scope="module")
def expected(solo):
    return [solo(*request) for request in MIXED]


@pytest.mark.parametrize("kind", ["adaptive", "fixed", "model"])
def test_beams_scoring_and_drafts_in_one_batch_under_preemption(model, shallow, expected, kind):
    config = {
        "adaptive": {"decoding_type": "SA"},
        "fixed": NGramDecodingConfig(max_draft_len=4),
        "model": DraftTargetDecodingConfig(max_draft_len=2, speculative_model=shallow),
    }[kind]
    pool = {"max_tokens": 256, "tokens_per_block": 16}
    with LLM(model, speculative_config=config, kv_cache_config=pool) as llm:
        results = llm.generate(*map(list, zip(*MIXED, strict=True)), use_tqdm=False)
        counts = totals(llm)
    assert counts["preemptions"] > 0
    assert 0 < counts["accepted_tokens"] < counts["drafted_tokens"]
    assert [result.outputs for result in results] == expected


def test_a_draft_model_uses_the_targets_noise_and_reads_a_long_prompt_in_pieces(small_model):
    params = {"max_tokens": 200, "temperature": 1, "n": 2, "ignore_eos": True, "repetition_penalty": 1.5}
    config = {"decoding_type": "Draft_Target", "speculative_model_dir": small_model, "max_draft_len": 5}
    with LLM(small_model, speculative_config=config) as llm:
        run(llm, ids(1000), **params)
        counts, draft_loop = totals(llm), llm._engine._loop._scheduler.speculator.proposer._loop
        assert counts["accepted_tokens"] == counts["drafted_tokens"] > 300
        assert draft_loop.stats.latest.totals.computed_tokens < 1000 + 4 * 400
        assert draft_loop.stats.latest.cached_blocks < 32 + 2 * 12


def test_an_adaptive_length_gives_up_on_drafts_that_fail(small_model):
    drafted = []
    for config in (NGramDecodingConfig(max_draft_len=2), NGramDecodingConfig()):
        with LLM(small_model, speculative_config=config) as llm:
            bias = dict.fromkeys(range(100, 140), 100)
            run(llm, P5, max_tokens=1000, temperature=5, seed=0, logit_bias=bias)
            drafted.append(totals(llm)["drafted_tokens"])
    assert drafted[1] < drafted[0] / 5


def test_a_draft_model_with_another_tokenizer_is_refused(small_model, small_copy):
    added = {"id": 49152, "content": "<new>", "special": True}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    edit_json(small_copy / "tokenizer.json", added_tokens=[added | flags])
    with pytest.raises(StartupError, match="has another tokenizer"):
        LLM(small_model, speculative_config=DraftTargetDecodingConfig(speculative_model=small_copy))


@given(st.lists(st.sampled_from([1, 256, 257, 65536]), min_size=1, max_size=30))
def test_ngrams_continue_the_latest_longest_match(tokens):
    matches = [
        (length, end)
        for length in range(1, 9)
        for end in range(length, len(tokens))
        if tokens[end - length : end] == tokens[-length:]
    ]
    length, end = max(matches, default=(0, len(tokens)))
    sequence, proposer = SimpleNamespace(tokens=array("i", tokens)), NGramProposer()
    assert proposer.strength(sequence, 1) == length
    assert proposer.propose([(sequence, 5)]) == [(tokens[end:] * 5)[:5]]


def test_a_draft_model_takes_on_only_what_its_pool_holds_and_follows_windows(small_model):
    config = DraftTargetDecodingConfig(speculative_model=small_model, max_draft_len=2)
    with LLM(small_model, speculative_config=config, max_seq_len=900) as llm:
        llm.generate([ids(800, seed) for seed in range(8)], {"max_tokens": 90, "ignore_eos": True})
        draft_loop = llm._engine._loop._scheduler.speculator.proposer._loop
        assert 0 < draft_loop.stats.latest.totals.computed_tokens < 8 * 1200
    with LLM(
        small_model,
        speculative_config=config,
        kv_cache_config={"max_tokens": 256, "max_attention_window": 64},
    ) as llm:
        assert run(llm, ids(200), max_tokens=200, ignore_eos=True).length == 200
        assert totals(llm)["accepted_tokens"] > 0
