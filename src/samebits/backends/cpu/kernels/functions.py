"""Elementary functions from exactly rounded operations alone: libm's bits differ by platform."""

import math

from samebits.backends.cpu.kernels.target import BFLOAT16, kernel
from samebits.backends.cpu.kernels.vectors import (
    Vector,
    bits_of,
    fma,
    from_bits,
    splat,
    to_floats,
    where,
)
from samebits.backends.program import Activation

LN2 = 0.6931471805599453
LOG2_E = 1.4426950408889634
HALF_PI = 1.5707963267948966
SQRT_8_OVER_PI = 1.5957691216057308

# Taylor series, highest power first. Each is long enough for fp32 on the range that it is used on.
_EXP2 = tuple(math.prod([LN2] * n) / math.factorial(n) for n in range(6, -1, -1))
_NARROW_EXP2 = _EXP2[2:] if BFLOAT16 else _EXP2  # Within 6e-5, where bf16 rounds by 4e-3.
_ATANH = tuple(2 / n for n in range(9, 0, -2))
_SIN = tuple((-1) ** (n // 2) / math.factorial(n) for n in range(13, 0, -2))
_COS = tuple((-1) ** (n // 2) / math.factorial(n) for n in range(12, -1, -2))

# Adding 1.5 * 2^23 rounds to an integer, left in the low bits. The 127 is fp32's exponent bias.
_ROUNDER = 1.5 * 2**23 + 127
_SQRT_HALF_BITS = 0x3F3504F3


@kernel
def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


@kernel
def maximum(a: Vector, b: Vector) -> Vector:
    """The larger in each lane; `b` where either is NaN."""
    return where(a > b, a, b)


@kernel
def minimum(a: Vector, b: Vector) -> Vector:
    return where(a < b, a, b)


@kernel
def _polynomial(x: Vector, coefficients: tuple[float, ...]) -> Vector:
    total = splat(coefficients[0])
    for coefficient in coefficients[1:]:
        total = fma(total, x, coefficient)
    return total


@kernel
def _exp2(x: Vector, series: tuple[float, ...]) -> Vector:
    x = maximum(splat(-127.0), x)
    shifted = x + _ROUNDER
    fraction = x - (shifted - _ROUNDER)
    return _polynomial(fraction, series) * from_bits(bits_of(shifted) << 23)


@kernel
def exp2(x: Vector) -> Vector:
    """2^x for x below 127. It is exactly 1 at 0, exactly 0 from -127 down, and keeps NaN."""
    return _exp2(x, _EXP2)


@kernel
def narrow_exp2(x: Vector) -> Vector:
    """The same, for a result that is about to be narrowed."""
    return _exp2(x, _NARROW_EXP2)


@kernel
def log(x: Vector) -> Vector:
    """The natural logarithm of positive, finite x."""
    exponent = ((bits_of(x) + (0x3F800000 - _SQRT_HALF_BITS)) >> 23) - 127
    mantissa = from_bits(bits_of(x) - (exponent << 23))  # From sqrt(1/2) to sqrt(2).
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    return fma(to_floats(exponent), LN2, ratio * _polynomial(ratio * ratio, _ATANH))


@kernel
def activate(x: Vector, activation: int) -> Vector:
    """SiLU is x * sigmoid(x). GELU's tanh form is x * sigmoid(a cubic in x)."""
    if activation == Activation.NONE:
        return x
    logit = x * fma(x * x, 0.044715, 1.0) * SQRT_8_OVER_PI if activation == Activation.GELU else x
    return x / (narrow_exp2(minimum(splat(126.0), logit * -LOG2_E)) + 1.0)


@kernel
def cos_sin(angle: float) -> tuple[float, float]:
    """Of a non-negative angle, in fp64, so that reducing a large one loses nothing in fp32."""
    quadrant = int(angle / HALF_PI + 0.5)
    x = angle - quadrant * HALF_PI
    cos = sin = 0.0
    for index in range(len(_COS)):
        cos = cos * (x * x) + _COS[index]
        sin = sin * (x * x) + _SIN[index]
    sin *= x
    if quadrant & 1:
        cos, sin = -sin, cos
    return (-cos, -sin) if quadrant & 2 else (cos, sin)
