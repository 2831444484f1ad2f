"""Against transformers in fp32."""

import numpy as np
import pytest
from model_files import random_model, reference_logits
from scipy.special import log_softmax
from support import PROSE, chosen, ids, run

from samebits import LLM


def errors(llm, oracle, tokens):
    expected = log_softmax(reference_logits(oracle, tokens), axis=1)[np.arange(len(tokens) - 1), tokens[1:]]
    return np.abs(chosen(run(llm, tokens, max_tokens=0, prompt_logprobs=0).prompt_logprobs) - expected)


def test_bfloat16_on_real_text(llm, oracle):
    assert errors(llm, oracle, llm.tokenizer.encode(PROSE)).mean() < 0.02


def test_float32_on_real_text_across_several_spans(model, oracle):
    with LLM(model, dtype="float32") as llm:
        assert errors(llm, oracle, llm.tokenizer.encode(PROSE * 5)).max() < 1e-3


LLAMA3 = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
SHAPES = {
    "no size is a multiple of the tile": {
        "hidden_size": 57,
        "num_attention_heads": 3,
        "num_key_value_heads": 1,
    }
    | {"head_dim": 22, "intermediate_size": 101, "vocab_size": 1001},
    "wide heads, biases": {"head_dim": 128, "attention_bias": True, "mlp_bias": True},
    "a large group, tied": {
        "hidden_size": 512,
        "num_attention_heads": 16,
        "head_dim": 80,
        "tie_word_embeddings": True,
    },
    "no groups, linear rotary": {
        "num_key_value_heads": 4,
        "rope_parameters": {"rope_type": "linear", "factor": 4.0},
    },
    "llama3 rotary": {"rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, **LLAMA3}},
}


@pytest.mark.parametrize("shape", SHAPES)
def test_other_shapes(shape, tmp_path):
    oracle = random_model(tmp_path, **{"vocab_size": 1024} | SHAPES[shape])
    for name, parameter in oracle.named_parameters():  # Wide random layers would amplify rounding.
        if parameter.ndim == 2 and parameter.shape[1] > 128 and "proj" in name:
            parameter.data /= 8
    oracle.save_pretrained(tmp_path)
    tokens = [token % 1000 for token in ids(600)]
    for dtype, summary, limit in (("float32", np.max, 1e-3), ("bfloat16", np.mean, 0.08)):
        with LLM(tmp_path, dtype=dtype) as whole, LLM(tmp_path, dtype=dtype, max_num_tokens=7) as chunked:
            found = errors(whole, oracle, tokens)
            assert summary(found) < limit
            assert (errors(chunked, oracle, tokens) == found).all()
