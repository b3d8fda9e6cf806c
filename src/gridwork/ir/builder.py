"""Appends operations to a region, and folds what it can on the way."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from gridwork.core.dtypes import bool_
from gridwork.core.errors import Location
from gridwork.ir.folding import COMMUTATIVE, fold
from gridwork.ir.nodes import Function, Op, Region, TileType, Value, constant
from gridwork.ir.ops import COMPARISONS, is_pure
from gridwork.ir.ops.declaration import TRAITS

_SPECULATION_BUDGET = 12  # Instructions worth running on both paths to save a branch.


class Builder:
    def __init__(self, region: Region, locate: Callable[[], Location | None] = lambda: None) -> None:
        self.region = region
        self.locate = locate  # Says where a pure operation comes from.

    @contextmanager
    def inside(self, region: Region) -> Iterator[None]:
        outer, self.region = self.region, region
        try:
            yield
        finally:
            self.region = outer

    def append(self, op: Op, location: Location | None = None) -> Op:
        op.location = location or op.location
        self.region.ops.append(op)
        return op

    def pure(self, name: str, *operands: Value, type: Any = None, **attrs: Any) -> Value:
        """The result of a pure operation. Its type is that of the last operand unless given."""
        type = type or (bool_ if name in COMPARISONS else operands[-1].type)
        if name in COMMUTATIVE and operands[0].constant is not None:
            operands = operands[::-1]
        if name == "select" and type is bool_ and operands[0].constant is None:
            condition, if_true, if_false = operands
            if if_false.constant is False or if_false is condition:
                return self.pure("and", condition, if_true)
            if if_true.constant is True or if_true is condition:
                return self.pure("or", condition, if_false)
        return fold(name, operands, type) or self.append(Op(name, operands, [type], **attrs), self.locate()).result

    def negate(self, flag: Value) -> Value:
        return self.pure("xor", flag, constant(True, bool_))

    def jump(self, name: str, target: Op, values: list[Value]) -> None:
        self.append(Op(name, values)).target = target

    def versions_of(self, loop: Op, condition: Value, **attrs: Any) -> tuple[Op, list[Builder]]:
        """Append a block that takes over the loop's results. Each of its two arms must leave it with a version's."""
        block, choice = Op("block", regions=1), Op("if", [condition], regions=2, **attrs)
        block.results, loop.results = loop.results, [Value(result.type, loop) for result in loop.results]
        for result in block.results:
            result.op = block
        block.body.ops = [choice, Op("unreachable")]
        return self.append(block), [Builder(region) for region in choice.regions]

    def close_block(self, block: Op) -> list[Value]:
        """Append a finished block, or selects in its place if it is short and pure. Give its results."""
        has_tiles = any(isinstance(result.type, TileType) for result in block.results)
        if not has_tiles and _cost_of_speculating(block.body, block) <= _SPECULATION_BUDGET:
            return self._speculate(block.body.ops)
        return self.append(block).results

    def _speculate(self, ops: list[Op]) -> list[Value]:
        for index, op in enumerate(ops):
            if op.name == "leave":
                return op.operands
            if op.name == "if":
                rest = ops[index + 1 :]
                if_true, if_false = (self._speculate(region.ops + rest) for region in op.regions)
                return [self.pure("select", op.operands[0], *pair) for pair in zip(if_true, if_false, strict=True)]
            self.append(op)
        raise AssertionError("a block's region ends in a terminator")


def _cost_of_speculating(region: Region, block: Op) -> int:
    cost = 0
    for op in region.ops:
        if is_pure(op):
            cost += TRAITS[op.name].cost
        elif op.name == "if" and any(arm.terminated for arm in op.regions):
            cost += 1 + sum(_cost_of_speculating(arm, block) for arm in op.regions)
            if not all(arm.terminated or not arm.ops for arm in op.regions):
                return _SPECULATION_BUDGET + 1
        elif not (op.name == "unreachable" or (op.name == "leave" and op.target is block)):
            return _SPECULATION_BUDGET + 1
        if cost > _SPECULATION_BUDGET:
            return cost
    # A nested arm that falls through would run the rest of its parent twice.
    nested = [op for op in region.ops if op.name == "if"]
    return cost if region.terminated or not nested else _SPECULATION_BUDGET + 1


def copy_of(function: Function) -> Function:
    """A deep copy with the same parameters."""
    copy = dataclasses.replace(function, body=Region())
    mapping: dict[Any, Any] = {}
    copy.body.params, copy.body.ops = list(function.body.params), [clone(op, mapping) for op in function.body.ops]
    return copy


def clone(op: Op, mapping: dict[Any, Any]) -> Op:
    """A deep copy of `op`. `mapping` renames values and jump targets, and gains the copy's own."""
    copy = Op(op.name, [mapping.get(value, value) for value in op.operands], [value.type for value in op.results])
    copy.attrs, copy.location, copy.target = dict(op.attrs), op.location, mapping.get(op.target, op.target)
    mapping[op] = copy
    for region in op.regions:
        twin = Region()
        twin.params = [Value(param.type, copy) for param in region.params]
        for param, same in zip(region.params, twin.params, strict=True):
            mapping[param], same.bounds = same, param.bounds
        twin.ops = [clone(inner, mapping) for inner in region.ops]
        copy.regions.append(twin)
    mapping.update(zip(op.results, copy.results, strict=True))
    return copy
