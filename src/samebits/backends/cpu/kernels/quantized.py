"""Products in int8. Weights and activations are quantized alike, each row on its own.

A row is first rotated, 64 values at a time, by a Hadamard transform. That keeps every dot product, and
spreads an outlier over its neighbours instead of letting it set their scale. Each segment of the row then
gets a scale, and is stored as a correction, that scale and its bytes. Within a segment the sums are in
integers, so every CPU gets the same ones.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import float32
from numba.core import cgutils

from samebits.backends.cpu.kernels.functions import maximum, minimum
from samebits.backends.cpu.kernels.pointers import Pointer, f32_at, i32_at
from samebits.backends.cpu.kernels.target import HAS_VNNI, I32, I64, call, kernel
from samebits.backends.cpu.kernels.tile import Columns, Pass, Tile
from samebits.backends.cpu.kernels.vectors import (
    Vector,
    bits_of,
    floats,
    fma,
    from_bits,
    hadamard,
    ints,
    lane_max,
    lane_numbers,
    load,
    splat_int,
    store,
    wide_sum,
)
from samebits.backends.cpu.layout import LANES, SEGMENT_HEADER, WORD_BYTES

FLIPS = (0x3A6C, 0xD14B, 0x85F2, 0x6E39)  # Signs, or values that are all alike would become one outlier.
ROUNDER = 1.5 * 2**23  # Adding it rounds to an integer, left in the low bits.
ROUNDER_BITS = 0x4B40_0000
INFINITY_BITS = 0x7F80_0000
_HALVES, _WIDE = (ir.VectorType(ir.IntType(bits), 2 * LANES) for bits in (16, 32))


class _Int8Tile(Tile):
    """`right` is the address of a panel. Each of its segments is a word of scales and then its bytes.

    Those are stored plus 128, since the instruction wants one side unsigned. A total starts from the
    row's correction, which takes that off again.
    """

    def product(self, height: int, strips: list[Any]) -> None:
        builder = self.builder
        for row in range(height):
            for strip in strips:
                builder.store(floats.ir(None), self.output(row, strip), align=4)
        with cgutils.for_range(builder, self.segments) as segment:
            self._add_segment(height, strips, segment.index)

    def _add_segment(self, height: int, strips: list[Any], segment: Any) -> None:
        builder, header = (
            self.builder,
            self.builder.mul(segment, self.builder.add(self.depth, I64(SEGMENT_HEADER))),
        )
        rows = [builder.gep(self.left_words(row), [header]) for row in range(height)]
        sources = [self.plus(self.right[0], strip, I64(4 * LANES)) for strip in strips]
        wanted = [self.strip(self.ahead, I64(0), strip) for strip in strips]

        def columns_at(word: Any) -> Columns:
            word = self.plus(builder.add(word, I64(1)), segment, builder.add(self.depth, I64(1)))
            self.prefetch(wanted, word)
            return self.loader([self.plus(source, word, I64(WORD_BYTES)) for source in sources])

        totals = self.registers([self.spread(row, I64(0)) for row in rows], strips)
        self.walk(totals, builder.add(header, I64(SEGMENT_HEADER)), columns_at)
        scales = columns_at(I64(-1))()
        for row, slots in enumerate(totals):
            own = builder.bitcast(self.spread(rows[row], I64(1)), floats.ir)
            for strip, slot, scale in zip(strips, slots, scales, strict=True):
                total, target = builder.sitofp(builder.load(slot), floats.ir), self.output(row, strip)
                both = builder.fmul(own, builder.bitcast(scale, floats.ir))
                added = call(
                    builder, "llvm.fma.v16f32", floats.ir, total, both, builder.load(target, align=4)
                )
                builder.store(added, target, align=4)

    def passes(self) -> list[Pass]:
        builder = self.builder

        def dot(total: Any, signed: Any, unsigned: Any) -> Any:
            return call(builder, "llvm.x86.avx512.vpdpbusd.512", ints.ir, total, unsigned, signed)

        def widen(shift_right: Any, skipped: int) -> Callable[[Any], Any]:
            def unpack(words: Any) -> Any:
                on_top = builder.shl(builder.bitcast(words, _HALVES), _HALVES(skipped))
                return builder.bitcast(shift_right(on_top, _HALVES(8)), ints.ir)

            return unpack

        def add_pairs(total: Any, a: Any, b: Any) -> Any:
            products = builder.mul(*(builder.sext(builder.bitcast(x, _HALVES), _WIDE) for x in (a, b)))
            orders = (ir.Constant(ints.ir, list(map(I32, range(first, 2 * LANES, 2)))) for first in (0, 1))
            halves = (builder.shuffle_vector(products, products, order) for order in orders)
            return builder.add(total, builder.add(*halves))

        if HAS_VNNI:
            return [Pass(dot)]
        # In 16 bits, since AVX2's product of bytes saturates.
        return [Pass(add_pairs, widen(builder.ashr, skip), widen(builder.lshr, skip)) for skip in (8, 0)]


multiply_int8 = _Int8Tile.as_intrinsic()


@kernel
def _rotate_strip(source: Pointer, strip: int) -> Vector:
    signs = (splat_int(FLIPS[strip]) >> lane_numbers()) << 31
    return hadamard(from_bits(bits_of(load(source + strip * LANES)) ^ signs))


@kernel
def _rotate(source: Pointer, target: Pointer) -> Vector:
    """Transform 64 values, which makes them 8 times too large. Return the bits of each lane's peak."""
    a, b = _rotate_strip(source, 0), _rotate_strip(source, 1)
    c, d = _rotate_strip(source, 2), _rotate_strip(source, 3)
    peaks = splat_int(0)
    for strip, values in enumerate(
        ((a + b) + (c + d), (a - b) + (c - d), (a + b) - (c + d), (a - b) - (c - d))
    ):
        store(target + strip * LANES, values)
        peaks = maximum(peaks, bits_of(values) & 0x7FFF_FFFF)  # As integers, so that a NaN is not lost.
    return peaks


@kernel
def _quantize_segment(source: Pointer, depth: int, target: Pointer, rotated: Pointer) -> None:
    peaks, sums = splat_int(0), splat_int(0)
    for first in range(0, 4 * depth, 4 * LANES):
        peaks = maximum(peaks, _rotate(source + first, rotated + first))
    peak = lane_max(from_bits(minimum(peaks, splat_int(INFINITY_BITS))))
    inverse = float32(127) / max(peak, float32(1e-30))
    for word in range(0, depth, LANES):
        # Which values share a word does not matter, as long as both sides agree.
        packed = splat_int(0)
        for byte in range(4):
            rounded = bits_of(fma(load(rotated + 4 * word + byte * LANES), inverse, ROUNDER)) - ROUNDER_BITS
            packed, sums = packed | ((rounded & 0xFF) << 8 * byte), sums + rounded
        store(target + SEGMENT_HEADER + word, packed)
    target[0], f32_at(target)[1] = -128 * wide_sum(sums), peak / float32(8 * 127)


@kernel
def quantize(source: Pointer, segments: int, depth: int, target: int, scratch: int) -> None:
    """One row, into `segments` of `depth` words each. Past its width it has to hold zeros."""
    for segment in range(segments):
        words = i32_at(target) + segment * (SEGMENT_HEADER + depth)
        _quantize_segment(source + 4 * segment * depth, depth, words, f32_at(scratch))
