"""The promise, through every feature that reaches a runner."""

import numpy as np
import pytest
from families import tokens
from model_files import random_model
from support import TRANSFERS, chosen, run, totals

from samebits import RequestError

SMALL_POOL = {"max_tokens": 64, "tokens_per_block": 16}


@pytest.fixture(scope="module")
def plain(start, tiny):
    with start(tiny, {"enable_block_reuse": False}, disable_overlap_scheduler=True) as llm:
        yield llm


@pytest.fixture(scope="module")
def requests(scale):
    scored = {"logprobs": 3, "max_tokens": scale(30, 5), "seed": 1}
    return [
        (tokens(14, 1), scored | {"temperature": 0.8, "top_p": 0.9, "n": 2, "logprobs_mode": "processed"}),
        (tokens(13, 2), scored | {"temperature": 1, "prompt_logprobs": 2, "frequency_penalty": 0.7}),
        ([7, 8, 9] * 5, scored | {"top_k": 40, "repetition_penalty": 1.3, "logit_bias": {7: 6}}),
        (tokens(15, 3), scored | {"use_beam_search": True, "n": 2, "max_tokens": 4, "presence_penalty": 1}),
    ]


@pytest.fixture(scope="module")
def expected(plain, requests):
    return [plain.generate(*request, use_tqdm=False).outputs for request in requests]


def together(llm, requests):
    return [
        result.outputs for result in llm.generate(*map(list, zip(*requests, strict=True)), use_tqdm=False)
    ]


@pytest.mark.parametrize(
    ("pool", "settings", "event"),
    [
        ({"tokens_per_block": 128}, {}, "generated_tokens"),
        (SMALL_POOL, {"max_num_tokens": 7}, "preemptions"),
        (SMALL_POOL | {"host_cache_size": 2**24}, {}, "restored_tokens"),
        ({}, {"speculative_config": {"max_draft_len": 3}}, "drafted_tokens"),
    ],
    ids=["batched", "chunked and preempted", "host tier", "n-grams"],
)
def test_each_request_equals_its_solo_run(start, tiny, requests, expected, pool, settings, event):
    with start(tiny, pool, **settings) as llm:
        assert together(llm, requests) == expected
        assert together(llm, requests[:1]) == expected[:1]  # From the cache, or from a tier.
        assert totals(llm)[event] > 0


def test_a_draft_model(start, tiny, requests, expected):
    drafts = {"decoding_type": "Draft_Target", "speculative_model": tiny, "max_draft_len": 2}
    with start(tiny, speculative_config=drafts) as llm:
        assert together(llm, requests[1:2]) == expected[1:2]
        assert totals(llm)["accepted_tokens"] > 0


def test_kv_moves_between_workers(start, tiny, requests, expected):
    prompt, params = requests[0]
    with start(tiny, **TRANSFERS) as prefill, start(tiny, **TRANSFERS) as decode:
        first = prefill.generate(prompt, params, False, disaggregated_params={"request_type": "context_only"})
        handoff = first.disaggregated_params
        handoff.request_type = "generation_only"
        assert decode.generate(prompt, params, False, disaggregated_params=handoff).outputs == expected[0]
        assert totals(decode)["transferred_tokens"] == len(prompt) - 1


@pytest.mark.parametrize("window", [None, 0.9])
def test_scoring_gives_the_bits_of_generating_across_spans(start, tiny, scale, window):
    """A GPU computes the spans of a lone token apart, and those of a long chunk in turn."""
    length, count = scale((1530, 20), (127, 3))
    pool = {"enable_block_reuse": False, "max_attention_window": window and int(window * length)}
    with start(tiny, pool, max_num_tokens=4096) as llm:
        output = run(llm, tokens(length), max_tokens=count, logprobs=0, temperature=1)
        prompts = [tokens(length) + output.token_ids] * scale(40, 1)
        for result in llm.generate(prompts, {"max_tokens": 0, "prompt_logprobs": 0}, use_tqdm=False):
            assert chosen(result.outputs[0].prompt_logprobs)[-count:] == chosen(output.logprobs)


def test_a_logits_processor_equals_the_bias_that_it_adds(plain):
    def favour(_, logits, *rest):
        logits[11] += 4

    params = {"max_tokens": 3, "logprobs": 2, "temperature": 1, "seed": 2, "repetition_penalty": 1.5}
    edited = run(plain, tokens(5), logits_processor=favour, **params)
    assert edited == run(plain, tokens(5), logit_bias={11: 4}, **params)


def test_beams_list_their_candidates_as_the_cpu_does(start, tiny, requests):
    with start(tiny, dtype="float32") as llm, start(tiny, dtype="float32", device="cpu") as cpu:
        (found,), (wanted,) = together(llm, requests[3:]), together(cpu, requests[3:])
    for beam, reference in zip(found, wanted, strict=True):
        assert beam.token_ids == reference.token_ids
        for entry, other in zip(beam.logprobs, reference.logprobs, strict=True):
            assert {token: about.rank for token, about in entry.items()} == {
                t: a.rank for t, a in other.items()
            }
        assert chosen(beam.logprobs) == pytest.approx(chosen(reference.logprobs), abs=1e-3)


def test_a_request_that_overflows_fails_alone_and_spoils_no_block(start, tmp_path):
    model = random_model(tmp_path, tokenizer=False, vocab_size=301, eos_token_id=None)
    model.model.embed_tokens.weight.data[300] = np.inf
    model.save_pretrained(tmp_path)
    params = {"max_tokens": 2, "logprobs": 1, "seed": 0}
    with start(tmp_path, {"max_tokens": 32, "tokens_per_block": 16, "enable_block_reuse": False}) as llm:
        before = run(llm, [1, 2, 3], **params)
        doomed = llm.generate_async([1] * 7 + [300] * 6, params)
        assert run(llm, [1, 2, 3], **params) == before
        with pytest.raises(RequestError, match="NaN"):
            doomed.result()
        assert [result.outputs[0] for result in llm.generate([[1, 2, 3]] * 2, params, False)] == [before] * 2
