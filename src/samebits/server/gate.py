"""What every request passes first: its id, its origin, its key, its instance and the limit on its size.

This is plain ASGI, since Starlette's `BaseHTTPMiddleware` would hide disconnects from the routes.
"""

import logging
import re
import uuid

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from samebits.errors import without_message
from samebits.server import controls, playground
from samebits.server.failures import error_response, no_route
from samebits.server.inflow import Inflow
from samebits.server.keys import Keys, is_among
from samebits.server.origins import Origins

logger = logging.getLogger(__name__)

INSTANCE_HEADER = "X-Samebits-Instance"
OPEN_PATHS = {"/health", "/version", "/metrics", "/prometheus/metrics", *playground.PATHS}
_SAFE_ID = re.compile(r"[!-~]{1,200}")  # It goes into a header and into the log.


class Gate:
    def __init__(self, app: ASGIApp, keys: Keys, instance: str) -> None:
        self._app, self._keys, self._origins = app, keys, Origins(bool(keys.api))
        self._instance = instance

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        given = headers.get("x-request-id", "")
        request_id = scope["request_id"] = given if _SAFE_ID.fullmatch(given) else uuid.uuid4().hex
        inflow = Inflow(scope, receive, send)

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (b"x-request-id", request_id.encode())]
                if message["status"] >= 400 and scope["path"] not in OPEN_PATHS:
                    logger.info("Request %s got %d", request_id, message["status"])  # A path is user content.
            await inflow.send(message)

        app = self._refusal(scope, headers) or self._app
        try:
            await app(scope, inflow.receive, send_with_id)
        except Exception as error:  # It has been answered. Uvicorn would log its message.
            logger.error("Request %s met a bug\n%s", request_id, without_message(error))

    def _refusal(self, scope: Scope, headers: Headers) -> ASGIApp | None:
        if objection := self._origins.objection(scope, headers):
            return error_response(403, objection, code="forbidden_origin")
        if scope["path"].endswith("\n"):  # A route's pattern would match it, though it is no control's path.
            return no_route(scope["path"])
        # A router names the instance that it has checked. One that has restarted since may have old weights.
        if headers.get(INSTANCE_HEADER, self._instance) != self._instance:
            return error_response(503, "this worker has restarted")
        return self._key_refusal(scope["path"], headers)

    def _key_refusal(self, path: str, headers: Headers) -> ASGIApp | None:
        keys, is_control = self._keys, path in controls.BY_PATH
        if is_control and not keys.admin:
            return error_response(403, "the controls are off; start the server with --admin_key")
        if not is_control and (path in OPEN_PATHS or not keys.api):
            return None
        scheme, _, given = headers.get("authorization", "").partition(" ")
        accepted = (keys.admin, keys.cluster, None if is_control else keys.api)
        if scheme.lower() == "bearer" and is_among(given, accepted):
            return None
        message = "the key is wrong; " * bool(given)
        message += f"send the {'admin' if is_control else 'API'} key as Authorization: Bearer KEY"
        response = error_response(401, message, code="invalid_api_key")
        response.headers["WWW-Authenticate"] = "Bearer"
        return response
