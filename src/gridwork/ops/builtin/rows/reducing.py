"""Reduces each piece of each row to one number."""

from typing import Any

from gridwork.core.dtypes import i32
from gridwork.lang.numbers.conversion import select
from gridwork.ops.builtin.rows.teams import Team, fold, is_spare, job_of


def combine_pieces(team: Team, combine: Any, start: Any, x: Any, out: Any, length: Any, divisor: Any) -> None:
    """`start` changes nothing when it is combined, and has the type to work in."""
    job = job_of(team.scope, x, out.shape[2])
    if is_spare(team.scope, job, x):
        return

    def step(total: Any, values: Any, first: Any) -> Any:
        return combine(total, _pairwise(combine, [type(start)(value) for value in values]))

    row = x[job.outer, job.inner, job.piece * length :][:length]
    total = team.scope.reduce(fold(team, row, start, step), combine)
    if team.scope.rank == 0:
        out[job] = total if divisor is None else total / divisor


def _pairwise(combine: Any, values: Any) -> Any:
    half = len(values) // 2
    return combine(_pairwise(combine, values[:half]), _pairwise(combine, values[half:])) if half else values[0]


def is_less(a: Any, b: Any) -> Any:
    """As in NumPy, a NaN beats any number."""
    return (a < b) | ((a != a) & (b == b))


def is_greater(a: Any, b: Any) -> Any:
    return (a > b) | ((a != a) & (b == b))


def find_in_pieces(team: Team, beats: Any, worst: Any, x: Any, known: Any, out: Any, best: Any, length: Any) -> None:
    """The index of the first best element goes to `out`, and its value to `best` unless that is None.

    If `x` is an earlier launch's `best`, then `known` is its `out`.
    """
    job = job_of(team.scope, x, out.shape[2])
    if is_spare(team.scope, job, x):
        return

    def step(leader: Any, values: Any, first: Any) -> Any:
        for place, value in enumerate(values):
            leader = select(beats(type(worst)(value), leader[0]), (type(worst)(value), i32(first + place)), leader)
        return leader

    def first_best(a: Any, b: Any) -> Any:
        return select(beats(b[0], a[0]) | (~beats(a[0], b[0]) & (b[1] < a[1])), b, a)

    # If nothing beats `worst`, then all are equal to it, and index 0 is right.
    row = x[job.outer, job.inner, job.piece * length :][:length]
    value, place = team.scope.reduce(fold(team, row, (worst, i32(0)), step), first_best)
    if team.scope.rank == 0:
        index = job.piece * length + place
        out[job] = index if known is None else known[job.outer, job.inner, index]
        if best is not None:
            best[job] = value
