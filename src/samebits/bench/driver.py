"""Sends requests on a schedule, and times what comes back."""

import asyncio
import gc
import re
import time
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from functools import partial

from samebits.bench.client import Body, Client, Endpoint, Piece, connect, parse_object
from samebits.errors import RequestError, SamebitsError

_HAS_CHOICE = re.compile(rb'"choices":\s*\[\s*\{')
_ROLE_ALONE = re.compile(rb'(?=.*"role":\s*"assistant")(?!.*"(?:reasoning_)?content":\s*"[^"])')


@dataclass
class Reply:
    """Times are seconds since the run began."""

    prompt_tokens: int = 0
    completion_tokens: int = 0
    token_times: list[float] = field(default_factory=list)  # Of each delivery of one token or more.
    cached_tokens: int = 0
    sent_at: float = 0
    finished_at: float = 0
    error: SamebitsError | None = None


@dataclass
class Run:
    seconds: float
    replies: list[Reply]


type Send = Callable[[Body, float], Awaitable[Reply]]  # Also takes the `perf_counter` at which the run began.


def stop_at_error(reply: Reply) -> None:
    if reply.error:
        raise reply.error


@dataclass(frozen=True)
class Load:
    bodies: list[Body]
    delays: Iterable[float] = ()  # Seconds from the start until each is due. By default, all are at once.
    concurrency: int | None = None  # A request that is due waits while this many are open.
    on_reply: Callable[[Reply], None] = stop_at_error

    async def play(self, send: Send) -> Run:
        seats, start = asyncio.Semaphore(self.concurrency or len(self.bodies)), time.perf_counter()

        async def request(body: Body, delay: float) -> Reply:
            await asyncio.sleep(start + delay - time.perf_counter())
            async with seats:
                reply = await _timed(send, body, start)
            self.on_reply(reply)
            return reply

        delays = list(self.delays) or [0] * len(self.bodies)
        gc.freeze()  # Or a full collection here would show as a gap in the streams.
        try:
            replies = await asyncio.gather(*map(request, self.bodies, delays, strict=True))
        finally:
            gc.unfreeze()
        return Run(time.perf_counter() - start, replies)


async def _timed(send: Send, body: Body, start: float) -> Reply:
    sent_at = time.perf_counter() - start
    try:
        reply = await send(body, start)
    except SamebitsError as error:
        reply = Reply(error=error)
    reply.sent_at, reply.finished_at = sent_at, time.perf_counter() - start
    return reply


def play_http(endpoint: Endpoint, load: Load) -> Run:
    async def play() -> Run:
        async with connect(endpoint) as client:
            return await load.play(partial(_send, client))

    return asyncio.run(play())


async def _send(client: Client, body: Body, start: float) -> Reply:
    response = await client.generate(body)
    events = response.events
    reply = _count_tokens(events)
    if response.is_stream:
        if "messages" in body:
            events = [event for event in events if not _ROLE_ALONE.match(event.data)]
        times = [at - start for at, data in events if _HAS_CHOICE.search(data)]
        reply.token_times = times[: reply.completion_tokens]  # A last event may only say why it ended.
    return reply


def _count_tokens(events: list[Piece]) -> Reply:
    """Some servers count each choice apart, and some send a running count beside each token."""
    reply, totals, running = Reply(), [], {}
    for event in (parse_object(data) for _, data in events if b'"prompt_tokens"' in data):
        match event:
            case {"usage": {"prompt_tokens_details": {"cached_tokens": int(count)}}}:
                reply.cached_tokens = count
        match event:
            case {"usage": {"prompt_tokens": int(prompt), "completion_tokens": int(count)}}:
                reply.prompt_tokens = prompt
                if (index := _only_choice(event)) is None:
                    totals.append(count)
                else:
                    running[index] = count
    if not (totals or running):
        raise RequestError("a reply ended without `usage`, so its tokens cannot be counted")
    reply.completion_tokens = sum(totals or running.values())
    return reply


def _only_choice(event: Body) -> int | None:
    match event.get("choices"):
        case [{"index": int(index)}]:
            return index
    return None
