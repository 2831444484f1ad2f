"""Chat messages and tools, as Python and HTTP take them."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic.json_schema import SkipJsonSchema

from samebits.client_json import Json, parse_json
from samebits.schema import FieldError, Schema, refuse_unless_neutral

MAX_MESSAGES = 65_536
MAX_TOOLS = 1024

_NO_PARAMETERS: Json = {"properties": {}, "additionalProperties": False}


class Function(BaseModel):
    name: str = Field(pattern=r"^[\w.:/-]{1,128}$")
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class Tool(BaseModel):
    type: Literal["function"] = "function"
    function: Function


def _check_tool(tool: Json) -> Json:
    """It stays as it came, since a template prints its keys in their order."""
    Tool.model_validate(tool)
    return tool


class AllowedTools(Schema):
    mode: Literal["auto", "required"]
    tools: list[Tool] = Field(max_length=MAX_TOOLS)
    is_named: bool = False  # A named function is called exactly once.


class CalledFunction(BaseModel):
    name: str
    arguments: Json
    raw_arguments: SkipJsonSchema[Any] = Field(None, exclude=True)  # As the client sent them.

    @model_validator(mode="before")
    @classmethod
    def _keep_raw_arguments(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        return values | dict.fromkeys(("arguments", "raw_arguments"), values.get("arguments"))

    @field_validator("arguments", mode="before", json_schema_input_type=str | Json | list[Any] | None)
    @classmethod
    def _parse_arguments(cls, arguments: Any) -> Json:
        """Clients send JSON text, and templates expect an object. Any other value becomes an empty object.

        A model can generate truncated or malformed arguments, which must not invalidate the later turns.
        """
        if isinstance(text := arguments, str):
            try:
                arguments = parse_json(text)
                if "\\ud" in text.lower():  # The escape of an unpaired surrogate cannot be tokenized.
                    json.dumps(arguments, ensure_ascii=False).encode()
            except ValueError as error:
                is_malformed = isinstance(error.__context__ or error, json.JSONDecodeError | UnicodeError)
                is_truncated = text.startswith("{") and not text.rstrip().endswith("}")
                if not (is_malformed or is_truncated):  # It exceeds a limit of `parse_json`.
                    raise
                return {}
        return arguments if isinstance(arguments, dict) else {}

    def get_arguments_text(self) -> str:
        """The JSON text that a continuation extends. It may be incomplete."""
        if isinstance(self.raw_arguments, str) and self.raw_arguments.lstrip()[:1] in ("", "{"):
            return self.raw_arguments
        return json.dumps(self.arguments, ensure_ascii=False)


class ToolCall(BaseModel):
    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(BaseModel):
    """Other keys pass through to the template."""

    model_config = ConfigDict(extra="allow")

    role: Literal["developer", "system", "user", "assistant", "tool", "function"]
    content: str
    tool_calls: list[ToolCall] | None = Field(None, fail_fast=True)

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, message: Any) -> Any:
        if not isinstance(message, dict):
            return message
        refuse_unless_neutral(message, {"function_call": (None,)})
        # Templates take the key itself for a call.
        message = message | {"tool_calls": message.get("tool_calls") or None}
        said_nothing = message.get("role") == "assistant" and message.get("content") is None
        return message | {"content": ""} if said_nothing else message

    @field_validator("role")
    @classmethod
    def _rename_developer(cls, role: str) -> str:
        return "system" if role == "developer" else role

    @field_validator("content", mode="before", json_schema_input_type=str | list[dict[str, Any]] | None)
    @classmethod
    def _join_parts(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return content
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            raise ValueError("only parts of type text are supported")
        return "\n".join(part["text"] for part in content)


class TemplateOptions(Schema):
    """All that shapes a chat's prompt, besides its messages."""

    add_generation_prompt: bool = True
    # It overrides add_generation_prompt. A string names the field to continue, as in transformers.
    continue_final_message: bool | Literal["content", "reasoning_content", "reasoning", "thinking"] = False
    documents: list[Json] | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    tools: list[Annotated[Json, AfterValidator(_check_tool)]] = Field(
        default_factory=list, max_length=MAX_TOOLS
    )


class Conversation(TemplateOptions):
    messages: Annotated[list[Message], Field(min_length=1, max_length=MAX_MESSAGES)]
    prompt_token_ids: list[int] | None = None  # Used in place of what the template would give.
    tool_choice: AllowedTools | None = None  # Every form becomes this one. None is auto, among all tools.
    parallel_tool_calls: bool = True

    @field_validator(
        "tool_choice", mode="before", json_schema_input_type=Literal["none", "auto", "required"] | Json | None
    )
    @classmethod
    def _as_allowed_tools(cls, choice: Any, info: ValidationInfo) -> Any:
        match choice:
            case "auto":
                return None
            case "none":
                return {"mode": "auto", "tools": []}
            case "required":
                return {"mode": "required", "tools": info.data.get("tools", [])}
            case {"function": _}:
                return {"mode": "required", "tools": [choice], "is_named": True}
            case {"allowed_tools": allowed}:
                return allowed
        raise ValueError("must be none, auto, required, a named function or allowed_tools")

    @model_validator(mode="after")
    def _check_tools(self) -> Self:
        names = {tool["function"]["name"] for tool in self.tools}
        if len(names) < len(self.tools):
            raise FieldError("tools", "two have the same name")
        for tool in self.tool_choice.tools if self.tool_choice else ():
            if tool.function.name not in names:
                raise FieldError("tool_choice", f"{tool.function.name} is not among the tools")
        if self.must_call and not self.callable_tools:
            raise FieldError("tool_choice", "requires a call, and there are no tools")
        return self

    @property
    def must_call(self) -> bool:
        return self.tool_choice is not None and self.tool_choice.mode == "required"

    @property
    def is_parallel(self) -> bool:
        return self.parallel_tool_calls and not (self.tool_choice and self.tool_choice.is_named)

    @property
    def callable_tools(self) -> dict[str, Json]:
        """The functions that the reply may call, by name."""
        functions = {tool["function"]["name"]: tool["function"] for tool in self.tools}
        if not self.tool_choice:
            return functions
        return {tool.function.name: functions[tool.function.name] for tool in self.tool_choice.tools}

    @property
    def needs_grammar(self) -> bool:
        functions = self.callable_tools.values()
        is_limited = not self.parallel_tool_calls or any(function.get("strict") for function in functions)
        return self.must_call or (bool(functions) and is_limited)

    def argument_schemas(self) -> dict[str, Json]:
        """What a grammar holds each function to. A call that the model chose is free unless strict."""
        return {
            name: {"type": "object"}
            | (
                (function.get("parameters") or _NO_PARAMETERS)
                if self.must_call or function.get("strict")
                else {}
            )
            for name, function in self.callable_tools.items()
        }
