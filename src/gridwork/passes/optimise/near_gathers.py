"""Marks the gathers and scatters whose offsets fit in 32 bits, which a CPU makes twice as quickly."""

from __future__ import annotations

from gridwork.ir.nodes import Function, Op, Value
from gridwork.passes.analyses.launch_facts import LaunchFacts, all_of, in_order

_MOST_BYTES = 2**32  # Only elements of four bytes gain by it.


def mark_near_gathers(function: Function, facts: LaunchFacts) -> None:
    from_data, gathers = set[Value](), list[Op]()
    for op in function.body.walk():
        if op.name in ("load", "store") and op.operands[2] in from_data and facts.is_argument(op.operands[1]):
            gathers += [op] * ((op.results or op.operands)[-1].type.itemsize == 4)
        if op.name in ("load", "atomic", "block", "loop") or not from_data.isdisjoint(op.operands):
            from_data.update(op.results, *(region.params for region in op.regions))
    pointers = in_order(op.operands[1] for op in gathers)
    # One guard for all, so that a kernel has at most two forms.
    if pointers and facts.holds(all_of(facts.spans_at_most(pointer, _MOST_BYTES) for pointer in pointers)):
        for op in gathers:
            op.attrs["is_near"] = True
