"""A server of our own, for as long as a measurement takes."""

import contextlib
import json
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from dataclasses import dataclass
from pathlib import Path

import psutil
from harness import NO_DRAFTS, drive


@dataclass
class Server:
    url: str
    process: psutil.Process
    startup_seconds: float

    def workers(self):
        with urllib.request.urlopen(f"{self.url}/cluster_info") as response:
            return [worker["url"] for worker in json.load(response)["generation_servers"]]

    def peak_memory(self):
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return 1024 * int(status.split("VmHWM:")[1].split()[0])

    def metric(self, name):
        with urllib.request.urlopen(f"{self.url}/metrics") as response:
            lines = response.read().decode().splitlines()
        return next(float(line.split()[1]) for line in lines if line.startswith(f"samebits_{name} "))


@contextlib.contextmanager
def serving(model, settings, environment=None, flags=(), is_untouched=False):
    """Start-up is timed from launch to the first generated token, or to health if it is to stay untouched."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as config:
        json.dump(NO_DRAFTS | settings, config)
        config.flush()
        flags = ["--port", str(port), "--config", config.name, "--log_level", "error", *flags]
        start = time.perf_counter()
        process = subprocess.Popen(
            [sys.executable, "-m", "samebits", "serve", model, *flags], env=environment
        )
        try:
            url = f"http://127.0.0.1:{port}"
            while not _answers(url, is_untouched):
                if process.poll() is not None:
                    sys.exit("the server did not start")
                time.sleep(0.02)
            yield Server(url, psutil.Process(process.pid), time.perf_counter() - start)
        finally:
            process.terminate()
            process.wait()


def _answers(url, is_untouched):
    with contextlib.suppress(OSError):
        if is_untouched:
            return urllib.request.urlopen(f"{url}/health").read()
        return drive(url, [{"prompt": [100], "max_tokens": 1}])
    return None
