"""Softmax along each row. `lowest` is minus infinity, in the type to work in."""

import math
from typing import Any, NamedTuple

from gridwork.core.tensor.annotations import CompiledIn
from gridwork.lang.numbers.conversion import select
from gridwork.lib.scopes import grid
from gridwork.ops.builtin.rows.teams import Team, firsts_held, fold, is_spare, job_of, read_held, write_run


def _greater(a: Any, b: Any) -> Any:
    """It may drop a NaN, which then spoils the sum."""
    return select(b > a, b, a)


def _kahan(sums: Any, weight: Any) -> tuple[Any, Any]:
    """Add to a total and to what its rounding has lost, where one thread's share can be long."""
    total, corrected = sums[0], weight - sums[1]
    return total + corrected, (total + corrected) - total - corrected


def in_registers(scope: Any, width: CompiledIn, lowest: Any, x: Any, out: Any) -> None:
    """One read and one write, of rows that fit the scope's threads and are a multiple of `width` long."""
    job = job_of(scope, x, 1)
    if is_spare(scope, job, x):
        return
    source, target = x[job.outer, job.inner], out[job.outer, job.inner]
    firsts = firsts_held(scope, width)
    values, top = read_held(source, firsts, width, len(source), lowest), lowest
    for value in values:
        top = _greater(top, value)
    top = scope.reduce(top, _greater)
    weights = [math.exp(value - top) for value in values]
    scale = 1 / scope.sum(sum(weights))
    for k, first in enumerate(firsts):
        if first < len(source):
            write_run(target, first, [weight * scale for weight in weights[k * width : (k + 1) * width]])


def _greatest_of(team: Team, row: Any, lowest: Any) -> Any:
    def climb(top: Any, values: Any, first: Any) -> Any:
        for value in tuple(values):
            top = _greater(top, type(lowest)(value))
        return top

    return team.scope.reduce(fold(team, row, lowest, climb), _greater)


def in_passes(team: Team, lowest: Any, x: Any, out: Any) -> None:
    """For rows of any length, which the caches may hold between passes."""
    job = job_of(team.scope, x, 1)
    if is_spare(team.scope, job, x):
        return
    source, target, dtype = x[job.outer, job.inner], out[job.outer, job.inner], type(lowest)
    keeps_weights = out.dtype.bits >= 32

    def weigh(sums: Any, values: Any, first: Any) -> Any:
        weights = [math.exp(dtype(value) - top) for value in values]
        if keeps_weights:
            write_run(target, first, weights)
        return _kahan(sums, sum(weights)) if team.lanes == 1 else (sums[0] + sum(weights), sums[1])

    def finish(state: Any, values: Any, first: Any) -> Any:
        write_run(target, first, [(v if keeps_weights else math.exp(dtype(v) - top)) * scale for v in values])
        return state

    top = _greatest_of(team, source, lowest)
    scale = 1 / team.scope.sum(fold(team, source, (dtype(0), dtype(0)), weigh)[0])
    fold(team, target if keeps_weights else source, 0, finish)


def by_the_grid(lowest: Any, x: Any, out: Any) -> None:
    """For a few rows that are each enough for the whole device."""
    dtype = type(lowest)
    for outer in range(x.shape[0]):
        for inner in range(x.shape[1]):
            source, target, top, total = x[outer, inner], out[outer, inner], lowest, dtype(0)
            for index in grid.range(len(source)):
                top = _greater(top, dtype(source[index]))
            top, lost = grid.reduce(top, _greater), dtype(0)
            for index in grid.range(len(source)):
                total, lost = _kahan((total, lost), math.exp(dtype(source[index]) - top))
            scale = 1 / grid.sum(total)
            for index in grid.range(len(source)):
                target[index] = math.exp(dtype(source[index]) - top) * scale


class Weights(NamedTuple):
    """For each piece: its greatest element, and the sum of `exp(element - top)`."""

    tops: Any
    totals: Any


def weigh_pieces(team: Team, lowest: Any, x: Weights, out: Weights, length: Any) -> None:
    """Without `x.totals`, each of `x.tops` is one element."""
    job, dtype = job_of(team.scope, x.tops, out.tops.shape[2]), type(lowest)
    if is_spare(team.scope, job, x.tops):
        return
    piece = x.tops[job.outer, job.inner, job.piece * length :][:length]
    top = _greatest_of(team, piece, lowest)
    shift = select(top > lowest, top, dtype(0))  # A piece that is all masked out weighs nothing.

    def add(total: Any, values: Any, first: Any) -> Any:
        for place, value in enumerate(tuple(values)):
            count = 1 if x.totals is None else x.totals[job.outer, job.inner, job.piece * length + first + place]
            total += count * math.exp(dtype(value) - shift)
        return total

    total = team.scope.sum(fold(team, piece, dtype(0), add))
    if team.scope.rank == 0:
        out.tops[job], out.totals[job] = top, total


def divide_pieces(team: Team, x: Any, out: Any, rows: Weights, length: Any, pieces: Any) -> None:
    job = job_of(team.scope, x, pieces)
    if is_spare(team.scope, job, x):
        return
    source, target = (item[job.outer, job.inner, job.piece * length :][:length] for item in (x, out))
    top, scale = rows.tops[job.outer, job.inner, 0], 1 / rows.totals[job.outer, job.inner, 0]

    def write(state: Any, values: Any, first: Any) -> Any:
        write_run(target, first, [math.exp(type(top)(value) - top) * scale for value in values])
        return state

    fold(team, source, 0, write)
