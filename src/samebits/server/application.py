"""What a worker and the router share: some routes, the gate and the handling of errors."""

import uuid

from fastapi import APIRouter, Request, Response
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from samebits.errors import SamebitsError
from samebits.server import controls, playground
from samebits.server.admission import TokenBudget
from samebits.server.failures import answer_error
from samebits.server.gate import Gate
from samebits.server.keys import Keys
from samebits.server.openapi import DescribedApp
from samebits.server.served import Served, served
from samebits.version import VERSION

shared = APIRouter()


@shared.get("/version")
async def version() -> dict[str, str]:
    return {"version": VERSION}


@shared.get("/metrics")
@shared.get("/prometheus/metrics")
async def metrics(request: Request) -> Response:
    return Response(generate_latest(served(request).registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)


def assemble(
    routes: APIRouter, service: Served, keys: Keys, token_budget: TokenBudget | None = None
) -> ASGIApp:
    # The documentation pages would load scripts from another host.
    app = DescribedApp(title="samebits", version=VERSION, docs_url=None, redoc_url=None)
    app.state.service, app.state.instance = service, uuid.uuid4().hex
    app.state.token_budget = token_budget
    for part in (routes, shared, controls.routes, playground.routes):
        app.include_router(part)
    for kind in (SamebitsError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, answer_error)
    return Gate(app, keys, app.state.instance)
