"""Ops that move or scale whole rows: block copies, embeddings, KV slots, rotary angles and norms."""

import triton
import triton.language as tl

from samebits.backends.cuda.kernels.common import (
    PICK,
    ROW,
    STEP,
    Block,
    Pointer,
    Scalar,
    await_inputs,
    field,
    ints_at,
    record_at,
)


@triton.jit
def copy_blocks(step: Pointer, pool: Pointer, block_stride: int, LANES: tl.constexpr) -> None:
    await_inputs()
    lanes = tl.program_id(0) * LANES + tl.arange(0, LANES)
    for index in range(field(step, STEP, "num_copies")):
        pair = ints_at(step, "ints") + 2 * index
        values = tl.load(pool + tl.load(pair).to(tl.int64) * block_stride + lanes, lanes < block_stride)
        tl.store(pool + tl.load(pair + 1).to(tl.int64) * block_stride + lanes, values, lanes < block_stride)


@triton.jit
def embed(
    step: Pointer,
    table: Pointer,
    positions: Pointer,
    table_stride: int,
    out: Pointer,
    out_stride: int,
    scale: float,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    await_inputs()
    row, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)
    if row < field(step, STEP, "num_rows"):
        about = record_at(step, "rows", ROW, row)
        place = ints_at(step, "ints") + field(about, ROW, "token")
        token = tl.load(place)
        if token < 0:
            # Drawn by the step before. If that draw failed, this row's result is dropped anyway.
            token = tl.maximum(field(record_at(step, "previous_picks", PICK, -1 - token), PICK, "token"), 0)
            tl.store(place, token)  # For the penalties.
        values = tl.load(table + token.to(tl.int64) * table_stride + lanes, lanes < WIDTH).to(tl.float32)
        values *= scale
        if positions is not None:
            place_row = positions + field(about, ROW, "position").to(tl.int64) * table_stride
            values += tl.load(place_row + lanes, lanes < WIDTH).to(tl.float32)
        tl.store(out + row * out_stride + lanes, values, lanes < WIDTH)


@triton.jit(do_not_specialize=["group"])
def find_slots(step: Pointer, slots: Pointer, group: int, BLOCK_SIZE: tl.constexpr) -> None:
    """Where each row's KV goes, counted in tokens from the start of the pool. Padding gets -1."""
    await_inputs()
    row, slot = tl.program_id(0), -1
    if row < field(step, STEP, "num_rows"):
        about, ints = record_at(step, "rows", ROW, row), ints_at(step, "ints")
        position, table = field(about, ROW, "position"), tl.load(ints + field(about, ROW, "tables") + group)
        slot = tl.load(ints + table + position // BLOCK_SIZE) * BLOCK_SIZE + position % BLOCK_SIZE
    tl.store(slots + row, slot)


@triton.jit
def find_angles(
    step: Pointer, frequencies: Pointer, out: Pointer, stride: int, HALF: tl.constexpr, LANES: tl.constexpr
) -> None:
    """For each row, the cosines and then the sines of its position times each frequency."""
    await_inputs()
    row, lanes = tl.program_id(0), tl.arange(0, LANES)
    if row < field(step, STEP, "num_rows"):
        position = field(record_at(step, "rows", ROW, row), ROW, "position").to(tl.float32)
        # Models are trained with this product rounded to fp32.
        angles = (position * tl.load(frequencies + lanes, lanes < HALF, 0.0)).to(tl.float64)
        tl.store(out + row * stride + lanes, tl.cos(angles).to(tl.float32), lanes < HALF)
        tl.store(out + row * stride + HALF + lanes, tl.sin(angles).to(tl.float32), lanes < HALF)


@triton.jit
def inverse_root(squares: Block, width: tl.constexpr, eps: Scalar) -> Block:
    return 1.0 / tl.sqrt_rn(squares / width + eps)


@triton.jit
def norm(
    x: Pointer,
    out: Pointer,
    stride: int,
    gains: Pointer,
    bias: Pointer,
    eps: float,
    offset: float,
    CENTERED: tl.constexpr,
    ADDS: tl.constexpr,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    lanes = tl.arange(0, LANES)
    inside, row = lanes < WIDTH, tl.program_id(0).to(tl.int64) * stride + lanes
    factors = offset + tl.load(gains + lanes, inside, 0.0)
    await_inputs()
    values = tl.load(x + row, inside, 0.0)
    if CENTERED:
        values = tl.where(inside, values - tl.sum(values) / WIDTH, 0.0)
    values = values * inverse_root(tl.sum(values * values), WIDTH, eps) * factors
    if bias is not None:
        values += tl.load(bias + lanes, inside)
    if ADDS:
        values += tl.load(out + row, inside)
    tl.store(out + row, values, inside)
