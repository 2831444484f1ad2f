"""A tokenizer in the style of Llama 2 and Mistral, with byte fallback, from end to end."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from model_files import copy_model
from support import run
from tokenizer_files import build_backend

from samebits import LLM
from samebits.text.tokenizer import Tokenizer

pytestmark = pytest.mark.usefixtures("single_threaded")

TEXTS = st.text(st.sampled_from(" \nthe lighouse.é日🦀"))


@pytest.fixture(scope="module", params=["llama", "mistral", "gemma"])
def pair(request):
    backend = build_backend(request.param)
    return Tokenizer(backend.to_str(), {}), backend


@given(TEXTS, st.booleans())
def test_decoding_equals_the_librarys(pair, text, skip):
    ours, backend = pair
    tokens = [*ours.encode(text), 2, *ours.encode(text, add_special_tokens=False)]
    assert ours.decode(tokens, skip) == backend.decode(tokens, skip)
    # An echoed prompt has no space that the tokenizer added.
    assert b"".join(ours.split(tokens)).decode() == "<s>" + backend.decode(tokens[1:], False)


@pytest.fixture(scope="module")
def llm(small_model, tmp_path_factory):
    """The model has far more ids than this tokenizer."""
    folder = copy_model(small_model, tmp_path_factory.mktemp("pieces"))
    build_backend("llama").save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": "</s>"}))
    with LLM(folder) as engine:
        yield engine


def test_a_stream_keeps_its_first_space_and_never_splits_a_character(llm):
    script = iter([*llm.tokenizer.encode("the 🦀é  日\n", add_special_tokens=False), 2])

    def follow(_, logits, *unused):
        logits[next(script)] += 1000

    stream = llm.generate_async("In", {"logits_processor": follow}, streaming=True)
    pieces = [partial.outputs[0].text_diff for partial in stream]
    assert "".join(pieces) == " the 🦀é  日\n"
    assert {"🦀", "é", "日"} <= set(pieces)


def test_a_grammar_is_met_through_byte_tokens(llm):
    for seed in range(4):
        output = run(llm, "In", guided_decoding={"json": {"const": "a 🦀"}}, temperature=1, seed=seed)
        assert (json.loads(output.text), output.finish_reason) == ("a 🦀", "stop")
        assert all(map(llm.tokenizer.token_bytes, output.token_ids))
