"""aiperf and guidellm, which `make test-load` installs, in a network namespace that has loopback alone."""

import json
import os
from pathlib import Path

import pytest
from live_servers import serving
from manual.pages import runs
from manual.shell import at, own_shell, swap
from support import MODEL

COUNT = 8  # Requests, in place of 64.


@pytest.fixture
def load(model, small_model, tmp_path):
    """Runs a tool against a small random model. With no network, the tokenizer comes from a folder."""

    def load(command, report):
        shell = own_shell(tmp_path).activate(Path(os.environ["LOAD_TOOLS"]).resolve())
        shell.variables.pop("HF_HUB_OFFLINE")  # With it, aiperf takes a folder for a hub id.
        with serving(small_model) as server:
            shell.run(at(server, swap(swap(command, "64", COUNT), MODEL, model)))
            assert server.metric("generation_tokens_total") == COUNT * 128
        (path,) = tmp_path.rglob(report)
        return json.loads(path.read_text())

    return load


@runs(command="sh: aiperf .*")
def test_aiperf(load, command):
    report = load(command, "profile_export_aiperf.json")
    assert (report["request_count"]["avg"], report["error_summary"]) == (COUNT, [])


@runs(command="sh: guidellm .*")
def test_guidellm(load, command):
    metrics = load(command, "benchmarks.json")["benchmarks"][0]["metrics"]
    assert metrics["request_totals"] == {"successful": COUNT, "errored": 0, "incomplete": 0, "total": COUNT}
    assert metrics["output_token_count"]["successful"]["mean"] == 128
