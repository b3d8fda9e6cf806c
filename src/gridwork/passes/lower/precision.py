"""Chooses `f32` or `f64` for each float that is computed from integers and Python numbers alone.

The frontend makes those in `f64`, as Python does, and marks their operations `adaptive`. One stays so if anything
but a rounding to `f32` can see it, by any path. The others are computed in `f32` from the start.
"""

from __future__ import annotations

from collections import defaultdict

from gridwork.core.dtypes import f32, f64
from gridwork.ir.builder import Builder
from gridwork.ir.nodes import Function, Op, Region, Value
from gridwork.ir.ops import carried_values, initial_values, is_pure, passed_on
from gridwork.passes.optimise.dead_code import live_values

_COPIES = ("select", "shuffle")


def choose_precision(function: Function) -> None:
    """Give each adaptive float its type, and expand each `deferred` call. Casts are left for dead-code removal."""
    ops = list(function.body.walk())
    if any("adaptive" in op.attrs or (_is_rounding(op) and op.operands[0].op) for op in ops):
        _Rewriter(_unseen(ops, live_values(function.body))).region(function.body)


def _is_rounding(op: Op) -> bool:
    return op.name == "cast" and op.operands[0].type is f64 and op.result.type is f32


def _is_from_integer(op: Op | None) -> bool:
    return op is not None and op.name == "cast" and op.result.type is f64 and not op.operands[0].type.is_float


def _unseen(ops: list[Op], live: set[Value]) -> set[Value]:
    """The `f64` values, and the comparisons inside `min` and `max`, that can be `f32` as nothing sees more."""
    sources: dict[Value, list[Value]] = defaultdict(list)
    seen: list[Value] = []
    for op in ops:
        if op.name in ("leave", "repeat", "for", "loop"):
            for receiver, source in passed_on(op):
                sources[receiver].append(source)
            for result, carried in zip(op.results, carried_values(op), strict=True) if op.name == "for" else ():
                sources[carried].append(result)  # The two have one type.
        elif "adaptive" in op.attrs or op.name in _COPIES or _is_from_integer(op):
            sources.update((result, [*op.operands, *op.results]) for result in op.results)
        elif not _is_rounding(op) and not (is_pure(op) and live.isdisjoint(op.results)):
            seen += op.operands
    candidates = {value for value in sources if value.type is f64 or (value.op and "adaptive" in value.op.attrs)}
    unseen = set(candidates)
    while seen:
        if (value := seen.pop()) in unseen:
            unseen.remove(value)
            seen += sources[value]
    _keep_fractions(ops, candidates - unseen, unseen)
    return unseen


def _keep_fractions(ops: list[Op], derived: set[Value], unseen: set[Value]) -> None:
    """`u - int(u)` sees the low bits of `u`, which is in `f64` already."""
    for op in ops:
        if op.name == "sub" and derived.issuperset(op.operands):
            if all(value not in unseen or _is_from_integer(value.op) for value in op.operands):
                unseen.difference_update(op.operands, op.results)
        if not derived.isdisjoint(op.operands) and not op.regions:
            derived.update(op.results)


class _Rewriter:
    def __init__(self, unseen: set[Value]) -> None:
        self.unseen = unseen
        self.twins = {value: Value(f32, value.op) for value in unseen if value.type is f64}

    def single(self, value: Value, builder: Builder) -> Value:
        if value.type is not f64:
            return value
        return self.twins.get(value) or builder.pure("cast", value, type=f32)

    def replace(self, values: list[Value]) -> list[tuple[Value, Value]]:
        """Put their twins in the place of some results or parameters, and give each such pair."""
        pairs = [(value, self.twins[value]) for value in values if value in self.twins]
        values[:] = [self.twins.get(value, value) for value in values]
        return pairs

    def match(self, sources: list[Value], receivers: list[Value], builder: Builder) -> list[Value]:
        pairs = zip(sources, receivers, strict=True)
        return [self.single(source, builder) if receiver.type is f32 else source for source, receiver in pairs]

    def region(self, region: Region) -> None:
        ops, region.ops = region.ops, []
        op: Op | None = None
        builder = Builder(region, lambda: op.location if op else None)
        _define(self.replace(region.params), builder)
        for op in ops:
            is_single = not op.regions and (_is_rounding(op) or not self.unseen.isdisjoint(op.results))
            replaced = self.replace(op.results)
            if is_single:
                op.operands = [self.single(value, builder) for value in op.operands]
            elif "adaptive" in op.attrs:
                op.attrs.pop("approximate", None)
                if op.name != "mul":
                    op.attrs.pop("contract", None)  # Python rounds the product.
            op.attrs.pop("adaptive", None)
            for inner in op.regions:
                self.region(inner)
            if op.name in ("for", "loop"):
                first = len(op.operands) - len(initial_values(op))
                op.operands[first:] = self.match(initial_values(op), carried_values(op), builder)
            elif op.name in ("leave", "repeat"):
                receivers = op.target.results if op.name == "leave" else carried_values(op.target)
                op.operands = self.match(op.operands, receivers, builder)
            if op.name == "deferred":
                _define(list(zip(op.results, op.attrs["expand"](region, op.operands), strict=True)), builder)
            else:
                builder.append(op)
            _define(replaced, builder)


def _define(pairs: list[tuple[Value, Value]], builder: Builder) -> None:
    """Make the first of each pair a cast of the second."""
    for value, source in pairs:
        value.op = builder.append(Op("cast", [source]), builder.locate())
        value.op.results = [value]
