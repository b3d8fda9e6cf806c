"""Powers and roots."""

from __future__ import annotations

import math
from typing import Any

from gridwork.core.aliases import Number
from gridwork.core.dtypes import f32
from gridwork.frontend.registry import in_cpython
from gridwork.frontend.values import Scalar
from gridwork.lang.math.basic import choose, fused, isfinite, magnitude, round_towards_zero, square_root
from gridwork.lang.math.dispatch import elementwise, float_function
from gridwork.lang.math.exponentials import approximate_exp2, exp2_in_range, exp_of_pair
from gridwork.lang.math.floats import (
    exact_product,
    multiply_pairs,
    with_sign,
)
from gridwork.lang.math.hardware import approximate_rsqrt, approximate_sqrt, full_range_rsqrt
from gridwork.lang.math.logarithms import approximate_log2, log2, log_as_pair

_LARGEST_MULTIPLIED_POWER = 64


@float_function(math.sqrt, fast=approximate_sqrt)
def sqrt(x: Number) -> Number:
    return square_root(x)


@elementwise
@float_function(fast=approximate_rsqrt)
def rsqrt(x: Number, /) -> Number:
    """`1 / sqrt(x)`."""
    return full_range_rsqrt(x) if x.dtype is f32 else 1 / square_root(x)


@in_cpython
def _constant(x: Scalar) -> Any:
    return x.value.constant


@in_cpython
def _is_small_whole(y: Scalar) -> bool:
    return y.value.constant in range(-_LARGEST_MULTIPLIED_POWER, _LARGEST_MULTIPLIED_POWER + 1)


def _pair_power(pair: Any, n: int) -> tuple[Any, Any]:
    if n == 1:
        return pair
    half = _pair_power(pair, n // 2)
    high, low = exact_product(half[0], half[0])
    square = high, fused(half[0] + half[0], half[1], low)
    return multiply_pairs(square, pair) if n % 2 else square


def _whole_power(x: Number, n: int) -> Any:
    """Repeated products that carry their rounding errors along."""
    if n == 0:
        return x.dtype(1)
    base = x if n > 0 else 1 / x
    high, low = _pair_power((base, x.dtype(0) if n > 0 else fused(-base, x, 1) * base), abs(n))
    return choose(isfinite(low) & (high != 0), high + low, high)


def _plain_power(x: Number, n: int) -> Any:
    if n <= 1:
        return x if n else x.dtype(1)
    half = _plain_power(x, n // 2)
    return half * half * x if n % 2 else half * half


def _with_sign_of_power(size: Number, x: Number, y: Number) -> Any:
    """x^y, given |x|^y."""
    is_whole = round_towards_zero(y) == y
    is_odd = is_whole & (round_towards_zero(0.5 * y) != 0.5 * y)
    result = choose(is_odd, with_sign(size, x), size)
    result = choose((x < 0) & (x > -math.inf) & ~is_whole, math.nan, result)
    return choose((y == 0) | (x == 1) | ((x == -1) & (magnitude(y) == math.inf)), 1, result)


def _fast_pow(x: Number, y: Number) -> Any:
    if _is_small_whole(y):
        n = int(_constant(y))
        return _plain_power(x if n >= 0 else 1 / x, abs(n))
    if _constant(y) in (0.5, 1.5):
        return _plain_power(approximate_sqrt(x), int(2 * _constant(y)))
    if _constant(y) in (-0.5, -1.5):
        return _plain_power(approximate_rsqrt(x), int(-2 * _constant(y)))
    return _with_sign_of_power(approximate_exp2(y * approximate_log2(magnitude(x))), x, y)


@float_function(math.pow, fast=_fast_pow)
def power(x: Number, y: Number) -> Number:
    if _is_small_whole(y):
        return _whole_power(x, int(_constant(y)))
    if _constant(y) in (0.5, -0.5, 1.5, -1.5):
        x = choose(x == -math.inf, math.inf, x + 0.0)  # Unlike a square root, a power ignores these two signs.
        if _constant(y) > 0:
            return square_root(x) if _constant(y) == 0.5 else x * square_root(x)
        return rsqrt(x) if _constant(y) == -0.5 else 1 / square_root(x) / x
    logarithm = log_as_pair(magnitude(x))
    high, low = exact_product(y, logarithm[0])
    return _with_sign_of_power(exp_of_pair(high, fused(y, logarithm[1], low)), x, y)


@float_function(math.cbrt)
def cbrt(x: Number) -> Number:
    size = magnitude(x)
    guess = exp2_in_range(log2(size) * (1 / 3))
    square, square_low = exact_product(guess, guess)
    quotient = size / square
    root = fused(fused(-square_low, guess / square, quotient - guess), 1 / 3, guess)  # One step of Newton's method.
    return choose((size > 0) & (size < math.inf), with_sign(root, x), x)
