"""Grammars, compiled by llguidance, and the masks that keep a sequence inside one."""

import functools
import itertools
import threading
from collections.abc import Iterable
from typing import Self

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from samebits.core.sequence import Ending
from samebits.text.detokenizer import ALL_BANNED, ONLY_STOPS, TOO_COMPLEX, Detokenizer, TextRules
from samebits.text.mask_budget import (
    MIN_ACCOUNTING_INTERVAL,
    MaskBudget,
    get_accounting_interval,
    read_counters,
)
from samebits.text.tokenizer import Tokenizer
from samebits.text.trial import HARMLESS_SIZE, run_elsewhere

# The first masks of a large enum, or of a string with several patterns, take about a quarter of this.
LEXER_FUEL = 2_000_000
MAX_DRAFTED_SOURCE_LENGTH = 1 << 16  # Drafts need a second compilation, which a longer source does without.

# These bound the work for one mask, which is done on the engine's thread. `read_counters` needs verbosity.
_create_limits = functools.partial(
    LLParserLimits, initial_lexer_fuel=LEXER_FUEL, step_lexer_fuel=LEXER_FUEL, verbose_errors=True
)
# A schema within MAX_UNION_ITEMS stays within these.
_LIMITS = _create_limits(step_max_items=250_000, max_items_in_row=16_000)
# A client's own rules can be ambiguous, and a mask then takes a time that is cubic in the length of a row.
_CUSTOM_RULE_LIMITS = _create_limits(step_max_items=25_000, max_items_in_row=4000)
_PLAINER = {
    "NoExtension": "no text matches it",
    "recursion limit exceeded": "it is nested more than about 120 levels deep",
}
# A long chain of references overflows the compiler's stack, which would end this process. The trial has a
# smaller stack than any thread here.
_TRIAL = f"""
import sys, threading, llguidance
limits = llguidance.LLParserLimits(initial_lexer_fuel={LEXER_FUEL})
def validate_source(source):
    llguidance.LLMatcher.validate_grammar(source, limits=limits)
threading.stack_size(4 << 20)
threading.Thread(target=validate_source, args=[sys.stdin.read()]).start()
"""


class InvalidGrammarError(ValueError):
    """llguidance has refused it."""


class _Vocabulary:
    """What llguidance reads of a tokenizer.

    Its end token is one past the model's ids. Which real tokens end a text is up to each request.
    """

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = size
        self.tokens = [*map(tokenizer.token_bytes, range(size)), b"<end>"]
        self.special_token_ids = [*(id for id in tokenizer.special_ids.values() if id < size), size]

    def __call__(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False)


_building = threading.Lock()


@functools.lru_cache(maxsize=4)
def _token_trie(tokenizer: Tokenizer, size: int) -> LLTokenizer:
    return LLTokenizer(TokenizerWrapper(_Vocabulary(tokenizer, size)))


class Grammar:
    """One request's compiled grammar, and the budget for its masks."""

    def __init__(
        self,
        start: LLMatcher,
        draft_start: LLMatcher | None,
        vocab_size: int,
        stop_ids: Iterable[int],
        budget: MaskBudget,
    ) -> None:
        """`draft_start` has a lexer of its own, so no draft changes the cost or the failure of `start`."""
        self.start, self.draft_start, self._vocab_size = start, draft_start, vocab_size
        self._stops = self.mask_of(stop_ids)
        self._texts = ~(self._stops | self.mask_of([vocab_size]))
        self.budget = budget
        self.sequence_indices = itertools.count()

    def mask_of(self, ids: Iterable[int]) -> np.ndarray:
        """A bit for each id, in whole 32-bit words."""
        bits = np.zeros(32 * (self._vocab_size // 32 + 1), bool)
        bits[list(ids)] = True
        return np.packbits(bits, bitorder="little")

    def text_mask(self, matcher: LLMatcher) -> np.ndarray | None:
        """The tokens that can go on, stop tokens aside. None if that is too costly to say."""
        if self.budget.is_exhausted:
            return None
        mask = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        return None if matcher.is_error() else mask & self._texts

    def mask(self, matcher: LLMatcher) -> np.ndarray:
        if (mask := self.text_mask(matcher)) is None:
            return self.mask_of([])
        return mask | self._stops if matcher.is_accepting() else mask


def compile_grammar(
    source: str,
    tokenizer: Tokenizer,
    vocab_size: int,
    stop_ids: Iterable[int],
    has_custom_rules: bool = False,
) -> Grammar:
    """A grammar for one request, or a ValueError that says why there is none.

    Copies of a matcher share its lexer, and so its limits and its failure. No two requests may.
    """
    if len(source) > HARMLESS_SIZE:
        run_elsewhere(_TRIAL, source)
    with _building:
        trie = _token_trie(tokenizer, vocab_size)
    limits = _CUSTOM_RULE_LIMITS if has_custom_rules else _LIMITS
    create_matcher = functools.partial(LLMatcher, trie, source, log_level=0, limits=limits)
    matcher = create_matcher()
    matcher.compute_bitmask()  # The first is the dearest, and shows a grammar that matches nothing.
    if matcher.is_error():
        raise InvalidGrammarError(_explain(matcher))
    draft_matcher = create_matcher() if len(source) <= MAX_DRAFTED_SOURCE_LENGTH else None
    budget = MaskBudget(read_counters(matcher), has_custom_rules, len(source))
    return Grammar(matcher, draft_matcher, vocab_size, stop_ids, budget)


def _explain(matcher: LLMatcher) -> str:
    problem = " ".join(matcher.get_error().partition("<state>")[0].split())[:500]
    return next((plain for sign, plain in _PLAINER.items() if sign in problem), problem)


class GuidedDetokenizer(Detokenizer):
    """A stop token can be drawn only where the grammar may end. Where it must, none is needed."""

    def __init__(self, rules: TextRules, grammar: Grammar) -> None:
        super().__init__(rules)
        self._grammar = grammar
        self._counters = grammar.budget.initial
        # The offset spreads the readings of a request's sequences over the steps.
        self._masks_until_reading = (
            MIN_ACCOUNTING_INTERVAL - next(grammar.sequence_indices) % MIN_ACCOUNTING_INTERVAL
        )
        self._mask: bytes | None = None  # Of the next token, once it is computed and charged.
        self._has_draft_masks = False
        self._draft_matcher: LLMatcher | None = None
        self._draft_backlog: list[int] = []  # The tokens that `_draft_matcher` has yet to consume.

    @functools.cached_property
    def _matcher(self) -> LLMatcher:
        """Made on first use: a copy can take megabytes, and a request can queue thousands of sequences."""
        return self._grammar.start.deep_copy()

    def copy(self) -> Self:
        twin = super().copy()
        twin._matcher = self._matcher.deep_copy()
        twin._draft_matcher = self._draft_matcher and self._draft_matcher.deep_copy()
        twin._draft_backlog = self._draft_backlog[:]
        return twin

    def push(self, token: int) -> Ending | None:
        if self._has_draft_masks:  # `_matcher` does the same work at each position as it does without drafts.
            self._compute_mask()
        self._mask = None
        if ending := super().push(token):
            return ending
        self._draft_backlog.append(token)
        is_whole = self._matcher.consume_token(token) and self._matcher.is_accepting()
        following = self._grammar.text_mask(self._matcher) if is_whole else None
        return None if following is None or following.any() else Ending("stop")

    def allowed(self, draft: list[int]) -> list[bytes]:
        masks = [self._compute_mask()]
        if draft and self._grammar.budget.allows_drafts and self._grammar.draft_start:
            self._draft_matcher = self._draft_matcher or self._grammar.draft_start.deep_copy()
            self._draft_matcher.consume_tokens(self._draft_backlog)
            self._draft_backlog.clear()
            self._append_draft_masks(masks, draft, self._draft_matcher.deep_copy())
        self._has_draft_masks = len(masks) > 1
        return masks

    def _append_draft_masks(self, masks: list[bytes], draft: list[int], matcher: LLMatcher) -> None:
        for token in draft:
            if token in self._rules.stop_ids or not masks[-1][token >> 3] >> (token & 7) & 1:
                return
            matcher.consume_token(token)
            mask = self._grammar.mask(matcher)
            if matcher.is_error():
                self._grammar.budget.allows_drafts = False
                return
            masks.append(mask.tobytes())

    def _compute_mask(self) -> bytes:
        """Charged once for each position, however often a step is planned."""
        if self._mask is None:
            self._mask = self._grammar.mask(self._matcher).tobytes()
            self._charge_mask()
        return self._mask

    def _charge_mask(self) -> None:
        budget = self._grammar.budget
        budget.count_mask(len(self.pieces))
        self._masks_until_reading -= 1
        if self._masks_until_reading or self._matcher.is_error():
            return
        self._masks_until_reading = get_accounting_interval(len(self.pieces))
        previous, self._counters = self._counters, read_counters(self._matcher)
        budget.charge_work(previous, self._counters)
        if budget.allows_drafts and self._draft_matcher and not self._draft_matcher.is_error():
            budget.charge_draft_work(read_counters(self._draft_matcher))

    def dead_end(self) -> str | None:
        grammar = self._grammar
        if (mask := grammar.mask(self._matcher)).any():
            return None if (mask & ~grammar.mask_of(self.banned(len(self.pieces)))).any() else ALL_BANNED
        # llguidance's own message may quote tokens, and this one is logged.
        return TOO_COMPLEX if self._matcher.is_error() or grammar.budget.is_exhausted else ONLY_STOPS
