"""Converts a float to an `i32` in place of an `i64`, wherever it makes no difference that this saturates sooner.

That is so in a comparison, a clamp or a bounds check, in an index that has passed one, on the way back to a float, and
nearly always in a remainder.
A conversion of 64 bits is some eight times slower on an RTX card, and all that follows it takes two instructions.
"""

from __future__ import annotations

from gridwork.core.dtypes import f32, i32, i64
from gridwork.core.plan import SMALL
from gridwork.ir.builder import Builder
from gridwork.ir.nodes import Function, Op, Region, Value, constant
from gridwork.ir.ops import predicate_of
from gridwork.passes.analyses.addresses import Indices
from gridwork.passes.analyses.conditions import conjuncts
from gridwork.passes.analyses.launch_facts import is_access
from gridwork.passes.analyses.ranges import Linear

_DEEPEST_CLAMP, _DEEPEST_INDEX = 3, 8


def saturate_early(function: Function) -> None:
    if any(_was_a_float(op.result) for op in function.body.walk() if op.name == "cast"):
        _Rewriter().region(function.body, set())


def _was_a_float(value: Value) -> bool:
    return value.type is i64 and value.op is not None and value.op.name == "cast" and value.op.operands[0].type.is_float


def _size(value: Value) -> int:
    """The most that an integer's magnitude can be."""
    bounds = (value.constant,) if value.constant is not None else value.bounds or (value.type.min, value.type.max)
    return max(map(abs, bounds))


def _can_saturate(value: Value, depth: int = _DEEPEST_CLAMP) -> bool:
    """Whether it is too wide, but the nearest `i32` to it needs no `i64`."""
    if value.type is not i64 or value.op is None or _size(value) <= i32.max:
        return False
    if depth and value.op.name in ("min", "max"):
        return all(_size(part) <= i32.max or _can_saturate(part, depth - 1) for part in value.op.operands)
    return _was_a_float(value)


def _saturated(builder: Builder, value: Value) -> Value:
    if value.op is None or _size(value) <= i32.max:
        return builder.pure("cast", value, type=i32)
    if value.op.name == "cast":
        return builder.pure("cast", value.op.operands[0], type=i32)
    return builder.pure(value.op.name, *(_saturated(builder, part) for part in value.op.operands))


def _widened(builder: Builder, narrow: Value) -> Value:
    wide = builder.pure("cast", narrow, type=i64)
    wide.bounds = i32.min, i32.max
    return wide


class _Rewriter:
    def __init__(self) -> None:
        self.indices = Indices()
        self.bounded: dict[Value, Value] = {}  # By a bounds check: the value that fits if it passes.

    def fitting(self, condition: Value) -> set[Value]:
        return {self.bounded[part] for part in conjuncts(condition) if part in self.bounded}

    def region(self, region: Region, known: set[Value]) -> None:
        """`known` has the values that a branch has shown to fit."""
        ops, region.ops = region.ops, []
        builder = Builder(region, lambda: op.location)
        for op in ops:
            for inner in op.regions:
                is_shown = op.name == "if" and inner is op.body
                self.region(inner, known | self.fitting(op.operands[0]) if is_shown else known)
            if op.name == "if" and op.regions[1].terminated:
                known = known | self.fitting(op.operands[0])
            if op.name == "inrange" and op.operands[0].type is i64:
                self.check(builder, op)
            elif op.name in ("lt", "le", "eq", "ne", "min", "max") and op.operands[0].type is i64:
                self.comparison(builder, op)
            elif op.name == "mod" and op.result.type is i64 and self.wrap_round(builder, op):
                continue
            elif op.name == "cast" and op.result.type is f32 and _was_a_float(op.operands[0]):
                if op.operands[0] in known:
                    op.operands[0] = _saturated(builder, op.operands[0])
                else:
                    _back_to_float(builder, op)
            elif is_access(op) and self.bounded:
                fitting = known | self.fitting(predicate_of(op))
                op.operands[2] = _with_saturated(builder, op.operands[2], fitting, {}) if fitting else op.operands[2]
            builder.append(op)

    def comparison(self, builder: Builder, op: Op) -> None:
        is_clamp = op.name in ("min", "max")
        if _size(op.result) <= i32.max if is_clamp else any(_size(side) < i32.max for side in op.operands):
            if all(_size(side) <= i32.max or _can_saturate(side) for side in op.operands):
                wide = [_can_saturate(side) for side in op.operands]
                pairs = zip(op.operands, wide, strict=True)
                op.operands = [_widened(builder, _saturated(builder, x)) if is_wide else x for x, is_wide in pairs]

    def check(self, builder: Builder, op: Op) -> None:
        if _size(op.operands[1]) <= SMALL and (found := self.narrowed(builder, op.operands[0])):
            op.operands[0], self.bounded[op.result] = _widened(builder, found[0]), found[1]

    def wrap_round(self, builder: Builder, op: Op) -> bool:
        """A position in a periodic grid is nearly always within a period of it, and then needs no division."""
        period = op.operands[1]
        if period.bounds is None or not 0 <= period.bounds[0] <= period.bounds[1] <= SMALL:
            return False
        if (found := self.narrowed(builder, op.operands[0])) is None:
            return False
        index, period = found[0], builder.pure("cast", period, type=i32)
        is_near = builder.pure(
            "inrange", builder.pure("add", index, period), builder.pure("mul", period, constant(3, i32))
        )
        block, (near, far) = builder.versions_of(op, is_near, shortcut=True, is_likely=True)
        near.jump("leave", block, [_widened(near, near.pure("mod", index, period, near=True))])
        op.operands[0] = _again(far, op.operands[0])  # So that the wide conversion is done only there.
        far.jump("leave", block, far.append(op).results)
        return True

    def narrowed(self, builder: Builder, index: Value) -> tuple[Value, Value] | None:
        """An `i32` for a sum of one wide term and small ones, and that term. If it wraps, it is still far from 0."""
        total = self.indices.sum_of(index)
        wide = [term for term in total.terms if _can_saturate(term)]
        if len(wide) != 1 or abs(total.terms[wide[0]]) != 1:
            return None
        rest = total.plus(Linear({wide[0]: total.terms[wide[0]]}), -1)
        if abs(rest.offset) + sum(abs(times) * _size(term) for term, times in rest.terms.items()) > SMALL:
            return None
        index = constant(total.offset, i32)
        for term, times in total.terms.items():
            index = builder.pure("add", index, builder.pure("mul", _saturated(builder, term), constant(times, i32)))
        return index, wide[0]


def _with_saturated(
    builder: Builder, value: Value, fitting: set[Value], made: dict[Value, Value], depth: int = 0
) -> Value:
    if value not in made:
        made[value], op = value, value.op
        if value in fitting:
            made[value] = _widened(builder, _saturated(builder, value))
        elif op and op.name in ("add", "sub", "mul") and depth < _DEEPEST_INDEX:
            operands = [_with_saturated(builder, part, fitting, made, depth + 1) for part in op.operands]
            made[value] = value if operands == op.operands else builder.pure(op.name, *operands)
    return made[value]


def _again(builder: Builder, value: Value, depth: int = _DEEPEST_INDEX) -> Value:
    if _was_a_float(value):
        return builder.pure("cast", value.op.operands[0], type=i64)  # type: ignore[union-attr]
    if not depth or value.op is None or value.op.name not in ("add", "sub"):
        return value
    return builder.pure(value.op.name, *(_again(builder, part, depth - 1) for part in value.op.operands))


def _back_to_float(builder: Builder, op: Op) -> None:
    """An `f32` that is too large for an `i32` is a whole number already."""
    assert op.operands[0].op is not None
    if (x := op.operands[0].op.operands[0]).type is f32:
        is_huge = builder.pure("le", constant(2.0**31, f32), builder.pure("magnitude", x))
        clamped = builder.pure("maximum_number", x, constant(-(2.0**63), f32))
        clamped = builder.pure("minimum_number", clamped, constant(2.0**63, f32))
        usual = builder.pure("cast", builder.pure("cast", x, type=i32), type=f32)
        op.name, op.operands, op.attrs = "select", [is_huge, clamped, usual], {}
