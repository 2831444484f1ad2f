"""The other routes, keys, bad requests and disconnects."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from live_servers import open_request, serving
from prometheus_client.parser import text_string_to_metric_families
from support import MESSAGES, P5, eventually

import samebits

pytestmark = pytest.mark.usefixtures("single_threaded")


def test_models_version_and_schema(server):
    assert (
        [model.id for model in server.openai.models.list()]
        == [server.openai.models.retrieve("m").id]
        == ["m"]
    )
    assert server.http.get("/version").json() == {"version": samebits.__version__}
    assert "/v1/chat/completions" in server.http.get("/openapi.json").json()["paths"]


def test_the_tokenizer_routes(server):
    def post(path, **body):
        return server.http.post(path, json=body).json()

    assert server.http.get("/tokenizer_info").json()["eos_token"] == "<|im_end|>"
    assert post("/tokenize", prompt="The capital<|im_end|>", add_special_tokens=False)["tokens"] == [
        504,
        3575,
        2,
    ]
    assert post("/detokenize", tokens=[504, 3575, 2]) == {"prompt": "The capital<|im_end|>"}
    chat = server.complete(messages=MESSAGES, max_tokens=0, return_token_ids=True)
    assert post("/tokenize", messages=MESSAGES)["tokens"] == chat["prompt_token_ids"]
    assert post("/detokenize", tokens=[-1])["error"]["param"] == "tokens"
    assert post("/tokenize")["error"]["param"] == "prompt"


def test_metrics_count_the_work(server):
    def samples(path):
        families = text_string_to_metric_families(server.http.get(path).text)
        return {sample.name: sample.value for family in families for sample in family.samples}

    before = samples("/metrics")
    server.complete(prompt=P5, max_tokens=3, n=2, ignore_eos=True)
    name = "samebits_time_to_first_token_seconds_count"
    eventually(lambda: samples("/prometheus/metrics")[name] == before[name] + 1)
    growth = {name: value - before.get(name, 0) for name, value in samples("/metrics").items()}
    assert (growth["samebits_prompt_tokens_total"], growth["samebits_generation_tokens_total"]) == (5, 6)


@pytest.mark.parametrize("header", ["", "Bearer wrong", "Basic secret-key", "Bearer é".encode()])
def test_the_api_key(server, header):
    def status(method, path):
        return server.http.request(method, path, headers={"Authorization": header}).status_code

    assert {
        status("POST", "/v1/completions"),
        status("POST", "/tokenize"),
        status("GET", "/server_info"),
    } == {401}
    assert {status("GET", "/health"), status("GET", "/metrics")} == {200}


def test_the_request_id_is_echoed_and_logged(server):
    body = {"prompt": "a private prompt", "max_tokens": 1}
    assert (
        server.http.post("/v1/completions", json=body, headers={"X-Request-Id": "id-7"}).headers[
            "x-request-id"
        ]
        == "id-7"
    )
    eventually(lambda: "Request id-7: 3 tokens in, 1 out" in server.log)
    assert server.http.get("/health", headers={"X-Request-Id": "two words"}).headers["x-request-id"].isalnum()


REFUSED = [
    ("logprobs", 60000),
    ("logit_bias", {"49152": 1}),
    ("logit_bias", {"word": 1}),
    ("seed", 2**64),
    ("prompt", [-1]),
    ("prompt", [49152]),
    ("prompt", []),
    ("prompt", [[]]),
    ("prompt", "\u0004"),
    ("prompt", "\ud800"),
    ("prompt", [1, "a"]),
    ("prompt", [True]),
    ("prompt", None),
    ("stop", [""]),
    ("stop_token_ids", [2**70]),
    ("temperature", float("nan")),
    ("top_p", 1.5),
    ("n", 0),
    ("priority", 2),
    ("max_completion_tokens", 5),
    ("n", 10**9),
    ("max_tokens", -1),
    ("min_tokens", 17),
    ("logprobs_mode", "cooked"),
    ("resume_token_ids", [[49152]]),
    ("suffix", "text"),
    ("response_format", {"type": "xml"}),
    ("stream_options", {"usage": True}),
    ("temprature", 1),
    ("model", "another"),
]
SOUND = [
    {"temperature": 1e-30},
    {"top_k": 99999999},
    {"top_k": 10**30},
    {"top_k": -1},
    {"seed": 2**64 - 1},
    {"top_p": 1e-300, "min_p": 1e-300},
    {"max_tokens": 10**30, "logit_bias": {"2": 100}},
    {"prompt_ignore_length": 10**30, "presence_penalty": 2},
    {"stop": None, "n": None, "suffix": None, "logit_bias": None, "stream_options": None},
]


def test_bad_requests_name_their_field_and_disturb_nobody(small_model, stack):
    server = stack(serving(small_model, speculative_config=None))

    def post(body):
        content = json.dumps({"prompt": P5} | body)
        return server.http.post(
            "/v1/completions", content=content, headers={"content-type": "application/json"}
        )

    bystander = {"prompt": P5, "max_tokens": 2000, "logprobs": 1, "seed": 0, "ignore_eos": True}
    with ThreadPoolExecutor() as pool:
        beside = pool.submit(server.stream, **bystander)
        eventually(lambda: server.metric("requests_running"))
        for field, value in REFUSED:
            response = post({field: value, "stream": True})
            error = response.json()["error"]
            assert (response.status_code, error["param"]) == (404 if field == "model" else 400, field), error
            assert error["message"].startswith(field)
            assert error.keys() == {"message", "type", "param", "code"}
        for body in SOUND:
            assert post(body).json()["usage"]["completion_tokens"] > 0
    assert [c["choices"] for c in beside.result()] == [c["choices"] for c in server.stream(**bystander)]


@pytest.mark.parametrize(
    "messages",
    [
        [],
        [{"role": "user", "contnet": "x"}],
        [{"role": "assistant", "content": None, "tool_calls": [{}]}],
        [{"role": "robot", "content": "x"}],
        [{"role": "user", "content": [{"type": "image_url"}]}],
        "text",
    ],
)
def test_bad_messages(server, messages):
    response = server.post({"messages": messages})
    assert (response.status_code, response.json()["error"]["param"]) == (400, "messages")


@pytest.mark.parametrize("content", [b"", b"{", b"[]", b"\xff\xfe\xfd", b"[" * 100_000])
def test_a_body_that_is_no_json_object(server, content):
    response = server.http.post(
        "/v1/completions", content=content, headers={"content-type": "application/json"}
    )
    assert response.status_code == 400
    assert "body" in response.json()["error"]["message"]


@pytest.fixture(scope="module")
def narrow_server(model):
    with serving(model, key="key", max_batch_size=4) as server:
        yield server


def test_an_oversized_body_is_refused_before_it_is_read(narrow_server):
    assert open_request(narrow_server, {}, **{"Content-Length": str(2**30)}).getresponse().status == 413


@pytest.mark.parametrize("stream", [True, False])
def test_a_disconnect_aborts_a_request_whether_running_or_queued(narrow_server, stream):
    body = {"prompt": P5, "max_tokens": 8000, "n": 4, "ignore_eos": True, "stream": stream}
    running = open_request(narrow_server, body)
    eventually(lambda: narrow_server.metric("requests_running") == 4)
    queued = open_request(narrow_server, body)
    eventually(lambda: narrow_server.metric("requests_waiting") == 4)
    queued.close()
    eventually(lambda: narrow_server.metric("requests_waiting") == 0)
    assert narrow_server.metric("requests_running") == 4
    running.close()
    narrow_server.await_idle()
    assert "Traceback" not in narrow_server.log


def test_an_end_token_that_only_the_config_names_is_reported(small_copy):
    (small_copy / "tokenizer_config.json").write_text("{}")  # As in GPT-2.
    with serving(small_copy) as server:
        assert server.http.get("/tokenizer_info").json()["eos_token"] == "<|im_end|>"
