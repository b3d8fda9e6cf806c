"""What the math functions are built from. Everything here takes typed `f32` or `f64` numbers, and checks nothing."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

from gridwork.core.aliases import Number
from gridwork.core.dtypes import f32
from gridwork.frontend.registry import in_cpython
from gridwork.frontend.values import Scalar
from gridwork.lang.math.basic import choose, fused
from gridwork.lang.numbers.conversion import bitcast


class Format(NamedTuple):
    fraction_bits: int
    bias: int
    smallest_normal: float
    rounder: float  # Adding this rounds a small float to a whole number, which the sum holds in its low bits.


_SINGLE = Format(23, 127, 2.0**-126, 1.5 * 2**23)
_DOUBLE = Format(52, 1023, 2.0**-1022, 1.5 * 2**52)


@in_cpython
def format_of(x: Scalar) -> Format:
    return _SINGLE if x.dtype is f32 else _DOUBLE


@in_cpython
def pick(table: dict[int, Any], x: Scalar) -> Any:
    """The entry of a table in `coefficients` for the type of `x`."""
    return table[x.dtype.bits]


@in_cpython
def polynomial(x: Scalar, table: dict[int, Any]) -> Any:
    return functools.reduce(lambda total, term: fused(total, x, term), reversed(pick(table, x)))


@in_cpython
def bits_of(x: Scalar) -> Any:
    return bitcast(x, x.dtype.signed)


@in_cpython
def flip_sign(x: Scalar, bits: Scalar) -> Any:
    """`x`, negated if the top bit of the signed integer `bits` is set."""
    return bitcast(bits_of(x) ^ (bits & bits.dtype.min), x.dtype)


@in_cpython
def with_sign(size: Scalar, sign: Scalar) -> Any:
    """`copysign` for a `size` whose own sign is clear."""
    return flip_sign(size, bits_of(sign))


def power_of_two(exponent: Number, like: Number) -> Any:
    """2^exponent in the type of `like`, for an exponent in the normal range."""
    form = format_of(like)
    return bitcast((like.dtype.signed(exponent) + form.bias) << form.fraction_bits, like.dtype)


def normalised(x: Number) -> tuple[Any, Any]:
    """`x` scaled out of the subnormal range, and the exponent that scales it back."""
    form = format_of(x)
    tiny = x < form.smallest_normal
    return choose(tiny, x * 2.0**form.fraction_bits, x), choose(tiny, x.dtype(-form.fraction_bits), 0)


# A pair `(high, low)` stands for the sum of its parts, and has about twice the precision.


def exact_sum(a: Number, b: Number) -> tuple[Any, Any]:
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


def ordered_sum(larger: Number, smaller: Number) -> tuple[Any, Any]:
    total = larger + smaller
    return total, smaller - (total - larger)


def exact_product(a: Number, b: Number) -> tuple[Any, Any]:
    product = a * b
    return product, fused(a, b, -product)


def add_pairs(a: Number, b: Number) -> tuple[Any, Any]:
    high, low = exact_sum(a[0], b[0])
    return high, low + (a[1] + b[1])


def multiply_pairs(a: Number, b: Number) -> tuple[Any, Any]:
    high, low = exact_product(a[0], b[0])
    return high, fused(a[0], b[1], fused(a[1], b[0], low))
