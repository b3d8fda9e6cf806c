"""What is known about integers at one place in a kernel: their intervals, and linear inequalities among them."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

from gridwork.core.dtypes import bool_
from gridwork.core.plan import SMALL, SMALL_GRID
from gridwork.core.target import MAX_BLOCK, MAX_EXTENT, MAX_GRID, MAX_THREADS_PER_BLOCK
from gridwork.ir.nodes import Function, Op, Value

Interval = tuple[int, int]
PROVED = ("no_wrap", "natural", "near")  # Attributes that hold only where the operation stands.
_MOST_TERMS = 6
_MOST_FACTS_TRIED = 6  # For each value in a question. A bound keeps compile time linear.
_COUNTS = {name: pair for pair in (("thread_idx", "block_dim"), ("block_idx", "grid_dim")) for name in pair}
_MISSING: Any = object()


class Linear(NamedTuple):
    """A sum of multiples of values, in exact arithmetic."""

    terms: dict[Value, int]
    offset: int = 0

    def plus(self, other: Linear, times: int = 1) -> Linear:
        terms = dict(self.terms)
        for value, factor in other.terms.items():
            if total := terms.get(value, 0) + factor * times:
                terms[value] = total
            else:
                terms.pop(value, None)
        return Linear(terms, self.offset + other.offset * times)


class Scoped(dict[Any, Any]):
    """A dict whose writes since a mark can be taken back."""

    def __init__(self) -> None:
        self._trail: list[tuple[Any, Any]] = []

    def put(self, key: Any, value: Any) -> None:
        self._trail.append((key, self.get(key, _MISSING)))
        self[key] = value

    def mark(self) -> int:
        return len(self._trail)

    def undo(self, mark: int) -> None:
        while len(self._trail) > mark:
            key, value = self._trail.pop()
            if value is _MISSING:
                del self[key]
            else:
                self[key] = value


class Ranges:
    def __init__(self, function: Function) -> None:
        self.limits = function.limits
        self.block = function.block or (self.limits.block if self.limits else MAX_BLOCK)
        # On a GPU, LLVM folds it later, and loops over the block are then not unrolled beyond what was tuned.
        self.has_exact_block = function.block is not None and self.limits is None
        self.scoped = Scoped()  # A value's interval, and under ("facts", value) sums with it that are not negative.
        self.sums: dict[Value, Linear] = {}
        for extent in function.extents:
            extent.bounds = extent.bounds or (0, MAX_EXTENT)

    def interval(self, value: Value) -> Interval:
        if value.constant is not None:
            return value.constant, value.constant
        return self.scoped.get(value) or value.bounds or (value.type.min, value.type.max)

    def linear(self, value: Value) -> Linear:
        if value.constant is not None:
            return Linear({}, int(value.constant))
        return self.sums.get(value) or Linear({value: 1})

    def define(self, op: Op) -> bool:
        """Learn about the result of a pure integer operation. Give whether it surely does not wrap."""
        result = op.result
        bounds = self._exact_bounds(op)
        if bounds is None or bounds[0] < result.type.min or bounds[1] > result.type.max:
            return False
        result.bounds = bounds
        if (total := self._sum(op)) and len(total.terms) <= _MOST_TERMS:
            self.sums[result] = total
        elif op.name == "min":
            for operand in op.operands:
                self.assume_at_most(result, operand)
        elif op.name == "max":
            for operand in op.operands:
                self.assume_at_most(operand, result)
        elif op.name == "mod" and self.interval(op.operands[1])[0] > 0:
            self.assume_at_most(result, op.operands[1], gap=1)
        elif op.name in ("shr", "floordiv") and min(self.interval(operand)[0] for operand in op.operands) >= 0:
            self.assume_at_most(result, op.operands[0])
        elif op.name == "and":
            for operand in op.operands:
                if operand.constant is None and self.interval(operand)[0] >= 0:
                    self.assume_at_most(result, operand)
        elif op.name in _COUNTS:
            self._order_index_and_count(op)
        return True

    def _order_index_and_count(self, op: Op) -> None:
        self.scoped.put((op.name, op.attrs["axis"]), op.result)
        index, count = (self.scoped.get((name, op.attrs["axis"])) for name in _COUNTS[op.name])
        if index and count:
            self.assume_at_most(index, count, gap=1)

    def _sum(self, op: Op) -> Linear | None:
        if op.name == "cast":
            return self.linear(op.operands[0])
        if op.name in ("add", "sub"):
            return self.linear(op.operands[0]).plus(self.linear(op.operands[1]), 1 if op.name == "add" else -1)
        if op.name == "mul" and op.operands[1].constant is not None:
            return Linear({}).plus(self.linear(op.operands[0]), op.operands[1].constant)
        return None

    def _exact_bounds(self, op: Op) -> Interval | None:
        name = op.name
        if name in ("thread_idx", "block_dim", "block_idx", "grid_dim"):
            most = (self.block if name in ("thread_idx", "block_dim") else MAX_GRID)[op.attrs["axis"]]
            most = min(most, SMALL_GRID) if self.limits else most
            least = most if name == "block_dim" and self.has_exact_block else 1
            return (0, most - 1) if name.endswith("idx") else (least, most)
        if name == "thread_rank":
            return 0, min(math.prod(self.block), MAX_THREADS_PER_BLOCK) - 1
        if name == "mul" and self.limits and _counts_threads(op):
            return self.interval(op.operands[0])[0] * self.interval(op.operands[1])[0], SMALL
        if name in ("popcount", "leading_zeros", "trailing_zeros"):
            return 0, op.result.type.bits
        if name == "cast":
            return None if op.operands[0].type.is_float else self.interval(op.operands[0])
        if name == "select":
            a, b = map(self.interval, op.operands[1:])
            return min(a[0], b[0]), max(a[1], b[1])
        return _binary_bounds(name, *map(self.interval, op.operands)) if name in _BINARY else None

    def at_most(self, a: Value, b: Value, gap: int = 0) -> bool:
        """Whether `a + gap <= b` surely holds."""
        if self.interval(a)[1] + gap <= self.interval(b)[0]:
            return True
        return self.is_at_least(self.linear(b).plus(self.linear(a), -1), gap)

    def is_at_least(self, total: Linear, least: int) -> bool:
        return any(self._lowest(bound) >= least for bound in self.lower_bounds(total))

    def lower_bounds(self, total: Linear) -> Iterator[Linear]:
        """Sums that are at most `total`: itself, and itself less each thing that is known not to be negative."""
        yield total
        for value in total.terms:
            for fact in self.scoped.get(("facts", value), ()):
                yield total.plus(fact, -1)

    def _lowest(self, total: Linear) -> int:
        return total.offset + sum(factor * self.interval(value)[factor < 0] for value, factor in total.terms.items())

    def _tighten(self, value: Value, low: int, high: int) -> None:
        """Narrow a value's interval, and that of what it is made from by a constant step or a maximum."""
        old = self.interval(value)
        low, high = max(low, old[0]), min(high, old[1])
        if value.constant is not None or low > high or (low, high) == old:
            return
        self.scoped.put(value, (low, high))
        op = value.op
        if op and op.name in ("add", "sub", "max") and (step := op.operands[1].constant) is not None:
            if op.name == "max":
                self._tighten(op.operands[0], low if low > step else value.type.min, high)
            elif "no_wrap" in op.attrs:
                step = step if op.name == "sub" else -step
                self._tighten(op.operands[0], low + step, high + step)

    def assume_at_most(self, a: Value, b: Value, gap: int = 0) -> None:
        if a.type is bool_ or a.type.is_float:
            return
        (a_low, a_high), (b_low, b_high) = self.interval(a), self.interval(b)
        self._tighten(a, a_low, min(a_high, b_high - gap))
        self._tighten(b, max(b_low, a_low + gap), b_high)
        fact = self.linear(b).plus(self.linear(a), -1).plus(Linear({}, -gap))
        for value in fact.terms:
            key = ("facts", value)
            self.scoped.put(key, (fact, *self.scoped.get(key, ())[: _MOST_FACTS_TRIED - 1]))


def _counts_threads(product: Op) -> bool:
    """Whether this is blocks times `block_dim`, along one axis."""
    factors = {(value.op.name, value.op.attrs.get("axis")) for value in product.operands if value.op}
    return any(factors == {(name, axis), ("block_dim", axis)} for name in _COUNTS["grid_dim"] for axis in range(3))


_CORNERS: dict[str, Any] = {"sub": operator.sub, "mul": operator.mul, "min": min, "max": max}
_BINARY = {*_CORNERS, "add", "floordiv", "mod", "shl", "shr", "and", "or", "xor"}


def _binary_bounds(name: str, a: Interval, b: Interval) -> Interval | None:
    if name == "add":
        return a[0] + b[0], a[1] + b[1]
    combine = _CORNERS.get(name)
    if name == "floordiv" and b[0] > 0:
        combine = operator.floordiv
    elif name in ("shl", "shr") and 0 <= b[0] <= b[1] < 64:
        combine = operator.lshift if name == "shl" else operator.rshift
    if combine:
        corners = [combine(x, y) for x in a for y in b]
        return min(corners), max(corners)
    if name == "mod" and b[0] >= 0:
        return 0, max(min(b[1] - 1, a[1] if a[0] >= 0 else b[1]), 0)
    if name in ("floordiv", "shr") and a[0] >= 0 and b[0] >= 0:
        return 0, a[1]
    if name == "and" and (a[0] >= 0 or b[0] >= 0):
        return 0, min(high for low, high in (a, b) if low >= 0)
    if name in ("or", "xor") and a[0] >= 0 and b[0] >= 0:
        return 0, (1 << max(a[1], b[1]).bit_length()) - 1
    return None
