"""Schemas as pydantic and Zod emit them: every walk through the masks is valid, or the property is named."""

import datetime
import decimal
import enum
import fractions
import ipaddress
import itertools
import json
import pathlib
import random
import re
import urllib.parse
import uuid
from types import SimpleNamespace
from typing import Annotated, Literal

import jsonschema
import numpy as np
import pydantic
import pytest
import tokenizers
from pydantic import Field
from support import MESSAGES, chain

from samebits import InvalidRequestError, SamplingParams
from samebits.conversation import Conversation
from samebits.engine.guidance import guided_watchers
from samebits.text.detokenizer import TOO_COMPLEX, TextRules
from samebits.text.dialects import HERMES, ReplyStyle
from samebits.text.schema_formats import ZOD_DURATION_PATTERN
from samebits.text.schema_patterns import build_trie_pattern, is_subset, translate_pattern
from samebits.text.schema_rewrite import rewrite_schema
from samebits.text.tokenizer import Tokenizer


def create_byte_tokenizer():
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(dict(zip(alphabet, range(256), strict=True)), []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<eos>"])
    return Tokenizer(backend.to_str(), {})


TOKENIZER, EOS = create_byte_tokenizer(), 256
MODEL = SimpleNamespace(need_tokenizer=lambda param: TOKENIZER, vocab_size=257)
RULES = TextRules(TOKENIZER.token_bytes, stop_ids={EOS: None})
WEIGHTS = [20 if TOKENIZER.token_bytes(token) in b'"]}@>/.' else 1 for token in range(257)]


def compile_guide(**guide):
    return guided_watchers(
        MODEL, RULES, SamplingParams(guided_decoding=guide).guided_decoding, None, ReplyStyle()
    )


def get_allowed_tokens(watcher):
    mask = np.frombuffer(watcher.allowed([])[0], np.uint8)
    return np.flatnonzero(np.unpackbits(mask, bitorder="little")).tolist()


def sample_answers(schema, walk_count=30):
    """The answers that random walks finish within 300 tokens. No walk may reach a dead end."""
    create_watcher, generator, answers = compile_guide(json=schema), random.Random(0), []
    for _ in range(walk_count):
        watcher = create_watcher()
        for _ in range(300):
            tokens = get_allowed_tokens(watcher)
            assert tokens, watcher.dead_end()
            (token,) = generator.choices(tokens, [WEIGHTS[token] for token in tokens])
            if token == EOS or watcher.push(token):
                answers.append("".join(watcher.pieces))
                break
    assert len(answers) >= walk_count // 3
    return answers


def is_allowed(create_watcher, value):
    watcher = create_watcher()
    for token in TOKENIZER.encode(json.dumps(value, ensure_ascii=False), add_special_tokens=False):
        if token not in get_allowed_tokens(watcher):
            return False
        watcher.push(token)
    return EOS in get_allowed_tokens(watcher)


def create_object(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }


def create_string(**keywords):
    return {"type": "string", **keywords}


def create_record(key_schema, **keywords):
    return {
        "type": "object",
        "propertyNames": key_schema,
        "additionalProperties": {"type": "boolean"},
        **keywords,
    }


def create_model(annotation):
    return pydantic.create_model("Outer", __config__={"extra": "forbid"}, value=(annotation, ...))


class Color(enum.StrEnum):
    RED = "red"
    GREEN = "green"


class Priority(enum.IntEnum):
    LOW = -1
    HIGH = 20


class Scale(float, enum.Enum):
    HALF = 0.5
    DOUBLE = 2.0


class Cat(pydantic.BaseModel, extra="forbid"):
    kind: Literal["cat"] = "cat"


class Dog(pydantic.BaseModel, extra="forbid"):
    kind: Literal["dog", "puppy"] = "dog"


class Crate(pydantic.BaseModel, extra="forbid"):
    kind: Literal["crate"] = "crate"
    content: Annotated[Crate | Cat | Dog, Field(discriminator="kind")]


UUID = "12345678-1234-{}234-9234-123456789abc"
# Each type with a typical value, which a rewrite must not exclude.
PYDANTIC_TYPES = {
    "enum set": (set[Color], ["red", "green"]),
    "bounded set": (Annotated[set[Literal[*"abcdefgh"]], Field(min_length=2)], ["b", "e", "h"]),
    "tuple": (tuple[int, bool], [1, True]),
    "enum keys": (dict[Color, bool], {"green": True}),
    "integer enum keys": (dict[Priority, bool], {"-1": True, "20": False}),
    "float enum keys": (dict[Scale, bool], {"0.5": True, "2.0": False}),
    "UUID keys": (dict[uuid.UUID, bool], {UUID.format(4): True}),
    "date keys": (dict[datetime.date, bool], {"2024-02-29": True}),
    "pattern keys": (dict[Annotated[str, Field(pattern="^a+$")], bool], {"aa": True}),
    "short keys": (dict[Annotated[str, Field(max_length=3)], bool], {"abc": True}),
    "Path": (pathlib.Path, "/tmp/é b.txt"),
    "UUID1": (pydantic.UUID1, UUID.format(1)),
    "UUID4": (pydantic.UUID4, UUID.format(4)),
    "UUID7": (pydantic.UUID7, UUID.format(7)),
    "HttpUrl": (pydantic.HttpUrl, "https://www.example.com:8443/a%20b?c=d#e"),
    "AnyUrl": (pydantic.AnyUrl, "s3://bucket/key"),
    "EmailStr": (pydantic.EmailStr, "first.last+tag@mail.example.tech"),
    "NameEmail": (pydantic.NameEmail, "Ada Byron <ada@example.org>"),
    "date": (datetime.date, "2000-02-29"),
    "time": (datetime.time, "23:59:59.5Z"),
    "datetime": (datetime.datetime, "1999-12-31T23:59:59+01:00"),
    "timedelta": (datetime.timedelta, "P1DT2H"),
    "address": (pydantic.IPvAnyAddress, "2001:db8::1"),
    "interface": (ipaddress.IPv4Interface, "10.0.0.1/24"),
    "SecretStr": (pydantic.SecretStr, "pässword"),
    "bytes": (pydantic.conbytes(max_length=3), "abc"),
    "Base64Str": (pydantic.Base64Str, "SGVsbG8sIHdvcmxkIQ=="),
    "Fraction": (fractions.Fraction, "-3/4"),
    "int64": (pydantic.conint(ge=-(2**63), le=2**63 - 1), -(2**62)),
    "inexact bound": (pydantic.conint(ge=2**53 + 1, le=2**53 + 4), 2**53 + 2),
    "huge bound": (pydantic.confloat(ge=0, le=1e300), 1.5),
    "multiple": (pydantic.conint(multiple_of=7, ge=0, le=99), 14),
    "negated classes": (pydantic.constr(pattern=r"^\W\D$"), "-é"),
    "lookaheads": (Annotated[str, Field(pattern=re.compile(r"\A(?=.*\d)(?!.*_)\w{4,8}\Z"))], "abc1"),
    "default tags": (Annotated[Cat | Dog, Field(discriminator="kind")], {"kind": "puppy"}),
    "recursive union": (Crate, {"kind": "crate", "content": {"kind": "cat"}}),
    "nullable": (pydantic.UUID4 | None, None),
}


@pytest.mark.parametrize("name", PYDANTIC_TYPES)
def test_pydantic_validates_every_answer(name):
    annotation, typical_value = PYDANTIC_TYPES[name]
    model = create_model(annotation)
    for answer in sample_answers(model):
        model.model_validate_json(answer)
    assert is_allowed(compile_guide(json=model), {"value": typical_value})


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (datetime.date, "2023-02-29"),
        (datetime.date, "1900-02-29"),
        (datetime.date, "0000-01-01"),
        (datetime.time, "23:59:60Z"),
        (pydantic.EmailStr, "a@b"),
        (pydantic.EmailStr, "a@b.test"),
        (pydantic.HttpUrl, "http://a:65536"),
        (pydantic.AnyUrl, "http://a.1"),
    ],
)
def test_a_rare_value_that_pydantic_rejects_is_masked(annotation, value):
    model = create_model(annotation)
    with pytest.raises(pydantic.ValidationError):
        model(value=value)
    assert not is_allowed(compile_guide(json=model), {"value": value})


def test_a_decimal_with_a_pattern_is_always_a_decimal():
    """Some releases of pydantic emit this lookahead."""
    for answer in sample_answers(create_string(pattern=r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$")):
        assert decimal.Decimal(json.loads(answer)).is_finite()


ZOD_ROOT = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
VALUE_REFERENCE = {"$ref": "#/properties/value"}
ZOD_SCHEMAS = {
    "record": (create_record(create_string()), {"any key": True}),
    "enum record": (create_record(create_string(enum=["a", "b"]), required=["a"]), {"a": True}),
    "literal record": (create_record({"anyOf": [{"const": "a"}, {"const": "b"}]}), {"b": True}),
    "number record": (create_record(create_string(pattern=r"^-?\d+$")), {"-1": True}),
    "UUID record": (
        create_record(create_string(format="uuid", pattern=r"^(\d{8}-(\d{4}-){3}\d{9}abc)$")),
        {UUID.format(4): True},
    ),
    "format with a pattern": (create_string(format="cuid2", pattern="^[0-9a-z]+$"), "a1"),
    "hostname": (create_string(format="hostname", pattern=r"^(?=.{1,9}\.?$)[a-z]+(\.[a-z]+)*$"), "ab.cd"),
    "duration": (create_string(format="duration", pattern=ZOD_DURATION_PATTERN), "PT1H30M"),
    "email": (create_string(format="email", pattern=r"^(?!\.)(?!.*\.\.)[ab.]*b@a\.com$"), "a.b@a.com"),
    "bracket in a class": (create_string(pattern=r"^[\][]\/$"), "[/"),
    "float64": ({"type": "number", "minimum": -1.7e308, "maximum": 1.7e308}, -2.5),
    "safe integer": ({"type": "integer", "minimum": 1 - 2**53, "maximum": 2**53 - 1}, 2**53 - 1),
    "never": (create_object(a={"not": {}}) | {"required": []}, {}),
    "recursive union": (
        {"oneOf": [create_object(k={"const": 1}, next=VALUE_REFERENCE), {"$ref": "#/$defs/leaf"}]},
        {"k": 1, "next": {"k": 2}},
    ),
    "pointer into a set": (
        create_object(
            tags={"type": "array", "uniqueItems": True, "items": create_string(enum=["a", "b"])},
            tag={"$ref": "#/properties/value/properties/tags/items"},
        ),
        {"tags": ["a", "b"], "tag": "b"},
    ),
    "pointer into a union": (
        {
            "oneOf": [
                create_object(k={"const": 1}, a={"type": "null"}),
                create_object(k={"const": 2}, b={"$ref": "#/properties/value/oneOf/0/properties/a"}),
            ]
        },
        {"k": 2, "b": None},
    ),
}


@pytest.mark.parametrize("name", ZOD_SCHEMAS)
def test_every_answer_is_valid_under_the_original_zod_schema(name):
    value_schema, typical_value = ZOD_SCHEMAS[name]
    definitions = {"leaf": create_object(k={"const": 2}), "unused": {"uniqueItems": True}}
    schema = ZOD_ROOT | create_object(value=value_schema) | {"$defs": definitions}
    original_text = json.dumps(schema)
    validator = jsonschema.Draft202012Validator(schema)
    for answer in sample_answers(schema):
        validator.validate(json.loads(answer))
    assert is_allowed(compile_guide(json=schema), {"value": typical_value})
    assert json.dumps(schema) == original_text


@pytest.mark.parametrize(
    "name", ["User Profile", "用户", "Größe", "Page[Item]", "Page<Item>", "C#", "100%", 'a"{|}^\\']
)
def test_a_definition_name_need_not_be_uri_safe(name):
    for pointer in (name, urllib.parse.quote(name)):
        reference = {"$ref": f"#/$defs/{pointer}"}
        definitions = {name: {"type": "array", "items": reference}, "unused": reference}
        create_watcher = compile_guide(json=ZOD_ROOT | create_object(a=reference) | {"$defs": definitions})
        assert is_allowed(create_watcher, {"a": [[]]})
        assert not is_allowed(create_watcher, {"a": [1]})


def test_a_wildcard_follows_the_dialect_of_the_schema():
    schema = create_string(pattern="^.$")
    for value in ("\r", "🦀"):
        assert is_allowed(compile_guide(json=schema), value)
        assert not is_allowed(compile_guide(json=ZOD_ROOT | schema), value)


@pytest.mark.parametrize(
    "pattern",
    [
        r"^(?=.*a)(?=.*b).{2,3}$",
        r"(?=.*a)^[ab]+$",
        r"^(?!ab$|b$)[ab]+$",
        r"^(?!a\.|bb)",
        r"^(?!.*[ab])",
        r"^(?!.*\.\.)(?!\.)",
        r"^(?!.*a$)",
        r"^(?!a*$)",
        r"^(?!a+$)",
        r"^(?!$)",
        r"^[ab.]*(?<!\.)$",
    ],
)
def test_a_lookaround_keeps_its_language(pattern):
    create_watcher = compile_guide(json=create_string(pattern=pattern))
    for text in ("".join(letters) for size in range(5) for letters in itertools.product("ab.", repeat=size)):
        assert is_allowed(create_watcher, text) == bool(re.search(pattern, text)), text


def test_a_schema_that_needs_no_rewrite_is_unchanged():
    schema = create_object(
        a=create_string(format="uuid"),
        b=create_string(format="date", pattern=r"^\d{4}-01-01$"),
        c={"anyOf": [{"type": "number", "format": "double"}, create_string(pattern=r"^[[:alpha:]].\/$")]},
        d={"type": "integer", "minimum": 0, "maximum": 2**63 - 1},
        e={"type": "object", "patternProperties": {"^a": {"enum": ["a", 1]}}},
    )
    assert json.dumps(rewrite_schema(schema)) == json.dumps(schema)
    assert translate_pattern(r"^(a|\[)+$", is_ecma=True) == [r"^(a|\[)+$"]


def create_optional(count, prefix="p"):
    return create_object(**{f"{prefix}{index}": {"type": "null"} for index in range(count)}) | {
        "required": []
    }


REFUSED_SCHEMAS = {
    "uniqueItems": pydantic.TypeAdapter(set[str]).json_schema(),
    "format file-path": pydantic.TypeAdapter(pydantic.FilePath).json_schema(),
    "contentSchema": pydantic.TypeAdapter(pydantic.Json[int]).json_schema(),
    "minProperties": {"type": "object", "minProperties": 2},
    "format iban": create_string(format="iban", pattern="^[A-Z0-9]+$"),
    "format binary": create_string(format="binary", contentEncoding="binary"),
    "only one of pattern": create_record(create_string(pattern="^a+$", maxLength=3)),
    "must have the type string": create_record({"type": "integer"}),
    "beside properties": create_record(create_string(pattern="^a"), properties={"b": {}}),
    "look-around": create_string(pattern="^a(?!b)"),
    "backreferences": create_string(pattern=r"^(a|b)\1$"),
    "oneOf constraints": {"oneOf": [create_string(), create_string(minLength=2)]},
    '"if"': {"if": {"type": "null"}},
    "Invalid type": {"type": "text"},
    "unsatisfiable": create_string(minLength=3, maxLength=2),
    "does not exist": {"$ref": "#/$defs/absent"},
    "500 optional": create_optional(501),
    "union has too many": {"anyOf": [create_optional(100)] * 40},
    "oneOf has more than": {"oneOf": [{"const": str(index)} for index in range(1001)]},
    "patternProperties has more": {"patternProperties": {f"^{index}$": {} for index in range(101)}},
}


@pytest.mark.parametrize("cause", REFUSED_SCHEMAS)
def test_a_refusal_names_the_property(cause):
    rows = {"type": "array", "minItems": 1, "items": {"$ref": "#/components/row"}}
    row = create_object(first={"type": "null"}, cell=REFUSED_SCHEMAS[cause], last=create_string())
    schema = create_object(before=create_string(), rows=rows, after={}) | {"components": {"row": row}}
    problem = rf'property "rows\[\]\.cell": .*{cause}'
    with pytest.raises(InvalidRequestError, match=f"^guided_decoding: cannot be compiled: {problem}"):
        compile_guide(json=schema)
    functions = [{"name": "valid"}, {"name": "invalid", "parameters": schema}]
    chat = Conversation(messages=MESSAGES, tools=[{"function": f} for f in functions], tool_choice="required")
    style = ReplyStyle(tool_format=HERMES, must_call=True)
    with pytest.raises(InvalidRequestError, match=f"^tools: cannot be compiled: invalid: {problem}"):
        guided_watchers(MODEL, RULES, None, chat, style)


def test_a_trie_pattern_matches_exactly_its_words():
    words = ["", "a", "ab", "a.b", "é/\n\\ #", r"\d", *("x" * size for size in range(300))]
    padding = [f"word{index}" for index in range(2000)]
    create_watcher = compile_guide(json={"enum": [*words, *padding, 7, None]})
    assert all(is_allowed(create_watcher, value) for value in [*words[:40], words[-1], 7, None])
    assert not any(is_allowed(create_watcher, value) for value in ["axb", "abb", "1", "word", "x" * 300, 8])
    assert is_subset(build_trie_pattern(["ab", "ac"]), "a[bc]")
    assert not is_subset(build_trie_pattern(["ab", "ad"]), "a[bc]")


def test_a_huge_choice_is_served():
    choices = [f"{index * 2654435761 % 2**32:x}/é" for index in range(30_000)]
    watcher = compile_guide(choice=choices)()
    while not watcher.push(get_allowed_tokens(watcher)[-1]):
        pass
    assert "".join(watcher.pieces) in choices


def test_the_widest_unions_are_served_to_the_end():
    tagged = [create_object(text={"type": "null"}, tag={"const": index}) for index in range(2900)]
    optional = [create_optional(490, prefix) for prefix in "abcdef"]
    for branches, value in ((tagged, {"text": None, "tag": 2899}), (optional, {"f0": None, "f489": None})):
        assert is_allowed(compile_guide(json={"type": "array", "items": {"anyOf": branches}}), [value, value])


def test_many_sets_fit_one_schema():
    schema = pydantic.TypeAdapter(set[Literal[*"abcdefgh"]]).json_schema()
    create_watcher = compile_guide(json={"type": "array", "prefixItems": [schema] * 8})
    assert is_allowed(create_watcher, [["a", "h"]])
    assert not is_allowed(create_watcher, [["a", "a"]])


def test_the_depth_limit_is_a_count():
    assert is_allowed(compile_guide(json=chain(499)), [[[]]])
    with pytest.raises(InvalidRequestError, match="nested too deeply: more than 1000"):
        compile_guide(json=chain(500))


def test_a_grammar_that_overflows_the_stack_is_refused():
    rules = "".join(f'r{index}: "x" r{index + 1}\n' for index in range(40_000))
    with pytest.raises(InvalidRequestError, match="nested too deeply"):
        compile_guide(grammar=f'start: r0\n{rules}r40000: "y"')


CHAINED_RULES = "root ::= r0\n" + "".join(f'r{index} ::= "x" r{index + 1}\n' for index in range(600))


@pytest.mark.parametrize(
    "grammar", [CHAINED_RULES + 'r600 ::= "y"', "\n" * 1_000_000], ids=["chain", "lines"]
)
def test_converting_a_grammar_has_a_step_limit(monkeypatch, grammar):
    monkeypatch.setattr("samebits.text.grammar_source.MAX_CONVERTER_CALLS", 300_000)
    with pytest.raises(InvalidRequestError, match="takes more than 300000 steps"):
        compile_guide(grammar=grammar)


def test_an_ambiguous_grammar_exhausts_its_budget_at_the_same_mask_in_every_run(monkeypatch):
    monkeypatch.setattr("samebits.text.mask_budget.INITIAL_CUSTOM_RULE_WORK", 0)
    monkeypatch.setattr("samebits.text.mask_budget.WORK_PER_POSITION", 0)
    monkeypatch.setattr("samebits.text.mask_budget.WORK_PER_MASK", 200)

    def count_masks(grammar):
        watcher = compile_guide(grammar=grammar)()
        while len(watcher.pieces) < 200 and (tokens := get_allowed_tokens(watcher)):
            watcher.push(tokens[0])
        return len(watcher.pieces), watcher.dead_end()

    assert count_masks('start: "a"* "b"') == (200, None)
    ambiguous = 'start: text "b"\ntext: text text | "a"'
    mask_count, cause = count_masks(ambiguous)
    assert (mask_count < 200, cause) == (True, TOO_COMPLEX)
    assert count_masks(ambiguous) == (mask_count, cause)
