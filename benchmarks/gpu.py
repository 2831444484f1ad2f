"""The CUDA back end beside the card's limits, a compiled PyTorch step and transformers. No download."""

import random
import statistics
import time
from functools import partial

import click
import gpu_peers
import torch
from checkpoints import LLAMA_1B, folder_with
from harness import NO_DRAFTS, drive, drive_python, print_table, take_turns
from servers import serving
from workloads import Workload

from samebits import LLM
from samebits.models import record_program

LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14_336, "num_hidden_layers": 32}
SHAPES = {"1b": LLAMA_1B, "8b": LLAMA_1B | LLAMA_8B | {"tie_word_embeddings": False}}
IDS_ONLY = {"detokenize": False}
WORKLOADS = {
    "single": Workload(1, 128, 128, IDS_ONLY),
    "batch": Workload(32, 128, 128, IDS_ONLY),
    "full": Workload(2048, 128, 128, IDS_ONLY),
    "prefill": Workload(32, 1024, 1, IDS_ONLY),
    # With "full", these are lengths for which TensorRT-LLM publishes its throughput.
    "1000/1000": Workload(256, 1000, 1000, IDS_ONLY),
    "2048/128": Workload(256, 2048, 128, IDS_ONLY),
}
BATCHES, CONTEXT = (1, 32, 256), 192
SETTINGS = {"device": "cuda", "load_format": "dummy", "skip_tokenizer_init": True} | NO_DRAFTS


def rates(send, repeats):
    send(Workload(2, 8, 2, IDS_ONLY).bodies(random.Random()))
    return take_turns({name: (workload, send) for name, workload in WORKLOADS.items()}, repeats)


def transformers_rates(config):
    # Each is one batch, which has to fit in memory.
    workloads = WORKLOADS | {"full": Workload(1024, 128, 128)}
    workloads |= {"1000/1000": Workload(64, 1000, 1000), "2048/128": Workload(64, 2048, 128)}
    shapes = [(each.num_requests, each.tokens_in, each.tokens_out) for each in workloads.values()]
    times = gpu_peers.generate_seconds(config, shapes)
    return {
        name: each.num_credited(each.num_requests * each.tokens_in) / seconds
        for (name, each), seconds in zip(workloads.items(), times, strict=True)
    }


def step_seconds(llm, batch):
    """A whole step of the engine, scheduling and sampling included, at a mean context of CONTEXT."""
    llm.get_stats()
    drive_python(llm, Workload(batch, CONTEXT - 32, 64, IDS_ONLY).bodies(random.Random()))
    steps = [step["iterLatencyMS"] for step in llm.get_stats() if step["numScheduledTokens"] == batch]
    return statistics.median(steps) / 1000


def report(name, limits, peers, repeats):
    config, columns = SHAPES[name], {}
    with folder_with(config) as folder:
        start = time.perf_counter()
        with LLM(folder, **SETTINGS) as llm:
            print(f"{name}: ready in {time.perf_counter() - start:.1f} s")
            steps = [step_seconds(llm, batch) for batch in BATCHES]
            columns["Python"] = ours = rates(partial(drive_python, llm), repeats)
        if "http" in peers:
            with serving(folder, SETTINGS) as server:
                columns["HTTP"] = rates(partial(drive, server.url), repeats)
    if "transformers" in peers:
        columns["transformers"] = transformers_rates(config)
    print_table(["Tokens/s", *columns], [[key, *(row[key] for row in columns.values())] for key in WORKLOADS])

    program, head = record_program(config), config["vocab_size"] * config["hidden_size"]
    attention = 4 * config["num_hidden_layers"] * config["hidden_size"] * WORKLOADS["prefill"].tokens_in / 2
    bandwidth = ours["single"] * 2 * program.num_weights() / limits[0]
    compute = ours["prefill"] * (2 * (program.num_weights() - head) + attention) / limits[1]
    print(f"One stream: {bandwidth:.0%} of the bandwidth. Prefill: {compute:.0%} of the matmul peak.\n")
    rows = [[str(batch), f"{1000 * step:.2f}"] for batch, step in zip(BATCHES, steps, strict=True)]
    if "compiled" in peers:
        others = gpu_peers.compiled_step_seconds(config, BATCHES, CONTEXT)
        for row, step, other in zip(rows, steps, others, strict=True):
            row += [f"{1000 * other:.2f}", f"{step / other:.2f}"]
    print_table(["Batch", "Step, ms", "cuBLAS + SDPA", "Ratio"][: len(rows[0])], rows)
    torch.cuda.empty_cache()


PEERS = ["http", "transformers", "compiled"]


@click.command(help=__doc__)
@click.option("--shape", "names", multiple=True, type=click.Choice(SHAPES), default=list(SHAPES))
@click.option("--without", multiple=True, type=click.Choice(PEERS))
@click.option("--repeats", default=3, show_default=True)
def main(names, without, repeats):
    limits = gpu_peers.bytes_a_second(), gpu_peers.flop_a_second()
    print(f"{torch.cuda.get_device_name()}: {limits[0] / 1e12:.2f} TB/s, {limits[1] / 1e12:.0f} TFLOP/s\n")
    for name in names:
        report(name, limits, set(PEERS) - set(without), repeats)


if __name__ == "__main__":
    main()
