"""An encoded plan, with the memory for its outcomes and the record that points to it all."""

import itertools
from array import array
from typing import Any, NamedTuple

import numpy as np

from samebits.backends.cpu.layout import ITEM_ROWS, PART_ROWS, SPAN, STEP
from samebits.backends.encoding import EncodedPlan
from samebits.backends.records import LOGITS_UNIT, PICK, packer, round_up
from samebits.core.plan import Plan, Token

_STEP = packer(STEP)
WARM_BYTES = 8 << 20


def _address(values: Any) -> int:
    return int(values.buffer_info()[0])


class Memory(NamedTuple):
    """What all the steps of a runner have in common. After the first, these end a STEP record."""

    vocab_size: int
    pool: int
    block_bytes: int
    slot_bytes: int
    block_shift: int
    scratch: int
    scratch_bytes: int


def _blocks_to_warm(plan: Plan, memory: Memory) -> array[int]:
    """Of the first group of layers: as many as a last-level cache can be expected to keep."""
    blocks = (block for chunk in plan.chunks for table in chunk.tables[:1] for block in table if block >= 0)
    most = WARM_BYTES // memory.slot_bytes
    return array("i", dict.fromkeys(itertools.islice(blocks, 2 * most)))[:most]


class EncodedStep:
    """Owns all the memory that one step refers to, so it has to outlive that step."""

    def __init__(
        self, plan: Plan, memory: Memory, previous: EncodedStep | None, edited: np.ndarray | None = None
    ) -> None:
        self._plan = encoded = EncodedPlan(plan, ITEM_ROWS)
        self.num_rows = encoded.num_rows
        self._picks: array[int] = array("q", bytes(encoded.num_reads * PICK.itemsize))
        self._top_tokens = array("i", bytes(4 * encoded.num_reads * encoded.top_width))
        self._top_logprobs = array("f", bytes(4 * encoded.num_reads * encoded.top_width))
        self._previous_picks = previous._picks if previous else self._picks
        kept = np.empty((encoded.num_kept, round_up(memory.vocab_size, LOGITS_UNIT)), np.float32)
        self._kept = kept[:, : memory.vocab_size]
        self._edited = edited  # Only the kernels read it.
        self._warm = _blocks_to_warm(plan, memory)
        num_spans = max((chunk.start + len(chunk.tokens) - 1) // SPAN for chunk in plan.chunks) + 1
        record = _STEP.pack(
            *(encoded.num_rows, encoded.num_reads, encoded.num_items, encoded.num_read_items),
            *(encoded.num_copies, num_spans if num_spans * encoded.num_rows <= PART_ROWS else 1),
            *map(_address, (encoded.items, encoded.reads, encoded.ints)),
            *map(_address, (self._picks, self._previous_picks, self._top_tokens, self._top_logprobs)),
            *(encoded.top_width, kept.ctypes.data, 0 if edited is None else edited.ctypes.data),
            *(_address(self._warm), len(self._warm), *memory[1:]),
        )
        self._record = array("q", record)
        self.address = _address(self._record)

    def outcomes(self) -> list[Token]:
        tops = self._top_tokens.tolist(), self._top_logprobs.tolist()
        return self._plan.outcomes(self._picks, *tops, self._kept)
