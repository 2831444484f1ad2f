"""Paged attention. Prefill and decode are one kernel with two query tiles, and read KV back from the pool.

For each layer and KV head, a block holds keys and then values, each as `[token][head size]`.
A softmax runs over one span of keys at a time, and spans are merged in order. That gives the same bits
whether one program walks all of a row's spans, or each gets a program and `merge_parts` joins them.
"""

import triton
import triton.language as tl

from samebits.backends.cuda import layout
from samebits.backends.cuda.kernels.common import (
    MINUS_INFINITY,
    ROW,
    STEP,
    TASK,
    Block,
    Pointer,
    Scalar,
    await_inputs,
    dot,
    field,
    ints_at,
    record_at,
    word,
)
from samebits.backends.cuda.kernels.rows import inverse_root

SPAN = tl.constexpr(layout.SPAN)
NO_PEAK = tl.constexpr(-1e38)  # Finite, so that a row that has seen no key yet rescales by 1 and not by NaN.
LARGEST_VALUE = tl.constexpr(3e38)  # Still finite once rounded to bf16.


@triton.jit
def _rotate(
    heads: Pointer,
    inside: Block,
    angles: Pointer,
    gains: Pointer,
    eps: float,
    offset: float,
    HALF: tl.constexpr,
) -> tuple[Block, Block]:
    lanes = tl.arange(0, heads.shape[1])[None, :]
    low, high = tl.load(heads, inside, 0.0), tl.load(heads + HALF, inside, 0.0)
    if gains is not None:
        scale = inverse_root(tl.sum(low * low + high * high, 1), 2 * HALF, eps)[:, None]
        low = low * scale * (offset + tl.load(gains + lanes, lanes < HALF))
        high = high * scale * (offset + tl.load(gains + HALF + lanes, lanes < HALF))
    cosines, sines = tl.load(angles + lanes, lanes < HALF), tl.load(angles + HALF + lanes, lanes < HALF)
    return low * cosines - high * sines, high * cosines + low * sines


@triton.jit
def store_kv(
    qkv: Pointer,
    qkv_stride: int,
    angles: Pointer,
    angles_stride: int,
    slots: Pointer,
    queries: Pointer,
    query_stride: int,
    pool: Pointer,
    block_stride: int,
    query_gains: Pointer,
    key_gains: Pointer,
    eps: float,
    offset: float,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Rotate one row's queries and key for one KV head, and write its key and value to the pool."""
    HALF: tl.constexpr = SIZE // 2
    await_inputs()
    row, head, num_heads = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    slot, source, angles = tl.load(slots + row), qkv + row * qkv_stride, angles + row * angles_stride
    lanes = tl.arange(0, triton.next_power_of_2(HALF))[None, :]
    members = tl.arange(0, triton.next_power_of_2(GROUP))[:, None]

    places, inside = (head * GROUP + members) * SIZE + lanes, (members < GROUP) & (lanes < HALF)
    low, high = _rotate(source + places, inside, angles, query_gains, eps, offset, HALF)
    tl.store(queries + row * query_stride + places, low, inside)
    tl.store(queries + row * query_stride + places + HALF, high, inside)

    key, inside = source + (num_heads * GROUP + head) * SIZE + lanes, lanes < HALF
    low, high = _rotate(key, inside, angles, key_gains, eps, offset, HALF)
    value = key + num_heads * SIZE
    first, second = tl.load(value, inside, 0.0), tl.load(value + HALF, inside, 0.0)
    # A masked value is multiplied by zero, perhaps for the block's next owner, so only finite ones are
    # stored. Keys are masked by selection, so the NaN can be left there instead.
    finite = (tl.abs(first) < LARGEST_VALUE) & (tl.abs(second) < LARGEST_VALUE)
    target = pool + (slot // BLOCK_SIZE).to(tl.int64) * block_stride
    target = target + (2 * head * BLOCK_SIZE + slot % BLOCK_SIZE) * SIZE + lanes
    inside = lanes < tl.where(slot >= 0, HALF, 0)
    tl.store(target, tl.where(finite, low, float("nan")), inside)
    tl.store(target + HALF, high, inside)
    tl.store(target + BLOCK_SIZE * SIZE, tl.where(finite, first, 0.0), inside)
    tl.store(target + BLOCK_SIZE * SIZE + HALF, tl.where(finite, second, 0.0), inside)


@triton.jit
def _empty(ROWS: tl.constexpr, LANES: tl.constexpr) -> tuple[Block, Block, Block]:
    """For each row: its highest score, the sum of its weights, and its weighted values."""
    return (
        tl.full((ROWS,), NO_PEAK, tl.float32),
        tl.zeros((ROWS,), tl.float32),
        tl.zeros((ROWS, LANES), tl.float32),
    )


@triton.jit
def _merge(
    peak: Block, mass: Block, total: Block, part_peak: Block, part_mass: Block, part: Block
) -> tuple[Block, Block, Block]:
    """Merging with an empty state gives the other one exactly."""
    highest = tl.maximum(peak, part_peak)
    keep, add = tl.exp2(peak - highest), tl.exp2(part_peak - highest)
    return highest, tl.fma(mass, keep, part_mass * add), tl.fma(total, keep[:, None], part * add[:, None])


@triton.jit
def _attend_span(
    query: Block,
    positions: Block,
    start: Scalar,
    end: Scalar,
    table: Pointer,
    pool: Pointer,
    block_stride: int,
    scale: float,
    window: int,
    SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    KEYS: tl.constexpr,
) -> tuple[Block, Block, Block]:
    """Keys that a row cannot see change none of its bits, so `start` and `end` may be loose."""
    peak, _, total = _empty(query.shape[0], query.shape[1])
    # The weights are summed by a product with ones, in key order. The order of `tl.sum` depends on the tile.
    ones, masses = (
        tl.full((KEYS, 16), 1, tl.float32).to(query.dtype),
        tl.zeros((query.shape[0], 16), tl.float32),
    )
    lanes = tl.arange(0, query.shape[1])[None, :]
    for first in range(start // KEYS * KEYS, end, KEYS):
        keys = first + tl.arange(0, KEYS)
        # A block that the window has passed is gone, and any other will do in its place.
        blocks = tl.maximum(tl.load(table + keys // BLOCK_SIZE, keys < end, 0), 0).to(tl.int64)
        places = pool + (blocks * block_stride + keys % BLOCK_SIZE * SIZE)[:, None] + lanes
        wanted = (keys < end)[:, None] & (lanes < SIZE)
        scores = dot(query, tl.load(places, wanted, 0.0).T, tl.zeros((query.shape[0], KEYS), tl.float32))
        # Unsigned, so that one comparison also hides the keys that lie ahead.
        distances = (positions[:, None] - keys[None, :]).to(tl.uint32)
        scores = tl.where(distances < tl.cast(window, tl.uint32), scores * scale, MINUS_INFINITY)
        highest = tl.maximum(peak, tl.max(scores, 1))
        decay, weights = tl.exp2(peak - highest)[:, None], tl.exp2(scores - highest[:, None]).to(query.dtype)
        peak, masses = highest, dot(weights, ones, masses * decay)
        total = dot(weights, tl.load(places + BLOCK_SIZE * SIZE, wanted, 0.0), total * decay)
    # All 16 columns are equal. The minimum would drop a NaN, but `total` has it too.
    return peak, tl.min(masses, 1), total


@triton.jit(do_not_specialize=["group", "window"])
def attend(
    step: Pointer,
    queries: Pointer,
    out: Pointer,
    stride: int,
    parts: Pointer,
    pool: Pointer,
    block_stride: int,
    group: int,
    scale: float,
    window: int,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
    KEYS: tl.constexpr,
    IS_PREFILL: tl.constexpr,
) -> None:
    """Run the step's decode tasks or its prefill tasks, which follow them.

    The query heads of one KV head are stacked as rows. `scale` is for powers of two.
    """
    head, num_heads = tl.program_id(0), tl.num_programs(0) * GROUP
    tokens, heads = tl.arange(0, ROWS) // GROUP, head * GROUP + tl.arange(0, ROWS) % GROUP
    lanes, ints = tl.arange(0, LANES)[None, :], ints_at(step, "ints")
    pool += 2 * head * BLOCK_SIZE * SIZE
    await_inputs()
    first_task, end_task = 0, field(step, STEP, "num_decode_tasks")
    if IS_PREFILL:
        first_task, end_task = end_task, field(step, STEP, "num_tasks")
    for index in range(first_task + tl.program_id(1), end_task, tl.num_programs(1)):
        task = record_at(step, "tasks", TASK, index)
        count, position = field(task, TASK, "count"), field(task, TASK, "position")
        table = ints + tl.load(ints + field(task, TASK, "tables") + group)
        places = ((field(task, TASK, "row").to(tl.int64) + tokens) * stride + heads * SIZE)[:, None] + lanes
        inside = (tokens < count)[:, None] & (lanes < SIZE)
        query, oldest = tl.load(queries + places, inside, 0.0), tl.maximum(position - window + 1, 0)

        peak, mass, total = _empty(ROWS, LANES)
        first_span = tl.maximum(field(task, TASK, "first_span"), oldest // SPAN)
        for span in range(first_span, field(task, TASK, "end_span")):
            start, end = tl.maximum(span * SPAN, oldest), tl.minimum((span + 1) * SPAN, position + count)
            part_peak, part_mass, part = _attend_span(
                query, position + tokens, start, end, table, pool, block_stride, scale, window,
                SIZE, BLOCK_SIZE, KEYS,
            )  # fmt: skip
            peak, mass, total = _merge(peak, mass, total, part_peak, part_mass, part)

        if field(task, TASK, "part") < 0:
            tl.store(out + places, total * (1.0 / mass)[:, None], inside)
        else:
            targets = _part_of(parts, field(task, TASK, "part") + tokens, heads, num_heads, LANES)
            tl.store(targets[:, None] + lanes, total, inside)
            tl.store(targets + LANES, peak, tokens < count)
            tl.store(targets + LANES + 1, mass, tokens < count)


@triton.jit
def _part_of(parts: Pointer, row: Block, heads: Block, num_heads: Scalar, LANES: tl.constexpr) -> Pointer:
    """The weighted values, then the peak and the sum, padded to whole vectors."""
    return parts + (row * num_heads + heads) * (LANES + 4)


@triton.jit(do_not_specialize=["window"])
def merge_parts(
    step: Pointer,
    out: Pointer,
    stride: int,
    parts: Pointer,
    window: int,
    NUM_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    row, heads = tl.program_id(0), tl.program_id(1) * HEADS + tl.arange(0, HEADS)
    about, lanes = record_at(step, "rows", ROW, row), tl.arange(0, LANES)[None, :]
    first = tl.load(about + word(ROW, "part"), row < field(step, STEP, "num_rows"), -1)
    await_inputs()
    if first >= 0:
        position, inside = field(about, ROW, "position"), (heads < NUM_HEADS)[:, None] & (lanes < SIZE)
        part_stride = field(about, ROW, "part_stride")
        peak, mass, total = _empty(HEADS, LANES)
        for span in tl.range(
            tl.maximum(position - window + 1, 0) // SPAN, position // SPAN + 1, num_stages=4
        ):
            part = _part_of(parts, first + span * part_stride, heads, NUM_HEADS, LANES)
            part_peak = tl.load(part + LANES, heads < NUM_HEADS, 0.0)
            part_mass = tl.load(part + LANES + 1, heads < NUM_HEADS, 1.0)
            values = tl.load(part[:, None] + lanes, inside, 0.0)
            peak, mass, total = _merge(peak, mass, total, part_peak, part_mass, values)
        places = row.to(tl.int64) * stride + heads[:, None] * SIZE + lanes
        tl.store(out + places, total * (1.0 / mass)[:, None], inside)
