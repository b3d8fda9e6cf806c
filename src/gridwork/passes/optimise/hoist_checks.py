"""Moves bounds checks out of innermost counted loops.

A check on an index that is linear in the counter holds throughout if it holds at both ends. So the ends are tested
once, and choose between a copy of the loop without those checks and the loop as it was.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from gridwork.core.dtypes import bool_, i32, i64
from gridwork.ir.builder import Builder, clone
from gridwork.ir.nodes import Function, Op, Region, Value, constant
from gridwork.ir.ops import is_collective, is_predicated, is_pure, predicate_of
from gridwork.passes.analyses.conditions import conjuncts
from gridwork.passes.analyses.ranges import PROVED

_LARGEST_LOOP = 600  # Operations. Beyond this, a second copy costs more compile time than the checks cost to run.
_SMALL = 2**31  # A trip count and a slope below this cannot make an index wrap between the two ends.


def hoist_checks(function: Function) -> None:
    _visit(function.body)


def _visit(region: Region) -> bool:
    """Give whether the region holds a loop."""
    ops, region.ops = region.ops, []
    has_loop = False
    for op in ops:
        holds_loop = any([_visit(inner) for inner in op.regions])  # noqa: C419 (every region must be visited)
        if op.name != "for" or holds_loop or not _Hoister(op, Builder(region)).split():
            region.ops.append(op)
        has_loop = has_loop or holds_loop or op.name in ("for", "loop")
    return has_loop


class _Hoister:
    def __init__(self, loop: Op, builder: Builder) -> None:
        self.loop = loop
        self.builder = builder
        self.counter = loop.body.params[0]
        self.ops = list(loop.body.walk())
        self.inside = {*loop.body.params, *(result for op in self.ops for result in op.results)}
        self.degrees: dict[Value, int] = {self.counter: 1}  # As a polynomial in the counter; absent if none or over 1.
        self.copies: dict[tuple[Value, Any], Value] = {}

    def degree(self, value: Value) -> int | None:
        return self.degrees.get(value) if value in self.inside else 0

    def split(self) -> bool:
        if len(self.ops) > _LARGEST_LOOP or any(map(is_collective, self.ops)):
            return False
        for op in filter(is_pure, self.ops):
            self._classify(op)
        checks = dict.fromkeys(part for op in self.ops if is_predicated(op) for part in conjuncts(predicate_of(op)))
        hoisted = [check for check in checks if self.degree(check) == 0 or self._is_linear_check(check)]
        if not hoisted:
            return False
        passes = constant(True, bool_)
        for test in self._tests(hoisted):
            passes = self.builder.pure("and", passes, test)
        self._emit_both(passes, hoisted)
        return True

    def _classify(self, op: Op) -> None:
        degrees = [degree for operand in op.operands if (degree := self.degree(operand)) is not None]
        if len(degrees) < len(op.operands):
            return
        linear = op.name in ("add", "sub") or (op.name == "mul" and sum(degrees) == 1)
        linear = linear or (op.name == "shl" and degrees[1] == 0)
        if linear or not any(degrees):
            self.degrees[op.result] = max(degrees, default=0)

    def _is_linear_check(self, check: Value) -> bool:
        return (
            check.op is not None and check.op.name == "inrange" and list(map(self.degree, check.op.operands)) == [1, 0]
        )

    def _tests(self, checks: list[Value]) -> Iterator[Value]:
        pure, one = self.builder.pure, constant(1, i64)
        start, stop, step = self.loop.operands[:3]
        if stop.bounds and start.bounds and stop.bounds[0] == start.bounds[0] == i32.min:
            stop = pure("max", stop, constant(i32.min + 1, i64))  # Only an empty loop is changed, and `last` fits.
        last = pure("sub", stop, one)
        if step.constant not in (None, 1):
            last = pure("sub", last, pure("mod", pure("sub", last, start), step))
        for check in checks:
            yield self._at(check, start)
            if self.degree(check) != 0:
                assert check.op is not None
                slope = self._slope(check.op.operands[0])
                yield self._at(check, last)
                if (slope.constant not in (1, -1) or start.constant is None) and not _is_short(self.loop):
                    yield pure("inrange", pure("sub", stop, start), constant(_SMALL, i64))
                yield pure("inrange", pure("add", slope, constant(_SMALL, i64)), constant(2 * _SMALL, i64))

    def _at(self, value: Value, counter: Value | None) -> Value:
        """`value` computed before the loop, for one value of the counter."""
        if value not in self.inside:
            return value
        if value is self.counter and counter is not None:
            return counter
        key = (value, counter if self.degree(value) != 0 else None)
        if key not in self.copies:
            assert value.op is not None
            # What was proved about an operation inside the loop need not hold out here.
            attrs = {name: item for name, item in value.op.attrs.items() if name not in PROVED}
            operands = [self._at(operand, counter) for operand in value.op.operands]
            self.copies[key] = self.builder.pure(value.op.name, *operands, type=value.type, **attrs)
        return self.copies[key]

    def _slope(self, value: Value) -> Value:
        if value is self.counter or self.degree(value) == 0:
            return constant(int(value is self.counter), i64)
        if (value, "slope") not in self.copies:
            assert value.op is not None
            is_sum = value.op.name in ("add", "sub")
            parts = [self._slope(x) if is_sum or self.degree(x) else self._at(x, None) for x in value.op.operands]
            self.copies[value, "slope"] = self.builder.pure(value.op.name, *parts)
        return self.copies[value, "slope"]

    def _emit_both(self, passes: Value, hoisted: list[Value]) -> None:
        loop, mapping = self.loop, dict[Any, Any]()
        fast = clone(loop, mapping)
        proved = {mapping.get(check, check) for check in hoisted}
        for op in fast.body.walk():
            op.operands = [constant(True, bool_) if operand in proved else operand for operand in op.operands]
        loop.attrs["unroll"] = 1

        block, arms = self.builder.versions_of(loop, passes, shortcut=True)
        for arm, version in zip(arms, (fast, loop), strict=True):
            arm.jump("leave", block, arm.append(version).results)


def _is_short(loop: Op) -> bool:
    """Whether the counter surely fits in 32 bits, which is as good as a small trip count."""
    bounds = loop.body.params[0].bounds
    return bounds is not None and bounds[1] - bounds[0] < 2 * _SMALL
