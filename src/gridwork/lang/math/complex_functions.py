"""Python's `cmath`. The inverse functions follow Kahan, so the sign of a zero chooses the side of a branch cut."""

from __future__ import annotations

import cmath
import functools
import math
from collections.abc import Callable
from typing import Any

from gridwork.core.aliases import Bool, Number
from gridwork.core.dtypes import f32
from gridwork.frontend.evaluate.calls import call
from gridwork.frontend.registry import builtin, replaces
from gridwork.frontend.values import Scalar
from gridwork.lang.math import representation
from gridwork.lang.math.basic import choose, copysign, fused, magnitude
from gridwork.lang.math.dispatch import float_function
from gridwork.lang.math.floats import add_pairs, exact_product
from gridwork.lang.math.trigonometry import sin_and_cos
from gridwork.lang.numbers.complex_numbers import from_parts
from gridwork.lang.numbers.conversion import expect_number, split_complex

Parts = tuple[Any, Any]


def _complex_function(original: Any, replace: bool = True) -> Callable[[Any], Any]:
    """Define a function of a complex number by kernel code from its two parts to the result's."""

    def register(body: Any) -> Any:
        on_parts = float_function(results=2, name=f"cmath.{original.__name__}")(body)

        @builtin(*[original] if replace else [])
        @functools.wraps(body)
        def rule(z: Number) -> Any:
            if not isinstance(expect_number(z, f"`cmath.{original.__name__}`"), Scalar):
                try:
                    return original(z)
                except (ValueError, OverflowError):
                    pass  # A kernel's floats never raise.
            return from_parts(*call(on_parts, *split_complex(z)))

        return rule

    return register


def _times(size: Number, factor: Number) -> Any:
    """A product in which a zero factor beats an infinite size."""
    return choose(factor == 0, factor * copysign(1, size), size * factor)


def _keeping_extremes(size: Number, factor: Number) -> Any:
    """A product in which a zero or an infinite size beats a NaN factor."""
    return choose((factor != factor) & ((size == 0) | math.isinf(size)), size, size * factor)


def _is_infinite(x: Number, y: Number) -> Any:
    return math.isinf(x) | math.isinf(y)


def _or_zero(factor: Number, is_outweighed: Bool) -> Any:
    return choose(is_outweighed & (factor != factor), 0, factor)


def _range_scale(x: Number, y: Number) -> Any:
    """An even power of two that keeps sums of the parts finite, and their precision whole."""
    largest = max(magnitude(x), magnitude(y))
    return choose(largest > 2.0**100, x.dtype(2.0**-60), choose(largest < 2.0**-100, x.dtype(2.0**60), 1))


@_complex_function(cmath.exp)
def _exp(x: Number, y: Number) -> Parts:
    sine, cosine = sin_and_cos(y)
    # Where exp(x) alone would overflow, it is applied in two halves.
    is_large = x > (88 if x.dtype is f32 else 709)
    size = math.exp(choose(is_large, 0.5 * x, x))
    again = choose(is_large, size, 1)
    return _keeping_extremes(size, cosine) * again, _times(again, _times(size, _or_zero(sine, x == -math.inf)))


@_complex_function(cmath.log, replace=False)
def _log(x: Number, y: Number) -> Parts:
    scale = _range_scale(x, y)
    length = math.hypot(x * scale, y * scale)
    far = math.log(length) + choose(scale == 1, 0, copysign(x.dtype(60 * math.log(2)), 1 - scale))
    # Near the unit circle, the squares cancel with 1.
    high, low = add_pairs(add_pairs(exact_product(x, x), exact_product(y, y)), (-1.0, 0.0))
    return choose((length > 0.7) & (length < 2), 0.5 * math.log1p(high + low), far), math.atan2(y, x)


@replaces(cmath.log)
def log(z: Number, base: Number | None = None) -> Any:
    return _log(z) if base is None else _log(z) / _log(base)


@replaces(cmath.log10)
def log10(z: Number) -> Any:
    return _log(z) / math.log(10)


def _root(x: Number, y: Number) -> Parts:
    scale = _range_scale(x, y)
    larger = math.sqrt(0.5 * (magnitude(x * scale) + math.hypot(x * scale, y * scale)))
    larger *= choose(scale == 1, 1, choose(scale < 1, x.dtype(2.0**30), 2.0**-30))
    smaller = choose((y == 0) & (x == x), 0, magnitude(y) / (2 * larger))
    larger, smaller = [choose(magnitude(y) == math.inf, math.inf, part) for part in (larger, smaller)]
    return choose(x < 0, smaller, larger), copysign(choose(x < 0, larger, smaller), y)


def _sinh(x: Number, y: Number) -> Parts:
    sine, cosine = sin_and_cos(y)
    return _keeping_extremes(math.sinh(x), cosine), _times(math.cosh(x), sine)


def _cosh(x: Number, y: Number) -> Parts:
    sine, cosine = sin_and_cos(y)
    return _keeping_extremes(math.cosh(x), cosine), _times(math.sinh(x), _or_zero(sine, x == 0))


def _tanh(x: Number, y: Number) -> Parts:
    sine, cosine = sin_and_cos(y)
    bounded = min(max(x, -40), 40)
    sinh = math.sinh(bounded)
    divisor = fused(sinh, sinh, cosine * cosine)
    fading = math.exp(2 * (magnitude(bounded) - magnitude(x)))
    real = choose(magnitude(x) > 20, copysign(1, x), sinh * math.cosh(bounded) / divisor)
    return real, choose(y == 0, y, _or_zero(sine * cosine / divisor * fading, math.isinf(x)))


def _asinh_of_product(a: Number, b: Number, c: Number, d: Number) -> Any:
    """asinh(a b + c d), also where the sum is just too large for a float."""
    quarter = fused(0.25 * a, b, 0.25 * c * d)
    is_large = magnitude(quarter) > 2.0**60
    result = math.asinh(choose(is_large, quarter, fused(a, b, c * d)))
    return choose(is_large, result + copysign(math.log(4), result), result)


def _asinh(x: Number, y: Number) -> Parts:
    (a, b), (c, d) = _root(1 + y, -x), _root(1 - y, x)
    is_far = _is_infinite(x, y)
    angle = math.atan2(y, choose(is_far, magnitude(x), fused(a, c, -b * d)))
    return choose(is_far, copysign(math.inf, x), _asinh_of_product(a, d, -c, b)), choose((x != x) & (y == 0), y, angle)


def _acosh(x: Number, y: Number) -> Parts:
    (a, b), (c, d) = _root(x - 1, y), _root(x + 1, y)
    is_far = _is_infinite(x, y)
    angle = math.atan2(choose(is_far, y, b), choose(is_far, x, c))
    return choose(is_far, math.inf, _asinh_of_product(a, c, b, d)), choose(is_far, angle, 2 * angle)


def _acos(x: Number, y: Number) -> Parts:
    (a, b), (c, d) = _root(1 - x, -y), _root(1 + x, y)
    is_far = _is_infinite(x, y)
    angle = math.atan2(choose(is_far, magnitude(y), a), choose(is_far, x, c))
    real = choose(x == 0, math.pi / 2, choose(is_far, angle, 2 * angle))
    return real, choose(is_far, copysign(math.inf, -y), _asinh_of_product(c, b, -d, a))


def _atanh(x: Number, y: Number) -> Parts:
    size = magnitude(x)
    distance = math.hypot(1 - size, y)
    is_close = distance < 2.0**-30  # To the pole, where the quotient below would overflow.
    real = choose(is_close, 0.5 * (math.log(2) - math.log(distance)), 0.25 * math.log1p(size / distance / distance * 4))
    is_far = (distance > 2.0**60) & (y == y)
    angle = choose(is_far, copysign(math.pi, y), math.atan2(2 * y, fused(-y, y, (1 - size) * (1 + size))))
    return copysign(choose((distance == math.inf) | (x == 0), 0, real), x), 0.5 * angle


def _rotated(hyperbolic: Any) -> Any:
    """The function -i f(i z)."""

    def circular(x: Number, y: Number) -> Parts:
        real, imaginary = hyperbolic(-y, x)
        return imaginary, -real

    return circular


def _cos(x: Number, y: Number) -> Parts:
    return _cosh(-y, x)


for _original, _body in {
    cmath.sqrt: _root,
    cmath.sinh: _sinh,
    cmath.cosh: _cosh,
    cmath.tanh: _tanh,
    cmath.asinh: _asinh,
    cmath.acosh: _acosh,
    cmath.atanh: _atanh,
    cmath.sin: _rotated(_sinh),
    cmath.cos: _cos,
    cmath.tan: _rotated(_tanh),
    cmath.asin: _rotated(_asinh),
    cmath.acos: _acos,
    cmath.atan: _rotated(_atanh),
}.items():
    _complex_function(_original)(_body)


@replaces(cmath.phase)
def phase(z: Number) -> Any:
    return math.atan2(z.imag, z.real)


@replaces(cmath.polar)
def polar(z: Number) -> Parts:
    return math.hypot(z.real, z.imag), phase(z)


@float_function(results=2)
def _rect(length: Number, angle: Number) -> Parts:
    sine, cosine = sin_and_cos(angle)
    return length * cosine, _times(length, sine)


@replaces(cmath.rect)
def rect(r: Number, phi: Number) -> Any:
    return from_parts(*_rect(r, phi))


@replaces(cmath.isnan)
def isnan(z: Number) -> Bool:
    return math.isnan(z.real) | math.isnan(z.imag)


@replaces(cmath.isinf)
def isinf(z: Number) -> Bool:
    return math.isinf(z.real) | math.isinf(z.imag)


@replaces(cmath.isfinite)
def isfinite(z: Number) -> Bool:
    return math.isfinite(z.real) & math.isfinite(z.imag)


replaces(cmath.isclose)(representation.isclose)
