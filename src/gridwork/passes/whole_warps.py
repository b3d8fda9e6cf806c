"""For a target that emulates warps, where each collective costs a barrier: what a warp is sure to do as one."""

from __future__ import annotations

import math

from gridwork.core.dtypes import u32
from gridwork.core.target import WARP_SIZE
from gridwork.ir.nodes import Function, Op, Region, Value, constant
from gridwork.passes.uniformity import WARP, Uniformity


class WarpUniformity(Uniformity):
    """Also knows the block's shape, and so which uses of `thread_idx` are the same across a warp."""

    def __init__(self, function: Function) -> None:
        self._block = function.block
        super().__init__(function)

    def _connect_plain(self, op: Op) -> None:
        if self._is_same_across_warp(op):
            self._levels[op.result] = WARP
        else:
            super()._connect_plain(op)

    def _is_same_across_warp(self, op: Op) -> bool:
        if op.name == "thread_idx":
            axis, block = op.attrs["axis"], self._block
            return block is not None and (block[axis] == 1 or math.prod(block[:axis]) % WARP_SIZE == 0)
        if op.name not in ("shr", "floordiv", "lt", "le"):
            return False
        a, b = op.operands
        if self._counts_lanes(a) and b.constant is not None:
            return b.constant >= 5 if op.name == "shr" else (b.constant + (op.name == "le")) % WARP_SIZE == 0
        is_mirrored = op.name in ("lt", "le") and self._counts_lanes(b) and a.constant is not None
        return is_mirrored and (a.constant + (op.name == "lt")) % WARP_SIZE == 0

    def _counts_lanes(self, value: Value) -> bool:
        """Whether it rises by one from a multiple of 32 at each warp's first lane."""
        op = value.op
        if op is None or not value.type.is_integer or value.type.bits < 16:
            return False
        if op.name == "thread_idx" and op.attrs["axis"] == 0 and self._block:
            return self._block[0] % WARP_SIZE == 0 or self._block[1:] == (1, 1)
        return self._counts_lanes(op.operands[0]) if op.name == "cast" else op.name == "thread_rank"


def fold_roll_calls(function: Function) -> bool:
    """Answer each `ballot(True)` at which no lane can be missing. Give whether there was any."""
    calls = [op for op in function.body.walk() if op.name == "ballot" and op.operands[0].constant is True]
    if not calls or function.block is None or math.prod(function.block) % WARP_SIZE:
        return False
    uniformity, whole = WarpUniformity(function), set[Op]()
    _find_whole(function.body, uniformity, whole)
    for op in whole.intersection(calls):
        op.name, op.operands, op.attrs = "cast", [constant(u32.max, u32)], {}
    return not whole.isdisjoint(calls)


def _find_whole(region: Region, uniformity: Uniformity, whole: set[Op]) -> bool:
    """Stops, and gives False, where part of a warp may have ended."""
    for op in region.ops:
        ahead = op.body.walk() if op.name in ("for", "loop") else [op]
        if any(inner.name == "exit" and uniformity.of_control(inner) > WARP for inner in ahead):
            return False
        if uniformity.of_control(op) <= WARP:
            whole.add(op)
        if not all(_find_whole(inner, uniformity, whole) for inner in op.regions):
            return False
    return True
