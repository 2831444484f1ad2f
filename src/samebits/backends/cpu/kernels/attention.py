"""Paged attention. Prefill and decode are the same code, and both read KV back from the pool.

A task is one item and one KV head, with the query heads of that group stacked as rows. It walks the spans
of keys and merges them in order. A step of few rows gives each span a task of its own instead, and merges
them in a phase that follows, with the same bits.
"""

import math

from numba import float32

from samebits.backends.cpu.kernels.functions import LOG2_E, ceil_div, exp2, maximum, narrow_exp2
from samebits.backends.cpu.kernels.pages import half_page_bytes, page_at, queries_at, store_some
from samebits.backends.cpu.kernels.pointers import (
    Pointer,
    Record,
    f32_at,
    i64_at,
    item_at,
    narrow_at,
)
from samebits.backends.cpu.kernels.target import PACK, kernel
from samebits.backends.cpu.kernels.tile import STRIPS, Rows, Strips, multiply
from samebits.backends.cpu.kernels.vectors import (
    first_lane,
    fma,
    lane_max,
    lane_numbers,
    lane_sum,
    load,
    splat,
    store,
    where,
)
from samebits.backends.cpu.layout import LANES, PAGE, PANEL, SPAN, TILE_ROWS


@kernel
def _first_key(op: Record, item: Record) -> int:
    """The start of the first page that an item reads. Blocks before it may be gone."""
    return max(0, item.position - op.window + 1) // PAGE * PAGE


@kernel
def _span_end(key: int) -> int:
    return (key // SPAN + 1) * SPAN


@kernel
def _list_pages(op: Record, step: Record, task: int, first_key: int, table: Pointer) -> int:
    """List a span's keys, its values, then the keys read next. Return where the values start.

    That is the order of reading, so the tile can prefetch by looking four entries on.
    """
    item, head = item_at(step.items)[task // op.kv_heads], task % op.kv_heads
    last = item.position + item.count - 1
    pages = (min(last, _span_end(first_key) - 1) - first_key) // PAGE + 1
    key_entries = ceil_div(pages, STRIPS) * STRIPS
    for index in range(key_entries):
        table[index] = page_at(op, step, item, head, min(first_key + index * PAGE, last))
        table[key_entries + index] = table[index] + half_page_bytes(op)

    next_key = _span_end(first_key)
    if next_key > last and task + 1 < step.num_items * op.kv_heads:
        item, head = item_at(step.items)[(task + 1) // op.kv_heads], (task + 1) % op.kv_heads
        next_key, last = _first_key(op, item), item.position
    for index in range(STRIPS):
        position = min(next_key + index * PAGE, last)
        table[key_entries + pages + index] = page_at(op, step, item, head, position)
    return key_entries


@kernel
def _soften(scores: Pointer, keys: tuple[int, int, int], scale: float, out: Pointer) -> tuple[float, float]:
    """Write exp(score - peak) for the keys in sight, and zero for the rest. Return peak and sum."""
    passed, seen, padded = keys
    for key in range(passed):
        scores[key] = -math.inf
    last = (seen - 1) // LANES * LANES
    peaks = where(lane_numbers() < seen - last, load(scores + last), -math.inf)
    store(scores + last, peaks)
    for lane in range(0, last, LANES):
        peaks = maximum(load(scores + lane), peaks)
    peak, sums = lane_max(peaks), splat(0.0)
    for lane in range(0, seen, LANES):
        weights = narrow_exp2((load(scores + lane) - peak) * scale)
        store(out + lane, weights)
        sums = sums + weights
    for lane in range(last + LANES, padded, LANES):
        store(out + lane, splat(0.0))
    return peak, lane_sum(sums)


@kernel
def _merge(state: Pointer, part: Pointer, width: int, scale: float) -> None:
    """Fold one span into a row's state. Both hold `width` weighted values, the peak and the sum."""
    decay = first_lane(exp2(splat(-abs(state[width] - part[width]) * scale)))
    keep, add = (decay, float32(1)) if part[width] > state[width] else (float32(1), decay)
    for lane in range(0, width, LANES):
        store(state + lane, fma(load(state + lane), keep, load(part + lane) * add))
    state[width] = max(state[width], part[width])
    state[width + 1] = state[width + 1] * keep + part[width + 1] * add


@kernel
def _score_keys(op: Record, height: int, queries: Pointer, table: Pointer, seen: int, out: Pointer) -> None:
    for key in range(0, seen, PANEL):
        pages = Strips(table + key // PAGE, 1, 0, 0, 4 * PAGE)
        ahead = Strips(pages.table + STRIPS, 1, 0, 0, 4 * PAGE)
        left = Rows(queries, op.head_dim)
        multiply(height, left, Rows(out + key, SPAN), pages, ahead, 1, op.head_dim // PACK)


@kernel
def _weigh_values(op: Record, height: int, weights: Pointer, table: Pointer, seen: int, out: Rows) -> None:
    for column in range(0, op.head_dim, PANEL):
        pages = Strips(table, 0, 4 * column, 4 * LANES, 4 * op.head_dim)
        ahead = Strips(table + STRIPS, 0, 4 * column, 4 * LANES, 4 * op.head_dim)
        target = Rows(out.start + column, out.stride)
        multiply(height, Rows(weights, SPAN), target, pages, ahead, ceil_div(seen, PAGE), PAGE // PACK)


@kernel
def _width(op: Record) -> int:
    return ceil_div(op.head_dim, PANEL) * PANEL


@kernel
def _own_states(op: Record, scratch: int) -> Rows:
    stride = _width(op) + LANES
    return Rows(f32_at(scratch) + (1 + 2 * TILE_ROWS) * SPAN + TILE_ROWS * stride, stride)


@kernel
def _shared_states(op: Record, step: Record, task: int, span: int) -> Rows:
    item, head, stride = item_at(step.items)[task // op.kv_heads], task % op.kv_heads, _width(op) + LANES
    row = (span * op.kv_heads + head) * step.num_rows + item.row
    return Rows(f32_at(op.parts) + row * op.group * stride, stride)


@kernel
def _clear(states: Rows, num_rows: int, width: int) -> None:
    for row in range(num_rows):
        for lane in range(0, states.stride, LANES):
            store(states.start + row * states.stride + lane, splat(0.0))
        states.start[row * states.stride + width] = -math.inf


@kernel
def _attend_span(op: Record, step: Record, task: int, first_key: int, states: Rows, scratch: int) -> None:
    item, head = item_at(step.items)[task // op.kv_heads], task % op.kv_heads
    width, stride, scale = _width(op), states.stride, float32(op.scale * LOG2_E)
    table, scores = i64_at(scratch), f32_at(scratch) + SPAN
    weights, parts = narrow_at(scores + TILE_ROWS * SPAN), scores + 2 * TILE_ROWS * SPAN
    values = table + _list_pages(op, step, task, first_key, table)
    # Counted from `first_key`: the end of the span, and of the keys that the first token sees.
    length, visible = _span_end(first_key) - first_key, item.position + 1 - first_key
    end = min(item.count, length + op.window - visible) * op.group
    for first in range(max(0, 1 - visible) * op.group, end, TILE_ROWS):
        height = min(TILE_ROWS, end - first)
        most = min(visible + (first + height - 1) // op.group, length)
        queries = queries_at(op, step, head, item.row) + first * op.head_dim
        _score_keys(op, height, queries, table, most, scores)
        for row in range(height):
            seen, part = visible + (first + row) // op.group, parts + row * stride
            keys = (seen - op.window, min(seen, length), most)
            part[width], part[width + 1] = _soften(scores + row * SPAN, keys, scale, weights + row * SPAN)
        _weigh_values(op, height, weights, values, most, Rows(parts, stride))
        for row in range(height):
            _merge(states.start + (first + row) * stride, parts + row * stride, width, scale)


@kernel
def attend(op: Record, step: Record, task: int, scratch: int) -> None:
    task, span = task // step.num_spans, task % step.num_spans
    item, is_split = item_at(step.items)[task // op.kv_heads], step.num_spans > 1
    states = _shared_states(op, step, task, span) if is_split else _own_states(op, scratch)
    first_key, end = max(_first_key(op, item), span * SPAN), item.position + item.count
    _clear(states, item.count * op.group, _width(op))
    while first_key < (min(end, (span + 1) * SPAN) if is_split else end):
        _attend_span(op, step, task, first_key, states, scratch)
        first_key = _span_end(first_key)
    if not is_split:
        _write_rows(op, item, task % op.kv_heads, states)


@kernel
def merge_spans(op: Record, step: Record, task: int) -> None:
    item, states, width = (
        item_at(step.items)[task // op.kv_heads],
        _shared_states(op, step, task, 0),
        _width(op),
    )
    for span in range(1, step.num_spans):
        parts = _shared_states(op, step, task, span).start
        for at in range(0, item.count * op.group * states.stride, states.stride):
            if parts[at + width + 1] != 0:  # The row has seen a key there.
                _merge(states.start + at, parts + at, width, float32(op.scale * LOG2_E))
    _write_rows(op, item, task % op.kv_heads, states)


@kernel
def _write_rows(op: Record, item: Record, head: int, states: Rows) -> None:
    width = _width(op)
    for index in range(item.count):
        target = narrow_at(op.target) + (item.row + index) * op.target_stride
        for member in range(op.group):
            state = states.start + (index * op.group + member) * states.stride
            inverse = float32(1) / state[width + 1]
            for lane in range(0, width, LANES):
                store(state + lane, load(state + lane) * inverse)
            store_some(target + (head * op.group + member) * op.head_dim, state, op.head_dim)
