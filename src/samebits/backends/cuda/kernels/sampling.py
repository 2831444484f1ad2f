"""From a row of logits to a token and its logprobs. Nothing here has state."""

import triton
import triton.language as tl

from samebits.backends.cuda.kernels.common import (
    MINUS_INFINITY,
    PICK,
    READ,
    STEP,
    Block,
    Pointer,
    Scalar,
    await_inputs,
    field,
    float_field,
    floats_at,
    ints_at,
    record_at,
    wide_field,
    word,
)
from samebits.backends.cuda.kernels.distribution import (
    LOWEST,
    Distribution,
    find_peak,
    first_best,
    list_best,
    load_logits,
    logprob,
    survey,
    truncate,
)
from samebits.core import token_hash
from samebits.core.plan import Report

NOTHING, RAW, PROCESSED = (
    tl.constexpr(mode.value) for mode in (Report.NOTHING, Report.RAW, Report.PROCESSED)
)
HASH_MULTIPLIER, HASH_MASK = tl.constexpr(token_hash.HASH_MULTIPLIER), tl.constexpr(token_hash.HASH_MASK)


@triton.jit
def _absorb(state: Scalar, value: Scalar) -> Scalar:
    """Hash one more value into a 64-bit state, with SplitMix64's mixer."""
    mixed = (state ^ value.to(tl.uint64, bitcast=True)) + 0x9E3779B97F4A7C15
    mixed = (mixed ^ (mixed >> 30)) * 0xBF58476D1CE4E5B9
    mixed = (mixed ^ (mixed >> 27)) * 0x94D049BB133111EB
    return mixed ^ (mixed >> 31)


@triton.jit
def _scramble(bits: Block) -> Block:
    """MurmurHash3's 32-bit mixer."""
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)


@triton.jit
def _gumbel(key: Scalar, tokens: Block) -> Block:
    """-log(-log(1 - u)), for u strictly between 0 and 1: draws that win come from where fp32 is finest."""
    bits = _scramble(_scramble(tokens.to(tl.uint32) ^ key.to(tl.uint32)) + (key >> 32).to(tl.uint32))
    uniform = tl.minimum(tl.fma((bits >> 1).to(tl.float32), 2.0**-31, 2.0**-32), 1 - 2.0**-24)
    rest = 1.0 - uniform
    # The ratio undoes the rounding of `rest`.
    return -tl.log(tl.where(rest == 1.0, uniform, tl.log(rest) * uniform / (rest - 1.0)))


@triton.jit
def _compute_noise_key(step: Pointer, read: Pointer) -> Scalar:
    """Hash the seed, the sample index and the rolling hash of all preceding token ids."""
    prefix_hash = wide_field(read, READ, "prefix_hash")
    if field(read, READ, "fed_token_at") >= 0:
        fed_token = tl.load(ints_at(step, "ints") + field(read, READ, "fed_token_at"))
        prefix_hash = (prefix_hash * HASH_MULTIPLIER + fed_token + 1) & HASH_MASK
        prefix_hash ^= prefix_hash >> 31
    key = _absorb(tl.zeros((), tl.uint64), wide_field(read, READ, "seed"))
    return _absorb(_absorb(key, wide_field(read, READ, "sample")), prefix_hash)


@triton.jit
def _draw(of: Distribution, key: Scalar, SIZE: tl.constexpr, LANES: tl.constexpr) -> Scalar:
    """argmax(scaled logit + Gumbel noise), with ties to the lowest id."""
    peaks, owners = tl.full((LANES,), MINUS_INFINITY, tl.float32), tl.arange(0, LANES)
    for start in range(0, SIZE, LANES):
        tokens = start + tl.arange(0, LANES)
        values = load_logits(of.logits, tokens, SIZE)
        scores = (values - of.peak) * of.scale + _gumbel(key, tokens)
        wins = (values >= of.floor) & (scores > peaks)
        peaks, owners = tl.where(wins, scores, peaks), tl.where(wins, tokens, owners)
    return first_best(peaks, owners, SIZE)[1]


@triton.jit
def _copy(source: Pointer, target: Pointer, SIZE: tl.constexpr, LANES: tl.constexpr) -> None:
    for start in range(0, SIZE, LANES):
        tokens = start + tl.arange(0, LANES)
        tl.store(target + tokens, tl.load(source + tokens, tokens < SIZE), tokens < SIZE)


@triton.jit
def _penalize(
    logits: Pointer, read: Pointer, history: Pointer, counts: Pointer, SIZE: tl.constexpr, LANES: tl.constexpr
) -> None:
    """A token's count is 0 if no penalty sees it, and otherwise one more than the times that count."""
    lanes, end = tl.arange(0, LANES), field(read, READ, "position")
    for start in range(0, SIZE, LANES):
        tl.store(counts + start + lanes, 0, start + lanes < SIZE)
    tl.debug_barrier()
    for start in range(field(read, READ, "repeat_from"), end, LANES):
        tl.store(counts + tl.load(history + start + lanes, start + lanes < end, 0), 1, start + lanes < end)
    tl.debug_barrier()
    for start in range(field(read, READ, "count_from"), end, LANES):
        seen = tl.load(history + start + lanes, start + lanes < end, 0)
        tl.atomic_add(counts + seen, 1, start + lanes < end, sem="relaxed")
    tl.debug_barrier()
    repetition, frequency = float_field(read, READ, "repetition"), float_field(read, READ, "frequency")
    for start in range(0, SIZE, LANES):
        # Past L1, which the atomics have bypassed.
        times = tl.load(counts + start + lanes, start + lanes < SIZE, 0, cache_modifier=".cg") - 1
        values = tl.load(logits + start + lanes, times >= 0, 0.0)
        values = tl.where(values > 0, tl.div_rn(values, repetition), values * repetition)
        values -= tl.where(times > 0, frequency * times + float_field(read, READ, "presence"), 0.0)
        tl.store(logits + start + lanes, values, times >= 0)


@triton.jit
def _is_adjusted(step: Pointer, read: Pointer) -> Scalar:
    is_listed = (field(read, READ, "num_bias") > 0) | (field(read, READ, "num_banned") > 0)
    is_edited = wide_field(step, STEP, "edited") != 0
    return (
        is_listed
        | is_edited
        | (field(read, READ, "history_at") >= 0)
        | (field(read, READ, "allowed_at") >= 0)
    )


@triton.jit
def _adjust(
    step: Pointer, read: Pointer, logits: Pointer, counts: Pointer, SIZE: tl.constexpr, LANES: tl.constexpr
) -> None:
    ints, lanes, num_bias = ints_at(step, "ints"), tl.arange(0, LANES), field(read, READ, "num_bias")
    tl.debug_barrier()
    for start in range(0, num_bias, LANES):
        entries, inside = ints + field(read, READ, "bias_at") + start + lanes, start + lanes < num_bias
        places = logits + tl.load(entries, inside, 0)
        bias = tl.load(entries + num_bias, inside, 0).to(tl.float32, bitcast=True)
        tl.store(places, tl.load(places, inside) + bias, inside)
    if field(read, READ, "history_at") >= 0:
        _penalize(logits, read, ints + field(read, READ, "history_at"), counts, SIZE, LANES)
    tl.debug_barrier()
    for start in range(0, field(read, READ, "num_banned"), LANES):
        inside = start + lanes < field(read, READ, "num_banned")
        banned = tl.load(ints + field(read, READ, "banned_at") + start + lanes, inside, 0)
        tl.store(logits + banned, MINUS_INFINITY, inside)
    if field(read, READ, "allowed_at") >= 0:
        for start in range(0, SIZE, LANES):
            tokens = start + lanes
            words = tl.load(ints + field(read, READ, "allowed_at") + tokens // 32, tokens < SIZE, -1)
            tl.store(logits + tokens, MINUS_INFINITY, (words >> tokens % 32) & 1 == 0)


@triton.jit(do_not_specialize=["first_read"])
def adjust_logits(
    step: Pointer,
    first_read: int,
    logits: Pointer,
    adjusted: Pointer,
    counts: Pointer,
    stride: int,
    SIZE: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Copy out a row that is kept. Apply the bias, the penalties, the bans and the mask to another copy."""
    await_inputs()
    row, index = tl.program_id(0) * stride, first_read + tl.program_id(0)
    if index < field(step, STEP, "num_reads"):
        read = record_at(step, "reads", READ, index)
        if field(read, READ, "kept_row") >= 0:
            kept = floats_at(step, "kept_logits") + wide_field(read, READ, "kept_row") * SIZE
            _copy(logits + row, kept, SIZE, LANES)
        if _is_adjusted(step, read):
            if wide_field(step, STEP, "edited") != 0:
                _copy(floats_at(step, "edited"), adjusted + row, SIZE, LANES)
            else:
                _copy(logits + row, adjusted + row, SIZE, LANES)
            _adjust(step, read, adjusted + row, counts + row, SIZE, LANES)


@triton.jit
def _report(
    of: Distribution,
    processed: Distribution,
    step: Pointer,
    index: Scalar,
    token: Scalar,
    SIZE: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    read, pick = record_at(step, "reads", READ, index), record_at(step, "picks", PICK, index)
    normalizer, rank = survey(of, token, SIZE, LANES)
    tl.store(pick + word(PICK, "logprob"), logprob(of, token, normalizer).to(tl.int32, bitcast=True))
    tl.store(pick + word(PICK, "rank"), rank)
    first, num_top = index * field(step, STEP, "top_width"), field(read, READ, "num_top")
    tokens, logprobs = ints_at(step, "top_tokens") + first, floats_at(step, "top_logprobs") + first
    if num_top > 0:
        tl.store(
            pick + word(PICK, "num_top"), list_best(of, num_top, normalizer, tokens, logprobs, SIZE, LANES)
        )
    if field(read, READ, "num_candidates") > 0:
        ids, scores, wanted = tokens + num_top, logprobs + num_top, field(read, READ, "num_candidates")
        count = list_best(
            processed, wanted, survey(processed, token, SIZE, LANES)[0], ids, scores, SIZE, LANES
        )
        tl.store(pick + word(PICK, "num_candidates"), count)
        tl.debug_barrier()
        for place in range(count):
            candidate, rank = tl.load(ids + place), place + 1
            if _is_adjusted(step, read) & (field(read, READ, "mode") != PROCESSED):
                rank = survey(of, candidate, SIZE, LANES)[1]
            tl.store(ids + count + place, rank)
            tl.store(scores + count + place, logprob(of, candidate, normalizer))


@triton.jit(do_not_specialize=["first_read"])
def pick_token(
    step: Pointer,
    first_read: int,
    logits: Pointer,
    adjusted_offset: int,
    stride: int,
    SIZE: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Draw a token or take the read's target, and score it. Token -1 means unusable logits."""
    await_inputs()
    index = first_read + tl.program_id(0)
    if index < field(step, STEP, "num_reads"):
        read, pick = record_at(step, "reads", READ, index), record_at(step, "picks", PICK, index)
        raw, scale = (
            logits + tl.program_id(0) * stride,
            tl.div_rn(1.0, float_field(read, READ, "temperature")),
        )
        own, mode = raw + tl.where(_is_adjusted(step, read), adjusted_offset, 0), field(read, READ, "mode")
        raw_peak, token = find_peak(raw, SIZE, LANES)
        peak, floor = raw_peak, tl.full((), LOWEST, tl.float32)
        if _is_adjusted(step, read):
            peak, token = find_peak(own, SIZE, LANES)
        if tl.maximum(tl.abs(raw_peak), tl.abs(peak)) < -LOWEST:
            if field(read, READ, "target") >= 0:
                token = field(read, READ, "target")
            else:
                floor = truncate(Distribution(own, peak, scale, floor), read, SIZE, LANES)
                if field(read, READ, "greedy") == 0:
                    key = _compute_noise_key(step, read)
                    token = _draw(Distribution(own, peak, scale, floor), key, SIZE, LANES)
            if mode != NOTHING:
                reported = Distribution(
                    raw + tl.where(_is_adjusted(step, read) & (mode == PROCESSED), adjusted_offset, 0),
                    tl.where(mode == PROCESSED, peak, raw_peak),
                    tl.where(mode == RAW, 1.0, scale),
                    tl.where(mode == PROCESSED, floor, LOWEST),
                )
                _report(reported, Distribution(own, peak, scale, floor), step, index, token, SIZE, LANES)
        else:
            token = -1
        tl.store((pick + word(PICK, "token")).to(tl.pointer_type(tl.int64)), token)
