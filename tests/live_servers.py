"""Real servers and routers on loopback, and how tests talk to them."""

import contextlib
import http.client
import json
import re
import subprocess
import tempfile
from pathlib import Path

import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families
from support import COMMAND, eventually

ADMIN_KEY = "admin-key"
ADMIN = ("--admin_key", ADMIN_KEY)


def _refuse_constant(name):
    raise AssertionError(f"{name} is not JSON")


def strict_json(text):
    return json.loads(text, parse_constant=_refuse_constant)


def chunks_in(lines):
    """Of a stream that is still coming."""
    return (strict_json(line.removeprefix("data: ")) for line in lines if line.startswith("data: {"))


class Server:
    """A real `samebits serve` process on loopback."""

    def __init__(self, process, log, key, seconds=120):
        self.process, self._log = process, log
        eventually(lambda: re.search("Serving .*\n", self.log) or process.poll() is not None, seconds)
        assert process.poll() is None, self.log
        self.url = re.search(r"Serving .* at (http://127[\d.:]+)", self.log)[1]
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.port = int(self.url.rpartition(":")[2])
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=120, trust_env=False)
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key=key or "none", max_retries=0)

    @property
    def log(self):
        return self._log.read_text()

    def post(self, body):
        return self.http.post("/v1/chat/completions" if "messages" in body else "/v1/completions", json=body)

    def control(self, path, status=200, **body):
        response = self.http.post(path, json=body or None, headers={"Authorization": f"Bearer {ADMIN_KEY}"})
        assert response.status_code == status, response.text
        return response.json()

    def complete(self, **body):
        response = self.post(body)
        assert response.status_code == 200, response.text
        return strict_json(response.text)

    def stream(self, **body):
        response = self.post(body | {"stream": True})
        *events, done, rest = response.text.split("\n\n")
        assert (response.status_code, done, rest) == (200, "data: [DONE]", ""), response.text
        return [strict_json(event.removeprefix("data: ")) for event in events if event[0] != ":"]

    def metrics(self, url=""):
        """Its own, or those of the worker at `url`."""
        families = text_string_to_metric_families(self.http.get(f"{url}/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        return {sample.name.removeprefix("samebits_"): sample.value for sample in samples}

    def metric(self, name):
        return self.metrics()[name]

    def workers(self, *groups):
        """A router's entries for them: by default all, prefill workers first."""
        info = self.http.get("/cluster_info").json()
        return [worker for group in groups or info for worker in info[group]]

    def workers_total(self, name, *groups):
        return sum(self.metrics(worker["url"])[name] for worker in self.workers(*groups))

    def tokens_moved(self, send):
        """Those whose KV a router's decode workers receive while `send` makes its request."""
        before = self.workers_total("kv_transferred_tokens_total")
        send()
        return self.workers_total("kv_transferred_tokens_total") - before

    def await_idle(self):
        gauges = ("requests_running", "requests_waiting", "kv_cache_used_blocks")
        eventually(lambda: not any(map(self.metric, gauges)))


@contextlib.contextmanager
def launched(arguments, config, key=None):
    with tempfile.TemporaryDirectory() as scratch:
        path, log = Path(scratch, "config.yaml"), Path(scratch, "log")
        path.write_text(json.dumps(config))
        with log.open("w") as output:
            arguments = [*arguments, "--config", path, *(["--api_key", key] if key else [])]
            process = subprocess.Popen(arguments, stdout=output, stderr=output, cwd=scratch)
        try:
            server = Server(process, log, key)
            server.config_path = path
            yield server
        finally:
            process.kill()
            process.wait()


def serving(model, *flags, key=None, command=COMMAND, port=0, **settings):
    return launched(
        [*command, "serve", model, "--port", str(port), "--served_model_name", "m", *flags], settings, key
    )


def routing(prefill, decode, *flags, key=None, policy="round_robin", **config):
    groups = {
        name: {"urls": [worker.url.removeprefix("http://") for worker in workers], "router": {"type": policy}}
        for name, workers in (("context_servers", prefill), ("generation_servers", decode))
    }
    return launched(
        [*COMMAND, "disaggregated", *flags], {"port": 0, "health_interval": 0.1} | groups | config, key
    )


def open_request(server, body, **headers):
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"))
    headers |= {"Authorization": "Bearer key", "Content-Type": "application/json"}
    connection.request("POST", "/v1/completions", json.dumps(body), headers)
    return connection


def join_chunks(chunks):
    """The choices of a streamed completion, as a plain one would give them."""

    def join(a, b):
        if isinstance(a, dict):
            return {key: join(a.get(key), b.get(key)) for key in a | b}
        return b if a is None else a + b if isinstance(a, str | list) and b is not None else a

    choices = {}
    for chunk in chunks:
        for choice in chunk["choices"]:
            choices[choice["index"]] = join(choices.get(choice["index"]), choice)
    return [choices[index] for index in sorted(choices)]
