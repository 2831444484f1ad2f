"""The routes of a worker."""

import contextlib
import secrets
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Request, Response
from starlette.types import ASGIApp

from samebits.conversation import Conversation
from samebits.engine.intake import MAX_CHOICES
from samebits.engine.job import Job
from samebits.engine.model_info import ModelInfo
from samebits.engine.prompts import Prompt, encode
from samebits.errors import InvalidRequestError, StartupError
from samebits.identity import digest_of
from samebits.machine import cache_folder
from samebits.server.admission import (
    BODY_BYTES_PER_TOKEN,
    TOKENS_PER_SEQUENCE,
    TokenBudget,
    count_job_tokens,
    limit_output,
)
from samebits.server.application import assemble
from samebits.server.bodies import json_response, read_body
from samebits.server.generation import Generation
from samebits.server.keys import Keys
from samebits.server.protocol import (
    ChatRequest,
    CompletionRequest,
    DetokenizeRequest,
    GenerationRequest,
    ReleaseRequest,
    TokenizeRequest,
)
from samebits.server.service import Service
from samebits.server.tokens import TOKENS_PATH, TokensRequest, TokensWriter
from samebits.server.writers import ChatWriter, CompletionWriter, Writer
from samebits.transfer.cluster_key import ClusterKey

router = APIRouter()


def create_app(service: Service, keys: Keys, is_exposed: bool = False) -> ASGIApp:
    """A worker that `is_exposed` to other machines is never keyless, even if its router is."""
    service.has_api_key = bool(keys.api)  # A router need enforce only the key that the user has set.
    if is_exposed and not keys.api:
        keys = replace(keys, api=secrets.token_hex())  # Nobody knows it, so only the cluster key gets in.
    if keys.api or keys.admin:
        with contextlib.suppress(StartupError):  # Without a cluster key, there can be no router.
            keys = replace(keys, cluster=ClusterKey(cache_folder()).bearer)
    token_budget = TokenBudget(service.model.settings.max_queued_tokens, service.metrics.refused)
    return assemble(router, service, keys, token_budget=token_budget)


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


# The generation routes call it themselves, since a dependency costs time in every request.
OwnService = Annotated[Service, Depends(_service)]


async def start_generation[Body: GenerationRequest](
    request: Request,
    body: Body,
    prompts: list[Prompt],
    create_writer: Callable[[Body, Job, ModelInfo, str], Writer],
) -> Generation:
    """Admit a request within the token budget. Its reservation is released when its response ends."""
    service, budget, owner = await _service(request), request.app.state.token_budget, object()
    body_tokens = len(await request.body()) // BODY_BYTES_PER_TOKEN
    sequence_count = min(len(prompts) * (body.best_of or body.n), MAX_CHOICES)
    try:
        # First an estimate, so that the requests that are being tokenized count too.
        budget.reserve(owner, body_tokens + sequence_count * TOKENS_PER_SEQUENCE)
        job = await service.prepare(body, prompts)
        writer = create_writer(body, job, service.model, service.name)
        limit_output(job, body.stream, service.model.settings.max_response_entries)
        budget.reserve(owner, count_job_tokens(job))
    except BaseException:
        budget.release(owner)
        raise
    body.clear_token_ids()
    return Generation(service, writer, partial(budget.release, owner))


@router.post("/v1/completions")
async def completions(request: Request) -> Response:
    body = await read_body(request, CompletionRequest.parse)
    return await start_generation(request, body, body.prompt, CompletionWriter)


@router.post("/v1/chat/completions")
async def chat_completions(request: Request) -> Response:
    body = await read_body(request, ChatRequest.parse)
    return await start_generation(request, body, [body], ChatWriter)


@router.post(TOKENS_PATH)
async def generate_tokens(request: Request) -> Response:
    body = await read_body(request, TokensRequest.parse)
    return await start_generation(request, body, [body.token_ids], TokensWriter)


@router.post("/release_handoff")
async def release_handoff(request: Request, service: OwnService) -> dict[str, str]:
    body = await read_body(request, ReleaseRequest.parse)
    for index in range(body.count):
        service.engine.leases.revoke(body.disagg_request_id + index)
    return {"status": "ok"}


@router.post("/tokenize")
async def tokenize(request: Request, service: OwnService) -> Response:
    return await service.read(_tokenize, await read_body(request, TokenizeRequest.parse))


def _tokenize(body: TokenizeRequest, service: Service) -> Response:
    service.check_model(body.model)
    if (body.prompt is None) == (body.messages is None):
        raise InvalidRequestError("prompt: give either prompt or messages", "prompt")
    chat = {name: getattr(body, name, None) for name in Conversation.model_fields}
    prompt = Conversation.parse(chat) if body.prompt is None else body.prompt
    tokens = encode(service.model, prompt, body.add_special_tokens).ids
    return json_response({"tokens": tokens, "count": len(tokens), "max_model_len": service.model.max_seq_len})


@router.post("/detokenize")
async def detokenize(request: Request, service: OwnService) -> Response:
    return await service.read(_detokenize, await read_body(request, DetokenizeRequest.parse))


def _detokenize(body: DetokenizeRequest, service: Service) -> Response:
    service.check_model(body.model)
    tokens = service.model.check_ids(body.tokens, "tokens")
    return json_response(
        {"prompt": service.model.need_tokenizer("tokens").decode(tokens, body.skip_special_tokens)}
    )


@router.get("/tokenizer_info")
async def tokenizer_info(service: OwnService) -> dict[str, str | None]:
    tokenizer = service.model.need_tokenizer("tokenizer_info")
    # lm-evaluation-harness needs one, and GPT-2 names its own only by id.
    eos = {"eos_token": tokenizer.decode(sorted(service.model.eos_ids)[:1]) or None}
    return (
        eos
        | tokenizer.special_tokens
        | {"chat_template": tokenizer.template.source if tokenizer.template else None}
    )


@router.get("/v1/models")
async def models(service: OwnService) -> dict[str, Any]:
    return {"object": "list", "data": [await model(service.name, service)]}


@router.get("/v1/models/{name:path}")
async def model(name: str, service: OwnService) -> dict[str, Any]:
    service.check_model(name)
    return {
        "id": name,
        "object": "model",
        "created": service.created,
        "owned_by": "samebits",
        "max_model_len": service.model.max_seq_len,
    }


@router.get("/server_info")
async def server_info(service: OwnService) -> dict[str, Any]:
    return {
        **service.controls.state(),
        "is_changing": service.num_controls > 0,
        "identity": service.model.identity.parts,
        "name": service.name,
        "has_api_key": service.has_api_key,
        "cluster_id": service.model.exchange and service.model.exchange.cluster_id,
        "settings": service.model.settings.model_dump(mode="json"),
        "sampling_defaults": service.model.sampling_defaults,
        "eos_token_ids": sorted(service.model.eos_ids),
    }


@router.get("/health")
async def health(request: Request, service: OwnService) -> dict[str, str]:
    service.check_ready()
    return {
        "status": "ok",
        "instance": request.app.state.instance,
        "weights": digest_of(service.controls.weights),
    }
