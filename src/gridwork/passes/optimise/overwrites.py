"""Makes a store wait for the load of the element that it overwrites, as in `old, x[i] = x[i], 0`.

On an H200, a store to a line whose load is still on its way from memory makes such a kernel six times slower.
"""

from __future__ import annotations

from gridwork.ir.builder import Builder
from gridwork.ir.nodes import GLOBAL, Function, Op, Region, Value, identity
from gridwork.ir.ops import is_pure
from gridwork.passes.analyses.ranges import Scoped

_DEEPEST_SEARCH = 12


def order_overwrites(function: Function) -> None:
    _visit(function.body, Scoped())


def _visit(region: Region, loaded: Scoped) -> None:
    mark, ops, region.ops = loaded.mark(), region.ops, []
    for op in ops:
        for inner in op.regions:
            _visit(inner, loaded)
        if op.name in ("load", "store") and op.operands[1].type is GLOBAL and "beyond" not in op.attrs:
            place = op.operands[1], identity(op.operands[2])
            if op.name == "load":
                loaded.put(place, op.result)
            elif (old := loaded.get(place)) and old.type is op.operands[3].type and not _needs(op.operands[3], old):
                op.operands[3] = (
                    Builder(region).append(Op("after", [old, op.operands[3]], [old.type]), op.location).result
                )
        region.ops.append(op)
    loaded.undo(mark)


def _needs(value: Value, source: Value) -> bool:
    """Whether it is computed from `source`, as far as a short search can tell."""
    level = {value}
    for _ in range(_DEEPEST_SEARCH):
        if source in level:
            return True
        level = {operand for item in level if item.op and is_pure(item.op) for operand in item.op.operands}
    return False
