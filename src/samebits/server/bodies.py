"""The JSON bodies of requests and replies, on a worker and on the router.

FastAPI would parse and validate a request's on the event loop, where a large one holds up every stream.
"""

import asyncio
import json
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import msgspec
from fastapi import Request, Response
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect

from samebits.client_json import LONG_JSON, parse_json
from samebits.errors import InvalidRequestError

_JSON_TYPE = re.compile(r"\s*application/([^;]*\+)?json\s*(;|$)", re.IGNORECASE)
_NO_OBJECT = "the body must be a JSON object, sent as application/json"
# More would only take turns at the GIL, each with a parsed body in memory.
_threads = ThreadPoolExecutor(2, "samebits-body")


def is_json(headers: Headers) -> bool:
    """A web page can post other types to any port without asking."""
    return bool(_JSON_TYPE.match(headers.get("content-type", "")))


async def read_body[T](
    request: Request,
    build: Callable[[dict[str, Any]], T],
    is_optional: bool = False,
    parse_float: Callable[[str], Any] = float,
) -> T:
    """What `build` makes of the body's JSON object."""
    try:
        data = await request.body()
    except ClientDisconnect:
        raise InvalidRequestError("the body was cut short") from None
    if is_optional and data.strip() in (b"", b"null"):
        return build({})
    if not is_json(request.headers):
        raise InvalidRequestError(_NO_OBJECT)
    if len(data) < LONG_JSON:
        return build(_as_object(data, parse_float))
    return await asyncio.wrap_future(_threads.submit(lambda: build(_as_object(data, parse_float))))


def json_response(content: Any) -> Response:
    return Response(msgspec.json.encode(content), media_type="application/json")


def _as_object(data: bytes, parse_float: Callable[[str], Any]) -> dict[str, Any]:
    try:
        text = data.decode(json.detect_encoding(data), "surrogatepass")
        values = parse_json(text, parse_float)
    except UnicodeError:
        raise InvalidRequestError("the body is not valid UTF-8") from None
    except ValueError as error:
        raise InvalidRequestError(f"the body {error}") from None
    if not isinstance(values, dict):
        raise InvalidRequestError(_NO_OBJECT)
    return values
