"""The error and gamma functions."""

from __future__ import annotations

import math
from typing import Any

from gridwork.core.aliases import Number
from gridwork.core.dtypes import i32
from gridwork.lang.math import coefficients
from gridwork.lang.math.basic import choose, fused, isfinite, magnitude, round_down, round_up
from gridwork.lang.math.coefficients import ERF, ERF_TAIL, ERFC, LOG_PI, LOG_ROOT_TWO_PI, STIRLING
from gridwork.lang.math.dispatch import float_function
from gridwork.lang.math.exponentials import exp2_in_range, exp_in_parts, exp_of_pair, scale
from gridwork.lang.math.floats import (
    add_pairs,
    exact_product,
    exact_sum,
    multiply_pairs,
    ordered_sum,
    pick,
    polynomial,
    with_sign,
)
from gridwork.lang.math.hardware import reciprocal
from gridwork.lang.math.logarithms import log_as_pair
from gridwork.lang.math.trigonometry import sin_of_half_turns

_ERF_IS_ONE = {32: 4.0, 64: 6.0}
_ERFC_IS_ZERO = {32: 10.5, 64: 27.5}
_STIRLING_FROM = 8
_REFLECT_BELOW = -20  # The zeros of lgamma lie above this, and there the reflection formula would cancel.


@float_function(math.erf)
def erf(x: Number) -> Number:
    size = magnitude(x)
    large = 1 - exp2_in_range(polynomial(min(size, pick(_ERF_IS_ONE, x)) - 1, ERF_TAIL))
    return choose(size < 1, fused(polynomial(x * x, ERF), x, x), with_sign(large, x))


@float_function(math.erfc)
def erfc(x: Number) -> Number:
    size = min(magnitude(x), pick(_ERFC_IS_ZERO, x))
    inverse = reciprocal(size + 3)
    q = (size - 3) * inverse
    q = fused(fused(-q, size, fused(q + 1, -3, size)), inverse, q)
    excess = polynomial(q, ERFC)

    inverse = reciprocal(fused(size, 2, 1))
    ratio = fused(excess, inverse, inverse)
    ratio_low = ((fused(ratio, -2 * size, 1) - ratio) + excess) * inverse
    p, exponent = exp_in_parts(*exact_product(-size, size))
    tail = scale(ratio + fused(p, ratio, fused(p, ratio_low, ratio_low)), exponent)
    return choose(x < 0, 2 - tail, tail)


def _log_of_pair(pair: Any) -> tuple[Any, Any]:
    high, low = log_as_pair(magnitude(pair[0]))
    return high, low + pair[1] / pair[0]


def _negated(pair: Any) -> tuple[Any, Any]:
    return -pair[0], -pair[1]


def _stirling(z: Number) -> tuple[Any, Any]:
    inverse = 1 / z[0]
    less_half = add_pairs(z, (-0.5, 0.0))
    total = multiply_pairs(less_half, add_pairs(_log_of_pair(z), (-1.0, 0.0)))
    constant, constant_low = pick(LOG_ROOT_TWO_PI, inverse)
    rest = exact_sum(
        inverse.dtype(constant - 0.5), fused(polynomial(inverse * inverse, STIRLING), inverse, constant_low)
    )
    return add_pairs(total, rest)


def _log_gamma(x: Number) -> tuple[Any, Any, Any]:
    """log |gamma(x)| as a pair, and a number with the sign of gamma(x). Poles and overflow give no finite answer."""
    zero, reflects = x.dtype(0), x < _REFLECT_BELOW
    z, divisor = (choose(reflects, -x, x), zero), (x.dtype(1), zero)
    for step in range(i32(round_up(_STIRLING_FROM - z[0]))):  # gamma(z) = gamma(z + 1) / z
        divisor = multiply_pairs(divisor, z)
        z = exact_sum(x, x.dtype(i32(step) + 1))
    logarithm = _stirling(z)
    if reflects:  # gamma(x) = pi / (-x sin(pi x) gamma(-x))
        divisor = exact_product(-x, sin_of_half_turns(x))
        logarithm = add_pairs(_negated(logarithm), pick(LOG_PI, x))
    high, low = ordered_sum(*add_pairs(logarithm, _negated(_log_of_pair(divisor))))
    return high, low, divisor[0]


def _is_pole(x: Number) -> Any:
    return (x <= 0) & (round_down(x) == x)


@float_function(math.gamma)
def gamma(x: Number) -> Number:
    high, low, sign = _log_gamma(min(x, 200))
    return choose(_is_pole(x), choose(x == 0, 1 / x, math.nan), with_sign(exp_of_pair(high, low), sign))


@float_function(math.lgamma)
def lgamma(x: Number) -> Number:
    result = _log_gamma(x)[0]
    for zero, table in ((1, coefficients.LOG_GAMMA_NEAR_1), (2, coefficients.LOG_GAMMA_NEAR_2)):
        result = choose(magnitude(x - zero) < 0.25, fused(x - zero, polynomial(x - zero, table), 0), result)
    return choose(x != x, x, choose(isfinite(result) & ~_is_pole(x), result, math.inf))
