"""Cuts out the values that depend only on a launch's arguments, so that the host can compute them."""

from __future__ import annotations

from typing import Any

from gridwork.core.arithmetic import can_compute
from gridwork.core.dtypes import DType, bool_
from gridwork.core.expression import Expression
from gridwork.ir.nodes import Function, Value

_LAUNCH_SIZES = ("block_dim", "grid_dim")
_FLOAT_EXTREMES = ("maximum", "minimum", "maximum_number", "minimum_number")


class LaunchSlicer:
    def __init__(self, function: Function) -> None:
        self.function = function
        self._expressions: dict[Value, Expression | None] = {}

    def expression(self, value: Value) -> Expression | None:
        if value not in self._expressions:
            order = dependencies(value)
            self._expressions[value] = order and self._build(order)  # type: ignore[assignment]
        return self._expressions[value]

    def _build(self, order: list[Value]) -> Expression:
        positions: dict[Value, int] = {}
        steps: list[tuple[Any, ...]] = []
        for value in order:
            if value.constant is not None:
                steps.append(("constant", value.type, value.constant))
            elif value.op is None:
                steps.append(("parameter", value.type, self.function.body.params.index(value)))
            elif value.op.name in _LAUNCH_SIZES:
                steps.append((value.op.name, value.type, value.op.attrs["axis"]))
            elif value.op.name in _FLOAT_EXTREMES:
                _spell_out(steps, value.op.name, value.type, *(positions[operand] for operand in value.op.operands))
            else:
                steps.append((value.op.name, value.type, *(positions[operand] for operand in value.op.operands)))
            positions[value] = len(steps) - 1
        return Expression(tuple(steps))


def _spell_out(steps: list[tuple[Any, ...]], name: str, dtype: DType, a: int, b: int) -> None:
    """Append a float's maximum or minimum as comparisons, which are all that a launcher has."""

    def step(*parts: Any) -> int:
        steps.append(parts)
        return len(steps) - 1

    one, (low, high) = step("constant", dtype, 1.0), (a, b) if name.startswith("maximum") else (b, a)
    by_sign = step("lt", bool_, step("div", dtype, one, low), step("div", dtype, one, high))  # Tells -0.0 from 0.0.
    is_better = step("select", bool_, step("eq", bool_, a, b), by_sign, step("lt", bool_, low, high))
    tested = a if name.endswith("number") else b
    step("select", dtype, step("or", bool_, is_better, step("ne", bool_, tested, tested)), b, a)


def launch_can_compute(name: str) -> bool:
    return can_compute(name) or name in _LAUNCH_SIZES or name in _FLOAT_EXTREMES


def dependencies(root: Value) -> list[Value] | None:
    """What `root` is computed from, in order and ending with it; or None if the host cannot compute it."""
    order: dict[Value, None] = {}
    stack = [root]
    while stack:
        value = stack[-1]
        if value.op and not launch_can_compute(value.op.name):
            return None
        waiting = [operand for operand in (value.op.operands if value.op else ()) if operand not in order]
        if waiting:
            stack += waiting
        else:
            order[stack.pop()] = None
    return list(order)
