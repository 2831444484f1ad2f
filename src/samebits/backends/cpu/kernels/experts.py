"""A mixture of experts, as six phases.

Each row makes its choices. One task sorts the choices by expert, and the rows are copied out in that
order, so that an expert's are a matrix and its weights stream once. Two products follow. Then each row
adds up its own results, best first, so where they were computed cannot show.
"""

import math

from numba import float32

from samebits.backends.cpu.kernels.functions import LOG2_E, ceil_div, exp2
from samebits.backends.cpu.kernels.linear import BAND_TILES, first_panel, part_of_panel, run_tile
from samebits.backends.cpu.kernels.pointers import (
    Pointer,
    Record,
    band_at,
    choice_at,
    f32_at,
    i32_at,
    i64_at,
    narrow_at,
    op_at,
    routing_at,
)
from samebits.backends.cpu.kernels.rows import rows_of_task
from samebits.backends.cpu.kernels.target import PACK, kernel
from samebits.backends.cpu.kernels.vectors import fma, lane_numbers, lane_sum, load, splat, store, where
from samebits.backends.cpu.layout import LANES, PANEL, TILE_ROWS, Kind


@kernel
def _best(scores: Pointer, count: int) -> int:
    best, peak = 0, scores[0]
    for expert in range(1, count):
        if scores[expert] > peak:
            best, peak = expert, scores[expert]
    return best


@kernel
def _write_odds(scores: Pointer, count: int, odds: Pointer) -> float:
    """The numerators of a softmax. Return their sum."""
    peak, sums = scores[_best(scores, count)], splat(0.0)
    for lane in range(0, count, LANES):
        some = where(lane_numbers() < count - lane, exp2((load(scores + lane) - peak) * LOG2_E), 0.0)
        store(odds + lane, some)
        sums = sums + some
    return lane_sum(sums)


@kernel
def choose(op: Record, num_rows: int, task: int, scratch: int) -> None:
    routing, odds = routing_at(op.routing)[0], f32_at(scratch)
    for row in rows_of_task(num_rows, task):
        scores = f32_at(op.source) + row * op.source_stride
        choices = choice_at(routing.choices) + row * routing.num_active
        total, active = _write_odds(scores, routing.num_experts, odds), float32(0)
        for rank in range(routing.num_active):
            expert = _best(scores, routing.num_experts)
            choices[rank].expert, scores[expert] = expert, -math.inf
            active += odds[expert]
        for rank in range(routing.num_active):
            choices[rank].weight = odds[choices[rank].expert] / (active if routing.renormalize else total)


@kernel
def sort_choices(op: Record, num_rows: int, scratch: int) -> None:
    """Give each choice its row in the experts' buffers, and list the bands that those rows make."""
    routing, cursors = routing_at(op.routing)[0], i64_at(scratch)
    choices, num_choices = choice_at(routing.choices), num_rows * routing.num_active
    for expert in range(routing.num_experts):
        cursors[expert] = 0
    for index in range(num_choices):
        cursors[choices[index].expert] += 1
    routing.num_bands = first = 0
    for expert in range(routing.num_experts):
        count, cursors[expert] = cursors[expert], first
        _add_bands(routing, expert, first, count)
        first += count
    for index in range(num_choices):
        choices[index].row = cursors[choices[index].expert]
        cursors[choices[index].expert] += 1


@kernel
def _add_bands(routing: Record, expert: int, first: int, count: int) -> None:
    parts = ceil_div(count, BAND_TILES * TILE_ROWS)
    for part in range(parts):
        band, start = band_at(routing.bands)[routing.num_bands + part], count * part // parts
        band.expert, band.first_row, band.num_rows = (
            expert,
            first + start,
            count * (part + 1) // parts - start,
        )
    routing.num_bands += parts


@kernel
def dispatch(op: Record, num_rows: int, task: int) -> None:
    routing = routing_at(op.routing)[0]
    for row in rows_of_task(num_rows, task):
        source = i32_at(narrow_at(op.source) + row * op.source_stride)
        choices = choice_at(routing.choices) + row * routing.num_active
        for rank in range(routing.num_active):
            target = i32_at(narrow_at(op.target) + choices[rank].row * op.target_stride)
            for word in range(0, ceil_div(op.width, PACK), LANES):
                store(target + word, load(source + word))


@kernel
def count_expert_tasks(op: Record, num_rows: int) -> int:
    """Known before any choice is: one for each panel of each expert that might be used."""
    routing = routing_at(op.routing)[0]
    return min(num_rows * routing.num_active, routing.num_experts) * (op.width // PANEL)


@kernel
def _first_visit(op: Record, num_rows: int, task: int) -> int:
    """A visit is one band and one panel. The tasks share the visits evenly, however many there are."""
    visits = routing_at(op.routing)[0].num_bands * (op.width // PANEL)
    return task * visits // count_expert_tasks(op, num_rows)


@kernel
def _band(op: Record, visit: int) -> Record:
    return band_at(routing_at(op.routing)[0].bands)[visit // (op.width // PANEL)]


@kernel
def _weights(op: Record, visit: int) -> int:
    return i64_at(op.weights)[_band(op, visit).expert] + visit % (op.width // PANEL) * op.panel_bytes


@kernel
def _upcoming_weights(op: Record, num_rows: int, thread: int, threads: int) -> int:
    """Those with which a thread's share of the next product starts."""
    upcoming = op_at(op.upcoming)[0]
    if upcoming.kind == Kind.LINEAR:
        return first_panel(upcoming, num_rows, thread, threads)
    task = count_expert_tasks(upcoming, num_rows) * thread // threads
    return _weights(upcoming, _first_visit(upcoming, num_rows, task))


@kernel
def expert_linear(op: Record, num_rows: int, task: int, share: tuple[int, int, int], scratch: int) -> None:
    thread, threads, end = share
    stop = _first_visit(op, num_rows, task + 1)
    end_of_share = max(stop, _first_visit(op, num_rows, end))
    for visit in range(_first_visit(op, num_rows, task), stop):
        if visit + 1 < end_of_share:
            upcoming = _weights(op, visit + 1)
        else:
            upcoming = _upcoming_weights(op, num_rows, thread, threads)
        band, column = _band(op, visit), visit % (op.width // PANEL) * PANEL
        panel, held, tiles = _weights(op, visit), 0, ceil_div(band.num_rows, TILE_ROWS)
        for tile in range(tiles):
            start, after = tile * band.num_rows // tiles, (tile + 1) * band.num_rows // tiles
            row, ahead = band.first_row + start, part_of_panel(op, upcoming, tile, tiles, scratch)
            held = run_tile(op, (panel, held, tiles), ahead, (row, row, after - start), column, scratch)


@kernel
def combine(op: Record, num_rows: int, task: int) -> None:
    routing = routing_at(op.routing)[0]
    for row in rows_of_task(num_rows, task):
        choices = choice_at(routing.choices) + row * routing.num_active
        target = f32_at(op.target) + row * op.target_stride
        for lane in range(0, op.width, LANES):
            total = splat(0.0)
            for rank in range(routing.num_active):
                result = f32_at(op.source) + choices[rank].row * op.source_stride
                total = fma(load(result + lane), choices[rank].weight, total)
            store(target + lane, load(target + lane) + total)
