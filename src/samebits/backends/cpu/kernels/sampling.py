"""From a row of logits to a token and its logprobs. Nothing here has state."""

import math

from numba import float32, uint64

from samebits.backends.cpu.kernels.distribution import (
    LOWEST,
    Distribution,
    find_peak,
    list_best,
    log_total,
    logprob,
    rank,
    truncate,
)
from samebits.backends.cpu.kernels.functions import LN2, ceil_div, log, minimum
from samebits.backends.cpu.kernels.pointers import Pointer, Record, f32_at, i32_at, pick_at, read_at
from samebits.backends.cpu.kernels.target import kernel
from samebits.backends.cpu.kernels.vectors import (
    Vector,
    bits_of,
    flag_bits,
    fma,
    lane_max,
    lane_numbers,
    load,
    lowest_bit,
    splat,
    splat_int,
    store,
    to_floats,
    where,
)
from samebits.backends.cpu.layout import LANES, PANEL
from samebits.core.plan import Report
from samebits.core.token_hash import HASH_MASK, HASH_MULTIPLIER


@kernel
def _absorb(state: int, value: int) -> int:
    """Hash one more value into a 64-bit state, with SplitMix64's mixer."""
    mixed = (uint64(state) ^ uint64(value)) + uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> uint64(30))) * uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> uint64(27))) * uint64(0x94D049BB133111EB)
    return mixed ^ (mixed >> uint64(31))


@kernel
def _scramble(bits: Vector) -> Vector:
    """MurmurHash3's 32-bit mixer."""
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)


@kernel
def _uniform(key: int, tokens: Vector) -> Vector:
    """Strictly between 0 and 1."""
    bits = _scramble(_scramble(tokens ^ key) + (key >> uint64(32)))
    return minimum(fma(to_floats(bits >> 1), 2.0**-31, 2.0**-32), splat(1 - 2.0**-24))


@kernel
def _gumbel(uniform: Vector) -> Vector:
    """-log(-log(1 - u)): draws that win come from small u, where fp32 is finest."""
    rest = 1.0 - uniform
    # The ratio undoes the rounding of `rest`.
    exponential = where(rest == 1.0, uniform, log(rest) * uniform / (rest - 1.0))
    return 0.0 - log(exponential)


@kernel
def _compute_noise_key(read: Record, step: Record) -> int:
    """Hash the seed, the sample index and the rolling hash of all preceding token ids."""
    prefix_hash = uint64(read.prefix_hash)
    if read.fed_token_at >= 0:
        fed_token = i32_at(step.ints)[read.fed_token_at]
        prefix_hash = (prefix_hash * uint64(HASH_MULTIPLIER) + uint64(fed_token + 1)) & uint64(HASH_MASK)
        prefix_hash ^= prefix_hash >> uint64(31)
    return _absorb(_absorb(_absorb(0, read.seed), read.sample), prefix_hash)


@kernel
def _draw(of: Distribution, read: Record, step: Record) -> int:
    """argmax(scaled logit + Gumbel noise), with ties to the lowest id."""
    key = _compute_noise_key(read, step)
    best, winner = float32(-math.inf), 0
    for start in range(0, of.size, LANES):
        values = load(of.logits + start)
        scaled = where(values >= of.floor, (values - of.peak) * of.scale, -math.inf)
        uniform = _uniform(key, lane_numbers() + start)
        # The noise is below -log(u), which u's exponent bounds. Few lanes need the logarithms.
        bound = fma(to_floats(128 - (bits_of(uniform) >> 23)), LN2, scaled)
        if flag_bits(bound > best):
            scores = scaled + _gumbel(uniform)
            if flag_bits(scores > best):
                best = lane_max(scores)
                winner = start + lowest_bit(flag_bits(scores == best))
    return winner


@kernel
def _first_peak(of: Distribution) -> int:
    start = 0
    while not flag_bits(load(of.logits + start) == of.peak):
        start += LANES
    return start + lowest_bit(flag_bits(load(of.logits + start) == of.peak))


@kernel
def _penalize(logits: Pointer, read: Record, history: Pointer, counts: Pointer) -> None:
    # `counts` is cleared only where the history touches it; -1 then marks a token as done.
    for index in range(read.repeat_from, read.position):
        counts[history[index]] = 0
    for index in range(read.count_from, read.position):
        counts[history[index]] += 1
    for index in range(read.repeat_from, read.position):
        token = history[index]
        if counts[token] >= 0:
            logit = logits[token]
            logit = logit / read.repetition if logit > 0 else logit * read.repetition
            if counts[token]:
                logit -= read.frequency * float32(counts[token]) + read.presence
            logits[token], counts[token] = logit, -1


@kernel
def _copy(source: Pointer, size: int, target: Pointer) -> None:
    for start in range(0, size, LANES):
        store(target + start, load(source + start))


@kernel
def _mask(logits: Pointer, size: int, allowed: Pointer) -> None:
    for start in range(0, size, LANES):
        bits = splat_int(allowed[start // 32] >> start % 32) & (splat_int(1) << lane_numbers())
        store(logits + start, where(bits == 0, -math.inf, load(logits + start)))


@kernel
def _is_adjusted(read: Record, step: Record) -> bool:
    is_listed = read.num_bias > 0 or read.num_banned > 0
    return is_listed or read.history_at >= 0 or read.allowed_at >= 0 or step.edited != 0


@kernel
def _adjust(raw: Distribution, read: Record, step: Record, width: int, logits: Pointer) -> Distribution:
    """Apply the bias, the penalties, the bans and the mask to a copy."""
    _copy(f32_at(step.edited) if step.edited else raw.logits, raw.size, logits)
    ints = i32_at(step.ints)
    biased = ints + read.bias_at
    for index in range(read.num_bias):
        logits[biased[index]] += f32_at(biased + read.num_bias)[index]
    if read.history_at >= 0:
        _penalize(logits, read, ints + read.history_at, i32_at(logits + raw.size))
    for index in range(read.num_banned):
        logits[ints[read.banned_at + index]] = -math.inf
    if read.allowed_at >= 0:
        _mask(logits, width, ints + read.allowed_at)
    return Distribution(logits, raw.size, find_peak(logits, raw.size), raw.scale, raw.floor)


@kernel
def _report(of: Distribution, processed: Distribution, step: Record, index: int) -> None:
    read, pick = read_at(step.reads)[index], pick_at(step.picks)[index]
    normalizer = log_total(of)
    pick.logprob, pick.rank = logprob(of, pick.token, normalizer), rank(of, pick.token)
    tokens = i32_at(step.top_tokens) + index * step.top_width
    logprobs = f32_at(step.top_logprobs) + index * step.top_width
    pick.num_top = list_best(of, read.num_top, tokens) if read.num_top else 0
    for place in range(pick.num_top):
        logprobs[place] = logprob(of, tokens[place], normalizer)
    if read.num_candidates:
        ids, scores = tokens + read.num_top, logprobs + read.num_top
        pick.num_candidates = list_best(processed, read.num_candidates, ids)
        is_reordered = _is_adjusted(read, step) and read.mode != Report.PROCESSED
        own_normalizer = log_total(processed)
        for place in range(pick.num_candidates):
            scores[place] = logprob(processed, ids[place], own_normalizer)
            ids[pick.num_candidates + place] = rank(of, ids[place]) if is_reordered else place + 1
            scores[pick.num_candidates + place] = logprob(of, ids[place], normalizer)


@kernel
def pick_token(op: Record, step: Record, first_row: int, row: int, scratch: int) -> None:
    """Draw a token or take the read's target, and score it. Token -1 means unusable logits."""
    read, pick = read_at(step.reads)[first_row + row], pick_at(step.picks)[first_row + row]
    logits, size = f32_at(op.source) + row * op.source_stride, ceil_div(op.width, PANEL) * PANEL
    for padding in range(op.width, size):
        logits[padding] = -math.inf
    if read.kept_row >= 0:
        _copy(logits, size, f32_at(step.kept_logits) + read.kept_row * size)
    peak = find_peak(logits, size)
    tempered = processed = Distribution(logits, size, peak, float32(1) / read.temperature, LOWEST)
    if _is_adjusted(read, step):
        processed = _adjust(tempered, read, step, op.width, f32_at(scratch))
    if not (LOWEST < peak < math.inf and LOWEST < processed.peak < math.inf):
        pick.token = -1
        return

    pick.token = read.target
    if read.target < 0:
        processed = truncate(processed, read, f32_at(scratch) + size)
        pick.token = _first_peak(processed) if read.greedy else _draw(processed, read, step)
    if read.mode != Report.NOTHING:
        reported = processed if read.mode == Report.PROCESSED else tempered
        if read.mode == Report.RAW:
            reported = Distribution(logits, size, peak, float32(1), LOWEST)
        _report(reported, processed, step, first_row + row)
