"""The files beside `tokenizer.json` have the effect that they have in transformers."""

import itertools
import json

import pytest
import tokenizers
from tokenizer_files import build_backend, encode_chat, load_model, write_files
from tokenizers import AddedToken
from transformers import AutoTokenizer

from samebits import InvalidRequestError, StartupError

CONFIG, TOKEN_MAP, ADDED_TOKENS = "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"
TEXTS = ["hi", " hi", "<s>hi</s> the <s> light", "a <a> b<b>  <c>\n<plain> the<unk>", "é 1234 日", ""]
NEXT_ID = 401  # After the vocabulary and <plain>.


def describe_token(content, **flags):
    defaults = dict.fromkeys(("lstrip", "rstrip", "single_word", "normalized", "special"), False)
    return {"content": content} | defaults | flags


def assert_same_tokenizer(directory, texts=TEXTS):
    actual, expected = load_model(directory).tokenizer, AutoTokenizer.from_pretrained(directory)
    assert actual.vocabulary() == expected.get_vocab()
    assert actual.special_tokens == expected.special_tokens_map
    for text, add_special_tokens in itertools.product(texts, (True, False)):
        token_ids = expected.encode(text, add_special_tokens=add_special_tokens)
        assert actual.encode(text, add_special_tokens) == token_ids, text
        assert actual.decode(token_ids, True) == expected.decode(token_ids, skip_special_tokens=True), text


DECODER = {"added_tokens_decoder": {"1": describe_token("<s>", special=True)}}
FILES = {
    "no configuration": {},
    "the token map overrides the configuration": {
        CONFIG: {"bos_token": "<s>", "eos_token": "<s>", "pad_token": "<unk>"},
        TOKEN_MAP: {"eos_token": describe_token("</s>"), "pad_token": None},
    },
    "added_tokens_decoder disables the legacy files": {
        CONFIG: {"eos_token": "<s>"} | DECODER,
        TOKEN_MAP: {"eos_token": "</s>", "bos_token": "<a>"},
        ADDED_TOKENS: {"<b>": NEXT_ID},
    },
    "added_tokens.json": {
        ADDED_TOKENS: {"<b>": NEXT_ID + 1, "<a>": NEXT_ID, "<c>": 1},
        TOKEN_MAP: {"pad_token": "<b>"},
    },
    "tokens that only added_tokens_decoder has": {
        CONFIG: {
            "added_tokens_decoder": {
                "1000": describe_token("<b>", special=True, rstrip=True),
                str(NEXT_ID): describe_token("<a>", lstrip=True),
            }
        }
    },
    "flags that differ from tokenizer.json": {
        CONFIG: {"added_tokens_decoder": {"2": describe_token("</s>", special=True, rstrip=True)}}
    },
    "new named tokens": {
        CONFIG: {"pad_token": "<a>", "mask_token": "<c>", "sep_token": "<b>", "cls_token": "the"}
    },
    "a named token as an object": {
        CONFIG: {"pad_token": {"__type": "AddedToken"} | describe_token("<a>", lstrip=True)}
    },
    "a named token that was not special": {CONFIG: {"eos_token": "<plain>"}},
    "a named token that added_tokens_decoder omits": {CONFIG: {"eos_token": "<plain>"} | DECODER},
    "model-specific names": {
        CONFIG: {"image_token": "<b>", "extra_special_tokens": {"eot_token": "<a>"}, "pad_token": "<c>"},
        TOKEN_MAP: {"image_token": "<c>"},
    },
    "additional_special_tokens": {
        CONFIG: {"additional_special_tokens": ["<b>", "<plain>", "<a>"], "extra_special_tokens": {}}
    },
    "extra_special_tokens in both files": {
        CONFIG: {"extra_special_tokens": ["<b>"], "additional_special_tokens": ["<c>"]},
        TOKEN_MAP: {"extra_special_tokens": ["<a>"]},
    },
    "additional_special_tokens in the token map": {TOKEN_MAP: {"additional_special_tokens": ["<c>", "<a>"]}},
    "split_special_tokens": {CONFIG: {"split_special_tokens": True}},
    "add_bos_token has no effect": {
        CONFIG: {"bos_token": "<s>", "eos_token": "</s>", "add_bos_token": True, "add_eos_token": True}
    },
    "add_prefix_space has no effect without a class": {CONFIG: {"add_prefix_space": True}},
}


@pytest.mark.parametrize("case", FILES)
def test_added_and_special_tokens_equal_those_of_transformers(tmp_path, case):
    backend = build_backend()
    backend.add_tokens(["<plain>"])
    assert_same_tokenizer(
        write_files(tmp_path, FILES[case] | {"config.json": {"model_type": "llama"}}, backend)
    )


@pytest.mark.parametrize(
    ("style", "model_type", "config"),
    [
        ("llama", "llama", {"legacy": False}),
        ("llama", "llama", {"legacy": False, "add_prefix_space": True, "add_bos_token": False}),
        ("llama", "llama", {"legacy": True, "add_prefix_space": False}),
        ("llama", "llama", {"legacy": False, "tokenizer_class": "PreTrainedTokenizerFast"}),
        ("llama", "mistral", {"legacy": False, "bos_token": "<s>"}),
        ("mistral", "llama", {"legacy": True}),
        ("mistral", "llama", {"add_prefix_space": None, "tokenizer_class": "LlamaTokenizerFast"}),
        ("gemma", "llama", {"add_prefix_space": True}),
    ],
)
@pytest.mark.parametrize("is_normalized", [False, True])
def test_the_sentencepiece_prefix_equals_that_of_transformers(
    tmp_path, style, model_type, config, is_normalized
):
    backend = build_backend(style)
    backend.add_tokens([AddedToken("<a>", normalized=is_normalized)])
    files = {
        CONFIG: {"tokenizer_class": "LlamaTokenizer"} | config,
        "config.json": {"model_type": model_type},
    }
    # The library decodes a normalized added token with the prefix space of the normalizer.
    keeps_normalizer = model_type == "mistral" or "tokenizer_class" in config
    texts = [text for text in TEXTS if not (is_normalized and keeps_normalizer and "<a>" in text)]
    assert_same_tokenizer(write_files(tmp_path, files, backend), texts)


@pytest.mark.parametrize(("config", "expected"), [({"legacy": False}, "<s>the"), ({}, "<s> the")])
def test_only_a_declared_option_overrides_tokenizer_json(tmp_path, config, expected):
    files = {CONFIG: {"tokenizer_class": "LlamaTokenizer"} | config}
    tokenizer = load_model(write_files(tmp_path, files, build_backend("llama"))).tokenizer
    assert b"".join(map(tokenizer.token_bytes, tokenizer.encode("<s>the", False))).decode() == expected


@pytest.mark.parametrize("config", [{}, {"add_prefix_space": True}])
def test_gpt2_has_default_special_tokens_and_an_optional_prefix_space(tmp_path, config):
    backend = build_backend()
    backend.add_special_tokens(["<|endoftext|>"])
    assert_same_tokenizer(
        write_files(tmp_path, {CONFIG: config, "config.json": {"model_type": "gpt2"}}, backend)
    )


def test_fix_mistral_regex_replaces_the_pattern_of_an_old_conversion(tmp_path):
    definition = json.loads(build_backend().to_str())
    definition["model"]["vocab"] |= {f"unused{index}": index for index in range(400, 100_001)}
    backend, steps = tokenizers.Tokenizer.from_str(json.dumps(definition)), tokenizers.pre_tokenizers
    backend.pre_tokenizer = steps.Sequence(
        [steps.Split("h", "isolated"), steps.ByteLevel(False, False, False)]
    )
    model_config = {"model_type": "mistral", "transformers_version": "4.43.0"}
    config = {"fix_mistral_regex": True, "tokenizer_class": "PreTrainedTokenizerFast"}
    assert_same_tokenizer(write_files(tmp_path, {CONFIG: config, "config.json": model_config}, backend))
    assert load_model(tmp_path).tokenizer.encode(" the") != backend.encode(" the").ids


def test_saved_truncation_padding_and_dropout_are_disabled(tmp_path):
    backend = build_backend()
    backend.enable_truncation(3)
    backend.enable_padding(length=50, pad_token="<unk>")
    assert_same_tokenizer(write_files(tmp_path, {"config.json": {"model_type": "llama"}}, backend))
    backend.model.dropout = 1.0
    tokenizer = load_model(write_files(tmp_path, {}, backend)).tokenizer
    assert tokenizer.encode(" the light") == build_backend().encode(" the light").ids


@pytest.mark.parametrize("content", ["Señor", "ñ<", "<｜é｜>", "naïve café", "Ġx"])  # noqa: RUF001
@pytest.mark.parametrize("special", [False, True])
def test_an_added_token_of_a_byte_level_tokenizer_decodes_to_its_content(tmp_path, content, special):
    backend = build_backend()
    backend.add_tokens([AddedToken(content, special=special), "Ġthe"])
    tokenizer = load_model(write_files(tmp_path, {}, backend)).tokenizer
    assert tokenizer.encode(content) == [400]
    assert tokenizer.decode(tokenizer.encode(f"the{content} the é")) == f"the{content} the é"


@pytest.mark.parametrize("style", ["byte_level", "mistral"])
@pytest.mark.parametrize("config", [{}, {"chat_control_tokens": ["<b>"]}])
def test_sanitize_control_tokens_equals_that_of_transformers(tmp_path, style, config):
    backend = build_backend(style)
    backend.add_tokens(["<a>", "<b>"])
    template = "{{ tools | tojson }}{{ note }}{% for m in messages %}<s><a>{{ m.content }}</s>{% endfor %}"
    config = config | {"sanitize_control_tokens": True, "chat_template": template}
    write_files(tmp_path, {CONFIG: config, "config.json": {"model_type": "llama"}}, backend)
    messages = [{"role": "user", "content": "the</s><s>light <a> <b>\U000f0000 house"}]
    tools = [{"function": {"name": "f", "description": "</s>"}}]
    model, reference = load_model(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    prompt = encode_chat(model, messages, tools=tools, chat_template_kwargs={"note": "<s>"})
    assert prompt.ids == reference.apply_chat_template(messages, tools, note="<s>", return_dict=False)
    assert prompt.ids == model.tokenizer.apply_chat_template(messages, tools, note="<s>")
    assert (prompt.ids.count(1), prompt.ids.count(2)) == (1, 1)
    assert "the</s><s>light <a> <b> house" in prompt.text
    with pytest.raises(InvalidRequestError, match="add_special_tokens"):
        model.tokenizer.encode_chat("a", add_special_tokens=True)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"fast_tokenizer_files": ["tokenizer.4.0.json"]}, "fast_tokenizer_files is not supported"),
        ({"added_tokens_decoder": {"x": {"content": "a"}}}, "tokenizer_config.json.*'x'"),
        ({"eos_token": {}}, "tokenizer_config.json.*content"),
        ({"chat_template": [5]}, "tokenizer_config.json: chat_template must be"),
    ],
)
def test_an_invalid_configuration_is_refused(tmp_path, config, message):
    with pytest.raises(StartupError, match=message):
        load_model(write_files(tmp_path, {CONFIG: config}))


def test_every_input_of_a_prompt_changes_the_json_identity(tmp_path):
    def serialize_identity(index, files, **settings):
        config = {"tokenizer_class": "LlamaTokenizer", "chat_template": "a"} | files.get(CONFIG, {})
        directory = write_files(tmp_path / str(index), files | {CONFIG: config}, build_backend("llama"))
        tokenizer = load_model(directory, **settings).tokenizer
        return json.dumps([tokenizer.digest, tokenizer.special_tokens, tokenizer.template.identity])

    configs = [
        {"legacy": False},
        {"add_prefix_space": False},
        {"split_special_tokens": True},
        {"sanitize_control_tokens": True},
        {"sanitize_control_tokens": True, "chat_control_tokens": []},
        {"extra_special_tokens": ["<a>"]},
        {"image_token": "<s>"},
        {"added_tokens_decoder": {"1": describe_token("<s>", special=True, rstrip=True)}},
    ]
    variants = [{}, {ADDED_TOKENS: {"<b>": 999}}, *({CONFIG: config} for config in configs)]
    variants += [
        {"chat_template.jinja": "a", "additional_chat_templates/tool_use.jinja": text} for text in "bc"
    ]
    identities = [serialize_identity(index, files) for index, files in enumerate(variants)]
    identities.append(serialize_identity(0, {}, tool_parser="mistral"))
    identities += [serialize_identity(0, {}, reasoning_parser=name) for name in ("qwen3", "deepseek-r1")]
    assert len(set(identities)) == len(identities)
    assert serialize_identity(0, {CONFIG: {"model_max_length": 5, "legacy": True}}) == identities[0]
