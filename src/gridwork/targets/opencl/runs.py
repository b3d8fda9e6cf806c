"""Finds the loads and stores that make up one wide access, which OpenCL C spells as a vector."""

from __future__ import annotations

from gridwork.ir.nodes import Op, Region, identity
from gridwork.ir.ops import effect_of
from gridwork.ir.ops.declaration import Effect


def find_runs(region: Region) -> dict[Op, list[Op]]:
    """For each access that is part of a whole run, the run. A part whose neighbours have gone stays narrow."""
    runs: dict[Op, list[Op]] = {}
    for op in region.ops:
        for inner in op.regions:
            runs |= find_runs(inner)
    effects = [op for op in region.ops if op.regions or effect_of(op) is not Effect.PURE]
    for index, first in enumerate(effects):
        if first.attrs.get("beyond") == 0 and first.operands[0].constant is True:
            element = first.result if first.name == "load" else first.operands[3]
            count = first.attrs["align"] // element.type.itemsize
            run = effects[index : index + count]
            if count > 1 and [_offset_beyond(first, op) for op in run] == list(range(count)):
                runs |= dict.fromkeys(run, run)
    return runs


def _offset_beyond(first: Op, op: Op) -> int | None:
    is_alike = op.name == first.name and list(map(identity, op.operands[:3])) == list(map(identity, first.operands[:3]))
    return op.attrs.get("beyond") if is_alike else None
