"""Routing for a mixture of experts. A pair is a row and one of its experts.

Pairs are sorted by expert, so the experts' products are `linear` over runs of rows.
"""

import triton
import triton.language as tl

from samebits.backends.cuda.kernels.common import LOG2_E, STEP, Pointer, await_inputs, field


@triton.jit(do_not_specialize=["first_row"])
def route(
    step: Pointer,
    first_row: int,
    logits: Pointer,
    stride: int,
    choices: Pointer,
    shares: Pointer,
    LIVE: tl.constexpr,
    NUM_EXPERTS: tl.constexpr,
    NUM_ACTIVE: tl.constexpr,
    RENORMALIZE: tl.constexpr,
) -> None:
    """Rows from the step's count `LIVE` on are padding, and go to an expert past the last."""
    await_inputs()
    row, experts = tl.program_id(0), tl.arange(0, triton.next_power_of_2(NUM_EXPERTS))
    values = tl.load(logits + row * stride + experts, experts < NUM_EXPERTS, float("-inf"))
    masses = tl.exp2((values - tl.max(values)) * LOG2_E)
    values = tl.where(values == values, values, float("-inf"))  # NaN stays in the masses, and picks any.
    ranks = tl.full(experts.shape, NUM_ACTIVE, tl.int32)
    for rank in range(NUM_ACTIVE):
        unranked = ranks == NUM_ACTIVE
        best = tl.max(tl.where(unranked, values, float("-inf")))
        first = tl.min(tl.where(unranked & (values == best), experts, NUM_EXPERTS))
        ranks = tl.where(experts == first, rank, ranks)
    active = ranks < NUM_ACTIVE
    total = tl.sum(masses * active if RENORMALIZE else masses)
    is_live = first_row + row < field(step, STEP, LIVE)
    tl.store(choices + row * NUM_ACTIVE + ranks, tl.where(is_live, experts, NUM_EXPERTS), active)
    tl.store(shares + row * NUM_ACTIVE + ranks, masses / total, active)


@triton.jit(do_not_specialize=["num_pairs"])
def count_pairs(
    choices: Pointer, num_pairs: int, places: Pointer, counts: Pointer, LANES: tl.constexpr
) -> None:
    """Count one expert's pairs, and give each its place among them."""
    await_inputs()
    expert, count = tl.program_id(0), 0
    for first in range(0, num_pairs, LANES):
        pairs = first + tl.arange(0, LANES)
        own = (tl.load(choices + pairs, pairs < num_pairs, -1) == expert).to(tl.int32)
        tl.store(places + pairs, count + tl.cumsum(own) - 1, own != 0)
        count += tl.sum(own)
    tl.store(counts + expert, count)


@triton.jit(do_not_specialize=["tile_rows"])
def gather_pairs(
    x: Pointer,
    out: Pointer,
    stride: int,
    choices: Pointer,
    places: Pointer,
    sorted_rows: Pointer,
    counts: Pointer,
    tiles: Pointer,
    tile_rows: int,
    NUM_EXPERTS: tl.constexpr,
    NUM_ACTIVE: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Copy a pair's row to its place in order of experts. Program i also describes tile i of those rows.

    A tile is its first row, the end of its expert's rows, and that expert. Spare tiles are empty.
    """
    await_inputs()
    pair, experts = tl.program_id(0), tl.arange(0, triton.next_power_of_2(NUM_EXPERTS))
    sizes = tl.load(counts + experts, experts < NUM_EXPERTS, 0)
    num_tiles, ends = tl.cdiv(sizes, tile_rows), tl.cumsum(sizes)
    within = pair - (tl.cumsum(num_tiles) - num_tiles)
    owner = (within >= 0) & (within < num_tiles)
    tl.store(tiles + 3 * pair, tl.sum(tl.where(owner, ends - sizes + within * tile_rows, 0)))
    tl.store(tiles + 3 * pair + 1, tl.sum(tl.where(owner, ends, 0)))
    tl.store(tiles + 3 * pair + 2, tl.sum(tl.where(owner, experts, 0)))

    expert, lanes, place = tl.load(choices + pair), tl.arange(0, LANES), 0
    if expert < NUM_EXPERTS:
        place = tl.sum(tl.where(experts < expert, sizes, 0)) + tl.load(places + pair)
        values = tl.load(x + (pair // NUM_ACTIVE).to(tl.int64) * stride + lanes, lanes < stride)
        tl.store(out + place.to(tl.int64) * stride + lanes, values, lanes < stride)
    tl.store(sorted_rows + pair, place)


@triton.jit
def add_pairs(
    outputs: Pointer,
    residual: Pointer,
    stride: int,
    sorted_rows: Pointer,
    shares: Pointer,
    NUM_ACTIVE: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    await_inputs()
    row, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)
    total = tl.zeros((LANES,), tl.float32)
    for rank in tl.static_range(NUM_ACTIVE):
        place = tl.load(sorted_rows + row * NUM_ACTIVE + rank).to(tl.int64)
        values = tl.load(outputs + place * stride + lanes, lanes < stride)
        total = tl.fma(values, tl.load(shares + row * NUM_ACTIVE + rank), total)
    places = residual + row * stride + lanes
    tl.store(places, tl.load(places, lanes < stride) + total, lanes < stride)
