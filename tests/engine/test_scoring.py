import sys

import numpy as np
import pytest
from model_files import random_model, reference_logits
from support import P5, ids, run, totals

from samebits import LLM, RequestError

pytestmark = pytest.mark.usefixtures("single_threaded")

SCORE = {"max_tokens": 1, "prompt_logprobs": 1}


@pytest.mark.parametrize("together", [True, False])
def test_a_few_shot_prefix_is_computed_once(small_model, small_solo, together):
    prompts = [ids(700) + ids(12, seed) for seed in range(1, 5)]
    with LLM(small_model) as llm:
        results = (
            llm.generate(prompts, SCORE) if together else [llm.generate(prompt, SCORE) for prompt in prompts]
        )
        # Each later prompt computes its last partial block, and the one position before it.
        assert totals(llm)["computed_tokens"] == 712 + 3 * (712 - 672 + 1)
    assert results[3].outputs == small_solo(prompts[3], SCORE)


@pytest.mark.parametrize(
    ("second", "reused"),
    [
        ({"prompt_logprobs": 0, "max_tokens": 0}, True),
        ({"temperature": 0.5}, True),
        ({"prompt_logprobs": 2}, False),
        ({"temperature": 0.5, "logprobs_mode": "temperature"}, False),
        ({"return_context_logits": True}, False),
    ],
)
def test_kept_scores_serve_only_the_requests_that_they_answer(small_model, second, reused):
    with LLM(small_model) as llm:
        run(llm, ids(96), max_tokens=1, prompt_logprobs=0)
        warm = run(llm, ids(96), **SCORE | second, seed=0)
        assert (totals(llm)["computed_tokens"] <= 97) == reused
        assert warm == llm.generate(ids(96), SCORE | second | {"seed": 0}, cache_salt="cold").outputs[0]


def test_many_long_prompts_are_scored_with_logits_in_slices(tmp_path):
    """A prompt a step, whose logits would take 131 MB at once."""
    random_model(tmp_path, vocab_size=4096, num_hidden_layers=1, num_attention_heads=2)
    with LLM(tmp_path, max_num_tokens=8192) as llm:
        results = llm.generate(
            [[token % 4096 for token in ids(8000, seed)] for seed in range(16)],
            {"max_tokens": 1, "prompt_logprobs": 5},
        )
        assert max(step["numScheduledTokens"] for step in llm.get_stats()) >= 8000
        assert llm._engine._loop._runner._ops._buffers["logits"].nbytes < 2**21
    assert [len(result.outputs[0].prompt_logprobs) for result in results] == [8000] * 16


def test_returned_logits(llm, oracle):
    params = {"return_context_logits": True, "return_generation_logits": True, "max_tokens": 4, "n": 2}
    result = llm.generate(P5, params | {"logit_bias": {7: 1}}, False)
    output = result.outputs[1]
    expected = reference_logits(oracle, P5 + output.token_ids)
    assert np.abs(result.context_logits - expected[:5]).mean() < 0.1
    assert np.abs(output.generation_logits - expected[4:-1]).mean() < 0.1
    rescored = llm.generate(P5 + output.token_ids, {"return_context_logits": True}, False)
    assert (rescored.context_logits[4:-1] == output.generation_logits).all()
    assert rescored.outputs[0].generation_logits is None


def test_a_processor_sees_each_position_once_in_order_even_when_preempted(small_model):
    calls = {}

    def favour_seven(request_id, logits, token_ids, stream_ptr, client_id):
        calls.setdefault(request_id, []).append(token_ids[0])
        logits[7] += 9

    params = {
        "max_tokens": 60,
        "temperature": 1,
        "seed": 0,
        "logprobs": 2,
        "frequency_penalty": 1,
        "ignore_eos": True,
    }
    prompts, drafting = [ids(30, seed) for seed in range(4)], {"decoding_type": "NGram", "max_draft_len": 3}
    with LLM(small_model, kv_cache_config={"max_tokens": 192}, speculative_config=drafting) as llm:
        results = llm.generate(prompts, params | {"logits_processor": favour_seven})
        counts = totals(llm)
        assert counts["preemptions"] > 0 == counts["drafted_tokens"]
        for prompt, result in zip(prompts, results, strict=True):
            tokens = prompt + result.outputs[0].token_ids
            assert 7 in tokens
            assert calls[result.request_id] == [tokens[:length] for length in range(30, 90)]
            assert result.outputs[0] == run(llm, prompt, **params, logit_bias={7: 9})


def test_a_processor_steers_beams_and_its_error_fails_its_request_alone(llm):
    def only_digits(request_id, logits, *_):
        logits[:32] = logits[42:] = -np.inf

    bystander = llm.generate_async(P5)
    beams = llm.generate(
        P5, {"use_beam_search": True, "n": 2, "max_tokens": 3, "logits_processor": [only_digits]}
    )
    assert [output.text.isdigit() for output in beams.outputs] == [True, True]
    with pytest.raises(RequestError, match="logits processor raised ZeroDivisionError") as caught:
        run(llm, P5, logits_processor=lambda *_: 1 / 0)
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    for processor in (lambda *_: sys.exit(), lambda *_: llm.generate(P5)):
        with pytest.raises(RequestError, match="logits processor raised"):
            run(llm, P5, logits_processor=processor)
    assert run(llm, P5, max_tokens=1, logits_processor=lambda _, row, *__: -row).text != " Paris"
    assert bystander.result().outputs[0] == run(llm, P5)
