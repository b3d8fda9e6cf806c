"""Writes an index that a loop steps along, as in `at += stride`, in terms of the loop's counter.

Its checks can then be made before the loop, and it needs no register of its own.
"""

from __future__ import annotations

from gridwork.core.dtypes import i64
from gridwork.ir.builder import Builder
from gridwork.ir.nodes import Function, Op, Region, Value
from gridwork.ir.ops import carried_values, initial_values
from gridwork.passes.analyses.addresses import Indices
from gridwork.passes.analyses.launch_facts import is_access


def rewrite_inductions(function: Function) -> bool:
    loops = [op for op in function.body.walk() if op.name == "for" and op.operands[2].constant == 1]
    return any([_rewrite(loop) for loop in loops if loop.results and loop.body.ops[-1].name == "repeat"])  # noqa: C419


def _rewrite(loop: Op) -> bool:
    ops, indices = list(loop.body.walk()), Indices()
    inside = {*loop.body.params, *(result for op in ops for result in op.results)}
    in_indices = {term for op in ops if is_access(op) for term in indices.sum_of(op.operands[2]).terms}
    builder, renamed = Builder(Region(), lambda: loop.location), dict[Value, Value]()
    for carried, first, following in zip(carried_values(loop), initial_values(loop), ops[-1].operands, strict=True):
        step = following.op
        if carried.type is i64 and carried in in_indices and step and step.name in ("add", "sub"):
            a, b = step.operands[::-1] if step.name == "add" and step.operands[1] is carried else step.operands
            if a is carried and b not in inside:
                trips = builder.pure("sub", loop.body.params[0], loop.operands[0])
                renamed[carried] = builder.pure(step.name, first, builder.pure("mul", trips, b))
    for op in ops if renamed else ():
        op.operands = [renamed.get(value, value) for value in op.operands]
    loop.body.ops[:0] = builder.region.ops
    return bool(renamed)
