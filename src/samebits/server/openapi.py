"""The OpenAPI document. The routes read their bodies themselves, so FastAPI does not know of them."""

from typing import Any

from fastapi import FastAPI
from pydantic.json_schema import models_json_schema

from samebits.schema import Schema
from samebits.server import controls, protocol
from samebits.server.tokens import TOKENS_PATH, TokensRequest

_BODIES: dict[str, type[Schema]] = {
    "/v1/completions": protocol.CompletionRequest,
    "/v1/chat/completions": protocol.ChatRequest,
    TOKENS_PATH: TokensRequest,
    "/tokenize": protocol.TokenizeRequest,
    "/detokenize": protocol.DetokenizeRequest,
    "/release_handoff": protocol.ReleaseRequest,
    **{path: control for path, control in controls.BY_PATH.items() if control.model_fields},
}


class DescribedApp(FastAPI):
    def openapi(self) -> dict[str, Any]:
        return self.openapi_schema or _add_bodies(super().openapi())


def _add_bodies(document: dict[str, Any]) -> dict[str, Any]:
    bodies = {path: body for path, body in _BODIES.items() if path in document["paths"]}
    references, shared = models_json_schema(
        [(body, "validation") for body in bodies.values()], ref_template="#/components/schemas/{model}"
    )
    document.setdefault("components", {}).setdefault("schemas", {}).update(shared["$defs"])
    for path, body in bodies.items():
        document["paths"][path]["post"]["requestBody"] = {
            "required": any(field.is_required() for field in body.model_fields.values()),
            "content": {"application/json": {"schema": references[body, "validation"]}},
        }
    return document
