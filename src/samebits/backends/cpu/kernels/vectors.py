"""Vectors of 16 lanes for Numba, as generic LLVM IR.

They take Python's operators, with a scalar on either side. Every operation is exactly rounded or
has a fixed order, so the bits do not depend on how LLVM maps a vector onto registers.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from samebits.backends.cpu.kernels.target import HAS_BF16, I32, I64, BFloat, call
from samebits.backends.cpu.layout import LANES

type Vector = Any


class VectorType(types.Type):
    def __init__(self, element: Any, lane: Any) -> None:
        self.element, self.ir = element, ir.VectorType(lane, LANES)
        super().__init__(f"vector({element})")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: VectorType) -> None:
        super().__init__(manager, kind, kind.ir)


floats = VectorType(types.float32, ir.FloatType())
ints = VectorType(types.int32, I32)
flags = VectorType(types.boolean, ir.IntType(1))
_HALVES = ir.VectorType(ir.IntType(16), LANES)


def constant(value: int) -> Any:
    return ir.Constant(ints.ir, [value] * LANES)


def broadcast(builder: Any, scalar: Any) -> Any:
    empty = ir.Constant(ir.VectorType(scalar.type, LANES), ir.Undefined)
    return builder.shuffle_vector(builder.insert_element(empty, scalar, I32(0)), empty, constant(0))


def _as_vectors(context: Any, builder: Any, kind: VectorType, kinds: Any, values: Any) -> list[Any]:
    return [
        value if given == kind else broadcast(builder, context.cast(builder, value, given, kind.element))
        for given, value in zip(kinds, values, strict=True)
    ]


def _vector_among(*kinds: Any) -> Any:
    return next((kind for kind in kinds if isinstance(kind, VectorType)), None)


def _define(function: Any, on_floats: Any, on_ints: Any, result: Any = None) -> None:
    @type_callable(function)
    def _(context: Any) -> Any:
        return lambda a, b: (kind := _vector_among(a, b)) and (result or kind)

    @lower_builtin(function, VectorType, VectorType)
    @lower_builtin(function, VectorType, types.Number)
    @lower_builtin(function, types.Number, VectorType)
    def _(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = _vector_among(*signature.args)
        emit = on_floats if kind == floats else on_ints
        return emit(builder, *_as_vectors(context, builder, kind, signature.args, args))


def _define_comparison(function: Any, symbol: str) -> None:
    _define(
        function,
        lambda builder, a, b: builder.fcmp_ordered(symbol, a, b),
        lambda builder, a, b: builder.icmp_signed(symbol, a, b),
        flags,
    )


_define(operator.add, ir.IRBuilder.fadd, ir.IRBuilder.add)
_define(operator.sub, ir.IRBuilder.fsub, ir.IRBuilder.sub)
_define(operator.mul, ir.IRBuilder.fmul, ir.IRBuilder.mul)
_define(operator.truediv, ir.IRBuilder.fdiv, None)
_define(operator.and_, None, ir.IRBuilder.and_)
_define(operator.or_, None, ir.IRBuilder.or_)
_define(operator.xor, None, ir.IRBuilder.xor)
_define(operator.lshift, None, ir.IRBuilder.shl)
_define(operator.rshift, None, ir.IRBuilder.lshr)  # Shifts zeros in.
_define_comparison(operator.lt, "<")
_define_comparison(operator.eq, "==")
_define_comparison(operator.ge, ">=")
_define_comparison(operator.gt, ">")


def _unary(argument: Any, result: Any, emit: Callable[[Any, Any], Any]) -> Any:
    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emit(builder, args[0])

    return intrinsic(lambda _, value: (result(argument), lower))


def _partners(builder: Any, vector: Any, distance: int) -> Any:
    order = ir.Constant(ints.ir, [lane ^ distance for lane in range(LANES)])
    return builder.shuffle_vector(vector, vector, order)


def _hadamard(builder: Any, vector: Any) -> Any:
    for distance in (1, 2, 4, 8):
        signs = ir.Constant(floats.ir, [-1.0 if lane & distance else 1.0 for lane in range(LANES)])
        vector = call(
            builder, "llvm.fma.v16f32", floats.ir, vector, signs, _partners(builder, vector, distance)
        )
    return vector


def _fold(combine: Callable[[Any, Any, Any], Any]) -> Any:
    """Reduce the lanes as a fixed tree: lane i with lane i + 8, then + 4, + 2 and + 1."""

    def emit(builder: Any, vector: Any) -> Any:
        for distance in (8, 4, 2, 1):
            vector = combine(builder, vector, _partners(builder, vector, distance))
        return builder.extract_element(vector, I32(0))

    return _unary(floats, types.float32, emit)


def _flag_bits(builder: Any, vector: Any) -> Any:
    return builder.zext(builder.bitcast(vector, ir.IntType(LANES)), I64)


def _wide_sum(builder: Any, vector: Any) -> Any:
    wide = builder.sext(vector, ir.VectorType(I64, LANES))
    return call(builder, "llvm.vector.reduce.add.v16i64", I64, wide)


splat = _unary(types.float32, floats, broadcast)
splat_int = _unary(types.int32, ints, broadcast)
bits_of = _unary(floats, ints, lambda builder, v: builder.bitcast(v, ints.ir))
from_bits = _unary(ints, floats, lambda builder, v: builder.bitcast(v, floats.ir))
to_floats = _unary(ints, floats, lambda builder, v: builder.sitofp(v, floats.ir))
to_ints = _unary(floats, ints, lambda builder, v: builder.fptosi(v, ints.ir))
sqrt = _unary(floats, floats, lambda builder, v: call(builder, "llvm.sqrt.v16f32", floats.ir, v))
first_lane = _unary(floats, types.float32, lambda builder, v: builder.extract_element(v, I32(0)))
hadamard = _unary(floats, floats, _hadamard)
lane_sum = _fold(ir.IRBuilder.fadd)
lane_max = _fold(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))
wide_sum = _unary(ints, types.int64, _wide_sum)
flag_bits = _unary(flags, types.int64, _flag_bits)
count_flags = _unary(flags, types.int64, lambda builder, v: builder.ctpop(_flag_bits(builder, v)))
lowest_bit = _unary(types.int64, types.int64, lambda builder, v: builder.cttz(v, ir.IntType(1)(0)))


@intrinsic
def lane_numbers(_: Any) -> Any:
    return ints(), lambda *_: ir.Constant(ints.ir, list(range(LANES)))


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    """a * b + c, rounded once."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        operands = _as_vectors(context, builder, floats, signature.args, args)
        return call(builder, "llvm.fma.v16f32", floats.ir, *operands)

    return floats(a, b, c), emit


@intrinsic
def where(_: Any, condition: Any, a: Any, b: Any) -> Any:
    kind = _vector_among(a, b)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        choices = _as_vectors(context, builder, kind, signature.args[1:], args[1:])
        return builder.select(args[0], *choices)

    return kind(condition, a, b), emit


@intrinsic
def compress(_: Any, keep: Any, vector: Any) -> Any:
    """The kept lanes, moved to the front. The other lanes hold anything."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        name = f"llvm.experimental.vector.compress.v16{'f32' if vector == floats else 'i32'}"
        return call(builder, name, vector.ir, args[1], args[0], vector.ir(ir.Undefined))

    return vector(keep, vector), emit


@intrinsic
def load(_: Any, pointer: Any) -> Any:
    """Sixteen int32 or fp32 values. A pointer to uint16 holds bf16, which is widened."""
    kind = ints if pointer.element == types.int32 else floats

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if pointer.element != types.uint16:
            return builder.load(builder.bitcast(args[0], kind.ir.as_pointer()), align=4)
        halves = builder.load(builder.bitcast(args[0], _HALVES.as_pointer()), align=2)
        return builder.bitcast(builder.shl(builder.zext(halves, ints.ir), constant(16)), floats.ir)

    return kind(pointer), emit


def _to_bfloat16(builder: Any, vector: Any) -> Any:
    if HAS_BF16:
        name, result = "llvm.x86.avx512bf16.cvtneps2bf16.512", ir.VectorType(BFloat(), LANES)
        return builder.bitcast(call(builder, name, result, vector), _HALVES)
    bits = builder.bitcast(vector, ints.ir)
    odd = builder.and_(builder.lshr(bits, constant(16)), constant(1))
    rounded = builder.add(bits, builder.add(odd, constant(0x7FFF)))
    return builder.trunc(builder.lshr(rounded, constant(16)), _HALVES)


@intrinsic
def store(_: Any, pointer: Any, vector: Any) -> Any:
    """The inverse of `load`. Narrowing to bf16 rounds to nearest, ties to even."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        value = _to_bfloat16(builder, args[1]) if pointer.element == types.uint16 else args[1]
        builder.store(value, builder.bitcast(args[0], value.type.as_pointer()), align=2)

    return types.void(pointer, vector), emit
