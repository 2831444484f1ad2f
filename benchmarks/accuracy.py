"""Logprob error against transformers in fp32, on real text. It needs the extra `test`.

With --gguf, llama.cpp is measured on the same tokens; that needs llama-cpp-python.
"""

from pathlib import Path

import click
import numpy as np
import torch
from checkpoints import MODEL
from harness import print_table
from scipy.special import log_softmax
from transformers import AutoModelForCausalLM
from workloads import from_file

from samebits import LLM

LENGTH = 512


def own_logits(llm):
    params = {"max_tokens": 1, "return_context_logits": True}
    return lambda tokens: llm.generate(tokens, params, use_tqdm=False).context_logits


def llama_cpp_logits(path):
    from llama_cpp import Llama

    peer = Llama(str(path), n_ctx=LENGTH, logits_all=True, verbose=False)

    def logits(tokens):
        peer.reset()
        peer.eval(tokens)
        return peer.scores

    return logits


def compare(logits, expected, tokens):
    found, expected = (
        log_softmax(np.float64(rows[: len(tokens) - 1]), axis=1) for rows in (logits, expected)
    )
    errors = np.abs(found - expected)[np.arange(len(found)), tokens[1:]]
    divergence = (np.exp(expected) * (expected - found)).sum(1)
    return errors.mean(), divergence.mean(), (found.argmax(1) == expected.argmax(1)).mean()


@click.command(help=__doc__)
@click.option("--model", default=MODEL, show_default=True)
@click.option("--data", type=Path, required=True, help="A JSONL file of texts.")
@click.option("--gguf", type=Path, help="The same model, for llama.cpp.")
@click.option("--windows", default=16, show_default=True, help=f"Of {LENGTH} tokens each.")
def main(model, data, gguf, windows):
    oracle = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).requires_grad_(False)
    with LLM(model) as plain, LLM(model, quantization="int8") as quantized:
        engines = {"bfloat16": own_logits(plain), "int8": own_logits(quantized)}
        engines |= {gguf.name: llama_cpp_logits(gguf)} if gguf else {}
        text, results = plain.tokenizer.encode("\n\n".join(from_file(data).texts[:500])), []
        for start in range(0, min(windows * LENGTH, len(text) - LENGTH), LENGTH):
            tokens = text[start : start + LENGTH]
            expected = oracle(torch.tensor([tokens])).logits[0].numpy()
            results.append([compare(logits(tokens), expected, tokens) for logits in engines.values()])
    rows = [
        [name, f"{error:.4f}", f"{divergence:.5f}", f"{same:.1%}"]
        for name, (error, divergence, same) in zip(engines, np.mean(results, 0), strict=True)
    ]
    print_table([f"{len(results) * LENGTH:,} tokens", "Mean error", "KL divergence", "Same best token"], rows)


if __name__ == "__main__":
    main()
