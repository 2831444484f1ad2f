"""Chat, bench and verify. A URL is a server of a small random model, for speed."""

import json

import pytest
from manual.pages import runs
from manual.shell import FRUIT, at
from support import MODEL

pytestmark = pytest.mark.usefixtures("single_threaded")


@runs(command=r"sh: (echo .* \| )?samebits chat .*")
def test_chat(shell, command):
    flags = "" if "--seed" in command else " --temperature 0"
    assert FRUIT.search(shell.run(command + flags, typed="Name five fruits.\n"))


@runs(command=r"sh: samebits bench \S+ --num_requests 16 .*")
def test_bench(shell, small_model, small_server, command):
    output = shell.run(at(small_server, command).replace(MODEL, str(small_model)))
    assert f"Output tokens {16 * 128:,} " in " ".join(output.split())
    assert [path.read_bytes()[1:4] for path in shell.folder.iterdir()] == [b"PNG"] * ("--plot" in command)


@runs(command=r"sh: samebits bench \S+ --dataset requests.jsonl .*", rows="commands json: .*")
def test_bench_with_a_data_set(shell, small_server, command, rows):
    shell.write("requests.jsonl", rows)
    report = json.loads(shell.run(at(small_server, command)))
    lengths = [json.loads(row).get("output_tokens", 128) for row in rows.splitlines()]
    assert (report["requests"], report["output_tokens"]) == (len(lengths), sum(lengths))


@runs(command=r"sh: samebits verify \S+")
def test_verify(shell, small_server, command):
    output = shell.run(at(small_server, command).replace("URL", small_server.url))
    assert [line.split()[1:2] for line in output.splitlines()].count(["same"]) == 7


@runs(command=r"sh: samebits verify \S+ --check load --check rescoring .* --json")
def test_verify_some_checks(shell, small_server, command):
    report = json.loads(shell.run(at(small_server, command)))
    assert (report["verdict"], len(report["checks"])) == ("same", 2)
