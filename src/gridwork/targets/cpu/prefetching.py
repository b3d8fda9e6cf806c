"""Prefetches where a loop's steps are too long for the processor to foresee."""

from __future__ import annotations

from gridwork.core.dtypes import i64
from gridwork.core.target import WARP_SIZE
from gridwork.ir.nodes import GLOBAL, Op
from gridwork.targets.cpu.frame import size_of
from gridwork.targets.cpu.lanes import IOTA, outside_values
from gridwork.targets.cpu.warp import Warp
from gridwork.targets.llvm.text import Code, Operand, scalar_type, word

_STEPS_AHEAD, _WARPS_AHEAD = 4, 2
_MOST_STREAMS = 16  # That one loop prefetches.


def ahead_of_loop(warp: Warp, loop: Op) -> None:
    """Prefetch in a grid-stride loop."""
    counter, step = loop.body.params[0], loop.operands[2]
    if warp.lanes.of(counter).offsets != IOTA or not warp.lanes.of(step).is_uniform or 0 < (step.constant or 0) <= 256:
        return
    code, ops = warp.code, list(loop.body.walk())
    inside = {*loop.body.params, *(result for op in ops for result in op.results)}
    loads = [op for op in ops if op.name == "load" and op.operands[2] is counter and op.operands[1] not in inside]
    for pointer, dtype in dict.fromkeys((op.operands[1], op.result.type) for op in loads):
        if pointer.type is GLOBAL and warp.lanes.of(pointer).is_uniform:
            ahead = code.binary("add", warp.scalar(counter), code.binary("mul", warp.scalar(step), word(_STEPS_AHEAD)))
            _prefetch(code, code.element(warp.scalar(pointer), scalar_type(dtype), ahead), scalar_type(dtype))


def along_stride(warp: Warp, op: Op, element: str, start: Operand | None) -> None:
    """Prefetch where a loop goes down the columns of an array, since each step may be in another page."""
    if start is None or not warp.loop or op.operands[1].type is not GLOBAL or warp.is_rare or warp.is_brief:
        return
    code, counter, step = warp.code, warp.loop.body.params[0], warp.loop.operands[2].constant or 0
    terms, streams = warp.indices.sum_of(op.operands[2]).terms, warp.streams.setdefault(warp.loop, set())
    if not step or len(streams) >= _MOST_STREAMS or (stream := (op.operands[1], frozenset(terms.items()))) in streams:
        return
    for term, times in terms.items():
        if term is counter and times == 1 and step > _WARPS_AHEAD * WARP_SIZE:  # Warps take turns along a row.
            _prefetch(code, code.element(start, element, word(_WARPS_AHEAD * WARP_SIZE)), element, may_straddle=False)
            streams.add(stream)
        elif term.op and term.op.name == "mul" and counter in term.op.operands:
            stride = term.op.operands[term.op.operands[0] is counter]
            if stride in outside_values(warp.loop) and warp.lanes.of(stride).is_uniform:
                ahead = code.binary("mul", warp.scalar(stride), word(i64.wrap(times * _STEPS_AHEAD * step)))
                _prefetch(code, code.element(start, element, ahead), element)
                streams.add(stream)


def _prefetch(code: Code, start: Operand, element: str, may_straddle: bool = True) -> None:
    for line in range(0, WARP_SIZE * size_of(element) + may_straddle, 64):
        code.do(f"call void @llvm.prefetch({code.element(start, 'i8', word(line))}, i32 0, i32 3, i32 1)")
