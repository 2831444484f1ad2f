"""Bugs and device errors, planted in a real engine behind a real server."""

import contextlib
import itertools
import logging
import socket
import threading

import httpx
import openai
import pytest
from support import P5, eventually, ids, run

from samebits import LLM, RequestError
from samebits.backends.cpu.runner import CpuRunner
from samebits.core.scheduler import Scheduler
from samebits.server.app import create_app
from samebits.server.keys import Keys
from samebits.server.lifecycle import Server
from samebits.server.service import Service

SECRET = 31337


def fail_on_secret(monkeypatch, owner, method):
    """Make a step that holds SECRET fail, with a message that quotes it."""
    doomed, launch, original = [], CpuRunner.launch, getattr(owner, method)

    def watch(runner, plan):
        has_secret = any(SECRET in chunk.tokens for chunk in plan.chunks)
        if has_secret and method == "launch":
            raise KeyError(SECRET)
        doomed.append(has_secret)
        launch(runner, plan)

    def fail(*args):
        result = original(*args)
        if doomed and doomed.pop(0):
            raise KeyError(SECRET)
        return result

    monkeypatch.setattr(owner, method, fail)
    monkeypatch.setattr(CpuRunner, "launch", watch)


@pytest.mark.parametrize("method", ["launch", "collect"])
def test_an_error_in_a_step_fails_only_its_requests(small_model, monkeypatch, caplog, method):
    fail_on_secret(monkeypatch, CpuRunner, method)
    with LLM(small_model, max_batch_size=1) as llm:
        before = run(llm, P5)
        for _ in range(12):
            bad, queued = llm.generate_async([*P5, SECRET]), llm.generate_async(P5)
            with pytest.raises(RequestError, match="its step failed with KeyError"):
                bad.result()
            assert queued.result().outputs == [before]
    assert f"Request {bad.request_id} failed" in caplog.text
    assert str(SECRET) not in caplog.text


@pytest.mark.parametrize("method", ["launch", "collect"])
def test_a_step_that_fails_once_is_recomputed_with_the_same_bits(small_model, monkeypatch, caplog, method):
    common = {"max_tokens": 12, "ignore_eos": True, "logprobs": 3, "seed": 1}
    params = [common | {"temperature": 1, "n": 2, "prompt_logprobs": 1}, common | {"repetition_penalty": 2}]
    prompts, original = [ids(70), P5], getattr(CpuRunner, method)

    def fail_once(*arguments):
        result = original(*arguments) if method == "collect" else None
        if next(calls) == failing_call:
            raise KeyError(SECRET)
        return result if method == "collect" else original(*arguments)

    with LLM(small_model, max_num_tokens=32) as llm:
        expected = [result.outputs for result in llm.generate(prompts, params, use_tqdm=False)]
        monkeypatch.setattr(CpuRunner, method, fail_once)
        for failing_call in range(12):  # noqa: B007
            llm.reset_prefix_cache()
            calls = itertools.count()
            assert [result.outputs for result in llm.generate(prompts, params, use_tqdm=False)] == expected
    assert caplog.text.count("its requests are retried") == 12


@pytest.mark.parametrize("method", ["launch", "collect"])
def test_a_request_that_always_fails_ends_no_other_in_its_batch(small_model, monkeypatch, caplog, method):
    fail_on_secret(monkeypatch, CpuRunner, method)
    params = {"max_tokens": 40, "ignore_eos": True, "logprobs": 1}
    with LLM(small_model, speculative_config=None) as llm:
        expected = llm.generate(P5, params).outputs
        llm.pause_generation()
        first, failing, last = (llm.generate_async(prompt, params) for prompt in (P5, [SECRET], P5))
        llm.resume_generation()
        with pytest.raises(RequestError, match="its step failed with KeyError"):
            failing.result()
        assert first.result().outputs == last.result().outputs == expected
    assert (caplog.text.count("its requests are retried"), caplog.text.count("failed in a retry")) == (1, 1)


def test_a_request_survives_failed_steps_with_tokens_between_them(small_model, monkeypatch, caplog):
    params, launch, calls = {"max_tokens": 30, "ignore_eos": True}, CpuRunner.launch, itertools.count()

    def fail_periodically(runner, plan):
        if next(calls) % 5 == 4:
            raise KeyError(SECRET)
        launch(runner, plan)

    with LLM(small_model, speculative_config=None) as llm:
        expected = llm.generate(P5, params).outputs
        monkeypatch.setattr(CpuRunner, "launch", fail_periodically)
        assert llm.generate(P5, params).outputs == expected
    assert caplog.text.count("its requests are retried") > 2


def test_a_device_that_keeps_failing_stops_the_engine(small_model, monkeypatch):
    fail_on_secret(monkeypatch, CpuRunner, "launch")
    with LLM(small_model) as llm:
        for _ in range(10):
            with pytest.raises(RequestError):
                run(llm, [SECRET])
        with pytest.raises(RequestError, match="the engine has failed"):
            run(llm, P5)


def test_the_watchdog_fails_only_the_stuck_request_and_says_why(small_model, monkeypatch, caplog):
    with LLM(small_model, kv_cache_config={"max_tokens": 256}) as llm:
        pool = llm._engine._loop._scheduler.cache.pool
        leaked = [pool.allocate() for _ in range(4)]
        stuck, behind = llm.generate_async(ids(200)), llm.generate_async(P5)
        with pytest.raises(RequestError, match="stuck"):
            stuck.result()
        assert behind.result().outputs[0].length == 32
    (record,) = [record for record in caplog.records if record.levelno == logging.ERROR]
    assert f"Request {stuck.request_id} failed" in record.message
    assert (
        f"need 7 KV blocks, and {len(leaked)} of 8 are held. Raise kv_cache_config.max_tokens"
        in record.message
    )


def test_the_watchdog_sees_a_request_that_steps_pass_over(small_model, monkeypatch):
    with LLM(small_model, speculative_config=None) as llm:
        endless = {"max_tokens": None, "ignore_eos": True}
        stuck, other = (llm.generate_async(P5, endless, streaming=True) for _ in range(2))
        next(iter(other))
        stuck._live.job.requests[0].sequences[0].num_wanted = lambda step: 0
        with pytest.raises(RequestError, match="stuck"):
            stuck.result()
        assert other.result().outputs[0].finish_reason == "length"


@contextlib.contextmanager
def serving_here(llm):
    service = Service(llm._engine, llm._model, llm._controls, "m")
    server = Server(create_app(service, Keys()), service, 0, "")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        eventually(lambda: server.started)
        try:
            yield url, openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)
        finally:
            server.handle_exit(0, None)
            thread.join()


def test_a_failed_engine_says_so_on_health_and_in_every_stream(model, monkeypatch, caplog):
    fail_on_secret(monkeypatch, Scheduler, "apply")
    with LLM(model) as llm, serving_here(llm) as (url, client):
        request = {"model": "m", "max_tokens": 8000, "extra_body": {"ignore_eos": True}}
        streams = [client.completions.create(prompt=P5, stream=True, **request) for _ in range(3)]
        with pytest.raises(openai.InternalServerError):
            client.completions.create(prompt=[SECRET], **request)
        for stream in streams:
            with pytest.raises(openai.APIError, match="the engine has failed with KeyError"):
                list(stream)
        health = httpx.get(f"{url}/health")
    assert (health.status_code, health.json()["error"]["message"]) == (
        503,
        "the engine has failed with KeyError",
    )
    assert "in fail" in caplog.text
    assert str(SECRET) not in caplog.text


def test_a_bug_in_a_route_is_a_500_that_logs_no_content(small_model, monkeypatch, caplog):
    monkeypatch.setattr("samebits.server.service.make_job", lambda model, prompts, *_: {}[prompts[0]])
    with LLM(small_model) as llm, serving_here(llm) as (_, client):
        with pytest.raises(openai.InternalServerError, match="KeyError"):
            client.completions.create(model="m", prompt=str(SECRET))
        eventually(lambda: "met a bug" in caplog.text)
    assert str(SECRET) not in caplog.text
