"""Advances a grammar over the text that `continue_final_message` continues."""

import functools
import itertools
import re
from dataclasses import replace

from llguidance import LLMatcher

from samebits.errors import InvalidRequestError
from samebits.text.dialects import END_THINK, ReplyStyle
from samebits.text.grammar import Grammar
from samebits.text.mask_budget import read_counters
from samebits.text.tokenizer import Tokenizer

MAX_PREFILL_BYTES = 1 << 17  # Each reading of the counters takes time linear in the text so far.
_BATCH_SIZE = 128  # Bytes between two readings of the parser's counters.
# A token bucket of parser items. JSON takes about 3 per byte; an ambiguous grammar takes ever more.
_MAX_ITEM_BUDGET, _ITEMS_PER_BYTE = 100_000, 32


def consume_prefill(grammar: Grammar, style: ReplyStyle, tokenizer: Tokenizer, vocab_size: int) -> None:
    """Content that is no prefix of the grammar is a preamble: the grammar then starts after it."""
    if not style.prefill:
        return
    if style.is_thinking:  # Reasoning is unconstrained, so only the start of its end tag matters.
        style = replace(style, prefill=style.prefill[-len(END_THINK) :])
    if len(style.prefill.encode(errors="replace")) > MAX_PREFILL_BYTES:
        message = f"continue_final_message: with a grammar, it must not exceed {MAX_PREFILL_BYTES} bytes"
        raise InvalidRequestError(message, "continue_final_message")
    token_ids, matcher = _encode_bytewise(style, tokenizer, vocab_size), grammar.start.deep_copy()
    if token_ids and _consume_all_tokens(matcher, token_ids):
        grammar.start = matcher
        if grammar.draft_start:
            grammar.draft_start.consume_tokens(token_ids)
    elif style.continued_call_id is not None:
        message = "continue_final_message: the last tool call does not match tool_choice or its parameters"
        raise InvalidRequestError(message, "continue_final_message")
    grammar.budget.initial = read_counters(grammar.start)  # The masks are not charged for the prefill.


def _consume_all_tokens(matcher: LLMatcher, token_ids: list[int]) -> bool:
    item_count, remaining_item_budget = read_counters(matcher).all_items, _MAX_ITEM_BUDGET
    for batch in itertools.batched(token_ids, _BATCH_SIZE, strict=False):
        consumed_count = matcher.try_consume_tokens(list(batch))
        if not matcher.is_error():
            previous_count, item_count = item_count, read_counters(matcher).all_items
            gain = _ITEMS_PER_BYTE * len(batch) - (item_count - previous_count)
            remaining_item_budget = min(remaining_item_budget + gain, _MAX_ITEM_BUDGET)
        if matcher.is_error() or remaining_item_budget < 0:
            message = "continue_final_message: the grammar is too complex to parse the final message"
            raise InvalidRequestError(message, "continue_final_message")
        if consumed_count < len(batch):
            return False
    return True


def _encode_bytewise(style: ReplyStyle, tokenizer: Tokenizer, vocab_size: int) -> list[int] | None:
    """One token per byte, since `encode` may normalize the text. None if a byte has no token."""
    byte_ids, token_ids = _map_bytes_to_ids(tokenizer, vocab_size), []
    markers = [re.escape(marker) for marker in style.markers if marker in tokenizer.special_ids]
    for index, part in enumerate(re.split(f"({'|'.join(markers) or '(?!)'})", style.prefill)):
        if index % 2:
            token_ids.append(tokenizer.special_ids[part])
        elif byte_ids.keys() >= set(data := part.encode(errors="replace")):
            token_ids += map(byte_ids.__getitem__, data)
        else:
            return None
    return token_ids


@functools.lru_cache(maxsize=4)
def _map_bytes_to_ids(tokenizer: Tokenizer, vocab_size: int) -> dict[int, int]:
    special_ids = set(tokenizer.special_ids.values())
    tokens = enumerate(map(tokenizer.token_bytes, range(vocab_size)))
    return {data[0]: token_id for token_id, data in tokens if len(data) == 1 and token_id not in special_ids}
