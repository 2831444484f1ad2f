"""Template selection and rendering, compared with transformers' `apply_chat_template`."""

import pytest
from support import MESSAGES
from tokenizer_files import encode_chat, load_model, write_files
from transformers import PreTrainedTokenizerFast

from samebits import InvalidRequestError

CONFIG, DEFAULT, TOOL_USE = (
    "tokenizer_config.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
)
TOOLS = [{"type": "function", "function": {"name": "pick", "description": "Pick é."}}]
NAMED = {"default": "  {% if true %}plain{% endif %} \n", "tool_use": "{{ tools | length }} listed\n"}
NAMED_LIST = [{"name": name, "template": template} for name, template in NAMED.items()]


def load_pair(directory, files):
    write_files(directory, files)
    return load_model(directory), PreTrainedTokenizerFast.from_pretrained(directory)


def assert_same_prompt(pair, messages, variables=None, **options):
    model, reference = pair
    actual = encode_chat(model, messages, chat_template_kwargs=variables, **options)
    options |= {"add_generation_prompt": not options.get("continue_final_message"), **(variables or {})}
    assert actual.text == reference.apply_chat_template(messages, tokenize=False, **options)
    assert actual.ids == reference.apply_chat_template(messages, return_dict=False, **options)
    assert actual.ids == model.tokenizer.apply_chat_template(messages, **options)
    return actual.text


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({CONFIG: {"chat_template": NAMED_LIST}}, ["plain ", "1 listed"]),
        ({CONFIG: {"chat_template": NAMED}}, ["plain ", "1 listed"]),
        ({DEFAULT: "a", TOOL_USE: "b", "additional_chat_templates/rag.jinja": "{% bad"}, ["a", "b"]),
        ({CONFIG: {"chat_template": NAMED_LIST}, DEFAULT: "a{{ tools is none }}"}, ["aTrue", "aFalse"]),
        ({DEFAULT: "a", "additional_chat_templates/default.jinja": "b", TOOL_USE: "c"}, ["b", "c"]),
        (
            {CONFIG: {"chat_template": NAMED}, "chat_template.json": {"chat_template": "x"}},
            ["plain ", "1 listed"],
        ),
    ],
)
def test_the_selected_template_equals_that_of_transformers(tmp_path, files, expected):
    pair = load_pair(tmp_path, files)
    assert [assert_same_prompt(pair, MESSAGES, tools=tools) for tools in (None, TOOLS)] == expected
    assert pair[0].tokenizer.template.tool_format.name == "hermes"


def test_named_templates_survive_save_pretrained(tmp_path):
    _, reference = load_pair(tmp_path / "source", {CONFIG: {"chat_template": NAMED_LIST}})
    reference.save_pretrained(tmp_path / "saved")
    assert (tmp_path / "saved" / TOOL_USE).is_file()
    assert (
        assert_same_prompt((load_model(tmp_path / "saved"), reference), MESSAGES, tools=TOOLS) == "1 listed"
    )


def test_a_chat_without_tools_needs_a_default_template(tmp_path):
    pair = load_pair(tmp_path, {CONFIG: {"chat_template": "ignored"}, TOOL_USE: "b"})
    assert assert_same_prompt(pair, MESSAGES, tools=TOOLS) == "b"
    with pytest.raises(InvalidRequestError, match=r"\(tool_use\) is named default"):
        encode_chat(pair[0], MESSAGES)


def test_the_template_of_a_processor_is_the_last_fallback(tmp_path):
    model = load_model(write_files(tmp_path, {"chat_template.json": {"chat_template": "x"}}))
    assert encode_chat(model, MESSAGES).text == "x"


def test_variables_and_helpers_equal_those_of_transformers(tmp_path):
    template = (
        "{{ bos_token }}{{ eos_token }}{{ sep_token }}{{ eot_token }}{{ pad_token is defined }}\n"
        "  {% for m in messages %}\n"
        "{% if m.role == 'tool' %}{{ raise_exception('no tools here') }}{% endif %}"
        "{% if m.role == 'system' %}{% continue %}{% endif %}{% set scoped = 1 %}"
        "{% generation %}{% set scoped = 2 %}{{ m | tojson(indent=1) }}{% endgeneration %}{{ scoped }}"
        "{{ m | tojson(true, none, (',', ':'), true) }}{% endfor %}"
        "{{ strftime_now(format='%Y') | length }}{{ tools is none }}{{ documents | tojson }}{{ dict(a=1) }}"
    )
    config = {"bos_token": "<s>", "eos_token": "</s>", "sep_token": "<unk>", "eot_token": "</s>"}
    pair = load_pair(tmp_path, {CONFIG: config, DEFAULT: template})
    messages = [{"role": "system", "content": "a"}, {"role": "user", "content": "<b>é🦀", "name": None}]
    assert_same_prompt(pair, messages)
    assert_same_prompt(pair, messages, {"eos_token": "end"}, documents=[{"title": "é", "text": "b"}])
    with pytest.raises(InvalidRequestError, match="no tools here"):
        encode_chat(pair[0], [{"role": "tool", "content": "x"}])
    for name in ("truncation", "padding", "return_tensors", "sanitize_control_tokens"):
        with pytest.raises(InvalidRequestError, match=name):
            pair[0].tokenizer.apply_chat_template(messages, **{name: True})


@pytest.mark.parametrize(
    "fields",
    [
        {"reasoning": "a"},
        {"thinking": "a"},
        {"reasoning_content": "a", "reasoning": None},
        {"reasoning": "b", "thinking": "a"},
        {"reasoning": "b", "thinking": "c", "reasoning_content": "a"},
    ],
)
def test_reasoning_is_rendered_under_any_of_its_names(tmp_path, fields):
    pair = load_pair(tmp_path, {DEFAULT: "{{ messages[1].reasoning_content }}{{ messages[1] | tojson }}"})
    messages = [*MESSAGES, {"role": "assistant", "content": "x"} | fields, *MESSAGES]
    assert assert_same_prompt(pair, messages).startswith("a{")


@pytest.mark.parametrize("text_filter", ["", "| trim"])
def test_a_continued_message_is_trimmed_as_in_transformers(tmp_path, text_filter):
    template = (
        "{% for m in messages %}<s> {{ m.reasoning_content FILTER }}; {{ m.content FILTER }} </s>{% endfor %}"
    )
    pair = load_pair(tmp_path, {DEFAULT: template.replace("FILTER", text_filter)})
    for text in ("", "a", " a \n", "Name five"):
        messages = [*MESSAGES, {"role": "assistant", "content": text, "reasoning": text}]
        for field in (True, "content", "reasoning_content"):
            assert_same_prompt(pair, messages, continue_final_message=field)
        assert_same_prompt(pair, [{"role": "user", "content": text}], continue_final_message=True)


def test_a_message_that_the_template_omits_cannot_be_continued(tmp_path):
    model = load_model(write_files(tmp_path, {DEFAULT: "{{ messages[0].content }}"}))
    with pytest.raises(InvalidRequestError, match="does not render content of the final message"):
        encode_chat(model, MESSAGES * 2, continue_final_message=True)


@pytest.mark.parametrize(
    "check",
    [
        "{% if m.role == 'system' %}{{ raise_exception('no system role') }}{% endif %}",
        "{% if m.role == 'system' %}{% continue %}{% endif %}",
        "{% if (m.role == 'user') != loop.index is odd %}{{ raise_exception('alternate') }}{% endif %}",
    ],
)
@pytest.mark.parametrize("system", [[], [{"role": "system", "content": "Be brief."}]])
def test_tools_go_in_the_first_user_message_if_there_is_no_system_role(tmp_path, check, system):
    template = "{% for m in messages %}" + check + "[{{ m.role }}]{{ m.content }}{% endfor %}"
    model = load_model(write_files(tmp_path, {DEFAULT: template}))
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "pick", "arguments": "{}"}}]}
    messages = [*system, *MESSAGES, call, {"role": "tool", "content": "Picked"}, *MESSAGES]
    _, first, second = encode_chat(model, messages, tools=TOOLS).text.split("[user]")
    assert first.startswith("Be brief.\n\n" * len(system) + "You can call")
    assert "Pick é." in first
    assert "Name five fruits.[assistant]<tool_call>" in first
    assert second == "<tool_response>\nPicked\n</tool_response>\n\nName five fruits."


@pytest.mark.parametrize(
    "arguments",
    [None, [], "null", "[]", "", '{"a": "b', '{"a": one}', '{"a": "\\ud83d"}', '{"a": ' + "[" * 300],
)
def test_arguments_that_are_no_object_render_as_an_empty_one(tmp_path, arguments):
    template = "{{ tools | length }}{{ messages[0].tool_calls[0].function | tojson }}"
    model = load_model(write_files(tmp_path, {DEFAULT: template}))
    messages = [{"role": "assistant", "tool_calls": [{"function": {"name": "pick", "arguments": arguments}}]}]
    assert encode_chat(model, messages, tools=TOOLS).text == '1{"name": "pick", "arguments": {}}'
