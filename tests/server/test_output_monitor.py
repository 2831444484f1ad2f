"""The write timeout and the bound on all unsent output, with a real engine and a fake ASGI connection."""

import asyncio
import json

import pytest
from model_files import random_model

from samebits import LLM
from samebits.server.app import create_app
from samebits.server.keys import Keys
from samebits.server.service import Service

LONG_REQUEST = {"prompt": [5, 6], "max_tokens": 8000, "ignore_eos": True, "n": 16}
SHORT_REQUEST = {"prompt": [5, 6], "max_tokens": 20, "ignore_eos": True}


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tiny")
    random_model(directory, tokenizer=False, vocab_size=128, num_hidden_layers=1)
    limits = {"max_buffered_output_bytes": 200_000, "max_queued_tokens": 2500}
    with LLM(directory, skip_tokenizer_init=True, num_threads=1, **limits) as llm:
        yield llm


@pytest.fixture
def app(llm, monkeypatch):
    monkeypatch.setattr("samebits.server.output_monitor.POLL_SECONDS", 0.01)
    return create_app(Service(llm._engine, llm._model, llm._controls, "m"), Keys())


async def post_completion(app, body, blocks_write=lambda data: False):
    """Return the status and the bytes received. A write for which `blocks_write` is true never returns."""
    incoming, messages = asyncio.Queue(), []
    incoming.put_nowait({"type": "http.request", "body": json.dumps(body).encode()})

    async def send(message):
        if "body" in message and blocks_write(message["body"]):
            await asyncio.Future()
        messages.append(message)

    headers = [(b"host", b"127.0.0.1"), (b"content-type", b"application/json")]
    scope = {"type": "http", "http_version": "1.1", "method": "POST", "path": "/v1/completions"}
    await asyncio.wait_for(app(scope | {"headers": headers, "query_string": b""}, incoming.get, send), 60)
    return messages[0]["status"], b"".join(message["body"] for message in messages[1:])


def is_chunk(data):
    return b'"choices"' in data


def test_a_stalled_stream_times_out_and_releases_its_reservation(app, monkeypatch):
    for module in ("output_monitor", "generation"):
        monkeypatch.setattr(f"samebits.server.{module}.WRITE_TIMEOUT_SECONDS", 0.1)
    body = SHORT_REQUEST | {"n": 16, "stream": True}  # max_queued_tokens admits one of these at a time.

    async def run_requests():
        assert await post_completion(app, body, lambda data: True) == (200, b"")
        status, events = await post_completion(app, body, is_chunk)
        assert (status, b"has not read the stream for 0.1 seconds" in events) == (200, True)

    asyncio.run(run_requests())


@pytest.mark.parametrize(("is_streamed", "expected_status"), [(False, 429), (True, 200)])
def test_only_the_largest_output_fails_above_the_total_bound(app, is_streamed, expected_status):
    async def run_requests():
        return await asyncio.gather(
            post_completion(app, LONG_REQUEST | {"stream": is_streamed}, is_chunk),
            post_completion(app, SHORT_REQUEST | {"max_tokens": 300}),
        )

    (status, content), (short_status, _) = asyncio.run(run_requests())
    assert (status, short_status) == (expected_status, 200)
    assert b"max_buffered_output_bytes=200000" in content
