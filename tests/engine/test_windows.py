import numpy as np
import pytest
from model_files import random_model, reference_logits
from scipy.special import log_softmax
from support import chosen, ids, run, totals

from samebits import LLM
from samebits.core.geometry import NO_WINDOW
from samebits.models import record_program

PARAMS = {"max_tokens": 40, "logprobs": 2, "ignore_eos": True, "temperature": 1, "seed": 0}


def score(llm, tokens):
    return chosen(run(llm, tokens, max_tokens=0, prompt_logprobs=0).prompt_logprobs)


def expected_scores(oracle, tokens):
    return log_softmax(reference_logits(oracle, tokens), axis=1)[np.arange(len(tokens) - 1), tokens[1:]]


@pytest.mark.parametrize("window", [1, 5, 48, 530])
def test_mistral_matches_transformers_in_any_chunks(tmp_path, window):
    oracle = random_model(tmp_path, "Mistral", sliding_window=window, vocab_size=1024)
    tokens = [token % 1024 for token in ids(1100)]
    with LLM(tmp_path, dtype="float32") as llm:
        assert score(llm, tokens) == pytest.approx(expected_scores(oracle, tokens), abs=1e-3)
    other = {"max_num_tokens": 7, "kv_cache_config": {"tokens_per_block": 16}}
    with LLM(tmp_path) as whole, LLM(tmp_path, **other) as chunked:
        assert score(whole, tokens) == score(chunked, tokens)


def test_the_setting_gives_each_layer_its_window(tmp_path):
    kinds = ["sliding_attention", "full_attention"] * 2
    shape = {"num_hidden_layers": 4, "head_dim": 16, "vocab_size": 1024}
    oracle = random_model(tmp_path / "reference", "Ministral", sliding_window=20, layer_types=kinds, **shape)
    plain = random_model(tmp_path, **shape)
    oracle.load_state_dict(plain.state_dict())
    tokens = [token % 1024 for token in ids(200)]
    with LLM(tmp_path, dtype="float32", kv_cache_config={"max_attention_window": [20, 8192]}) as llm:
        assert score(llm, tokens) == pytest.approx(expected_scores(oracle, tokens), abs=1e-3)
        with LLM(tmp_path, dtype="float32") as unwindowed:
            assert llm.fingerprint != unwindowed.fingerprint


def test_uneven_layers_share_blocks_of_one_size():
    sizes = dict.fromkeys(("vocab_size", "hidden_size", "intermediate_size"), 64)
    program = record_program(
        {"architectures": ["LlamaForCausalLM"], "num_hidden_layers": 26, "num_attention_heads": 4, **sizes}
    )
    program.narrow_windows([512] * 5 + [10**6])
    groups = program.kv_groups()
    assert (groups.num_slots, sorted(groups.windows)) == (4, [512] * 6 + [NO_WINDOW])
    assert len(set(groups.places)) == 26


@pytest.fixture(scope="module")
def mistral(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mistral")
    random_model(folder, "Mistral", sliding_window=70)
    return folder


def test_a_request_longer_than_the_pool_holds_only_its_window_and_is_reused(mistral):
    prompt = ids(3000)
    with LLM(mistral) as roomy, LLM(mistral, kv_cache_config={"max_tokens": 512}, max_num_tokens=32) as llm:
        first = llm.generate(prompt, PARAMS | {"max_tokens": 200})
        assert max(step["kvCacheStats"]["usedNumBlocks"] for step in llm.get_stats()) <= 6
        assert first.outputs == roomy.generate(prompt, PARAMS | {"max_tokens": 200}).outputs
        longer = prompt + first.outputs[0].token_ids[:150]
        second = llm.generate(longer, PARAMS)
        assert second.cached_tokens == 3136
        assert second.outputs == roomy.generate(longer, PARAMS, cache_salt="cold").outputs


def test_mixed_windows_under_pressure(tmp_path):
    random_model(tmp_path, num_hidden_layers=30)
    prompts, windows = (
        [ids(90) + ids(60, seed) for seed in range(4)],
        {"max_attention_window": [40, 8192, 100]},
    )
    tight = windows | {"max_tokens": 256, "tokens_per_block": 16, "host_cache_size": "50MB"}
    with (
        LLM(tmp_path, kv_cache_config=windows) as roomy,
        LLM(tmp_path, kv_cache_config=tight, max_num_tokens=16) as llm,
    ):
        params = PARAMS | {"max_tokens": 70}
        results = llm.generate(prompts, params)
        counts = totals(llm)
        for index, (prompt, result) in enumerate(zip(prompts, results, strict=True)):
            assert result.outputs == roomy.generate(prompt, params, cache_salt=str(index)).outputs
    assert all(counts[name] for name in ("preemptions", "cached_tokens", "restored_tokens")), counts
