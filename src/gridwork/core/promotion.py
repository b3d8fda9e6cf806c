"""Which type two numbers take when they meet: in an operation, or where paths join."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

from gridwork.core.dtypes import BY_NAME, DType, bool_, c64, c128, f32, f64, i64, u64

IN_CPYTHON = True  # Kernels have CPython run this module's code, and do not compile it.


class NumberType(NamedTuple):
    """A number's type. A weak one is held at full precision (`i64`, `f64` or `c128`) until it meets a typed one.

    A weak float is *adaptive* if typed integers went into it. `passes/lower/precision.py` may compute that in `f32`.
    """

    dtype: DType
    weak: bool = False
    span: tuple[Any, Any] | None = None  # The least and greatest value of a weak number, if known.
    adaptive: bool = False

    def fits(self, dtype: DType) -> bool:
        """Whether `dtype` surely holds this weak number. A float may be rounded, but must not overflow."""
        if self.span is None:
            return not dtype.is_integer or dtype is self.dtype
        return dtype.min <= self.span[0] and self.span[1] <= dtype.max


@functools.cache
def number_type(dtype: DType, weak: bool, adaptive: bool = False) -> NumberType:
    """One with no span. Nearly every operation asks for one."""
    return NumberType(dtype, weak, None, adaptive)


def adaptive(dtype: DType) -> NumberType:
    return number_type(dtype, True, True)


@functools.lru_cache(maxsize=1024)
def _type_of_int(number: int) -> NumberType:
    return NumberType(u64 if i64.max < number <= u64.max else i64, True, (number, number))


def type_of_constant(number: bool | int | float | complex) -> NumberType:
    if isinstance(number, bool):
        return number_type(bool_, False)
    if isinstance(number, int):
        return _type_of_int(int(number))
    if isinstance(number, float):
        finite = number if math.isfinite(number) else 0.0
        return NumberType(f64, True, (finite, finite))
    return NumberType(c128, True)


def promote(a: DType, b: DType) -> DType:
    """The type of an operation on two typed numbers."""
    if a is b or b is bool_:
        return a
    if a is bool_:
        return b
    if a.is_integer and b.is_integer:
        if a.kind == b.kind:
            return a if a.bits > b.bits else b
        signed, unsigned = (a, b) if a.kind == "i" else (b, a)
        return BY_NAME.get(f"i{max(signed.bits, 2 * unsigned.bits)}", u64)
    if a.is_integer or b.is_integer:
        return b if a.is_integer else a
    if a.is_complex or b.is_complex:
        return c128 if f64 in (a.real, b.real) else c64
    if a.bits == b.bits:
        return f32
    return a if a.bits > b.bits else b


def settle(number: NumberType, default_float: DType) -> DType:
    """The type of a number that is left alone."""
    if not number.weak or number.dtype.is_integer:
        return number.dtype
    return promote(default_float, c64) if number.dtype.is_complex else default_float


def meet(a: NumberType, b: NumberType, default_float: DType) -> NumberType:
    """The type of an operation on two numbers. A weak int may not fit it."""
    if a.weak == b.weak:
        return number_type(promote(a.dtype, b.dtype), a.weak, a.adaptive or b.adaptive)
    weak, typed = (a, b.dtype) if a.weak else (b, a.dtype)
    if weak.dtype.is_integer:
        return number_type(weak.dtype if typed is bool_ else typed, False)
    if typed.kind in "biu":
        return adaptive(weak.dtype)
    if weak.adaptive:
        return NumberType(promote(settle(weak, default_float), typed))
    return NumberType(promote(typed, c64) if weak.dtype.is_complex else typed)


def meet_without_loss(a: NumberType, b: NumberType, default_float: DType) -> NumberType:
    """Like `meet`, but wide enough for a weak int's own value."""
    result = meet(a, b, default_float)
    for side in (a, b):
        if side.weak and result.dtype.is_integer and not side.fits(result.dtype):
            result = NumberType(promote(result.dtype, side.dtype), result.weak)
    return result


def mixes_signs(a: NumberType, b: NumberType) -> bool:
    """Whether one is a `u64` and the other may be negative, so that no type holds both."""
    return any(x.dtype is u64 and y.dtype.kind == "i" and not y.fits(u64) for x, y in ((a, b), (b, a)))


def join(a: NumberType, b: NumberType, default_float: DType) -> NumberType:
    """The type of a variable that is `a` on one path and `b` on another."""
    if a.weak and b.weak:
        span = (min(a.span[0], b.span[0]), max(a.span[1], b.span[1])) if a.span and b.span else None
        return NumberType(promote(a.dtype, b.dtype), True, span, a.adaptive or b.adaptive)
    if (met := meet_without_loss(a, b, default_float)).adaptive:
        return met
    dtype = met.dtype
    if a.weak or b.weak:
        if dtype.bits < 32:
            dtype = f32 if dtype.is_float else i64
        if dtype is f32 and not (a if a.weak else b).fits(f32):
            dtype = f64
    return NumberType(dtype)
