"""bf16 weights in 12 bits, with nothing lost. Steps of few rows spend their time reading weights.

A panel starts with a 16-bit base for each word of depth. If the 128 weights of that word lie within 16
powers of two, as 99 in 100 do, the base is their least magnitude, and each keeps only its sign and 11 bits
above that. The four spare bits in each weight of three strips then hold the fourth strip. A base of 0
marks a word that is stored whole, so a panel is valid before it is squeezed too.
"""

from collections import namedtuple
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from samebits.backends.cpu.kernels.functions import maximum, minimum
from samebits.backends.cpu.kernels.pointers import f32_at, i32_at, i64_at, u16_at
from samebits.backends.cpu.kernels.target import I32, I64, REGISTERS, call, kernel
from samebits.backends.cpu.kernels.tile import STRIPS, Columns, Rows, Strips, Tile
from samebits.backends.cpu.kernels.vectors import (
    Vector,
    broadcast,
    constant,
    ints,
    lane_max,
    load,
    splat_int,
    store,
    to_floats,
)
from samebits.backends.cpu.layout import LANES, TILE_ROWS, WORD_BYTES

SPARE_BITS = 0x7800_7800
TURNS = (4, 8, 12)  # Rotated left by these, the three strips' spare bits cover the fourth's.
STRIP_BYTES = 4 * LANES
MEAN_WORD_BYTES = 3 * STRIP_BYTES + 4  # With its base, and a share of the words that are whole.
TALLEST = min(TILE_ROWS, REGISTERS // STRIPS)  # The fourth strip needs the others at hand.

# Each word is also written whole at `copy`, which then moves on by `copy_step` bytes.
Squeezed = namedtuple("Squeezed", "bases words copy copy_step")


class _ExpandingTile(Tile):
    """Expanding takes ports that the products leave idle. With no rows, it only makes the copy."""

    heights = range(TALLEST + 1)

    def emit(self, height: int) -> None:
        self.product(height, [I64(strip) for strip in range(STRIPS)])

    def segment(self, totals: list[list[Any]], strips: list[Any], segment: Any) -> None:
        builder, right = self.builder, Squeezed(*self.right)
        wanted = [self.strip(self.ahead, segment, strip) for strip in strips]
        cursor = cgutils.alloca_once_value(builder, right.words)

        def columns_at(word: Any) -> Columns:
            self.prefetch(wanted, word)
            columns = self._read(cursor, builder.load(builder.gep(right.bases, [word])))
            copies = [
                self.plus(self.plus(right.copy, word, right.copy_step), strip, I64(STRIP_BYTES))
                for strip in strips
            ]
            for column, copy in zip(columns, copies, strict=True):
                builder.store(column, builder.inttoptr(copy, ints.ir.as_pointer()), align=4)
            return self.loader(copies)  # Which costs no load while the registers hold them.

        self.walk(totals, I64(0), columns_at)

    def _read(self, cursor: Any, base: Any) -> list[Any]:
        builder, start = self.builder, self.builder.load(cursor)
        addresses = [builder.add(start, I64(strip * STRIP_BYTES)) for strip in range(STRIPS + 1)]
        stored = [self.load(address) for address in addresses[:3]]
        slots = [cursor, *(cgutils.alloca_once(builder, ints.ir) for _ in range(STRIPS))]

        def keep(*values: Any) -> None:
            for value, slot in zip(values, slots, strict=True):
                builder.store(value, slot)

        with builder.if_else(builder.icmp_unsigned("!=", base, base.type(0)), likely=True) as (usual, whole):
            with usual:
                keep(addresses[3], *self._expand(stored, base))
            with whole:
                keep(addresses[4], *stored, self.load(addresses[3]))
        return [builder.load(slot) for slot in slots[1:]]

    def _expand(self, stored: list[Any], base: Any) -> list[Any]:
        builder, fourth = self.builder, constant(0)
        for words, turn in zip(stored, TURNS, strict=True):
            spare = builder.and_(words, constant(SPARE_BITS))
            fourth = builder.or_(
                fourth, call(builder, "llvm.fshl.v16i32", ints.ir, spare, spare, constant(turn))
            )
        bases = broadcast(builder, builder.mul(builder.zext(base, I32), ir.Constant(I32, 0x1_0001)))
        own = [builder.and_(words, constant(~SPARE_BITS)) for words in stored]
        return [builder.add(words, bases) for words in (*own, fourth)]


multiply_expanding = _ExpandingTile.as_intrinsic()


@kernel
def squeezed_at(panel: int, panel_bytes: int, depth: int, copy: int, copy_step: int) -> Squeezed:
    return Squeezed(u16_at(panel), panel + panel_bytes - depth * WORD_BYTES, copy, copy_step)


@kernel
def expand(panel: int, panel_bytes: int, depth: int, copy: int) -> None:
    """Write a panel's words whole."""
    source, nothing = squeezed_at(panel, panel_bytes, depth, copy, WORD_BYTES), Rows(f32_at(copy), 0)
    i64_at(copy)[0] = source.words  # The table is read before the first word is written.
    ahead = Strips(i64_at(copy), 0, 2048, MEAN_WORD_BYTES // STRIPS, MEAN_WORD_BYTES)
    multiply_expanding(0, nothing, nothing, source, ahead, 1, depth)


@kernel
def _find_base(strips: tuple[Vector, ...]) -> int:
    least, most = splat_int(0x7FFF), splat_int(0)
    for words in strips:
        even, odd = words & 0x7FFF, (words >> 16) & 0x7FFF
        least, most = minimum(least, minimum(even, odd)), maximum(most, maximum(even, odd))
    base = -int(lane_max(0.0 - to_floats(least)))
    return base if lane_max(to_floats(most)) - base < 2**11 else 0


@kernel
def squeeze(panel: int, panel_bytes: int, depth: int) -> None:
    """In place, from a panel whose words are all whole."""
    bases, words, _, _ = squeezed_at(panel, panel_bytes, depth, 0, 0)
    target = i32_at(words)
    for word in range(depth):
        source = i32_at(words + word * WORD_BYTES)
        strips = load(source), load(source + LANES), load(source + 2 * LANES), load(source + 3 * LANES)
        bases[word] = base = _find_base(strips)
        fourth = strips[3] - base * 0x1_0001
        for strip, turn in enumerate(TURNS):
            spare = ((fourth >> turn) | (fourth << 32 - turn)) & (SPARE_BITS if base else 0)
            store(target + strip * LANES, (strips[strip] - base * 0x1_0001) | spare)
        store(target + 3 * LANES, fourth)  # The next word overwrites it, unless this one is whole.
        target = target + (3 if base else 4) * LANES
