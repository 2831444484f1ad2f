"""The one matrix product: up to 6 rows by 64 columns, held in registers.

Each output is a single fp32 accumulator that walks the depth in order. Its bits therefore cannot
depend on the tile's height or width, which are free to follow the batch and the register file.
"""

from collections import namedtuple
from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from samebits.backends.cpu.kernels.pointers import emit_prefetch
from samebits.backends.cpu.kernels.target import BFLOAT16, HAS_BF16, I32, I64, REGISTERS, BFloat, call
from samebits.backends.cpu.kernels.vectors import broadcast, constant, floats, ints
from samebits.backends.cpu.layout import LANES, PANEL, TILE_ROWS

STRIPS = PANEL // LANES

# A matrix whose rows start `stride` elements apart.
Rows = namedtuple("Rows", "start stride")

# The right operand, as four strips of 16 columns. Its depth is cut into segments, so that it can
# lie in scattered pages. Word `k` of `strip` in `segment` is at the byte address
#     table[segment + strip * table_step] + offset + strip * strip_bytes + k * word_bytes
Strips = namedtuple("Strips", "table table_step offset strip_bytes word_bytes")


type Columns = Callable[[], list[Any]]  # Emits the loads of one word's strips.


class Pass(NamedTuple):
    """One of the steps that add the product of two words to a total. A lone one unpacks nothing."""

    multiply_add: Callable[[Any, Any, Any], Any]
    unpack_left: Any = None
    unpack_right: Any = None


class Tile:
    """Emits the product. Subclasses read other forms of the right operand."""

    heights = range(1, TILE_ROWS + 1)

    def __init__(self, builder: Any, args: Any) -> None:
        self.builder = builder
        left, out, self.right, ahead = (cgutils.unpack_tuple(builder, arg) for arg in args[1:5])
        self.left, self.out, self.ahead = Rows(*left), Rows(*out), Strips(*ahead)
        self.segments, self.depth = args[5:]

    @classmethod
    def as_intrinsic(cls) -> Any:
        """out[height, 64] = left @ right, over `segments` runs of `depth` words, prefetching `ahead`."""

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
            for height in cls.heights:
                with builder.if_then(builder.icmp_signed("==", args[0], I64(height))):
                    cls(builder, args).emit(height)

        def multiply(
            _: Any, height: Any, left: Any, out: Any, right: Any, ahead: Any, segments: Any, depth: Any
        ) -> Any:
            return types.void(types.int64, left, out, right, ahead, types.int64, types.int64), emit

        return intrinsic(multiply)

    def emit(self, height: int) -> None:
        """As many strips at a time as there are registers for. A lone row need not keep its columns."""
        width = next(count for count in (4, 2, 1) if count * (height + 1) <= REGISTERS or height == 1)
        with cgutils.for_range(self.builder, I64(STRIPS // width)) as loop:
            self.product(height, [self.plus(I64(index), loop.index, I64(width)) for index in range(width)])

    def product(self, height: int, strips: list[Any]) -> None:
        totals = self.registers([floats.ir(None)] * height, strips)
        with cgutils.for_range(self.builder, self.segments) as segment:
            self.segment(totals, strips, segment.index)
        for row, slots in enumerate(totals):
            for strip, slot in zip(strips, slots, strict=True):
                self.builder.store(self.builder.load(slot), self.output(row, strip), align=4)

    def segment(self, totals: list[list[Any]], strips: list[Any], segment: Any) -> None:
        right = Strips(*self.right)
        sources = [self.strip(right, segment, strip) for strip in strips]
        wanted = [self.strip(self.ahead, segment, strip) for strip in strips]

        def columns_at(word: Any) -> Columns:
            self.prefetch(wanted, word)
            return self.loader([self.plus(source, word, right.word_bytes) for source in sources])

        self.walk(totals, self.builder.mul(segment, self.depth), columns_at)

    def walk(self, totals: list[list[Any]], first: Any, columns_at: Callable[[Any], Columns]) -> None:
        """Add the products of `depth` words, which start at `first` in the left operand."""
        builder, passes = self.builder, self.passes()
        rows = [builder.gep(self.left_words(row), [first]) for row in range(len(totals))]
        if len(passes) == 1:
            with cgutils.for_range(builder, self.depth) as loop:
                self.add(totals, passes[0], columns_at(loop.index)(), rows, loop.index)
            return
        # The left operand is unpacked a vector at a time. Word by word, it would crowd out the products.
        with cgutils.for_range_slice(builder, I64(0), self.depth, I64(LANES)) as (start, _):
            unpacked = [[self.unpack(step, builder.gep(row, [start])) for row in rows] for step in passes]
            count = call(builder, "llvm.smin.i64", I64, builder.sub(self.depth, start), I64(LANES))
            with cgutils.for_range(builder, count) as loop:
                columns = columns_at(builder.add(start, loop.index))
                for step, own in zip(passes, unpacked, strict=True):
                    self.add(totals, step, [step.unpack_right(words) for words in columns()], own, loop.index)
                    builder.fence("seq_cst", "singlethread")  # Or LLVM keeps operands and spills totals.

    def unpack(self, step: Pass, words: Any) -> Any:
        builder, slot = self.builder, cgutils.alloca_once(self.builder, ints.ir)
        builder.store(step.unpack_left(builder.load(builder.bitcast(words, slot.type), align=4)), slot)
        return builder.bitcast(slot, words.type)

    def add(
        self, totals: list[list[Any]], step: Pass, columns: list[Any], rows: list[Any], index: Any
    ) -> None:
        builder = self.builder
        for row, slots in zip(rows, totals, strict=True):
            value = self.spread(row, index)
            for slot, column in zip(slots, columns, strict=True):
                builder.store(step.multiply_add(builder.load(slot), value, column), slot)

    def passes(self) -> list[Pass]:
        builder = self.builder

        def fma(total: Any, a: Any, b: Any) -> Any:
            return call(
                builder, "llvm.fma.v16f32", floats.ir, *(builder.bitcast(x, floats.ir) for x in (a, b)), total
            )

        def dot(total: Any, a: Any, b: Any) -> Any:
            pairs = (builder.bitcast(words, ir.VectorType(BFloat(), 2 * LANES)) for words in (a, b))
            return call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", floats.ir, total, *pairs)

        def odd(words: Any) -> Any:
            return builder.and_(words, constant(-65536))

        def even(words: Any) -> Any:
            return builder.shl(words, constant(16))

        if HAS_BF16 or not BFLOAT16:
            return [Pass(dot if BFLOAT16 else fma)]
        # The instruction rounds like two FMAs, the odd element first.
        return [Pass(fma, odd, odd), Pass(fma, even, even)]

    def registers(self, starts: list[Any], strips: list[Any]) -> list[list[Any]]:
        """A total for each row and strip, from a first value for each row."""
        return [[cgutils.alloca_once_value(self.builder, start) for _ in strips] for start in starts]

    def prefetch(self, wanted: list[Any], index: Any) -> None:
        for address in wanted:
            emit_prefetch(self.builder, self.plus(address, index, self.ahead.word_bytes))

    def strip(self, strips: Strips, segment: Any, strip: Any) -> Any:
        entry = self.builder.gep(strips.table, [self.plus(segment, strip, strips.table_step)])
        start = self.builder.add(self.builder.load(entry), strips.offset)
        return self.plus(start, strip, strips.strip_bytes)

    def load(self, address: Any) -> Any:
        return self.builder.load(self.builder.inttoptr(address, ints.ir.as_pointer()), align=4)

    def loader(self, addresses: list[Any]) -> Columns:
        return lambda: [self.load(address) for address in addresses]

    def left_words(self, row: int) -> Any:
        return self.builder.bitcast(self.row(self.left, row), I32.as_pointer())

    def spread(self, words: Any, index: Any) -> Any:
        return broadcast(self.builder, self.builder.load(self.builder.gep(words, [index])))

    def output(self, row: int, strip: Any) -> Any:
        target = self.builder.gep(self.row(self.out, row), [self.builder.mul(strip, I64(LANES))])
        return self.builder.bitcast(target, floats.ir.as_pointer())

    def row(self, rows: Rows, index: int) -> Any:
        return self.builder.gep(rows.start, [self.builder.mul(rows.stride, I64(index))])

    def plus(self, base: Any, count: Any, step: Any) -> Any:
        return self.builder.add(base, self.builder.mul(count, step))


multiply = Tile.as_intrinsic()
