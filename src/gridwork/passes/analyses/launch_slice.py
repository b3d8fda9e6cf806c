"""Cuts out the values that depend only on a launch's arguments, so that the host can compute them."""

from __future__ import annotations

from typing import Any

from gridwork.core.arithmetic import can_compute
from gridwork.core.expression import Expression
from gridwork.ir.nodes import Function, Value

_LAUNCH_SIZES = ("block_dim", "grid_dim")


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
        positions = {value: index for index, value in enumerate(order)}
        steps: list[tuple[Any, ...]] = []
        for value in order:
            if value.constant is not None:
                steps.append(("constant", value.type, value.constant))
            elif value.op is None:
                steps.append(("parameter", value.type, self.function.body.params.index(value)))
            elif value.op.name in _LAUNCH_SIZES:
                steps.append((value.op.name, value.type, value.op.attrs["axis"]))
            else:
                steps.append((value.op.name, value.type, *(positions[operand] for operand in value.op.operands)))
        return Expression(tuple(steps))


def dependencies(root: Value) -> list[Value] | None:
    """What `root` is computed from, in order and ending with it; or None if the host cannot compute it."""
    order: dict[Value, None] = {}
    stack = [root]
    while stack:
        value = stack[-1]
        if value.op and not (can_compute(value.op.name) or value.op.name in _LAUNCH_SIZES):
            return None
        waiting = [operand for operand in (value.op.operands if value.op else ()) if operand not in order]
        if waiting:
            stack += waiting
        else:
            order[stack.pop()] = None
    return list(order)
