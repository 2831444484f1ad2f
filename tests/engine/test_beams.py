import pytest
import torch
from model_files import random_model
from support import EOS, MESSAGES, P5, chosen, ids, run, totals

from samebits import LLM, InvalidRequestError

pytestmark = pytest.mark.usefixtures("single_threaded")

BEAMS = {"use_beam_search": True, "n": 4}


def assert_matches_transformers(llm, oracle, prompt, max_tokens, length_penalty, early_stopping, eos=EOS):
    rules = {"length_penalty": length_penalty, "early_stopping": early_stopping}
    outputs = llm.generate(prompt, BEAMS | rules | {"max_tokens": max_tokens, "end_id": eos}, False).outputs
    options = {
        "num_beams": 4,
        "num_return_sequences": 4,
        "output_scores": True,
        "return_dict_in_generate": True,
    }
    expected = oracle.generate(
        torch.tensor([prompt]),
        max_new_tokens=max_tokens,
        eos_token_id=eos,
        pad_token_id=eos,
        **options,
        **rules,
    )
    for output, tokens, score in zip(
        outputs, expected.sequences.tolist(), expected.sequences_scores, strict=True
    ):
        tokens = tokens[len(prompt) :]
        assert output.token_ids == (tokens[: tokens.index(eos) + 1] if eos in tokens else tokens)
        assert output.cumulative_logprob / output.length**length_penalty == pytest.approx(
            float(score), abs=1e-3
        )
    return [output.token_ids for output in outputs]


def test_every_rule_matches_transformers(tmp_path):
    oracle, answers = random_model(tmp_path, vocab_size=12), {}
    with LLM(tmp_path, dtype="float32") as llm:
        for rules in [(penalty, rule) for penalty in (0, 1, 2) for rule in (True, False, "never")]:
            prompts = [[token % 12 for token in ids(5, seed)] for seed in range(6)]
            answers[rules] = repr([assert_matches_transformers(llm, oracle, p, 20, *rules) for p in prompts])
    # With no penalty the rules agree, so seven is all that can differ.
    assert len(set(answers.values())) >= 6


@pytest.fixture(scope="module")
def exact(model):
    with LLM(model, dtype="float32") as llm:
        yield llm


@pytest.mark.parametrize(
    ("system", "penalty", "rule"),
    [("Be brief.", 1.0, False), ("Be brief. " * 60, 0, True), ("Be brief.", 2, "never")],
)
def test_a_chat_on_the_real_model_matches_transformers(exact, oracle, system, penalty, rule):
    prompt = exact.chat(
        [{"role": "system", "content": system}, *MESSAGES], {"max_tokens": 0}
    ).prompt_token_ids
    assert len(assert_matches_transformers(exact, oracle, prompt, 32, penalty, rule)) == 4


def test_width_one_is_greedy_with_the_same_logprobs(llm):
    params = {"max_tokens": 24, "logprobs": 3, "repetition_penalty": 1.3, "frequency_penalty": 0.5}
    assert run(llm, P5, use_beam_search=True, **params) == run(llm, P5, **params)


@pytest.mark.parametrize("mode", ["raw", "processed"])
def test_each_beam_has_its_own_penalties_and_the_logprobs_of_its_own_text(llm, mode):
    params = {
        "max_tokens": 12,
        "logprobs": 2,
        "presence_penalty": 50,
        "ignore_eos": True,
        "logprobs_mode": mode,
    }
    outputs = llm.generate(P5, BEAMS | params, False).outputs
    assert len({output.text for output in outputs}) == 4
    for output in outputs:
        assert len(set(output.token_ids)) == 12
        assert output.cumulative_logprob == pytest.approx(sum(chosen(output.logprobs)))
        last = run(llm, P5, **params | {"logprobs": 20}, resume_token_ids=[output.token_ids[:-1]]).logprobs[0]
        assert output.logprobs[-1].items() <= last.items()


def test_widths_by_step_and_the_diversity_rate(llm):
    params = {"use_beam_search": True, "n": 3, "max_tokens": 6, "ignore_eos": True}
    greedy = run(llm, P5, max_tokens=4).token_ids
    late = llm.generate(P5, params | {"beam_width_array": [1, 1, 1, 1, 3]}, False).outputs
    assert [output.token_ids[:4] for output in late] == [greedy] * 3
    # A large rate favours the children of the worst beam, and a negative one those of the best.
    scores = [
        run(llm, P5, **params, beam_search_diversity_rate=rate).cumulative_logprob for rate in (0, 100, -100)
    ]
    assert scores[1] < min(scores[0], scores[2])


@pytest.mark.parametrize("reuse", [True, False])
def test_the_prompt_is_computed_and_stored_once(small_model, reuse):
    with LLM(small_model, kv_cache_config={"enable_block_reuse": reuse}) as llm:
        run(llm, ids(1000), use_beam_search=True, best_of=4, max_tokens=64, ignore_eos=True)
        steps = llm.get_stats()
    assert steps[-1]["totals"]["computed_tokens"] == 1000 + 63 * 4
    blocks = [step["kvCacheStats"] for step in steps]
    assert max(count["usedNumBlocks"] for count in blocks) <= 31 + 4 * 3
    assert blocks[-1]["cachedNumBlocks"] <= 31 + 4 * 3


def test_best_of_returns_the_likeliest_samples(llm):
    params = {"temperature": 1, "seed": 2, "max_tokens": 8, "logprobs": 0}
    samples = llm.generate(P5, params | {"n": 6}, False).outputs
    best = llm.generate(P5, params | {"n": 2, "best_of": 6}, False).outputs
    samples.sort(key=lambda output: -output.cumulative_logprob)
    assert [(output.index, output.logprobs) for output in best] == [
        (0, samples[0].logprobs),
        (1, samples[1].logprobs),
    ]


def test_a_search_that_is_too_wide_is_refused_with_what_would_fit(small_model):
    with LLM(small_model, max_batch_size=8, kv_cache_config={"max_tokens": 512}) as llm:
        with pytest.raises(InvalidRequestError, match="best_of: at most 8 beams"):
            run(llm, P5, use_beam_search=True, best_of=9)
        with pytest.raises(InvalidRequestError, match=r"fits a width of 2, or 4 with max_tokens 20$"):
            run(llm, ids(300), **BEAMS, max_tokens=80)
        assert run(llm, ids(300), **BEAMS, max_tokens=20, ignore_eos=True).length == 20
        assert run(llm, ids(300), use_beam_search=True, n=2, max_tokens=80, ignore_eos=True).length == 80
        assert totals(llm)["preemptions"] == 0


def test_a_cancelled_search_returns_the_beams_that_it_has(model):
    with LLM(model) as llm:
        result = llm.generate_async(P5, BEAMS | {"max_tokens": 4000, "ignore_eos": True})
        run(llm, P5, max_tokens=5)
        result.abort()
        assert [output.finish_reason for output in result.result().outputs] == ["cancelled"] * 4
        assert min(output.length for output in result.outputs) >= 4
