"""An OpenAI-compatible server on loopback, with faults that a test chooses."""

import contextlib
import json
import random
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PATIENCE = 10  # Seconds that a request waits for others that must overlap with it.


@dataclass
class Call:
    body: dict
    times_seen: int  # Of its prompt, before.
    is_crowded: bool


@dataclass
class Mock:
    """Tokens are words. Each is drawn from the words before it, and so is its logprob."""

    fault: object = None  # (call, tokens) may edit the [name, logprob] pairs, or return a status and a body.
    lacks: tuple = ()  # Fields and routes that get a 400.
    ignores: tuple = ()
    company: int = 1  # Hold the requests that are not the handshake until this many have been open at once.
    name: str = "mock"
    calls: list = field(default_factory=list)
    num_open: int = 0
    most_open: int = 0
    changed: threading.Condition = field(default_factory=threading.Condition)

    def answer(self, path, body):
        if missing := {path, *body} & set(self.lacks):
            return 400, {"error": {"message": f"no {missing.pop()} here"}}
        body = {key: value for key, value in body.items() if key not in self.ignores}
        body.setdefault("prompt", body.get("messages", [{}])[-1].get("content"))
        call = self._admit(body)
        tokens = _generate(body)
        failure = self.fault(call, tokens) if self.fault else None
        with self.changed:
            self.num_open -= 1
        return failure or (200, self._reply(call, tokens))

    def _admit(self, body):
        with self.changed:
            self.num_open += 1
            self.most_open = max(self.most_open, self.num_open)
            self.changed.notify_all()
            is_crowded = self.num_open > 1
            if body["prompt"] not in ("Hello", "Hi") and self.most_open < self.company:
                is_crowded = self.changed.wait_for(lambda: self.most_open >= self.company, PATIENCE)
            seen = sum(call.body["prompt"] == body["prompt"] for call in self.calls)
            self.calls.append(Call(body, seen, is_crowded))
            return self.calls[-1]

    def _reply(self, call, tokens):
        body, length = call.body, len(_words(call.body))
        usage = {"prompt_tokens": length, "completion_tokens": body["max_tokens"]}
        if "cache" not in self.lacks:
            usage["prompt_tokens_details"] = {"cached_tokens": length * bool(call.times_seen)}
        if not body.get("stream"):
            return {"choices": [_choice(body, tokens)], "usage": usage}
        parts = [*([token] for token in tokens), []]
        return [*({"choices": [_choice(body, part)]} for part in parts), {"choices": [], "usage": usage}]


def _words(body):
    return body["prompt"].split() if isinstance(body["prompt"], str) else list(map(str, body["prompt"]))


def _generate(body):
    words = _words(body)
    start = 0 if body.get("echo") else len(words)
    for _ in range(body["max_tokens"]):
        rng = random.Random(str([words, body.get("seed")]))
        words.append(f"w{rng.randrange(1000)}")
    return [
        [f" {words[at]}", -random.Random(str(words[: at + 1])).random()] for at in range(start, len(words))
    ]


def _choice(body, tokens):
    text, has_logprobs = "".join(name for name, _ in tokens), body.get("logprobs")
    if "messages" in body:
        content = [{"token": name, "logprob": logprob, "top_logprobs": []} for name, logprob in tokens]
        message = {"delta" if body.get("stream") else "message": {"content": text}}
        return {"index": 0, "logprobs": {"content": content} if has_logprobs else None} | message
    logprobs = {"tokens": [name for name, _ in tokens], "token_logprobs": [value for _, value in tokens]}
    return {"index": 0, "text": text, "logprobs": logprobs if has_logprobs else None}


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def handle(self):
        """As llama.cpp may, it lets a connection seem reusable, and hangs up on the next request."""
        self.handle_one_request()
        self.rfile.read(1)

    def do_GET(self):
        is_listing = self.path == "/v1/models"
        self._send(*(200, {"data": [{"id": self.server.mock.name}]}) if is_listing else (404, b"Not found"))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self._send(*self.server.mock.answer(self.path, body))

    def _send(self, status, reply):
        self.send_response(status)
        self.send_header(
            "Content-Type", "text/event-stream" if isinstance(reply, list) else "application/json"
        )
        if isinstance(reply, list):
            ending = [] if "[DONE]" in self.server.mock.lacks else ["[DONE]"]
            events = "".join(f"data: {data}\r\n\r\n" for data in [*map(json.dumps, reply), *ending])
            reply = f": a comment\r\n\r\n{events}".encode()
        content = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 128


@contextlib.contextmanager
def mocking(**behavior):
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.mock = Mock(**behavior)
        server.mock.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server.mock
        finally:
            server.shutdown()
