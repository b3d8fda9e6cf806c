"""Gives the warps that are away from an array's edges a version of the code with no wrapping or clamping.

There `(x + 1) % width`, `max(x - 1, 0)`, `x - (x > 0)` and `divmod(i, width)` are a scalar plus the lane's number. So
they need no vector arithmetic, and what they index is moved as whole vectors.
"""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

from gridwork.core.dtypes import bool_, i64
from gridwork.core.target import WARP_SIZE
from gridwork.ir.builder import Builder, clone
from gridwork.ir.nodes import Function, Op, Region, Value, constant, made_in, walk
from gridwork.ir.ops import effect_of, is_pure, passed_on
from gridwork.ir.ops.declaration import Effect
from gridwork.passes.optimise.dead_code import remove_dead_code
from gridwork.targets.cpu.lanes import IOTA, LaneAnalysis

_MOST_COPIED = 1000  # Operations, in all.
_SHORTEST_PERIOD = 2 * WARP_SIZE  # With a shorter one, most warps would wrap.
_ACCESSES = ("load", "store", "atomic")
_PROMISES = ("no_wrap", "natural")  # They may hold only after some test.


def with_interiors(function: Function) -> Function:
    indices = _index_parts(function)
    if not any(op.name in _RULES and op.result in indices for op in function.body.walk()):
        return function
    function = dataclasses.replace(function, body=_copy_of(function.body, {}))
    _Versions(function).visit(function.body)
    remove_dead_code(function)
    return function


def _copy_of(region: Region, answers: dict[Value, Value]) -> Region:
    """A copy in which some values are not worked out, since they are known."""
    ops, copy, mapping = [op for op in region.ops if answers.keys().isdisjoint(op.results)], Region(), dict(answers)
    copy.params, copy.ops = region.params, [clone(op, mapping) for op in ops]
    for result in (result for op in walk(ops) for result in op.results):
        mapping[result].bounds = result.bounds
    return copy


def _index_parts(function: Function) -> set[Value]:
    """The values that accesses' indices are worked out from."""
    sources: dict[Value, list[Value]] = {op.result: op.operands for op in function.body.walk() if _is_plain(op)}
    for op in function.body.walk():
        for receiver, source in passed_on(op):
            sources[receiver] = [*sources.get(receiver, ()), source]
    pending, found = [op.operands[2] for op in function.body.walk() if op.name in _ACCESSES], set[Value]()
    while pending:
        if (value := pending.pop()) not in found:
            found.add(value)
            pending += sources.get(value, ())
    return found


def _is_plain(op: Op) -> bool:
    return is_pure(op) and len(op.results) == 1 and op.result.type in (i64, bool_)


def _may_be_copied(op: Op) -> bool:
    is_own = op.name in ("local", "scratch") or "lanes" in op.attrs
    may_spin = op.name == "loop" and any(inner.name == "atomic" for inner in op.body.walk())
    return not (is_own or may_spin or effect_of(op) is Effect.COLLECTIVE)


class _Versions:
    def __init__(self, function: Function) -> None:
        self.lanes, self.indices, self.room = LaneAnalysis(function), _index_parts(function), _MOST_COPIED

    def visit(self, region: Region) -> None:
        """Make two versions of the rest of a region, from its first edge on; and look inside what comes before."""
        ops = region.ops[: len(region.ops) - region.terminated]
        start, size = len(ops), 0
        while start and all(map(_may_be_copied, inside := list(walk([ops[start - 1]])))) and size <= self.room:
            start, size = start - 1, size + len(inside)
        for at in range(start + (size > self.room), len(ops)):
            if _Interior(self.lanes, self.indices, ops[at : at + 1]).tests:
                self.room -= sum(1 for _ in walk(ops[at:]))
                region.ops[at : len(ops)] = self._both(ops[at:], region.ops[len(ops) :])
                ops = ops[:at]
                break
        for inner in (inner for op in ops if "lanes" not in op.attrs for inner in op.regions):
            self.visit(inner)

    def _both(self, ops: list[Op], end: list[Op]) -> list[Op]:
        interior, made = _Interior(self.lanes, self.indices, ops), made_in(ops)
        passed = list(dict.fromkeys(value for op in end for value in op.operands if value in made))
        is_inside = functools.reduce(functools.partial(interior.early.pure, "and"), interior.tests)
        block, choice = Op("block", types=[x.type for x in passed], regions=1), Op("if", [is_inside], shortcut=True)
        general = Region()
        general.ops = list(ops)
        Builder(general).jump("leave", block, passed)
        choice.regions = [_copy_of(general, interior.answers), general]
        block.body.ops = [choice, Op("unreachable")]
        for op in end:
            op.operands = [block.results[passed.index(x)] if x in made else x for x in op.operands]
        return [*interior.early.region.ops, block]


class _Interior:
    """What some operations give in a warp that passes the `tests`, which `early` works out before them."""

    def __init__(self, lanes: LaneAnalysis, indices: set[Value], ops: list[Op]) -> None:
        self.lanes, self.early, self.tests = lanes, Builder(Region()), list[Value]()
        self.answers: dict[Value, Value] = {}
        self._made: dict[Any, Value] = {}
        later, known = made_in(ops), dict[Value, Value]()
        for op in ops:
            if _is_plain(op) and op.result in indices and all(x in known or x not in later for x in op.operands):
                operands, rule = [known.get(value, value) for value in op.operands], _RULES.get(op.name)
                if rule and operands[0].type is i64 and (answer := rule(self, op.name, *operands)):
                    known[op.result] = self.answers[op.result] = answer
                else:
                    attrs = {key: value for key, value in op.attrs.items() if key not in _PROMISES}
                    known[op.result] = self.pure(op.name, *operands, type=op.result.type, **attrs)

    def pure(self, name: str, *operands: Value, **attrs: Any) -> Value:
        key = name, *(x if x.constant is None else (x.constant, x.type) for x in operands), repr(attrs)
        if key not in self._made:
            self._made[key] = result = self.early.pure(name, *operands, **attrs)
            self.lanes.note(result)
        return self._made[key]

    def expect(self, test: Value) -> None:
        if test not in self.tests:
            self.tests.append(test)

    def _runs_past(self, a: Value, b: Value) -> bool:
        """Whether `a` differs from lane to lane by constants, and `b` does not differ."""
        spread = self.lanes.of(a)
        is_regular = not (spread.is_varying or spread.is_uniform or spread.scaled or spread.fixed)
        return is_regular and self.lanes.of(b).is_uniform

    def clamp(self, name: str, a: Value, b: Value) -> Value | None:
        for index, bound in ((a, b), (b, a)):
            if self._runs_past(index, bound):
                self.expect(self.pure("le", *((index, bound) if name == "min" else (bound, index))))
                return index
        return None

    def compare(self, name: str, a: Value, b: Value) -> Value | None:
        """An index is taken to be above any constant, and below any other bound."""
        if not (self._runs_past(a, b) or self._runs_past(b, a)):
            return None
        if name in ("eq", "ne"):
            self.expect(self.pure("ne", a, b))
            return constant(name == "ne", bool_)
        is_first, bound = self._runs_past(a, b), b if self._runs_past(a, b) else a
        holds = is_first != (bound.constant is not None and bound.constant < _SHORTEST_PERIOD)
        self.expect(self.pure(name, a, b) if holds else self.pure("le" if name == "lt" else "lt", b, a))
        return constant(holds, bool_)

    def divide(self, name: str, a: Value, b: Value) -> Value | None:
        """Consecutive lanes are taken to have the first one's quotient, and others to have none."""
        if not self._runs_past(a, b) or (b.constant is not None and b.constant < _SHORTEST_PERIOD):
            return None
        quotient = constant(0, i64)
        if self.lanes.of(a).offsets == IOTA:
            lane = self.pure("and", self.pure("thread_rank", type=i64), constant(WARP_SIZE - 1, i64))
            quotient = self.pure("floordiv", self.pure("sub", a, lane), self.pure("max", b, constant(1, i64)))
        rest = self.pure("sub", a, self.pure("mul", quotient, b))
        self.expect(self.pure("inrange", rest, self.pure("max", b, constant(0, i64))))
        return rest if name == "mod" else quotient


_RULES = {
    **dict.fromkeys(["min", "max"], _Interior.clamp),
    **dict.fromkeys(["lt", "le", "eq", "ne"], _Interior.compare),
    **dict.fromkeys(["mod", "floordiv"], _Interior.divide),
}
