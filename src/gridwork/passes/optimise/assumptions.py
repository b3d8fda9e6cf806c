"""Facts about a launch that make a GPU kernel faster, and that hold for almost every launch.

A launch that breaks them gets a second compilation, which assumes nothing, and so serves all the others.
"""

from __future__ import annotations

from typing import Any

from gridwork.core.dtypes import i32, i64
from gridwork.core.expression import Expression, apply, leaf
from gridwork.core.plan import SMALL, Limits
from gridwork.core.target import MAX_BLOCK
from gridwork.ir.nodes import Function, Value, constant
from gridwork.ir.ops import COMPARISONS, carried_values, initial_values, is_predicated
from gridwork.passes.analyses.launch_facts import LaunchFacts

_FACTORS = (2**10, 2**15)  # Three of the first, or two of the second, have a product that fits in 32 bits.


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


def assume_one_axis(function: Function, facts: LaunchFacts) -> None:
    """A scope's rank and size are sums and products over three axes, of which most launches have one."""
    ops = list(function.body.walk())
    for size, index in ("grid_dim", "block_idx"), ("block_dim", "thread_idx"):
        is_read = any(op.name == size and op.attrs["axis"] == 2 for op in ops)
        if is_read and facts.holds(apply("eq", apply("mul", leaf(size, 1), leaf(size, 2)), 1)):
            for op in ops:
                if op.name in (size, index) and op.attrs["axis"]:
                    op.name, op.operands, op.attrs = "cast", [constant(int(op.name == size), i64)], {}
                elif op.name == "thread_rank" and size == "block_dim":
                    op.attrs["is_x"] = True


def assume_small_factors(function: Function, facts: LaunchFacts) -> None:
    """Where numbers such as a radius or a count of cells are multiplied, assume that they stay about as small."""
    notes = function.tensors.values()
    layouts = {at for note in notes for part in (*note.shape, *note.strides) if part for at in part.leaves("parameter")}
    products = [op for op in function.body.walk() if op.name == "mul" and op.result.type is i64]
    pending = [value for op in products if op.operands[1].constant is None for value in op.operands]
    reached: set[Value] = set()
    while pending:
        if (value := pending.pop()) not in reached and value.type.is_integer:
            reached.add(value)
            if value.op and value.op.name in ("add", "sub", "mul", "min", "max", "cast", "for"):
                is_counter = value.op.name == "for" and value is value.op.body.params[0]
                pending += value.op.operands[: 2 * (is_counter or value.op.name != "for")]
    for at, value in enumerate(function.body.params):
        if value in reached and value.type in (i32, i64) and at not in layouts and at in facts.launch[0]:
            number = leaf("parameter", at, value.type)
            number = number if value.type is i64 else Expression((*number.steps, ("cast", i64, 0)))
            if most := next((most for most in _FACTORS if facts.holds(apply("inrange", number, most + 1))), None):
                value.bounds = 0, most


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
