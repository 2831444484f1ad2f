"""What the GPU benchmark compares with: the card's limits, a compiled PyTorch step, and transformers."""

import time

import torch
import torch.nn.functional as F
from triton.testing import do_bench

BF16 = {"device": "cuda", "dtype": torch.bfloat16}


def bytes_a_second():
    """Of a large copy, counting what is read and what is written."""
    source = torch.randn(2**30, **BF16)
    target = torch.empty_like(source)
    return 2 * source.nbytes / do_bench(lambda: target.copy_(source), return_mode="median") * 1000


def flop_a_second():
    left, right = torch.randn(2, 8192, 8192, **BF16)
    return 2 * 8192**3 / do_bench(lambda: left @ right.T, return_mode="median") * 1000


def _norm(x, gains):
    return (x.float() * torch.rsqrt(x.float().square().mean(-1, keepdim=True) + 1e-5)).to(x.dtype) * gains


def _rotate(x, cosines, sines):
    low, high = x.chunk(2, -1)
    return torch.cat([low * cosines - high * sines, high * cosines + low * sines], -1)


def _layer(x, keys, values, angles, last, gains, qkv, output, gate_up, down):
    """Query heads that share keys are passed as rows, which is the quickest way through SDPA."""
    batch, num_kv, _, size = keys.shape
    heads = F.linear(_norm(x, gains[0]), qkv).view(batch, -1, size)
    query, key, value = heads.split([heads.shape[1] - 2 * num_kv, num_kv, num_kv], 1)
    keys[:, :, last], values[:, :, last] = _rotate(key, *angles)[:, :, None], value[:, :, None]
    query = _rotate(query, *angles).view(batch, num_kv, -1, size)
    x = x + F.linear(F.scaled_dot_product_attention(query, keys, values).reshape(batch, -1), output)
    gate, up = F.linear(_norm(x, gains[1]), gate_up).chunk(2, -1)
    return x + F.linear(F.silu(gate) * up, down)


def compiled_step_seconds(config, batches, context):
    """One greedy step of `torch.compile`d layers on cuBLAS and SDPA, over dense KV, as a CUDA graph."""
    hidden, inner, num_kv = config["hidden_size"], config["intermediate_size"], config["num_key_value_heads"]
    size = hidden // config["num_attention_heads"]
    shapes = [(hidden + 2 * num_kv * size, hidden), (hidden, hidden), (2 * inner, hidden), (hidden, inner)]
    layers = [
        [torch.ones(2, hidden, **BF16), *(torch.randn(shape, **BF16) * 0.018 for shape in shapes)]
        for _ in range(config["num_hidden_layers"])
    ]
    table, angles = (
        torch.randn(config["vocab_size"], hidden, **BF16) * 0.018,
        torch.rand(2, size // 2, **BF16),
    )
    layer, last = torch.compile(_layer, dynamic=False), torch.tensor([context - 1], device="cuda")

    def step(tokens, caches):
        x = table[tokens]
        for weights, cache in zip(layers, caches, strict=True):
            x = layer(x, *cache, angles, last, *weights)
        tokens.copy_(F.linear(F.rms_norm(x, [hidden]), table).argmax(-1))

    for batch in batches:
        caches = [[torch.randn(batch, num_kv, context, size, **BF16) for _ in "kv"] for _ in layers]
        tokens, graph = torch.arange(batch, device="cuda"), torch.cuda.CUDAGraph()
        step(tokens, caches)
        with torch.cuda.graph(graph):
            step(tokens, caches)
        yield do_bench(graph.replay, rep=500, return_mode="median") / 1000


def generate_seconds(config, shapes):
    """For each (requests, tokens in, tokens out), the time that transformers' `generate` takes."""
    import transformers

    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.LlamaConfig(**config), dtype=torch.bfloat16
        )
    for count, prompt, new in shapes:
        tokens = torch.randint(config["vocab_size"], (count, prompt), device="cuda")
        for length in (min(new, 2), new):
            start = time.perf_counter()
            model.generate(tokens, max_new_tokens=length, do_sample=False, eos_token_id=None).cpu()
        yield time.perf_counter() - start
