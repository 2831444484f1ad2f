"""What the benchmarks share: sending a load, and printing its figures."""

import itertools
import random
import statistics

import click
from checkpoints import MODEL

from samebits.bench.client import Endpoint
from samebits.bench.driver import Load, play_http
from samebits.bench.offline import play_python

# A small model loops on random prompts, which would flatter drafting.
NO_DRAFTS = {"speculative_config": None}
# With text, a token that ends inside a character waits for the next, which would count as a gap.
STREAMED = {"stream": True, "detokenize": False}


def drive(url, bodies, delays=()):
    """Each body is sent after its delay in seconds, or at once. Any failure is raised."""
    return play_http(Endpoint(url), Load(bodies, delays))


def drive_python(llm, bodies):
    return play_python(llm, Load(bodies))


def medians(laps):
    """Of each column."""
    return [statistics.median(column) for column in zip(*laps, strict=True)]


def gaps(times):
    """When each ended, and how long it was."""
    return [(after, after - before) for before, after in itertools.pairwise(times)]


def take_turns(runs, repeats):
    """The median rate of each (workload, send). In turns, so that the machine's drift falls on all."""
    rng = random.Random()
    laps = [
        [workload.rate(send(workload.bodies(rng))) for workload, send in runs.values()]
        for _ in range(repeats)
    ]
    return dict(zip(runs, medians(laps), strict=True))


def print_table(header, rows):
    for row in (header, ["---"] + ["--:"] * (len(header) - 1), *rows):
        print("| " + " | ".join(f"{cell:,.0f}" if isinstance(cell, float) else cell for cell in row) + " |")
    print(flush=True)


def command(parts, description):
    """A command that runs some or all of a suite's parts."""
    by_name = {part.__name__: part for part in parts}

    @click.command(help=description)
    @click.option("--model", default=MODEL, show_default=True)
    @click.option("--part", "names", multiple=True, type=click.Choice(by_name), default=list(by_name))
    @click.option("--repeats", default=3, show_default=True)
    def run(names, **options):
        for name in names:
            by_name[name](**options)

    return run
