"""Bounds how often loops repeat, so that a CPU can tell which launches are too brief to share among its cores."""

from __future__ import annotations

import functools
from collections import Counter

from gridwork.core.dtypes import i64
from gridwork.core.expression import Expression, apply, leaf
from gridwork.ir.nodes import Function, Op, Region, Value
from gridwork.passes.analyses.addresses import Indices
from gridwork.passes.analyses.launch_facts import in_order
from gridwork.passes.analyses.launch_slice import LaunchSlicer
from gridwork.passes.analyses.ranges import Linear

_MOST_NESTS = 8  # More would take longer to evaluate than they could save.
_SMALL_BODY, _COSTS = 24, {"atomic": 48}  # In operations.
_LARGEST = 2**61  # A larger bound might wrap.


def loop_nests(function: Function) -> tuple[tuple[Expression, ...], ...] | None:
    """The factors of each term of a thread's work: loops' most trips, and their body's size. None if there is no bound.

    A small body counts as 1, and is left out if it has a loop in it.
    """
    slicer, sizes = LaunchSlicer(function), Counter[tuple[Expression, ...]]()

    def visit(region: Region, outer: tuple[Expression, ...]) -> bool:
        for op in region.ops:
            nest = outer
            sizes[outer] += _COSTS.get(op.name, 1)
            if op.name in ("for", "loop"):
                if op.name == "loop" or (trips := _most_trips(op, slicer)) is None:
                    return False
                nest = (*outer, trips)
            # The other arm of a shortcut has the same loops, with their checks.
            if not all(visit(inner, nest) for inner in op.regions[: 1 if "shortcut" in op.attrs else None]):
                return False
        return True

    if not visit(function.body, ()):
        return None
    outers = {nest[:-1] for nest in sizes if nest}
    weights = {nest: size // _SMALL_BODY for nest, size in sizes.items()}
    nests = [(*nest, leaf("constant", weight)) for nest, weight in weights.items() if weight > 1 or nest not in outers]
    return tuple(nests) if len(nests) <= _MOST_NESTS else None


def _most_trips(loop: Op, slicer: LaunchSlicer) -> Expression | None:
    (start, stop, step), indices = loop.operands[:3], Indices()
    gaps = (_upper_bound(indices.sum_of(end).plus(indices.sum_of(start), -1), slicer) for end in _least_of(stop))
    if start.type is not i64 or not (known := list(filter(None, gaps))):
        return None
    gap = functools.reduce(functools.partial(apply, "min"), known)
    stride = slicer.expression(step) or leaf("constant", step.bounds[0] if step.bounds else 1)
    return apply("add", apply("floordiv", apply("sub", gap, 1), apply("max", stride, 1)), 1)


def _least_of(value: Value, depth: int = 2) -> list[Value]:
    if depth and value.op and value.op.name == "min":
        return [part for operand in value.op.operands for part in _least_of(operand, depth - 1)]
    return [value]


def _upper_bound(total: Linear, slicer: LaunchSlicer) -> Expression | None:
    """A term that the launch does not know is taken at its worst."""
    known, rest = [], total.offset
    for term in in_order(total.terms):
        times = total.terms[term]
        if term.type is i64 and (found := slicer.expression(term)):
            known.append(found if times == 1 else apply("mul", found, times))
        elif term.bounds:
            rest += max(times * end for end in term.bounds)
        else:
            return None
    if abs(rest) > _LARGEST:
        return None
    return functools.reduce(functools.partial(apply, "add"), known, leaf("constant", rest))
