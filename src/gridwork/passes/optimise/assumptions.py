"""Facts about a launch that make a GPU kernel faster, and that hold for almost every launch.

A launch that breaks them gets a second compilation, which assumes nothing, and so serves all the others.
"""

from __future__ import annotations

from typing import Any

from gridwork.core.dtypes import i64
from gridwork.core.plan import SMALL, Limits
from gridwork.core.target import MAX_BLOCK
from gridwork.ir.nodes import Function, Value
from gridwork.ir.ops import COMPARISONS, carried_values, initial_values, is_predicated


def assume_limits(function: Function, launch: tuple[Any, Any, Any]) -> None:
    """Assume that sizes fit in 32 bits, and that the block fits the arrays that `thread_idx` indexes directly."""
    block = list(MAX_BLOCK)
    for op in function.body.walk():
        if op.name == "inrange" and (source := op.operands[0].op) and source.name == "thread_idx":
            axis, extent = source.attrs["axis"], op.operands[1].constant
            if extent is not None and launch[2][axis] <= extent:
                block[axis] = min(block[axis], extent)
    sizes = _sizes(function)
    positions = tuple(index for index, value in enumerate(function.body.params) if value in sizes)
    limits = Limits(positions, (block[0], block[1], block[2]))
    if limits.admit([launch[0].get(index) for index in range(len(function.body.params))], *launch[1:]):
        function.limits = limits
        for value in sizes:
            value.bounds = (0 if value in function.extents else -SMALL, SMALL)


def _sizes(function: Function) -> set[Value]:
    """The `i64` parameters that count things, as a seed or a hash does not."""
    pending: list[Value] = []
    starts: dict[Value, Value] = {}
    for op in function.body.walk():
        if op.name in ("for", "loop"):
            starts.update(zip(carried_values(op), initial_values(op), strict=True))
        if op.name in (*COMPARISONS, "for") or is_predicated(op):
            pending += op.operands[: 5 if op.name == "cp_async" else 3]
    reached: set[Value] = set()
    while pending:
        value = pending.pop()
        if value.type is i64 and value not in reached:
            reached.add(value)
            if value in starts:
                pending.append(starts[value])
            elif value.op and value.op.name in ("add", "sub", "mul", "min", "max", "select", "floordiv"):
                pending += value.op.operands
    return function.extents | reached.intersection(function.body.params)
