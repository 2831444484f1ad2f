"""A row of logits as a distribution: its peak, its truncation and its logprobs. One program has one row."""

from collections import namedtuple

import triton
import triton.language as tl

from samebits.backends.cuda.kernels.common import (
    LOG2_E,
    MINUS_INFINITY,
    READ,
    Block,
    Pointer,
    Scalar,
    field,
    float_field,
)

# softmax((logits - peak) * scale) over the logits that reach `floor`.
Distribution = namedtuple("Distribution", "logits peak scale floor")

LOWEST = tl.constexpr(-3.4e38)  # The floor that removes only the banned.
MASS_UNIT = tl.constexpr(2.0**30)  # The peak's mass. Integer sums are exact, so their order does not matter.


@triton.jit
def load_logits(logits: Pointer, tokens: Block, SIZE: tl.constexpr) -> Block:
    return tl.load(logits + tokens, tokens < SIZE, MINUS_INFINITY)


@triton.jit
def first_best(values: Block, tokens: Block, SIZE: tl.constexpr) -> tuple[Scalar, Scalar]:
    best = tl.max(values)
    return best, tl.min(tl.where(values == best, tokens, SIZE))


@triton.jit
def _lane_peaks(logits: Pointer, SIZE: tl.constexpr, LANES: tl.constexpr) -> tuple[Block, Block]:
    """The best of every LANES-th token, for each first one. NaN counts as infinity."""
    peaks, owners = tl.full((LANES,), MINUS_INFINITY, tl.float32), tl.arange(0, LANES)
    for start in range(0, SIZE, LANES):
        tokens = start + tl.arange(0, LANES)
        values = load_logits(logits, tokens, SIZE)
        values = tl.where(values == values, values, float("inf"))
        peaks, owners = tl.maximum(peaks, values), tl.where(values > peaks, tokens, owners)
    return peaks, owners


@triton.jit
def find_peak(logits: Pointer, SIZE: tl.constexpr, LANES: tl.constexpr) -> tuple[Scalar, Scalar]:
    """The largest logit, and the first token that has it."""
    peaks, owners = _lane_peaks(logits, SIZE, LANES)
    return first_best(peaks, owners, SIZE)


@triton.jit
def _relative_mass(of: Distribution, values: Block) -> Block:
    return tl.exp2((values - of.peak) * (of.scale * LOG2_E))


@triton.jit
def _weigh(
    of: Distribution, pivot: Scalar, BY_MASS: tl.constexpr, SIZE: tl.constexpr, LANES: tl.constexpr
) -> tuple[Scalar, Scalar, Scalar]:
    """The weight at or above a pivot, and the logits nearest to it from there and from below."""
    weights = tl.zeros((LANES,), tl.int64)
    above, below = tl.full((LANES,), float("inf"), tl.float32), tl.full((LANES,), MINUS_INFINITY, tl.float32)
    for start in range(0, SIZE, LANES):
        values = load_logits(of.logits, start + tl.arange(0, LANES), SIZE)
        reaches = values >= pivot
        weight = tl.fma(_relative_mass(of, values), MASS_UNIT, 0.5).to(tl.int32) if BY_MASS else 1
        weights += tl.where(reaches, weight, 0)
        above = tl.where(reaches, tl.minimum(above, values), above)
        below = tl.where(reaches, below, tl.maximum(below, values))
    return tl.sum(weights), tl.min(above), tl.max(below)


@triton.jit
def _select(
    of: Distribution, wanted: Scalar, BY_MASS: tl.constexpr, SIZE: tl.constexpr, LANES: tl.constexpr
) -> Scalar:
    """The highest logit with `wanted` tokens, or that share of the mass, at or above it.

    A bisection whose bounds move on to real logits, and so meet after a few passes.
    """
    total, low, _ = _weigh(of, of.floor, BY_MASS, SIZE, LANES)
    needed = (total.to(tl.float64) * wanted.to(tl.float64)).to(tl.int64) if BY_MASS else wanted.to(tl.int64)
    needed, high = tl.minimum(tl.maximum(needed, 1), total), of.peak
    while low < high:
        middle = low * 0.5 + high * 0.5
        reached, above, below = _weigh(of, tl.where(middle > low, middle, high), BY_MASS, SIZE, LANES)
        low, high = tl.where(reached >= needed, above, low), tl.where(reached >= needed, high, below)
    return low


@triton.jit
def truncate(of: Distribution, read: Pointer, SIZE: tl.constexpr, LANES: tl.constexpr) -> Scalar:
    """Return the floor after min-p, top-k and top-p, in that order. A floor keeps ties."""
    floor, min_p = of.floor, float_field(read, READ, "min_p")
    top_k, top_p = field(read, READ, "top_k"), float_field(read, READ, "top_p")
    if min_p > 0:
        floor = tl.maximum(floor, of.peak + tl.log(min_p) / of.scale)
    if top_k > 0:
        floor = _select(Distribution(of.logits, of.peak, of.scale, floor), top_k, False, SIZE, LANES)
    if top_p < 1:
        floor = _select(Distribution(of.logits, of.peak, of.scale, floor), top_p, True, SIZE, LANES)
    return floor


@triton.jit
def survey(of: Distribution, token: Scalar, SIZE: tl.constexpr, LANES: tl.constexpr) -> tuple[Scalar, Scalar]:
    """The log of the total mass, and a token's rank from 1. Of equal logits, the lowest id comes first."""
    logit, masses, ahead = (
        tl.load(of.logits + token),
        tl.zeros((LANES,), tl.float32),
        tl.zeros((LANES,), tl.int32),
    )
    for start in range(0, SIZE, LANES):
        tokens = start + tl.arange(0, LANES)
        values = load_logits(of.logits, tokens, SIZE)
        masses += tl.where(values >= of.floor, _relative_mass(of, values), 0.0)
        ahead += ((values > logit) | ((values == logit) & (tokens < token))).to(tl.int32)
    return tl.log(tl.sum(masses)), tl.sum(ahead) + 1


@triton.jit
def logprob(of: Distribution, token: Scalar, normalizer: Scalar) -> Scalar:
    return (tl.load(of.logits + token) - of.peak) * of.scale - normalizer


@triton.jit
def list_best(
    of: Distribution,
    wanted: Scalar,
    normalizer: Scalar,
    tokens: Pointer,
    logprobs: Pointer,
    SIZE: tl.constexpr,
    LANES: tl.constexpr,
) -> Scalar:
    """Write up to `wanted` candidates in order of rank, and return how many there were.

    After one pass over the row, each takes only a look at the lane that it came from.
    """
    peaks, owners = _lane_peaks(of.logits, SIZE, LANES)
    best, token = first_best(peaks, owners, SIZE)
    count = 0
    while (count < wanted) & (best >= of.floor):
        tl.store(tokens + count, token)
        tl.store(logprobs + count, logprob(of, token, normalizer))
        lane = token % LANES + LANES * tl.arange(0, triton.next_power_of_2(triton.cdiv(SIZE, LANES)))
        values = load_logits(of.logits, lane, SIZE)
        follows = (values < best) | ((values == best) & (lane > token))
        successor, heir = first_best(tl.where(follows, values, MINUS_INFINITY), lane, SIZE)
        peaks, owners = tl.where(owners == token, successor, peaks), tl.where(owners == token, heir, owners)
        best, token = first_best(peaks, owners, SIZE)
        count += 1
    return count
