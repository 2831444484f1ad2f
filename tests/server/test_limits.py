"""Each stated limit: what is within it is served, and what is past it is refused by name."""

import asyncio
import json
import resource
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from live_servers import join_chunks, routing, serving
from model_files import copy_model, edit_json
from support import MESSAGES, P5, chain, eventually

from samebits import InvalidRequestError, client_json
from samebits.server.bodies import read_body
from samebits.server.protocol import ChatRequest
from samebits.text.chat_template import ChatTemplate

pytestmark = pytest.mark.usefixtures("single_threaded")

SPARE_BYTES, MOST_SECONDS = 512 << 20, 5  # Of processor time, which the load on a machine leaves alone.


@pytest.fixture(scope="module")
def capped(small_model, tmp_path_factory):
    """A server that takes much more memory than it has at its start gets a MemoryError, and so a 500."""
    model = copy_model(small_model, tmp_path_factory.mktemp("long"))
    edit_json(model / "config.json", max_position_embeddings=10_000)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MALLOC_ARENA_MAX", "2")
        with serving(model) as worker, routing([], [worker], health_timeout=60) as router:
            for server in (worker, router):
                server.complete(prompt="a", max_tokens=1)
                process = psutil.Process(server.process.pid)
                process.rlimit(resource.RLIMIT_DATA, (process.memory_info().data + SPARE_BYTES,) * 2)
            yield {"worker": worker, "router": router}


@pytest.fixture(params=["worker", "router"])
def front(capped, request):
    return capped[request.param]


def post(server, body, path=None):
    chat = "messages" in body
    content = json.dumps(({} if chat or path else {"prompt": P5}) | body, separators=(",", ":"))
    path = path or ("/v1/chat/completions" if chat else "/v1/completions")
    return server.http.post(path, content=content, headers={"Content-Type": "application/json"})


def processor_seconds(servers):
    return sum(sum(psutil.Process(server.process.pid).cpu_times()[:2]) for server in servers)


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


def tools(count):
    return [{"type": "function", "function": {"name": f"f{index}"}} for index in range(count)]


def calling(arguments):
    return [{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}]


def deep_schema(depth):
    return {"type": "array", "items": deep_schema(depth - 1)} if depth > 1 else {"type": "null"}


def chained_tool(length):
    return {
        "function": {
            "name": "f",
            "strict": True,
            "parameters": {"properties": {"a": {"$ref": "#/$defs/d0"}}, "$defs": chain(length)["$defs"]},
        }
    }


def optional(count, **more):
    properties = {f"p{index}": {"type": "null"} for index in range(count)}
    return {
        "structured_outputs": {
            "json": {
                "type": "array",
                "minItems": 1,
                "items": {"type": "object", "properties": properties} | more,
            }
        }
    }


PAST = {
    "prompts": (lambda: {"prompt": ["a"] * 16_385}, "prompt: there may be at most 16384"),
    "n": (lambda: {"n": 1025}, "n: must be less than or equal to 1024"),
    "choices": (lambda: {"prompt": ["a"] * 17, "n": 1024}, "n: prompts times n"),
    "copies": (lambda: {"prompt": [[9] * 9000] * 16, "n": 1024}, "n: prompt tokens times n"),
    "repeats": (lambda: {"prompt": [[9] * 8000] * 3, "n": 1024, "echo": True}, "echo: unless streamed"),
    "scores": (
        lambda: {"prompt": [9] * 8000, "n": 8, "prompt_logprobs": 100},
        "max_response_entries=4000000",
    ),
    "stops": (lambda: {"stop": ["a"] * 257}, "stop: "),
    "a stop": (lambda: {"stop": "a" * 1025}, "at most 1024 characters"),
    "messages": (lambda: {"messages": MESSAGES * 65_537}, "messages: there may be at most 65536"),
    "tools": (lambda: {"messages": MESSAGES, "tools": tools(1025)}, "tools: there may be at most 1024"),
    "a text": (lambda: {"prompt": "a " * 8_000_000}, "cannot fit in 10000 tokens"),
    "texts": (lambda: {"prompt": ["a " * 30_000] * 250}, "cannot fit in the context"),
    "ids": (lambda: {"prompt": [12_345] * 2_700_000}, "cannot fit in the context"),
    "a grammar": (
        lambda: {"structured_outputs": {"grammar": "a" * 15_000_000}},
        "more than 1048576 characters",
    ),
    "a schema": (
        lambda: {"structured_outputs": {"json": {"const": "a" * 2**20}}},
        "more than 1048576 characters",
    ),
    "a deep schema": (lambda: {"structured_outputs": {"json": deep_schema(150)}}, "about 120 levels"),
    "optional properties": (lambda: optional(501), "more than 500 optional properties"),
    "optional properties, beside names that are none": (
        lambda: optional(501, required=["p"] * 9),
        "more than 500 optional",
    ),
    "a schema of many parts": (
        lambda: {"structured_outputs": {"json": {"enum": [{"a": 1}] * 200_000}}},
        "more than 1048576 characters",
    ),
    "a tool that crashes the compiler, behind a deep schema": (
        lambda: {
            "messages": MESSAGES,
            "tools": [chained_tool(12_000)],
            "prompt_token_ids": P5,
            "structured_outputs": {"json": deep_schema(150)},
        },
        "cannot be compiled",
    ),
    "nesting": (lambda: {"metadata": nested(200)}, "the body is nested more than 200 deep"),
    "nesting in a string": (
        lambda: {"messages": calling("[" * 100_000)},
        "arguments: is nested more than 200",
    ),
    "arrays": (lambda: {"metadata": [[]] * 5_000_000}, "more than 524288 arrays, objects and strings"),
    "strings": (lambda: {"stop": [""] * 5_000_000}, "more than 524288 arrays, objects and strings"),
    "bad items": (
        lambda: {"stop_token_ids": [None] * 1_000_000},
        "stop_token_ids.0: must be a valid integer",
    ),
    "listed ids": (lambda: {"bad_token_ids": [1] * (2**20 + 1)}, "bad_token_ids: there may be at most"),
}


@pytest.mark.parametrize("case", PAST)
def test_past_a_limit_the_refusal_is_clear_and_takes_little_memory_and_time(capped, front, case):
    body, message = PAST[case]
    before = processor_seconds(capped.values())
    response = post(front, body())
    assert processor_seconds(capped.values()) - before < MOST_SECONDS
    assert response.status_code == 400, response.text[:200]
    assert message in response.json()["error"]["message"]


WITHIN = {
    "a long salt for many prompts": lambda: {"prompt": ["a"] * 256, "cache_salt": "s" * 15_000_000},
    "stops": lambda: {"stop": [f"{index:1024}" for index in range(256)]},
    "nesting": lambda: {"messages": [MESSAGES[0] | {"extra": nested(197)}]},
    "nesting in a string": lambda: {"messages": calling(json.dumps({"a": nested(199)}))},
    "brackets in a text": lambda: {"user": '\\"[{' * 1_000_000},
    "a deep schema": lambda: {"structured_outputs": {"json": deep_schema(100)}},
    "optional properties": lambda: optional(500) | {"max_tokens": 12, "n": 8},
    "choices": lambda: {
        "structured_outputs": {"choice": [f"city_{i}" for i in range(9000)]},
        "max_tokens": 9,
    },
    "a schema in another script": lambda: {"structured_outputs": {"json": {"description": "é" * 1_000_000}}},
    "a bias for every token": lambda: {"logit_bias": dict.fromkeys(range(49_152), 0.5)},
    "half a surrogate pair": lambda: {
        "user": "\ud800",
        "cache_salt": "\udfff",
        "metadata": ["\ud800", 1e999],
    },
    "messages": lambda: {"messages": [{"role": "user", "content": ""}] * 65_536, "prompt_token_ids": P5},
}


@pytest.mark.parametrize("case", WITHIN)
def test_within_the_limits_a_request_is_served(front, case):
    response = post(front, {"max_tokens": 1} | WITHIN[case]())
    assert response.status_code == 200, response.text[:200]


@pytest.mark.parametrize(
    "body", [{"prompt": ["a", "\ud800"]}, {"temperature": float("nan")}, {"top_p": 1e999}, {"stop": "\ud800"}]
)
def test_the_router_refuses_in_a_workers_words(capped, body):
    errors = [post(server, body).json()["error"] for server in capped.values()]
    assert errors[0] == errors[1]
    assert errors[0]["param"] in body


@pytest.mark.parametrize(("excess", "status"), [(0, 200), (1, 413)])
def test_a_body_of_no_stated_length_is_counted_to_its_last_byte(front, excess, status):
    body = json.dumps({"prompt": P5, "max_tokens": 1}).ljust(2**24 + excess).encode()
    response = front.http.post(
        "/v1/completions", content=iter([body]), headers={"Content-Type": "application/json"}
    )
    assert response.status_code == status


@pytest.mark.parametrize(
    ("head", "status"),
    [
        ("1.1\r\nConnection: close", 413),
        ("1.1\r\nConnection: TE, close", 413),
        ("1.0", 413),
        ("1.0\r\nOrigin: http://other.test", 403),
    ],
)
def test_a_client_that_sends_all_before_it_reads_sees_the_refusal(front, head, status):
    request = f"POST /v1/completions HTTP/{head}\r\nHost: localhost\r\nContent-Length: {2**25}\r\n\r\n"
    with socket.create_connection(("127.0.0.1", front.port)) as connection:
        connection.sendall(request.encode() + b" " * 2**25)
        reply = connection.makefile("rb").read()
    assert (int(reply.split()[1]), list(json.loads(reply.partition(b"\r\n\r\n")[2]))) == (status, ["error"])


def test_the_tokenizer_routes_have_limits(front):
    assert "262144 tokens" in post(front, {"prompt": "a " * 300_000}, "/tokenize").text
    assert post(front, {"prompt": "1" * 262_144}, "/tokenize").json()["count"] == 262_144
    assert "262144 tokens" in post(front, {"prompt": "1" * 262_145}, "/tokenize").text
    assert "at most 1048576" in post(front, {"tokens": [1] * (2**20 + 1)}, "/detokenize").text


def test_a_template_cannot_multiply_a_variable():
    template = ChatTemplate("{% for message in messages %}{{ eos_token }}{% endfor %}", {})
    with pytest.raises(InvalidRequestError, match="more than 33554432 characters"):
        template.render(MESSAGES * 100, True, {"eos_token": "a" * 1_000_000})


@pytest.mark.parametrize("is_long", [False, True])
def test_only_a_long_body_leaves_the_event_loop(is_long):
    async def body():
        return json.dumps({"messages": MESSAGES * (2000 if is_long else 1)}).encode()

    def build(values):
        return ChatRequest.parse(values) and threading.current_thread()

    request = SimpleNamespace(body=body, headers={"content-type": "application/json; charset=utf-8"})
    assert (asyncio.run(read_body(request, build)) is not threading.current_thread()) == is_long


def test_a_stream_flows_while_a_template_is_rendered(small_model, tmp_path):
    endless = tmp_path / "endless.jinja"
    endless.write_text("{% for _ in range(99999) %}{% for _ in range(99999) %}{% endfor %}{% endfor %}")
    with ThreadPoolExecutor() as pool, serving(small_model, chat_template=str(endless)) as server:
        process, body = psutil.Process(server.process.pid), {"prompt": P5, "seed": 1, "ignore_eos": True}
        expected, idle = server.complete(**body)["choices"], process.cpu_times().user
        huge = [pool.submit(post, server, {"messages": MESSAGES}, path) for path in (None, "/tokenize")]
        eventually(lambda: process.cpu_times().user > idle + 0.5)
        assert join_chunks(server.stream(**body)) == expected
        assert not any(request.done() for request in huge)


def test_tokenizing_lets_other_threads_run(llm):
    """With no switch forced, this thread gets its turn only if the other lets go of the interpreter."""
    tokenizing, interval = (
        threading.Thread(target=llm.tokenizer.encode, args=["a " * 500_000]),
        sys.getswitchinterval(),
    )
    sys.setswitchinterval(100)
    try:
        tokenizing.start()
        assert tokenizing.is_alive()
    finally:
        sys.setswitchinterval(interval)
    tokenizing.join()


TEXTS = st.text('\\"[]{}a')
VALUES = st.recursive(TEXTS, lambda inner: st.lists(inner) | st.dictionaries(TEXTS, inner), max_leaves=8)


def depth_of(value):
    if isinstance(value, str):
        return 0
    return 1 + max(map(depth_of, value.values() if isinstance(value, dict) else value), default=0)


@given(VALUES)
def test_depth_is_counted_outside_strings_alone(value):
    room = client_json.MAX_NESTING - depth_of(value)
    text = "[" * room + json.dumps(value) + "]" * room
    assert client_json.parse_json(text) == json.loads(text)
    with pytest.raises(ValueError, match="nested"):
        client_json.parse_json(f"[{text}]")
