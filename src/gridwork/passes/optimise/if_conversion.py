"""Turns short branches that only load and compute into predicated loads and selects.

A thread cannot start a load that is behind a branch until it has taken that branch. So in a row of them, as at the
edges of a stencil, each waits for the one before.
"""

from __future__ import annotations

from gridwork.ir.builder import Builder
from gridwork.ir.nodes import GLOBAL, Function, Op, Value
from gridwork.ir.ops import can_fail, is_pure, predicate_of
from gridwork.ir.ops.declaration import TRAITS
from gridwork.passes.analyses.ranges import PROVED

_MOST_COST = 16  # Of one branch's arms, in instructions that every thread will now run.


def convert_short_branches(function: Function) -> None:
    for region in [function.body, *(inner for op in function.body.walk() for inner in op.regions)]:
        if len(short := [op for op in region.ops if _is_short(op)]) > 1:
            ops, region.ops = region.ops, []
            for op in ops:
                _flatten(op, Builder(region)) if op in short else region.ops.append(op)


def _arms(block: Op) -> list[list[Op]] | None:
    """What runs on each side of a block that begins with an `if`, if each ends by leaving it."""
    if block.name != "block" or (choice := block.body.ops[0]).name != "if" or choice.attrs:
        return None
    arms = [region.ops + ([] if region.terminated else block.body.ops[1:]) for region in choice.regions]
    is_diamond = any(region.terminated for region in choice.regions)
    return arms if is_diamond and all(arm[-1].name == "leave" and arm[-1].target is block for arm in arms) else None


def _is_short(block: Op) -> bool:
    ops = [op for arm in _arms(block) or () for op in arm[:-1]]
    if not all(is_pure(op) or op.name == "load" for op in ops):
        return False
    cost = sum(TRAITS[op.name].cost for op in ops if is_pure(op) and op.name != "cast")
    return cost <= _MOST_COST and any(op.name == "load" and op.operands[1].type is GLOBAL for op in ops)


def _flatten(block: Op, builder: Builder) -> None:
    arms, condition = _arms(block), block.body.ops[0].operands[0]
    assert arms is not None
    for arm, is_taken in zip(arms, (condition, builder.negate(condition)), strict=True):
        for op in arm[:-1]:
            _speculate(op, is_taken, builder)
    for result, *sides in zip(block.results, *(arm[-1].operands for arm in arms), strict=True):
        result.op = builder.append(Op("select", [condition, *sides]), block.location)
        result.op.results = [result]


def _speculate(op: Op, is_taken: Value, builder: Builder) -> None:
    op.attrs = {name: item for name, item in op.attrs.items() if name not in PROVED}
    op.result.bounds = None
    if op.name == "load":
        if can_fail(op):
            passes = builder.pure("or", builder.negate(is_taken), predicate_of(op))
            builder.append(Op("require", [passes], site=op.attrs["site"]), op.location)
        op.operands[0], op.attrs["site"] = builder.pure("and", is_taken, predicate_of(op)), 0
    builder.append(op)
