"""Limits the total work of one request's masks by llguidance's counters, which no CPU or load changes."""

import math
import re
from typing import NamedTuple

from llguidance import LLMatcher

# In units of lexer fuel, each of which takes 20 to 100 ns.
INITIAL_WORK = 8_000_000
INITIAL_CUSTOM_RULE_WORK = 1_500_000  # With ambiguous rules, a unit can take several times as long.
WORK_PER_POSITION = 50_000  # For each token of the request's longest sequence.
WORK_PER_MASK = 10_000
MIN_ACCOUNTING_INTERVAL = 8  # In masks of one sequence.
DRAFT_WORK_FRACTION = 0.25  # Of the limit. A request that has used more is no longer drafted for.

_INVALID_TOKEN = 2**32 - 1
_COUNTER = re.compile(r'^ *"(\w+)": (\d+),?$', re.MULTILINE)


class WorkCounters(NamedTuple):
    lexer_cost: int = 0  # Of the lexer, which all copies of a matcher share.
    all_items: int = 0
    rows: int = 0


def read_counters(matcher: LLMatcher) -> WorkCounters:
    """A matcher reports them only in a verbose error. LLInterpreter has them, but compiles under the GIL."""
    failed = matcher.deep_copy()
    failed.consume_token(_INVALID_TOKEN)
    counters = dict(_COUNTER.findall(failed.get_error().partition("\nParser: {")[2].partition("}")[0]))
    return WorkCounters(*(int(counters[name]) for name in WorkCounters._fields))


def get_accounting_interval(position: int) -> int:
    """`read_counters` takes time linear in `position`, so this keeps its cost per mask constant."""
    return max(MIN_ACCOUNTING_INTERVAL, position // 64)


class MaskBudget:
    """llguidance bounds one mask. A grammar can stay just below that for every token of every sample."""

    def __init__(self, initial: WorkCounters, has_custom_rules: bool, source_length: int) -> None:
        # An item is a position in a rule and a start offset. The source bounds the positions.
        self._max_cheap_row_length = source_length // 2 if has_custom_rules else math.inf
        self._initial_work = INITIAL_CUSTOM_RULE_WORK if has_custom_rules else INITIAL_WORK
        self.initial = initial
        self.is_exhausted, self.allows_drafts = False, True
        self._lexer_cost = initial.lexer_cost
        self._parser_work = self._mask_count = self._max_position = 0

    def count_mask(self, position: int) -> None:
        self._mask_count += 1
        self._max_position = max(self._max_position, position)

    def charge_work(self, previous: WorkCounters, current: WorkCounters) -> None:
        """`previous` and `current` are successive readings of one sequence."""
        item_count, row_count = current.all_items - previous.all_items, current.rows - previous.rows
        # Adding an item searches its row, so an item in a long row costs more.
        self._parser_work += min(4 * item_count, item_count**2 // (16 * max(row_count, 1)))
        # In a row that grows with the text, each item can be derived in ever more ways, each with a search.
        excess_length = max(0, item_count // max(row_count, 1) - self._max_cheap_row_length)
        self._parser_work += item_count * int(excess_length) ** 2 // 2048
        self._lexer_cost = max(self._lexer_cost, current.lexer_cost)
        work = self._parser_work + self._lexer_cost - self.initial.lexer_cost
        self.is_exhausted |= work > self._get_limit()
        self.allows_drafts &= work <= DRAFT_WORK_FRACTION * self._get_limit()

    def charge_draft_work(self, current: WorkCounters) -> None:
        """`current` is a reading of the drafts' own lexer. Its work can end drafting, and nothing else."""
        work = current.lexer_cost - self.initial.lexer_cost
        self.allows_drafts &= work <= DRAFT_WORK_FRACTION * self._get_limit()

    def _get_limit(self) -> int:
        return self._initial_work + WORK_PER_POSITION * self._max_position + WORK_PER_MASK * self._mask_count
