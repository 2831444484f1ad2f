"""Typed pointers and atomics for Numba.

Kernels take addresses rather than arrays, so one compilation serves every model and needs no
runtime. `pointer + n` moves by elements, and `pointer[n]` reads or writes one.
"""

import operator
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from samebits.backends import records
from samebits.backends.cpu import layout
from samebits.backends.cpu.kernels.target import BFLOAT16, I32, VOID, call

type Pointer = Any
type Record = Any  # One of the records in `layout`.


class PointerType(types.Type):
    def __init__(self, element: Any) -> None:
        self.element = element
        super().__init__(f"pointer({element})")


@register_model(PointerType)
class _PointerModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: PointerType) -> None:
        super().__init__(manager, kind, manager.lookup(kind.element).get_data_type().as_pointer())


def _pointer_to(element: Any) -> Any:
    """A function that makes such a pointer from an address or from another pointer."""
    kind = PointerType(element)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        cast = builder.bitcast if isinstance(signature.args[0], PointerType) else builder.inttoptr
        return cast(args[0], context.get_value_type(kind))

    return intrinsic(lambda _, source: (kind(source), emit))


f32_at = _pointer_to(types.float32)
i32_at = _pointer_to(types.int32)
i64_at = _pointer_to(types.int64)
u16_at = _pointer_to(types.uint16)
narrow_at = _pointer_to(types.uint16 if BFLOAT16 else types.float32)
op_at = _pointer_to(numba.from_dtype(layout.OP))
norm_at = _pointer_to(numba.from_dtype(layout.NORM))
routing_at = _pointer_to(numba.from_dtype(layout.ROUTING))
choice_at = _pointer_to(numba.from_dtype(layout.CHOICE))
band_at = _pointer_to(numba.from_dtype(layout.BAND))
item_at = _pointer_to(numba.from_dtype(records.ITEM))
read_at = _pointer_to(numba.from_dtype(records.READ))
pick_at = _pointer_to(numba.from_dtype(records.PICK))
step_at = _pointer_to(numba.from_dtype(layout.STEP))
phase_at = _pointer_to(numba.from_dtype(layout.PHASE))
team_at = _pointer_to(numba.from_dtype(layout.TEAM))


@type_callable(operator.add)
def _type_add(_: Any) -> Any:
    return lambda base, _: base(base, types.int64) if isinstance(base, PointerType) else None


@type_callable(operator.getitem)
def _type_get(_: Any) -> Any:
    return lambda base, _: base.element(base, types.int64) if isinstance(base, PointerType) else None


@type_callable(operator.setitem)
def _type_set(_: Any) -> Any:
    def typer(base: Any, index: Any, value: Any) -> Any:
        return types.void(base, types.int64, base.element) if isinstance(base, PointerType) else None

    return typer


@lower_builtin(operator.add, PointerType, types.Integer)
def _add(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.gep(args[0], [args[1]])


@lower_builtin(operator.getitem, PointerType, types.Integer)
def _get(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return context.unpack_value(builder, signature.return_type, builder.gep(args[0], [args[1]]))


@lower_builtin(operator.setitem, PointerType, types.Integer, types.Any)
def _set(context: Any, builder: Any, signature: Any, args: Any) -> None:
    builder.store(args[2], builder.gep(args[0], [args[1]]))


@intrinsic
def atomic_load(_: Any, pointer: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load_atomic(args[0], "acquire", 8)

    return types.int64(pointer), emit


@intrinsic
def atomic_store(_: Any, pointer: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store_atomic(args[1], args[0], "release", 8)

    return types.void(pointer, types.int64), emit


@intrinsic
def atomic_add(_: Any, pointer: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.atomic_rmw("add", args[0], args[1], "acq_rel")

    return types.void(pointer, types.int64), emit


@intrinsic
def compare_and_swap(_: Any, pointer: Any, expected: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.extract_value(builder.cmpxchg(*args, "acq_rel", "acquire"), 1)

    return types.boolean(pointer, types.int64, types.int64), emit


def emit_prefetch(builder: Any, address: Any) -> None:
    """Ask for a cache line. Any address is safe."""
    pointer = builder.inttoptr(address, ir.IntType(8).as_pointer())
    call(builder, "llvm.prefetch.p0", VOID, pointer, I32(0), I32(3), I32(1))


@intrinsic
def sleep_microseconds(_: Any, count: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        call(builder, "usleep", I32, args[0])

    return types.void(types.int32), emit
