"""Sine, cosine and tangent: x is a whole number of quarter turns, plus an angle of about pi/4 at most."""

from __future__ import annotations

import math
from typing import Any

from gridwork.core.aliases import Int, Number
from gridwork.core.dtypes import i32
from gridwork.lang.math.basic import choose, fused, magnitude, round_to_even
from gridwork.lang.math.coefficients import COS, HALF_PI, QUARTER_TURN, SIN, TAN, TURNS_PER_RADIAN
from gridwork.lang.math.dispatch import float_function
from gridwork.lang.math.floats import bits_of, flip_sign, format_of, pick, polynomial
from gridwork.lang.math.hardware import approximate_reciprocal, reciprocal
from gridwork.lang.math.integers import mulhi
from gridwork.lang.numbers.conversion import bitcast
from gridwork.lang.numbers.intrinsic import intrinsic

_HUGE = {32: 2.0**17, 64: 2.0**40}  # From here, three floats do not hold enough of pi.


def _reduce_moderate(x: Number) -> tuple[Any, Any]:
    rounder = format_of(x).rounder
    shifted = fused(x, 2 / math.pi, rounder)
    quarters = shifted - rounder
    for part in pick(QUARTER_TURN, x):
        x = fused(quarters, -part, x)
    return i32(bits_of(shifted)), x


def _reduce_huge(x: Number) -> tuple[Any, Any]:
    """Payne and Hanek's method: multiply by only those digits of 1 / (2 pi) that decide the fraction of a turn."""
    form, width, word, signed = format_of(x), x.dtype.bits, x.dtype.unsigned, x.dtype.signed
    bits = bitcast(x, word)
    significand = (bits & ((1 << form.fraction_bits) - 1)) | (1 << form.fraction_bits)
    exponent = i32(bits >> form.fraction_bits) & (2 * form.bias + 1)
    skipped = max(exponent + (width - form.bias - form.fraction_bits), 0)
    start, shift = skipped // width, word(skipped % width)
    words = [word(pick(TURNS_PER_RADIAN, x)[start + index]) for index in (0, 1, 2, 3)]
    a, b, c = [(words[index] << shift) | (words[index + 1] >> 1 >> (shift ^ (width - 1))) for index in (0, 1, 2)]

    middle = significand * b
    low = middle + mulhi(significand, c)
    # The lower word is read as signed, so that a remainder just below zero does not cancel.
    high = significand * a + mulhi(significand, b) + word(low < middle) + (low >> (width - 1))
    quarters = i32((high + (1 << (width - 3))) >> (width - 2))
    left = signed(high << 2) >> 2
    leading = x.dtype(left)
    trailing = fused(x.dtype(signed(low)), 2.0**-width, x.dtype(left - signed(leading)))

    unit, unit_low = [part * 2.0 ** (2 - width) for part in pick(HALF_PI, x)]
    angle = fused(leading, unit, fused(leading, unit_low, trailing * unit))
    return choose(x < 0, -quarters, quarters), fused(x, 0, flip_sign(angle, bits_of(x)))  # Infinity gives NaN.


def _reduce(x: Number) -> tuple[Any, Any]:
    quarters, angle = _reduce_moderate(x)
    if magnitude(x) >= pick(_HUGE, x):
        quarters, angle = _reduce_huge(x)
    return quarters, angle


def _sine(quarters: Int, angle: Number) -> Any:
    square = angle * angle
    sine = fused(fused(square, angle, 0), polynomial(square, SIN), angle)  # The added 0 makes sin(-0) come out as -0.
    cosine = fused(square, polynomial(square, COS), 1)
    return flip_sign(choose((quarters & 1) != 0, cosine, sine), angle.dtype.signed(quarters) << (angle.dtype.bits - 2))


def sin_and_cos(x: Number) -> tuple[Any, Any]:
    quarters, angle = _reduce(x)
    return _sine(quarters, angle), _sine(quarters + 1, angle)


def sin_and_cos_of_turn(fraction: Number, like: Number) -> tuple[Any, Any]:
    """The sine and cosine of `fraction / 2^32` of a turn, where `fraction` is a `u32`."""
    quarters, angle = i32((fraction + 2**29) >> 30), like.dtype(i32(fraction << 2)) * (math.pi * 2.0**-33)
    return _sine(quarters, angle), _sine(quarters + 1, angle)


def sin_of_half_turns(x: Number) -> Any:
    """sin(pi x), for x small enough to have a fraction."""
    quarters = round_to_even(2 * x)
    left, half_pi = fused(x, 2, -quarters), pick(HALF_PI, x)
    return _sine(i32(x.dtype.signed(quarters)), fused(left, half_pi[0], left * half_pi[1]))


@intrinsic(cost=3)
def approximate_sin(x: Number) -> Number:
    """The sine of an f32, within 2^-20.5 from -2 pi to 2 pi, and less accurate further out."""
    return _sine(*_reduce_moderate(x))


@intrinsic(cost=3)
def approximate_cos(x: Number) -> Number:
    """The cosine of an f32, within 2^-20.5 from -2 pi to 2 pi, and less accurate further out."""
    quarters, angle = _reduce_moderate(x)
    return _sine(quarters + 1, angle)


@float_function(math.sin, fast=approximate_sin)
def sin(x: Number) -> Number:
    return _sine(*_reduce(x))


@float_function(math.cos, fast=approximate_cos)
def cos(x: Number) -> Number:
    quarters, angle = _reduce(x)
    return _sine(quarters + 1, angle)


@float_function(math.tan, fast=lambda x: approximate_sin(x) * approximate_reciprocal(approximate_cos(x)))
def tan(x: Number) -> Number:
    quarters, angle = _reduce(x)
    square = angle * angle
    cube, series = square * angle, polynomial(square, TAN)
    tangent = fused(cube, series, angle)
    lost = fused(cube, series, angle - tangent)
    inverse = reciprocal(-tangent)
    inverse = fused(inverse, fused(inverse, lost, fused(inverse, tangent, 1)), inverse)
    return choose((quarters & 1) != 0, inverse, tangent)
