"""From a request's format and tools to its compiled grammar. Importing this loads llguidance."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from samebits.client_json import Json
from samebits.conversation import Conversation
from samebits.engine.model_info import ModelInfo
from samebits.errors import InvalidRequestError
from samebits.sampling_params import GuidedDecodingParams
from samebits.text.detokenizer import TextRules
from samebits.text.dialects import ReplyStyle
from samebits.text.grammar import GuidedDetokenizer, InvalidGrammarError, compile_grammar
from samebits.text.grammar_prefill import consume_prefill
from samebits.text.grammar_source import (
    ReplyGrammar,
    choice_grammar,
    dump_json,
    ebnf_grammar,
    regex_grammar,
    schema_grammar,
)
from samebits.text.schema_diagnosis import check_schema
from samebits.text.schema_rewrite import rewrite_schema


def guided_watchers(
    model: ModelInfo,
    rules: TextRules,
    guide: GuidedDecodingParams | None,
    chat: Conversation | None,
    style: ReplyStyle,
) -> Callable[[], GuidedDetokenizer]:
    param = "guided_decoding" if guide and not style.must_call else "tools"
    tokenizer = model.need_tokenizer(param)
    tools, is_parallel = (chat.argument_schemas(), chat.is_parallel) if chat else ({}, False)

    def get_compile_error(schema: Json) -> str | None:
        try:
            compile_grammar(
                dump_json({"grammars": [schema_grammar(schema)]}), tokenizer, model.vocab_size, ()
            )
        except ValueError as error:
            return str(error)
        return None

    with _report_errors(param):
        dump_json(tools)  # The size limit holds for all tools together, before any is rewritten.
    for name, schema in tools.items():
        with _report_errors("tools", f"{name}: "):
            tools[name] = rewrite_schema(schema)
    with _report_errors(param):
        answer_schema = _rewrite_answer_schema(guide) if guide else None
        answer = _build_answer(guide, answer_schema) if guide else None
        source = ReplyGrammar(style, tokenizer.special_ids).write(answer, tools, is_parallel)
        has_custom_rules = guide is not None and guide.grammar is not None
        try:
            grammar = compile_grammar(source, tokenizer, model.vocab_size, rules.stop_ids, has_custom_rules)
        except InvalidGrammarError:
            for name, schema in tools.items():
                with _report_errors("tools", f"{name}: "):
                    check_schema(schema, get_compile_error)
            if answer_schema is not None:
                check_schema(answer_schema, get_compile_error)
            raise
    consume_prefill(grammar, style, tokenizer, model.vocab_size)
    return partial(GuidedDetokenizer, rules, grammar)


@contextmanager
def _report_errors(param: str, prefix: str = "") -> Iterator[None]:
    try:
        yield
    except InvalidRequestError:
        raise
    except (ValueError, TypeError, RecursionError) as error:
        raise InvalidRequestError(f"{param}: cannot be compiled: {prefix}{error}", param) from None


def _rewrite_answer_schema(guide: GuidedDecodingParams) -> Json | None:
    if guide.json is None:
        return {"type": "object"} if guide.json_object else None
    dump_json(guide.json)  # Checks the size.
    return rewrite_schema(guide.json)


def _build_answer(guide: GuidedDecodingParams, schema: Json | None) -> Json:
    if schema is not None:
        return schema_grammar(schema)
    if guide.regex is not None:
        return regex_grammar(guide.regex)
    return choice_grammar(guide.choice) if guide.choice else ebnf_grammar(guide.grammar or "")
