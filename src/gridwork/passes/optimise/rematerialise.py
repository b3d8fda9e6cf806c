"""Computes again, where they are used, many values that are one launch-time number plus a constant.

The round keys of a random number generator are such. LLVM would compute them once, outside every loop, and they would
then hold a register each through inner loops that have no use for them.
"""

from __future__ import annotations

from collections import Counter

from gridwork.core.dtypes import i32, u32
from gridwork.ir.builder import Builder
from gridwork.ir.nodes import Function, Op, Region, Value, constant
from gridwork.ir.ops import is_pure

_FEWEST = 6


def rematerialise(function: Function) -> None:
    known, sums = set(function.body.params), dict[Value, tuple[Value, int]]()
    for op in function.body.walk():
        if is_pure(op) and op.operands and all(value in known or value.constant is not None for value in op.operands):
            known.add(op.result)
            if op.name == "add" and op.result.type in (i32, u32) and op.operands[1].constant is not None:
                root, offset = sums.get(op.operands[0], (op.operands[0], 0))
                sums[op.result] = root, offset + op.operands[1].constant
    counts = Counter(root for root, _ in {*sums.values()})
    if sums := {value: pair for value, pair in sums.items() if counts[pair[0]] >= _FEWEST}:
        _visit(function.body, sums, is_in_outer_loop=False)


def _is_loop(op: Op) -> bool:
    return op.name in ("for", "loop")


def _visit(region: Region, sums: dict[Value, tuple[Value, int]], is_in_outer_loop: bool) -> None:
    ops, region.ops = region.ops, []
    builder, pinned = Builder(region, lambda: op.location), dict[Value, Value]()
    for op in ops:
        for place, value in enumerate(op.operands):
            if is_in_outer_loop and value in sums and not (op.results and op.result in sums):
                root, offset = sums[value]
                if root not in pinned:
                    pinned[root] = builder.append(Op("pin", [root], [root.type])).result
                op.operands[place] = builder.pure("add", pinned[root], constant(offset, root.type))
        builder.append(op)
        for inner in op.regions:
            _visit(inner, sums, any(map(_is_loop, inner.walk())) if _is_loop(op) else is_in_outer_loop)
        if op.regions:
            pinned.clear()
