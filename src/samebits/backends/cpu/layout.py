"""The records and sizes that Python and the compiled kernels agree on.

Fields that hold an address are 64-bit integers. Strides count elements unless they say bytes.
"""

from enum import IntEnum

from samebits.backends.records import LOGITS_UNIT, record, round_up

LANES = 16  # Values in a vector, on every CPU: LLVM splits it where registers are narrower.
PANEL = LOGITS_UNIT  # Output columns whose weights are stored together.
WORD_BYTES = 4 * PANEL  # One word of depth, across a panel.
TILE_ROWS = 6
SEGMENT_HEADER = 2  # Words before the bytes of each segment of an int8 row.
PAGE = 16  # Tokens whose keys, or values, are stored together. A block is a run of pages.
SPAN = 512  # Keys under one softmax. Spans start at multiples of this, whatever the chunking.
PART_ROWS = 512  # Rows times spans whose attention can be computed apart in one step.
ITEM_ROWS = 16
LOGIT_ROWS = 96  # Rows of logits that exist at once.


class Kind(IntEnum):
    COPY = 0
    EMBED = 1
    ANGLES = 2
    NORM = 3
    STORE_KV = 4
    ATTEND = 5
    PICK = 6
    CHOOSE = 7
    SORT_CHOICES = 8
    DISPATCH = 9
    COMBINE = 10
    QUANTIZE = 11
    EXPERT_LINEAR = 12
    LINEAR = 13
    MERGE_SPANS = 14


class Finish(IntEnum):
    """What an op does with its results."""

    STORE = 0
    ADD = 1
    ACTIVATE = 2
    GATE = 3


# One instruction of the program. `reads_only` marks those that only rows with logits need, and
# `upcoming` is the next matrix product, whose weights are worth prefetching. The `weights` of experts
# are a list of addresses. `positions` and `norms` are 0 where there are none. In int8 a product has
# `segments`, each of `depth` words; otherwise `segments` is 0. A product prefetches the shares
# `kv_from` to `kv_to` of the step's `warm` blocks, for the attention at `kv_offset`.
OP = record(
    "kind finish activation reads_only upcoming source source_stride target target_stride weights bias "
    "width depth segments panel_bytes positions norms routing kv_heads group head_dim window table "
    "kv_offset angles queries parts",
    "scale kv_from kv_to",
)

# `gains` and `bias` are padded with zeros to whole vectors.
NORM = record("gains bias width centered", "eps")

# What the phases of one mixture share. A CHOICE is one of a token's experts, with its row in the experts'
# buffers. A BAND is a run of those rows that all go to one expert.
ROUTING = record("num_experts num_active renormalize choices bands num_bands")
CHOICE = record("expert row", "weight")
BAND = record("expert first_row num_rows")

# An EncodedPlan, and where its outcomes go. `edited`, if set, stands in for the logits in the draw.
# `num_spans` is 1 unless spans are computed apart.
STEP = record(
    "num_rows num_reads num_items num_read_items num_copies num_spans items reads ints "
    "picks previous_picks top_tokens top_logprobs top_width kept_logits edited warm num_warm "
    "pool block_bytes slot_bytes block_shift scratch scratch_bytes"
)

# One op over some rows of one step. Its tasks have the tickets from `start` to `end`.
PHASE = record("start end op step first_row num_rows")

# Counters that threads write sit on cache lines of their own (two, for adjacent-line prefetchers).
COUNTER_STRIDE = 16
DONE, SUBMITTED, RETIRED, FIRST_CLAIM = (COUNTER_STRIDE * index for index in range(4))
TEAM = record("size counters phases capacity tickets")


def scratch_bytes(vocab_size: int, group: int, head_dim: int) -> int:
    """Working memory of one thread: the larger of what sampling and attention carve out of it."""
    sampling = 4 * (round_up(vocab_size, PANEL) + LANES)
    attention = 3 * TILE_ROWS * SPAN + (ITEM_ROWS * group + TILE_ROWS) * (head_dim + 2 * PANEL)
    return round_up(4 * max(sampling, attention), 4096)
