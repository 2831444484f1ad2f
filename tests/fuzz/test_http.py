"""Requests made from the OpenAPI document get no 5xx, and neither hang nor harm a worker or a router."""

import json
from collections import Counter
from random import Random

import pytest
import schemathesis
from hypothesis import strategies as st
from live_servers import ADMIN, ADMIN_KEY, routing, serving
from support import MESSAGES, P5, TRANSFERS

from samebits.server import controls

pytestmark = pytest.mark.usefixtures("single_threaded")

HEADERS = {"Authorization": f"Bearer {ADMIN_KEY}", "Content-Type": "application/json"}
TOOL = {"type": "function", "function": {"name": "f", "description": "", "parameters": {"type": "object"}}}
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
# A random body is nearly always refused for its first field. Its fields get further in a sound one.
SOUND = {
    "/v1/completions": {"prompt": P5, "max_tokens": 2},
    "/v1/chat/completions": {"messages": MESSAGES, "max_tokens": 2},
    "/inference/v1/generate": {"token_ids": P5, "max_tokens": 2},
    "/tokenize": {"messages": MESSAGES},
    "/detokenize": {"tokens": P5},
    "/release_handoff": {"disagg_request_id": 1},
    "/update_weights": {"weight_dir": "sound"},
}
# The document says little about what is inside these.
NESTED = {
    "messages": [
        {"role": "user", "content": [{"type": "text", "text": "a"}], "name": "b"},
        {"role": "assistant", "tool_calls": [CALL]},
    ],
    "tools": [TOOL | {"function": TOOL["function"] | {"strict": True}}],
    "tool_choice": {"allowed_tools": {"mode": "auto", "tools": []}},
    "response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "integer", "minimum": 1}}},
    "structured_outputs": {"choice": ["a"]},
    "disaggregated_params": {"request_type": "context_only", "disagg_request_id": 1},
    "chat_template_kwargs": {"tools": None},
    "logit_bias": {"1": 1},
    "resume_token_ids": [[1]],
    "prompt": [P5[:1], "a"],
}
ODD = [None, True, -1, 0, 2**31, 2**64, 1e300, float("nan"), "", "\0", "\ud800", [], [[]], {}, {"\ud800": {}}]


@pytest.fixture(scope="module")
def folder(small_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("fuzz")
    (folder / "sound").symlink_to(small_model)
    return folder


@pytest.fixture(scope="module")
def worker(small_model):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.setenv("SAMEBITS_CLUSTER_KEY", "fuzz" * 4)
        brief = {
            "cache_transceiver_config": TRANSFERS["cache_transceiver_config"]
            | {"kv_transfer_timeout_ms": 200}
        }
        with serving(small_model, *ADMIN, max_seq_len=128, **brief) as server:
            yield server


@pytest.fixture(scope="module")
def router(worker):
    with routing([], [worker], *ADMIN, policy="kv_cache_aware", health_timeout=60) as server:
        yield server


class Prober:
    def __init__(self, server, folder):
        self.server, self._folder, self.statuses = server, folder, Counter()
        self.document = server.http.get("/openapi.json").json()

    def send(self, method, path, body, query=None):
        if isinstance(body, dict) and isinstance(name := body.get("weight_dir"), str):
            body = body | {"weight_dir": f"{self._folder}/{name.replace('..', '')}"}
        content = None if body is None else json.dumps(body)
        response = self.server.http.request(method, path, content=content, params=query, headers=HEADERS)
        self.statuses[response.status_code] += 1
        assert response.status_code < 500, (path, body, response.text)
        if "event-stream" in response.headers.get("content-type", ""):
            assert response.text.endswith("data: [DONE]\n\n") or "grammar_dead_end" in response.text, body
        if path in controls.BY_PATH and response.status_code == 200:
            self._restore(response.json())

    def _restore(self, state):
        if state["paused"] or state["released"]:
            self.server.control("/resume_memory")
            if self.server.control("/resume")["needs_weights"]:
                self.server.control("/update_weights", weight_dir=str(self._folder / "sound"))

    def fields(self, path):
        body = self.document["paths"][path]["post"]["requestBody"]["content"]["application/json"]
        return self.document["components"]["schemas"][body["schema"]["$ref"].split("/")[-1]]["properties"]


@pytest.fixture(params=["worker", "router"])
def prober(request, worker, folder):
    server = request.getfixturevalue(request.param)
    body = {"prompt": P5, "seed": 1, "logprobs": 1}
    before = server.complete(**body)["choices"]
    yield (prober := Prober(server, folder))
    assert min(prober.statuses[200], prober.statuses[400]) > 20
    assert server.complete(**body)["choices"] == before
    worker.await_idle()
    assert "File " not in worker.log + server.log  # Of a traceback.


def test_cases_from_the_document(prober, fuzz):
    def check(case, random):
        body = case.body if isinstance(case.body, dict | list | str | int | float) else None
        query = {name: json.dumps(value) for name, value in (case.query or {}).items()}
        prober.send(case.operation.method, case.formatted_path, body, query)
        fields = list(body.items()) if isinstance(body, dict) else []
        random.shuffle(fields)
        for start in range(0, len(fields), 2):
            prober.send("POST", case.path, SOUND.get(case.path, {}) | dict(fields[start : start + 2]))

    for found in schemathesis.openapi.from_dict(prober.document).get_all_operations():
        operation = found.ok()
        modes = schemathesis.GenerationMode if operation.body else [schemathesis.GenerationMode.POSITIVE]
        for mode in modes:
            fuzz(check, 3, operation.as_strategy(generation_mode=mode), st.integers().map(Random))


def mutations(value):
    """The value with one part of it, at any depth, replaced by an odd one."""
    yield from ODD
    if isinstance(value, dict):
        yield from (value | {key: changed} for key in value for changed in mutations(value[key]))
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from ([*value[:index], changed, *value[index + 1 :]] for changed in mutations(item))


def test_odd_values_in_the_documents_fields(prober, fuzz):
    paths = [path for path, item in prober.document["paths"].items() if "requestBody" in item.get("post", ())]
    cases = [
        (path, SOUND.get(path, {}) | {name: value})
        for path in paths
        for name in prober.fields(path)
        for value in mutations(NESTED.get(name))
    ]

    def check(random):
        for path, body in random.sample(cases, 50):
            prober.send(
                "POST",
                path,
                body | ({"stream": True} if "max_tokens" in body and random.random() < 0.3 else {}),
            )

    fuzz(check, 12, st.integers().map(Random))
