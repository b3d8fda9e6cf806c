"""Kernel code that carries out a `Program`. The frontend unrolls its loops over steps, so none of it is left to run."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gridwork.core.dtypes import f32
from gridwork.core.tensor.tensor import Tensor
from gridwork.frontend.registry import in_cpython
from gridwork.lang.math.basic import fma
from gridwork.lang.numbers.conversion import rounded, select
from gridwork.lang.python.ranges import unroll
from gridwork.lib.scopes import block, thread, warp
from gridwork.ops.builtin.elementwise.kernels import evaluate
from gridwork.ops.builtin.rows.teams import (
    HELD,
    firsts_held,
    is_spare,
    job_of,
    lanes_of,
    read_held,
    read_run,
    write_run,
)


def on_elements(program: Any) -> Callable[..., Any]:
    """A function from one element of each operand to one of each result."""

    def fused(*operands: Any) -> Any:
        values: list[Any] = []
        for step in program.steps:
            values.append(
                operands[step.inputs[0]] if step.function is None else _apply(step, [values[i] for i in step.inputs])
            )
        return tuple([values[number] for number in program.results])

    fused.program = program  # type: ignore[attr-defined]  # With an attribute, it is quick to tell apart as an argument.
    return fused


def as_epilogue(program: Any, product: int, dtype: Any) -> Callable[..., Any]:
    """The other operands are numbers, vectors along the columns, and matrices."""
    on_one = on_elements(program)

    def epilogue(total: Any, row: Any, col: Any, *others: Any) -> Any:
        values = [(x[col] if x.ndim == 1 else x[row, col]) if isinstance(x, Tensor) else x for x in others]
        return on_one(*values[:product], dtype(total), *values[product:])[0]

    epilogue.program = program  # type: ignore[attr-defined]
    return epilogue


def _apply(step: Any, operands: Any) -> Any:
    """As in eager code, the result is rounded before the next step sees it."""
    return rounded(step.dtype(evaluate(step.function, *operands)))


class Rows(NamedTuple):
    shape: Any  # (outer, inner, n)
    length: Any  # Of a piece.
    pieces: Any
    is_aligned: Any  # Whether each row is whole runs.


def on_rows(program: Any, way: str, width: int) -> Callable[..., None]:
    """Operands and results with a value for each element have rank 3. For each row, operands have rank 2.

    A GPU's kernel has code for rows that fit its registers and for others, so a new length compiles nothing.
    """

    def fused_rows(rows: Rows, outs: Any, *operands: Any) -> None:
        if way in ("columns", "warps"):
            _in_passes(program, thread if way == "columns" else warp, 1, rows, outs, operands)
        elif width == 1 or not rows.is_aligned:
            _in_passes(program, block, 1, rows, outs, operands)
        elif way == "pieces":
            _in_passes(program, block, width, rows, outs, operands)
        else:
            _in_registers(program, width, rows, outs, operands)

    return fused_rows


def _for_row(item: Any, job: Any, rows: Rows) -> Any:
    if not isinstance(item, Tensor):
        return item
    return item[job.outer, job.inner] if item.ndim == 2 else item[job.outer, job.inner, job.piece * rows.length :]


def _reduced(step: Any, scope: Any, total: Any, values: Any) -> Any:
    total = scope.reduce(total, step.function)
    return step.dtype(total if len(step.inputs) == 1 else total / values[step.inputs[1]])


def _folded(step: Any, total: Any, run: Any) -> Any:
    for value in tuple(run):
        total = step.function(total, type(step.start)(value))
    return total


def _run_of(program: Any, values: Any, number: int, start: int, width: int) -> Any:
    return values[number][start : start + width] if program.steps[number].is_per_element else (values[number],) * width


def _mapped(program: Any, step: Any, values: Any, count: int) -> Any:
    """A tuple of `count` values, or one for the whole row."""
    if not step.is_per_element:
        return _apply(step, [values[i] for i in step.inputs])
    if count > 1 and _divides_by_a_rows_value(program, step):
        return _quotients(values[step.inputs[0]], f32(values[step.inputs[1]]))
    columns = [_run_of(program, values, number, 0, count) for number in step.inputs]
    return tuple([_apply(step, [column[k] for column in columns]) for k in range(count)])


@in_cpython
def _divides_by_a_rows_value(program: Any, step: Any) -> bool:
    if step.function not in (operator.truediv, np.divide):
        return False
    dividend, divisor = (program.steps[number] for number in step.inputs)
    return dividend.is_per_element and not divisor.is_per_element and dividend.dtype is step.dtype is f32


def _quotients(dividends: Any, divisor: Any) -> Any:
    """One division, and a step of Newton's for each. A GPU's own would have a branch for each, and hold registers."""
    scale = select(abs(divisor) < 2.0**-100, f32(2.0**64), select(abs(divisor) > 2.0**100, f32(2.0**-64), f32(1)))
    divisor *= scale
    reciprocal, results = 1 / divisor, []
    for dividend in dividends:
        rough = dividend * scale * reciprocal
        better = fma(fma(-rough, divisor, dividend * scale), reciprocal, rough)
        results.append(select(abs(better) > 0, better, rough))  # An infinity would become NaN, and -0.0 be 0.0.
    return tuple(results)


def _store_rows(program: Any, scope: Any, job: Any, outs: Any, values: Any) -> None:
    if scope.rank == 0:
        for out, number in zip(outs, program.results, strict=True):
            if not program.steps[number].is_per_element:
                out[job] = values[number]


def _in_registers(program: Any, width: int, rows: Rows, outs: Any, operands: Any) -> None:
    """Each element is read once, and each step is done once."""
    scope, job = block, job_of(block, rows, 1)
    firsts = firsts_held(scope, width)
    values: list[Any] = []
    for step in program.steps:
        if step.function is None:
            source = _for_row(operands[step.inputs[0]], job, rows)
            if step.is_per_element:
                source = read_held(source, firsts, width, rows.length, source.dtype(0))
            values.append(source)
        elif step.start is None:
            values.append(_mapped(program, step, values, HELD))
        else:
            total = step.start
            for k, first in enumerate(firsts):
                run = _run_of(program, values, step.inputs[0], k * width, width)
                total = select(first < rows.length, _folded(step, total, run), total)
            values.append(_reduced(step, scope, total, values))
    for out, number in zip(outs, program.results, strict=True):
        if program.steps[number].is_per_element:
            for k, first in enumerate(firsts):
                if first < rows.length:
                    write_run(out[job.outer, job.inner], first, values[number][k * width : (k + 1) * width])
    _store_rows(program, scope, job, outs, values)


@in_cpython
def _needed_for(program: Any, numbers: tuple[int, ...]) -> tuple[bool, ...]:
    """Which steps must be done again for each element, to get these."""
    needed = [number in numbers for number in range(len(program.steps))]
    for number, step in reversed(list(enumerate(program.steps))):
        needed[number] = needed[number] and step.is_per_element
        for other in step.inputs if needed[number] and step.function else ():
            needed[other] = True
    return tuple(needed)


def _in_passes(program: Any, scope: Any, width: int, rows: Rows, outs: Any, operands: Any) -> None:
    """One for each reduction, and one for the results. The caches may hold a row between them."""
    job = job_of(scope, rows, rows.pieces)
    if is_spare(scope, job, rows):
        return
    sources = tuple([_for_row(item, job, rows) for item in operands])
    length = min(rows.length, rows.shape[2] - job.piece * rows.length)
    values: list[Any] = []

    def at(first: Any, numbers: tuple[int, ...]) -> Any:
        found = list(values)
        for number, is_needed in enumerate(_needed_for(program, numbers)):
            if is_needed and (step := program.steps[number]).function is None:
                found[number] = tuple(read_run(sources[step.inputs[0]], first, width))
            elif is_needed:
                found[number] = _mapped(program, step, found, width)
        return [_run_of(program, found, number, 0, width) for number in numbers]

    def bases() -> Any:
        return unroll(range(0, length, lanes_of(scope) * width), by=1 if scope is warp else 4)

    for step in program.steps:
        if step.start is not None:
            total = step.start
            for base in bases():
                if (first := base + scope.rank * width) < length:
                    total = _folded(step, total, at(first, step.inputs[:1])[0])
            values.append(_reduced(step, scope, total, values))
        elif step.is_per_element:
            values.append(None)
        else:
            values.append(sources[step.inputs[0]] if step.function is None else _mapped(program, step, values, 1))

    pairs = tuple([pair for pair in zip(outs, program.results, strict=True) if program.steps[pair[1]].is_per_element])
    if pairs:
        for base in bases():
            if (first := base + scope.rank * width) < length:
                for (out, _), run in zip(pairs, tuple(at(first, tuple([number for _, number in pairs]))), strict=True):
                    write_run(_for_row(out, job, rows), first, run)
    _store_rows(program, scope, job, outs, values)
