"""Turns a basic block into one Python function, which runs it in half the time that a loop over its steps takes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gridwork.ir.nodes import Value
from gridwork.targets.interpreter import arithmetic
from gridwork.targets.interpreter.cfg import BasicBlock, Step
from gridwork.targets.interpreter.operations import RULES


def translate(basic_block: BasicBlock) -> Callable[..., Any]:
    """A function of an executor and a group, which gives the condition that the basic block ends by testing."""
    objects: dict[str, Any] = {}  # Only numbered names go into the text.

    def refer(item: Any) -> str:
        objects[name := f"k{len(objects)}"] = item
        return name

    def name(value: Value) -> str:
        if value.constant is None:
            return f"v{value.serial}"
        return refer(arithmetic.numpy_type(value.type)(value.constant))

    def expression(step: Step) -> str:
        operands = list(map(name, step.operands))
        if step.op.name in arithmetic.OPERATORS:
            return f" {arithmetic.OPERATORS[step.op.name]} ".join(operands)
        if function := arithmetic.function_for(step.op):
            return f"{refer(function)}({', '.join(operands)})"
        return f"{refer(RULES[step.op.name])}(executor, {refer(step.op)}, group, {', '.join(operands)})"

    lines = ["def run(executor, group):", "registers, batch = executor.registers, executor.batch"]
    for value in basic_block.inputs:
        key = refer(value)
        source = f"registers[{key}].read(group, batch)" if value.op else f"executor.launch.parameters[{key}]"
        lines.append(f"{name(value)} = {source}")
    for step in basic_block.steps:
        results = ", ".join(map(name, step.op.results))
        lines.append(f"{results} = {expression(step)}" if results else expression(step))
        lines += [f"del {name(value)}" for value in step.last_uses]
    lines += [f"registers[{refer(key)}].write(group, {name(value)}, batch)" for key, value in basic_block.outputs]
    lines.append(f"return {basic_block.condition and name(basic_block.condition)}")
    exec(compile("\n    ".join(lines), "<gridwork basic block>", "exec"), objects)
    return objects["run"]
