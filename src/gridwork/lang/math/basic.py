"""The float functions that are exact, or one instruction."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from gridwork.core.aliases import Bool, Number
from gridwork.core.dtypes import f32, f64, i64
from gridwork.core.tensor.tensor import Tensor
from gridwork.frontend.evaluate.calls import call
from gridwork.frontend.registry import builtin, in_cpython, replaces
from gridwork.frontend.values import Scalar, type_of
from gridwork.lang.math.dispatch import elementwise, float_function, predicate
from gridwork.lang.numbers.arithmetic import common_type
from gridwork.lang.numbers.conversion import as_type, bitcast, cast, expect_real, select
from gridwork.lang.numbers.intrinsic import intrinsic


def _fold_fma(a: float, b: float, c: float, to_odd: bool = False) -> float:
    """a * b + c of constants. With `to_odd`, the result can be rounded again, to an `f32`, as if only once."""
    from fractions import Fraction  # Slow to import, and few kernels need it.

    if not (math.isfinite(a) and math.isfinite(b)):
        return a * b + c
    if not math.isfinite(c):
        return c
    exact = Fraction(a) * Fraction(b) + Fraction(c)
    if abs(exact) >= 2**1024 - 2**970:
        return math.inf if exact > 0 else -math.inf
    nearest = float(exact) if exact else a * b + c
    if to_odd and nearest != exact and nearest / math.ulp(nearest) % 2 == 0:
        return math.nextafter(nearest, math.inf if exact > nearest else -math.inf)
    return nearest


@intrinsic(fold=_fold_fma)
def fused_multiply_add(a: Number, b: Number, c: Number) -> Number:
    """a * b + c, rounded once."""


@intrinsic(fold=lambda x: math.sqrt(x) if x >= 0 else math.nan, cost=10)
def square_root(x: Number) -> Number:
    """The square root, correctly rounded."""


@intrinsic(fold=abs)
def magnitude(x: Number) -> Number:
    """A float with its sign cleared."""


@intrinsic(fold=np.floor)
def round_down(x: Number) -> Number:
    """The greatest whole float that is not above x."""


@intrinsic(fold=np.ceil)
def round_up(x: Number) -> Number:
    """The least whole float that is not below x."""


@intrinsic(fold=np.trunc)
def round_towards_zero(x: Number) -> Number:
    """A float without its fraction."""


@intrinsic(fold=np.rint)
def round_to_even(x: Number) -> Number:
    """The nearest whole float, with ties to even."""


@in_cpython
def choose(condition: Bool, if_true: Number, if_false: Number) -> Number:
    """`select` in the type of an operation on the two, even when the condition is known while compiling."""
    result = common_type(if_true, if_false, lossless=True)
    return select(condition, as_type(if_true, result), as_type(if_false, result))


@in_cpython
def fused(*operands: Any) -> Number:
    """`fma` in the type of the first typed operand. It compiles faster, having no promotion to work out."""
    dtype = next(operand.dtype for operand in operands if isinstance(operand, Scalar))
    typed = [cast(dtype, operand) for operand in operands]
    a, b, c = (operand.value.constant for operand in typed)
    if dtype is f32 and None not in (a, b, c):
        return cast(f32, _fold_fma(a, b, c, to_odd=True))
    return fused_multiply_add(*typed)


@elementwise
@float_function(getattr(math, "fma", None))  # From Python 3.13.
def fma(a: Number, b: Number, c: Number, /) -> Number:
    """`a * b + c`, rounded once."""
    return fused(a, b, c)


@float_function(math.fabs)
def fabs(x: Number) -> Number:
    return magnitude(x)


@float_function(math.copysign)
def copysign(x: Number, sign: Any) -> Any:
    bits = x.dtype.unsigned
    sign_bit = 1 << (bits.bits - 1)
    return bitcast(bitcast(magnitude(x), bits) | (bitcast(sign, bits) & sign_bit), x.dtype)


@predicate(math.isnan)
def isnan(x: Number) -> Bool:
    return x != x


@predicate(math.isinf)
def isinf(x: Number) -> Bool:
    return magnitude(x) == math.inf


@predicate(math.isfinite)
def isfinite(x: Number) -> Bool:
    return magnitude(x) < math.inf


@float_function(steps=True)
def floor(x: Number) -> Number:
    return round_down(x)


@float_function(steps=True)
def ceil(x: Number) -> Number:
    return round_up(x)


@float_function(steps=True)
def trunc(x: Number) -> Number:
    return round_towards_zero(x)


@float_function(steps=True)
def rint(x: Number) -> Number:
    return round_to_even(x)


def _to_integer(original: Any, to_whole: Any) -> None:
    @builtin(original)
    def rule(x: Number) -> Any:
        if type_of(expect_real(x, f"`{original.__name__}`")).dtype.kind in "biu":
            return +x
        return cast(i64, to_whole(x)) if isinstance(x, Scalar) else original(x) if math.isfinite(x) else call(int, x)


_to_integer(math.floor, floor)
_to_integer(math.ceil, ceil)
_to_integer(math.trunc, trunc)


def round_to_digits(x: Number, digits: int) -> Any:
    scale = 10.0 ** min(abs(digits), 308)
    wide = f64(x)
    scaled = fma(wide, scale, -0.0) if digits >= 0 else wide / scale  # A plain product could fuse with what follows.
    # The scaling is rounded, which can make a tie out of what was none. Its error says which way to go.
    error = fma(wide, scale, -scaled) if digits >= 0 else fma(-scaled, scale, wide)
    whole = rint(scaled)
    whole = choose((abs(scaled - whole) == 0.5) & (error != 0), scaled + copysign(0.5, error), whole)
    return choose(abs(scaled) < 2.0**52, whole / scale if digits >= 0 else whole * scale, wide)


@replaces(math.degrees)
def degrees(x: Number) -> Any:
    return x * (180 / math.pi)


@replaces(math.radians)
def radians(x: Number) -> Any:
    return x * (math.pi / 180)


def clamp(x: Number, low: Number, high: Number) -> Number:
    """`x`, but not below `low` nor above `high`."""
    return np.clip(x, low, high) if isinstance(x, Tensor) else min(max(x, low), high)
