"""Beams against samples, the memory of scoring, and the gains of drafting."""

import random
from dataclasses import replace
from pathlib import Path

import click
from checkpoints import LARGER
from harness import command, drive, medians, print_table
from servers import serving
from workloads import Workload, from_file

from samebits import LLM

NGRAM = {"decoding_type": "NGram"}
rng = random.Random()


def beams(model, repeats, **_):
    samples = Workload(1, 1000, 64, {"n": 4, "temperature": 1})
    kinds = {"n 4": samples, "Width 4": replace(samples, options=samples.options | {"use_beam_search": True})}
    rows = []
    with serving(model, {}) as server:
        for shape in ({}, {"num_requests": 4, "tokens_in": 128}):
            laps = [
                [drive(server.url, replace(kind, **shape).bodies(rng)).seconds for kind in kinds.values()]
                for _ in range(repeats)
            ]
            plain, search = (1000 * seconds for seconds in medians(laps))
            shown = replace(samples, **shape)
            rows.append(
                [f"{shown.num_requests} x {shown.tokens_in:,}/64", plain, search, f"{search / plain:.2f}"]
            )
    print_table(["Milliseconds", *kinds, "Ratio"], rows)


def scoring_memory(model, **_):
    with serving(model, {}) as server:
        before = server.process.memory_info().rss
        drive(server.url, Workload(16, 8000, 1, {"echo": True, "logprobs": 5}).bodies(rng))
        peak = server.peak_memory()
        kv = server.metric("kv_cache_cached_blocks") * server.metric("kv_cache_block_bytes")
    print(f"16 x 8,000 scored tokens add {(peak - before - kv) / 2**20:.0f} MiB beyond their KV.\n")


def compare(model, configs, texts, batch, temperature):
    """Engines take turns on the same prompts and seeds, and so write the very same tokens."""
    engines = {
        name: LLM(model, speculative_config=config) for name, config in ({"Off": None} | configs).items()
    }
    seconds, counts = dict.fromkeys(engines, 0.0), {}
    for start in range(0, len(texts) - batch + 1, batch):
        chats = [[{"role": "user", "content": text}] for text in texts[start : start + batch]]
        for name, llm in rng.sample(list(engines.items()), len(engines)):
            results = llm.chat(
                chats,
                {"max_tokens": 128, "temperature": temperature, "seed": start},
                False,
                cache_salt=str(start),
            )
            seconds[name] += max(result.timings.finished for result in results)
            counts[name] = llm.get_stats()[-1]["totals"]
    for llm in engines.values():
        llm.shutdown()
    return [
        [
            name,
            f"{seconds['Off'] / seconds[name]:.2f}",
            f"{counts[name]['accepted_tokens'] / max(1, counts[name]['drafted_tokens']):.0%}",
        ]
        for name in configs
    ]


def drafting(model, questions, passages, limit, **_):
    if not (questions and passages):
        raise click.UsageError("drafting needs --questions and --passages")
    asked = from_file(questions).texts
    copied = [f"Fix the punctuation of this text:\n\n{text}" for text in from_file(passages).texts[:30]]
    some = asked[:: max(1, len(asked) // limit)]
    both = {"NGram": NGRAM, "Draft_Target": {"decoding_type": "Draft_Target", "speculative_model": model}}
    runs = {
        "Questions, temperature 1": (model, {"NGram": NGRAM}, some, 1, 1),
        "Questions, temperature 1, batch 32": (model, {"NGram": NGRAM}, asked * 4, 32, 1),
        "Questions, greedy": (model, {"NGram": NGRAM}, some, 1, 0),
        "Passages, greedy": (model, {"NGram": NGRAM}, copied[:limit], 1, 0),
        "Questions, greedy, 360M": (LARGER, both, some, 1, 0),
        "Passages, greedy, 360M": (LARGER, both, copied[:limit], 1, 0),
    }
    rows = [[name, *row] for name, run in runs.items() for row in compare(*run)]
    print_table(["Prompts", "Proposer", "Speed-up", "Accepted"], rows)


if __name__ == "__main__":
    main = command([beams, scoring_memory, drafting], __doc__)
    main.params += [
        click.Option(["--questions"], type=Path, help="MT-Bench's question.jsonl."),
        click.Option(["--passages"], type=Path, help="LAMBADA's test split, as JSONL."),
        click.Option(["--limit"], default=80, show_default=True, help="Prompts of each kind for one stream."),
    ]
    main()
