"""Pages of KV, and the op that rotates queries and keys and writes to them.

For each layer and head, a page holds keys as `[head_dim / PACK][16 tokens]` words and then values as
`[16 tokens / PACK][head_dim]` words, which is how the tile wants its right operand.
"""

from samebits.backends.cpu.kernels.pointers import (
    Pointer,
    Record,
    f32_at,
    i32_at,
    item_at,
    narrow_at,
    norm_at,
)
from samebits.backends.cpu.kernels.rows import normalize
from samebits.backends.cpu.kernels.target import PACK, kernel
from samebits.backends.cpu.kernels.vectors import count_flags, lane_numbers, load, store, where
from samebits.backends.cpu.layout import LANES, PAGE

LARGEST_VALUE = 3e38  # Still finite once rounded to bf16.
NAN_WORD = 0x7FC00000
QUERY_NORM, KEY_NORM = 0, 1


@kernel
def half_page_bytes(op: Record) -> int:
    return 4 * PAGE * op.head_dim // PACK


@kernel
def page_at(op: Record, step: Record, item: Record, head: int, position: int) -> int:
    """The address of the page that holds a position."""
    ints = i32_at(step.ints)
    block = ints[ints[item.tables + op.table] + (position >> step.block_shift)]
    in_block = position & ((1 << step.block_shift) - 1)
    page = ((head << step.block_shift) + in_block) // PAGE
    return step.pool + block * step.block_bytes + op.kv_offset + 2 * page * half_page_bytes(op)


@kernel
def queries_at(op: Record, step: Record, head: int, row: int) -> Pointer:
    return narrow_at(op.queries) + (head * step.num_rows + row) * op.group * op.head_dim


@kernel
def store_some(target: Pointer, source: Pointer, count: int) -> None:
    """Narrow `count` values, and write no further: the next ones belong to another task."""
    whole = count - count % LANES
    for lane in range(0, whole, LANES):
        store(target + lane, load(source + lane))
    if whole < count:
        store(narrow_at(source), load(source + whole))
        for index in range(whole, count):
            target[index] = narrow_at(source)[index - whole]


@kernel
def _rotate(source: Pointer, cosines: Pointer, half: int, target: Pointer) -> None:
    # The second loop overwrites what the first wrote past its half.
    sines = cosines + half
    for lane in range(0, half, LANES):
        low, high = load(source + lane), load(source + half + lane)
        store(target + lane, low * load(cosines + lane) - high * load(sines + lane))
    for lane in range(0, half, LANES):
        low, high = load(source + lane), load(source + half + lane)
        store(target + half + lane, high * load(cosines + lane) + low * load(sines + lane))


@kernel
def _normed(op: Record, which: int, source: Pointer, scratch: int) -> Pointer:
    """A head after its norm, if it has one. That leaves room at the start of scratch to rotate it."""
    if not op.norms:
        return source
    target = f32_at(scratch) + op.head_dim + LANES
    normalize(norm_at(op.norms)[which], source, target, False)
    return target


@kernel
def store_kv(op: Record, step: Record, task: int, scratch: int) -> None:
    """Rotate queries and keys, and write keys and values to the pool."""
    item, head, size = item_at(step.items)[task // op.kv_heads], task % op.kv_heads, op.head_dim
    for index in range(item.count):
        row, slot = item.row + index, (item.position + index) % PAGE
        source = f32_at(op.source) + row * op.source_stride
        cosines = f32_at(op.angles) + row * size
        for member in range(op.group):
            query = _normed(op, QUERY_NORM, source + (head * op.group + member) * size, scratch)
            _rotate(query, cosines, size // 2, f32_at(scratch))
            store_some(queries_at(op, step, head, row) + member * size, f32_at(scratch), size)

        page = page_at(op, step, item, head, item.position + index)
        key = source + (op.kv_heads * op.group + head) * size
        _rotate(_normed(op, KEY_NORM, key, scratch), cosines, size // 2, narrow_at(scratch))
        for word in range(size // PACK):
            i32_at(page)[word * PAGE + slot] = i32_at(scratch)[word]

        if not _store_values(key + op.kv_heads * size, size, page + half_page_bytes(op), slot, scratch):
            i32_at(page)[slot] = NAN_WORD


@kernel
def _store_values(source: Pointer, size: int, address: int, slot: int, scratch: int) -> bool:
    """Return whether all were finite.

    A masked value is multiplied by zero, perhaps for the block's next owner, so only finite ones
    are stored. Keys are masked by selection, so the caller can leave the NaN there instead.
    """
    num_broken = 0
    for lane in range(0, size, LANES):
        value = where(lane_numbers() < size - lane, load(source + lane), 0.0)
        finite = (value > -LARGEST_VALUE) & (value < LARGEST_VALUE)
        store(narrow_at(scratch) + lane, where(finite, value, 0.0))
        num_broken += LANES - count_flags(finite)
    target = narrow_at(address) + slot // PACK * PACK * size + slot % PACK
    for column in range(size):
        target[column * PACK] = narrow_at(scratch)[column]
    return num_broken == 0
