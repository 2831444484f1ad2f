"""A row of logits as a distribution: its peak, its truncation and its logprobs."""

import math
from collections import namedtuple

from numba import float32

from samebits.backends.cpu.kernels.functions import LOG2_E, exp2, log, maximum
from samebits.backends.cpu.kernels.pointers import Pointer, Record, i32_at
from samebits.backends.cpu.kernels.target import kernel
from samebits.backends.cpu.kernels.vectors import (
    Vector,
    compress,
    count_flags,
    first_lane,
    flag_bits,
    fma,
    lane_max,
    lane_numbers,
    lane_sum,
    load,
    lowest_bit,
    splat,
    splat_int,
    store,
    to_ints,
    where,
    wide_sum,
)
from samebits.backends.cpu.layout import LANES, PANEL

# softmax((logits - peak) * scale) over the logits that reach `floor`. `size` is a whole number of
# panels, padded with minus infinity.
Distribution = namedtuple("Distribution", "logits size peak scale floor")

LOWEST = float32(-3.4e38)  # The floor that removes only the banned.
MASS_UNIT = 2.0**30  # The peak's mass. Integer sums are exact, so their order does not matter.
SUM_BLOCK = 1024


@kernel
def find_peak(logits: Pointer, size: int) -> float:
    """The largest logit, or NaN if any is."""
    peaks, sound = splat(-math.inf), lane_numbers() >= 0
    for start in range(0, size, PANEL):
        a, b = load(logits + start), load(logits + start + LANES)
        c, d = load(logits + start + 2 * LANES), load(logits + start + 3 * LANES)
        peaks = maximum(peaks, maximum(maximum(a, b), maximum(c, d)))
        total = (a + b) + (c + d)
        sound = sound & (total >= -math.inf)
    return lane_max(peaks) if count_flags(sound) == LANES else float32(math.nan)


@kernel
def _relative_mass(of: Distribution, logits: Vector) -> Vector:
    return exp2((logits - of.peak) * float32(of.scale * LOG2_E))


@kernel
def _gather(of: Distribution, by_mass: bool, logits: Pointer, weights: Pointer) -> tuple[int, int]:
    """List the candidates, each with its mass or a weight of 1. Return their number and weight."""
    count = total = 0
    for start in range(0, of.size, LANES):
        values = load(of.logits + start)
        keep = values >= of.floor
        if flag_bits(keep):
            weight = splat_int(1)
            if by_mass:
                weight = to_ints(fma(_relative_mass(of, values), MASS_UNIT, 0.5))
            store(logits + count, compress(keep, values))
            store(weights + count, compress(keep, weight))
            count += count_flags(keep)
            total += wide_sum(where(keep, weight, 0))
    return count, total


@kernel
def _select(logits: Pointer, weights: Pointer, count: int, needed: int) -> float:
    """The highest logit with at least `needed` weight at or above it: a weighted quickselect."""
    while True:
        pivot = logits[count // 2]
        store(logits + count, splat(math.nan))  # Lanes past the end then fail every comparison.
        reached = 0
        for start in range(0, count, LANES):
            reached += wide_sum(where(load(logits + start) >= pivot, load(weights + start), 0))
        kept = above = 0
        for start in range(0, count, LANES):
            values, weight = load(logits + start), load(weights + start)
            keep = values > pivot if reached >= needed else values < pivot
            store(logits + kept, compress(keep, values))
            store(weights + kept, compress(keep, weight))
            kept += count_flags(keep)
            above += wide_sum(where(keep, weight, 0))
        if reached < needed:
            needed -= reached
        elif above < needed:
            return pivot
        count = kept


@kernel
def truncate(of: Distribution, read: Record, scratch: Pointer) -> Distribution:
    """Apply min-p, top-k and top-p, in that order. Each raises the floor, and so keeps ties."""
    floor, weights = of.floor, i32_at(scratch + of.size + LANES)
    if read.min_p > 0:
        floor = max(floor, of.peak + first_lane(log(splat(read.min_p))) / of.scale)
    if read.top_k > 0:
        so_far = Distribution(of.logits, of.size, of.peak, of.scale, floor)
        count, _ = _gather(so_far, False, scratch, weights)
        floor = _select(scratch, weights, count, min(read.top_k, count))
    if read.top_p < 1:
        so_far = Distribution(of.logits, of.size, of.peak, of.scale, floor)
        count, total = _gather(so_far, True, scratch, weights)
        floor = _select(scratch, weights, count, max(1, int(total * read.top_p)))
    return Distribution(of.logits, of.size, of.peak, of.scale, floor)


@kernel
def log_total(of: Distribution) -> float:
    total = splat(0.0)
    for block in range(0, of.size, SUM_BLOCK):
        # Summed in blocks, or the long tail would be rounded away beside the peak.
        subtotal = splat(0.0)
        for start in range(block, min(block + SUM_BLOCK, of.size), LANES):
            values = load(of.logits + start)
            subtotal = subtotal + where(values >= of.floor, _relative_mass(of, values), 0.0)
        total = total + subtotal
    return first_lane(log(splat(lane_sum(total))))


@kernel
def logprob(of: Distribution, token: int, normalizer: float) -> float:
    return (of.logits[token] - of.peak) * of.scale - normalizer


@kernel
def rank(of: Distribution, token: int) -> int:
    """Counted from 1. Of equal logits, the lowest id comes first."""
    logit, ahead = of.logits[token], 0
    for start in range(0, of.size, LANES):
        values = load(of.logits + start)
        tied = (values == logit) & (lane_numbers() < token - start)
        ahead += count_flags((values > logit) | tied)
    return ahead + 1


@kernel
def list_best(of: Distribution, wanted: int, tokens: Pointer) -> int:
    """Write up to `wanted` candidates in order of rank, and return how many there were."""
    count, worst = 0, float32(-math.inf)
    for start in range(0, of.size, LANES):
        values = load(of.logits + start)
        lanes = flag_bits((values > worst) & (values >= of.floor))
        while lanes:
            token = start + lowest_bit(lanes)
            lanes &= lanes - 1
            if of.logits[token] > worst:
                count = min(count + 1, wanted)
                place = count - 1
                while place and of.logits[tokens[place - 1]] < of.logits[token]:
                    tokens[place] = tokens[place - 1]
                    place -= 1
                tokens[place] = token
                if count == wanted:
                    worst = of.logits[tokens[count - 1]]
    return count
