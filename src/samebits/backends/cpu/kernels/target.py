"""What this build is for, and the few instructions that differ between CPUs."""

import os
import platform
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

BFLOAT16 = os.environ["SAMEBITS_KERNEL_DTYPE"] == "bfloat16"
# Matrix operands are "narrow": bf16 or fp32. A 32-bit word holds PACK of them.
PACK = 2 if BFLOAT16 else 1

_FEATURES = set(numba.config.CPU_FEATURES.split(","))
_X86 = platform.machine() == "x86_64"
HAS_BF16 = "+avx512bf16" in _FEATURES
HAS_VNNI = "+avx512vnni" in _FEATURES
# Vectors that a tile can keep in registers, as totals and columns. On AVX2 each takes two of the sixteen.
REGISTERS = 28 if "+avx512f" in _FEATURES else 7

I32, I64, VOID = ir.IntType(32), ir.IntType(64), ir.VoidType()

kernel = numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, _nrt=False)


class BFloat(ir.Type):
    """LLVM's bfloat, which llvmlite does not name."""

    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BFloat)

    def __hash__(self) -> int:
        return hash(BFloat)


def call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    """Emit a call to an LLVM intrinsic or a C function."""
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


# The bf16 instruction treats denormals as zero, so all other arithmetic has to as well.
FLUSH_TO_ZERO = 0x9FC0 if _X86 else 1 << 24  # MXCSR with FTZ and DAZ; FPCR with FZ.


@intrinsic
def swap_float_mode(_: Any, mode: Any) -> Any:
    """Set this thread's floating-point control register, and return what it held."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if not _X86:
            before = call(builder, "llvm.aarch64.get.fpcr", I64)
            call(builder, "llvm.aarch64.set.fpcr", VOID, args[0])
            return before
        slot = cgutils.alloca_once(builder, I32)
        call(builder, "llvm.x86.sse.stmxcsr", VOID, slot)
        before = builder.load(slot)
        builder.store(builder.trunc(args[0], I32), slot)
        call(builder, "llvm.x86.sse.ldmxcsr", VOID, slot)
        return builder.zext(before, I64)

    return types.int64(types.int64), emit


@intrinsic
def pause(_: Any) -> Any:
    """Tell the core that this is a spin loop."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        if _X86:
            call(builder, "llvm.x86.sse2.pause", VOID)
        else:
            call(builder, "llvm.aarch64.isb", VOID, I32(15))

    return types.void(), emit
