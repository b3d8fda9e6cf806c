"""Computes in 32 bits each `i64` that is known to fit, since a GPU needs two or more instructions for 64."""

from __future__ import annotations

from gridwork.core.dtypes import i32, i64
from gridwork.ir.builder import Builder
from gridwork.ir.nodes import Function, Op, Region, Value, constant
from gridwork.ir.ops import COMPARISONS, carried_values, is_pure
from gridwork.passes.analyses.launch_facts import LaunchFacts
from gridwork.passes.optimise.offsets import narrow_offsets

_SAME_IN_32_BITS = {*COMPARISONS, "add", "sub", "mul", "floordiv", "mod", "and", "or", "xor", "shl", "shr"}
_SAME_IN_32_BITS |= {"min", "max", "select", "cast"}
_KEEP_LOW_BITS = ("add", "sub", "mul", "and", "select")  # Only the result need fit.


def narrow_integers(function: Function, facts: LaunchFacts) -> None:
    """Narrow what fits the bounds that `simplify` left. Casts are left for dead-code removal."""
    if facts.are_usable:
        narrow_offsets(function, facts)
    _Narrower(() if facts.is_hand_scheduled else _KEEP_LOW_BITS).region(function.body, function.body.params)


def _bounds(value: Value) -> tuple[int, int]:
    return (value.bounds or (i64.min, i64.max)) if value.constant is None else (value.constant, value.constant)


def _fits(value: Value) -> bool:
    return value.type is i64 and i32.min <= _bounds(value)[0] and _bounds(value)[1] <= i32.max


class _Narrower:
    def __init__(self, may_wrap: tuple[str, ...]) -> None:
        self.may_wrap = may_wrap
        self.twins: dict[Value, Value] = {}

    def twin(self, value: Value, builder: Builder) -> Value:
        if value.constant is not None:
            return constant(value.constant, i32)
        return self.twins.get(value) or builder.pure("cast", value, type=i32)

    def retype(self, values: list[Value], which: list[bool]) -> list[Value]:
        """Put `i32`s in the place of some results or parameters, and give those that they replace."""
        replaced = [value for value, narrow in zip(values, which, strict=True) if narrow]
        self.twins.update((value, Value(i32, value.op)) for value in replaced)
        values[:] = [self.twins[value] if narrow else value for value, narrow in zip(values, which, strict=True)]
        return replaced

    def widen(self, values: list[Value], builder: Builder) -> None:
        """Define each replaced value again, from its twin, for the uses that need 64 bits."""
        for value in values:
            if value in self.twins:
                value.op = builder.append(Op("cast", [self.twins[value]]))
                value.op.results = [value]

    def match(self, sources: list[Value], receivers: list[Value], builder: Builder) -> list[Value]:
        pairs = zip(sources, receivers, strict=True)
        return [source if source.type is receiver.type else self.twin(source, builder) for source, receiver in pairs]

    def region(self, region: Region, replaced: list[Value]) -> None:
        ops, region.ops = region.ops, []
        builder = Builder(region)
        self.widen(replaced, builder)
        for op in ops:
            if op.name in ("leave", "repeat"):
                receivers = op.target.results if op.name == "leave" else carried_values(op.target)
                op.operands = self.match(op.operands, receivers, builder)
            results = self.nested(op, builder) if op.regions else self.plain(op, builder)
            builder.append(op)
            self.widen(results, builder)

    def plain(self, op: Op, builder: Builder) -> list[Value]:
        if not is_pure(op) or op.name not in _SAME_IN_32_BITS:
            return []
        if op.name == "mul" and not _fits(op.result) and all(map(_fits, op.operands)):
            # Showing that the factors are narrow makes this one widening multiplication.
            op.operands = [builder.pure("cast", self.twin(value, builder), type=i64) for value in op.operands]
        if not all(_fits(value) for value in (*op.operands, op.result) if value.type is i64):
            if op.name not in self.may_wrap or not _fits(op.result):
                return []
            op.attrs.pop("no_wrap", None)
        if op.name == "cast" and op.operands[0].type.is_float:
            return []
        op.operands = [self.twin(value, builder) if value.type is i64 else value for value in op.operands]
        return self.retype(op.results, [op.result.type is i64])

    def nested(self, op: Op, builder: Builder) -> list[Value]:
        if op.name in ("if", "block"):
            results = self.retype(op.results, [_fits(value) for value in op.results])
            for inner in op.regions:
                self.region(inner, [])
            return results
        which = [_fits(value) for value in carried_values(op)]
        results = self.retype(op.results, which) if op.name == "for" else []
        if op.name == "for":
            start, stop, step = op.operands[:3]
            longest_step = step.constant or (step.bounds or (0, i64.max))[1]
            first, last = _bounds(start)[0], _bounds(stop)[1]
            which.insert(0, _fits(step) and i32.min <= first <= last <= i32.max - longest_step + 1)
            if which[0] and not _fits(start):  # Any other value that it may have makes the range empty, as this does.
                op.operands[0] = builder.pure("min", start, constant(last, i64))
            if which[0] and not _fits(stop):
                op.operands[1] = builder.pure("max", stop, constant(first, i64))
        params = self.retype(op.body.params, which)
        receivers = op.body.params[:1] * 2 + op.body.params if op.name == "for" else op.body.params
        op.operands = self.match(op.operands, receivers, builder)
        self.region(op.body, params)
        return results
