"""The work limit of a grammar: drafts do not count towards it, and accounting is linear in the length."""

import random

import pytest
from text.test_schemas import MODEL, RULES, TOKENIZER, compile_guide, get_allowed_tokens

from samebits import SamplingParams
from samebits.engine.guidance import guided_watchers
from samebits.text import grammar
from samebits.text.detokenizer import TOO_COMPLEX
from samebits.text.dialects import ReplyStyle
from samebits.text.mask_budget import read_counters


def encode_text(text):
    return TOKENIZER.encode(text, add_special_tokens=False)


@pytest.fixture
def readings(monkeypatch):
    """Each matcher whose counters a sequence reads, with the result."""
    results = []

    def record_reading(matcher):
        results.append((matcher, read_counters(matcher)))
        return results[-1][1]

    monkeypatch.setattr(grammar, "read_counters", record_reading)
    return results


def test_drafts_change_neither_the_masks_nor_the_charged_work(readings):
    generator = random.Random(0)
    token_ids = encode_text("".join(generator.choices("ab", k=96)))

    def run_sequence(draft_length):
        watcher, masks = compile_guide(regex="[ab]*a[ab]{12}!")(), []
        step_size = draft_length + 1
        for start in range(0, len(token_ids), step_size):
            accepted = token_ids[start : start + step_size]
            if draft_length:  # A step that is planned again, with a draft that is rejected.
                watcher.allowed(encode_text("".join(generator.choices("ab", k=8))))
            masks += watcher.allowed(accepted[:-1])
            for token in accepted:
                watcher.push(token)
        return masks, [counters for matcher, counters in readings if matcher is watcher._matcher]

    expected = run_sequence(0)
    assert len(expected[1]) == 12
    assert run_sequence(3) == expected


def test_a_draft_that_exceeds_the_limit_of_one_mask_ends_only_drafting(monkeypatch):
    monkeypatch.setattr(grammar, "_LIMITS", grammar._create_limits(max_lexer_states=30))
    regex = "a+|bc(.*d.{9}|.*e.{8}|.*f.{7}|.*g.{6}){9}"
    costly_ids, watcher = encode_text("bcdefgdefgdefg"), compile_guide(regex=regex)()
    for token in costly_ids:
        watcher.allowed([])
        watcher.push(token)
    assert watcher.dead_end() == TOO_COMPLEX

    watcher, (token,) = compile_guide(regex=regex)(), encode_text("a")
    masks = watcher.allowed(costly_ids)
    assert len(masks) <= len(costly_ids)
    assert all(map(any, masks))
    for _ in range(20):
        assert len(watcher.allowed([token])) == 1
        assert token in get_allowed_tokens(watcher)
        watcher.push(token)


def count_generated_tokens(rules, max_tokens):
    watcher, (token,) = compile_guide(grammar=rules)(), encode_text("a")
    while len(watcher.pieces) < max_tokens and any(watcher.allowed([])[0]):
        watcher.push(token)
    return len(watcher.pieces)


def test_the_accounting_interval_grows_with_the_position(readings):
    assert count_generated_tokens('start: "a"* "b"', 8000) == 8000
    assert len(readings) < 300


def test_the_default_limit_stops_an_ambiguous_grammar_and_allows_right_recursion():
    assert count_generated_tokens('start: item\nitem: item item | "a"', 450) < 450
    assert count_generated_tokens('start: "a" start | "a"', 450) == 450


def test_draft_masks_start_after_a_continued_message():
    guide = SamplingParams(guided_decoding={"regex": "abcde"}).guided_decoding
    watcher = guided_watchers(MODEL, RULES, guide, None, ReplyStyle(prefill="ab"))()
    draft_mask = watcher.allowed(encode_text("c"))[1]
    watcher.push(*encode_text("c"))
    assert (watcher.allowed([]), get_allowed_tokens(watcher)) == ([draft_mask], encode_text("d"))
