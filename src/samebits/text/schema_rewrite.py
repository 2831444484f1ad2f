"""Rewrites a JSON schema into keywords that llguidance enforces. A rewrite only narrows the valid values."""

import collections
import itertools
import json
import math
from collections.abc import Iterator
from typing import Any

from samebits.client_json import Json
from samebits.text.schema_formats import (
    CHECKSUM_FORMATS,
    EXACT_FORMATS,
    NATIVE_FORMATS,
    ZOD_DURATION_PATTERN,
    get_format_pattern,
)
from samebits.text.schema_graph import SchemaNode, list_nodes
from samebits.text.schema_patterns import ANY_CHARACTER, build_trie_pattern, is_subset, translate_pattern

MAX_OPTIONAL = 500  # Properties of one object. A mask takes a time that is quadratic in them.
MAX_PAIRWISE = {"oneOf": 1000, "patternProperties": 100}  # llguidance compares each pair, with no limit.
MAX_UNION_ITEMS = 12_000  # Parser items in one row, for the branches of a union that start alike.
MAX_SET_VALUES = 8  # A set becomes a union of all subsets.
MAX_REWRITE_WORK = 1 << 21  # Subschemas and values that the rewrites of one schema may read or create.
MIN_TRIE_WORDS = 2000
MAX_BOUND = 2**63 - 1024  # The largest float that fits llguidance's 64-bit integers.

_ITEMS_PER_PROPERTY = _ITEMS_PER_BRANCH = 4
_ANNOTATIONS = frozenset(
    {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly", "$comment", "id"}
)
_STRING_KEYWORDS = frozenset({"type", "pattern", "format", "minLength", "maxLength"})


def rewrite_schema(schema: Json) -> Json:
    """Returns a copy, or raises a SchemaError. llguidance refuses the unsupported keywords that remain."""
    root: Json = json.loads(json.dumps(schema))
    _Rewriter(root).rewrite_nodes()
    return root


class _Rewriter:
    def __init__(self, root: Json) -> None:
        self._root = root
        self._is_ecma = "$schema" in root  # Zod declares a dialect. pydantic does not, and uses Rust's regex.
        self._work = 0

    def rewrite_nodes(self) -> None:
        nodes = list_nodes(self._root)
        moved_keywords = {"oneOf", "additionalProperties", "propertyNames"}
        if any("uniqueItems" in node.schema for node in nodes):
            moved_keywords.add("items")
        for node in nodes:
            node.encode_reference()
            _detach_reference(node, moved_keywords)
        for node in nodes:
            self._rewrite_tagged_union(node)
        # Narrowing one branch of a oneOf could admit a value that matches two of the original branches.
        has_one_of = any("oneOf" in node.schema for node in nodes)
        can_close_objects = "title" in self._root and not self._is_ecma and not has_one_of
        for node in nodes:
            if can_close_objects and node.schema.keys() - _ANNOTATIONS == {"type", "patternProperties"}:
                node.schema["additionalProperties"] = False  # pydantic's dict with a key pattern.
            self._rewrite_property_names(node)
            self._rewrite_unique_items(node)
            self._check_union_size(node)
        for node in nodes:  # The loops above read `enum`, which this one may replace.
            self._rewrite_string(node)
            _rewrite_enum(node.schema)
            _rewrite_bounds(node.schema)
            _check_limits(node)
            if node.schema.get("not") == {} and node.parent:  # Zod's never.
                del node.schema["not"]
                node.schema["enum"] = []
            # Beside a recursive $ref, llguidance refuses any keyword that it does not know as an annotation.
            node.schema.pop("deprecated", None)

    def _count_work(self, node: SchemaNode, amount: int) -> None:
        self._work += amount
        if self._work > MAX_REWRITE_WORK:
            raise node.create_error("the schema is too large to rewrite")

    def _dereference(self, node: SchemaNode, schema: Any) -> Json:
        """Follows references that have no sibling constraint. An empty schema stands for any other value."""
        visited = set()
        while isinstance(schema, dict) and "$ref" in schema and id(schema) not in visited:
            visited.add(id(schema))
            self._count_work(node, len(schema))
            target = node.resolve_reference(schema)
            if schema.keys() - _ANNOTATIONS != {"$ref"} or not isinstance(target, dict) or "$id" in target:
                break
            schema = target
        return schema if isinstance(schema, dict) else {}

    def _get_values(self, node: SchemaNode, schema: Any) -> list[Any] | None:
        """A superset of the valid values, if `schema` lists them."""
        values = []
        for variant in self._iterate_variants(node, schema):
            listed = [False, True] if variant.get("type") == "boolean" else None
            listed = [variant["const"]] if "const" in variant else variant.get("enum", listed)
            if not isinstance(listed, list):
                return None
            self._count_work(node, len(listed))
            values += listed
        return values

    def _iterate_variants(self, node: SchemaNode, schema: Any) -> Iterator[Json]:
        """The schemas at the leaves of nested unions."""
        stack, visited = [schema], set()
        while stack:
            self._count_work(node, 1)
            variant = self._dereference(node, stack.pop())
            branches = variant.get("oneOf", variant.get("anyOf"))
            if not isinstance(branches, list) or "$id" in variant:
                yield variant
            elif id(variant) not in visited:
                visited.add(id(variant))
                stack += reversed(branches)

    def _check_union_size(self, node: SchemaNode) -> None:
        """The parser follows all branches at once, until the first property tells them apart."""
        if node.schema.keys().isdisjoint(("anyOf", "oneOf", "enum")):
            return
        item_counts: collections.Counter[str] = collections.Counter()
        for variant in self._iterate_variants(node, node.schema):
            optional_names = _get_optional_names(variant)
            self._count_work(node, len(properties := _get_properties(variant)) + len(_get_required(variant)))
            name = next(iter(properties), None)
            tags = self._get_values(node, properties[name]) if name else None
            start = repr((name, tags)) if name and name not in optional_names else ""
            self._count_work(node, len(enum) if isinstance(enum := variant.get("enum"), list) else 0)
            item_counts[start] += _ITEMS_PER_PROPERTY * len(optional_names)
            item_counts[""] += _ITEMS_PER_BRANCH * _count_containers(variant)
        if item_counts.pop("", 0) + max(item_counts.values(), default=0) > MAX_UNION_ITEMS:
            raise node.create_error("a union has too many objects, arrays or optional properties")

    def _rewrite_tagged_union(self, node: SchemaNode) -> None:
        """If one required property tells the branches of a oneOf apart, it is an anyOf."""
        schema = node.schema
        discriminator = schema.pop("discriminator", None)
        tag = discriminator.get("propertyName") if isinstance(discriminator, dict) else None
        if not isinstance(schema.get("oneOf"), list) or "anyOf" in schema:
            return
        branches = [list(self._iterate_variants(node, branch)) for branch in schema["oneOf"]]
        variants = list(itertools.chain(*branches))
        if not variants or not all(map(_is_plain_object, variants)):
            return
        # pydantic needs the declared tag in the value, even if it has a default.
        for name in [tag] if isinstance(tag, str) else variants[0].get("required", []):
            self._count_work(node, sum(1 + len(variant.get("required", [])) for variant in variants))
            untagged = [variant for variant in variants if name not in variant.get("required", [])]
            if (name == tag or not untagged) and self._has_distinct_tags(node, branches, name):
                for variant in untagged:
                    variant["required"] = [*variant.get("required", []), name]
                items = [("anyOf" if key == "oneOf" else key, value) for key, value in schema.items()]
                schema.clear()  # The order of the keywords decides the order of the properties.
                schema.update(items)
                return

    def _has_distinct_tags(self, node: SchemaNode, branches: list[list[Json]], name: str) -> bool:
        branch_by_tag: dict[Any, int] = {}
        for index, variants in enumerate(branches):
            for variant in variants:
                tags = self._get_values(node, variant["properties"].get(name))
                if tags is None or any(
                    isinstance(tag, dict | list) or branch_by_tag.setdefault(tag, index) != index
                    for tag in tags
                ):
                    return False
        return True

    def _rewrite_property_names(self, node: SchemaNode) -> None:
        schema = node.schema
        if not isinstance(schema.get("propertyNames"), dict) and schema.get("propertyNames") is not True:
            return
        key_schema = self._dereference(node, schema.pop("propertyNames"))
        self._count_work(node, len(key_schema))
        constraints = {key: value for key, value in key_schema.items() if key not in _ANNOTATIONS}
        if not self._is_ecma and _is_numeric_enum(constraints):  # pydantic parses an IntEnum key from text.
            constraints = {"enum": [json.dumps(value) for value in constraints["enum"]]}
        if constraints.pop("type", "string") != "string":
            raise node.create_error("propertyNames must have the type string")
        if not constraints:
            return
        if schema.get("properties") or schema.get("patternProperties"):
            raise node.create_error("propertyNames is not supported beside properties or patternProperties")
        value_schema = schema.get("additionalProperties", True)
        if (names := self._get_exact_values(node, constraints)) is not None:
            reference = node.add_definition(value_schema)
            schema["properties"] = {name: dict(reference) for name in names if isinstance(name, str)}
        else:
            schema["patternProperties"] = {self._build_key_pattern(node, constraints): value_schema}
        schema["additionalProperties"] = False

    def _get_exact_values(self, node: SchemaNode, schema: Json) -> list[Any] | None:
        """The valid strings, if `schema` constrains nothing but its list of values."""
        branches = schema["anyOf"] if schema.keys() == {"anyOf"} else [schema]
        for branch in (self._dereference(node, branch) for branch in branches):
            keywords = branch.keys() - _ANNOTATIONS - {"type"}
            if keywords not in ({"enum"}, {"const"}) or branch.get("type", "string") != "string":
                return None
        return self._get_values(node, schema)

    def _build_key_pattern(self, node: SchemaNode, key_schema: Json) -> str:
        """patternProperties takes one pattern, so one of the constraints has to imply the others."""
        if unsupported := sorted(key_schema.keys() - _STRING_KEYWORDS):
            raise node.create_error(f"{unsupported[0]} is not supported in propertyNames")
        patterns = []
        if "pattern" in key_schema:
            patterns += translate_pattern(str(key_schema["pattern"]), self._is_ecma)
        if "format" in key_schema and (not patterns or str(key_schema["format"]) in NATIVE_FORMATS):
            if (format_pattern := get_format_pattern(key_schema)) is None:
                raise node.create_error(f"format {key_schema['format']} is not supported in propertyNames")
            patterns.append(format_pattern)
        if "minLength" in key_schema or "maxLength" in key_schema:
            lengths = f"{key_schema.get('minLength', 0)},{key_schema.get('maxLength', '')}"
            patterns.append(f"^{ANY_CHARACTER}{{{lengths}}}$")
        first, *others = patterns
        self._count_work(node, sum(map(len, patterns)) + len(others) * (MAX_REWRITE_WORK // 64))
        if not all(is_subset(first, other) for other in others):
            raise node.create_error("propertyNames supports only one of pattern, format and a length range")
        return f"^(?:{first})$" if others else first

    def _rewrite_unique_items(self, node: SchemaNode) -> None:
        """A set of a few listed values becomes the union of its subsets, each in the schema's order."""
        schema = node.schema
        if not isinstance(schema.get("uniqueItems"), bool):
            return
        if not schema.pop("uniqueItems") or schema.get("maxItems") in (0, 1):
            return
        values = self._get_values(node, schema.get("items"))
        if values is None or len(values) > MAX_SET_VALUES or any(isinstance(v, dict | list) for v in values):
            raise node.create_error(
                f"uniqueItems needs items that are an enum of at most {MAX_SET_VALUES} values; use a list"
            )
        values = list(dict.fromkeys(values))
        self._count_work(node, len(json.dumps(values)) << len(values))
        sizes = range(len(values) + 1)
        subsets = [list(subset) for size in sizes for subset in itertools.combinations(values, size)]
        _add_constraint(node, {"enum": subsets})
        is_textual = all(isinstance(value, str) for value in values)
        if is_textual and self._get_exact_values(node, self._dereference(node, schema["items"])):
            del schema["items"]  # The subsets imply it, and intersecting them with it is slow.

    def _rewrite_string(self, node: SchemaNode) -> None:
        schema = node.schema
        if "string" not in (types if isinstance(types := schema.get("type", "string"), list) else [types]):
            return
        if "contentSchema" in schema:
            raise node.create_error("contentSchema is not supported; use its schema as the property's type")
        name = schema.get("format")
        if name == "duration" and schema.get("pattern") == ZOD_DURATION_PATTERN:
            del schema["pattern"]
        parts = schema["allOf"] if isinstance(schema.get("allOf"), list) else []
        has_pattern = any(isinstance(part, dict) and "pattern" in part for part in (schema, *parts))
        if isinstance(schema.get("pattern"), str):
            schema["pattern"], *others = translate_pattern(schema["pattern"], self._is_ecma)
            for pattern in others:
                _add_constraint(node, {"pattern": pattern})
        has_values = "enum" in schema or "const" in schema
        if not isinstance(name, str) or name in EXACT_FORMATS:
            return
        if name in NATIVE_FORMATS and (has_pattern or has_values):
            return
        format_pattern = get_format_pattern(schema)
        if format_pattern and not (has_pattern and name.startswith("base64")):
            _add_constraint(node, {"pattern": format_pattern})
            if name.endswith("email"):
                _add_constraint(node, {"maxLength": 254})
        elif not has_pattern or name in CHECKSUM_FORMATS:  # Zod defines its other formats by their patterns.
            raise node.create_error(f"format {name[:100]} is not supported; use a string with a pattern")
        del schema["format"]


def _get_properties(schema: Json) -> Json:
    return schema["properties"] if isinstance(schema.get("properties"), dict) else {}


def _get_required(schema: Json) -> list[Any]:
    return schema["required"] if isinstance(schema.get("required"), list) else []


def _get_optional_names(schema: Json) -> set[str]:
    return _get_properties(schema).keys() - (name for name in _get_required(schema) if isinstance(name, str))


def _count_containers(schema: Json) -> int:
    """The parser's branches for `schema`. All scalars together are one lexeme."""
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    if isinstance(values, list):
        return sum(isinstance(value, dict | list) for value in values)
    return schema.get("type", "object") in ("object", "array")


def _is_numeric_enum(schema: Json) -> bool:
    return (
        schema.keys() == {"type", "enum"}
        and schema["type"] in ("integer", "number")
        and isinstance(schema["enum"], list)
        and all(type(value) in (int, float) for value in schema["enum"])
    )


def _is_plain_object(schema: Json) -> bool:
    required = schema.get("required", [])
    return (
        schema.get("type") == "object"
        and "$id" not in schema
        and isinstance(schema.get("properties"), dict)
        and isinstance(required, list)
        and all(isinstance(name, str) for name in required)
    )


def _detach_reference(node: SchemaNode, moved_keywords: set[str]) -> None:
    """A pointer through a keyword that a rewrite moves or removes gets a definition of its own."""
    keys = str(node.schema.get("$ref")).split("/")
    if moved_keywords.intersection(keys):
        target = node.resolve_reference(node.schema)
        node.schema.update({} if target is None else node.add_definition(target))


def _add_constraint(node: SchemaNode, constraint: Json) -> None:
    if node.schema.keys().isdisjoint(constraint):
        node.schema.update(constraint)
    elif isinstance(parts := node.schema.setdefault("allOf", []), list):
        parts.append(constraint)
    else:
        raise node.create_error("allOf must be an array")


def _rewrite_enum(schema: Json) -> None:
    """llguidance counts each value against its limit on the size of a schema. A pattern counts once."""
    values = schema.get("enum")
    if not isinstance(values, list) or len(values) < MIN_TRIE_WORDS or "anyOf" in schema:
        return
    if words := [value for value in values if isinstance(value, str)]:
        others = [value for value in schema.pop("enum") if not isinstance(value, str)]
        schema["anyOf"] = [{"type": "string", "pattern": f"^{build_trie_pattern(words)}$"}, {"enum": others}]


def _rewrite_bounds(schema: Json) -> None:
    """llguidance rounds a bound to a float, and fails on one outside the 64-bit integers."""
    for keyword, sign in {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}.items():
        bound = schema.get(keyword)
        if not isinstance(bound, int | float):
            continue
        if sign * bound > MAX_BOUND:
            saturates = sign > 0 and schema.get("type") == "integer" and 2**63 - 1 <= bound <= 2**64
            schema[keyword] = bound if saturates else sign * MAX_BOUND
        elif abs(bound) <= MAX_BOUND and sign * float(bound) > sign * bound:
            schema[keyword] = int(math.nextafter(bound, -sign * math.inf))


def _check_limits(node: SchemaNode) -> None:
    schema = node.schema
    for keyword, limit in MAX_PAIRWISE.items():
        if isinstance(value := schema.get(keyword), dict | list) and len(value) > limit:
            raise node.create_error(f"{keyword} has more than {limit} entries")
    if len(_get_optional_names(schema)) > MAX_OPTIONAL:
        raise node.create_error(f"an object has more than {MAX_OPTIONAL} optional properties")
    if (
        isinstance(count := schema.get("minProperties"), int | float)
        and count > len(_get_required(schema)) + 1
    ):
        raise node.create_error(
            "minProperties may exceed the number of required properties by at most 1, since a key can repeat"
        )
