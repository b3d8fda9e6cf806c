"""What a warp, or a group of its lanes, is sure to do as one."""

from __future__ import annotations

import functools
import math
from typing import Any

from gridwork.core.dtypes import u32
from gridwork.core.expression import Expression, apply, leaf
from gridwork.core.target import LANE_SCOPES, WARP_SIZE, Target
from gridwork.ir.nodes import Function, Op, Region, Value, constant
from gridwork.passes.analyses.uniformity import WARP, Uniformity, level_of_group

_OF_LANES = ("barrier", "shuffle", "ballot")
_WHOLE = {"scope": "warp", "is_whole": True}
_DEEPEST_SEARCH = 6  # How far back through a value's operands to look.


class WarpUniformity(Uniformity):
    """Uniformity that knows the block's shape, and so which uses of the indices neighbouring lanes agree on.

    If the shape is not fixed, `x_factor` is a power of two that divides `block_dim.x`.
    """

    def __init__(self, function: Function, x_factor: int = 1, faults_by_warp: bool = False) -> None:
        self._faults_by_warp = faults_by_warp
        self._block = function.block
        self._x_factor = math.gcd(function.block[0], WARP_SIZE) if function.block else x_factor
        super().__init__(function)

    def _connect_plain(self, op: Op) -> None:
        sources: list[Value] = []
        if op.name == "faulted" and self._faults_by_warp:
            self._levels[op.result] = WARP
        elif (lanes := self._lanes_that_agree(op, sources)) > 1:
            self._levels[op.result] = level_of_group(lanes)
            self._flow([source for source in sources if source.constant is None], op.results)
        else:
            super()._connect_plain(op)

    def _lanes_that_agree(self, op: Op, sources: list[Value]) -> int:
        """How many neighbouring lanes get one result, as long as they agree on what is added to `sources`."""
        if op.name == "thread_idx":
            axis, block = op.attrs["axis"], self._block
            if block is None:
                return self._x_factor if axis else 1
            return WARP_SIZE if block[axis] == 1 else math.gcd(math.prod(block[:axis]), WARP_SIZE)
        if op.name not in ("shr", "floordiv", "and", "lt", "le") or not op.operands[0].type.is_integer:
            return 1
        a, b = op.operands
        is_mirrored = op.name in ("lt", "le") and self._counting_lanes(a, []) == 1
        index, bound = (b, a) if is_mirrored else (a, b)
        sources.append(bound)
        if op.name == "floordiv" and (bound.constant or 0) <= 0:
            return 1
        if op.name == "shr":
            step = 1 << min(max(bound.constant or 0, 0), WARP_SIZE)
        else:
            step = self._factor(bound, int(op.name == ("lt" if is_mirrored else "le")))
        return math.gcd(step, self._counting_lanes(index, sources))

    def _counting_lanes(self, value: Value, sources: list[Value], depth: int = _DEEPEST_SEARCH) -> int:
        """The size of the groups of lanes along which `value` rises by one, from a multiple of that size."""
        op = value.op
        if op is None or not depth or not value.type.is_integer or value.type.bits < 16:
            return 1
        if op.name == "thread_rank":
            return WARP_SIZE
        if op.name == "thread_idx" and op.attrs["axis"] == 0:
            return WARP_SIZE if self._block and self._block[1:] == (1, 1) else self._x_factor
        if op.name == "cast":
            return self._counting_lanes(op.operands[0], sources, depth - 1)
        if op.name not in ("add", "sub", "and") and not (op.name == "mod" and (op.operands[1].constant or 0) > 0):
            return 1
        for index, other in [op.operands, op.operands[::-1]][: 1 + (op.name == "add")]:
            factor = self._factor(other, int(op.name == "and"))
            if factor > 1 and (lanes := math.gcd(factor, self._counting_lanes(index, sources, depth - 1))) > 1:
                sources.append(other)
                return lanes
        return 1

    def _factor(self, value: Value, plus: int = 0, depth: int = _DEEPEST_SEARCH) -> int:
        """A power of two, up to 32, that surely divides `value + plus`."""
        if value.constant is not None:
            return math.gcd(value.constant + plus, WARP_SIZE)
        op = value.op
        if op is None or plus or not depth:
            return 1
        if op.name == "block_dim":
            return self._x_factor if op.attrs["axis"] == 0 else 1
        if op.name not in ("add", "sub", "mul", "shl", "cast") or not op.operands[0].type.is_integer:
            return 1
        factors = [self._factor(operand, 0, depth - 1) for operand in op.operands]
        if op.name == "shl":
            return min(factors[0] << min(max(op.operands[1].constant or 0, 0), WARP_SIZE), WARP_SIZE)
        return min(math.prod(factors), WARP_SIZE) if op.name == "mul" else min(factors)


def mark_whole_warps(
    function: Function, target: Target, guards: dict[Expression, Any], block: tuple[int, int, int], may_vote: bool
) -> bool:
    """Find the collectives at which no lane can be missing. Give whether that answered any `ballot(True)`.

    If the block's shape is not compiled in, the plan gets `guards` on it. A package must serve any, and gets none.
    With `may_vote`, a whole warp leaves a `while` loop after any lane's fault, so that no lane goes missing by that.
    """
    calls = [op for op in function.body.walk() if op.name in _OF_LANES and op.attrs["scope"] in LANE_SCOPES]
    if all(op.name == "barrier" or op.attrs == _WHOLE for op in calls):
        return False
    find = functools.partial(_run_by_whole_warps, function, calls, may_vote and not target.emulates_warps)
    if function.block:
        whole = [] if math.prod(function.block) % WARP_SIZE else find()
    else:
        whole = [] if target.hides_source else find(x_factor=WARP_SIZE)
        if whole and not _assume_whole(guards, block, axes=1):
            whole = find() if _assume_whole(guards, block, axes=3) else []
    masks = [op for op in whole if op.name == "ballot" and op.operands[0].constant is True]
    for op in () if target.emulates_warps else whole:
        op.attrs = dict(_WHOLE)  # Groups that are in step need no mask of their own.
    for op in masks:
        op.name, op.operands, op.attrs = "cast", [constant(u32.max, u32)], {}
    return bool(masks)


def _assume_whole(guards: dict[Expression, Any], block: tuple[int, int, int], axes: int) -> bool:
    """Whether the block's first `axes` make whole warps. A launch with the other answer is compiled again."""
    threads = functools.reduce(functools.partial(apply, "mul"), (leaf("block_dim", axis) for axis in range(axes)))
    test = apply("eq", apply("and", threads, WARP_SIZE - 1), 0)
    guards[test] = math.prod(block[:axes]) % WARP_SIZE == 0
    return guards[test]


def _run_by_whole_warps(function: Function, calls: list[Op], may_vote: bool, x_factor: int = 1) -> list[Op]:
    whole: set[Op] = set()
    _find_whole(function.body, WarpUniformity(function, x_factor, may_vote), whole)
    found = [op for op in calls if op in whole]
    return found and found + [op for op in whole if op.name == "faulted" and may_vote]


def _find_whole(region: Region, uniformity: Uniformity, whole: set[Op]) -> bool:
    """Add to `whole` the operations that whole warps run. Stop, and give False, where part of one may have ended."""
    for op in region.ops:
        ahead = op.body.walk() if op.name in ("for", "loop") else [op]
        if any(inner.name == "exit" and uniformity.of_control(inner) > WARP for inner in ahead):
            return False
        if uniformity.of_control(op) <= WARP:
            whole.add(op)
        if not all(_find_whole(inner, uniformity, whole) for inner in op.regions):
            return False
    return True
