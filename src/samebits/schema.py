"""What settings and requests share: strict keys, and errors of one line that name the field."""

import difflib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar, Self, get_args

from pydantic import BaseModel, ConfigDict, GetCoreSchemaHandler, ValidationError, model_validator

from samebits.client_json import objects_in
from samebits.errors import InvalidRequestError

# For the names of vLLM and OpenAI whose spelling would lead to no suggestion, or to a wrong one.
_OUR_NAMES = {
    "max_model_len": "max_seq_len",
    "max_num_seqs": "max_batch_size",
    "max_output_tokens": "max_tokens",
}


class FieldError(ValueError):
    """Raised by a validator of a whole model, to name the field at fault."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(problem)
        self.field = field


class Schema(BaseModel):
    """Null means the default. An unknown key is an error that suggests the nearest name."""

    model_config = ConfigDict(allow_inf_nan=False, use_attribute_docstrings=True)
    nullable: ClassVar[tuple[str, ...]] = ()  # The exceptions: fields where null has a meaning.

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        given = {key: value for key, value in values.items() if value is not None or key in cls.nullable}
        values = cls.translate(given)
        for key, value in values.items():
            if key not in cls.model_fields:
                raise FieldError(str(key), f"unknown name{suggest(str(key), cls.model_fields)}")
            kind = cls.model_fields[key].annotation
            # pydantic would take them for numbers.
            if isinstance(value, bool) and bool not in (kind, *get_args(kind)):
                advice = "; null turns it off" if key in cls.nullable else ""
                raise FieldError(key, f"must not be true or false{advice}")
        return values

    @classmethod
    def __get_pydantic_core_schema__(cls, source: type[BaseModel], handler: GetCoreSchemaHandler) -> Any:
        """Only the first error is reported, and one for each of a million bad items would take gigabytes."""
        for part in objects_in([handler.resolve_ref_schema(schema := handler(source))]):
            if part.get("type") in ("list", "dict"):
                part["fail_fast"] = True
        return schema

    @classmethod
    def parse(cls, values: dict[str, Any]) -> Self:
        with as_invalid_request():
            return cls.model_validate(values)

    @classmethod
    def translate(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Rename, drop or refuse the keys that other engines have."""
        return values


def refuse_unless_neutral(values: dict[str, Any], neutral: dict[str, tuple[Any, ...]]) -> dict[str, Any]:
    """Drop the keys of features that samebits lacks, if their values ask for nothing."""
    for key in values.keys() & neutral.keys():
        if values[key] not in neutral[key]:
            raise FieldError(key, "not supported")
    return {key: value for key, value in values.items() if key not in neutral}


@contextmanager
def as_invalid_request() -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        param, message = explain(error.errors()[0])
        raise InvalidRequestError(message, param) from None


def suggest(name: str, known: Iterable[str], prefix: str = "") -> str:
    plain = name[:100].lower().replace("-", "_")
    # At difflib's usual 0.6, reasoning_effort passes for response_format.
    nearest = difflib.get_close_matches(_OUR_NAMES.get(plain, plain), list(known), n=1, cutoff=0.75)
    return f"; did you mean {prefix}{nearest[0]}?" if nearest else ""


def explain(error: Mapping[str, Any]) -> tuple[str | None, str]:
    """From one of pydantic's errors: the top-level field, and a message with the path to it."""
    path = [str(part) for part in error["loc"]]
    problem = error["msg"].replace("Input should", "must")
    cause = error.get("ctx", {}).get("error")
    if isinstance(cause, ValueError):
        path += [cause.field] if isinstance(cause, FieldError) else []
        problem = str(cause)
    elif error["type"] == "too_long" and isinstance(error["input"], list):
        problem = f"there may be at most {error['ctx']['max_length']}"
    elif error["type"] == "too_short" and not error["input"]:
        problem = "must not be empty"
    elif error["type"] == "literal_error":
        problem += f", not {error['input']!r:.60}"
    elif error["type"] == "string_type" and isinstance(error["input"], int | float):
        problem += "; put the number in quotes"
    path = [part[:100].encode(errors="replace").decode() for part in path]
    return (path[0], f"{'.'.join(path)}: {problem}") if path else (None, problem)


def path_in(error: Exception) -> str:
    """The path, such as `a.b`, in an error that `explain` has worded."""
    return str(error).partition(": ")[0].removeprefix("setting ")
