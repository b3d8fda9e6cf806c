"""The hyperbolic functions and their inverses."""

from __future__ import annotations

import math
from typing import Any

from gridwork.core.aliases import Number
from gridwork.lang.math.basic import choose, fused, magnitude, square_root
from gridwork.lang.math.coefficients import SINH, TANH
from gridwork.lang.math.dispatch import float_function
from gridwork.lang.math.exponentials import LOG2_OF_E, approximate_exp2, exp_in_parts, half_expm1, scale
from gridwork.lang.math.floats import polynomial, with_sign
from gridwork.lang.math.hardware import approximate_reciprocal, has_approximations, reciprocal
from gridwork.lang.math.logarithms import log_of_one_plus

_DWARFS_ONE = 2.0**30  # Adding 1 to the square of this changes nothing.


def _half_exp(x: Number) -> Any:
    p, exponent = exp_in_parts(x)
    return scale(1 + p, exponent - 1)


@float_function(math.sinh)
def sinh(x: Number) -> Number:
    size, square = magnitude(x), x * x
    half = _half_exp(size)
    small = fused(square * polynomial(square, SINH), size, size)
    return with_sign(choose(size < 1, small, fused(reciprocal(half), -0.25, half)), x)


@float_function(math.cosh)
def cosh(x: Number) -> Number:
    half = _half_exp(magnitude(x))
    return max(fused(reciprocal(half), 0.25, half), 1)


def _tanh_by_hardware(x: Number) -> Any:
    """tanh by the hardware's approximations. Its error is small beside 1, but not beside a result near 0."""
    return fused(approximate_reciprocal(approximate_exp2(x * (2 * LOG2_OF_E)) + 1), -2, 1)


@float_function(math.tanh, fast=_tanh_by_hardware)
def tanh(x: Number) -> Number:
    size = magnitude(x)
    if has_approximations(x):
        square = x * x
        small = fused(square * polynomial(square, TANH), size, size)
        return with_sign(choose(size < 0.875, small, _tanh_by_hardware(size)), x)
    half = half_expm1(2 * min(size, 20))
    return with_sign(half / (half + 1), x)


@float_function(math.asinh)
def asinh(x: Number) -> Number:
    size = magnitude(x)
    is_large = size > _DWARFS_ONE
    above_one = fused(size, size / (1 + square_root(fused(x, x, 1))), size)
    return with_sign(log_of_one_plus(choose(is_large, size, above_one) - x.dtype(is_large), is_large), x)


@float_function(math.acosh)
def acosh(x: Number) -> Number:
    excess, is_large = x - 1, x > _DWARFS_ONE
    above_one = excess + square_root(fused(excess, excess, 2 * excess))
    return choose(x < 1, math.nan, log_of_one_plus(choose(is_large, excess, above_one), is_large))


@float_function(math.atanh)
def atanh(x: Number) -> Number:
    size = magnitude(x)
    result = 0.5 * log_of_one_plus(2 * fused(size, size / (1 - size), size))
    return choose(size > 1, math.nan, with_sign(result, x))
