"""A reply that is truncated at any byte can be sent back as history, and can be continued."""

import json
import random

import pytest
from support import MESSAGES
from tokenizer_files import build_backend, load_model, write_files

from samebits import InvalidRequestError, SamplingParams
from samebits.conversation import Conversation
from samebits.engine.guidance import guided_watchers
from samebits.engine.prompts import encode, reply_style
from samebits.server.protocol import ChatRequest
from samebits.text.detokenizer import TextRules
from samebits.text.dialects import TOOL_FORMATS
from samebits.text.reply import ReplyParser

TOOLS = [{"type": "function", "function": {"name": name}} for name in "fg"]

# Each has the restrictions of its family's templates.
CALL_TEMPLATES = {
    "hermes": "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}",
    "llama3_json": (
        "{# <|start_header_id|>ipython #}{% if 'tool_calls' in m %}"
        "{% if m.tool_calls | length != 1 %}{{ raise_exception('one call only') }}{% endif %}"
        "{{ m.tool_calls[0].function | tojson }}{% endif %}"
    ),
    "mistral": (
        "{% if m.tool_calls %}[TOOL_CALLS]{{ m.tool_calls | tojson }}"
        "{% if m.tool_calls[0].id | length != 9 %}{{ raise_exception('invalid id') }}{% endif %}"
        "{% elif m.role != 'tool' %}{% set state.turn_count = state.turn_count + 1 %}"
        "{% if (m.role == 'user') != state.turn_count is odd %}{{ raise_exception('alternate') }}{% endif %}"
        "{% if not m.content %}{{ raise_exception('empty message') }}{% endif %}{% endif %}"
    ),
}
# The text before a message's content, and the end of the generation prompt.
REASONING_TEMPLATES = {
    "none": ("", ""),
    "rendered": (
        "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}",
        "",
    ),
    # As Qwen3's, it closes an empty thought in a final message that has no reasoning.
    "closed": (
        "{% if m.reasoning_content or (loop.last and m.role == 'assistant') %}"
        "<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}",
        "",
    ),
    "dropped": ("{# </think> #}", ""),
    "opened": ("", "<think>\n"),
}


def load_family(directory, tool_parser, reasoning, **settings):
    """A `tool_parser` of None gives a template without tools."""
    before_content, generation_prompt = REASONING_TEMPLATES[reasoning]
    template = (
        "{% set state = namespace(turn_count=0) %}"
        + ("{{ tools | tojson }}" if tool_parser else "")
        + f"{{% for m in messages %}}<s>{{{{ m.role }}}}:{before_content}{{{{ m.content }}}}"
        + CALL_TEMPLATES.get(tool_parser, "")
        + f"</s>{{% endfor %}}{{% if add_generation_prompt %}}<s>assistant:{generation_prompt}{{% endif %}}"
    )
    backend = build_backend()
    backend.add_special_tokens(["[TOOL_CALLS]", "<|python_tag|>"])
    return load_model(write_files(directory, {"chat_template.jinja": template}, backend), **settings)


def prepare_prompt(model, messages, **options):
    chat = Conversation.parse({"messages": messages, "tools": TOOLS, **options})
    prompt = encode(model, chat, None)
    return prompt.text, reply_style(model, chat, prompt.ids)


def parse_reply(style, pieces, identity=b""):
    """The message that the server returns if the model generates `pieces`."""
    parser, message, calls = ReplyParser(style, identity), {"role": "assistant", "content": ""}, []
    parser.feed("")  # As a job does with its resumed text.
    for reply in (*map(parser.feed, pieces), parser.feed("", is_last=True)):
        fields = reply.fields(with_indices=True)
        for call in fields.pop("tool_calls", ()):
            if (index := call.pop("index")) == len(calls):
                calls.append(call)
            else:
                calls[index]["function"]["arguments"] += call["function"]["arguments"]
        message |= {name: message.get(name, "") + text for name, text in fields.items()}
    return message | ({"tool_calls": calls} if calls else {})


def list_functions(message):
    return [call["function"] for call in message.get("tool_calls", ())]


def remove_whitespace(text):
    return "".join(text.split())


def draw_reply(rng, form, reasoning, call_count):
    """The text of a reply, and the end of its reasoning."""

    def draw_text():
        parts = [*rng.choices(["a", " b", "\nc", " <", " {}", '"', "\\"], k=3), rng.choice("é遞😀")]
        return "".join(rng.sample(parts, len(parts))).strip()

    prefix = "" if reasoning == "none" else f"{draw_text()}\n</think>\n\n"
    prefix = "<think>\n" * (reasoning in ("rendered", "closed", "dropped")) + prefix
    calls = [
        json.dumps(
            {"name": rng.choice("fg"), form.arguments_key: {"k": [draw_text(), {}]}}, ensure_ascii=False
        )
        for _ in range(call_count)
    ]
    content = "x" + draw_text() if call_count != 1 else ""
    if not calls:
        return prefix + content, len(prefix)
    marker = "" if form.is_bare and not content else form.marker
    parts = (marker, *form.opening, "".join(form.separator).join(calls), *form.closing)
    return prefix + content + "".join(parts), len(prefix)


@pytest.mark.parametrize("reasoning", REASONING_TEMPLATES)
@pytest.mark.parametrize("tool_parser", [*CALL_TEMPLATES, None])
def test_a_reply_truncated_anywhere_can_be_sent_back_and_continued(tmp_path, tool_parser, reasoning):
    model, form = load_family(tmp_path, tool_parser, reasoning), TOOL_FORMATS[tool_parser or "hermes"]
    assert model.tokenizer.template.tool_format == form
    rng, (_, style) = random.Random(f"{tool_parser} {reasoning}"), prepare_prompt(model, MESSAGES)
    for call_count in range(3):
        text, reasoning_end = draw_reply(rng, form, reasoning, call_count)
        complete, checked = parse_reply(style, [text]), None
        assert len(list_functions(complete)) == call_count
        assert complete.get("reasoning") == complete.get("reasoning_content")
        assert ("reasoning" in complete) == (reasoning != "none")
        for byte_count in range(len(text.encode()) + 1):
            truncated = text.encode()[:byte_count].decode(errors="replace")  # As the detokenizer does.
            partial = parse_reply(style, [truncated])
            assert parse_reply(style, truncated) == partial
            if "tool_calls" in partial:
                assert partial["content"] == complete["content"]
            if partial != checked:
                check_history(model, partial, rng)
                check_continuation(model, style, partial, complete, text, truncated, reasoning_end)
            checked = partial


def check_history(model, partial, rng):
    """Clients keep either name of the reasoning, and may not answer the calls."""
    omitted = rng.choice(["reasoning", "reasoning_content"])
    message = {key: value for key, value in partial.items() if key != omitted}
    results = [
        {"role": "tool", "tool_call_id": call["id"], "content": "Done"}
        for call in message.get("tool_calls", ())
    ]
    following = rng.choice([MESSAGES, results + MESSAGES, results or MESSAGES])
    prompt, _ = prepare_prompt(model, [*MESSAGES, message, *following])
    assert partial["content"] in prompt
    assert (
        partial.get("reasoning", "") in prompt or "reasoning_content" not in model.tokenizer.template.source
    )


def check_continuation(model, first_style, partial, complete, text, truncated, reasoning_end):
    """The model generates the part of `text` that the prompt lacks."""
    prompt, style = prepare_prompt(model, [*MESSAGES, partial], continue_final_message=True)
    assert "\ufffd" not in prompt
    form, end = first_style.tool_format, len(truncated.removesuffix("\ufffd"))
    partial = json.loads(json.dumps(partial, ensure_ascii=False).replace("\ufffd", ""))
    if end < reasoning_end and not partial.get("reasoning"):  # The thought must not be closed.
        assert prompt == prepare_prompt(model, MESSAGES)[0] + partial["content"]
    functions, reasoning = list_functions(partial), partial.get("reasoning", "")
    if functions:  # The prompt ends with the arguments of the last call.
        start, key = 0, f'"{form.arguments_key}": '
        for _ in functions:
            start = text.index(key, start) + len(key)
        known = functions[-1]["arguments"]
    elif partial["content"]:
        known = partial["content"]
        start = end - len(known)
    elif reasoning:
        known, start = reasoning, text.index(reasoning, len("<think>\n") * text.startswith("<think>"))
    else:  # Nothing but an opening tag had been generated.
        known, start = "", 0
    remainder = text[start + len(known) :]
    continued = parse_reply(style, [remainder], b"another prompt")
    assert parse_reply(style, remainder, b"another prompt") == continued
    assert prompt.endswith(known)

    assert functions[:-1] + list_functions(continued) == list_functions(complete)
    if functions:
        assert continued["tool_calls"][0]["id"] == partial["tool_calls"][-1]["id"]
    # A truncated tag or call is already in the partial message, as text.
    for field, markup in (("content", text), ("reasoning", "</think>")):
        before, expected = partial.get(field, ""), complete.get(field, "")
        joined = before + continued.get(field, "")
        if expected.startswith(before):
            assert joined == expected
        elif text.startswith("<think>") and "<think>".startswith(before):
            assert continued.get(field, "") == expected
        else:
            assert joined == before
            assert remove_whitespace(before.removeprefix(expected)) in remove_whitespace(markup)


@pytest.mark.parametrize("reasoning", ["rendered", "dropped", "opened"])
@pytest.mark.parametrize(
    ("content", "generated", "expected"),
    [
        ("<think>\nI must add", " two.\n</think>\n\n4", (" two.", "4")),
        ("<think>\n" + "long " * 50 + "</th", "ink>4", (None, "4")),
        ("<think>\nI add.\n</think>\n\nIt is", " 4</think>", (None, " 4</think>")),
        ("It is", "<think>4", (None, "<think>4")),
    ],
)
def test_a_prefill_with_reasoning_tags_sets_the_parser_state(
    tmp_path, reasoning, content, generated, expected
):
    model = load_family(tmp_path, "hermes", reasoning, reasoning_parser="deepseek-r1")
    messages = [*MESSAGES, {"role": "assistant", "content": content}]
    prompt, style = prepare_prompt(model, messages, continue_final_message=True)
    message = parse_reply(style, generated)
    assert prompt.endswith("assistant:" + content)
    assert (message.get("reasoning_content"), message["content"]) == expected


@pytest.mark.parametrize("tool_choice", ["auto", "required"])
def test_a_grammar_resumes_before_a_truncated_character(tmp_path, tool_choice):
    model = load_family(tmp_path, "hermes", "none")
    call = {"function": {"name": "f", "arguments": '{"k": "Zü \ufffd'}}
    fields = {"content": '{"k": "Zü \ufffd'} if tool_choice == "auto" else {"tool_calls": [call]}
    schema = {"const": {"k": "Zü 😀"}}
    chat = Conversation(
        messages=[*MESSAGES, {"role": "assistant", **fields}],
        tools=[{"function": {"name": "f", "parameters": schema}}],
        tool_choice=tool_choice,
        continue_final_message=True,
    )
    model.vocab_size = len(model.tokenizer.vocabulary())
    style = reply_style(model, chat, encode(model, chat, None).ids)
    guide = SamplingParams(guided_decoding={"json": schema}).guided_decoding
    watcher = guided_watchers(model, TextRules(model.tokenizer.token_bytes), guide, chat, style)()
    mask = int.from_bytes(watcher.allowed([])[0], "little")
    allowed_ids = [token_id for token_id in range(model.vocab_size) if mask >> token_id & 1]
    assert {model.tokenizer.token_bytes(token_id)[:1] for token_id in allowed_ids} == {"😀".encode()[:1]}


def test_the_continued_text_of_all_choices_is_bounded():
    call = {"function": {"name": "f", "arguments": '{"a": "'.ljust(2**20, "b")}}
    body = {"messages": [{"role": "assistant", "tool_calls": [call]}], "continue_final_message": True}
    assert ChatRequest.parse(body | {"n": 64}).n == 64
    with pytest.raises(InvalidRequestError, match="n: times the characters of a continued message"):
        ChatRequest.parse(body | {"n": 65})
