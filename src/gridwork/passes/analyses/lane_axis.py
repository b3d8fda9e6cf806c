"""Chooses the threads that share a CPU's warp, so that its lanes touch neighbours in memory."""

from __future__ import annotations

from gridwork.core.dtypes import i64
from gridwork.core.target import WARP_SIZE
from gridwork.ir.nodes import LOCAL, Function, Op, Region, Value
from gridwork.ir.ops import is_collective
from gridwork.passes.analyses.addresses import Indices

LONGEST_STEP = 4  # Between neighbouring lanes' elements, for one wide access to serve them.
_LEAST_LANES, _LOOP_WEIGHT, _DEEPEST_SEARCH = 4, 8, 5
_CLAMPS = ("min", "max", "select", "mod", "and")


def choose_lanes(function: Function) -> None:
    """Regroup the threads of a block with several axes, if the kernel cannot tell."""
    ops, block, votes = list(function.body.walk()), function.block, [0, 0, 0]
    if block is None or max(block[1:]) == 1 or any(map(_sees_order, ops)):
        return
    _vote(function.body, indices := Indices(), votes, 1)
    function.lane_axis = max((x for x in range(3) if not x or block[x] >= _LEAST_LANES), key=votes.__getitem__)
    # Blocks that share nothing are joined until a row fills a warp. But a narrow block may have a narrow grid, and
    # two rows of 16 share their loads, unless a clamp makes those gathers.
    width, clamps = block[function.lane_axis], (op.result for op in ops if op.name in _CLAMPS and op.result.type is i64)
    is_narrow = width in (4, 8) and (function.lane_axis or width == max(block))
    gains = is_narrow or (width == 16 and any(axes_along(value, indices) for value in clamps))
    if gains and not any(op.name in ("barrier", "shared_at") for op in ops):
        function.joined_blocks = WARP_SIZE // width


def _sees_order(op: Op) -> bool:
    """Whether it depends on which threads share a warp, or on which blocks start first."""
    if op.name == "loop":
        return any(inner.name == "atomic" for inner in op.body.walk())
    if op.name == "barrier":
        return op.attrs["scope"] != "block"
    return is_collective(op) or op.name in ("thread_rank", "print", "resident") or "lanes" in op.attrs


def _vote(region: Region, indices: Indices, votes: list[int], weight: int) -> None:
    for op in region.ops:
        if op.name in ("load", "store", "atomic") and op.operands[1].type is not LOCAL:
            for axis in axes_along(op.operands[2], indices):
                votes[axis] += weight
        for inner in op.regions:
            _vote(inner, indices, votes, weight * (_LOOP_WEIGHT if op.name in ("for", "loop") else 1))


def axes_along(index: Value, indices: Indices, depth: int = _DEEPEST_SEARCH) -> set[int]:
    """The block's axes along which an index goes in short steps, at least for most threads."""
    axes: set[int] = set()
    for term, times in indices.sum_of(index).terms.items():
        if (op := term.op) is None or abs(times) > LONGEST_STEP or not depth:
            continue
        if op.name in ("thread_idx", "thread_rank"):
            axes.add(op.attrs.get("axis", 0))
        is_counter = op.name == "for" and term is op.body.params[0]
        for source in op.operands[:1] if is_counter else op.operands[-2:] if op.name in (*_CLAMPS, "cast") else ():
            axes |= axes_along(source, indices, depth - 1) if source.type.is_integer else set()
    return axes
