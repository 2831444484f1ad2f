"""vLLM's route for token ids in and out, which trainers use so that nothing is tokenized twice."""

import math
from typing import Any, ClassVar

from pydantic import Field, NonNegativeInt, StrictInt, field_validator

from samebits.client_json import Json
from samebits.engine.job import Delta, Job
from samebits.engine.model_info import ModelInfo
from samebits.sampling_params import NumAlternatives
from samebits.schema import FieldError, refuse_unless_neutral
from samebits.server.protocol import GenerationRequest
from samebits.server.writers import Writer

TOKENS_PATH = "/inference/v1/generate"

# These shape only what is never sent: whole replies are whole, and no expert's choice is reported.
_INERT = ("output_kind", "routed_experts_prompt_start")
_MISSING: dict[str, tuple[Any, ...]] = {"content_parts": ([],), "features": (), "kv_transfer_params": ({},)}


def flatten(body: Json) -> Json:
    """The body with its `sampling_params` at the top level, where the other routes have them."""
    nested = body.get("sampling_params")
    if not isinstance(nested, dict | None):
        raise FieldError("sampling_params", "must be an object")
    flat = {key: value for key, value in body.items() if key != "sampling_params" and value is not None}
    for key, value in (nested or {}).items():
        if key == "sampling_params" or (value is not None and flat.setdefault(key, value) != value):
            raise FieldError(key, "is given twice, inside sampling_params and beside it")
    return flat | {"return_token_ids": True, "return_tokens_as_token_ids": True}


class TokensRequest(GenerationRequest):
    """Its sampling fields may also be sent inside `sampling_params`."""

    prompt_field: ClassVar[str] = "token_ids"

    token_ids: list[StrictInt]
    request_id: str | None = Field(None, max_length=200)
    max_tokens: NonNegativeInt | None = None
    logprobs: NumAlternatives | None = None

    @classmethod
    def translate(cls, values: dict[str, Any]) -> dict[str, Any]:
        wanted = {key: value for key, value in flatten(values).items() if key not in _INERT}
        return super().translate(refuse_unless_neutral(wanted, _MISSING))

    @field_validator("priority", mode="before", json_schema_input_type=int)
    @classmethod
    def _from_rank(cls, rank: Any) -> float:
        """vLLM's priority is any integer, and lower goes first. Its default of 0 becomes ours."""
        if not isinstance(rank, int) or abs(rank) > 2**63:
            raise ValueError("must be a 64-bit integer on this route, and lower goes first")
        return 0.5 - math.atan(rank) / math.pi

    def clear_token_ids(self) -> None:
        self.token_ids.clear()

    def _own_params(self) -> dict[str, Any]:
        return {"max_tokens": self.max_tokens, "logprobs": self.logprobs}


class TokensWriter(Writer):
    def __init__(self, body: TokensRequest, job: Job, model: ModelInfo, name: str) -> None:
        super().__init__(body, job, model, name, "generation", "gen")
        self._head["request_id"] = body.request_id or self._head["id"]

    def _prompt_fields(self) -> Json:
        return self._describe_prompt(self.job.requests[0])

    def _content(self, delta: Delta, is_first: bool) -> Json:
        return {"logprobs": self._logprob_list(delta)}
