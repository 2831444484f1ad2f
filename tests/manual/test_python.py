import re

import pytest
from manual.pages import runs


@runs(code="python: .*")
def test_python(shell, code):
    shell.write("example.py", code)
    shell.run("python example.py")


@pytest.mark.timeout(600)
@runs(command="sh: python examples/rl_loop.py", table="rl text: .*")
def test_the_rl_loop_learns_and_agrees_with_the_engine(clone, command, table):
    header, *lines = clone.run(f"{command} --steps 4").splitlines()
    assert header == table.splitlines()[0]
    assert re.sub(r"\d", "0", lines[0]) == re.sub(r"\d", "0", table.splitlines()[1])
    steps, rewards, gaps, stale_tokens = zip(*(map(float, line.split()[:4]) for line in lines), strict=True)
    assert steps == (0, 1, 2, 3)
    assert max(rewards[1:]) > 1.5 * rewards[0]
    assert max(gaps) < 1e-3, "the engine has the trainer's weights"
    assert min(stale_tokens[1:]) > 0, "each update came in mid-rollout"
