"""Where threads wait for each other: barriers that only repeat the last, and loops that may be spinning."""

from __future__ import annotations

from typing import Any

from gridwork.core.dtypes import bool_
from gridwork.core.target import LANE_SCOPES
from gridwork.ir.nodes import GLOBAL, Function, Op, Region, constant
from gridwork.ir.ops.declaration import TRAITS, Effect, Memory


def merge_barriers(function: Function) -> None:
    """Drop each wait that follows one like it, with no use of memory between."""
    questions = [op for op in function.body.walk() if op.name == "must_wait"]
    repeated: set[Op] = set()
    _merge(function.body, None, repeated)
    for op in questions:
        op.name, op.operands, op.attrs = "cast", [constant(op not in repeated, bool_)], {}


def _merge(region: Region, last: Any, repeated: set[Op]) -> None:
    kept = []
    for op in region.ops:
        question = op.operands[0].op if op.name == "if" else None
        if question and question.name == "must_wait":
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
