"""Keeps TMA from overwriting shared memory that a warp's loads have yet to read.

A warp's arrival at a barrier in memory can overtake its own loads, if those are queued behind other accesses.
"""

from __future__ import annotations

from gridwork.ir.nodes import SHARED, Function, Op, Value
from gridwork.passes.analyses.pointers import pointer_sources, reachable


def fence_before_arrivals(function: Function) -> None:
    """Only where threads read what TMA writes. Tiles see to their own memory."""
    ops = list(function.body.walk())
    if not any(op.name == "tma_load" for op in ops):
        return
    sources = pointer_sources(function)

    def memory_of(*names: str) -> set[Value]:
        pointers = [op.operands[1] for op in ops if op.name in names and op.operands[1].type is SHARED]
        return {root for root in reachable(pointers, sources) if root.op and "is_for_tiles" not in root.op.attrs}

    if memory_of("tma_load").isdisjoint(memory_of("load", "ldmatrix")):
        return
    for region in [function.body, *(region for op in ops for region in op.regions)]:
        for at, op in reversed(list(enumerate(region.ops))):
            if op.name == "mbarrier_arrive" and op.operands[3].constant == 0:  # It expects no bytes.
                region.ops.insert(at, Op("fence_async", shared_only=True))
