"""Tool calls and thoughts through `llm.chat`, with a template and marker tokens for each family."""

import json

import pytest
from model_files import copy_model
from support import EOS, MESSAGES
from tokenizer_files import encode_chat, load_model
from transformers import PreTrainedTokenizerFast

from samebits import LLM, InvalidRequestError

pytestmark = pytest.mark.usefixtures("single_threaded")

PARAMETERS = {
    "type": "object",
    "properties": {"fruit": {"$ref": "#/$defs/fruit"}},
    "required": ["fruit"],
    "additionalProperties": False,
    "$defs": {"fruit": {"enum": ["fig", "plum"]}},
}
TOOLS = [
    {"type": "function", "function": {"name": "pick", "description": "Pick é.", "parameters": PARAMETERS}},
    {"type": "function", "function": {"name": "rest"}},
]
STRICT = [{"type": "function", "function": tool["function"] | {"strict": True}} for tool in TOOLS]
TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}{{ m.role }}: {{ m.content }}"
    "{% if 'tool_calls' in m %}SIGN{{ m.tool_calls | tojson }}{% endif %}{% endfor %}{{ opening }}"
)
FIG, REST = '{"name": "pick", "arguments": {"fruit": "fig"}}', '{"name": "rest", "arguments": {}}'
# What the template shows of the family, and a reply as its models write it.
FAMILIES = {
    "hermes": ("<tool_call></think>", f"<tool_call>\n{FIG}\n</tool_call>\n<tool_call>\n{REST}\n</tool_call>"),
    "llama": ("<|start_header_id|>ipython", "<|python_tag|>" + FIG.replace("arguments", "parameters")),
    "mistral": ("[TOOL_CALLS]", f"[TOOL_CALLS] [{FIG}, {REST}]"),
}


def family_model(source, folder, sign):
    """Two of the tokenizer's special tokens become markers."""
    copy_model(source, folder)
    for path in (folder / "tokenizer.json", folder / "tokenizer_config.json"):
        text = path.read_text().replace("<repo_name>", "[TOOL_CALLS]")
        path.write_text(text.replace("<reponame>", "<|python_tag|>"))
    (folder / "chat_template.jinja").write_text(TEMPLATE.replace("SIGN", sign))
    return folder


@pytest.fixture(scope="module")
def families(small_model, tmp_path_factory):
    engines = {
        name: LLM(family_model(small_model, tmp_path_factory.mktemp(name), sign))
        for name, (sign, _) in FAMILIES.items()
    }
    yield engines
    for llm in engines.values():
        llm.shutdown()


def reply(llm, script, params=(), messages=MESSAGES, **options):
    """The model would like to write `script`, and does so as far as a grammar lets it."""
    tokens = iter(llm.tokenizer.encode(script))

    def prefer(_, logits, *unused):
        logits[next(tokens, EOS)] += 1000

    params = {"logits_processor": prefer, "max_tokens": 300, **dict(params)}
    return llm.chat(messages, params, False, **options).outputs[0]


def calls(output):
    functions = (call["function"] for call in output.message.get("tool_calls", ()))
    return [(function["name"], json.loads(function["arguments"])) for function in functions]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("options", [{}, {"tools": STRICT}, {"tool_choice": "required"}])
def test_each_family_calls_as_it_was_trained_to(families, family, options):
    output = reply(families[family], FAMILIES[family][1], **{"tools": TOOLS} | options)
    assert (output.text, output.finish_reason) == (FAMILIES[family][1], "tool_calls")
    assert calls(output) == [("pick", {"fruit": "fig"}), ("rest", {})][: 1 if family == "llama" else 2]
    assert output.message["content"] == ""
    assert (len(output.message["tool_calls"][0]["id"]) == 9) == (family == "mistral")


@pytest.mark.parametrize("family", FAMILIES)
def test_each_tool_choice(families, family):
    llm, script = families[family], FAMILIES[family][1]
    for tools in (TOOLS, STRICT):
        free = reply(llm, "Figs {are} good.", tools=tools)
        assert (free.message, free.finish_reason) == ({"role": "assistant", "content": free.text}, "stop")
        assert free.text == "Figs {are} good."
    assert calls(reply(llm, script, tools=TOOLS, tool_choice="none")) == []
    assert calls(reply(llm, "No.", tools=TOOLS, tool_choice="required"))
    assert calls(reply(llm, script, tools=TOOLS, tool_choice=TOOLS[1])) == [("rest", {})]
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[1:]}}
    assert {name for name, _ in calls(reply(llm, script, tools=TOOLS, tool_choice=allowed))} == {"rest"}
    assert len(calls(reply(llm, script, tools=TOOLS, parallel_tool_calls=False))) == 1
    assert calls(reply(llm, script.replace("fig", "nut"), tools=TOOLS))[0][1] == {"fruit": "nut"}
    assert calls(reply(llm, script.replace("fig", "nut"), tools=STRICT))[0][1]["fruit"] in ("fig", "plum")


@pytest.mark.parametrize("family", FAMILIES)
def test_a_format_leaves_room_for_calls(families, family):
    llm, params = families[family], {"guided_decoding": {"regex": "[0-9]{2}"}}
    assert calls(reply(llm, FAMILIES[family][1], params, tools=TOOLS))[0] == ("pick", {"fruit": "fig"})
    assert reply(llm, "42", params, tools=TOOLS).message["content"] == "42"


def test_a_thought_comes_before_content_formats_and_calls(families):
    llm, thought = families["hermes"], "<think>\nSay {\n</think>\n\n"
    expected = {"role": "assistant", "reasoning": "Say {", "reasoning_content": "Say {", "content": "42"}
    for params in ({}, {"guided_decoding": {"regex": "[0-9]{2}"}}):
        assert reply(llm, thought + "42", params).message == expected
        opened = {"chat_template_kwargs": {"opening": "<think>\n"}}
        assert reply(llm, thought.removeprefix("<think>\n") + "42", params, **opened).message == expected
    closed = reply(llm, thought, params, chat_template_kwargs={"opening": "<think></think>\n"})
    assert closed.text.isdigit()
    for options in ({"tools": STRICT}, {"tools": TOOLS, "tool_choice": "required"}):
        output = reply(llm, thought + FAMILIES["hermes"][1], **options)
        assert (output.message["reasoning_content"], len(calls(output))) == ("Say {", 2)
    assert reply(families["mistral"], thought).message["content"] == thought


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "options", [{"tools": TOOLS}, {"tools": STRICT}, {"tools": TOOLS, "tool_choice": "required"}]
)
def test_a_call_truncated_by_max_tokens_is_history_and_can_be_continued(families, family, options):
    llm, script = families[family], FAMILIES[family][1]
    head, _, remainder = script.partition('fig"')
    truncated = reply(llm, script, {"max_tokens": len(llm.tokenizer.encode(head))}, tools=TOOLS)
    (call,) = truncated.message["tool_calls"]
    assert (call["function"]["arguments"], truncated.finish_reason) == ('{"fruit": "', "length")
    messages = [*MESSAGES, truncated.message]
    assert '"arguments": {}' in llm.chat([*messages, *MESSAGES], {"max_tokens": 0}, False, tools=TOOLS).prompt
    continued = reply(llm, 'fig"' + remainder, (), messages, continue_final_message=True, **options)
    assert (calls(continued), continued.finish_reason) == (
        calls(reply(llm, script, tools=TOOLS)),
        "tool_calls",
    )
    assert continued.message["tool_calls"][0]["id"] == call["id"]


def test_a_grammar_resumes_at_the_end_of_a_continued_message(families):
    def continue_message(script, params, options=(), **fields):
        messages = [*MESSAGES, {"role": "assistant"} | fields]
        return reply(
            families["hermes"], script, params, messages, continue_final_message=True, **dict(options)
        )

    params, expected = {"guided_decoding": {"regex": "fig é plum"}}, "fig é plum"
    for end in range(len(expected) + 1):
        output = continue_message(expected[end:] + " and more", params, content=expected[:end])
        assert (output.message["content"], output.finish_reason) == (expected[end:], "stop")
    assert continue_message("No", params, content="Answer: ").message["content"] == expected
    assert continue_message("ink>" + expected, params, content="<think>Hm</th").message["content"] == expected
    array = {"guided_decoding": {"json": {"type": "array", "items": {"type": "integer"}}}}
    assert continue_message("1] and", array, content="[" + "1, " * 1500 + "1").message["content"] == "1]"
    with pytest.raises(InvalidRequestError, match="must not exceed 131072 bytes"):
        continue_message("", array | {"truncate_prompt_tokens": 8}, content="[" + "1, " * 50_000)
    ambiguous = {"guided_decoding": {"grammar": 'start: item\nitem: item item | "a"'}}
    with pytest.raises(InvalidRequestError, match="too complex to parse the final message"):
        continue_message("", ambiguous, content="a" * 5000)
    call = {"function": {"name": "pick", "arguments": '{"fruit": "nu'}}
    with pytest.raises(InvalidRequestError, match="the last tool call does not match"):
        continue_message("", {}, {"tools": STRICT}, tool_calls=[call])


def test_calls_and_results_reach_the_template_as_transformers_gives_them(families):
    llm = families["hermes"]
    message = reply(llm, FAMILIES["hermes"][1], tools=TOOLS).message
    chat = [*MESSAGES, message | {"content": None}, {"role": "tool", "tool_call_id": "1", "content": "Done"}]
    chat.append({"role": "assistant", "content": "Here.", "tool_calls": []})
    result = llm.chat(chat, {"max_tokens": 0}, False, tools=TOOLS)
    for call in message["tool_calls"]:
        call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    chat[1]["content"], chat[3] = "", {"role": "assistant", "content": "Here."}
    reference = PreTrainedTokenizerFast.from_pretrained(llm.args.model)
    assert result.prompt == reference.apply_chat_template(chat, tools=TOOLS, tokenize=False)


def test_a_template_that_knows_no_tools_gets_them_as_text(model):
    call = {"type": "function", "function": {"name": "pick", "arguments": '{"fruit": "fig"}'}}
    chat = [*MESSAGES, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "Picked"}]
    prompt = encode_chat(load_model(model), chat, tools=TOOLS).text
    for part in ("Pick é.", f"assistant\n<tool_call>\n{FIG}\n</tool_call>", "user\n<tool_response>\nPicked"):
        assert part in prompt


def test_the_parsers_can_be_named(small_model, tmp_path):
    folder = family_model(small_model, tmp_path, "<tool_call><function=")
    with LLM(folder) as llm, pytest.raises(InvalidRequestError, match="set tool_parser"):
        llm.chat(MESSAGES, tools=TOOLS)
    with LLM(folder, tool_parser="mistral", reasoning_parser="deepseek-r1") as llm:
        output = reply(llm, "Hm</think>" + FAMILIES["mistral"][1], tools=TOOLS)
    assert (output.message["reasoning_content"], len(calls(output))) == ("Hm", 2)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tool_choice": "required"}, "tool_choice: requires a call, and there are no tools"),
        ({"tools": TOOLS[:1], "tool_choice": TOOLS[1]}, "tool_choice: rest is not among the tools"),
        ({"tools": TOOLS, "tool_choice": "any"}, "tool_choice: must be none, auto"),
        ({"tools": TOOLS * 2}, "tools: two have the same name"),
        ({"tools": [{"type": "custom", "custom": {}}]}, "tools.0.type: must be 'function'"),
        ({"tools": [{"function": {"name": 'a"b'}}]}, "tools.0.function.name"),
        (
            {"tools": [{"function": {"name": "f", "parameters": {"not": {}}}}], "tool_choice": "required"},
            "tools: cannot be compiled: f: .*not",
        ),
        (
            {
                "tools": [{"function": {"name": "f", "parameters": {"not": {}}, "strict": True}}],
                "sampling_params": {"guided_decoding": {"json_object": True}},
            },
            "tools: cannot be compiled: f: .*not",
        ),
    ],
)
def test_bad_tools_are_refused(families, options, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        families["hermes"].chat(MESSAGES, **options)
