"""Logarithms: x is 2^e (1 + f), with 1 + f between the square roots of 1/2 and 2."""

from __future__ import annotations

import math
from typing import Any

from gridwork.core.aliases import Int, Number
from gridwork.core.dtypes import f32, i32
from gridwork.frontend.registry import replaces
from gridwork.lang.math.basic import choose, fused, isfinite
from gridwork.lang.math.coefficients import LN2, LOG, LOG10_E, LOG_OF_RATIO, LOG_TAIL, TWELFTH
from gridwork.lang.math.dispatch import float_function
from gridwork.lang.math.floats import (
    bits_of,
    exact_product,
    format_of,
    multiply_pairs,
    normalised,
    ordered_sum,
    pick,
    polynomial,
)
from gridwork.lang.math.hardware import reciprocal
from gridwork.lang.numbers.conversion import bitcast
from gridwork.lang.numbers.intrinsic import intrinsic

_LOG_OF_2 = math.log(2)


def _split_normal(x: Number) -> tuple[Any, Any]:
    """e, in the place of a float's exponent, and f."""
    exponent = (bits_of(x) - bits_of(x.dtype(math.sqrt(0.5)))) & (-1 << format_of(x).fraction_bits)
    return exponent, bitcast(bits_of(x) - exponent, x.dtype) - 1


def _add_exponent(exponent: Number, extra: Any) -> Any:
    dropped = extra.dtype.bits - 32  # Only 32-bit integers convert quickly.
    return fused(extra.dtype(i32(exponent >> dropped)), 2.0 ** (dropped - format_of(extra).fraction_bits), extra)


def _split(x: Number) -> tuple[Any, Any]:
    normal, extra = normalised(x)
    exponent, f = _split_normal(normal)
    return _add_exponent(exponent, extra), f


def _log_near_one(f: Any) -> Any:
    if f.dtype is f32:
        return fused(polynomial(f, LOG) * f, f, f)
    s = f / (2 + f)
    square = s * s
    return fused(s, fused(square, polynomial(square, LOG_OF_RATIO), -f), f)


def _or_special(result: Any, x: Number) -> Any:
    """`result` if x is positive and finite, else the logarithm of x."""
    word = x.dtype.unsigned
    is_ordinary = bitcast(x, word) - 1 < bitcast(x.dtype(math.inf), word) - 1
    return choose(is_ordinary, result, choose(x == 0, -math.inf, fused(x, math.inf, math.inf)))


def log_as_pair(x: Number) -> tuple[Any, Any]:
    """log(x) with 11 bits to spare, which is what exp needs to undo it."""
    e, f = _split(x)
    half_inverse = reciprocal(fused(f, 0.5, 1))
    u = f * half_inverse
    u_low = fused(-0.5 * u, f, f - u) * half_inverse
    square, square_low = exact_product(u, u)
    cube, cube_low = exact_product(square, u)
    twelfth, ln2 = pick(TWELFTH, x), pick(LN2, x)

    series = fused(cube, twelfth[0], u)
    low = fused(cube, twelfth[0], u - series)
    low = fused(fused(square_low, u, cube_low), twelfth[0], low)
    low = fused(u_low, fused(fused(square, 1 / 16, 1 / 4), square, 1), low)
    low = fused(cube, fused(square, polynomial(square, LOG_TAIL), twelfth[1]), low)

    high = fused(e, ln2[0], series)
    low += fused(e, ln2[1], fused(e, ln2[0], -high) + series)
    high, low = ordered_sum(high, low)
    return _or_special(high, x), low


def log_of_one_plus(x: Number, doublings: Int = 0) -> Any:
    """log((1 + x) * 2^doublings)."""
    total, one = 1 + x, bits_of(x.dtype(1))
    exponent, f = _split_normal(total)
    shrink = bitcast(one - min(exponent, one), x.dtype)
    f = fused(x - (total - 1), shrink, f)  # Puts back what the sum rounded away.
    return _or_special(fused(_add_exponent(exponent, x.dtype(doublings)), _LOG_OF_2, _log_near_one(f)), total)


def _log2(x: Number) -> Any:
    e, f = _split(x)
    return _or_special(fused(_log_near_one(f), 1 / _LOG_OF_2, e), x)


@intrinsic(cost=2)
def approximate_log2(x: Number) -> Number:
    """log2 of an f32, within 2^-22: absolute from 1/2 to 2, and relative elsewhere. A subnormal may count as zero."""
    return _log2(x)


@float_function(math.log2, fast=approximate_log2)
def log2(x: Number) -> Number:
    return _log2(x)


@float_function(math.log, fast=lambda x: approximate_log2(x) * _LOG_OF_2, replace=False)
def _log(x: Number) -> Number:
    e, f = _split(x)
    return _or_special(fused(e, _LOG_OF_2, _log_near_one(f)), x)


@float_function(math.log, fast=lambda x, base: approximate_log2(x) / approximate_log2(base), replace=False)
def _log_to_base(x: Number, base: Number) -> Number:
    above, below = log_as_pair(x), log_as_pair(base)
    rough = above[0] / below[0]
    error = fused(-rough, below[1], fused(-rough, below[0], above[0]) + above[1]) / below[0]
    return choose(isfinite(error) & (rough != 0), rough + error, rough)


@replaces(math.log)
def log(x: Number, base: Number | None = None) -> Any:
    return _log(x) if base is None else _log_to_base(x, base)


@float_function(math.log10, fast=lambda x: approximate_log2(x) * math.log10(2))
def log10(x: Number) -> Number:
    # The extra precision makes the logarithm of a power of ten whole, which code that counts digits relies on.
    high, low = multiply_pairs(log_as_pair(x), pick(LOG10_E, x))
    return choose(isfinite(high), high + low, high)


@float_function(math.log1p)
def log1p(x: Number) -> Number:
    return choose(x == 0, x, log_of_one_plus(x))
