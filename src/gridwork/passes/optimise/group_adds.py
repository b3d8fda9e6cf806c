"""Marks the floats' atomic adds whose lanes may have one address, so that a GPU can sum them within the warp first.

Adds to the fields of one struct, or along one short row, form a group, whose lanes compare addresses only once.
"""

from __future__ import annotations

import itertools

from gridwork.core.dtypes import f32, f64
from gridwork.ir.nodes import Function, Op, Value, identity
from gridwork.ir.ops import is_pure, predicate_of
from gridwork.passes.analyses.addresses import Indices
from gridwork.passes.analyses.launch_facts import LaunchFacts
from gridwork.passes.analyses.uniformity import WARP, Uniformity

_MOST_IN_A_GROUP = 16
_DEEPEST_SEARCH = 6


def group_adds(function: Function, facts: LaunchFacts) -> None:
    ops = list(function.body.walk())
    used = {value for op in ops for value in op.operands}
    if not (adds := {op for op in ops if _is_float_add(op) and used.isdisjoint(op.results)}):
        return
    indices, uniformity, numbers = Indices(), Uniformity(function), itertools.count()
    for region in [function.body, *(inner for op in ops for inner in op.regions)]:
        last, count, number = None, 0, 0
        for op in (op for op in region.ops if not is_pure(op)):
            if op not in adds or not _may_collide(op, facts, indices, uniformity):
                last = None
                continue
            total, element = indices.sum_of(op.operands[2]), op.operands[3].type
            key = op.operands[1], identity(predicate_of(op)), total.terms, element, op.attrs.get("scope", "grid")
            count += len(op.operands[3:])
            if key != last or count > _MOST_IN_A_GROUP:
                last, count, number = key, len(op.operands[3:]), next(numbers)
            op.attrs["group"] = number, total.offset


def _is_float_add(op: Op) -> bool:
    if op.name == "atomic":
        return (op.attrs["kind"], op.attrs["order"]) == ("add", "relaxed") and op.result.type in (f32, f64)
    return op.name == "red" and op.attrs["element"] is f32 and op.operands[3].type is f32


def _may_collide(op: Op, facts: LaunchFacts, indices: Indices, uniformity: Uniformity) -> bool:
    if max(map(uniformity.of_value, op.operands[1:3])) <= WARP:
        return True
    return not facts.is_hand_scheduled and not _follows_the_lane(op.operands[2], indices)


def _follows_the_lane(index: Value, indices: Indices, depth: int = _DEEPEST_SEARCH) -> bool:
    """Whether most lanes surely differ from their neighbours in it."""
    for term in indices.sum_of(index).terms if depth else ():
        if (op := term.op) is None:
            continue
        if op.name in ("thread_idx", "thread_rank") and not op.attrs.get("axis"):
            return True
        is_counter = op.name == "for" and term is op.body.params[0]
        sources = op.operands[:1] if is_counter else op.operands if op.name in ("mul", "min", "max", "cast") else ()
        if any(source.type.is_integer and _follows_the_lane(source, indices, depth - 1) for source in sources):
            return True
    return False
