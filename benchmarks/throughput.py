"""Tokens a second through HTTP and Python, beside any running peers; then start-up, memory and idle CPU."""

import os
import random
import tempfile
import time
from functools import partial
from pathlib import Path

import click
from checkpoints import MODEL, program_of
from harness import NO_DRAFTS, drive, drive_python, print_table, take_turns
from limits import Ceilings, least_seconds
from servers import serving
from workloads import PRESSURE, TIGHT_POOL, WORKLOADS, Workload, from_file

from samebits import LLM, SamebitsError

NAMES = [*WORKLOADS, "pressure"]


def measure(model, settings, workloads, peers, repeats):
    """A row for each workload. The ceilings are measured next to it, since the bandwidth drifts."""
    with serving(model, settings) as server, LLM(model, **NO_DRAFTS | settings) as llm:
        engines = {"HTTP": partial(drive, server.url), "Python": partial(drive_python, llm)} | peers
        for name, workload in workloads.items():
            rates = take_turns({engine: (workload, send) for engine, send in engines.items()}, repeats)
            ratio = [f"{rates['HTTP'] / max(rates[peer] for peer in peers):.2f}"] if peers else []
            yield [name, *rates.values(), *ratio, *against_limit(model, workload, rates["HTTP"])]
        if not settings:
            report_costs(model, server)


def against_limit(model, workload, rate):
    if workload.texts:
        return [""] * 3
    ceilings = Ceilings.measure()
    seconds = least_seconds(workload, program_of(model), ceilings, 2 if workload is PRESSURE else 1)
    limit = (
        workload.num_credited(sum(len(body["prompt"]) for body in workload.bodies(random.Random()))) / seconds
    )
    return [limit, f"{rate / limit:.0%}", str(ceilings)]


def report_costs(model, server):
    blocks, memory = server.metric("kv_cache_cached_blocks"), server.process.memory_info().rss
    time.sleep(1)
    before = sum(server.process.cpu_times()[:2])
    time.sleep(3)
    idle = (sum(server.process.cpu_times()[:2]) - before) / 3
    print(f"Resident: {memory / 2**20:.0f} MiB, with {blocks:.0f} KV blocks cached. Idle CPU: {idle:.1%}.")
    with tempfile.TemporaryDirectory() as empty:
        for label in ("compiling", "compiled"):
            with serving(model, {}, os.environ | {"SAMEBITS_CACHE_DIR": empty}) as fresh:
                memory = fresh.process.memory_info().rss / 2**20
                print(f"Launch to first token, {label}: {fresh.startup_seconds:.1f} s, {memory:.0f} MiB.")
    with serving(model, {}, is_untouched=True) as fresh:
        bodies = Workload(10, 5, 1).bodies(random.Random())
        first, *_, tenth = (1000 * drive(fresh.url, [body]).seconds for body in bodies)
    print(f"Once ready, the first request takes {first:.0f} ms and the tenth {tenth:.0f}.")


@click.command(help=__doc__)
@click.option("--model", default=MODEL, show_default=True)
@click.option(
    "--peer", "peers", multiple=True, metavar="NAME=URL", help="A running server of the same model."
)
@click.option("--data", multiple=True, type=Path, help="A JSONL file of texts, run as one more workload.")
@click.option("--workload", "names", multiple=True, type=click.Choice(NAMES), default=NAMES)
@click.option("--repeats", default=3, show_default=True)
def main(model, peers, data, names, repeats):
    workloads = {name: WORKLOADS[name] for name in names if name in WORKLOADS}
    workloads |= {path.stem: from_file(path) for path in data}
    others = {name: partial(drive, url) for name, _, url in (peer.partition("=") for peer in peers)}
    header = ["Tokens/s", "HTTP", "Python", *others, *["HTTP / best peer"] * bool(others)]
    rows = list(measure(model, {}, workloads, others, repeats))
    if "pressure" in names and not others:  # Their pools cannot be set from here.
        rows += measure(model, {"kv_cache_config": TIGHT_POOL}, {"pressure": PRESSURE}, {}, repeats)
    print_table([*header, "Limit", "HTTP's share", "Ceilings"], rows)


if __name__ == "__main__":
    try:
        main()
    except SamebitsError as error:
        raise SystemExit(error) from None
