"""What a weight update costs, and what pipeline stages cost and save."""

import random
import threading
import time
from functools import partial

import psutil
from harness import NO_DRAFTS, command, drive_python, gaps, medians, print_table, take_turns
from workloads import TOKEN_IDS, WORKLOADS

from samebits import LLM
from samebits.models.files import ModelFiles

rng = random.Random()
ENDLESS = {"max_tokens": 2000, "ignore_eos": True, "detokenize": False}


def longest_gap(llm, folder, prompt, n):
    """Between a stream's tokens, around an update. Also how long the call takes."""
    stream, times = llm.generate_async(prompt, ENDLESS | {"n": n, "temperature": 1}, streaming=True), []
    reader = threading.Thread(target=lambda: times.extend(time.perf_counter() for _ in stream))
    reader.start()
    while len(times) < 2 * n:
        time.sleep(0.001)
    start = time.perf_counter()
    llm.update_weights(folder)
    seconds = time.perf_counter() - start
    while (
        not stream.outputs[-1].weight_versions or stream.outputs[-1].weight_versions[-1] != llm.weight_version
    ):
        time.sleep(0.001)
    stream.abort()
    reader.join()
    generated = sum(output.weight_versions.index(llm.weight_version) for output in stream.outputs)
    return max(gap for _, gap in gaps(times)), seconds, generated


def pause(model, repeats):
    folder, rows = ModelFiles(model).folder, []
    with LLM(model, **NO_DRAFTS) as llm:
        for length, n in ((1, 1), (2000, 8)):
            laps = []
            for _ in range(repeats):
                prompt = rng.choices(TOKEN_IDS, k=length)
                before = llm._engine.stats.latest.totals.recomputed_tokens
                gap, seconds, generated = longest_gap(llm, folder, prompt, n)
                recomputed = llm._engine.stats.latest.totals.recomputed_tokens - before
                body = {"prompt": rng.choices(TOKEN_IDS, k=length + generated), "max_tokens": 1}
                laps.append(
                    [1000 * seconds, 1000 * gap, 1000 * drive_python(llm, [body]).seconds, recomputed]
                )
            rows.append([f"{n} x {length:,} tokens", *map(float, medians(laps))])
    print_table(["Running", "The call, ms", "Longest gap, ms", "Prefill of as much, ms", "Recomputed"], rows)


def memory(model, repeats):
    folder, process, samples = ModelFiles(model).folder, psutil.Process(), []
    with LLM(model, **NO_DRAFTS) as llm:
        updates = threading.Thread(target=lambda: [llm.update_weights(folder) for _ in range(100)])
        llm.generate([100], use_tqdm=False)
        before = process.memory_info().rss
        updates.start()
        while updates.is_alive():
            samples.append(process.memory_info().rss)
            time.sleep(0.005)
        llm.generate([100], use_tqdm=False)
        sizes = [size / 2**20 for size in (before, max(samples), process.memory_info().rss)]
    print_table(["Resident, MiB", "Before", "Peak", "After"], [["100 updates", *sizes]])


def stages(model, repeats):
    workload = WORKLOADS["batch"]
    with LLM(model, **NO_DRAFTS) as whole, LLM(model, pipeline_parallel_size=2, **NO_DRAFTS) as staged:
        sizes = [child.memory_info().rss / 2**20 for child in psutil.Process().children()]
        runs = {llm: (workload, partial(drive_python, llm)) for llm in (whole, staged)}
        one, two = take_turns(runs, repeats).values()
    print_table(["Tokens/s", "One process", "Two stages", "Ratio"], [["batch", one, two, f"{two / one:.2f}"]])
    print("Resident in each stage, before any KV: " + " and ".join(f"{size:.0f} MiB" for size in sizes))


if __name__ == "__main__":
    command([pause, memory, stages], __doc__)()
