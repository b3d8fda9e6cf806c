"""A fused computation as plain data. It has no sizes in it, so equal programs share their kernels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from gridwork.core.dtypes import DType
from gridwork.core.tensor.tensor import Tensor
from gridwork.lang.numbers.conversion import rounded
from gridwork.ops.builtin.elementwise.kernels import evaluate


class Step(NamedTuple):
    """`function` of the earlier steps numbered `inputs`, for each element or else for each row.

    With no `function`, it reads the operand `inputs[0]`. With an `identity`, it reduces its first input along the row,
    in the identity's type, and divides by its second if it has one.
    """

    function: Any
    inputs: tuple[int, ...]
    dtype: Any  # A `DType`, or None for an operand that is a number.
    is_per_element: bool
    identity: Any = None


class Program(NamedTuple):
    steps: tuple[Step, ...]
    results: tuple[int, ...]  # The step that goes to each output.
    padding: Any = None  # If known: an element that changes no reduction, in a type that holds all the others.

    @property
    def passes(self) -> int:
        """How often it goes along a row: once for each reduction, and once to write elements."""
        reductions = sum(step.identity is not None for step in self.steps)
        return reductions + any(self.steps[number].is_per_element for number in self.results)


class Builder:
    """Collects a program's steps. Each method gives the new step's number."""

    def __init__(self) -> None:
        self.steps: list[Step] = []

    def add(self, step: Step) -> int:
        self.steps.append(step)
        return len(self.steps) - 1

    def read(self, dtype: DType | None, is_per_element: bool = True) -> int:
        """Read the next operand."""
        return self.add(Step(None, (sum(step.function is None for step in self.steps),), dtype, is_per_element))

    def map(self, function: Callable[..., Any], dtype: DType, *inputs: int) -> int:
        return self.add(Step(function, inputs, dtype, any(self.steps[number].is_per_element for number in inputs)))

    def reduce(self, function: Callable[..., Any], identity: Any, dtype: DType | None, *inputs: int) -> int:
        return self.add(Step(function, inputs, dtype, False, identity))

    def program(self, *results: int, padding: Any = None) -> Program:
        return Program(tuple(self.steps), results, padding)


def reduction(source: DType, combine: Callable[..., Any], identity: Any, dtype: DType, divides: bool) -> Program:
    """The program that reduces its first operand, and may then divide by its second."""
    build = Builder()
    inputs = [build.read(source), build.read(None, False)] if divides else [build.read(source)]
    return build.program(build.reduce(combine, identity, dtype, *inputs))


def sliced(steps: Sequence[Step], results: Sequence[int], operands: Sequence[Any]) -> tuple[Program, list[Any]]:
    """The program of only the steps that `results` need, and its operands. `steps` may be in any order."""
    build, numbers, used = Builder(), dict[int, int](), []

    def visit(old: int) -> int:
        if old not in numbers and (step := steps[old]).function is None:
            used.append(operands[step.inputs[0]])
            numbers[old] = build.read(step.dtype, step.is_per_element)
        elif old not in numbers:
            numbers[old] = build.add(step._replace(inputs=tuple(map(visit, step.inputs))))
        return numbers[old]

    return build.program(*map(visit, results)), used


# Kernel code. The frontend unrolls its loops over steps, so none of them is left to run.


def apply(step: Step, operands: Sequence[Any]) -> Any:
    """The step's value. As in eager code, it is rounded before the next step sees it."""
    return rounded(step.dtype(evaluate(step.function, *operands)))


def on_elements(program: Program) -> Callable[..., Any]:
    """A program with no reduction, as a function from one element of each operand to one of each result."""

    def fused(*operands: Any) -> Any:
        values: list[Any] = []
        for step in program.steps:
            values.append(
                operands[step.inputs[0]] if step.function is None else apply(step, [values[i] for i in step.inputs])
            )
        return tuple([values[number] for number in program.results])

    fused.program = program  # type: ignore[attr-defined]  # With an attribute, it is quick to tell apart as an argument.
    return fused


def as_epilogue(program: Program, product: int, dtype: DType) -> Callable[..., Any]:
    """A program as `matmul`'s epilogue. Its other operands are numbers, vectors along the columns, and matrices."""
    on_one = on_elements(program)

    def epilogue(total: Any, row: int, col: int, *others: Any) -> Any:
        values = [(x[col] if x.ndim == 1 else x[row, col]) if isinstance(x, Tensor) else x for x in others]
        return on_one(*values[:product], dtype(total), *values[product:])[0]

    epilogue.program = program  # type: ignore[attr-defined]
    return epilogue
