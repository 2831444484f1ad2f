"""A reader's terminal. Only the port changes here. A test makes its own changes with `swap` or more flags."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from live_servers import Server
from manual.pages import ROOT

# An outer make hands its variables down, and they would replace the Makefile's defaults.
FROM_MAKE = ("MAKEFLAGS", "MAKELEVEL", "MFLAGS", "ARGS", "MODEL", "SUITE")
FRUIT = re.compile("apple|banana|orange", re.I)
GREEDY = {"prompt": "The capital of France is", "max_tokens": 8, "temperature": 0, "logprobs": 2}


def swap(text, old, new):
    assert old in text, f"the example no longer has {old}"
    return text.replace(old, str(new))


def at(server, command):
    return re.sub(r"(localhost|127\.0\.0\.1):800\d", f"127.0.0.1:{server.port}", command)


def with_args(command, flags):
    """A make command, with more flags in its ARGS."""
    if "ARGS=" in command:
        return re.sub(r'(ARGS="[^"]*)', lambda found: f"{found[1]} {flags}", command)
    return f'{command} ARGS="{flags}"'


def answer(server, **changes):
    """The text and logprob bits of one request."""
    (choice,) = server.complete(**GREEDY | changes)["choices"]
    return choice["text"], choice["logprobs"]


def settings_of(server):
    return server.http.get("/server_info").json()["settings"]


def copy_checkout(folder):
    ignored = shutil.ignore_patterns(".?*", "__pycache__", "dist")
    return shutil.copytree(ROOT, folder, ignore=ignored, dirs_exist_ok=True)


class Shell:
    def __init__(self, folder, **variables):
        self.folder = folder
        inherited = {name: value for name, value in os.environ.items() if name not in FROM_MAKE}
        self.variables = inherited | {"no_proxy": "127.0.0.1", "PIP_REQUIRE_VIRTUALENV": "1"} | variables

    def activate(self, environment):
        self.variables["PATH"] = f"{environment}/bin{os.pathsep}{self.variables['PATH']}"
        return self

    def become_clone(self):
        """Lends make the tests' own environment, marked as complete so that it installs nothing."""
        (environment := copy_checkout(self.folder) / ".venv").mkdir()
        for name in ("bin", "lib", "pyvenv.cfg"):
            (environment / name).symlink_to(Path(sys.prefix, name))
        for extra in ("", "-test", "-bench", "-cuda"):
            (environment / f"installed{extra}").touch()
        self.variables["PIP_NO_INDEX"] = "1"
        return self

    def write(self, name, text):
        (path := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)

    def run(self, command, typed="", status=0):
        """What the command prints."""
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        with self._started(command, text=True, **pipes) as process:
            output, errors = process.communicate(typed)
        assert process.returncode == status, f"{command}\n{output}\n{errors}"
        assert status or "Traceback" not in errors, errors
        return output

    @contextlib.contextmanager
    def serving(self, command, key=None, seconds=120):
        """On a free port, since the last --port counts. A router takes its port from its file."""
        if command.startswith("make"):
            command = with_args(command, "--port 0")
        elif command.startswith("samebits serve"):
            command += " --port 0"
        with tempfile.NamedTemporaryFile() as log, self._started(command, stdout=log, stderr=log) as process:
            server = Server(process, Path(log.name), key, seconds)
            yield server
            assert "Traceback" not in server.log, server.log

    @contextlib.contextmanager
    def _started(self, command, **options):
        """In a group of its own, so that what make or the shell started ends with it."""
        options |= {"cwd": self.folder, "env": self.variables, "process_group": 0}
        with subprocess.Popen(["sh", "-ec", command], **options) as process:
            try:
                yield process
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)


def own_shell(folder):
    """With the tests' own environment active."""
    return Shell(folder).activate(sys.prefix)
