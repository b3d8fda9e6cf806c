"""Kernel code that gives each row, or piece of one, to a team: a thread, some lanes, a warp or a block."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from gridwork.core.layout.symbolic import ceildiv
from gridwork.core.tensor.annotations import CompiledIn
from gridwork.core.tensor.tensor import Tensor
from gridwork.lang.python.ranges import unroll
from gridwork.lang.tensors.access import read_all, write_all
from gridwork.lang.threads.indices import block_dim, block_idx, thread_idx
from gridwork.lib.matmul.sources import vector_at
from gridwork.lib.scopes import Scope, block

ITEMS_PER_THREAD = 16  # Of a row that is kept in registers.


class Team(NamedTuple):
    scope: Any
    lanes: CompiledIn  # Its threads.
    width: CompiledIn  # Of a thread's vector loads and stores. If it is over 1, rows are contiguous and aligned.


class Job(NamedTuple):
    """The index of a team's row in a tensor of shape (outer, inner, n), and which piece of the row it takes."""

    outer: int
    inner: int
    piece: int


def job_of(scope: Scope, rows: Tensor, pieces: int) -> Job:
    """This team's job. Neighbouring teams, and neighbouring blocks, take neighbouring rows."""
    teams, team = (1, 0) if scope is block else (max(block_dim.x // scope._lanes, 1), thread_idx.x // scope._lanes)
    rest, group = divmod(block_idx.x, max(ceildiv(rows.shape[1], teams), 1))
    outer, piece = divmod(rest, max(pieces, 1))
    return Job(outer, group * teams + team, piece)


def is_past_end(scope: Scope, job: Job, rows: Tensor) -> bool:
    """Whether the team has no row. A block always has one, and knowing that makes its reductions cheaper."""
    return scope is not block and job.inner >= rows.shape[1]


def piece_of(rows: Tensor, job: Job, length: int) -> Tensor:
    return rows[job.outer, job.inner, job.piece * length :][:length]


def row_of(rows: Tensor, number: int) -> Tensor:
    return rows[divmod(number, max(rows.shape[1], 1))]


def read_vector(row: Tensor, start: int, width: int) -> list[Any]:
    return [row[start]] if width == 1 else read_all(vector_at(row, start, width), True)


def write_vector(row: Tensor, start: int, values: Sequence[Any]) -> None:
    if len(values) == 1:
        row[start] = values[0]
    else:
        write_all(vector_at(row, start, len(values)), list(values), True)


def fold(team: Team, length: int, state: Any, step: Callable[[Any, int, int], Any], unrolled: bool = True) -> Any:
    """`state = step(state, start, width)` for each of this thread's vectors of a row, in order."""
    stride, rank, whole = team.lanes * team.width, team.scope.rank, 0
    if unrolled or team.width > 1:
        whole = length // stride * stride
        for base in unroll(range(0, whole, stride), by=4 if unrolled else 1):
            state = step(state, base + rank * team.width, team.width)
    if stride > 1 or not unrolled:
        for base in unroll(range(whole, length, team.lanes), by=1):
            if base + rank < length:
                state = step(state, base + rank, 1)
    return state
