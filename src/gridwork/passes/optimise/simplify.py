"""One forward sweep: fold constants, share equal values, and decide what ranges can. This removes bounds checks."""

from __future__ import annotations

from typing import Any

from gridwork.core.dtypes import DType, bool_
from gridwork.ir.folding import COMMUTATIVE, fold
from gridwork.ir.nodes import Function, Op, Region, Value, constant, identity
from gridwork.ir.ops import (
    COMPARISONS,
    can_fail,
    carried_values,
    initial_values,
    is_predicated,
    is_pure,
    predicate_of,
)
from gridwork.ir.ops.declaration import TRAITS, Memory
from gridwork.passes.analyses.launch_facts import LaunchFacts
from gridwork.passes.analyses.ranges import PROVED, Interval, Ranges
from gridwork.passes.optimise.launch_checks import LaunchChecks

_DECIDED_BY_RANGES = {*COMPARISONS, "min", "max", "and", "mod", "cast"}


def simplify(function: Function, facts: LaunchFacts | None = None) -> bool:
    """Give whether it learned the bounds of a value that a loop carries, which only another sweep can use.

    With `facts`, it also leaves to the launch what the launch can decide.
    """
    simplifier = _Simplifier(function, facts)
    simplifier.region(function.body)
    return simplifier.learned_late


def _is_integer(value: Value) -> bool:
    return isinstance(value.type, DType) and value.type.is_integer


def _may_write(op: Op) -> bool:
    return TRAITS[op.name].memory in (Memory.WRITES, Memory.CLOBBERS)


class _Simplifier:
    def __init__(self, function: Function, facts: LaunchFacts | None) -> None:
        self.ranges = Ranges(function)
        self.launch = LaunchChecks(facts, self.ranges) if facts and facts.are_usable else None
        self.scoped = self.ranges.scoped  # Also holds computed operations, and what branches have shown.
        self.renamed: dict[Value, Value] = {}
        self.may_have_faulted = self.learned_late = False
        self.starts: dict[Value, Interval] = {}
        self.writes = 0
        self.leaves: dict[Op, int] = {}

    def current(self, value: Value) -> Value:
        value = self.renamed.get(value, value)
        return self.scoped.get(("is", value), value) if value.type is bool_ else value

    def region(self, region: Region, facts: Any = None) -> None:
        mark = self.scoped.mark()
        if facts:
            facts()
        ops, region.ops = region.ops, []
        self.sweep(ops, region)
        self.scoped.undo(mark)

    def sweep(self, ops: list[Op], into: Region) -> None:
        for op in ops:
            op.operands = list(map(self.current, op.operands))
            if is_pure(op):
                self.pure(op, into)
                continue
            if op.regions:
                getattr(self, f"on_{op.name}")(op, into)
            elif op.name == "faulted" and not self.may_have_faulted:
                self.renamed[op.result] = constant(False, bool_)
            elif op.name == "load" and self.is_repeated(op):
                continue
            elif not is_predicated(op) or self.keep_predicated(op):
                self.writes += _may_write(op)
                into.ops.append(op)
                if op.name == "leave":
                    self.bound_results(op)
                elif op.name == "repeat":
                    self.bound_carried(op)
            if into.terminated:
                return

    def is_repeated(self, load: Op) -> bool:
        """Whether the same element was read before, with nothing written since."""
        if not load.attrs.keys() <= {"site", "read_only"}:
            return False  # It is part of a wide access.
        writes = None if "read_only" in load.attrs else self.writes
        key = ("load", writes, load.result.type, *map(identity, load.operands))
        if key in self.scoped:
            self.renamed[load.result] = self.scoped[key]
        else:
            self.scoped.put(key, load.result)
        return self.scoped[key] is not load.result

    def bound_results(self, leave: Op) -> None:
        self.leaves[leave.target] = self.leaves.get(leave.target, 0) + 1
        for value, result in zip(leave.operands, leave.target.results, strict=True):
            if _is_integer(value):
                low, high = self.ranges.interval(value)
                so_far = result.bounds if self.leaves[leave.target] > 1 and result.bounds else (low, high)
                result.bounds = min(low, so_far[0]), max(high, so_far[1])

    def bound_carried(self, repeat: Op) -> None:
        """A carried value stays between where it starts and what an iteration can make it."""
        for following, carried in zip(repeat.operands, carried_values(repeat.target), strict=True):
            if _is_integer(carried):
                (first_low, first_high), (low, high) = self.starts[carried], self.ranges.interval(following)
                old = carried.bounds or (carried.type.min, carried.type.max)
                low = first_low if self.ranges.at_most(carried, following) else min(low, first_low)
                high = first_high if self.ranges.at_most(following, carried) else max(high, first_high)
                carried.bounds = max(low, old[0]), min(high, old[1])
                self.learned_late = self.learned_late or carried.bounds != old

    def keep_predicated(self, op: Op) -> bool:
        if can_fail(op):
            key = ("noted", identity(predicate_of(op)))
            if key in self.scoped:
                op.attrs["site"] = 0
            self.scoped.put(key, True)
            self.may_have_faulted = True
        return op.name != "require" or can_fail(op)

    # Pure operations.

    def pure(self, op: Op, into: Region) -> None:
        if op.name in COMMUTATIVE and op.operands[0].constant is not None:
            op.operands.reverse()
        self.reduce_strength(op)
        result = op.result
        found = fold(op.name, op.operands, result.type) or self.decide(op)
        found = found or (self.launch.decide(op) if self.launch else None)
        if found is None:
            attrs = [item for item in op.attrs.items() if item[0] not in PROVED] if op.attrs else ()
            key = (op.name, result.type, *map(identity, op.operands), *attrs)
            found = self.scoped.get(key) or self.learn(op)
            if found is None:
                self.scoped.put(key, result)
                into.ops.append(op)
                return
        self.renamed[result] = found

    def reduce_strength(self, op: Op) -> None:
        if op.name in ("floordiv", "mod") and (divisor := op.operands[1].constant) and divisor > 0:
            if divisor & (divisor - 1) == 0:
                op.name, number = ("shr", divisor.bit_length() - 1) if op.name == "floordiv" else ("and", divisor - 1)
                op.operands[1], op.attrs = constant(number, op.result.type), {}

    def learn(self, op: Op) -> Value | None:
        """Note the result's range, and give a constant if it has only one value."""
        if not _is_integer(op.result):
            return None
        if self.ranges.define(op) and op.name in ("add", "sub", "mul"):
            op.attrs["no_wrap"] = True
        if op.name in ("floordiv", "mod"):
            a, b = map(self.ranges.interval, op.operands)
            if a[0] >= 0 and b[0] > 0:
                op.attrs["natural"] = True
            if op.name == "mod" and b[0] > 0 and self.is_near(*op.operands):
                op.attrs["near"] = True
        low, high = self.ranges.interval(op.result)
        return constant(low, op.result.type) if low == high else None

    def is_near(self, a: Value, b: Value) -> bool:
        """Whether `-b <= a < 2 * b`, as at a periodic boundary."""
        ranges = self.ranges
        x, y = ranges.linear(a), ranges.linear(b)
        return ranges.is_at_least(x.plus(y), 0) and ranges.is_at_least(y.plus(y).plus(x, -1), 1)

    def decide(self, op: Op) -> Value | None:
        """What ranges say that `op` equals."""
        if op.name not in _DECIDED_BY_RANGES or not _is_integer(a := op.operands[0]):
            return None
        at_most, b = self.ranges.at_most, op.operands[-1]
        if op.name in COMPARISONS:
            if op.name == "inrange":
                zero = constant(0, a.type)
                holds, fails = at_most(zero, a) and at_most(a, b, 1), at_most(b, a) or at_most(a, zero, 1)
            elif op.name in ("lt", "le"):
                gap = int(op.name == "lt")
                holds, fails = at_most(a, b, gap), at_most(b, a, 1 - gap)
            else:
                differ = at_most(a, b, 1) or at_most(b, a, 1)
                holds, fails = differ and op.name == "ne", differ and op.name == "eq"
            return constant(holds, bool_) if holds or fails else None
        if op.name in ("min", "max"):
            ordered = (a, b) if at_most(a, b) else (b, a) if at_most(b, a) else None
            return ordered[op.name == "max"] if ordered else None
        low, high = self.ranges.interval(a)
        if op.name == "mod":
            return a if low >= 0 and at_most(a, b, 1) else None
        if op.name == "and" and b.constant is not None and b.constant & (b.constant + 1) == 0:
            return a if low >= 0 and high <= b.constant else None
        if op.name == "cast" and a.op and a.op.name == "cast" and (inner := a.op.operands[0]).type is op.result.type:
            low, high = self.ranges.interval(inner) if _is_integer(inner) else (a.type.min - 1, 0)
            return inner if a.type.min <= low and high <= a.type.max else None
        return None

    # Control flow.

    def assume(self, condition: Value, truth: bool) -> None:
        if condition.constant is not None:
            return
        self.scoped.put(("is", condition), constant(truth, bool_))
        op = condition.op
        if op is None or len(op.operands) != 2 or not is_pure(op):
            return
        a, b = op.operands
        assume_at_most = self.ranges.assume_at_most
        if op.name == "xor" and b.constant is True:
            self.assume(a, not truth)
        elif op.name == ("and" if truth else "or"):
            self.assume(a, truth)
            self.assume(b, truth)
        elif op.name in ("lt", "le"):
            gap = int(op.name == "lt")
            assume_at_most(*((a, b, gap) if truth else (b, a, 1 - gap)))
        elif op.name == "inrange" and truth:
            assume_at_most(constant(0, a.type), a)
            assume_at_most(a, b, 1)
        elif op.name == ("eq" if truth else "ne"):
            assume_at_most(a, b)
            assume_at_most(b, a)

    def on_if(self, op: Op, into: Region) -> None:
        condition = op.operands[0]
        if condition.constant is not None:
            self.sweep(op.regions[not condition.constant].ops, into)
            return
        self.region(op.regions[0], lambda: self.assume(condition, True))
        self.region(op.regions[1], None if "shortcut" in op.attrs else lambda: self.assume(condition, False))
        into.ops.append(op)
        ends = [region.terminated for region in op.regions]
        if all(ends):
            into.ops.append(Op("unreachable"))
        elif any(ends):
            self.assume(condition, ends[1])

    def on_block(self, op: Op, into: Region) -> None:
        self.region(op.body)
        count, last = self.leaves.get(op, 0), op.body.ops[-1]
        if count == 1 and last.target is op:
            self.renamed.update(zip(op.results, op.body.ops.pop().operands, strict=True))
        elif count:
            into.ops.append(op)
            return
        into.ops += op.body.ops

    def on_loop(self, op: Op, into: Region) -> None:
        self.loop_body(op)
        into.ops += [op, Op("unreachable")]

    def on_for(self, op: Op, into: Region) -> None:
        (start, stop), counter = op.operands[:2], op.body.params[0]
        if self.ranges.at_most(stop, start):
            self.renamed.update(zip(op.results, op.operands[3:], strict=True))
            return

        def facts() -> None:
            self.ranges.assume_at_most(start, counter)
            self.ranges.assume_at_most(counter, stop, 1)

        counter.bounds = self.ranges.interval(start)[0], self.ranges.interval(stop)[1] - 1
        self.loop_body(op, facts)
        for result, carried in zip(op.results, carried_values(op), strict=True):
            result.bounds = carried.bounds
        into.ops.append(op)

    def loop_body(self, op: Op, facts: Any = None) -> None:
        self.may_have_faulted = self.may_have_faulted or any(map(can_fail, op.body.walk()))
        self.writes += any(map(_may_write, op.body.walk()))
        for start, carried in zip(initial_values(op), carried_values(op), strict=True):
            if _is_integer(start):
                self.starts[carried] = self.ranges.interval(start)
        self.region(op.body, facts)
