"""Structured output through the engine. Random weights would write anything that a mask let through."""

import json
import re
from typing import Literal

import pydantic
import pytest
from model_files import edit_json
from support import EOS, MESSAGES, P5, TINY_POOL, TRANSFERS, chain, ids, run, totals

from samebits import LLM, GuidedDecodingParams, InvalidRequestError, RequestError, SamplingParams
from samebits.text.trial import run_elsewhere

pytestmark = pytest.mark.usefixtures("single_threaded")


class Fruit(pydantic.BaseModel):
    kind: Literal["fig", "plum"]
    note: str = pydantic.Field(max_length=12)


class Basket(pydantic.BaseModel, extra="forbid"):
    count: int = pydantic.Field(ge=0, le=99)
    is_ripe: bool
    name: str = pydantic.Field(pattern="^[a-z]{1,8}$")


LONG = {"type": "array", "items": {"$ref": "#/$defs/x"}, "minItems": 40, "$defs": {"x": {"enum": ["a b", 7]}}}
SAMPLED = {"temperature": 1, "seed": 1, "max_tokens": 120, "logprobs": 2}


@pytest.fixture(scope="module")
def plain(small_model):
    settings = {"disable_overlap_scheduler": True, "speculative_config": None}
    with LLM(small_model, kv_cache_config={"enable_block_reuse": False}, **settings) as llm:
        yield llm


def outputs(llm, prompt, params):
    return llm.generate(prompt, params, use_tqdm=False).outputs


@pytest.mark.parametrize(
    "schema", [Basket, Basket.model_json_schema(), json.dumps(Basket.model_json_schema())]
)
def test_a_schema_in_each_form(plain, schema):
    params = SamplingParams(guided_decoding=GuidedDecodingParams(json=schema), n=8, **SAMPLED)
    for output in outputs(plain, P5, params):
        assert output.finish_reason == "stop"
        Basket.model_validate_json(output.text)


@pytest.mark.parametrize(
    ("guide", "pattern"),
    [
        ({"regex": r"\d{3}/[a-c]+é🦀"}, r"[0-9]{3}/[a-c]+é🦀"),
        ({"choice": ["yes", 'n"o', "🦀\x7f"]}, 'yes|n"o|🦀\x7f'),
        ({"grammar": 'root ::= "(" item ("," item){2} ")"\nitem ::= [0-9] | "x"'}, r"\([0-9x](,[0-9x]){2}\)"),
        ({"grammar": 'start: "a" start "b" | "c"'}, "a*cb*"),
    ],
)
def test_regex_choice_and_ebnf(plain, guide, pattern):
    for output in outputs(plain, P5, SAMPLED | {"guided_decoding": guide, "n": 8, "max_tokens": 400}):
        assert re.fullmatch(pattern, output.text), output


def test_a_real_model_writes_a_json_object(llm):
    chat = [{"role": "user", "content": "Give the name and age of a person as JSON."}]
    (output,) = llm.chat(chat, {"guided_decoding": {"json_object": True}, "max_tokens": 80}, False).outputs
    assert json.loads(output.text).keys() >= {"name", "age"}


def test_the_mask_only_removes_tokens(plain):
    free = run(plain, P5, max_tokens=1, return_generation_logits=True).generation_logits[0]
    digits = {plain.tokenizer.encode(digit)[0] for digit in "0123456789"}
    output = run(plain, P5, guided_decoding={"regex": "[0-9]"}, logprobs=20, logprobs_mode="processed")
    assert output.token_ids == [max(digits, key=free.__getitem__)]
    assert output.logprobs[0].keys() == digits


@pytest.fixture(scope="module")
def mixed_batch(plain):
    """Prompts, their parameters, and the outputs of each alone."""
    free = SAMPLED | {"max_tokens": 40}
    guided = free | {"guided_decoding": {"json": LONG}}
    kinds = [guided | {"frequency_penalty": 0.7, "prompt_logprobs": 1}, guided | {"n": 2}, free]
    kinds += [guided | {"temperature": 0}, guided | {"use_beam_search": True, "n": 3, "max_tokens": 20}]
    prompts, params = [ids(120, seed) for seed in range(10)], kinds * 2
    return prompts, params, list(map(outputs, [plain] * 10, prompts, params, strict=True))


@pytest.mark.parametrize(
    "drafts", [{"max_draft_len": 4}, {"decoding_type": "Draft_Target", "max_draft_len": 3}]
)
def test_preemption_drafts_and_batch_mates_change_no_bit(small_model, plain, mixed_batch, drafts):
    prompts, params, expected = mixed_batch
    drafts = drafts | ({"speculative_model": small_model} if "decoding_type" in drafts else {})
    with LLM(small_model, kv_cache_config=TINY_POOL, max_num_tokens=32, speculative_config=drafts) as llm:
        results = llm.generate(prompts, params, use_tqdm=False)
        before = totals(llm)
        alone = outputs(llm, P5, params[3])
        assert before["preemptions"] > 0
        # The draft model knows no grammar, and with random weights it never guesses what one allows.
        counter = "drafted_tokens" if "decoding_type" in drafts else "accepted_tokens"
        assert totals(llm)[counter] > before[counter]
    assert [result.outputs for result in results] == expected
    assert alone == outputs(plain, P5, params[3])


def test_each_beam_follows_the_schema(plain):
    params = {"guided_decoding": {"json": Basket}, "use_beam_search": True, "n": 4, "max_tokens": 150}
    beams = outputs(plain, P5, params)
    assert len({tuple(beam.token_ids) for beam in beams}) == 4
    for beam in beams:
        Basket.model_validate_json(beam.text)


def test_resuming_at_any_token(plain):
    params = SAMPLED | {"guided_decoding": {"json": Basket}}
    whole = run(plain, P5, **params)
    for cut in range(1, whole.length + 1):
        rest = run(plain, P5, **params, resume_token_ids=[whole.token_ids[:cut]])
        assert (rest.logprobs, rest.finish_reason) == (whole.logprobs[cut:], "stop")
    with pytest.raises(InvalidRequestError, match="resume_token_ids: they do not follow the grammar"):
        run(plain, P5, **params, resume_token_ids=[P5])


def test_disaggregation_changes_no_bit(small_model, plain):
    params = SAMPLED | {"guided_decoding": {"json": Basket}, "n": 3}
    with LLM(small_model, **TRANSFERS) as prefill, LLM(small_model, **TRANSFERS) as decode:
        first = prefill.generate(
            ids(80), params, False, disaggregated_params={"request_type": "context_only"}
        )
        handoff = first.disaggregated_params
        handoff.request_type = "generation_only"
        result = decode.generate(ids(80), params, False, disaggregated_params=handoff)
        assert totals(decode)["transferred_tokens"] > 0
    assert result.outputs == outputs(plain, ids(80), params)
    assert handoff.first_gen_tokens == [output.token_ids[0] for output in result.outputs]


def test_stops_and_the_grammar_agree_on_the_end_ids(small_copy):
    edit_json(small_copy / "generation_config.json", eos_token_id=[EOS, 282])
    with LLM(small_copy) as llm:
        eager = {"logit_bias": {282: 100}, "max_tokens": 9}
        assert (run(llm, P5, **eager).length, run(llm, P5, **eager, ignore_eos=True).length) == (1, 9)
        for end in (EOS, 282):
            options = {"logit_bias": {end: 100}, "max_tokens": 200}
            schema = Fruit.model_json_schema() | {"additionalProperties": False}
            Fruit.model_validate_json(run(llm, P5, **options, guided_decoding={"json": schema}).text)
            assert run(llm, P5, **options, guided_decoding={"choice": ["out of it"]}).text == "out of it"
            assert run(llm, P5, **options, guided_decoding={"regex": "[0-9]+"}).token_ids[1:] == [end]
            assert run(llm, P5, **options, guided_decoding={"regex": "[0-9]+"}, min_tokens=3).length == 4


def test_chat_stops_at_the_tokenizers_end_token_whatever_the_config_says(small_copy):
    (small_copy / "generation_config.json").unlink()
    edit_json(small_copy / "config.json", eos_token_id=0)
    with LLM(small_copy) as llm:
        assert llm.chat(MESSAGES, {"logit_bias": {EOS: 100}}, False).outputs[0].token_ids == [EOS]


@pytest.mark.parametrize("option", [{"ignore_eos": True}, {"min_tokens": 20}, {"end_id": -1}])
def test_a_finished_grammar_ends_the_answer_regardless(plain, option):
    output = run(plain, P5, guided_decoding={"choice": ["fig"]}, **option)
    assert (output.text, output.finish_reason) == ("fig", "stop")


BRANCHES = [{"anyOf": [{"properties": {f"k{i}{j}": {"type": "null"}}} for j in range(4)]} for i in range(20)]


@pytest.mark.parametrize(
    ("guide", "cause"),
    [
        ({"json": "{"}, "not valid JSON"),
        ({"json": [1]}, "must be a JSON schema"),
        ({"json": {"$ref": "#"}}, "no text matches"),
        ({"json": {"not": {}, "x-guidance": {"lenient": True}}}, "not"),
        ({"json": {"allOf": BRANCHES}}, "too large"),
        ({"json": chain(14_000)}, "nested too deeply"),
        ({"json": {"const": "x" * 2**20}}, "more than 1048576 characters"),
        ({"regex": "(?<=a)b"}, "look-around"),
        ({"regex": "\ud800"}, "surrogate|valid string"),
        ({"grammar": "root ::= absent"}, "absent"),
        ({"grammar": "root ::= absent" + "\n" * 10_000}, "absent"),
        ({"regex": "a", "json_object": True}, "only one of json_object and regex"),
        ({"structural_tag": "{}"}, "structural_tag: not supported"),
        ({"regexp": "a"}, "regexp"),
    ],
)
def test_a_bad_grammar_is_refused_with_its_cause(plain, guide, cause):
    with pytest.raises(InvalidRequestError, match=f"^guided_decoding.*({cause})"):
        run(plain, P5, guided_decoding=guide)


def test_a_large_grammar_passes_its_trial(plain):
    words = [f"word{index * 7919}" for index in range(3000)]
    assert json.loads(run(plain, P5, guided_decoding={"json": {"enum": words}}).text) in words


def test_a_huge_enum_is_served_in_the_middle_of_an_answer(plain):
    words = [f"{index * 2654435761 % 2**32:x}" for index in range(30_000)]
    schema = {"type": "array", "items": {"enum": words}, "minItems": 3, "maxItems": 3}
    answer = json.loads(run(plain, P5, guided_decoding={"json": schema}, **SAMPLED).text)
    assert len(set(answer) & set(words)) == 3


def test_a_long_ebnf_grammar_is_converted_elsewhere(plain):
    grammar = "# Padding.\n" * 1000 + 'root ::= "né"'
    assert run(plain, P5, guided_decoding={"grammar": grammar}).text == "né"


def test_a_trial_that_is_killed_from_outside_leaves_no_verdict(tmp_path):
    killed_once = f"""import os
if os.path.exists({str(tmp_path)!r}):
    os.rmdir({str(tmp_path)!r})
    os.kill(os.getpid(), 9)
print(input())"""
    with pytest.raises(RuntimeError, match="ended by SIGKILL"):
        run_elsewhere(killed_once, "text")
    assert run_elsewhere(killed_once, "text") == "text\n"


def test_a_grammar_that_proves_too_costly_fails_only_its_request(plain):
    """Its lexer needs a new state for almost every token that it tries."""
    costly = SAMPLED | {"guided_decoding": {"regex": "[a-z ]*[aeiou][a-z ]{200}!"}, "max_tokens": 4000}
    short = costly | {"max_tokens": 1}
    expected = [outputs(plain, P5, params) for params in (short, SAMPLED)]
    failing, beside = (plain.generate_async(P5, params) for params in (costly, SAMPLED))
    with pytest.raises(RequestError, match="grammar is too complex"):
        failing.result()
    assert [outputs(plain, P5, short), beside.result().outputs] == expected


def test_masks_that_are_each_within_bounds_cannot_add_up_to_a_stall(plain):
    """Every sample needs lexer states of its own."""
    options = SAMPLED | {"guided_decoding": {"regex": "[a-z ]*[aeiou][a-z ]{200}!"}, "max_tokens": 6}
    with pytest.raises(RequestError, match="grammar is too complex"):
        run(plain, P5, **options, n=64)
    assert run(plain, P5, **options).length == 6


def test_bad_words_and_repeats_are_never_drawn(plain):
    free = run(plain, P5, max_tokens=12).token_ids
    assert free[0] not in run(plain, P5, bad_token_ids=free[:1], logit_bias={free[0]: 100}).token_ids
    assert run(plain, P5, bad=" the", logit_bias={260: 100, 282: 50}, max_tokens=2).text == " of of"
    biased = {"logit_bias": {260: 100, 282: 50}, "max_tokens": 4}
    assert run(plain, P5, bad=[" the the"], **biased).text == " the of the of"
    assert run(plain, P5, no_repeat_ngram_size=2, **biased).text == " the the of the"
    assert run(plain, P5, no_repeat_ngram_size=1, **biased).token_ids.count(260) == 1
