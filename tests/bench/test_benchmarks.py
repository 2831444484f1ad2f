"""The scripts in benchmarks/, as far as they can be checked without measuring."""

import random
import subprocess
import sys
from pathlib import Path

import pytest
from live_servers import serving

from benchmarks.workloads import Workload, from_file
from samebits import LLM, RequestError, StartupError
from samebits.bench.client import Endpoint
from samebits.bench.driver import Load, play_http
from samebits.bench.offline import play_python


def test_rates_rest_on_checked_token_counts(small_model):
    workloads = [Workload(3, 10, 4, {"n": 2, "stream": True}), Workload(2, 50, 1), Workload(1, 60, 9)]
    with serving(small_model, max_seq_len=64) as server:
        endpoint = Endpoint(f"{server.url}/v1")
        runs = [play_http(endpoint, Load(workload.bodies(random.Random(0)))) for workload in workloads]
        with pytest.raises(RequestError, match="400"):
            play_http(endpoint, Load([{"prompt": []}]))
    assert workloads[0].rate(runs[0]) == 24 / runs[0].seconds
    assert workloads[1].rate(runs[1]) == 100 / runs[1].seconds
    with pytest.raises(RequestError, match="4 tokens, not 9"):
        workloads[2].rate(runs[2])


def test_a_workload_through_python(small_model):
    workload = Workload(2, 10, 3, {"n": 2, "stream": True, "echo": True, "logprobs": 1})
    with LLM(small_model) as llm:
        run = play_python(llm, Load(workload.bodies(random.Random(0))))
    assert workload.rate(run) == 12 / run.seconds


def test_every_script_finds_what_it_imports():
    folder = Path(__file__).parents[2] / "benchmarks"
    # These need a GPU, or the compiler's environment.
    names = {path.stem for path in folder.glob("*.py")} - {"gpu", "gpu_peers", "ceilings"}
    subprocess.run([sys.executable, "-c", f"import {', '.join(names)}"], cwd=folder, check=True)


def test_a_data_file(tmp_path):
    path = tmp_path / "data.jsonl"
    path.write_text('{"prompt": "a"}\r\n\r\n{"text": "b\u2028"}\r\n{"turns": ["c", "d"]}', "utf-8-sig")
    assert from_file(path).texts == ("a", "b\u2028", "c")
    path.write_text('{"prompt": "a"}\n{"question": "b"}')
    with pytest.raises(StartupError, match="line 2"):
        from_file(path)
