"""Each family's speed as a share of Llama's, and the loading of a large checkpoint.

The weights are random. Only the tokenizer of --model is used.
"""

import json
import math
import random
import statistics
from pathlib import Path

import click
from checkpoints import LLAMA_1B, folder_with, program_of
from harness import NO_DRAFTS, command, drive_python, medians, print_table
from servers import serving
from workloads import WORKLOADS

from samebits import LLM
from samebits.backends.program import Attention, num_read
from samebits.backends.tensors import read_slabs
from samebits.models import record_program
from samebits.models.checkpoint import RandomWeights

# In every family a token meets about 11 million weights in each layer.
SHAPE = {
    "vocab_size": 49_152,
    "hidden_size": 1024,
    "intermediate_size": 2816,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 64,
    "max_position_embeddings": 2048,
}
FAMILIES = {
    "LlamaForCausalLM": {},
    "MistralForCausalLM": {"sliding_window": 512},
    "Qwen2ForCausalLM": {},
    "Qwen3ForCausalLM": {"head_dim": 128, "num_attention_heads": 8, "num_key_value_heads": 2},
    "Gemma3ForCausalLM": {"head_dim": 256, "num_attention_heads": 4, "num_key_value_heads": 1}
    | {"sliding_window": 512},
    "GPT2LMHeadModel": {"n_embd": 1024, "n_head": 16, "n_inner": 3584, "n_positions": 2048},
    "MixtralForCausalLM": {"intermediate_size": 1408},
    "Qwen3MoeForCausalLM": {"moe_intermediate_size": 352},
}


def flop_per_token(program, length):
    """On average over a prompt. Only its last token passes the last attention, or gets logits."""
    last = max(index for index, op in enumerate(program.ops) if isinstance(op, Attention))
    ops = program.ops[:last]
    attention = sum(
        2 * op.out.width * statistics.fmean(min(seen, op.window) for seen in range(1, length + 1))
        for op in ops
        if isinstance(op, Attention)
    )
    return 2 * (sum(map(num_read, ops)) + attention)


def open_family(name, model, layers):
    config = (
        SHAPE | FAMILIES[name] | {"architectures": [name], "num_hidden_layers": layers, "n_layer": layers}
    )
    with folder_with(config) as folder:
        return LLM(folder, tokenizer=model, load_format="dummy", **NO_DRAFTS), record_program(config)


def measure(llm, program):
    """GB/s on single, and GFLOP/s on prefill."""
    single, prefill = (
        workload.rate(drive_python(llm, workload.bodies(random.Random())))
        for workload in (WORKLOADS["single"], WORKLOADS["prefill"])
    )
    flop = flop_per_token(program, WORKLOADS["prefill"].tokens_in)
    return single * 2 * program.num_weights() / 1e9, prefill * flop / 1e9


def speed(model, repeats, layers):
    """Each family takes turns with Llama, so that the machine's drift falls on both alike."""
    (baseline, *others), rows = FAMILIES, []
    llama = open_family(baseline, model, layers)
    with llama[0]:
        for name in others:
            family = open_family(name, model, layers)
            with family[0]:
                runs = [(*measure(*family), *measure(*llama)) for _ in range(repeats)]
            single, prefill, llama_single, llama_prefill = medians(runs)
            shares = f"{single / llama_single:.0%}", f"{prefill / llama_prefill:.0%}"
            rows.append([name, single, shares[0], prefill, shares[1]])
    print_table(["By active weights", "single, GB/s", "Of Llama's", "prefill, GFLOP/s", "Of Llama's"], rows)


def write_weights(folder):
    """In bf16, a slab at a time. Return the bytes of its weights."""
    weights, header, size = program_of(folder).weights(), {}, 0
    for weight in weights:
        end = size + 2 * math.prod(weight.shape)
        header[weight.name] = {"dtype": "BF16", "shape": weight.shape, "data_offsets": [size, end]}
        size = end
    text = json.dumps(header).encode()
    with Path(folder, "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for weight in weights:
            file.writelines(rows.data for _, rows in read_slabs(RandomWeights(), weight, "bfloat16"))
    return size


def loading(model, repeats, layers):
    """The file has just been written, so it comes from the page cache."""
    rows = []
    with folder_with(LLAMA_1B | {"num_hidden_layers": layers}) as folder:
        size = write_weights(folder)
        for index in range(repeats):
            with serving(folder, {"tokenizer": model}) as server:
                seconds, peak = server.startup_seconds, server.peak_memory()
            rows.append([f"Run {index + 1}", f"{seconds:.1f}", peak / 2**20, f"{peak / size:.2f}"])
    title = f"Llama 3.2 1B's shape, {layers} layers, {size / 2**20:,.0f} MiB"
    print_table([title, "Launch to first token, s", "Peak, MiB", "Times the weights"], rows)


if __name__ == "__main__":
    click.option("--layers", default=16, show_default=True, type=click.IntRange(2))(
        command([speed, loading], __doc__)
    )()
