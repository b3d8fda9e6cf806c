"""Spin locks by page, for atomics on memory that only this kernel touches, such as a backward kernel's gradients.

One locked instruction then serves a whole line or warp. A worker holds one lock at a time, and never waits with it.
"""

from __future__ import annotations

from gridwork.core.target import CPU_LINE_BYTES
from gridwork.ir.nodes import Op
from gridwork.targets.cpu.memory import allowed_lanes
from gridwork.targets.cpu.warp import Warp, vector_of
from gridwork.targets.llvm.text import LIKELY, Code, Operand, scalar_type, word

_LOCKS, _PAGE_BITS = 1024, 12
TABLE = f"@page_locks = internal global [{_LOCKS * CPU_LINE_BYTES} x i8] zeroinitializer, align {CPU_LINE_BYTES}\n"
_FREE = Operand("i32", "0")


def lock_of(code: Code, address: Operand) -> Operand:
    page = code.binary("lshr", code.convert("ptrtoint", address, "i64"), word(_PAGE_BITS))
    # Workers' shares often lie a power of two apart.
    number = code.binary("and", code.binary("xor", page, code.binary("lshr", page, word(10))), word(_LOCKS - 1))
    return code.element(Operand("ptr", "@page_locks"), f"[{CPU_LINE_BYTES} x i8]", number)


def acquire(code: Code, lock: Operand) -> None:
    again, busy, taken = (code.fresh(stem) for stem in ("again", "busy", "taken"))
    code.jump(again)
    code.begin(again)
    old = code.emit("i32", f"atomicrmw xchg {lock}, i32 1 acquire")
    code.branch(code.compare("icmp eq", old, _FREE), taken, busy, LIKELY)
    code.begin(busy)
    seen = code.emit("i32", f"load atomic i32, {lock} monotonic, align 4")
    code.branch(code.compare("icmp eq", seen, _FREE), again, busy)
    code.begin(taken)


def release(code: Code, lock: Operand) -> None:
    code.do(f"store atomic {_FREE}, {lock} release, align 4")


def exchange(warp: Warp, op: Op) -> None:
    """Neighbouring lanes share a lock."""
    code, element = warp.code, scalar_type(op.result.type)
    pointers, indices, values = (warp.reader(value) for value in op.operands[1:])
    results, held = warp.to_array(Operand(vector_of(element), "zeroinitializer")), code.scratch("ptr")
    code.store(code.scratch("i32"), held)  # A stand-in, which it does no harm to release.
    with warp.each_lane(allowed_lanes(warp, op)) as lane:
        lock = lock_of(code, address := code.element(pointers(lane), element, indices(lane)))
        with code.only_if(code.compare("icmp ne", lock, last := code.load("ptr", held))):
            release(code, last)
            acquire(code, lock)
            code.store(lock, held)
        code.store(code.load(element, address), code.element(results, element, lane))
        code.store(values(lane), address)
    release(code, code.load("ptr", held))
    if warp.lanes.of(op.result).is_uniform:  # One lane is running alone.
        first = code.convert("zext", code.call("i32", "llvm.cttz", warp.active, "i1 true"), "i64")
        warp.define(op.result, code.load(element, code.element(results, element, first)))
    else:
        warp.define(op.result, code.load(vector_of(element), results, 64))
