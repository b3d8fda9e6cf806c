"""Runs a loop one lane at a time, where that beats running it as a vector.

A loop over each lane's own stretch of memory, such as a row of a sparse matrix, would be all gathers, and would go
on until its longest lane ended.
"""

from __future__ import annotations

from collections.abc import Callable

from gridwork.core.dtypes import DType, bool_
from gridwork.ir.nodes import LOCAL, Op, Value
from gridwork.ir.ops import is_pure
from gridwork.ir.ops.declaration import TRAITS
from gridwork.targets.cpu.lanes import UNIFORM, LaneAnalysis, Spread, outside_values
from gridwork.targets.cpu.warp import Warp, element_type, vector_of
from gridwork.targets.llvm.text import Operand

_INSTRUCTIONS_PER_GATHER = 4  # About what one lane's share of a gather costs beyond a scalar load.
_SCALAR_OPERATIONS = ("load", "store", "atomic", "require", "if", "block", "for", "leave", "repeat", "unreachable")


def is_better_serial(loop: Op, lanes: LaneAnalysis) -> bool:
    if not any(lanes.of(bound).is_varying for bound in loop.operands[:3]):
        return False
    ops = list(loop.body.walk())
    inner = {loop, *ops}
    for op in ops:
        if "lanes" in op.attrs or op.name in ("thread_idx", "thread_rank"):
            return False
        if not (is_pure(op) or op.name in _SCALAR_OPERATIONS):
            return False
        if (op.target and op.target not in inner) or any(value.type is LOCAL for value in op.operands):
            return False
    if not all(isinstance(result.type, DType) and result.type is not bool_ for result in loop.results):
        return False
    gathers = sum(op.name in ("load", "store") and lanes.of(op.operands[2]).is_varying for op in ops)
    gathers += 2 * sum(op.name == "atomic" for op in ops)  # Each is a loop over lanes anyway.
    return gathers * _INSTRUCTIONS_PER_GATHER > sum(TRAITS[op.name].cost for op in ops if is_pure(op))


class _OneLane(LaneAnalysis):
    def __init__(self, whole: LaneAnalysis, scalars: set[Value]) -> None:
        self.whole, self.scalars = whole, scalars
        self.divergent, self.shrinking = set(), set()

    def of(self, value: Value) -> Spread:
        return UNIFORM if value in self.scalars else self.whole.of(value)


def run_serially(warp: Warp, loop: Op, emit_loop: Callable[[], None]) -> None:
    """Run a loop one lane at a time. `emit_loop` is called while every value seems uniform."""
    code, whole, entered = warp.code, warp.lanes, warp.kept_active()
    ops = [loop, *loop.body.walk()]
    inside = {value for op in ops for value in (*op.results, *(param for part in op.regions for param in part.params))}
    readers = {value: warp.reader(value) for value in outside_values(loop) if not whole.of(value).is_uniform}
    held = {value: warp.held[value] for value in readers if value in warp.held}
    types = [element_type(result.type) for result in loop.results]
    arrays = [warp.to_array(Operand(vector_of(type), "zeroinitializer")) for type in types]

    warp.lanes = _OneLane(whole, inside | set(readers))
    with warp.each_lane(warp.active) as lane:
        warp.active = code.binary("shl", Operand("i32", "1"), code.convert("trunc", lane, "i32"))
        for value, read in readers.items():
            warp.define(value, read(lane))
        emit_loop()
        for result, type, array in zip(loop.results, types, arrays, strict=True):
            code.store(warp.scalar(result), code.element(array, type, lane))
    warp.lanes, warp.active = whole, entered
    warp.held.update(held)
    for result, type, array in zip(loop.results, types, arrays, strict=True):
        warp.define(result, code.load(vector_of(type), array, 64))
