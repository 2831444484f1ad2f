import re
import subprocess
import sys

import pytest
from support import samebits

import samebits as package


def run_main(prelude, *arguments):
    code = f"import atexit, os, signal, sys\n{prelude}\nfrom samebits.cli.main import main\nmain()"
    return subprocess.run(
        [sys.executable, "-c", code, *arguments], capture_output=True, text=True, timeout=60
    )


@pytest.mark.parametrize("module", ["pydantic", "numpy", "tokenizers"])
def test_ctrl_c_during_the_imports_is_quiet(module):
    interrupt = f"event == 'import' and details[0] == {module!r} and os.kill(os.getpid(), signal.SIGINT)"
    process = run_main(f"sys.addaudithook(lambda event, details: {interrupt})", "serve", "--help")
    assert (process.returncode, process.stdout, process.stderr) == (130, "", "")


@pytest.mark.parametrize(
    ("command", "unwanted"),
    [
        ("serve", {"aiohttp", "matplotlib", "samebits.audit", "samebits.bench", "samebits.llm"}),
        ("verify", {"numpy", "samebits.engine"}),
        ("bench", {"matplotlib", "samebits.engine.startup"}),
    ],
)
def test_a_command_imports_only_what_it_needs(command, unwanted):
    modules = set(run_main("atexit.register(lambda: print(*sys.modules))", command, "--help").stdout.split())
    assert f"samebits.cli.{command}" in modules
    assert modules & unwanted == set()


def test_the_help_lists_the_commands():
    names = re.findall(r"^  (\w+)  ", samebits("--help").stdout, re.M)
    assert names == ["bench", "chat", "disaggregated", "serve", "tune", "verify"]


def test_the_package_has_its_public_names_and_no_others():
    assert [name for name in package.__all__ if not isinstance(getattr(package, name, None), type)] == []
    assert not hasattr(package, "Settings")
