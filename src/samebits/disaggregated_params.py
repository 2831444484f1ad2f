"""The handoff between a prefill and a decode worker, in TensorRT-LLM's shape."""

import base64
import binascii
from typing import Any, Literal

from pydantic import ConfigDict, Field

from samebits.schema import FieldError, Schema, refuse_unless_neutral

_MISSING: dict[str, tuple[Any, ...]] = {"schedule_style": (0, "context_first")}
# These describe how another engine moves its KV, or restate what the decode worker computes itself.
_INERT = ("ctx_dp_rank", "ctx_info_endpoint", "draft_tokens", "first_gen_logits")


class DisaggregatedParams(Schema):
    """Take it from a `context_only` result, set the type to `generation_only`, and submit it again.

    The `first_gen` fields are outputs only, with an entry for each sample or beam: the decode
    worker draws the first token again, and gets the same bits.
    """

    model_config = ConfigDict(revalidate_instances="always", allow_inf_nan=True)

    request_type: Literal["context_only", "generation_only", "context_and_generation"]
    first_gen_tokens: list[int] | None = None
    first_gen_log_probs: list[Any] | None = None
    first_gen_cum_log_probs: list[float] | None = None
    ctx_request_id: int | None = None
    disagg_request_id: int | None = Field(None, ge=0, lt=2**63 - 2**20)
    ctx_usage: Any = None  # The `usage` of the prefill's HTTP reply, if the caller passes it on.
    opaque_state: bytes | None = Field(None, max_length=4096, repr=False)

    @property
    def num_cached(self) -> int | None:
        """The tokens that the prefill found in its own cache, if that is known."""
        match self.ctx_usage:
            case {"prompt_tokens_details": {"cached_tokens": int(count)}}:
                return max(count, 0)
        return None

    @classmethod
    def translate(cls, values: dict[str, Any]) -> dict[str, Any]:
        if "encoded_opaque_state" in values:
            try:
                values["opaque_state"] = base64.b64decode(values.pop("encoded_opaque_state"), validate=True)
            except binascii.Error, TypeError, ValueError:
                raise FieldError("encoded_opaque_state", "must be base64") from None
        return refuse_unless_neutral({key: values[key] for key in values if key not in _INERT}, _MISSING)
