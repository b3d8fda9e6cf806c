"""Exponentials: 2^n times a polynomial in what is left of the argument."""

from __future__ import annotations

import math
from typing import Any

from gridwork.core.aliases import Int, Number
from gridwork.core.dtypes import f32
from gridwork.lang.math.basic import choose, fused
from gridwork.lang.math.coefficients import EXP, EXP2, LN2, LOG2_E
from gridwork.lang.math.dispatch import float_function
from gridwork.lang.math.floats import bits_of, format_of, pick, polynomial
from gridwork.lang.math.hardware import has_approximations, saturate
from gridwork.lang.numbers.conversion import bitcast
from gridwork.lang.numbers.intrinsic import intrinsic

LOG2_OF_E = 1 / math.log(2)
_REACH = {32: 112.0, 64: 768.0}  # Well past where exp overflows or vanishes.


def _round_product(x: Number, factor: float, offset: int) -> tuple[Any, Any]:
    """The whole number n nearest to `x * factor`, and an integer whose low bits are `n + offset`."""
    rounder = format_of(x).rounder + offset
    shifted = fused(x, factor, rounder)
    return shifted - rounder, bits_of(shifted)


def _as_power(biased: Int, like: Number) -> Any:
    return bitcast(biased << format_of(like).fraction_bits, like.dtype)


def scale(x: Number, twice_biased: Int) -> Any:
    """`x * 2^n`, given n plus twice the bias. It takes two steps, so that the result can overflow or be subnormal."""
    half = twice_biased >> 1
    return x * _as_power(half, x) * _as_power(twice_biased - half, x)


def _within_reach(x: Number) -> Any:
    reach = pick(_REACH, x)
    return min(max(x, -reach), reach)


def _split(x: Number, low: Number, offset: int) -> tuple[Any, Any, Any]:
    """`n + offset`, `r` and `tail`, with exp(x + low) = 2^n (1 + r + tail). Only `tail` is rounded."""
    ln2 = pick(LN2, x)
    n, biased = _round_product(x, LOG2_OF_E, offset)
    r = fused(n, -ln2[0], x)
    rest = n * -ln2[1] if low is None else fused(n, -ln2[1], low)
    whole = r + rest
    return biased, r, fused(whole * whole, polynomial(whole, EXP), rest)


def exp_in_parts(x: Number, low: Number | None = None) -> tuple[Any, Any]:
    """`p` and an exponent for `scale`, with exp(x + low) = 2^n (1 + p)."""
    bounded = _within_reach(x)
    biased, r, tail = _split(bounded, None if low is None else choose(bounded == x, low, 0), 2 * format_of(x).bias)
    return r + tail, biased


def exp_of_pair(high: Number, low: Number) -> Any:
    """exp(high + low). The error before the last rounding is under half an ulp, so an exact result stays exact."""
    p, exponent = exp_in_parts(high, low)
    return scale(1 + p, exponent)


def half_expm1(x: Number) -> Any:
    """(exp(x) - 1) / 2, for x from -40 to just past where exp overflows."""
    biased, r, tail = _split(x, None, format_of(x).bias - 1)
    half_power = _as_power(biased, x)
    return fused(half_power, tail, fused(half_power, r, half_power - 0.5))


def _exp2_in_parts(x: Number, offset: int) -> tuple[Any, Any]:
    n, biased = _round_product(x, 1.0, offset)
    r = x - n
    return fused(polynomial(r, EXP2), r, 1), biased


def exp2_in_range(x: Number) -> Any:
    """2^x, where that is a normal number."""
    if has_approximations(x):
        return approximate_exp2(x)
    fraction, biased = _exp2_in_parts(x, format_of(x).bias)
    return fraction * _as_power(biased, x)


def _exp2(x: Number) -> Any:
    reach = 1.5 * pick(_REACH, x)
    return scale(*_exp2_in_parts(min(max(x, -reach), reach), 2 * format_of(x).bias))


@intrinsic(cost=2)
def approximate_exp2(x: Number) -> Number:
    """2^x for an f32, within 2 ulp of the nearest float. A subnormal result may be zero."""
    return _exp2(x)


def _exp_by_hardware(x: Number) -> Any:
    # The saturation is free, and keeps 2^n normal. Past that, the instruction overflows or vanishes by itself.
    rounder, log2_e = format_of(x).rounder, pick(LOG2_E, x)
    shifted = fused(saturate(fused(x, LOG2_OF_E / 253, 126 / 253)), 253, rounder + 1)
    r = fused(x, log2_e[1], fused(x, log2_e[0], (rounder + 127) - shifted))
    return approximate_exp2(r) * _as_power(bits_of(shifted), x)


@float_function(math.exp, fast=lambda x: approximate_exp2(x * LOG2_OF_E))
def exp(x: Number) -> Number:
    if has_approximations(x):
        return _exp_by_hardware(x)
    x, ln2 = _within_reach(x), pick(LN2, x)
    n, biased = _round_product(x, LOG2_OF_E, 2 * format_of(x).bias)
    r = fused(n, -ln2[1], fused(n, -ln2[0], x))
    return scale(fused(fused(polynomial(r, EXP), r, 1), r, 1), biased)


@float_function(math.exp2, fast=approximate_exp2)
def exp2(x: Number) -> Number:
    if has_approximations(x):
        tiny = x < -126
        return approximate_exp2(choose(tiny, x + 64, x)) * choose(tiny, f32(2.0**-64), 1)
    return _exp2(x)


@float_function(math.expm1)
def expm1(x: Number) -> Number:
    highest = (format_of(x).bias + 1.25) * math.log(2)
    return choose(abs(x) < 2.0**-60, x, 2 * half_expm1(min(max(x, -40), highest)))
