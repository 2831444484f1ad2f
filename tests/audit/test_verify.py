import json
import math
import re
import socket

import pytest
from audit.mock_server import mocking
from live_servers import serving
from support import one_line, samebits

from samebits.audit.answers import Answer, Scored
from samebits.audit.checks import CHECKS
from samebits.audit.comparison import Split, compare

pytestmark = pytest.mark.usefixtures("single_threaded")

SHORT = ("--max_tokens", 6, "--prompts", 2, "--concurrency", 4)
KEY = "ключ"
ESCAPES = "\x1b[2J\x1b]0;title\x07\x9b1m\r\u202e"


def audit(url, *flags):
    process = samebits("verify", url, "--json", *SHORT, *flags)
    assert process.stderr == ""
    return process.returncode, {check["check"]: check for check in json.loads(process.stdout)["checks"]}


def results(checks, but="same"):
    return {name: check["result"] for name, check in checks.items() if check["result"] != but}


def nudge(when):
    """The least change that a logprob can have."""

    def fault(call, tokens):
        if when(call) and len(tokens) > 3:
            tokens[-2][1] = math.nextafter(tokens[-2][1], 0)

    return fault


@pytest.fixture(scope="module")
def ours(small_model):
    with serving(small_model, "--api_key", KEY) as server:
        yield server


def test_samebits_passes_every_check(ours):
    status, checks = audit(f"{ours.url}/v1/", "--api_key", KEY)
    assert (status, list(checks), results(checks)) == (0, list(CHECKS), {})
    assert all(check["logprobs_compared"] and check["largest_logprob_gap"] == 0 for check in checks.values())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "401.*give --api_key"),
        (["--api_key", "wrong"], "401.*check the key"),
        (["--api_key", "wrong", "--model", "m"], "401.*check the key"),
        (["--api_key", KEY, "--model", "absent"], "404.*has only m"),
        (["--api_key", "two\nlines"], "line break"),
    ],
)
def test_a_wrong_key_or_model_gives_one_line(ours, flags, message):
    assert re.search(message, one_line(samebits("verify", ours.url, *flags), 2))


def test_prompts_fit_the_context_that_a_server_lists(small_model):
    with serving(small_model, max_seq_len=96) as server:
        status, checks = audit(server.url, "--prompts", 3, "--max_tokens", 32, "--model", "m")
        assert "lower --max_tokens" in one_line(samebits("verify", server.url, "--max_tokens", 90), 2)
    assert (status, results(checks)) == (0, {})


def test_a_short_context_that_is_not_listed_is_explained():
    def fault(call, _):
        is_too_long = len(call.body["prompt"].split()) + call.body["max_tokens"] > 80
        return (400, {"error": "too long"}) if is_too_long else None

    with mocking(fault=fault) as mock:
        assert "give --max_model_len" in audit(mock.url)[1]["repeats"]["note"]
        status, checks = audit(mock.url, "--max_model_len", 80, "--max_tokens", 40, "--concurrency", 32)
    assert (status, results(checks)) == (0, {})


def test_a_wrong_address_gives_one_line():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        assert "cannot reach" in one_line(samebits("verify", f"http://{address}"), 2)
        assert "not a URL" in one_line(samebits("verify", address), 2)
        assert "secret" not in one_line(samebits("verify", f"http://me:secret@{address}"), 2)
        reserved.listen()
        assert "silent for 0.2 s" in one_line(samebits("verify", f"http://{address}", "--timeout", 0.2), 2)
    assert "not a valid URL" in one_line(samebits("verify", "http://127.0.0.1:port"), 2)
    with mocking() as mock:
        assert "check the URL" in one_line(samebits("verify", f"{mock.url}/api"), 2)


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        ((200, b"<html>"), "not in the form"),
        ((200, {"choices": [{"text": 5}]}), "not in the form"),
        ((200, {}), "no choices"),
        ((200, {"error": "out of memory"}), "out of memory"),
        ((307, b""), "answered 307"),
        ((500, {"error": {"message": f"one\ntwo{ESCAPES}"}}), "one two\\x1b[2J"),
    ],
)
def test_a_strange_reply_gives_one_line(reply, message):
    with mocking(fault=lambda *_: reply) as mock:
        line = one_line(samebits("verify", mock.url), 2)
    assert message in line
    assert line.isprintable()


@pytest.mark.parametrize(
    ("when", "guilty"),
    [
        (lambda call: False, []),
        (lambda call: call.times_seen == 3, ["repeats", "seeded_repeats"]),
        (lambda call: call.times_seen == 2 and "seed" in call.body, ["seeded_repeats"]),
        (lambda call: not call.times_seen and not call.body.get("echo"), ["cache", "cold_load", "rescoring"]),
        (lambda call: call.body.get("stream"), ["streaming"]),
        (lambda call: call.body.get("echo"), ["rescoring"]),
    ],
)
def test_one_bit_is_found_by_the_checks_that_it_concerns(when, guilty):
    with mocking(fault=nudge(when)) as mock:
        status, checks = audit(mock.url)
    assert (status, results(checks)) == (int(bool(guilty)), dict.fromkeys(guilty, "differs"))
    for name in guilty:
        assert 0 < checks[name]["largest_logprob_gap"] < 1e-15
        assert checks[name]["first_difference"] is None


def test_a_server_that_differs_under_load():
    def fault(call, tokens):
        if call.is_crowded and len(tokens) > 3:
            tokens[1][1] -= 0.25
            tokens[3][0], tokens[-1][1] = " other", -99  # After the split, a gap would mean nothing.

    with mocking(fault=fault, company=4) as mock:
        status, checks = audit(mock.url, "--check", "cold_load", "--check", "repeats")
    assert (status, results(checks), mock.most_open) == (1, {"cold_load": "differs"}, 4)
    split = checks["cold_load"]["first_difference"]
    assert (split["unit"], split["index"], split["found"]) == ("token", 3, " other")
    assert checks["cold_load"]["largest_logprob_gap"] == pytest.approx(0.25)


def test_warm_prompts_are_asked_in_a_crowd_too():
    def fault(call, tokens):
        if len(mock.calls) == 3 + 2 * 2:  # The handshake and the answers alone are over.
            mock.company = 4
        nudge(lambda call: call.is_crowded)(call, tokens)

    with mocking(fault=fault) as mock:
        status, checks = audit(mock.url, "--check", "load")
    assert (status, checks["load"]["differing_pairs"]) == (1, 2)


def test_the_table_shows_what_a_server_says_as_text():
    def fault(call, tokens):
        if call.body.get("stream"):
            tokens[2][0] = ESCAPES
        return (400, {"error": ESCAPES}) if call.body.get("echo") else None

    with mocking(fault=fault, name=f"m{ESCAPES}") as mock:
        process = samebits("verify", mock.url, *SHORT)
    assert process.returncode == 1
    assert re.search(r"streaming +differs +2 of 2 +token 2: ' w\d+' / '\\x1b\[2J.* 0\n", process.stdout)
    assert re.search(r"rescoring +cannot run +- +- +-\n", process.stdout)
    assert "answered 400: \\x1b[2J" in process.stdout
    assert process.stdout.endswith("Not reproducible: 1 of 7 checks found a difference.\n")
    assert process.stdout.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("behavior", "unable"),
    [
        ({"lacks": ["seed", "return_token_ids"]}, ["seeded_repeats"]),
        ({"lacks": ["cache"]}, ["cache"]),
        ({"lacks": ["echo", "stream"]}, ["streaming", "rescoring"]),
        ({"ignores": ["echo", "stream"]}, ["streaming", "rescoring"]),
        ({"lacks": ["/v1/completions"]}, ["rescoring"]),
    ],
)
def test_what_a_server_cannot_do_is_no_pass(behavior, unable):
    with mocking(**behavior) as mock:
        status, checks = audit(mock.url)
    assert (status, results(checks)) == (0, dict.fromkeys(unable, "cannot run"))
    assert all(checks[name]["note"] and checks[name]["largest_logprob_gap"] is None for name in unable)


@pytest.mark.parametrize("how", ["lacks", "ignores"])
def test_without_logprobs_only_text_is_compared(how):
    def fault(call, tokens):
        if call.body.get("stream"):
            tokens[0][0] = " x"

    with mocking(fault=fault, **{how: ["logprobs"]}) as mock:
        status, checks = audit(mock.url)
    assert (status, results(checks, "same text")) == (1, {"streaming": "differs", "rescoring": "cannot run"})
    assert checks["streaming"]["first_difference"] == {
        "unit": "character",
        "index": 1,
        "expected": "w",
        "found": "x",
    }
    assert {check["largest_logprob_gap"] for check in checks.values()} == {None}


def test_empty_answers_give_no_verdict():
    with mocking(fault=lambda call, tokens: tokens.clear()) as mock:
        status, checks = audit(mock.url)
    assert (status, results(checks, "cannot run")) == (2, {})


def test_a_text_that_is_split_anew_is_not_rescored():
    def fault(call, tokens):
        if call.body.get("echo"):
            tokens.insert(0, ["<s>", None])

    with mocking(fault=fault) as mock:
        assert results(audit(mock.url)[1]) == {"rescoring": "cannot run"}


@pytest.mark.parametrize("reply", [(429, b"busy"), (200, [{"error": {"message": "busy"}}])])
def test_a_failure_in_a_check_gives_no_verdict(reply):
    with mocking(fault=lambda call, _: reply if call.body.get("stream") else None) as mock:
        status, checks = audit(mock.url)
    assert (status, results(checks)) == (2, {"streaming": "failed"})
    assert "busy" in checks["streaming"]["note"]


def test_a_stream_that_is_cut_short_gives_no_verdict():
    def cut(call, tokens):
        del tokens[1 if call.body.get("stream") else len(tokens) :]

    with mocking(fault=cut, lacks=("[DONE]",)) as mock:
        status, checks = audit(mock.url)
    assert (status, results(checks)) == (2, {"streaming": "failed"})
    assert "in mid-answer" in checks["streaming"]["note"]


def test_ids_lengths_and_alternatives_count():
    a, b = Scored("a", -1.0, {"a": -1.0, "b": -2.0}), Scored("a", -1.0, {"a": -1.0, "b": -2.5})
    assert max(compare(Answer("a", [a]), Answer("a", [b])).gaps) == 0.5
    assert compare(Answer("a", [a]), Answer("a", [Scored("a", -1.0, {"a": -1.0, "c": -3.0})])).differs
    assert compare(Answer("a", [a], [1]), Answer("a", [a], [2])).split == Split("token", 0, "a", "a")
    assert compare(Answer("a", [a]), Answer("aa", [a, a])).split == Split("token", 1, None, "a")
    assert compare(Answer("a", [a]), Answer("b", [a])).split == Split("character", 0, "a", "b")
