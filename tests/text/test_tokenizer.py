import json

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from live_servers import serving
from model_files import edit_json
from support import MESSAGES, P5
from transformers import PreTrainedTokenizerFast

from samebits import LLM
from samebits.text.tokenizer import Tokenizer

pytestmark = pytest.mark.usefixtures("single_threaded")

CHATS = [
    MESSAGES,
    [
        {"role": "system", "content": "Answer in 日本語."},
        {"role": "user", "content": "What is 1234 + 5? <b>{{ 7 * 7 }}</b> 🦀"},
        {"role": "assistant", "content": " 1239\n"},
        {"role": "user", "content": ""},
    ],
]


def template_ids(folder, messages):
    reference = PreTrainedTokenizerFast.from_pretrained(folder)
    return reference.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)


@pytest.fixture(scope="module")
def llm(small_model):
    """It has the real model's tokenizer and template."""
    with LLM(small_model) as engine:
        yield engine


def test_chat_prompts_equal_those_of_transformers(llm, model):
    reference = PreTrainedTokenizerFast.from_pretrained(model)
    for messages in CHATS:
        expected = reference.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        assert llm.chat(messages, {"max_tokens": 0}).prompt_token_ids == expected
    messages = CHATS[1][:3]
    expected = reference.apply_chat_template(messages, continue_final_message=True, tokenize=False)
    assert llm.chat(messages, {"max_tokens": 0}, continue_final_message=True).prompt == expected
    assert expected.endswith(" 1239\n")


def test_a_tokenizer_that_adds_bos_adds_it_once_and_only_to_text(small_copy):
    backend = tokenizers.Tokenizer.from_file(str(small_copy / "tokenizer.json"))
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        "<|im_start|> $A", None, [("<|im_start|>", 1)]
    )
    backend.enable_truncation(3)
    backend.save(str(small_copy / "tokenizer.json"))
    edit_json(small_copy / "tokenizer.json", truncation=None)
    expected = template_ids(small_copy, MESSAGES)
    backend.save(str(small_copy / "tokenizer.json"))
    assert expected[0] == 1 != expected[1]
    with LLM(small_copy) as llm, serving(small_copy) as server:
        options = {"max_tokens": 1, "return_token_ids": True}
        assert llm.chat(MESSAGES).prompt_token_ids == expected
        assert server.complete(messages=MESSAGES, **options)["prompt_token_ids"] == expected
        for prompt, tokens in (("The capital of France is", [1, *P5]), (P5, P5)):
            assert llm.generate(prompt).prompt_token_ids == tokens
            assert server.complete(prompt=prompt, **options)["choices"][0]["prompt_token_ids"] == tokens


@pytest.fixture(scope="module")
def backend(model):
    return tokenizers.Tokenizer.from_file(str(model / "tokenizer.json"))


@given(st.lists(st.integers(0, 300) | st.integers(0, 49_151)), st.booleans())
def test_decoding_equals_the_librarys(llm, backend, tokens, skip):
    assert llm.tokenizer.decode(tokens, skip) == backend.decode(tokens, skip)


def test_distinct_tokens_have_distinct_names(llm):
    assert len(set(map(llm.tokenizer.token_name, range(49_200)))) == 49_200


def test_sentencepiece_spaces_and_bytes():
    pieces = ["▁hi", "▁", "<0xC3>", "<0xA9>", "!"]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({piece: id for id, piece in enumerate(pieces)}, []))
    steps = tokenizers.decoders
    backend.decoder = steps.Sequence(
        [steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1)]
    )
    tokenizer, tokens = Tokenizer(backend.to_str(), {}), [0, 1, 2, 3, 0, 4]
    assert tokenizer.decode(tokens) == backend.decode(tokens) == "hi é hi!"
    assert json.dumps([tokenizer.token_name(0), tokenizer.token_name(2)]) == r'[" hi", "bytes:\\xc3"]'
