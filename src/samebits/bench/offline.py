"""The bodies that a server takes, sent to an engine in this process."""

import asyncio
import time
from functools import partial
from typing import Any

from samebits.bench.client import Body
from samebits.bench.driver import Load, Reply, Run
from samebits.conversation import Conversation
from samebits.generator import Generator
from samebits.outputs import RequestOutput


def play_python(llm: Generator, load: Load) -> Run:
    """Each request is submitted by itself, and timed as one from a server is."""
    return asyncio.run(load.play(partial(_send, llm)))


async def _send(llm: Generator, body: Body, start: float) -> Reply:
    prompt = Conversation.parse({"messages": body["messages"]}) if "messages" in body else body["prompt"]
    is_stream = bool(body.get("stream"))
    result = llm.generate_async(prompt, _params(body), streaming=is_stream)
    times = [time.perf_counter() - start async for _ in result]
    reply = _count_tokens(result)
    reply.token_times = times[: reply.completion_tokens] if is_stream else []
    return reply


def _params(body: Body) -> dict[str, Any]:
    params = {key: body[key] for key in body.keys() - {"prompt", "messages", "stream", "echo"}}
    return params | ({"prompt_logprobs": body.get("logprobs")} if body.get("echo") else {})


def _count_tokens(result: RequestOutput) -> Reply:
    generated = sum(output.length for output in result.outputs)
    return Reply(len(result.prompt_token_ids), generated, cached_tokens=result.cached_tokens)
