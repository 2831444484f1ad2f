"""Runs work on a large grammar in a subprocess, where a stack overflow cannot end the engine."""

import functools
import signal
import subprocess
import sys

HARMLESS_SIZE = 1 << 13  # Characters. A smaller grammar needs no trial.
# Of CPU time. Sizes and counts decide whether a grammar is valid. This only ends a subprocess that hangs.
WATCHDOG_SECONDS = 30


def run_elsewhere(program: str, text: str) -> str:
    """What a Python program prints, given the text. If it fails, a ValueError says why."""
    output, problem = _run(program, text)
    if problem:
        raise ValueError(problem)
    return output


@functools.lru_cache(maxsize=64)
def _run(program: str, text: str) -> tuple[str, str | None]:
    timer = f"import signal; signal.setitimer(signal.ITIMER_PROF, {WATCHDOG_SECONDS})\n"
    command = [sys.executable, "-P", "-X", "utf8", "-c", timer + program]
    trial = subprocess.run(command, input=text.encode(), capture_output=True)
    if -trial.returncode in (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT):
        return "", "it is nested too deeply"
    if (
        trial.returncode < 0
    ):  # A failure of the server, so it is neither cached nor reported as a bad request.
        raise RuntimeError(f"the grammar subprocess was ended by {signal.Signals(-trial.returncode).name}")
    return trial.stdout.decode(), trial.stderr.decode()[-500:].strip() if trial.returncode else None
