"""The subschemas that a JSON schema can reach, each with the path of the property that it describes."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote, unquote

from samebits.client_json import Json

MAX_DEPTH = 1000  # Subschemas and references on one path. The compiler recurses through them.
MAX_PATH_LENGTH = 200  # Characters of a path in an error message.

# Each keyword whose value is a schema or a list of schemas, with what it adds to a path.
_PATH_SEGMENTS = {
    "items": "[]",
    "prefixItems": "[]",
    "additionalItems": "[]",
    "additionalProperties": ".*",
    "allOf": "",
    "anyOf": "",
    "oneOf": "",
}
CHILD_KEYWORDS = frozenset({*_PATH_SEGMENTS, "properties", "patternProperties", "$ref"})


class SchemaError(ValueError):
    """The message starts with the path of the property, unless the root schema is at fault."""


@dataclass(frozen=True, eq=False)
class SchemaNode:
    schema: Json
    resource: Json  # The schema that "#" refers to.
    parent: SchemaNode | None = None
    path_segment: str = ""
    depth: int = 0

    def create_error(self, problem: object) -> SchemaError:
        segments, node = [], self
        while node.parent:
            segments.append(node.path_segment)
            node = node.parent
        path = "".join(reversed(segments)).removeprefix(".")
        path = path if len(path) <= MAX_PATH_LENGTH else "..." + path[-MAX_PATH_LENGTH:]
        return SchemaError(
            f"property {json.dumps(path, ensure_ascii=False)}: {problem}" if path else str(problem)
        )

    def create_child(self, schema: Json, path_segment: str = "") -> SchemaNode:
        resource = schema if isinstance(schema.get("$id"), str) else self.resource
        return SchemaNode(schema, resource, self, path_segment, self.depth + 1)

    def resolve_reference(self, schema: Json) -> Any:
        """The target of a `$ref` that is a JSON pointer. None for any other, which llguidance resolves."""
        reference = schema.get("$ref")
        if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
            return None
        target: Any = self.resource
        try:
            for escaped in unquote(reference).split("/")[1:]:
                key = escaped.replace("~1", "/").replace("~0", "~")
                target = target[int(key) if isinstance(target, list) else key]
        except LookupError, TypeError, ValueError:
            raise self.create_error(f"$ref {reference[:MAX_PATH_LENGTH]} does not exist") from None
        return target

    def encode_reference(self) -> None:
        """Percent-encodes a JSON pointer in `$ref`. Zod does not, and llguidance requires a valid URI."""
        if isinstance(reference := self.schema.get("$ref"), str) and reference.startswith("#/"):
            self.schema["$ref"] = "#" + quote(unquote(reference[1:]), safe="/?:@!$&'()*+,;=")

    def add_definition(self, schema: Any) -> Json:
        """Returns a reference to `schema`."""
        definitions = self.resource.setdefault("$defs", {})
        name = f"samebits{len(definitions)}"
        if not isinstance(definitions, dict) or name in definitions:
            raise SchemaError(f"$defs must be an object without the key {name}")
        definitions[name] = schema
        return {"$ref": f"#/$defs/{name}"}

    def iterate_children(self) -> Iterator[SchemaNode]:
        for keyword, value in self.schema.items():
            children: list[tuple[str, Any]] = []
            if keyword == "$ref":
                children = [("", self.resolve_reference(self.schema))]
            elif keyword in ("properties", "patternProperties") and isinstance(value, dict):
                children = [(f".{key}" if keyword == "properties" else ".*", value[key]) for key in value]
            elif (segment := _PATH_SEGMENTS.get(keyword)) is not None:
                indexed = enumerate(value) if isinstance(value, list) else [("", value)]
                children = [(segment.replace("[]", f"[{index}]"), child) for index, child in indexed]
            yield from (self.create_child(child, path) for path, child in children if isinstance(child, dict))


def list_nodes(root: Json) -> list[SchemaNode]:
    """In post-order. A definition occurs once, with the path of its first use."""
    first = SchemaNode(root, root)
    nodes, visited, stack = [], {id(root)}, [(first, first.iterate_children())]
    while stack:
        child = next(stack[-1][1], None)
        if child is None:
            nodes.append(stack.pop()[0])
        elif child.depth > MAX_DEPTH:
            raise child.create_error(f"it is nested too deeply: more than {MAX_DEPTH} schemas and references")
        elif id(child.schema) not in visited:
            visited.add(id(child.schema))
            stack.append((child, child.iterate_children()))
    return nodes
