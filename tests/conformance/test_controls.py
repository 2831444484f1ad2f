"""Updates, memory and stages, as far as they reach a runner."""

import pytest
from families import tokens
from model_files import random_model
from support import TRANSFERS, run, totals

PARAMS = {"logprobs": 2, "temperature": 1, "seed": 1, "presence_penalty": 0.5}
DEEP = {"tokenizer": False, "vocab_size": 301, "eos_token_id": None, "num_hidden_layers": 4}


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deep")
    random_model(folder, **DEEP)
    return folder


@pytest.fixture(scope="module")
def trained(tmp_path_factory, start):
    """Other weights: their tensors, and a fresh engine on them."""
    folder = tmp_path_factory.mktemp("trained")
    model = random_model(folder, seed=1, **DEEP)
    with start(folder) as fresh:
        yield model.state_dict(), fresh


@pytest.mark.parametrize("stages", [1, 2])
def test_after_an_update_and_a_release_tokens_are_a_fresh_engines(start, deep, trained, scale, stages):
    (tensors, fresh), params = trained, PARAMS | {"max_tokens": scale(2000, 7)}
    with start(deep, pipeline_parallel_size=stages) as llm:
        stream = llm.generate_async(tokens(5), params, streaming=True)
        next(iter(stream))
        llm.release()
        llm.resume(["weights"])
        llm.update_weights(tensors)
        llm.resume()
        (output,) = stream.result().outputs
        assert llm.fingerprint == fresh.fingerprint
    cut = output.weight_versions.index("1")
    assert cut > 0
    assert (
        output.logprobs[cut:]
        == run(fresh, tokens(5), resume_token_ids=[output.token_ids[:cut]], **params).logprobs
    )


def test_released_weights_come_back_as_they_were(trained):
    _, llm = trained
    before = run(llm, tokens(5), max_tokens=2, **PARAMS)
    for tags in (None, ["weights"], ["kv_cache"]):
        llm.release(tags)
        llm.resume(tags)
        assert run(llm, tokens(5), max_tokens=2, **PARAMS) == before


@pytest.mark.parametrize("windows", [None, [8, 4096]])
def test_stages_take_one_processs_kv_and_give_its_bits(start, deep, windows):
    pool, params = {"max_attention_window": windows}, PARAMS | {"max_tokens": 2}
    stages = {"pipeline_parallel_size": 3, "pp_partition": [1, 2, 1]}
    with start(deep, pool, **TRANSFERS) as whole, start(deep, pool, **TRANSFERS, **stages) as staged:
        for seed, (prefill, decode) in enumerate([(whole, staged), (staged, whole)]):
            prompt, role = tokens(12, seed), {"request_type": "context_only"}
            handoff = prefill.generate(prompt, params, False, disaggregated_params=role).disaggregated_params
            handoff.request_type = "generation_only"
            outputs = decode.generate(prompt, params, False, disaggregated_params=handoff).outputs
            assert totals(decode)["transferred_tokens"] == 11
            assert outputs == prefill.generate(prompt, params, False).outputs
