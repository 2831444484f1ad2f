"""A small random checkpoint of each family, and the checks that every back end must pass on it.

They need no network and have no tokenizer.
"""

import copy
import math
import random

import numpy as np
from model_files import reference_logits
from scipy.special import log_softmax
from support import chosen, run, totals

from samebits import LLM

VOCAB = 301
WINDOW = 24
SHAPE = {
    "vocab_size": VOCAB,
    "hidden_size": 72,
    "intermediate_size": 101,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
}
GPT2 = {"vocab_size": VOCAB, "n_embd": 66, "n_head": 3, "n_layer": 2}
GEMMA = SHAPE | {
    "num_hidden_layers": 3,
    "head_dim": 40,
    "query_pre_attn_scalar": 20,
    "sliding_window": WINDOW,
    "sliding_window_pattern": 2,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
STRETCHED = {"factor": 8.0, "original_max_position_embeddings": 128}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", **STRETCHED}
ODD_YARN = YARN | {"beta_fast": 8, "beta_slow": 2, "truncate": False, "mscale": 2.0, "mscale_all_dim": 0.5}
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": WINDOW}

# The class in transformers, and its configuration. Hardly a size is a multiple of a tile or of a vector.
CASES = {
    "llama3": ("LlamaForCausalLM", SHAPE | {"head_dim": 32, "rope_parameters": LLAMA3 | STRETCHED}),
    "llama-yarn": ("LlamaForCausalLM", SHAPE | {"rope_parameters": YARN}),
    "mistral": ("MistralForCausalLM", SHAPE | {"sliding_window": WINDOW}),
    "mixtral": ("MixtralForCausalLM", SHAPE | {"num_local_experts": 3, "sliding_window": WINDOW}),
    "qwen2": (
        "Qwen2ForCausalLM",
        SHAPE | QWEN_WINDOW | {"max_window_layers": 1, "tie_word_embeddings": True},
    ),
    "qwen3": (
        "Qwen3ForCausalLM",
        SHAPE | {"head_dim": 22, "attention_bias": True, "rope_parameters": ODD_YARN},
    ),
    "qwen3-moe": (
        "Qwen3MoeForCausalLM",
        SHAPE
        | QWEN_WINDOW
        | {"num_hidden_layers": 3, "mlp_only_layers": [1], "hidden_size": 57, "head_dim": 16}
        | {"num_experts": 70, "num_experts_per_tok": 5, "moe_intermediate_size": 37},
    ),
    "gemma3": ("Gemma3ForCausalLM", GEMMA),
    "gemma3-vision": ("Gemma3ForConditionalGeneration", {"text_config": GEMMA, "vision_config": VISION}),
    "gpt2": ("GPT2LMHeadModel", GPT2 | {"scale_attn_by_inverse_layer_idx": True}),
}


def build(case, folder, **changes):
    """Write the checkpoint, and return the transformers model. Its weights are exact in bf16."""
    import torch
    import transformers

    architecture, settings = CASES[case]
    kind = getattr(transformers, architecture)
    no_ids = {"bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
    model = kind(kind.config_class(**copy.deepcopy(no_ids | settings | changes))).eval()
    model.set_experts_implementation("eager")  # The default one refuses odd sizes.
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        mean, deviation = _distribution(case, name, parameter.shape)
        values = torch.randn(parameter.shape, generator=generator) * deviation + mean
        parameter.data = values.bfloat16().float()
    model.save_pretrained(folder)
    return model


def _distribution(case, name, shape):
    """Biases and gains start at values that would hide a fault, and so do small logits."""
    if len(shape) == 1:
        return float(name.endswith("weight") and "gemma" not in case), 0.3
    if shape[0] == VOCAB or "wpe" in name:
        return 0.0, 3 / math.sqrt(shape[1])
    return 0.0, 1 / math.sqrt(shape[0] if case == "gpt2" else shape[-1])


def load(folder, **settings):
    return LLM(folder, **{"skip_tokenizer_init": True, "speculative_config": None} | settings)


def tokens(count, seed=0):
    return random.Random(seed).choices(range(VOCAB), k=count)


def errors(llm, oracle, prompt):
    """How far the logprob of each token, at each position, is from transformers'."""
    expected = reference_logits(oracle, prompt)
    assert expected.std(axis=1).min() > 2
    params = {"max_tokens": 1, "prompt_logprobs": 0, "return_context_logits": True}
    result = llm.generate(prompt, params, use_tqdm=False)
    expected = log_softmax(expected, axis=1)
    found = log_softmax(np.asarray(result.context_logits, np.float64), axis=1)
    found[np.arange(len(prompt) - 1), prompt[1:]] = chosen(result.outputs[0].prompt_logprobs)
    return np.abs(found - expected)


def check_equality(folder, length=60, new_tokens=40, **settings):
    """Batched, chunked, preempted and rescored requests give the bits of their solo runs."""
    # Under a window only short sequences grow, so it takes those to cause a preemption.
    prompts = [tokens(count, seed=count) for count in (length, length - 7, *range(9, 15))]
    params = {"max_tokens": new_tokens, "temperature": 2, "seed": 1, "logprobs": 2, "prompt_logprobs": 0}

    def together(llm):
        return [result.outputs[0] for result in llm.generate(prompts, params, use_tqdm=False)]

    with load(folder, kv_cache_config={"enable_block_reuse": False}, **settings) as llm:
        alone = [run(llm, prompt, **params) for prompt in prompts]
        assert together(llm) == alone
        rescored = run(llm, prompts[0] + alone[0].token_ids, max_tokens=0, prompt_logprobs=0)
        assert chosen(rescored.prompt_logprobs)[-new_tokens:] == chosen(alone[0].logprobs)
    pool = {"max_tokens": length + new_tokens + 16, "tokens_per_block": 16}
    limits = {"max_num_tokens": 7, "max_seq_len": length + new_tokens, "kv_cache_config": pool}
    with load(folder, **limits, **settings) as llm:
        assert together(llm) == alone
        assert totals(llm)["preemptions"] > 0
