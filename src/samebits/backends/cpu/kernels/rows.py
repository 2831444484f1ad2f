"""Ops that move or scale whole rows: block copies, embeddings, rotary angles, norms and quantizing."""

from numba import float32, float64

from samebits.backends.cpu.kernels.functions import cos_sin
from samebits.backends.cpu.kernels.pointers import (
    Pointer,
    Record,
    f32_at,
    i32_at,
    item_at,
    narrow_at,
    norm_at,
    pick_at,
)
from samebits.backends.cpu.kernels.quantized import quantize
from samebits.backends.cpu.kernels.squeezed import expand
from samebits.backends.cpu.kernels.target import BFLOAT16, PACK, kernel
from samebits.backends.cpu.kernels.vectors import (
    Vector,
    fma,
    lane_numbers,
    lane_sum,
    load,
    splat,
    sqrt,
    store,
    where,
)
from samebits.backends.cpu.layout import LANES, PANEL, Finish

TASK_ROWS = 8


@kernel
def rows_of_task(num_rows: int, task: int) -> range:
    return range(task * TASK_ROWS, min((task + 1) * TASK_ROWS, num_rows))


@kernel
def copy_block(step: Record, task: int) -> None:
    pair = i32_at(step.ints) + 2 * task
    source = i32_at(step.pool + pair[0] * step.block_bytes)
    target = i32_at(step.pool + pair[1] * step.block_bytes)
    for word in range(0, step.block_bytes // 4, LANES):
        store(target + word, load(source + word))


@kernel
def _look_up(op: Record, table: int, index: int, scratch: int) -> Pointer:
    """Read a column of a table that is packed as panels, so that a tied head needs no copy."""
    panel = table + index // PANEL * op.panel_bytes
    if BFLOAT16:
        expand(panel, op.panel_bytes, op.depth, scratch)
    words = i32_at(scratch if BFLOAT16 else panel) + index % PANEL
    for word in range(op.target_stride // PACK):
        i32_at(scratch)[word] = words[word * PANEL] if word < op.depth else 0
    return narrow_at(scratch)


@kernel
def embed(op: Record, step: Record, task: int, scratch: int) -> None:
    item = item_at(step.items)[task]
    tokens = i32_at(step.ints) + item.tokens
    for index in range(item.count):
        if tokens[index] < 0:
            # Drawn by the step before. If that draw failed, this row's result is dropped anyway.
            tokens[index] = max(pick_at(step.previous_picks)[-1 - tokens[index]].token, 0)
        target = f32_at(op.target) + (item.row + index) * op.target_stride
        values = _look_up(op, op.weights, tokens[index], scratch)
        for lane in range(0, op.target_stride, LANES):
            store(target + lane, load(values + lane) * op.scale)
        if op.positions:
            values = _look_up(op, op.positions, item.position + index, scratch)
            for lane in range(0, op.target_stride, LANES):
                store(target + lane, load(target + lane) + load(values + lane))


@kernel
def angles(op: Record, step: Record, task: int) -> None:
    """For each row, the cosines and then the sines of its position times each frequency."""
    item = item_at(step.items)[task]
    for index in range(item.count):
        target = f32_at(op.target) + (item.row + index) * op.target_stride
        for pair in range(op.width):
            # Models are trained with this product rounded to fp32.
            angle = float32(item.position + index) * f32_at(op.weights)[pair]
            target[pair], target[op.width + pair] = cos_sin(float64(angle))


@kernel
def _deviations(source: Pointer, lane: int, width: int, mean: float) -> Vector:
    """Zero past the width, where the next head may start."""
    return where(lane_numbers() < width - lane, load(source + lane) - mean, 0.0)


@kernel
def normalize(norm: Record, source: Pointer, target: Pointer, adds: bool) -> None:
    """Writes whole vectors."""
    width, gains, bias, mean = norm.width, f32_at(norm.gains), f32_at(norm.bias), float32(0)
    if norm.centered:
        sums = splat(0.0)
        for lane in range(0, width, LANES):
            sums = sums + _deviations(source, lane, width, mean)
        mean = lane_sum(sums) / float32(width)
    squares = splat(0.0)
    for lane in range(0, width, LANES):
        deviations = _deviations(source, lane, width, mean)
        squares = fma(deviations, deviations, squares)
    scale = 1.0 / sqrt(splat(lane_sum(squares) / width + norm.eps))
    for lane in range(0, width, LANES):
        value = fma(_deviations(source, lane, width, mean) * scale, load(gains + lane), load(bias + lane))
        store(target + lane, load(target + lane) + value if adds else value)


@kernel
def norm_rows(op: Record, num_rows: int, task: int) -> None:
    norm = norm_at(op.norms)[0]
    for row in rows_of_task(num_rows, task):
        source = f32_at(op.source) + row * op.source_stride
        if op.finish == Finish.ADD:
            normalize(norm, source, f32_at(op.target) + row * op.target_stride, True)
        else:
            normalize(norm, source, narrow_at(op.target) + row * op.target_stride, False)


@kernel
def quantize_rows(op: Record, rows: range, scratch: int) -> None:
    for row in rows:
        source, target = narrow_at(op.source) + row * op.source_stride, op.target + 4 * row * op.target_stride
        quantize(source, op.segments, op.depth, target, scratch)
