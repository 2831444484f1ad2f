"""The bodies of requests: OpenAI's fields, and the extra ones of TensorRT-LLM and vLLM."""

from typing import Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeInt, field_validator, model_validator

from samebits.conversation import Conversation, TemplateOptions
from samebits.engine.intake import MAX_CHOICES
from samebits.sampling_params import (
    MAX_LISTED_IDS,
    Guide,
    NumAlternatives,
    Placement,
    SamplingOptions,
    SamplingParams,
)
from samebits.schema import FieldError, Schema, refuse_unless_neutral
from samebits.text.history import get_reasoning

MAX_CONTINUED_CHARACTERS = 1 << 26  # Summed over choices, since each one parses the continued message.

# Bookkeeping for other services, which cannot change an answer.
_INERT = {
    "metadata",
    "prompt_cache_key",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
}

# Features that samebits lacks, with the values that ask for nothing.
_MISSING: dict[str, tuple[Any, ...]] = {
    "function_call": ("none",),
    "functions": ([],),
    "lora_request": (),
    "reasoning_effort": (),
    "suffix": ("",),
}
_CHAT_ONLY: dict[str, tuple[Any, ...]] = {
    "continue_final_message": (False,),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
}


class StreamOptions(Schema):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: bool = False  # Accepted; chunks are never padded.


def _as_guide(form: Any) -> dict[str, Any]:
    """OpenAI's and TensorRT-LLM's types of `response_format`."""
    match form:
        case {"type": "text"}:
            return {}
        case {"type": "json" | "json_object", "schema": dict() | str() as schema}:
            return {"json": schema}
        case {"type": "json_object"}:
            return {"json_object": True}
        case {"type": "json_schema", "json_schema": {"schema": dict() as schema}}:
            return {"json": schema}
        case {"type": "json_schema", "json_schema": dict(given)}:
            # TensorRT-LLM also takes the schema itself here. OpenAI's may be left out.
            is_wrapper = given.keys() <= {"name", "description", "strict", "schema"}
            if is_wrapper and given.get("schema") is not None:
                raise FieldError("json_schema.schema", "must be an object")
            return {"json_object": True} if is_wrapper else {"json": given}
        case {"type": "regex", "regex": str(regex)}:
            return {"regex": regex}
        case {"type": "ebnf", "ebnf": str(grammar)}:
            return {"grammar": grammar}
        case {"type": "json" | "json_schema" | "regex" | "ebnf" as kind}:
            raise FieldError("schema" if kind == "json" else kind, f"is needed by the type {kind}")
        case {"type": "structural_tag"}:
            return {"structural_tag": form}
    raise FieldError("type", "must be text, json_object, json_schema, json, regex or ebnf")


class GenerationRequest(SamplingOptions, Placement):
    prompt_field: ClassVar[str] = "prompt"  # What errors call a prompt that is not a chat.

    model: str | None = None
    response_format: Guide | None = None
    structured_outputs: Guide | None = None
    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    return_perf_metrics: bool = False

    @classmethod
    def translate(cls, values: dict[str, Any]) -> dict[str, Any]:
        for key in values.keys() & {"logits_processor", "return_context_logits", "return_generation_logits"}:
            raise FieldError(key, "is for Python only")
        if "guided_decoding" in values:
            raise FieldError("guided_decoding", "is called structured_outputs here")
        wanted = {key: value for key, value in values.items() if key not in _INERT}
        return super().translate(refuse_unless_neutral(wanted, _MISSING))

    @field_validator("response_format", mode="before", json_schema_input_type=dict[str, Any] | None)
    @classmethod
    def _read_format(cls, form: Any) -> Any:
        return _as_guide(form)

    @model_validator(mode="after")
    def _check_formats(self) -> Self:
        if self.response_format and self.structured_outputs:
            raise FieldError("structured_outputs", "cannot be given beside response_format")
        return self

    @property
    def format_field(self) -> Literal["response_format", "structured_outputs"]:
        return "structured_outputs" if self.structured_outputs else "response_format"

    @property
    def is_guided(self) -> bool:
        has_format = bool(self.response_format or self.structured_outputs)
        return has_format or (isinstance(self, Conversation) and self.needs_grammar)

    def clear_token_ids(self) -> None:
        """Empty the prompts that are lists of ids. The job has them in arrays, a tenth of the size."""

    def sampling_params(self, defaults: dict[str, Any]) -> SamplingParams:
        fields = {name: getattr(self, name) for name in SamplingOptions.model_fields}
        fields["guided_decoding"] = getattr(self, self.format_field)
        if self.temperature is None:  # Unlike Python, HTTP samples by default.
            fields["temperature"] = defaults.get("temperature", 1.0)
        return SamplingParams(**fields | self._own_params())

    def _own_params(self) -> dict[str, Any]:
        """The parameters that each route spells in its own way."""
        return {}


class CompletionRequest(GenerationRequest):
    prompt: list[Any]
    max_tokens: NonNegativeInt = 16
    logprobs: NumAlternatives | None = None
    echo: bool = False

    @classmethod
    def translate(cls, values: dict[str, Any]) -> dict[str, Any]:
        for key in values.keys() & {"messages", "max_completion_tokens", "top_logprobs"}:
            raise FieldError(
                key, "belongs to /v1/chat/completions; this route has prompt, max_tokens and logprobs"
            )
        values.pop("parallel_tool_calls", None)
        return super().translate(refuse_unless_neutral(values, _CHAT_ONLY))

    @field_validator(
        "prompt",
        mode="before",
        json_schema_input_type=str | list[str] | list[int] | list[list[int]],
    )
    @classmethod
    def _as_list_of_prompts(cls, prompt: Any) -> list[Any]:
        if _is_one_prompt(prompt):
            return [prompt]
        if isinstance(prompt, list) and len(prompt) > MAX_CHOICES:
            raise ValueError(f"there may be at most {MAX_CHOICES}")
        if isinstance(prompt, list) and all(map(_is_one_prompt, prompt)):
            return prompt
        raise ValueError("must be a string, a list of token ids, or a list of either")

    def clear_token_ids(self) -> None:
        for prompt in self.prompt:
            if isinstance(prompt, list):
                prompt.clear()

    def _own_params(self) -> dict[str, Any]:
        counts = [self.prompt_logprobs, self.logprobs if self.echo else None]
        scored = max((count for count in counts if count is not None), default=None)
        return {"max_tokens": self.max_tokens, "logprobs": self.logprobs, "prompt_logprobs": scored}


class ChatRequest(GenerationRequest, Conversation):
    max_tokens: NonNegativeInt | None = None
    max_completion_tokens: NonNegativeInt | None = None
    logprobs: bool = False
    top_logprobs: NumAlternatives = 0

    @classmethod
    def translate(cls, values: dict[str, Any]) -> dict[str, Any]:
        if values.get("logprobs", False) not in (True, False):
            raise FieldError("logprobs", "must be true or false; the number goes in top_logprobs")
        return super().translate(refuse_unless_neutral(values, {"echo": (False,)}))

    @model_validator(mode="after")
    def _check_continued_size(self) -> Self:
        if self.continue_final_message:
            final = self.messages[-1]
            arguments = [call.function.get_arguments_text() for call in (final.tool_calls or [])[-1:]]
            length = sum(map(len, (final.content, str(get_reasoning(dict(final)) or ""), *arguments)))
            if self.n * length > MAX_CONTINUED_CHARACTERS:
                problem = (
                    f"times the characters of a continued message must not exceed {MAX_CONTINUED_CHARACTERS}"
                )
                raise FieldError("n", problem)
        return self

    def _own_params(self) -> dict[str, Any]:
        limit = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        return {
            "max_tokens": limit,
            "logprobs": self.top_logprobs if self.logprobs or self.top_logprobs else None,
        }


class TokenizeRequest(TemplateOptions):
    """Either `prompt` or `messages`."""

    model: str | None = None
    prompt: str | None = None
    messages: list[Any] | None = None
    add_special_tokens: bool | None = None

    @classmethod
    def translate(cls, values: dict[str, Any]) -> dict[str, Any]:
        match values:
            # lm-eval, with a chat template. It ends with the assistant's turn to have that continued.
            case {"prompt": [*_, {"role": role}] as messages, **rest} if "messages" not in rest:
                return {"messages": messages, "continue_final_message": role == "assistant"} | rest
        return values


class ReleaseRequest(Schema):
    disagg_request_id: int
    count: int = Field(1, ge=0, le=MAX_CHOICES)


class DetokenizeRequest(Schema):
    model: str | None = None
    tokens: list[int] = Field(max_length=MAX_LISTED_IDS)
    skip_special_tokens: bool = False


def _is_one_prompt(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and set(map(type, value)) <= {int})
