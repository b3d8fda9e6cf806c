"""Arcsine, arccosine and arctangent."""

from __future__ import annotations

import math
from typing import Any

from gridwork.core.aliases import Bool, Number
from gridwork.lang.math.basic import choose, fused, magnitude, square_root
from gridwork.lang.math.coefficients import ASIN, ATAN, HALF_PI
from gridwork.lang.math.dispatch import float_function
from gridwork.lang.math.floats import bits_of, pick, polynomial, with_sign
from gridwork.lang.math.hardware import reciprocal


def _quarter_turns_minus(quarters: int, angle: Number) -> Any:
    high, low = pick(HALF_PI, angle)
    return quarters * high - (angle - quarters * low)


def _reduced_asin(size: Number) -> Any:
    """asin(size) up to 1/2. Above that, acos(size) / 2."""
    is_large = size > 0.5
    square = choose(is_large, fused(size, -0.5, 0.5), size * size)
    sine = choose(is_large, square_root(square), size)
    return fused(square * sine, polynomial(square, ASIN), sine)


@float_function(math.asin)
def asin(x: Number) -> Number:
    angle = _reduced_asin(magnitude(x))
    return with_sign(choose(magnitude(x) > 0.5, _quarter_turns_minus(1, 2 * angle), angle), x)


@float_function(math.acos)
def acos(x: Number) -> Number:
    angle = _reduced_asin(magnitude(x))
    near_end = choose(x < 0, _quarter_turns_minus(2, 2 * angle), 2 * angle)
    return choose(magnitude(x) > 0.5, near_end, _quarter_turns_minus(1, with_sign(angle, x)))


def _atan_of_slope(slope: Number, is_inverted: Bool) -> Any:
    square = slope * slope
    angle = fused(square * polynomial(square, ATAN), slope, slope)
    return choose(is_inverted, _quarter_turns_minus(1, angle), angle)


@float_function(math.atan)
def atan(x: Number) -> Number:
    size = magnitude(x)
    return with_sign(_atan_of_slope(choose(size > 1, reciprocal(size), size), size > 1), x)


@float_function(math.atan2)
def atan2(y: Number, x: Number) -> Number:
    rise, run = magnitude(y), magnitude(x)
    is_steep = rise > run
    slope = choose(is_steep, run, rise) / choose(is_steep, rise, run)
    slope = choose(rise == run, x.dtype(rise != 0), slope)  # Two zeros, or two infinities.
    angle = _atan_of_slope(slope, is_steep)
    return with_sign(choose(bits_of(x) < 0, _quarter_turns_minus(2, angle), angle), y)
