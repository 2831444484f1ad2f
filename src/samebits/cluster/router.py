"""The router's routes. To a client it is one server."""

import contextlib
import json
import math
from collections.abc import Callable
from typing import Any
from urllib.parse import quote

import msgspec
from fastapi import APIRouter, Request, Response

from samebits.client_json import Json
from samebits.cluster.fleet import Fleet
from samebits.cluster.relay import Relay, relayed
from samebits.cluster.workers import WORKER_FAULTS
from samebits.errors import EngineStoppedError, InvalidRequestError
from samebits.schema import FieldError
from samebits.server.bodies import read_body
from samebits.server.tokens import TOKENS_PATH, flatten

routes = APIRouter()

_NAME = {"name": "name", "in": "path", "required": True, "schema": {"type": "string"}}


def _fleet(request: Request) -> Fleet:
    fleet: Fleet = request.app.state.service
    return fleet


async def _json_body(request: Request, reshape: Callable[[Json], Json] = dict) -> Json:
    """Workers validate it, so whatever they can parse has to reach them unchanged."""
    try:
        return await read_body(request, lambda body: _encodable(reshape(body)), parse_float=_number)
    except FieldError as error:
        raise InvalidRequestError(f"{error.field:.100}: {error}", error.field[:100]) from None


def _number(text: str) -> float | msgspec.Raw:
    """msgspec would write NaN and infinity as null, which means the default."""
    return number if math.isfinite(number := float(text)) else msgspec.Raw(text)


def _encodable(body: Json) -> Json:
    """msgspec cannot write half of a surrogate pair, so a field with one is written here."""
    for name, value in body.items():
        if not name.isascii():
            raise FieldError(name.encode(errors="replace").decode(), "unknown name")
        try:
            msgspec.json.encode(value)
        except UnicodeEncodeError:
            body[name] = msgspec.Raw(
                json.dumps(value, default=lambda raw: float(bytes(raw)), separators=(",", ":"))
            )
    return body


@routes.post("/v1/completions")
@routes.post("/v1/chat/completions")
async def generate(request: Request) -> Response:
    return _relay(request, await _json_body(request))


@routes.post(TOKENS_PATH)
async def generate_tokens(request: Request) -> Response:
    return _relay(request, await _json_body(request, flatten))


def _relay(request: Request, body: Json) -> Response:
    fleet = _fleet(request)
    fleet.check_ready()
    if body.get("disaggregated_params") is not None:
        raise InvalidRequestError("disaggregated_params: the router makes its own", "disaggregated_params")
    fleet.requests.inc()
    return Relay(fleet, request.scope["path"], body)


@routes.post("/tokenize")
@routes.post("/detokenize")
@routes.get("/tokenizer_info")
@routes.get("/server_info")
@routes.get("/v1/models")
@routes.get("/v1/models/{name:path}", openapi_extra={"parameters": [_NAME]})
async def ask_any_worker(request: Request) -> Response:
    fleet, path = _fleet(request), request.scope["path"]
    if name := request.path_params.get("name"):
        if not name.strip("."):
            raise InvalidRequestError("model: no such model", "model", "model_not_found")
        path = f"/v1/models/{quote(name, safe='')}"
    body = msgspec.json.encode(await _json_body(request)) if request.method == "POST" else None
    for _ in range(1 + fleet.config.max_retries):
        with contextlib.suppress(*WORKER_FAULTS):
            async with fleet.call(
                await fleet.pick_decoder([]), path, body, request.scope["request_id"]
            ) as reply:
                return await relayed(reply)
    raise EngineStoppedError("no worker answered")


@routes.get("/health")
async def health(request: Request) -> dict[str, str]:
    _fleet(request).check_ready()
    if not _fleet(request).decode.ready():
        raise EngineStoppedError("no generation worker is ready; /cluster_info says why")
    return {"status": "ok"}


@routes.get("/cluster_info")
async def cluster_info(request: Request) -> dict[str, Any]:
    groups = {"context_servers": _fleet(request).prefill, "generation_servers": _fleet(request).decode}
    return {
        name: [
            {"url": worker.url, "problem": worker.problem, "open_requests": worker.num_open}
            for worker in group.workers
        ]
        for name, group in groups.items()
    }
