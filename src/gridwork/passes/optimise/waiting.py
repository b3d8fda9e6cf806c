"""Where threads wait for each other: barriers that only repeat the last, and loops that may be spinning."""

from __future__ import annotations

from typing import Any

from gridwork.core.dtypes import bool_
from gridwork.core.target import LANE_SCOPES
from gridwork.ir.nodes import GLOBAL, Function, Op, Region, constant
from gridwork.ir.ops.declaration import TRAITS, Effect, Memory


def merge_barriers(function: Function) -> None:
    """Drop each wait that follows one like it, with no use of memory between, even in a loop's next turn."""
    questions = [op for op in function.body.walk() if op.name == "must_wait"]
    repeated: set[Op] = set()
    _merge(function.body, None, repeated)
    first_turns = dict(filter(None, (_wait_after_last_turn(op) for op in function.body.walk() if op.name == "for")))
    for op in questions:
        if loop := first_turns.get(op):
            op.name, op.operands, op.attrs = "eq", [loop.body.params[0], loop.operands[0]], {}
        else:
            op.name, op.operands, op.attrs = "cast", [constant(op not in repeated, bool_)], {}


def _question_of(op: Op) -> Op | None:
    question = op.operands[0].op if op.name == "if" else None
    return question if question and question.name == "must_wait" else None


def _wait_after_last_turn(loop: Op) -> tuple[Op, Op] | None:
    """The question of a wait that opens the loop's body, and the loop, if another like it closes the body."""
    *ops, end = loop.body.ops
    seen = [op for op in ops if not _is_private(op)]
    if len(seen) < 2 or not (first := _question_of(seen[0])) or not (last := _question_of(seen[-1])):
        return None
    has_one_end = [op for op in loop.body.walk() if op.target is loop] == [end]
    has_work = not all(map(_question_of, seen))  # Or the closing wait may be dropped as a repeat of this one.
    return (first, loop) if has_one_end and has_work and first.attrs["key"] == last.attrs["key"] else None


def _merge(region: Region, last: Any, repeated: set[Op]) -> None:
    kept = []
    for op in region.ops:
        if question := _question_of(op):
            if question.attrs["key"] == last:
                repeated.add(question)
            last = question.attrs["key"]
        elif op.name == "barrier":
            if _covers(last, op.attrs["scope"]):
                continue
            last = (op.attrs["scope"],)
        elif not _is_private(op):
            for inner in op.regions:
                _merge(inner, None if op.name in ("for", "loop") else last, repeated)
            last = None
        kept.append(op)
    region.ops = kept


def _is_private(op: Op) -> bool:
    """Whether no other thread can tell when `op` runs."""
    traits = TRAITS[op.name]
    return traits.memory is Memory.NONE and traits.effect not in (Effect.COLLECTIVE, Effect.CONTROL)


def _covers(last: Any, scope: str) -> bool:
    return last in ((scope,), ("grid",)) or (last == ("block",) and scope in LANE_SCOPES)


def spinning_loops(function: Function) -> dict[Op, bool]:
    """The loops that may be waiting for another thread, and for each whether that may be in another block."""
    used = {operand for op in function.body.walk() for operand in op.operands}
    # A thread that has borrowed its warp's lanes cannot be suspended.
    single_threaded = {inner for op in function.body.walk() if "lanes" in op.attrs for inner in op.body.walk()}
    found = {}
    for loop in (op for op in function.body.walk() if op.name == "loop" and op not in single_threaded):
        if spaces := {op.operands[1].type for op in loop.body.walk() if op.name == "atomic" and op.result in used}:
            found[loop] = GLOBAL in spaces
    return found
