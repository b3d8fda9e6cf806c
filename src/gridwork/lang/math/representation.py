"""Functions of how a float is stored: its exponent and its neighbours."""

from __future__ import annotations

import math
from typing import Any

from gridwork.core.aliases import Int, Number
from gridwork.core.dtypes import f32, i32, i64
from gridwork.frontend.evaluate.calls import call
from gridwork.frontend.registry import builtin, in_cpython, replaces
from gridwork.lang.differentiable import is_differentiating, with_gradient_of, with_rule, without_gradient
from gridwork.lang.math.basic import choose, copysign, isfinite, magnitude, round_towards_zero
from gridwork.lang.math.dispatch import float_function, float_type
from gridwork.lang.math.exponentials import scale
from gridwork.lang.math.floats import bits_of, format_of, normalised, with_sign
from gridwork.lang.numbers.conversion import as_type, bitcast, cast, expect_integer, is_narrow_float
from gridwork.lang.numbers.deferred import defer


def fraction_and_exponent(x: Number) -> tuple[Any, Any]:
    """`frexp`, with the exponent as an `i32`."""
    form, size = format_of(x), magnitude(x)
    normal, extra = normalised(size)
    exponent = (bits_of(normal) >> form.fraction_bits) - (form.bias - 1)
    fraction = with_sign(bitcast(bits_of(normal) - (exponent << form.fraction_bits), x.dtype), x)
    is_ordinary = (size > 0) & (size < math.inf)
    return choose(is_ordinary, fraction, x), choose(is_ordinary, i32(exponent) + i32(extra), 0)


def times_power_of_two(x: Number, n: Int) -> Any:
    """`ldexp`, for an `i32` that is far from overflowing. Starting from the fraction avoids rounding twice."""
    fraction, exponent = fraction_and_exponent(x)
    bias = format_of(x).bias
    return scale(fraction, x.dtype.signed(min(max(exponent + n, -bias - 64), bias + 64) + 2 * bias))


@float_function(math.frexp, steps=True)
def frexp(x: Number) -> Any:
    fraction, exponent = fraction_and_exponent(x)
    return fraction, i64(exponent)


@builtin(math.ldexp)
def ldexp(x: Number, n: Int) -> Any:
    result = float_type("ldexp", x, expect_integer(n, "The exponent of `ldexp`"))
    n = cast(i32, call(max, call(min, n, 4096), -4096))
    if result.adaptive:
        return defer(_scaled, [as_type(x, result), n], (result.dtype,))[0]
    x = cast(result.dtype, x)
    return as_type(_scaled(cast(f32, x) if is_narrow_float(x.dtype) else x, n), result)


@in_cpython
def _scaled(x: Number, n: Int) -> Any:
    return with_rule("ldexp", "ldexp", (x, n), lambda: call(times_power_of_two, x, n))


@float_function(math.modf, steps=True)
def modf(x: Number) -> Any:
    whole = round_towards_zero(x)
    return copysign(choose(whole == x, 0, x - whole), x), whole


@in_cpython
def _in_own_type(name: str, body: Any, *numbers: Any) -> Any:
    """Call `body` in the numbers' float type, even a narrow one, whose neighbours are not those of an `f32`."""
    result = float_type(name, *numbers)
    if result.adaptive:
        return defer(body, [as_type(number, result) for number in numbers], (result.dtype,))[0]
    return as_type(call(body, *(cast(result.dtype, number) for number in numbers)), result)


def _next_float(x: Number, target: Any) -> Any:
    bits = bitcast(x, x.dtype.unsigned)
    stepped = bitcast(choose((target > x) == (x > 0), bits + 1, bits - 1), x.dtype)
    stepped = choose(x == 0, copysign(bitcast(bits.dtype(1), x.dtype), target), stepped)
    return choose((x != x) | (target != target), x + target, choose(x == target, target, stepped))


def _gap(x: Number) -> Any:
    size = abs(x)
    neighbour = _next_float(size, choose(size == x.dtype.max, x.dtype(0), x.dtype(math.inf)))
    return choose(size == math.inf, size, abs(neighbour - size))


@replaces(math.nextafter)
def nextafter(x: Number, y: Number) -> Any:
    found = _in_own_type("nextafter", _next_float, without_gradient(x), without_gradient(y))
    return with_gradient_of(type(found)(x), found) if is_differentiating() else found


@replaces(math.ulp)
def ulp(x: Number) -> Any:
    return _in_own_type("ulp", _gap, without_gradient(x))


@replaces(math.isclose)
def isclose(a: Number, b: Number, *, rel_tol: Number = 1e-09, abs_tol: Number = 0.0) -> Any:
    distance = abs(a * 1.0 - b)
    return (a == b) | (isfinite(distance) & (distance <= max(rel_tol * max(abs(a), abs(b)), abs_tol)))
