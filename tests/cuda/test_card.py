"""What only a real GPU can show: real shapes on every tile, graphs, and memory."""

import json
import os
import random
import re
import subprocess

import pytest
import torch
from live_servers import serving
from support import COMMAND, chosen, run, totals

from samebits import LLM, StartupError

LLAMA = {"architectures": ["LlamaForCausalLM"], "num_hidden_layers": 2, "vocab_size": 128_256}
LLAMA |= {"hidden_size": 4096, "intermediate_size": 14_336, "max_position_embeddings": 32_768}
LLAMA |= {"num_attention_heads": 32, "num_key_value_heads": 8}
EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "hidden_size": 2048}
SHAPES = {
    "llama 8b": LLAMA,
    "llama 1b": LLAMA | {"hidden_size": 2048, "intermediate_size": 8192},
    "mixture": LLAMA | EXPERTS | {"architectures": ["Qwen3MoeForCausalLM"], "head_dim": 128},
    "gemma": LLAMA
    | {"architectures": ["Gemma3ForCausalLM"], "hidden_size": 1152, "intermediate_size": 6912}
    | {
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "sliding_window": 512,
        "sliding_window_pattern": 2,
    },
}
DUMMY = {"device": "cuda", "load_format": "dummy", "skip_tokenizer_init": True}


def folder_of(config, folder):
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def ids(count, seed):
    return random.Random(seed).choices(range(128_000), k=count)


@pytest.mark.heavy
@pytest.mark.parametrize("shape", SHAPES)
def test_real_shapes_give_the_same_bits_at_every_batch_size(shape, tmp_path):
    params = {"max_tokens": 12, "logprobs": 5, "temperature": 1, "top_p": 0.9, "seed": 1, "ignore_eos": True}
    prompts, pool = (
        [ids(9, 0), ids(1530, 1), ids(20_000, 2)],
        {"max_tokens": 2**17, "enable_block_reuse": False},
    )
    with LLM(folder_of(SHAPES[shape], tmp_path), kv_cache_config=pool, **DUMMY) as llm:
        alone = [run(llm, prompt, **params) for prompt in prompts]
        for count in (0, 5, 29, 60, 120, 250, 380, 700, 1021):
            others = [ids(1 + seed % 40, seed) for seed in range(count)]
            results = llm.generate(prompts + others, params, use_tqdm=False)
            assert [result.outputs[0] for result in results[:3]] == alone
        for prompt, output in zip(prompts, alone, strict=True):
            scores = run(llm, prompt + output.token_ids, max_tokens=0, prompt_logprobs=5).prompt_logprobs
            assert scores[len(prompt) :] == output.logprobs


@pytest.mark.heavy
def test_a_server_gives_pythons_bits_under_preemption(tmp_path):
    folder, body = folder_of(SHAPES["llama 1b"], tmp_path), {"max_tokens": 40, "logprobs": 0, "seed": 1}
    settings = DUMMY | {"kv_cache_config": {"max_tokens": 512}}
    with serving(folder, **settings) as server, LLM(folder, **settings) as llm:
        (choice,) = server.complete(prompt=ids(50, 0), detokenize=False, **body)["choices"]
        results = llm.generate([ids(50, seed) for seed in range(16)], body | {"temperature": 1}, False)
        assert totals(llm)["preemptions"] > 0
    assert choice["logprobs"]["token_logprobs"] == chosen(results[0].outputs[0].logprobs)


@pytest.mark.heavy
def test_shutdown_gives_the_memory_back(tmp_path):
    before = torch.cuda.memory_reserved()
    with LLM(folder_of(SHAPES["llama 1b"], tmp_path), kv_cache_config={"max_tokens": 2**18}, **DUMMY) as llm:
        run(llm, ids(100, 0))
        assert torch.cuda.memory_reserved() > before + 2**30
    assert torch.cuda.memory_reserved() < before + 2**26


def test_a_model_that_does_not_fit_says_how_much_it_needs(tmp_path):
    with pytest.raises(StartupError, match=r"needs 81\d\.\d GiB before any KV .* has \d+\.\d free"):
        LLM(folder_of(LLAMA | {"num_hidden_layers": 2000}, tmp_path), **DUMMY)


def test_without_a_card_it_says_so(tmp_path):
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "0"}
    command = [*COMMAND, "serve", folder_of(LLAMA, tmp_path), "--device", "cuda", "--port", "0"]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert re.match("samebits: setting device: PyTorch (.* without CUDA|finds no NVIDIA GPU)", process.stderr)
