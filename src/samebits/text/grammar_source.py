"""Writes the grammar of a whole reply, in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark

from samebits.client_json import Json
from samebits.text.dialects import END_THINK, THINK, ReplyStyle, ToolFormat
from samebits.text.schema_patterns import build_trie_pattern
from samebits.text.schema_rewrite import MIN_TRIE_WORDS
from samebits.text.trial import HARMLESS_SIZE, run_elsewhere

MAX_SIZE = 1 << 20  # Characters.
MAX_CONVERTER_CALLS = (
    20_000_000  # Python calls in the GBNF converter, which is quadratic on a chain of rules.
)

# Unbounded, whitespace is where a model that dislikes its schema spends the rest of its tokens.
_LAYOUT = {"whitespace_pattern": r" |\n[ \t]{0,24}"}
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# llguidance's own test keeps the GIL for a time that is quadratic in a run of empty lines.
_LARK = re.compile(r"^[^\S\n]*+(%llguidance\b|start\s*+:)", re.MULTILINE)
_CONVERT = """
import itertools, sys
from llguidance.gbnf_to_lark import gbnf_to_lark
call_counts = itertools.count()
def count_call(code, offset):
    if next(call_counts) == {max_calls}:
        sys.exit("converting it from GBNF takes more than {max_calls} steps")
sys.monitoring.use_tool_id(sys.monitoring.PROFILER_ID, "call limit")
sys.monitoring.register_callback(sys.monitoring.PROFILER_ID, sys.monitoring.events.PY_START, count_call)
sys.monitoring.set_events(sys.monitoring.PROFILER_ID, sys.monitoring.events.PY_START)
try:
    print(gbnf_to_lark(sys.stdin.buffer.read().decode()))
except Exception as error:
    sys.exit(str(error))
"""


def _check_size(source: str) -> str:
    if len(source) > MAX_SIZE:
        raise ValueError(f"it has more than {MAX_SIZE} characters")
    return source


def dump_json(value: Json) -> str:
    """Compact JSON, or a ValueError if that exceeds MAX_SIZE."""
    chunks, size = [], 0
    # Incrementally, since a rewritten schema can hold one large subschema many times.
    for chunk in json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).iterencode(value):
        chunks.append(chunk)
        if (size := size + len(chunk)) > MAX_SIZE:
            break
    return _check_size("".join(chunks))


def schema_grammar(schema: Json, layout: Mapping[str, Any] = _LAYOUT) -> Json:
    own = schema.get("x-guidance")
    options = {**layout, **(own if isinstance(own, dict) else {}), "lenient": False}  # It drops keywords.
    return {"json_schema": schema | {"x-guidance": options}}


def regex_grammar(regex: str) -> Json:
    return {"lark_grammar": f"start: /{regex_to_lark(_check_size(regex), 'dw')}/"}


def choice_grammar(choices: list[str]) -> Json:
    """One terminal, since as a rule each choice would be an item for the parser to follow."""
    if len(choices) >= MIN_TRIE_WORDS:
        _check_size("|".join(choices))
        return regex_grammar(build_trie_pattern(choices))
    return {"lark_grammar": "start: CHOICE\nCHOICE: " + " | ".join(map(_literal, choices))}


def ebnf_grammar(text: str) -> Json:
    """GBNF, which is what TensorRT-LLM calls EBNF, or Lark."""
    if _LARK.search(_check_size(text)):
        return {"lark_grammar": text}
    if len(text) > HARMLESS_SIZE:
        return {"lark_grammar": run_elsewhere(_CONVERT.format(max_calls=MAX_CONVERTER_CALLS), text)}
    try:
        return {"lark_grammar": gbnf_to_lark(text)}
    except Exception as error:  # The converter raises nothing narrower.
        raise ValueError(str(error)) from None


class ReplyGrammar:
    """A thought, if the model has them, and then an answer or tool calls."""

    def __init__(self, style: ReplyStyle, special_ids: Mapping[str, int]) -> None:
        self._style, self._special_ids = style, special_ids
        # Forcing would allow only the usual tokenization of fixed text, which may hold a stop token.
        self._rules = ['%llguidance {"no_forcing": true}', r"TEXT: /(?s:.*)/"]
        self._parts: list[Json] = []

    def write(self, answer: Json | None, tools: Mapping[str, Json], is_parallel: bool) -> str:
        """`tools` has the schema of each function's arguments."""
        style, form = self._style, self._style.tool_format
        replies = [self._calls(form, tools, is_parallel, bool(answer))] if form else []
        if answer and not style.must_call:
            replies.append(self._include(answer))
        elif form and not style.must_call:
            replies.append(r"/\s*[^\s{](?s:.*)/" if form.is_bare else "TEXT")
        self._rules.append(f"start: {self._thought()} ({' | '.join(replies)})")
        grammars = [{"lark_grammar": "\n".join(self._rules)}, *self._parts]
        return dump_json({"grammars": grammars})

    def _thought(self) -> str:
        if not self._style.may_think:
            return ""
        thought = f'{self._text_until("thought", END_THINK)} "\\n"? "\\n"?'
        return thought if self._style.is_thinking else f"({self._symbol(THINK)} {thought})?"

    def _calls(self, form: ToolFormat, tools: Mapping[str, Json], is_parallel: bool, has_answer: bool) -> str:
        calls = []
        for name, schema in tools.items():
            head = f'{{"name": "{name}", "{form.arguments_key}": '
            calls.append(f'{_literal(head)} {self._include(schema_grammar(schema, _ONE_LINE))} "}}"')
        self._rules.append("call: " + " | ".join(calls))
        if form.is_bare:
            return f"{self._symbol(form.marker)}? call"
        has_preface = not (self._style.must_call or has_answer)
        marker = self._text_until("preface", form.marker) if has_preface else self._symbol(form.marker)
        more = f"({self._symbols(form.separator)} call)*" if is_parallel else ""
        return f'{marker} " "? {self._symbols(form.opening)} call {more} {self._symbols(form.closing)}'

    def _text_until(self, name: str, marker: str) -> str:
        # A lazy rule ends at the first match. A special token ends any text by itself.
        kind = "" if marker in self._special_ids else "[lazy]"
        self._rules.append(f"{name}{kind}: TEXT {self._symbol(marker)}")
        return name

    def _include(self, grammar: Json) -> str:
        """As a grammar of its own, so that its names and references stay its own."""
        self._parts.append(grammar | {"name": f"part{len(self._parts)}"})
        return f"@{self._parts[-1]['name']}"

    def _symbols(self, texts: Iterable[str]) -> str:
        return " ".join(map(self._symbol, texts))

    def _symbol(self, text: str) -> str:
        return f"<[{self._special_ids[text]}]>" if text in self._special_ids else _literal(text)


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")  # Lark takes no bare DEL.
