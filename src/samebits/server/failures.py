"""Errors in OpenAI's shape."""

import json

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from samebits.engine.job import DeadEndError, ResponseTooLargeError
from samebits.errors import (
    ConflictError,
    EngineStoppedError,
    InvalidRequestError,
    QueueFullError,
    SamebitsError,
)
from samebits.schema import explain

STOPPED = "engine_stopped"  # The code that tells a router to try another worker.


def error_response(status: int, message: str, param: str | None = None, code: str | None = None) -> Response:
    kind = (
        "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    )
    body = {"error": {"message": message, "type": kind, "param": param, "code": code}}
    return Response(json.dumps(body), status, media_type="application/json")


def describe(error: Exception) -> Response:
    match error:
        case RequestValidationError():
            first = error.errors()[0]  # Of a query or a path, which its location starts with.
            param, message = explain(first | {"loc": first["loc"][1:]})
            return error_response(400, message, param)
        case InvalidRequestError():
            status = 404 if error.code == "model_not_found" else 400
            return error_response(status, str(error), error.param, error.code)
        case DeadEndError():
            return error_response(400, str(error), code="grammar_dead_end")
        case ResponseTooLargeError():
            return error_response(400, str(error), "max_tokens", "response_too_large")
        case ConflictError():
            return error_response(409, str(error))
        case EngineStoppedError():
            return error_response(503, str(error), code=STOPPED)
        case QueueFullError():
            response = error_response(429, str(error), code="queue_full")
            response.headers["Retry-After"] = "1"
            return response
        case HTTPException():
            response = error_response(error.status_code, error.detail)
            response.headers.update(error.headers or {})
            return response
        case SamebitsError():
            return error_response(500, str(error))
    # The message of an unexpected exception may quote a prompt.
    return error_response(500, f"the server failed with {type(error).__name__}; see its log")


def no_route(path: str) -> Response:
    return error_response(
        404, f"there is no route {path:.200}; /openapi.json lists those that exist, most under /v1"
    )


async def answer_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException) and error.status_code == 404:
        return no_route(request.scope["path"])
    return describe(error)
