"""Euclidean lengths. The sides are scaled by a power of two, so that no square overflows or vanishes."""

from __future__ import annotations

import math
from typing import Any

from gridwork.core.aliases import Number
from gridwork.frontend.evaluate import iteration
from gridwork.frontend.registry import in_cpython, replaces
from gridwork.lang.math.basic import choose, fused, magnitude, square_root
from gridwork.lang.math.dispatch import float_function, require
from gridwork.lang.math.floats import bits_of, exact_sum, format_of, power_of_two
from gridwork.lang.math.hardware import approximate_sqrt

_MOST_PLAIN_SIDES = 4  # With more, the sum's rounding errors are kept and added back.


def scaling(largest: Number) -> tuple[Any, Any]:
    """The power of two that brings `largest` near 1, and its inverse."""
    form = format_of(largest)
    exponent = min(max((bits_of(largest) >> form.fraction_bits) - form.bias, 1 - form.bias), form.bias - 1)
    return power_of_two(-exponent, largest), power_of_two(exponent, largest)


@float_function(results=2)
def _add_square(total: Any, lost: Any, side: Any, largest: Number) -> Any:
    total, error = exact_sum(total, (side * scaling(largest)[0]) ** 2)
    return total, lost + error


@float_function()
def _length(total: Any, largest: Number) -> Any:
    return choose(largest == math.inf, math.inf, square_root(total) * scaling(largest)[1])  # Even beside a NaN.


@float_function(math.hypot, fast=lambda *sides: approximate_sqrt(sum([side * side for side in sides])))
def hypot(*sides: Any) -> Any:
    total = lost = largest = sides[0].dtype(0)
    for side in sides:
        largest = max(largest, magnitude(side))
    if len(sides) > _MOST_PLAIN_SIDES:
        for side in sides:
            total, lost = _add_square(total, lost, side, largest)
        return _length(total + lost, largest)
    shrink = scaling(largest)[0]
    for side in sides:
        total = fused(side * shrink, side * shrink, total)
    return _length(total, largest)


@in_cpython
def _is_looped_over(items: Any) -> bool:
    return iteration.as_source(items) is not None


@float_function()
def _dist(a: Number, b: Number) -> Number:
    return magnitude(a - b)


@replaces(math.dist)
def dist(p: Any, q: Any) -> Any:
    if not (_is_looped_over(p) or _is_looped_over(q)):
        return hypot(*[_dist(a, b) for a, b in zip(p, q, strict=True)])
    require(len(p) == len(q), ValueError, "The points of `math.dist` have different numbers of dimensions")
    total = lost = largest = 0.0
    for a, b in zip(p, q, strict=False):
        largest = max(largest, _dist(a, b))
    for a, b in zip(p, q, strict=False):
        total, lost = _add_square(total, lost, _dist(a, b), largest)
    return _length(total + lost, largest)
