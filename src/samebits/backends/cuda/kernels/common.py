"""What all kernels share: the fields of records, the tensor cores, and the start of a kernel."""

from typing import TypeAlias

import numpy as np
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq

from samebits.backends import records
from samebits.backends.cuda import layout

Pointer: TypeAlias = tl.tensor
Block: TypeAlias = tl.tensor  # A tensor in registers.
Scalar: TypeAlias = tl.tensor

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
LOG2_E = tl.constexpr(1.4426950408889634)
MINUS_INFINITY = tl.constexpr(float("-inf"))


def _describe(record: np.dtype) -> tl.constexpr:
    """The name of each 32-bit word. As a constant, it is part of the key of Triton's cache."""
    names = {about[1]: name for name, about in dict(record.fields or ()).items()}
    return tl.constexpr(" ".join(names.get(at, "-") for at in range(0, record.itemsize, 4)))


STEP, ROW, TASK = map(_describe, (layout.STEP, layout.ROW, layout.TASK))
READ, PICK = map(_describe, (records.READ, records.PICK))


@triton.constexpr_function
def word(kind: str, name: str) -> int:
    return kind.split().index(name)


@triton.constexpr_function
def _size(kind: str) -> int:
    return len(kind.split())


@triton.jit
def field(record: Pointer, kind: tl.constexpr, name: tl.constexpr) -> Scalar:
    """Of a 64-bit field, the low half."""
    return tl.load(record + word(kind, name))


@triton.jit
def wide_field(record: Pointer, kind: tl.constexpr, name: tl.constexpr) -> Scalar:
    return tl.load((record + word(kind, name)).to(tl.pointer_type(tl.int64)))


@triton.jit
def float_field(record: Pointer, kind: tl.constexpr, name: tl.constexpr) -> Scalar:
    return field(record, kind, name).to(tl.float32, bitcast=True)


@triton.jit
def ints_at(step: Pointer, name: tl.constexpr) -> Pointer:
    return wide_field(step, STEP, name).to(tl.pointer_type(tl.int32))


@triton.jit
def floats_at(step: Pointer, name: tl.constexpr) -> Pointer:
    return wide_field(step, STEP, name).to(tl.pointer_type(tl.float32))


@triton.jit
def record_at(step: Pointer, name: tl.constexpr, kind: tl.constexpr, index: Scalar) -> Pointer:
    return ints_at(step, name) + index * _size(kind)


@triton.jit
def dot(left: Block, right: Block, total: Block) -> Block:
    """Tensor cores add 16 products at a time, in order of depth, whatever the shape of the tile."""
    if INTERPRETED:  # It misreads bf16 operands, and NumPy's order of summation depends on the row.
        left, right = left.to(tl.float32).to(tl.float64), right.to(tl.float32).to(tl.float64)
        total += tl.dot(left, right, out_dtype=tl.float64).to(tl.float32)
    else:
        total = tl.dot(left, right, total, input_precision="ieee")
    return total


@triton.jit
def await_inputs() -> None:
    """Every kernel calls this before it touches an activation.

    From Hopper on, a kernel is launched while the one before it still runs, which hides the gap.
    """
    if cuda_capability_geq(9, 0):
        gdc_wait()
        gdc_launch_dependents()
