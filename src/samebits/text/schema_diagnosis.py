"""Finds the property for which llguidance refuses a schema, since its errors have no path."""

import bisect
import json
from collections.abc import Callable

from samebits.client_json import Json
from samebits.text.schema_graph import CHILD_KEYWORDS, SchemaError, list_nodes

_STRUCTURAL_KEYWORDS = CHILD_KEYWORDS | {"$defs", "definitions", "$id", "$schema", "$anchor", "required"}
_TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")


def check_schema(rewritten: Json, get_compile_error: Callable[[Json], str | None]) -> None:
    """Raises a SchemaError for the first subschema whose constraints cause a compile error."""
    if not (problem := get_compile_error(rewritten)):
        return
    text, nodes = json.dumps(rewritten), list_nodes(rewritten)
    pointer_keys = {key for node in nodes for key in str(node.schema.get("$ref")).split("/")}
    problems: dict[int, str | None] = {len(nodes): problem}

    def is_refused(constrained_count: int) -> bool:
        relaxed = json.loads(text)
        for node in list_nodes(relaxed)[constrained_count:]:
            _remove_constraints(node.schema, pointer_keys)
        problems[constrained_count] = get_compile_error(relaxed)
        return bool(problems[constrained_count])

    count = bisect.bisect_left(range(len(nodes)), True, key=is_refused)
    raise nodes[count - 1].create_error(problems[count]) if count else SchemaError(problem)


def _remove_constraints(schema: Json, pointer_keys: set[str]) -> None:
    """Keeps what makes subschemas reachable."""
    for keyword in schema.keys() - _STRUCTURAL_KEYWORDS:
        is_referenced = keyword in pointer_keys and isinstance(schema[keyword], dict)
        if not is_referenced and not (keyword == "type" and schema[keyword] in _TYPES):
            del schema[keyword]
    if "oneOf" in schema:
        schema["anyOf"] = schema.pop("oneOf")
