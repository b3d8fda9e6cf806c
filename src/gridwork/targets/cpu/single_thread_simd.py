"""`with_lanes`: each running thread in turn borrows all 32 lanes, and its own values are the same in each."""

from __future__ import annotations

from collections.abc import Callable

from gridwork.core.errors import CompileError
from gridwork.ir.nodes import LOCAL, Op, Value
from gridwork.passes.analyses.pointers import pointer_sources, reachable
from gridwork.targets.cpu import masks
from gridwork.targets.cpu.lanes import outside_values
from gridwork.targets.cpu.masks import ALL
from gridwork.targets.cpu.warp import SingleThread, Warp
from gridwork.targets.llvm.text import Operand


def run_each_thread(warp: Warp, loop: Op, emit_body: Callable[[], None]) -> Operand:
    """Give the threads that are still running afterwards. One ends if any of its lanes does."""
    code, whole, entered = warp.code, warp.lanes, warp.kept_active()
    outside = outside_values(loop)
    readers = {value: warp.reader(value) for value in outside}
    held = {value: warp.held[value] for value in outside if value in warp.held}
    running = code.alloca("i32")
    code.store(warp.active, running)
    with warp.each_lane(warp.active) as lane:
        bit = code.binary("shl", Operand("i32", "1"), code.convert("trunc", lane, "i32"))
        ended, done = code.fresh("ended"), code.fresh("done")
        warp.single_thread = SingleThread(lane, bit, ended, _own_locals(warp, loop, outside))
        warp.lanes, warp.active, warp.work_used = whole.inside(loop), ALL, 0
        for value, read in readers.items():
            warp.define(value, read(lane))
        emit_body()
        code.jump(done)
        code.begin(ended)
        code.store(masks.without(code, code.load("i32", running), bit), running)
        code.jump(done)
        code.begin(done)
    warp.lanes, warp.active, warp.single_thread = whole, entered, None
    for value in outside:
        del warp.held[value]
    warp.held.update(held)
    return code.load("i32", running)


def _own_locals(warp: Warp, loop: Op, outside: list[Value]) -> set[Value]:
    """The pointers to the thread's local memory, as opposed to a lane's."""
    own = {value for value in outside if value.type is LOCAL}
    sources = pointer_sources(warp.function) if own else {}
    for op in loop.body.walk() if own else ():
        if op.name in ("load", "store") and op.operands[1].type is LOCAL and op.operands[1] not in own:
            origins = reachable([op.operands[1]], sources)
            if not origins.isdisjoint(own):
                if any(inner.name == "local" and inner.result in origins for inner in loop.body.walk()):
                    raise CompileError("An epilogue cannot choose between its own `gw.local` and another.", op.location)
                own.add(op.operands[1])
    return own
