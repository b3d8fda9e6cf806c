"""Bounds how often loops repeat, so that a CPU can tell which launches are too brief to share among its cores."""

from __future__ import annotations

from gridwork.core.dtypes import i64
from gridwork.core.expression import Expression
from gridwork.ir.nodes import Function, Op, Region, Value, constant
from gridwork.passes.analyses.launch_slice import LaunchSlicer

_MOST_NESTS = 8  # More would take longer to evaluate than they could save.


def loop_nests(function: Function) -> tuple[tuple[Expression, ...], ...] | None:
    """For each innermost loop, the most trips that it and each loop around it can make. None if one has no bound."""
    slicer, nests = LaunchSlicer(function), dict[tuple[Expression, ...], None]()

    def visit(region: Region, outer: tuple[Expression, ...]) -> bool:
        for op in region.ops:
            nest = outer
            if op.name in ("for", "loop"):
                if op.name == "loop" or (trips := _most_trips(op, slicer)) is None:
                    return False
                nest = (*outer, trips)
                nests.pop(outer, None)
                nests[nest] = None
            if not all(visit(inner, nest) for inner in op.regions):
                return False
        return True

    return tuple(nests) if visit(function.body, ()) and len(nests) <= _MOST_NESTS else None


def _most_trips(loop: Op, slicer: LaunchSlicer) -> Expression | None:
    start, stop, step = loop.operands[:3]
    for end in _operands(stop, "min") or [stop]:
        if (gap := _most_between(start, end)) is None or gap.type is not i64:
            continue
        factors = _operands(gap, "mul")
        gap = factors[1 - factors.index(step)] if step in factors else gap
        if found := slicer.expression(gap) or (gap.bounds and slicer.expression(constant(gap.bounds[1], i64))):
            return found
    return None


def _most_between(start: Value, end: Value) -> Value | None:
    """A value that is at least `end - start`, if one is at hand."""
    terms, others = _operands(start, "add"), _operands(end, "add")
    for base, extra in [(start, constant(0, i64)), *([terms, terms[::-1]] if terms else [])]:
        if base in others and _least(extra) >= 0:
            return others[1 - others.index(base)]
    return end if _least(start) >= 0 else None


def _operands(value: Value, name: str) -> list[Value]:
    return value.op.operands if value.op and value.op.name == name else []


def _least(value: Value) -> int:
    return value.constant if value.constant is not None else value.bounds[0] if value.bounds else i64.min
