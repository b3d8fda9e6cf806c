"""Exact comparisons between numbers of any two types, and `min` and `max` of two."""

from __future__ import annotations

import math
from typing import Any

from gridwork.core.aliases import Number
from gridwork.core.arithmetic import compute
from gridwork.core.dtypes import DType, bool_, f32, f64, i64, u8, u64
from gridwork.core.promotion import NumberType, mixes_signs
from gridwork.frontend.session import active
from gridwork.frontend.values import Scalar, scalar, type_of
from gridwork.lang.numbers.arithmetic import common_type, emit, marks_of
from gridwork.lang.numbers.conversion import as_type, cast, is_narrow_float, select, split_complex, value_of


def compare(name: str, a: Number, b: Number) -> Any:
    """`a name b`, where `name` is "eq", "ne", "lt" or "le"."""
    left, right = type_of(a), type_of(b)
    if left.dtype.is_complex or right.dtype.is_complex:
        return _compare_complex(name, a, b)
    if not isinstance(a, Scalar) and not isinstance(b, Scalar):
        return compute(name, bool_, a, b)
    if left.dtype.is_float and right.dtype.is_float:
        return _in(common_type(a, b).dtype, name, a, b)
    if left.dtype.is_float or right.dtype.is_float:
        return _compare_mixed(name, a, b, integer_first=right.dtype.is_float)
    return _compare_integers(name, a, b)


def _in(dtype: DType, name: str, a: Number, b: Number) -> Any:
    if is_narrow_float(dtype):
        a, b, dtype = cast(dtype, a), cast(dtype, b), f32
    if dtype is bool_ and name in ("lt", "le"):
        dtype = u8
    return scalar(active().builder.pure(name, value_of(a, dtype), value_of(b, dtype)))


def _compare_complex(name: str, a: Number, b: Number) -> Any:
    if name in ("lt", "le"):
        raise TypeError("Complex numbers have no order. Compare their `abs`, or their parts.")
    real, imaginary = (compare(name, *pair) for pair in zip(split_complex(a), split_complex(b), strict=True))
    return real & imaginary if name == "eq" else real | imaginary


def _compare_integers(name: str, a: Number, b: Number) -> Any:
    for fixed, other in ((a, b), (b, a)):
        if not isinstance(fixed, Scalar) and not other.dtype.min <= fixed <= other.dtype.max:
            return compute(name, bool_, *((fixed, 0) if fixed is a else (0, fixed)))
    if not isinstance(a, Scalar) or not isinstance(b, Scalar):
        return _in((a if isinstance(a, Scalar) else b).dtype, name, a, b)
    dtype = common_type(a, b, lossless=True).dtype
    result = _in(dtype, name, a, b)
    if dtype is u64 and "i" in (a.dtype.kind, b.dtype.kind):
        signed_first = a.dtype.kind == "i"
        when_negative = compute(name, bool_, *((-1, 0) if signed_first else (0, -1)))
        return select((a if signed_first else b) < 0, when_negative, result)
    return result


def _compare_mixed(name: str, a: Number, b: Number, integer_first: bool) -> Any:
    integer, real = (a, b) if integer_first else (b, a)

    def ordered(x: Number, y: Number) -> tuple[Any, Any]:
        return (x, y) if integer_first else (y, x)

    if not isinstance(real, Scalar):
        if not math.isfinite(real) or (real % 1 and name in ("eq", "ne")):
            return compute(name, bool_, *ordered(0, real))
        round_up = integer_first == (name == "lt")
        return _compare_integers(name, *ordered(integer, math.ceil(real) if round_up else math.floor(real)))
    common_type(real, real)  # Refuses the storage types.
    dtype = f64 if real.dtype is f64 else f32
    digits = 53 if dtype is f64 else 24
    if not isinstance(integer, Scalar):
        if abs(integer) <= 2**digits or not i64.min <= integer <= u64.max:
            return _in(dtype, name, a, b)
        integer = cast(type_of(integer).dtype, integer)
    rounded, real = cast(dtype, integer), cast(dtype, real)
    result = _in(dtype, name, *ordered(rounded, real))
    if integer.dtype.bits <= digits:
        return result
    # Rounding keeps order, so only a tie is in doubt. There the float is whole, unless it is just past the type's end.
    tie = _in(integer.dtype, name, *ordered(integer, cast(integer.dtype, real)))
    tie = select(real >= float(integer.dtype.max + 1), compute(name, bool_, *ordered(0, 1)), tie)
    return select(rounded == real, tie, result)


def extreme(a: Number, b: Number, greatest: bool) -> Any:
    """Python's `max(a, b)` or `min(a, b)`: `a`, unless `b` beats it."""
    if not isinstance(a, Scalar) and not isinstance(b, Scalar):
        return b if compare("lt", *((a, b) if greatest else (b, a))) else a
    result = common_type(a, b, lossless=True)
    if result.adaptive and result.dtype is f64:  # Rounding keeps order, so this comparison need not see all of them.
        a, b = as_type(a, result), as_type(b, result)
        pair = (a.value, b.value) if greatest else (b.value, a.value)
        return select(scalar(active().builder.pure("lt", *pair, **marks_of(result))), b, a)
    if result.dtype is bool_:
        return a | b if greatest else a & b
    if mixes_signs(type_of(a), type_of(b)):
        result = NumberType(u64 if greatest else i64, result.weak)  # Which holds whichever is chosen.
    elif result.dtype.is_integer:
        return emit("max" if greatest else "min", NumberType(result.dtype, result.weak), a, b)
    else:
        a, b = as_type(a, result), as_type(b, result)
    beats = compare("lt", a, b) if greatest else compare("lt", b, a)
    return select(beats, as_type(b, result), as_type(a, result))
