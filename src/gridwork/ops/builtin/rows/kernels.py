"""The kernels that carry out a `Program` on rows, and the one that searches them.

Every tensor is (outer, inner, n), and `rows` gives that shape. An operand with a value for each row has an n of 1, and
such an output has one value for each piece. The value of a step for each element is a tuple: those that a thread holds.
"""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from gridwork.core.dtypes import f32, i32
from gridwork.core.tensor.annotations import CompiledIn
from gridwork.core.tensor.tensor import Tensor
from gridwork.frontend.registry import in_cpython
from gridwork.lang.math.basic import fma
from gridwork.lang.math.integers import ctz
from gridwork.lang.numbers.conversion import select
from gridwork.lang.python.compile_time import target
from gridwork.lang.python.ranges import unroll
from gridwork.lang.threads.indices import block_dim
from gridwork.lib.scopes import Scope, block
from gridwork.ops.builtin.rows.programs import Program, Step, apply
from gridwork.ops.builtin.rows.teams import (
    Job,
    Team,
    fold,
    is_past_end,
    job_of,
    piece_of,
    read_vector,
    write_vector,
)

Values = Sequence[Any]
_MOST_STEPS_UNROLLED = 7  # On a CPU, a loop with more gains nothing by it.


def in_registers(program: CompiledIn, team: Team, rows: Tensor, outs: Any, *operands: Any) -> None:
    """Read each element once, and do each step once. The team must hold a whole row, of whole vectors."""
    scope, width, length, job = team.scope, team.width, rows.shape[2], job_of(team.scope, rows, 1)
    if is_past_end(scope, job, rows):
        return
    lanes = block_dim.x if scope is block else team.lanes
    vector_starts = tuple([(scope.rank + k * lanes) * width for k in range(team.items // width)])
    values: list[Any] = []
    for step in program.steps:
        if step.identity is not None:
            total = step.identity
            for k, start in enumerate(vector_starts):
                vector = _vector(program, values, step.inputs[0], k * width, width)
                more = total
                for value in vector:
                    more = step.function(more, type(total)(value))
                total = select(start < length, more, total) if program.padding is None else more
            values.append(_reduced(step, scope, total, values))
        elif not step.is_per_element:
            values.append(_for_row(step, job, values, operands))
        elif step.function is None:
            row = operands[step.inputs[0]][job.outer, job.inner]
            padding = row.dtype(0) if program.padding is None else program.padding
            values.append(_read_items(row, vector_starts, width, length, padding))
        else:
            values.append(_for_elements(program, step, values, team.items))
    for out, number in zip(outs, program.results, strict=True):
        if program.steps[number].is_per_element:
            row = out[job.outer, job.inner]
            for k, start in enumerate(vector_starts):
                if start < length:
                    write_vector(row, start, values[number][k * width : (k + 1) * width])
    _store_for_row(program, scope, job, outs, values)


def _read_items(row: Tensor, vector_starts: tuple[int, ...], width: int, length: int, padding: Any) -> Values:
    items: list[Any] = []
    for start in vector_starts:
        vector = (padding,) * width
        if start < length:
            vector = tuple([type(padding)(value) for value in read_vector(row, start, width)])
        items += vector
    return tuple(items)


def in_passes(
    program: CompiledIn, team: Team, rows: Tensor, piece_length: int, pieces: int, outs: Any, *operands: Any
) -> None:
    """Go along a piece of any length once for each reduction, and once to write. Caches may hold it between passes."""
    job = job_of(team.scope, rows, pieces)
    if is_past_end(team.scope, job, rows):
        return
    length, (written, numbers) = len(piece_of(rows, job, piece_length)), _element_results(program)
    unrolled = target.kind != "cpu" or len(program.steps) <= _MOST_STEPS_UNROLLED
    spilled = _step_to_spill(program) if target.kind == "cpu" else None
    sources = tuple([piece_of(x, job, piece_length) if isinstance(x, Tensor) else x for x in operands])
    targets = tuple([piece_of(outs[index], job, piece_length) for index in written])
    values: list[Any] = []

    def compute(wanted: tuple[int, ...], start: int, width: int, reloaded: int | None) -> Values:
        found = list(values)
        for number in _steps_needed(program, wanted, reloaded):
            if number == reloaded or program.steps[number].function is None:
                source = targets[0] if number == reloaded else sources[program.steps[number].inputs[0]]
                found[number] = tuple(read_vector(source, start, width))
            else:
                found[number] = _for_elements(program, program.steps[number], found, width)
        return tuple([_vector(program, found, number, 0, width) for number in wanted])

    def accumulate(total: Any, start: int, width: int) -> Any:
        (vector,) = compute(step.inputs[:1], start, width, None)
        if spilled is not None and len(values) == _last_reduction(program):
            write_vector(targets[0], start, vector)
        return step.function(total, _pairwise(step, vector))

    def write(state: int, start: int, width: int) -> int:
        for out, vector in zip(targets, compute(numbers, start, width, spilled), strict=True):
            write_vector(out, start, vector)
        return state

    for step in program.steps:
        if step.identity is not None:
            values.append(_reduced(step, team.scope, fold(team, length, step.identity, accumulate, unrolled), values))
        else:
            values.append(None if step.is_per_element else _for_row(step, job, values, operands))
    if written:
        fold(team, length, 0, write, unrolled)
    _store_for_row(program, team.scope, job, outs, values)


@in_cpython
def _element_results(program: Program) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Which outputs have a value for each element, and the steps that go to them."""
    indices = tuple(index for index, number in enumerate(program.results) if program.steps[number].is_per_element)
    return indices, tuple(program.results[index] for index in indices)


@in_cpython
def _steps_needed(program: Program, wanted: tuple[int, ...], reloaded: int | None) -> tuple[int, ...]:
    """The steps that a pass must do for each element to get those `wanted`, in order."""
    needed = set(wanted)
    for number, step in reversed(list(enumerate(program.steps))):
        if number in needed and number != reloaded and step.is_per_element and step.function is not None:
            needed.update(step.inputs)
    return tuple(number for number in sorted(needed) if program.steps[number].is_per_element)


@in_cpython
def _last_reduction(program: Program) -> int | None:
    return max((number for number, step in enumerate(program.steps) if step.identity is not None), default=None)


@in_cpython
def _step_to_spill(program: Program) -> int | None:
    """The last reduction's input, if it can wait in the first output for the last pass, as softmax's weights can.

    That pass must need no operand's elements, since the output may be their memory.
    """
    steps, results, last = program.steps, _element_results(program)[1], _last_reduction(program)
    if last is None or not results or steps[number := steps[last].inputs[0]].dtype is not steps[results[0]].dtype:
        return None
    needed = _steps_needed(program, results, number)
    return number if number in needed and all(steps[other].function is not None for other in needed) else None


def _vector(program: Program, values: Values, number: int, start: int, width: int) -> Values:
    return values[number][start : start + width] if program.steps[number].is_per_element else (values[number],) * width


def _for_row(step: Step, job: Job, values: Values, operands: Values) -> Any:
    if step.function is not None:
        return apply(step, [values[number] for number in step.inputs])
    operand = operands[step.inputs[0]]
    return operand[job.outer, job.inner, 0] if isinstance(operand, Tensor) else operand


def _for_elements(program: Program, step: Step, values: Values, count: int) -> Values:
    if count > 1 and _divides_by_a_rows_value(program, step):
        return _quotients(values[step.inputs[0]], f32(values[step.inputs[1]]))
    columns = [_vector(program, values, number, 0, count) for number in step.inputs]
    return tuple([apply(step, [column[k] for column in columns]) for k in range(count)])


@in_cpython
def _divides_by_a_rows_value(program: Program, step: Step) -> bool:
    if step.function not in (operator.truediv, np.divide):
        return False
    dividend, divisor = (program.steps[number] for number in step.inputs)
    return dividend.is_per_element and not divisor.is_per_element and dividend.dtype is step.dtype is f32


def _quotients(dividends: Values, divisor: Any) -> Values:
    """Divide with one reciprocal, and a step of Newton's for each. A GPU's own division has a branch for each."""
    scale = select(abs(divisor) < 2.0**-100, f32(2.0**64), select(abs(divisor) > 2.0**100, f32(2.0**-64), f32(1)))
    divisor *= scale
    reciprocal, results = 1 / divisor, []
    for dividend in dividends:
        rough = dividend * scale * reciprocal
        better = fma(fma(-rough, divisor, dividend * scale), reciprocal, rough)
        results.append(select(abs(better) > 0, better, rough))  # An infinity would become NaN, and -0.0 be 0.0.
    return tuple(results)


def _pairwise(step: Step, vector: Values) -> Any:
    if half := len(vector) // 2:
        return step.function(_pairwise(step, vector[:half]), _pairwise(step, vector[half:]))
    return type(step.identity)(vector[0])


def _reduced(step: Step, scope: Scope, total: Any, values: Values) -> Any:
    """A reduction's value, from each thread's share of it."""
    total = scope.sum(total) if step.function is operator.add else scope.reduce(total, step.function)
    return step.dtype(total if len(step.inputs) == 1 else total / values[step.inputs[1]])


def _store_for_row(program: Program, scope: Scope, job: Job, outs: Sequence[Tensor], values: Values) -> None:
    for out, number in zip(outs, program.results, strict=True):
        if not program.steps[number].is_per_element and scope.rank == 0 and job.piece < out.shape[2]:
            out[job] = values[number]


def _search_twice(team: Team, beats: Any, worst: Any, piece: Tensor) -> tuple[Any, Any]:
    """Find the best value, and then where it is, which a CPU does sooner. The index is -1 if there may be a NaN."""

    def better(a: Any, b: Any) -> Any:
        return select(b > a if beats(1, 0) else b < a, b, a)

    def step(state: Any, start: int, width: int) -> Any:
        value = type(worst)(piece[start])
        return better(state[0], value), state[1] + value  # The sum keeps a NaN that the comparison drops.

    best, total = fold(team, len(piece), (worst, type(worst)(0)), step)
    best = team.scope.reduce(best, better)
    if not team.scope.ballot(total != total):
        for base in unroll(range(0, len(piece), team.lanes), by=1):
            index = base + team.scope.rank
            if found := team.scope.ballot(index < len(piece) and type(worst)(piece[index]) == best):
                return best, i32(base) + i32(ctz(found))
    return best, i32(-1)


def search(team: Team, beats: Any, worst: Any, rows: Tensor, known: Any, out: Tensor, best: Any, length: int) -> None:
    """Write the index of each piece's first best element to `out`, and its value to `best` unless that is None.

    If `rows` is an earlier launch's `best`, then `known` is its `out`.
    """
    job = job_of(team.scope, rows, out.shape[2])
    if is_past_end(team.scope, job, rows):
        return

    def step(leader: Any, start: int, width: int) -> Any:
        for k, value in enumerate(read_vector(piece, start, width)):
            leader = select(beats(type(worst)(value), leader[0]), (type(worst)(value), i32(start + k)), leader)
        return leader

    def first_best(a: Any, b: Any) -> Any:
        return select(beats(b[0], a[0]) | (~beats(a[0], b[0]) & (b[1] < a[1])), b, a)

    piece, value, offset = piece_of(rows, job, length), worst, i32(-1)
    if target.kind == "cpu" and team.lanes > 1 and piece.strides[0] == 1:
        value, offset = _search_twice(team, beats, worst, piece)
    if offset < 0:  # If nothing beats `worst`, then all are equal to it, and index 0 is right.
        value, offset = team.scope.reduce(fold(team, len(piece), (worst, i32(0)), step), first_best)
    if team.scope.rank == 0:
        index = job.piece * length + offset
        out[job] = index if known is None else known[job.outer, job.inner, index]
        if best is not None:
            best[job] = value
