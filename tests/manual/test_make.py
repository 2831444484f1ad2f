"""The make targets, cut short by their own flags. Benchmarks get a small random model."""

import json
import re

import pytest
from manual.pages import ROOT, runs
from manual.shell import at, swap, with_args
from support import PROSE

PASSAGE = " ".join(PROSE.split()[:50])  # Twelve of these exceed the accuracy suite's window of 512 tokens.
TEXTS = "".join(json.dumps({"prompt": f"{number}. {PASSAGE}"}) + "\n" for number in range(12))
# Flags that leave one short part of a suite, and a heading that it prints.
SUITES = {
    "wide": ("--part int8 --repeats 1", "| int8 | Ratio |"),
    "accuracy": ("--data prompts.jsonl --windows 1", "| 512 tokens | Mean error |"),
    "families": ("--part loading --layers 2 --repeats 1", "| Times the weights |"),
    "training": ("--part stages --repeats 1", "| Two stages |"),
    "pressure": ("--part preemption --repeats 1", "| Preemptions |"),
    "decoding": ("--part beams --repeats 1", "| Width 4 |"),
    "cores": ("--part given", "| On 64 cores |"),
    "evaluation": ("--data prompts.jsonl --questions 2", "| hf |"),
    "growth": ("--part tenfold --repeats 1", "| Spaces in a row |"),
    "cluster": ("--part transfer --repeats 1", "| Moved, ms |"),
}


@runs(command=r"sh: make (lint|test(-\w+)?)")
def test_ci_runs_it(command):
    invocations = re.findall(r"^make (.*)", (ROOT / ".ci/run").read_text(), re.M)
    assert command.removeprefix("make ") in " ".join(invocations).split()


@runs(command="sh: make sim")
def test_sim(clone, command):
    assert "20 seeds are clean" in clone.run(with_args(command, "--count 20"))


@runs(command="sh: make docs")
def test_docs(clone, command):
    page = (clone.folder / "docs/metrics.md").read_text()
    clone.write("docs/metrics.md", swap(page, "| gauge |", "| stale |"))
    clone.run(command)
    assert (clone.folder / "docs/metrics.md").read_text() == page


@runs(command='sh: make soak ARGS="--minutes 30 --seed 0 --log soak.log"', plain="sh: make soak")
def test_soak(clone, command, plain):
    """One run stands for both, since those flags are the defaults but for the log."""
    assert "Seed 0: 0 failures" in clone.run(with_args(command, "--minutes 0.05 --round_size 40"))
    assert "Serving" in (clone.folder / "soak.log").read_text()


def bench(clone, command, model):
    """The workloads that get a rate, and the whole output."""
    output = clone.run(with_args(f"{command} MODEL={model}", "--workload single --repeats 1"))
    return re.findall(r"^\| (\w+) \| [\d,]+ \|", output, re.M), output


@pytest.mark.bench
@runs(command="sh: make bench", once='sh: make bench ARGS="--repeats 1"')
def test_bench(clone, small_model, command, once):
    """One run stands for both, since it is cut to one repeat."""
    workloads, output = bench(clone, command, small_model)
    assert workloads == ["single"]
    assert "Launch to first token" in output


@pytest.mark.bench
@runs(command='sh: make bench ARGS="--peer vllm=.* --data prompts.jsonl"')
def test_bench_beside_a_peer(clone, small_model, small_server, command):
    """The peer is another samebits."""
    clone.write("prompts.jsonl", TEXTS)
    workloads, output = bench(clone, at(small_server, command), small_model)
    assert workloads == ["single", "prompts"]
    assert "| vllm |" in output
    assert small_server.metric("generation_tokens_total") >= 5 * 128


@pytest.mark.bench
@runs(command=f"sh: make bench SUITE=({'|'.join(SUITES)})")
def test_a_suite(clone, small_model, command):
    clone.write("prompts.jsonl", TEXTS)
    flags, heading = SUITES[command.partition("=")[2]]
    assert heading in clone.run(with_args(f"{command} MODEL={small_model}", flags))
