"""What the frontend can already tell about a run-time integer, from how it was computed."""

from __future__ import annotations

import math
from typing import Any

from gridwork.core.aliases import Int, Number
from gridwork.core.dtypes import i64
from gridwork.core.layout.symbolic import equal, every, is_static, known, surely
from gridwork.frontend.registry import in_cpython
from gridwork.frontend.session import active
from gridwork.frontend.values import Scalar, scalar
from gridwork.ir.nodes import Value, identity
from gridwork.ir.ops import is_pure
from gridwork.passes.analyses.ranges import Ranges

_DEEPEST_SEARCH = 24  # How far back through a value's operands to look. It keeps compile time bounded.
_DEEPEST_SUM = 8
_LARGEST_FACTOR = 1 << 20


def usual_extent(extent: Int) -> tuple[int, Any]:
    """The most that a tile's or a share's extent can be, and a condition under which it is that.

    Where it can, the condition is only that the tile is whole, which costs little and is the same for a whole block.
    """
    if is_static(extent):
        return known(extent), True
    ranges, limits = _analyse(extent, assume_whole=True)
    low, high = ranges.interval(extent.value)
    if low == high:
        return high, every(scalar(value) >= limit for value, limit in limits)
    most = _analyse(extent, assume_whole=False)[0].interval(extent.value)[1]
    return most, extent == most


@in_cpython
def upper_bound(number: Number) -> int:
    return known(number) if is_static(number) else _analyse(number, assume_whole=False)[0].interval(number.value)[1]


@in_cpython
def known_factor(number: Number) -> int:
    """A power of two that surely divides `number`."""
    factors: dict[Value, int] = {}

    def factor(value: Value, depth: int) -> int:
        if value.constant is not None:
            return math.gcd(value.constant, _LARGEST_FACTOR)
        op = value.op
        if not (op and depth and op.name in ("add", "sub", "mul", "min", "max", "select")):
            return 1
        if value not in factors:
            first, second = (factor(operand, depth - 1) for operand in op.operands[-2:])
            factors[value] = min(first * second, _LARGEST_FACTOR) if op.name == "mul" else min(first, second)
        return factors[value]

    return math.gcd(known(number), _LARGEST_FACTOR) if is_static(number) else factor(number.value, _DEEPEST_SEARCH)


def _analyse(number: Scalar, assume_whole: bool) -> tuple[Ranges, list[tuple[Value, int]]]:
    """Find the ranges of `number` and of what it is made from.

    With `assume_whole`, each `min(value, limit)` is taken to give its constant limit. Those pairs are listed.
    """
    ranges, seen, limits = Ranges(active().function), set(), []

    def define(value: Value, depth: int) -> None:
        op = value.op
        if not (op and value not in seen and depth and is_pure(op) and getattr(value.type, "is_integer", False)):
            return
        seen.add(value)
        for operand in op.operands:
            define(operand, depth - 1)
        ranges.define(op)
        low, high = ranges.interval(value)
        if assume_whole and op.name == "min" and low < high == op.operands[1].constant:
            ranges.scoped.put(value, (high, high))
            limits.append((op.operands[0], high))

    define(number.value, _DEEPEST_SEARCH)
    return ranges, limits


def difference(a: Number, b: Number, a_times: int = 1, b_times: int = 1) -> Any:
    """`a * a_times - b * b_times` of two `i64`s, less the terms that cancel, as those of `t[i, 1]` and `t[i, 0]` do."""
    terms: dict[Value, int] = {}

    def collect(value: Value, times: int, depth: int) -> int:
        """Add to `terms`, and give the constant part."""
        if value.constant is not None:
            return value.constant * times
        name, operands = (value.op.name, value.op.operands) if value.op and depth else ("", [])
        if name in ("add", "sub"):
            first = collect(operands[0], times, depth - 1)
            return first + collect(operands[1], times if name == "add" else -times, depth - 1)
        if name == "mul" and operands[1].constant is not None:
            return collect(operands[0], times * operands[1].constant, depth - 1)
        twin = next((other for other in terms if computed_alike(scalar(other), scalar(value))), value)
        terms[twin] = terms.get(twin, 0) + times
        return 0

    sides = (a, a_times), (b, -b_times)
    rest = sum(known(x) * times if is_static(x) else collect(x.value, times, _DEEPEST_SUM) for x, times in sides)
    return known(sum((scalar(value) * i64.wrap(times) for value, times in terms.items() if times), i64.wrap(rest)))


def is_multiple(number: Number, factor: Any, depth: int = _DEEPEST_SUM) -> bool:
    """Whether `number` is plainly a sum of multiples of `factor`."""
    if is_static(number):
        return known(number) == 0 or (is_static(factor) and known(factor) != 0 and known(number) % known(factor) == 0)
    if surely(equal(number, factor)):
        return True
    op = number.value.op
    if not (op and depth and op.name in ("add", "sub", "mul")):
        return False
    return (any if op.name == "mul" else all)(is_multiple(scalar(x), factor, depth - 1) for x in op.operands)


def computed_alike(first: Scalar, second: Scalar) -> bool:
    """Whether two numbers come from the same pure operations on the same values, and so are equal."""
    answers: dict[tuple[Value, Value], bool] = {}

    def alike(a: Value, b: Value, depth: int) -> bool:
        if identity(a) == identity(b):
            return True
        if not (depth and a.op and b.op and is_pure(a.op)):
            return False
        if (a, b) not in answers:
            outlines = [(op.name, op.attrs, op.result.type, len(op.operands)) for op in (a.op, b.op) if is_pure(op)]
            pairs = zip(a.op.operands, b.op.operands, strict=False)
            answers[a, b] = outlines.count(outlines[0]) == 2 and all(alike(*pair, depth - 1) for pair in pairs)
        return answers[a, b]

    return alike(first.value, second.value, _DEEPEST_SEARCH)
