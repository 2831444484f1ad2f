"""The parser of thoughts and tool calls, on text alone."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from samebits.text.dialects import HERMES, LLAMA3, MISTRAL, ReplyStyle
from samebits.text.reply import ReplyParser

TRICKY = {"text": 'a "}" \\ </tool_call> é', "more": {"list": [{}, 1]}}
CALL = json.dumps({"name": "f", "arguments": TRICKY})
OTHER = '{"name": "g", "arguments": {}}'
BOTH = [("f", TRICKY), ("g", {})]

CASES = [
    (HERMES, f"<tool_call>\n{CALL}\n</tool_call>\n<tool_call>\n{OTHER}\n</tool_call>", "", "", BOTH),
    (
        HERMES,
        f"<think>\nHm <b>\n</think>\n\nWait.\n<tool_call>{OTHER}</tool_call>",
        "Hm <b>",
        "Wait.",
        BOTH[1:],
    ),
    (HERMES, f"<tool_call>{OTHER}</tool_call> Done.", "", " Done.", BOTH[1:]),
    (HERMES, '<tool_call>{"arguments": {"a": {"b": 1}}, "name": "f"}', "", "", [("f", {"a": {"b": 1}})]),
    (HERMES, '<tool_call>{"name": "f", "arguments": "{\\"a\\": 1}"}', "", "", [("f", {"a": 1})]),
    (HERMES, '<tool_call>{"name": "g"}</tool_call>', "", "", BOTH[1:]),
    (HERMES, f"<think>{OTHER}<tool_call>", f"{OTHER}<tool_call>", "", []),
    (HERMES, f"<tool_call>{OTHER}</tool_call><tool_call>{{}}", "", "<tool_call>{}", BOTH[1:]),
    (MISTRAL, f"[TOOL_CALLS] [{CALL}, {OTHER}]", "", "", BOTH),
    (MISTRAL, f"Sure.[TOOL_CALLS][{OTHER}]", "", "Sure.", BOTH[1:]),
    (LLAMA3, CALL.replace('"arguments"', '"parameters"'), "", "", BOTH[:1]),
    (LLAMA3, f"<|python_tag|>{CALL}; {OTHER}", "", "", BOTH),
]
PLAIN = [
    (HERMES, " \n1 < 2 <tool and <think> \n"),
    (HERMES, 'See <tool_call>\n{"name": "unknown", "arguments": {}}\n</tool_call> there'),
    (HERMES, "Write <tool_call> first"),
    (HERMES, '<tool_call>{"name": ["f"]} {'),
    (LLAMA3, '{"name": "Ada", "born": {"year": 1815}} is JSON'),
    (LLAMA3, f"Like this: {OTHER}"),
    (MISTRAL, "[1, 2] [TOOL"),
]


def parse(form, pieces, **style):
    """The joined parts, as a client's merger would have them, and the finish reason."""
    parser = ReplyParser(ReplyStyle(True, tool_format=form, tool_names=frozenset("fg"), **style), b"")
    replies = [*map(parser.feed, pieces), parser.feed("", is_last=True)]
    calls = {}
    for index, call in (item for reply in replies for item in reply.calls.items()):
        assert ("id" in call) == ("name" in call["function"]) == (index not in calls)
        name, id, text = calls.get(index) or (call["function"]["name"], call["id"], "")
        calls[index] = (name, id, text + call["function"]["arguments"])
    assert list(calls) == list(range(len({id for _, id, _ in calls.values()})))
    texts = ("".join(getattr(reply, part) for reply in replies) for part in ("reasoning", "content"))
    return *texts, list(calls.values()), parser.finish_reason("stop")


@pytest.mark.parametrize(
    ("form", "text", "thought", "content", "expected"), CASES + [(*case, "", case[1], []) for case in PLAIN]
)
def test_each_format(form, text, thought, content, expected):
    *texts, calls, reason = parse(form, [text])
    assert texts == [thought, content]
    assert [(name, json.loads(arguments)) for name, _, arguments in calls] == expected
    assert reason == ("tool_calls" if expected else "stop")
    for end in range(len(text) + 1):
        assert parse(form, text[:end]) == parse(form, [text[:end]])


PARTS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "<|python_tag|>", OTHER]
PARTS += ['{"name": "f", "arguments": {', *'{}[]<,; \n"\\x']


@given(st.sampled_from([HERMES, LLAMA3, MISTRAL]), st.lists(st.sampled_from(PARTS)), st.booleans())
def test_the_cuts_never_matter(form, parts, is_thinking):
    text = "".join(parts)
    whole, *others = (parse(form, pieces, is_thinking=is_thinking) for pieces in ([text], parts, text))
    assert others == [whole, whole]


@pytest.mark.parametrize("content", ["", " And"])
@pytest.mark.parametrize("second_call", [OTHER, '{"arguments": {"a": {}}, "name": "f"}'])
@pytest.mark.parametrize("form", [HERMES, LLAMA3, MISTRAL])
def test_truncated_markup_after_a_call_is_not_content(form, second_call, content):
    opening, closing = "".join((form.marker, *form.opening)), "".join(form.closing)
    prefix = opening + OTHER + closing + content
    text = prefix + opening + second_call + closing
    for end in range(len(prefix), len(text) + 1):
        assert parse(form, text[:end]) == parse(form, [text[:end]])
        assert parse(form, [text[:end]])[1] == content
    assert parse(form, [prefix + opening + second_call[:5]])[-1] == "stop"


def test_arguments_stream_before_the_call_is_over():
    parser = ReplyParser(ReplyStyle(tool_format=HERMES, tool_names=frozenset("f")), b"")
    assert parser.feed('<tool_call>{"name": "f", "arguments": {"a').calls[0]["function"]["arguments"] == '{"a'
    assert parser.feed('": 1').calls == {0: {"function": {"arguments": '": 1'}}}


@pytest.mark.parametrize("arguments", ['{"a": 1', '{"a": one}}'])
def test_a_broken_call_does_not_finish_as_one(arguments):
    assert parse(HERMES, ['<tool_call>{"name": "f", "arguments": ' + arguments])[-1] == "stop"
