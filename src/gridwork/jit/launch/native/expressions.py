"""A plan's launch-time expressions, by the rules that compile the kernel's own arithmetic."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from gridwork.core.dtypes import DType
from gridwork.core.expression import Expression
from gridwork.ir.nodes import Op, Value
from gridwork.targets.llvm.arithmetic import Arithmetic
from gridwork.targets.llvm.text import Code, Operand, scalar_type


class Inputs(NamedTuple):
    """What an expression may read. Addresses and sizes are `i64`."""

    parameter: Sequence[Operand]
    grid_dim: Sequence[Operand]
    block_dim: Sequence[Operand]


def cast(code: Code, number: Operand, source: DType, target: DType) -> Operand:
    return Arithmetic(code).apply(Op("cast", [Value(source)], [target]), [number])


def evaluate(code: Code, expression: Expression, inputs: Inputs) -> Operand:
    math, results = Arithmetic(code), list[Operand]()
    values: list[Any] = []
    for name, dtype, *operands in expression.steps:
        if name == "constant":
            result = math.constant(operands[0], dtype)
        elif name == "parameter":
            result = inputs.parameter[operands[0]]
        elif name in Inputs._fields:
            result = code.convert("trunc", getattr(inputs, name)[operands[0]], scalar_type(dtype))
        elif name == "address":
            result = results[operands[0]]
        else:
            op = Op(name, [values[step] for step in operands], [dtype])
            result = math.apply(op, [results[step] for step in operands])
        results.append(result)
        values.append(Value(dtype, constant=operands[0] if name == "constant" else None))
    return results[-1]
