"""Linear layers, whose weights are panels of `[depth][64]` words.

A task is one tile, or one panel if the rows are few.
"""

from samebits.backends.cpu.kernels.functions import activate, ceil_div
from samebits.backends.cpu.kernels.pointers import (
    Pointer,
    Record,
    f32_at,
    i32_at,
    i64_at,
    narrow_at,
    op_at,
    step_at,
)
from samebits.backends.cpu.kernels.quantized import multiply_int8
from samebits.backends.cpu.kernels.squeezed import (
    MEAN_WORD_BYTES,
    TALLEST,
    expand,
    multiply_expanding,
    squeezed_at,
)
from samebits.backends.cpu.kernels.target import BFLOAT16, kernel
from samebits.backends.cpu.kernels.tile import STRIPS, Rows, Strips, multiply
from samebits.backends.cpu.kernels.vectors import load, store
from samebits.backends.cpu.layout import LANES, PANEL, TILE_ROWS, WORD_BYTES, Finish

BAND_TILES = 48  # Each band passes over all the weights, and expands them again.
# With this few tiles the time goes on reading a panel, so two threads must not both read one.
STREAMING_TILES = 3


@kernel
def _shape(num_rows: int) -> tuple[int, int, int]:
    """The number of bands, of tiles in each, and of tasks that those tiles make for each panel."""
    tiles = ceil_div(num_rows, TILE_ROWS)
    bands = ceil_div(tiles, BAND_TILES)
    tiles = ceil_div(tiles, bands)
    return bands, tiles, 1 if tiles <= STREAMING_TILES else tiles


@kernel
def count_tasks(op: Record, num_rows: int) -> int:
    bands, _, tasks = _shape(num_rows)
    return bands * ceil_div(op.width, PANEL) * tasks


@kernel
def first_panel(op: Record, num_rows: int, thread: int, threads: int) -> int:
    """The address of the weights with which a thread's share of `op` starts."""
    task = ceil_div(count_tasks(op, num_rows) * thread, threads)
    panel = task // _shape(num_rows)[2] % ceil_div(op.width, PANEL)
    return op.weights + panel * op.panel_bytes


@kernel
def linear(op: Record, phase: Record, task: int, share: tuple[int, int, int], held: int, scratch: int) -> int:
    thread, threads, end = share
    bands, tiles, tasks = _shape(phase.num_rows)
    panels, visit = ceil_div(op.width, PANEL), task // tasks
    band, panel = visit // panels, visit % panels

    weights = op.weights + panel * op.panel_bytes
    if (visit + 1) * tasks < end:
        upcoming = op.weights + (panel + 1) % panels * op.panel_bytes
    else:
        upcoming = first_panel(op_at(op.upcoming)[0], phase.num_rows, thread, threads)
    first = task % tasks
    for tile in range(first, first + tiles // tasks):
        row = (band * tiles + tile) * phase.num_rows // (bands * tiles)
        height = (band * tiles + tile + 1) * phase.num_rows // (bands * tiles) - row
        ahead = part_of_panel(op, upcoming, tile, tiles, scratch)
        if tiles > STREAMING_TILES and op.kv_to:
            _add_kv(ahead, op, step_at(phase.step)[0], task / (phase.end - phase.start))
        rows = phase.first_row + row, row, height
        held = run_tile(op, (weights, held, tiles), ahead, rows, panel * PANEL, scratch)
    return held


@kernel
def _num_words(op: Record) -> int:
    return op.panel_bytes // WORD_BYTES if op.segments else op.depth


@kernel
def part_of_panel(op: Record, panel: int, tile: int, tiles: int, scratch: int) -> Strips:
    """What one tile prefetches of its thread's next panel.

    Each takes an equal part, so that memory streams evenly beneath the arithmetic, even from one op
    into the next.
    """
    pace = ceil_div(MEAN_WORD_BYTES if BFLOAT16 and not op.segments else WORD_BYTES, tiles)
    table = i64_at(scratch) + 1
    for strip in range(STRIPS):
        table[strip] = panel + tile * _num_words(op) * pace + strip * (pace // STRIPS)
    return Strips(table, 1, 0, 0, pace)


@kernel
def _add_kv(ahead: Strips, op: Record, step: Record, progress: float) -> None:
    """Attention waits for memory, which these tiles leave idle. So they bring its KV into the cache.

    At their pace two of the four streams are enough for the weights. The others read around `progress`.
    """
    place = (op.kv_from + (op.kv_to - op.kv_from) * progress) * step.num_warm
    index, length = int(place), _num_words(op) * ahead.word_bytes
    if index < step.num_warm:
        offset = max(0, min(int((place - index) * step.slot_bytes) - length, step.slot_bytes - 2 * length))
        ahead.table[1] = step.pool + i32_at(step.warm)[index] * step.block_bytes + op.kv_offset + offset
        ahead.table[3] = ahead.table[1] + length


@kernel
def run_tile(
    op: Record,
    weights: tuple[int, int, int],
    ahead: Strips,
    rows: tuple[int, int, int],
    column: int,
    scratch: int,
) -> int:
    """`weights` is a panel, the one that this thread holds expanded, and the number of tiles that use it.

    Return the one that it holds now.
    """
    (panel, held, tiles), (source_row, target_row, height) = weights, rows
    totals, copy = f32_at(scratch) + LANES, scratch + (TILE_ROWS + 1) * WORD_BYTES
    left, out = (
        Rows(narrow_at(op.source) + source_row * op.source_stride, op.source_stride),
        Rows(totals, PANEL),
    )
    if op.segments:
        quantized = Rows(i32_at(op.source) + source_row * op.source_stride, op.source_stride)
        multiply_int8(height, quantized, out, (panel,), ahead, op.segments, op.depth)
    elif BFLOAT16 and held != panel and height <= TALLEST:
        # For a few tiles, expanding again is quicker than a copy. That then all goes to one place.
        held = panel if tiles > STREAMING_TILES else 0
        squeezed = squeezed_at(panel, op.panel_bytes, op.depth, copy, WORD_BYTES if held else 0)
        multiply_expanding(height, left, out, squeezed, ahead, 1, op.depth)
    else:
        if BFLOAT16 and held != panel:
            expand(panel, op.panel_bytes, op.depth, copy)
        held, i64_at(scratch)[0] = panel, copy if BFLOAT16 else panel
        multiply(height, left, out, Strips(i64_at(scratch), 0, 0, 4 * LANES, WORD_BYTES), ahead, 1, op.depth)
    for index in range(height):
        _finish(op, totals + index * PANEL, (target_row + index) * op.target_stride, column)
    return held


@kernel
def _finish(op: Record, totals: Pointer, row_start: int, column: int) -> None:
    bias, finish, activation = f32_at(op.bias) + column, op.finish, op.activation
    if finish == Finish.GATE:
        # The first half of a panel holds gates, and the second half the values that they gate.
        gated = narrow_at(op.target) + row_start + column // 2
        for lane in range(0, PANEL // 2, LANES):
            gate = load(totals + lane) + load(bias + lane)
            value = load(totals + lane + PANEL // 2) + load(bias + lane + PANEL // 2)
            store(gated + lane, activate(gate, activation) * value)
    elif finish == Finish.ACTIVATE:
        activated = narrow_at(op.target) + row_start + column
        for lane in range(0, PANEL, LANES):
            store(activated + lane, activate(load(totals + lane) + load(bias + lane), activation))
    else:
        target = f32_at(op.target) + row_start + column
        for lane in range(0, PANEL, LANES):
            value = load(totals + lane) + load(bias + lane)
            store(target + lane, load(target + lane) + value if finish == Finish.ADD else value)
