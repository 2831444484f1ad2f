"""A plan as kernels read it, and their output as the core reads it."""

from array import array
from collections.abc import Sequence
from typing import Any

from samebits.backends.records import ITEM, PICK, READ, packer
from samebits.core.plan import Candidates, Chunk, Plan, Read, Token, Weights

_READ, _PICK = packer(READ), packer(PICK)


def plan_of_one_read(read: Read, history: array[int]) -> Plan:
    """For a draw from logits that exist already."""
    chunk = Chunk(len(history) - 1, history[-1:], [], [read._replace(keeps_logits=False)], history[:-1])
    return Plan(0, Weights(), [], [chunk])


class EncodedPlan:
    """Rows with logits come first, and so do their items: the last layer then skips all the others.

    `ints` starts with the block copies, as pairs.
    """

    def __init__(self, plan: Plan, item_rows: int) -> None:
        self._item_rows, self._weights = item_rows, plan.weights
        self._all_reads = [read for chunk in plan.chunks for read in chunk.reads]
        self.ints = array("i", [block for pair in plan.copies for block in pair])
        self.items, self.reads = array("q"), array("q")
        self.num_copies = len(plan.copies)
        self.num_rows = self.num_kept = self.top_width = 0

        places = [self._add_chunk(chunk) for chunk in plan.chunks]
        for chunk, place in zip(plan.chunks, places, strict=True):
            self._add_items(chunk, place, len(chunk.tokens) - len(chunk.reads), len(chunk.tokens))
        self.num_reads, self.num_read_items = self.num_rows, self.num_items
        for chunk, place in zip(plan.chunks, places, strict=True):
            self._add_items(chunk, place, 0, len(chunk.tokens) - len(chunk.reads))

    @property
    def num_items(self) -> int:
        return self.items.itemsize * len(self.items) // ITEM.itemsize

    def _add_chunk(self, chunk: Chunk) -> tuple[int, int]:
        """Return where its tokens and its block tables are."""
        tables_at = self._append([self._append(table) for table in chunk.tables])
        # The tokens continue the history, so a token fed by the last step is penalized too.
        history_at = -1 if chunk.history is None else self._append(chunk.history)
        tokens_at = self._append(chunk.tokens)
        fed_token_at = len(self.ints) - 1 if chunk.tokens[-1] < 0 else -1
        for read in chunk.reads:
            self._add_read(read, history_at if read.target < 0 else -1, fed_token_at)
        return tokens_at, tables_at

    def _add_items(self, chunk: Chunk, place: tuple[int, int], start: int, end: int) -> None:
        for first in range(start, end, self._item_rows):
            count = min(self._item_rows, end - first)
            self.items.extend((self.num_rows, count, chunk.start + first, place[0] + first, place[1]))
            self.num_rows += count

    def _add_read(self, read: Read, history_at: int, fed_token_at: int) -> None:
        how = read.sampling
        bias_at = self._append(how.bias_tokens)
        self.ints.frombytes(how.bias_values.tobytes())
        banned_at = self._append(read.banned)
        allowed_at = len(self.ints) if read.allowed else -1
        self.ints.frombytes(read.allowed)
        self.top_width = max(self.top_width, how.num_top + 2 * how.num_candidates)
        self.reads.frombytes(
            _READ.pack(
                *(read.target, read.position, how.seed, read.sample, read.prefix_hash, fed_token_at),
                *(
                    how.greedy,
                    how.report,
                    how.num_top,
                    how.top_k,
                    history_at,
                    how.repeat_from,
                    how.count_from,
                ),
                *(bias_at, len(how.bias_tokens), banned_at, len(read.banned), allowed_at),
                *(how.num_candidates, self.num_kept if read.keeps_logits else -1),
                *(how.temperature, how.top_p, how.min_p),
                *(how.repetition_penalty, how.presence_penalty, how.frequency_penalty),
            )
        )
        self.num_kept += read.keeps_logits

    def _append(self, values: Sequence[int]) -> int:
        start = len(self.ints)
        self.ints.extend(values)
        return start

    def outcomes(self, picks: Any, top_ids: list[int], top_logprobs: list[float], kept: Any) -> list[Token]:
        """`picks` is a buffer of PICK records, and `kept` holds rows of logits."""
        tokens, rows, start = [], iter(kept), 0
        for read, pick in zip(self._all_reads, _PICK.iter_unpack(picks), strict=True):
            token, rank, num_top, num_candidates, logprob = pick
            candidates = None
            if num_candidates:
                first = start + read.sampling.num_top
                own, shown = (slice(at, at + num_candidates) for at in (first, first + num_candidates))
                candidates = Candidates(top_ids[own], top_logprobs[own], top_logprobs[shown], top_ids[shown])
            best = top_ids[start : start + num_top], top_logprobs[start : start + num_top]
            logits = next(rows).copy() if read.keeps_logits else None
            tokens.append(Token(token, logprob, rank, *best, self._weights, candidates, logits))
            start += self.top_width
        return tokens
