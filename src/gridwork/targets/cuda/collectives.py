"""Barriers, ballots and shuffles."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from gridwork.core.target import LANE_SCOPES, WARP_SIZE
from gridwork.ir.nodes import Op, Value
from gridwork.targets.cuda.instructions import rule
from gridwork.targets.llvm.text import LIKELY, TRUE, Code, Operand

if TYPE_CHECKING:
    from gridwork.targets.cuda.emitter import Emitter

_ALL_LANES = Operand("i32", "-1")
_KEEP_LOW_BITS = {"add": operator.add, "sub": operator.sub, "and": operator.and_, "xor": operator.xor}
_DEEPEST_SEARCH = 8


def _with_members(code: Code, op: Op, emit: Callable[[Operand], Any]) -> Any:
    """`emit(mask)` for the lanes that take part with this one.

    Masks that differ within a warp cost a slow `MATCH` instruction. So if its groups are all here, they go as one.
    """
    if op.attrs["scope"] == "warp":
        return emit(_ALL_LANES)

    def as_a_group() -> Any:
        count = LANE_SCOPES[op.attrs["scope"]]
        first = code.binary("and", code.call("i32", "llvm.nvvm.read.ptx.sreg.laneid"), Operand("i32", str(-count)))
        return emit(code.binary("shl", Operand("i32", str((1 << count) - 1)), first))

    are_in_step = code.compare("icmp eq", code.call("i32", "llvm.nvvm.activemask"), _ALL_LANES)
    return code.either(are_in_step, lambda: emit(_ALL_LANES), as_a_group, LIKELY)


@rule("resident")
def _resident(emitter: Emitter, op: Op) -> None:
    """The launch sees to it."""


@rule("barrier")
def _barrier(emitter: Emitter, op: Op) -> None:
    if op.attrs["scope"] in LANE_SCOPES:
        _with_members(emitter.code, op, lambda mask: emitter.code.do(f"call void @llvm.nvvm.bar.warp.sync({mask})"))
    else:
        emitter.code.do(f"call void @llvm.nvvm.barrier.cta.sync{'.aligned' * emitter.is_aligned(op)}.all(i32 0)")


def ballot(code: Code, flag: Operand, members: Operand = _ALL_LANES) -> Operand:
    """A warp's vote. Lanes that have exited, or never existed, are not waited for, and give 0."""
    return code.call("i32", "llvm.nvvm.vote.ballot.sync", members, flag)


@rule("ballot")
def _ballot(emitter: Emitter, op: Op, flag: Operand) -> Operand:
    return _with_members(emitter.code, op, lambda mask: ballot(emitter.code, flag, mask))


def _low_bits(lane: Value, depth: int = _DEEPEST_SEARCH) -> list[int] | None:
    """The low five bits of an integer in each lane, if they follow from the lane's number alone."""
    if lane.constant is not None:
        return [lane.constant % WARP_SIZE] * WARP_SIZE
    op = lane.op
    if op is None or not depth or not lane.type.is_integer:
        return None
    if op.name == "thread_rank":
        return list(range(WARP_SIZE))
    if op.name in ("cast", "pin"):
        return _low_bits(op.operands[0], depth - 1)
    if op.name in _KEEP_LOW_BITS and (a := _low_bits(op.operands[0], depth - 1)):
        b = _low_bits(op.operands[1], depth - 1)
        return b and [_KEEP_LOW_BITS[op.name](*pair) % WARP_SIZE for pair in zip(a, b, strict=True)]
    return None


def _source(emitter: Emitter, op: Op, lane: Operand, members: Operand) -> tuple[str, Operand]:
    """The mode of a shuffle, and the operand that goes with it."""
    code = emitter.code
    source = code.convert("trunc", lane, "i32")
    if "is_whole" in op.attrs:
        masks = {own ^ other for own, other in enumerate(_low_bits(op.operands[1]) or ())}
        return ("bfly", Operand("i32", str(masks.pop()))) if len(masks) == 1 else ("idx", source)
    may_be_absent = emitter.exits_early or "may_be_absent" in op.attrs
    running = ballot(code, TRUE, members) if may_be_absent else emitter.running_lanes
    assert running is not None
    is_running = code.convert("trunc", code.binary("lshr", running, source), "i1")
    return "idx", code.select(is_running, source, code.call("i32", "llvm.nvvm.read.ptx.sreg.laneid"))


@rule("shuffle")
def _shuffle(emitter: Emitter, op: Op, value: Operand, lane: Operand) -> Operand:
    code = emitter.code
    return _with_members(code, op, lambda mask: shuffle(code, value, *_source(emitter, op, lane, mask), mask))


def shuffle(code: Code, value: Operand, mode: str, source: Operand, members: Operand) -> Operand:
    bits = {"float": 32, "double": 64}.get(value.type) or int(value.type[1:])

    def move(part: Operand) -> Operand:
        return code.call("i32", f"llvm.nvvm.shfl.sync.{mode}.i32", members, part, source, "i32 31")

    integer = code.convert("bitcast", value, f"i{bits}")
    if bits <= 32:
        moved = code.convert("trunc", move(code.convert("zext", integer, "i32")), integer.type)
    else:
        halves = (integer, code.binary("lshr", integer, Operand("i64", "32")))
        low, high = (code.convert("zext", move(code.convert("trunc", half, "i32")), "i64") for half in halves)
        moved = code.binary("or", low, code.binary("shl", high, Operand("i64", "32")))
    return code.convert("bitcast", moved, value.type)
