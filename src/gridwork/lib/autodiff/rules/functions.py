"""The derivatives of the math functions. They are kernel code, and so can be differentiated in their turn."""

from __future__ import annotations

import cmath
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gridwork.core.aliases import Number
from gridwork.frontend.evaluate.calls import call
from gridwork.frontend.values import scalar
from gridwork.ir.nodes import Op, Value
from gridwork.lang.differentiable import PASSES
from gridwork.lang.math.basic import choose, rint
from gridwork.lang.math.lengths import scaling
from gridwork.lang.math.powers import rsqrt
from gridwork.lang.numbers.complex_numbers import from_parts
from gridwork.lang.numbers.conversion import value_of
from gridwork.lib.autodiff.emitting import gradient_type, plus
from gridwork.lib.autodiff.rules.arithmetic import scaled

STEPS = ("floor", "ceil", "trunc", "rint", "floor_divide", "isnan", "isinf", "isfinite", "signbit")  # No gradient.
_LN_2, _LN_10, _BELL = math.log(2), math.log(10), 2 / math.sqrt(math.pi)
_BERNOULLI = (1 / 12, -691 / 32760, 1 / 132, -1 / 240, 1 / 252, -1 / 120, 1 / 12)  # B(2n) / 2n, the last first.


def _digamma(x: Number) -> Number:
    z, total = choose(x < 0.5, 1 - x, x), x.dtype(0)
    for _ in range(10):  # The series is accurate from 10 on.
        total, z = total - 1 / z, z + 1
    series = x.dtype(0)
    for coefficient in _BERNOULLI:
        series = (series + coefficient) / (z * z)
    total += math.log(z) - 0.5 / z - series
    return choose(x < 0.5, total - math.pi / math.tan(math.pi * (x - rint(x))), total)


def _power(r: Number, x: Number, y: Number) -> Any:
    lower = math.pow(x, y - 1)
    return choose((y == 0) & (lower - lower != 0), 0, y * lower), choose(x == 0, 0, r * math.log(x))


def _shares(power: Any, a: Number, b: Number) -> Any:
    """Of two powers in their sum. Equal infinities have half each."""
    gap = choose((a == b) & math.isinf(a), 0, a - b)
    return 1 / (1 + power(-gap)), 1 / (1 + power(gap))


def _log(r: Number, x: Number, base: Number | None = None) -> Any:
    return 1 / x if base is None else (1 / (x * math.log(base)), -r / (base * math.log(base)))


def _angle(r: Number, y: Number, x: Number) -> Any:
    length = math.hypot(x, y)
    return x / length / length, -y / length / length


def _remainder(r: Number, x: Number, y: Number) -> Any:
    return 1, -rint((x - r) / y)


def _tanh(r: Number, x: Number) -> Any:
    """`1 - r * r` would lose all of its digits where `r` is near 1."""
    small = math.exp(-2 * abs(x)) if abs(x) > 1 else (1 - r) / (1 + r)
    return 4 * small / ((1 + small) * (1 + small))


# Each takes the result and the arguments, and gives the slope along each argument.
_SLOPES: dict[str, Callable[..., Any]] = {
    "exp": lambda r, x: r,
    "exp2": lambda r, x: r * _LN_2,
    "expm1": lambda r, x: math.exp(x),
    "log": _log,
    "log2": lambda r, x: 1 / (x * _LN_2),
    "log10": lambda r, x: 1 / (x * _LN_10),
    "log1p": lambda r, x: 1 / (1 + x),
    "logaddexp": lambda r, a, b: _shares(math.exp, a, b),
    "logaddexp2": lambda r, a, b: _shares(math.exp2, a, b),
    "sqrt": lambda r, x: 0.5 / r,
    "rsqrt": lambda r, x: -0.5 * r / x,
    "cbrt": lambda r, x: 1 / (3 * r * r),
    "pow": _power,
    "sin": lambda r, x: math.cos(x),
    "cos": lambda r, x: -math.sin(x),
    "tan": lambda r, x: 1 + r * r,
    "asin": lambda r, x: rsqrt((1 - x) * (1 + x)),
    "acos": lambda r, x: -rsqrt((1 - x) * (1 + x)),
    "atan": lambda r, x: 1 / (1 + x * x),
    "atan2": _angle,
    "sinh": lambda r, x: math.cosh(x),
    "cosh": lambda r, x: math.sinh(x),
    "tanh": _tanh,
    "asinh": lambda r, x: 1 / math.hypot(x, 1),
    "acosh": lambda r, x: rsqrt(x - 1) * rsqrt(x + 1),
    "atanh": lambda r, x: 1 / ((1 - x) * (1 + x)),
    "erf": lambda r, x: _BELL * math.exp(-x * x),
    "erfc": lambda r, x: -_BELL * math.exp(-x * x),
    "gamma": lambda r, x: r * _digamma(x),
    "lgamma": lambda r, x: _digamma(x),
    "hypot": lambda r, *sides: tuple([choose(r == 0, 0, side / r) for side in sides]),
    "fma": lambda r, a, b, c: (b, a, 1),
    "fabs": lambda r, x: np.sign(x),
    "copysign": lambda r, x, sign: np.sign(x) * np.sign(r),
    "heaviside": lambda r, x, at_zero: (0, r.dtype(x == 0)),
    "ldexp": lambda r, x, n: math.ldexp(r.dtype(1), n),
    "fmod": _remainder,
    "remainder": _remainder,
    "modulo": _remainder,
    "dist": lambda r, a, b: (np.sign(a - b), np.sign(b - a)),
    "length": lambda r, total, largest: choose(total == 0, 0, 0.5 * r / total),
}
# These have two results. Each gives the slopes of as many of those as have any.
_SLOPES_OF_PAIRS: dict[str, Callable[..., Any]] = {
    "frexp": lambda fraction, exponent, x: (math.ldexp(x.dtype(1), -exponent),),
    "modf": lambda fraction, whole, x: (1,),
    "add_square": lambda r, rest, total, lost, side, largest: ((1, 0, 2 * side * scaling(largest)[0] ** 2),),
    "rect": lambda x, y, length, angle: ((math.cos(angle), -y), (math.sin(angle), x)),
}
_COMPLEX_SLOPES: dict[str, Callable[..., Any]] = {
    "cmath.exp": lambda w, z: w,
    "cmath.log": lambda w, z: 1 / z,
    "cmath.sqrt": lambda w, z: 0.5 / w,
    "cmath.sin": lambda w, z: cmath.cos(z),
    "cmath.cos": lambda w, z: -cmath.sin(z),
    "cmath.tan": lambda w, z: 1 / cmath.cos(z) ** 2,
    "cmath.sinh": lambda w, z: cmath.cosh(z),
    "cmath.cosh": lambda w, z: cmath.sinh(z),
    "cmath.tanh": lambda w, z: 1 / cmath.cosh(z) ** 2,
    "cmath.asin": lambda w, z: 1 / cmath.cos(w),
    "cmath.acos": lambda w, z: -1 / cmath.sin(w),
    "cmath.atan": lambda w, z: 1 / (1 + z * z),
    "cmath.asinh": lambda w, z: 1 / cmath.cosh(w),
    "cmath.acosh": lambda w, z: 1 / cmath.sinh(w),
    "cmath.atanh": lambda w, z: 1 / (1 - z * z),
}


def has_rule(name: str) -> bool:
    return name in STEPS or any(name in table for table in (_SLOPES, _SLOPES_OF_PAIRS, _COMPLEX_SLOPES))


def _by_parts(slope: Any, real: Number, imaginary: Number, x: Number, y: Number) -> Any:
    change = slope(from_parts(real, imaginary), from_parts(x, y))
    return (change.real, -change.imag), (change.imag, change.real)


def reverse(op: Op, seeds: list[Any]) -> list[Value | None]:
    callee = op.attrs["callee"]
    inputs, name = op.operands[: callee.inputs], callee.rule
    if name is PASSES:
        return [_as_gradient_of(*pair) for pair in zip(inputs, seeds, strict=False)]
    numbers = list(map(scalar, (*op.results, *inputs)))
    if name in _COMPLEX_SLOPES:
        rows = call(_by_parts, _COMPLEX_SLOPES[name], *numbers)
    else:
        rows = (call(_SLOPES[name], *numbers),) if name in _SLOPES else call(_SLOPES_OF_PAIRS[name], *numbers)
    gradients: list[Any] = [None] * len(inputs)
    for seed, row in zip(seeds, rows, strict=False):
        for at, slope in enumerate(row if isinstance(row, tuple) else (row,)) if seed else ():
            term = scaled(seed, value_of(slope, seed.type))
            gradients[at] = plus(gradients[at], term) if gradients[at] else term
    return gradients


def _as_gradient_of(value: Value, gradient: Value | None) -> Value | None:
    return gradient and value_of(scalar(gradient), gradient_type(value.type))
