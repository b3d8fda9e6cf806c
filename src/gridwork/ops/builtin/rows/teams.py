"""How rows are shared out: each goes to a team, which is a thread, some lanes, a warp or a block."""

from collections.abc import Callable
from typing import Any, NamedTuple

from gridwork.core.layout.symbolic import ceildiv
from gridwork.core.tensor.annotations import CompiledIn
from gridwork.lang.python.ranges import unroll
from gridwork.lang.tensors.access import read_all, write_all
from gridwork.lang.threads.indices import block_dim, block_idx, thread_idx
from gridwork.lib.matmul.sources import vector_at
from gridwork.lib.scopes import block

HELD = 16  # The elements of a row that a thread keeps in registers.


class Team(NamedTuple):
    scope: Any
    lanes: CompiledIn  # Its threads.
    width: CompiledIn  # How many neighbours a thread takes at once. If several, rows are contiguous and aligned.


class Job(NamedTuple):
    outer: Any
    inner: Any
    piece: Any  # Which of the stretches that the row is cut into.


def job_of(scope: Any, rows: Any, pieces: Any) -> Job:
    """Neighbouring teams, and neighbouring blocks, take neighbouring rows."""
    teams, team = (1, 0) if scope is block else (max(block_dim.x // scope._lanes, 1), thread_idx.x // scope._lanes)
    rest, group = divmod(block_idx.x, max(ceildiv(rows.shape[1], teams), 1))
    outer, piece = divmod(rest, max(pieces, 1))
    return Job(outer, group * teams + team, piece)


def is_spare(scope: Any, job: Job, rows: Any) -> Any:
    """A block never is. Knowing that none of its threads returns makes its reductions cheaper."""
    return scope is not block and job.inner >= rows.shape[1]


def row_of(x: Any, number: Any) -> Any:
    return x[divmod(number, max(x.shape[1], 1))]


def read_run(row: Any, first: Any, width: int) -> Any:
    return [row[first]] if width == 1 else read_all(vector_at(row, first, width), True)


def write_run(row: Any, first: Any, values: Any) -> None:
    if len(values) == 1:
        row[first] = values[0]
    else:
        write_all(vector_at(row, first, len(values)), values, True)


def lanes_of(scope: Any) -> Any:
    return block_dim.x if scope is block else scope._lanes


def firsts_held(scope: Any, width: int) -> tuple[Any, ...]:
    """Where each run that this thread holds begins."""
    return tuple([(scope.rank + k * lanes_of(scope)) * width for k in range(HELD // width)])


def read_held(row: Any, firsts: Any, width: int, length: Any, filler: Any) -> tuple[Any, ...]:
    """In the type of `filler`, which stands for those past `length`."""
    values: list[Any] = []
    for first in firsts:
        run = (filler,) * width
        if first < length:
            run = tuple([type(filler)(value) for value in read_run(row, first, width)])
        values += run
    return tuple(values)


def fold(team: Team, row: Any, state: Any, step: Callable[..., Any]) -> Any:
    """`state = step(state, values, first)` for each of this thread's runs of the row, in order."""
    stride, rank = team.lanes * team.width, team.scope.rank
    whole = len(row) // stride * stride
    for base in unroll(range(0, whole, stride), by=4):
        first = base + rank * team.width
        state = step(state, read_run(row, first, team.width), first)
    if stride > 1:
        for base in unroll(range(whole, len(row), team.lanes), by=1):
            if base + rank < len(row):
                state = step(state, [row[base + rank]], base + rank)
    return state
