"""The sampler against a NumPy statement of its rules."""

import itertools
from collections import Counter

import numpy as np
import pytest
from model_files import random_model, reference_logits
from scipy import stats
from scipy.special import log_softmax, softmax
from support import EOS, run

PROMPT = [5, 9, 5, 77, 30]
VOCABULARY = 100


@pytest.fixture(scope="module")
def pair(tmp_path_factory, start):
    folder = tmp_path_factory.mktemp("narrow")
    oracle = random_model(folder, tokenizer=False, vocab_size=VOCABULARY)
    with start(folder, dtype="float32") as llm:
        yield llm, oracle


def process(logits, history, **params):
    logits, get = logits.copy(), params.get
    for token, bias in get("logit_bias", {}).items():
        logits[token] += bias
    for token in set(history[get("prompt_ignore_length", 0) :]):
        logits[token] *= get("repetition_penalty", 1) ** -np.sign(logits[token])
    for token, count in Counter(history[get("prompt_ignore_length", len(PROMPT)) :]).items():
        logits[token] -= get("frequency_penalty", 0) * count + get("presence_penalty", 0)
    if len(history) - len(PROMPT) < get("min_tokens", 0):
        logits[[EOS, *get("stop_token_ids", [])]] = -np.inf
    logits /= get("temperature", 1)
    logits[np.exp(logits - logits.max()) < get("min_p", 0)] = -np.inf
    logits[logits < np.sort(logits)[-get("top_k", len(logits))]] = -np.inf
    ordered = np.sort(logits)[::-1]
    if get("top_p", 1) < 1:
        logits[logits < ordered[np.searchsorted(softmax(ordered).cumsum(), params["top_p"])]] = -np.inf
    return log_softmax(logits)


def noise(seed, sample, preceding_tokens, size):
    prefix_hash = key = 0
    for token in preceding_tokens:
        prefix_hash = (prefix_hash * 0x5851F42D4C957F2D + token + 1) % 2**63
        prefix_hash ^= prefix_hash >> 31
    for value in (seed, sample, prefix_hash):
        key = ((key ^ value % 2**64) + 0x9E3779B97F4A7C15) % 2**64
        key = (key ^ key >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        key = (key ^ key >> 27) * 0x94D049BB133111EB % 2**64
        key ^= key >> 31

    def scramble(bits):
        bits = (bits ^ bits >> 16) * np.uint32(0x85EBCA6B)
        bits = (bits ^ bits >> 13) * np.uint32(0xC2B2AE35)
        return bits ^ bits >> 16

    bits = scramble(
        scramble(np.arange(size, dtype=np.uint32) ^ np.uint32(key % 2**32)) + np.uint32(key >> 32)
    )
    return -np.log(-np.log1p(-((bits >> 1) + 0.5) / 2**31))


CASES = [
    {"temperature": 1},
    {"temperature": 2.5},
    {"temperature": 0.7, "top_k": 7},
    {"temperature": 1.3, "top_p": 0.8},
    {"temperature": 1, "min_p": 0.1},
    {"temperature": 1.5, "min_p": 0.02, "top_k": 30, "top_p": 0.9},
    {"temperature": 1, "logit_bias": {3: 4.0, 99: -100}, "repetition_penalty": 1.7},
    {"temperature": 0.5, "presence_penalty": 0.9, "frequency_penalty": -0.6},
    {"temperature": 0.5, "frequency_penalty": 0.8, "repetition_penalty": 0.8, "prompt_ignore_length": 2},
    {"temperature": 1, "min_tokens": 2, "logit_bias": {EOS: 9, 7: 9}, "stop_token_ids": [7]},
]


@pytest.mark.parametrize("params", CASES, ids=str)
def test_processed_logprobs_list_exactly_the_candidates(pair, params, scale):
    llm, oracle = pair
    output = run(
        llm, PROMPT, max_tokens=scale(30, 4), seed=1, logprobs=100, logprobs_mode="processed", **params
    )
    tokens = PROMPT + output.token_ids
    logits = reference_logits(oracle, tokens)
    assert output.length > params.get("min_tokens", 0)
    for at, entry in enumerate(output.logprobs, len(PROMPT)):
        expected = process(logits[at - 1], tokens[:at], **params)
        assert next(iter(entry)) == tokens[at] == np.argmax(expected + noise(1, 0, tokens[:at], VOCABULARY))
        assert set(entry) == set(np.flatnonzero(expected > -np.inf))
        assert [found.logprob for found in entry.values()] == pytest.approx(expected[list(entry)], abs=1e-3)
        by_rank = sorted(entry.values(), key=lambda found: found.rank)
        assert [found.rank for found in by_rank] == list(range(1, len(entry) + 1))
        assert by_rank == sorted(by_rank, key=lambda found: -found.logprob)


def assert_follows(tokens, probabilities):
    counts, expected = np.bincount(tokens, minlength=len(probabilities)), probabilities * len(tokens)
    assert not counts[expected == 0].any()
    # Neighbours in probability share a bin, so that the rarest tokens are tested too.
    order = np.argsort(expected)[(expected == 0).sum() :]
    bins = np.unique(expected[order].cumsum() // 50, return_inverse=True)[1]
    result = stats.chisquare(np.bincount(bins, counts[order]), np.bincount(bins, expected[order]))
    assert result.pvalue > 1e-3


@pytest.mark.heavy
@pytest.mark.parametrize("params", CASES[:7], ids=str)
def test_samples_follow_the_distribution(pair, params):
    llm, oracle = pair
    requests = [{"max_tokens": 1, "n": 1000, "seed": seed} | params for seed in range(10)]
    results = llm.generate([PROMPT] * len(requests), requests, use_tqdm=False)
    tokens = [output.token_ids[0] for result in results for output in result.outputs]
    assert_follows(tokens, np.exp(process(reference_logits(oracle, PROMPT)[-1], PROMPT, **params)))


@pytest.fixture(scope="module")
def wide(tmp_path_factory, start):
    folder = tmp_path_factory.mktemp("wide")
    random_model(folder, tokenizer=False, vocab_size=20_011, num_hidden_layers=1)
    with start(folder, dtype="float32") as llm:
        yield llm


@pytest.mark.parametrize("params", CASES[2:7], ids=str)
def test_a_large_vocabulary_with_an_extreme_seed(wide, params):
    params = params | {"seed": 2**64 - 3, "logprobs_mode": "processed", "return_generation_logits": True}
    for output in wide.generate(PROMPT, params | {"max_tokens": 1, "n": 2, "logprobs": 20}, False).outputs:
        expected = process(output.generation_logits[0].astype(np.float64), PROMPT, **params)
        assert output.token_ids == [np.argmax(expected + noise(-3, output.index, PROMPT, len(expected)))]
        order = [token for token in np.argsort(-expected).tolist() if expected[token] > -np.inf]
        assert output.logprobs[0].keys() == {*order[:20], *output.token_ids}
        for token, found in output.logprobs[0].items():
            assert (found.logprob, found.rank) == (
                pytest.approx(expected[token], abs=1e-3),
                order.index(token) + 1,
            )


@pytest.mark.heavy
def test_samples_follow_a_long_tail(wide):
    requests = [{"max_tokens": 1, "n": 4, "seed": seed, "temperature": 0.6} for seed in range(2000)]
    results = wide.generate([PROMPT] * len(requests), requests, use_tqdm=False)
    tokens = [output.token_ids[0] for result in results for output in result.outputs]
    logits = run(wide, PROMPT, max_tokens=1, return_generation_logits=True).generation_logits[0]
    assert_follows(tokens, softmax(logits.astype(np.float64) / 0.6))


@pytest.mark.heavy
def test_positions_draw_independently(pair):
    tokens = np.array(
        run(pair[0], PROMPT, max_tokens=8000, temperature=1e6, seed=0, ignore_eos=True).token_ids
    )
    assert_follows(tokens[::2] % 10 * 10 + tokens[1::2] % 10, np.full(100, 0.01))


UNIFORM = {"max_tokens": 1, "temperature": 1e6, "seed": 1234}


@pytest.mark.parametrize("varied_index", [0, 2], ids=["first tokens", "last tokens"])
def test_one_seed_gives_independent_samples_for_different_prompts(pair, scale, varied_index):
    varied = list(itertools.product(range(scale(VOCABULARY, 4)), range(scale(40, 3))))
    prompts = [[*[7] * varied_index, *tokens, *[7] * (2 - varied_index)] for tokens in varied]
    tokens = np.array(
        [result.outputs[0].token_ids[0] for result in pair[0].generate(prompts, UNIFORM, False)]
    )
    assert len(set(tokens)) >= scale(VOCABULARY, 9)  # Of 12 samples, 11.4 are distinct on average.
    if len(tokens) > 1000:
        assert_follows(tokens, np.full(VOCABULARY, 1 / VOCABULARY))
        assert_follows(tokens[::2] % 5 * 5 + tokens[1::2] % 5, np.full(25, 1 / 25))


@pytest.mark.heavy
def test_complementary_thue_morse_prompts_sample_independently(pair):
    prompts = [[(index.bit_count() + offset) % 2 for index in range(2048)] for offset in (0, 1)]
    first, second = (
        run(pair[0], prompt, **UNIFORM | {"max_tokens": 8, "ignore_eos": True}) for prompt in prompts
    )
    assert first.token_ids != second.token_ids


def test_appending_the_output_to_the_prompt_continues_the_same_sample(pair, scale):
    length = scale(20, 4)
    params = UNIFORM | {"ignore_eos": True}
    expected = run(pair[0], PROMPT, **params | {"max_tokens": length}).token_ids
    continued = run(pair[0], PROMPT + expected[:2], **params | {"max_tokens": length - 2}).token_ids
    assert continued == expected[2:]


def test_ties_are_kept_by_thresholds_and_go_to_the_lowest_id(tmp_path, start):
    oracle = random_model(tmp_path, tokenizer=False, vocab_size=VOCABULARY)
    oracle.lm_head.weight.data[:] = oracle.lm_head.weight.data[0].clone()
    oracle.save_pretrained(tmp_path)
    tied = {"logit_bias": dict.fromkeys((70, 20, 40), 5), "max_tokens": 1, "logprobs_mode": "processed"}
    with start(tmp_path) as llm:
        assert run(llm, PROMPT, **tied).token_ids == [20]
        for cut in ({"top_k": 2}, {"top_p": 0.1}):
            (entry,) = run(llm, PROMPT, logprobs=10, **tied, **cut).logprobs
            assert {token: found.rank for token, found in entry.items()} == {20: 1, 40: 2, 70: 3}
