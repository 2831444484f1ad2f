"""int8 keeps the promise, under a fingerprint of its own."""

import families
import pytest
from model_files import random_model
from safetensors.torch import load_file
from support import PROSE, chosen, run

from samebits import LLM, RequestError, StartupError

PARAMS = {"max_tokens": 8, "logprobs": 3, "temperature": 1, "seed": 1}


def test_it_is_near_bfloat16_on_real_text_under_another_fingerprint(model, llm):
    """The bound is about llama.cpp's error in Q8_0."""
    with LLM(model, quantization="int8") as quantized:
        assert quantized.fingerprint != llm.fingerprint
        found, wanted = (
            chosen(run(engine, PROSE, max_tokens=0, prompt_logprobs=0).prompt_logprobs)
            for engine in (quantized, llm)
        )
    assert 0 < sum(abs(a - b) for a, b in zip(found, wanted, strict=True)) / len(found) < 0.07


@pytest.mark.parametrize("case", families.CASES)
def test_each_family_is_near_transformers_and_equals_its_solo_runs(case, tmp_path):
    oracle = families.build(case, tmp_path)
    with families.load(tmp_path, quantization="int8") as llm:
        assert families.errors(llm, oracle, families.tokens(100)).mean() < 0.25
    families.check_equality(tmp_path, quantization="int8")


@pytest.mark.parametrize("stages", [1, 2])
def test_partial_updates_give_a_fresh_engines_bits(tmp_path, stages):
    old, new = tmp_path / "old", tmp_path / "new"
    for seed, folder in enumerate((old, new)):
        random_model(folder, tokenizer=False, seed=seed, vocab_size=301, tie_word_embeddings=True)
    tensors = list(load_file(new / "model.safetensors").items())
    with (
        families.load(old, quantization="int8", pipeline_parallel_size=stages) as llm,
        families.load(new, quantization="int8") as fresh,
    ):
        for part in (tensors[::2], tensors[1::2]):
            llm.update_weights(part, partial=True)
        assert llm.fingerprint == fresh.fingerprint
        assert chosen(run(llm, [5, 6, 7], **PARAMS).logprobs) == chosen(
            run(fresh, [5, 6, 7], **PARAMS).logprobs
        )


def test_an_infinite_activation_is_not_rounded_away(tmp_path):
    model = random_model(tmp_path, tokenizer=False, vocab_size=301)
    model.model.embed_tokens.weight.data[300, 3] = float("inf")
    model.save_pretrained(tmp_path)
    with families.load(tmp_path, quantization="int8") as llm, pytest.raises(RequestError, match="NaN"):
        run(llm, [1, 300, 2])


def test_a_gpu_refuses_it(small_model):
    with pytest.raises(StartupError, match="int8 runs only on the CPU"):
        LLM(small_model, device="cuda", quantization="int8")
