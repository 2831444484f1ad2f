"""One generation request through the router: a prefill, a decode, and as many failovers as it takes."""

import asyncio
import contextlib
import logging
import secrets
from enum import Enum, auto
from typing import Any

import msgspec
from fastapi import Response
from pydantic import TypeAdapter, ValidationError
from starlette.types import Receive, Scope, Send

from samebits.client_json import Json
from samebits.cluster.fleet import Fleet, Reply
from samebits.cluster.prefill import Prefill
from samebits.cluster.transcript import Transcript
from samebits.cluster.workers import WORKER_FAULTS, Worker
from samebits.engine.intake import MAX_CHOICES
from samebits.errors import EngineStoppedError, InvalidRequestError, SamebitsError, without_message
from samebits.server.failures import STOPPED
from samebits.server.sse import (
    DONE,
    KEEP_ALIVE,
    await_disconnect,
    error_event,
    event,
    send_events,
    start_stream,
)

logger = logging.getLogger(__name__)

_ADAPTERS: dict[str, TypeAdapter[Any]] = {"n": TypeAdapter(int)}
_ADAPTERS |= dict.fromkeys(("stream", "return_token_ids", "echo"), TypeAdapter(bool))


class Outcome(Enum):
    """Of one attempt on one worker."""

    ANSWERED = auto()  # The client has its whole answer, or an error that no other worker would avoid.
    LOST = auto()
    FULL = auto()


class Relay(Response):
    """Workers validate the body. The router only fixes the seeds, so that any of them gives one answer."""

    def __init__(self, fleet: Fleet, path: str, body: Json) -> None:
        super().__init__()
        self._fleet, self._path = fleet, path
        _coerce(body)
        prompt = body.get("prompt", body.get("token_ids"))
        self._prompts = (
            prompt if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int) else [prompt]
        )
        if len(self._prompts) > MAX_CHOICES:
            raise InvalidRequestError(f"prompt: there may be at most {MAX_CHOICES}", "prompt")
        if body.get("seed") is None and body.get("prompt_seeds") is None:
            body["prompt_seeds"] = [secrets.randbits(53) for _ in self._prompts]
        self._body, self._transcript = body, Transcript(body, len(self._prompts))
        self._is_streaming = False
        self._full: set[Worker] = set()
        self._score_versions: dict[int, list[str]] = {}  # Those sent, by choice.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._scope, self._receive, self._send = scope, receive, send
        self._fleet.num_open += 1
        tasks = [asyncio.create_task(self._serve()), asyncio.create_task(await_disconnect(receive))]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
        finally:
            self._fleet.num_open -= 1
            for task in tasks:
                task.cancel()

    async def _serve(self) -> None:
        self._prefill = prefill = Prefill(
            self._fleet, self._path, self._body, self._prompts, self._scope["request_id"]
        )
        try:
            hashes = await prefill.hash_prompts()
            worker = await self._fleet.pick_decoder(hashes)
            handoff = await prefill.run(worker, hashes)
            if worker not in self._fleet.decode.ready():  # It may have restarted, or missed an update.
                worker = await self._pick_again(hashes)
            await self._decode(worker, hashes, handoff)
        except Exception as error:
            if not self._is_streaming:
                raise
            if not isinstance(error, SamebitsError):
                logger.error(
                    "Request %s failed in mid-stream\n%s", self._scope["request_id"], without_message(error)
                )
            await send_events(self._send, error_event(error), last=True)
        finally:
            prefill.release()

    async def _decode(self, worker: Worker, hashes: list[int], handoff: Json) -> None:
        fleet, traits, num_fruitless = self._fleet, worker.traits, 0
        while True:
            num_before, outcome = self._transcript.num_tokens, Outcome.LOST
            worker.remember(hashes)
            with contextlib.suppress(*WORKER_FAULTS):
                outcome = await self._attempt(worker, handoff)
            if outcome == Outcome.ANSWERED:
                return
            if outcome == Outcome.LOST:
                num_fruitless = num_fruitless + 1 if self._transcript.num_tokens == num_before else 0
                if num_fruitless > fleet.config.max_retries:
                    raise EngineStoppedError(f"the request failed on {num_fruitless} workers in a row")
                fleet.failovers.inc()
                logger.info("Request %s moves to another worker", self._scope["request_id"])
            if self._full.issuperset(fleet.decode.ready()):
                # An answer that has begun is not turned away. It waits for room.
                await asyncio.sleep(fleet.config.health_interval * bool(self._full))
                self._full.clear()
            worker = await self._pick_again(hashes)
            if self._is_streaming:
                _check_successor(traits, worker)

    async def _pick_again(self, hashes: list[int]) -> Worker:
        await self._fleet.controls.until_agreed()
        return await self._fleet.pick_decoder(hashes, self._full)

    async def _attempt(self, worker: Worker, handoff: Json) -> Outcome:
        body = self._body | handoff
        if body.get("stream"):
            if self._transcript.num_tokens:  # The lease has been used.
                body.pop("disaggregated_params", None)
            body |= {
                "return_token_ids": body.get("return_token_ids") or True
            } | self._transcript.continuation()
        async with self._fleet.call(
            worker, self._path, msgspec.json.encode(body), self._scope["request_id"]
        ) as reply:
            if reply.status == 429:
                self._full.add(worker)
                if self._is_streaming or not self._full.issuperset(self._fleet.decode.ready()):
                    return Outcome.FULL
            if reply.headers.get("content-type", "").startswith("text/event-stream"):
                return await self._stream(worker, reply)
            response = await relayed(reply)
        if self._is_streaming:
            await send_events(self._send, b"data: %b\n\n" % bytes(response.body), last=True)
        else:
            await response(self._scope, self._receive, self._send)
        return Outcome.ANSWERED

    async def _stream(self, worker: Worker, reply: Reply) -> Outcome:
        if not self._is_streaming:
            self._is_streaming = True
            await start_stream(self._send)
        rest = b""
        while data := await reply.read_some():
            *received, rest = (rest + data).split(b"\n\n")
            events, outcome = self._edit(received)
            await send_events(self._send, events, last=outcome == Outcome.ANSWERED)
            if self._transcript.num_tokens and len(self._prompts) == 1:  # Of several, some may still wait.
                self._prefill.release()
            if outcome == Outcome.LOST:
                worker.report("it is stopping")
            if outcome:
                return outcome
        raise ConnectionError("the stream ended early")

    def _edit(self, received: list[bytes]) -> tuple[bytes, Outcome | None]:
        """The events to pass on, and how the worker's stream ended, if it has."""
        events = b""
        for raw in received:
            if raw + b"\n\n" == DONE:
                return events + DONE, Outcome.ANSWERED
            if raw + b"\n\n" == KEEP_ALIVE:
                events += KEEP_ALIVE
                continue
            chunk = msgspec.json.decode(raw.removeprefix(b"data: "))
            if error := chunk.get("error"):
                return (
                    (events, Outcome.LOST)
                    if error["code"] == STOPPED
                    else (events + event(chunk), Outcome.ANSWERED)
                )
            if edited := self._transcript.edit(chunk):
                for choice in edited["choices"]:
                    if "prompt_weight_versions" in choice:
                        self._reconcile_score_versions(choice)
                events += event(edited)
        return events, None

    def _reconcile_score_versions(self, choice: Json) -> None:
        """After a failover the prompt is scored again, but the client keeps the scores that it has."""
        sent, versions = self._score_versions, choice.pop("prompt_weight_versions")
        if choice["index"] not in sent:
            if sent and "prompt" not in self._body:  # Only a completion has scores in each choice.
                versions = next(iter(sent.values()))
            sent[choice["index"]] = choice["prompt_weight_versions"] = versions


def _coerce(body: Json) -> None:
    """Read as a worker will the fields that the router acts on. What cannot be read, a worker refuses."""
    for name, adapter in _ADAPTERS.items():
        if isinstance(body.get(name), str | float):
            with contextlib.suppress(ValidationError):
                body[name] = adapter.validate_python(body[name])


def _check_successor(traits: dict[str, str], worker: Worker) -> None:
    """An answer goes on under new weights only if an update has brought them."""
    changed = {name for name, value in traits.items() if worker.traits.get(name, value) != value}
    changed -= {"served_model_name", "tokens_per_block", "cluster key"}
    if changed := changed - {"weights", "weight_version"} if worker.is_updated else changed:
        what = "have another max_seq_len" if changed == {"max_seq_len"} else "serve another model"
        raise EngineStoppedError(f"the workers now {what} than this answer began on")


async def relayed(reply: Reply) -> Response:
    headers = {name: reply.headers[name] for name in ("Content-Type", "Retry-After") if name in reply.headers}
    return Response(await reply.read(), reply.status, headers)
