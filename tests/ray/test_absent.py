"""What a user is told who has no Ray, or no cluster."""

import os
import socket
import subprocess
import sys

import pytest
from support import COMMAND

WITHOUT_RAY = (sys.executable, "-c", "import sys; sys.modules['ray'] = None; import samebits.__main__")


def refusal(model, *flags, command=COMMAND, **environment):
    arguments = [*command, "serve", model, "--port", "0", "--orchestrator_type", "ray", *flags]
    process = subprocess.run(
        arguments, capture_output=True, text=True, timeout=120, env=os.environ | environment
    )
    assert (process.returncode, "Traceback" in process.stderr) == (1, False), process.stderr
    return process.stderr


@pytest.mark.parametrize("flag", ["--pipeline_parallel_size", "--decode_workers"])
def test_without_the_extra_or_a_cluster(small_model, flag):
    assert "pip install '.[ray]'" in refusal(small_model, flag, "2", command=WITHOUT_RAY)
    assert "cannot join a Ray cluster" in refusal(small_model, flag, "2")


def test_with_a_wrong_address(small_model):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        for address, words in [(f"127.0.0.1:{deaf.getsockname()[1]}", "refused"), ("local", "it is 'local'")]:
            assert words in refusal(small_model, "--decode_workers", "2", RAY_ADDRESS=address)
