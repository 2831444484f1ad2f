"""The parameters of a request. Python, HTTP and the command line are all validated by these."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    model_validator,
)

from samebits.client_json import parse_json
from samebits.disaggregated_params import DisaggregatedParams
from samebits.schema import FieldError, Schema, as_invalid_request, refuse_unless_neutral

MAX_ALTERNATIVES = 100
MAX_LISTED_IDS = 1 << 20  # Several times any vocabulary.


def _stopping_rule(rule: Any) -> Any:
    if rule not in (0, 1, 2, "never"):
        raise ValueError('must be true (1), false (0) or "never" (2)')
    return "never" if rule == 2 else rule


NumAlternatives = Annotated[int, Field(ge=0, le=MAX_ALTERNATIVES)]
Stops = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=1024)]],
    Field(max_length=256),
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
]

Seed = Annotated[int, Field(ge=-(2**63), lt=2**64)]
Handoffs = Annotated[
    list[DisaggregatedParams], BeforeValidator(lambda given: given if isinstance(given, list) else [given])
]
EarlyStopping = Annotated[bool | Literal["never"], BeforeValidator(_stopping_rule)]
Processors = Annotated[
    list[Callable[..., Any]], BeforeValidator(lambda given: [given] if callable(given) else given)
]

# Features that samebits lacks, with the values that ask for nothing.
_MISSING: dict[str, tuple[Any, ...]] = {
    "embedding_bias": (),
    "top_p_decay": (1,),
    "top_p_min": (0,),
    "top_p_reset_ids": (),
    "return_routed_experts": (False,),
    "thinking_token_budget": (),
    "exclude_input_from_output": (True,),
}


def _as_schema(given: Any) -> Any:
    if isinstance(given, BaseModel) or (isinstance(given, type) and issubclass(given, BaseModel)):
        return given.model_json_schema()
    schema = parse_json(given) if isinstance(given, str) else given
    if not isinstance(schema, dict | None):
        raise ValueError("must be a JSON schema: an object, its text, or a pydantic model")
    return schema


@dataclass(kw_only=True)
class GuidedDecodingParams:
    """The form that an answer must have. Give one field."""

    __pydantic_config__ = ConfigDict(extra="forbid", revalidate_instances="always")

    json: Annotated[Any, BeforeValidator(_as_schema)] = None
    json_object: bool | None = False
    regex: str | None = None
    grammar: str | None = None
    choice: Annotated[list[str], Field(min_length=1, fail_fast=True)] | None = None
    structural_tag: Any = None


def _check_guide(guide: GuidedDecodingParams) -> GuidedDecodingParams | None:
    given = [name for name, value in vars(guide).items() if value is not None and value is not False]
    if "structural_tag" in given:
        raise FieldError("structural_tag", "not supported; use tools, or a grammar")
    if len(given) > 1:
        raise ValueError(f"give only one of {' and '.join(given)}")
    return guide if given else None


Guide = Annotated[GuidedDecodingParams, AfterValidator(_check_guide)]


class Placement(Schema):
    """What belongs to a call, and not to its sampling parameters."""

    cache_salt: str | None = None
    priority: float = Field(0.5, ge=0, le=1)
    disaggregated_params: Handoffs | None = None
    prompt_seeds: list[Seed] | None = None


class LogprobMode(StrEnum):
    RAW = "raw"
    """The model's own distribution."""
    TEMPERATURE = "temperature"
    """The same, at the request's temperature."""
    PROCESSED = "processed"
    """The one that the token was drawn from: after bias, penalties, temperature and truncation."""

    @classmethod
    def _missing_(cls, value: object) -> LogprobMode | None:
        return {"raw_logprobs": cls.RAW, "processed_logprobs": cls.PROCESSED}.get(str(value))


class SamplingOptions(Schema):
    """The fields that are the same in Python and over HTTP."""

    n: int = Field(1, ge=1, le=1024)
    best_of: int | None = Field(None, ge=1, le=1024)
    seed: Seed | None = None
    temperature: float | None = Field(None, ge=0, le=1e6)
    top_k: int | None = Field(None, ge=-1)
    top_p: float | None = Field(None, ge=0, le=1)
    min_p: float | None = Field(None, ge=0, le=1)

    repetition_penalty: float | None = Field(None, ge=1e-6, le=1e6)
    presence_penalty: float = Field(0, ge=-1e6, le=1e6)
    frequency_penalty: float = Field(0, ge=-1e6, le=1e6)
    prompt_ignore_length: NonNegativeInt | None = None
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = Field(default_factory=dict)
    bad: Stops = Field(default_factory=list)
    bad_token_ids: list[int] = Field(default_factory=list, max_length=MAX_LISTED_IDS)
    no_repeat_ngram_size: int = Field(0, ge=0, le=256)

    use_beam_search: bool = False
    length_penalty: float = Field(0, ge=-10, le=10)
    early_stopping: EarlyStopping = True
    beam_search_diversity_rate: float = Field(0, ge=-1e6, le=1e6)
    beam_width_array: list[Annotated[int, Field(ge=1, le=1024)]] | None = Field(
        None, min_length=1, max_length=1024
    )

    min_tokens: NonNegativeInt = 0
    ignore_eos: bool = False
    stop: Stops = Field(default_factory=list)
    stop_token_ids: list[int] = Field(default_factory=list, max_length=MAX_LISTED_IDS)
    include_stop_str_in_output: bool = False

    logprobs_mode: LogprobMode | None = None
    prompt_logprobs: NumAlternatives | None = None
    resume_token_ids: list[list[int]] | None = None

    add_special_tokens: bool | None = None
    truncate_prompt_tokens: PositiveInt | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True

    @classmethod
    def translate(cls, values: dict[str, Any]) -> dict[str, Any]:
        # Nothing is ever padded, and no space is ever put between tokens.
        inert = ("pad_id", "spaces_between_special_tokens")
        return refuse_unless_neutral({key: values[key] for key in values if key not in inert}, _MISSING)


class SamplingParams(SamplingOptions):
    """With temperature, top_k, top_p and min_p all unset, decoding is greedy."""

    nullable: ClassVar[tuple[str, ...]] = ("max_tokens",)

    max_tokens: NonNegativeInt | None = 32
    """None generates until the context is full."""
    end_id: int | None = Field(None, ge=-1)
    """Replaces the model's end-of-sequence ids; -1 is none."""
    logprobs: NumAlternatives | None = None
    logprobs_simple_format: bool = False
    prompt_logprobs_simple_format: bool = False
    return_context_logits: bool = False
    return_generation_logits: bool = False
    logits_processor: Processors | None = None
    guided_decoding: Guide | None = None

    @property
    def width(self) -> int:
        """The samples or beams that each prompt has."""
        return max(self.beam_width_array) if self.beam_width_array else self.best_of or self.n

    @property
    def is_contest(self) -> bool:
        """Whether the choices are known only at the end, as the best of those."""
        return self.use_beam_search or self.width > self.n

    @classmethod
    def translate(cls, values: dict[str, Any]) -> dict[str, Any]:
        for key in values.keys() & {"cache_salt", "disaggregated_params", "priority"}:
            raise FieldError(key, "is an argument of generate")
        for key in ("logprobs", "prompt_logprobs"):  # Scripts for TensorRT-LLM pass a switch.
            if isinstance(values.get(key), bool) and values.pop(key):
                values[key] = 0
        values.pop("return_perf_metrics", None)  # A result always has its timings.
        return super().translate(values)

    def __init__(self, **values: Any) -> None:
        with as_invalid_request():
            super().__init__(**values)

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        for name in ("beam_width_array", "beam_search_diversity_rate", "length_penalty"):
            # Older clients of TensorRT-LLM send a length_penalty of 1 with every request.
            is_habit = name == "length_penalty" and self.length_penalty == 1 and not self.is_contest
            if getattr(self, name) and not self.use_beam_search and not is_habit:
                raise FieldError(name, "needs use_beam_search")
        if self.width < self.n or self.best_of not in (None, self.width):
            raise FieldError("best_of", "must be at least n, and the largest width in beam_width_array")
        if self.resume_token_ids and (self.is_contest or self.return_context_logits):
            raise FieldError("resume_token_ids", "cannot resume beams, best_of or return_context_logits")
        if self.max_tokens == 0 and (self.use_beam_search or self.return_context_logits):
            raise FieldError("max_tokens", "must be at least 1 for beams or return_context_logits")
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise FieldError("min_tokens", f"must not exceed max_tokens, which is {self.max_tokens}")
        if any(map(inspect.iscoroutinefunction, self.logits_processor or ())):
            raise FieldError("logits_processor", "must not be async")
        if self.stop and not self.detokenize:
            raise FieldError("stop", "stop strings need detokenize")
        for name in ("logprobs", "prompt_logprobs"):
            if getattr(self, f"{name}_simple_format") and getattr(self, name):
                raise FieldError(f"{name}_simple_format", f"has no room for alternatives; set {name} to 0")
        return self
