import itertools
import json
import random
import re
import signal
import statistics
import subprocess
import sys

import pytest
from audit.mock_server import mocking
from live_servers import serving
from support import COMMAND, MESSAGES, eventually, one_line, samebits

from samebits import RequestError, StartupError
from samebits.bench.client import Endpoint, Piece, Response
from samebits.bench.datasets import read_dataset
from samebits.bench.driver import Load, Reply, Run, play_http
from samebits.bench.summary import summarize
from samebits.bench.traffic import arrivals

pytestmark = pytest.mark.usefixtures("single_threaded")

SMALL = ("--num_requests", 6, "--input_mean", 20, "--output_mean", 5)


def figures(*arguments):
    process = samebits("bench", *arguments, "--json")
    assert (process.returncode, process.stderr) == (0, "")
    return json.loads(process.stdout)


def drive(url, bodies, delays=()):
    return play_http(Endpoint(url), Load(bodies, delays))


def counts(report):
    return [report[name] for name in ("requests", "input_tokens", "output_tokens")]


@pytest.fixture(scope="module")
def ours(small_model):
    with serving(small_model, key="right") as server:
        yield server


def test_a_model_and_a_server_get_the_same_load(small_model, ours, tmp_path):
    load = (*SMALL, "--input_stdev", 8, "--output_stdev", 2, "--seed", 1, "--concurrency", 2)
    offline = figures(small_model, *load, "--max-num-tokens", 16, "--plot", tmp_path / "run.png")
    served = figures(f"{ours.url}/v1", *load, "--api_key", "right")
    assert counts(offline) == counts(served) != [6, 120, 30]
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")
    for report in (offline, served):
        assert report["per_second"]["output_tokens"] == report["output_tokens"] / report["seconds"]
        times = report["milliseconds"]
        assert 0 < times["first_token"]["p50"] <= times["first_token"]["max"] <= times["whole_request"]["max"]
        assert times["between_tokens"]


def test_ctrl_c_keeps_the_figures_of_the_requests_that_ended(ours):
    load = ("--num_requests", "9999", "--concurrency", "1", "--output_mean", "50", "--json")
    command = [*COMMAND, "bench", ours.url, "--api_key", "right", *load]
    before = ours.metric("generation_tokens_total")
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        eventually(lambda: ours.metric("generation_tokens_total") > before + 200)
        process.send_signal(signal.SIGINT)
        output, errors = process.communicate()
    num_ended, _, num_tokens = counts(json.loads(output))
    assert (process.returncode, num_tokens) == (130, 50 * num_ended)
    assert errors == f"samebits: interrupted after {num_ended} of 9999 requests\n"


def test_answers_that_the_context_cuts_short_are_pointed_out(small_model):
    process = samebits("bench", small_model, *SMALL, "--max_seq_len", 22)
    assert (process.returncode, process.stderr.count("6 answers ended early")) == (0, 1)


@pytest.mark.parametrize("rest", ["", "/", "/v1/", "/v1/completions", "/v1/chat/completions"])
def test_a_url_may_name_a_route(rest):
    assert Endpoint(f"http://host/base{rest}").root == "http://host/base"


def test_a_data_set_of_every_form(small_model, ours, tmp_path):
    rows = [
        {"task_id": 0, "input_ids": [5, 6, 7], "output_tokens": 2},
        {"prompt": "Hi"},
        {"messages": MESSAGES},
    ]
    (tmp_path / "d.jsonl").write_text("\n".join(map(json.dumps, rows)))
    load = (
        "--dataset",
        tmp_path / "d.jsonl",
        "--output_mean",
        3,
        "--num_requests",
        4,
        "--extra_body",
        '{"n": 2}',
    )
    offline, served = figures(small_model, *load), figures(ours.url, *load, "--api_key", "right")
    assert counts(offline) == counts(served)
    assert (served["requests"], served["output_tokens"]) == (4, 2 * (2 + 3 + 3 + 2))


def test_concurrency_is_reached_and_not_passed():
    with mocking(company=3) as mock:
        process = samebits(
            "bench", mock.url, *SMALL, "--concurrency", 3, "--no_ignore_eos", "--model", "other"
        )
    assert mock.most_open == 3
    assert {(call.body["model"], "ignore_eos" in call.body) for call in mock.calls} == {("other", False)}
    assert re.search(r"^Output tokens +30 +[\d,.]+$", process.stdout, re.M)
    assert re.search(r"^Between tokens( +[\d,.]+){5}$", process.stdout, re.M)


def test_requests_wait_for_their_time():
    due = arrivals(20_000, 50, random.Random(0))
    gaps = [b - a for a, b in itertools.pairwise(due)]
    assert (statistics.mean(gaps), statistics.stdev(gaps)) == pytest.approx((0.02, 0.02), rel=0.05)
    with mocking() as mock:
        late, early = drive(mock.url, [{"prompt": "a", "max_tokens": 1}] * 2, [0.3, 0]).replies
        paced = figures(mock.url, *SMALL, "--num_requests", 30, "--request_rate", 20, "--seed", 0)
    assert early.sent_at < late.sent_at >= 0.29
    assert paced["seconds"] > 0.8


def test_failures_are_counted_and_left_out(tmp_path):
    def fault(call, _):
        return (429, {"error": "full\x1b[2J"}) if call.body["prompt"] == "b" else None

    (tmp_path / "d.jsonl").write_text('{"prompt": "a"}\n{"prompt": "b"}')
    with mocking(fault=fault) as mock:
        process = samebits(
            "bench", mock.url, "--dataset", tmp_path / "d.jsonl", "--json", "--plot", tmp_path / "p.svg"
        )
    report = json.loads(process.stdout)
    assert (process.returncode, report["failed_requests"], counts(report)) == (1, 1, [1, 1, 128])
    assert re.fullmatch(
        r"samebits: 1 of 2 requests failed, first number 2: .* 429: full\\x1b\[2J\n", process.stderr
    )
    assert "failed" in (tmp_path / "p.svg").read_text()


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ([], 1, "give --api_key"),
        (["--api_key", "right", "--extra_body", '{"tempurature": 1}'], 1, "did you mean temperature"),
        (["--max_num_tokens", 8], 2, "--max_num_tokens sets up an engine"),
        (["--dataset", "d.jsonl", "--input_mean", 8], 2, "--input_mean is for random prompts"),
        (["--dataset", "absent.jsonl"], 1, "cannot read absent.jsonl: No such file"),
        (["--extra_body", "{n:3}"], 2, "double quotes"),
        (["--extra_body", "5"], 2, "must be an object"),
        (["--request_rate", 0], 2, "--request_rate"),
        (["--request_rate", "nan"], 2, "--request_rate"),
        (["--plot", "run.doc"], 1, ".png"),
        (["--plot", "absent/run.png"], 1, "no folder"),
    ],
)
def test_a_mistake_gives_one_line(ours, flags, status, message):
    assert message in one_line(samebits("bench", ours.url, *flags), status)


def test_an_address_without_a_scheme_is_not_taken_for_a_model(ours):
    assert "not a URL" in one_line(samebits("bench", ours.url.removeprefix("http://")), 1)


def test_a_plot_without_the_extra_says_what_to_install(ours):
    code = "import sys; sys.modules['matplotlib'] = None; from samebits.cli.main import main; main()"
    command = [sys.executable, "-c", code, "bench", ours.url, "--plot", "run.png"]
    assert "pip install '.[plot]'" in one_line(subprocess.run(command, capture_output=True, text=True), 1)


def test_percentiles_are_of_the_right_spans():
    replies = [
        Reply(10, 5, token_times=[1.5, 1.6, 1.9], sent_at=1, finished_at=2),
        Reply(10, 1, token_times=[0.1], finished_at=0.2),
        Reply(sent_at=0, finished_at=4, error=RequestError("no")),
    ]
    report = summarize(Run(4, replies))
    assert report["per_second"] == {"requests": 0.5, "input_tokens": 5, "output_tokens": 1.5}
    medians = {name: spread["p50"] for name, spread in report["milliseconds"].items()}
    expected = {"first_token": 300, "between_tokens": 200, "per_output_token": 100, "whole_request": 600}
    assert medians == pytest.approx(expected)


def test_an_event_has_the_time_of_its_last_byte():
    reads = [b": waiting\n\n", b'data: {"a"', b':1}\n\ndata:{"b":2}\r\n\r\ndata: [DO', b"NE]\n\n"]
    assert Response(True, [Piece(*read) for read in enumerate(reads)]).events == [
        (2, b'{"a":1}'),
        (2, b'{"b":2}'),
    ]


def _usage(count, *indices):
    return {
        "choices": [{"index": i} for i in indices],
        "usage": {"prompt_tokens": 1, "completion_tokens": count},
    }


@pytest.mark.parametrize(
    "events",
    [
        [_usage(2), _usage(2)],
        [_usage(2, 0), _usage(2, 1)],
        [_usage(1, 0), _usage(2, 0), _usage(1, 1), _usage(2, 1), _usage(4)],
    ],
)
def test_each_way_of_counting_tokens(events):
    with mocking(fault=lambda *_: (200, events)) as mock:
        assert (
            drive(mock.url, [{"prompt": "a", "max_tokens": 2, "stream": True}]).replies[0].completion_tokens
            == 4
        )


def test_only_events_with_tokens_are_timed():
    deltas = [{"role": "assistant", "content": ""}, {"content": "ab"}, {"content": "c"}]
    events = [{"choices": [{"index": 0, "delta": delta}]} for delta in deltas]
    body = {"messages": MESSAGES, "max_tokens": 3, "stream": True}
    with mocking(fault=lambda *_: (200, [*events, _usage(3)])) as mock:
        assert len(drive(mock.url, [body]).replies[0].token_times) == 2
    with mocking(fault=lambda *_: (200, events)) as mock, pytest.raises(RequestError, match="usage"):
        drive(mock.url, [body])


@pytest.mark.parametrize("stream", [True, False])
def test_only_a_stream_has_times_for_its_tokens(small_model, stream):
    report = figures(small_model, *SMALL, "--extra_body", json.dumps({"stream": stream}))
    assert (counts(report), bool(report["milliseconds"]["first_token"])) == ([6, 120, 30], stream)


def test_rows_as_tools_export_them(tmp_path):
    answered = [*MESSAGES, {"role": "assistant", "content": "No."}]
    rows = [
        {"Prompt": "a", "input_ids": None, "output_tokens": "8"},
        {"messages": answered, "max_tokens": 4.0},
        {"prompt": "b", "max_completion_tokens": 2},
    ]
    (tmp_path / "d.jsonl").write_text("".join(f"\ufeff{json.dumps(row)}\r\n\r\n" for row in rows))
    expected = [{"prompt": "a", "max_tokens": 8}, {"messages": MESSAGES, "max_tokens": 4}]
    assert read_dataset(tmp_path / "d.jsonl") == [*expected, {"prompt": "b", "max_tokens": 2}]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"prompt": "a",}', "not JSON"),
        ('["a"]', "not a JSON object"),
        ('{"question": "a"}', "needs one of"),
        ('{"prompt": 5}', "prompt must be text"),
        ('{"input_ids": [1, "2"]}', "input_ids must be a list of integers"),
        ('{"prompt": "a", "output_tokens": 0}', "output_tokens must be a whole number"),
        ('{"prompt": "a", "output_tokens": "1.000"}', "output_tokens must be a whole number"),
    ],
)
def test_a_wrong_row_is_named(tmp_path, line, message):
    (tmp_path / "d.jsonl").write_text(f'{{"prompt": "a"}}\n\n{line}')
    with pytest.raises(StartupError, match=f"line 3: {message}"):
        read_dataset(tmp_path / "d.jsonl")
