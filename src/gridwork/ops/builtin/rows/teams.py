"""Kernel code that gives each row, or piece of one, to a team: a thread, some lanes, a warp, a block or a `Column`."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from gridwork.core.dtypes import i64
from gridwork.core.layout.symbolic import ceildiv
from gridwork.core.tensor.annotations import CompiledIn
from gridwork.core.tensor.tensor import Tensor
from gridwork.lang.python.compile_time import target
from gridwork.lang.python.ranges import unroll
from gridwork.lang.tensors.access import read_all, write_all
from gridwork.lang.tensors.allocation import shared
from gridwork.lang.threads.indices import block_dim, block_idx, grid_dim, thread_idx
from gridwork.lib.matmul.sources import vector_at
from gridwork.lib.scopes import Scope, barrier, block
from gridwork.lib.scopes.combining import Mailboxes

GPU_THREADS = 256


@dataclasses.dataclass(frozen=True)
class Column:
    """Every `count`-th thread of a GPU's block. Such teams side by side read `count` neighbouring columns together."""

    count: int

    @property
    def _lanes(self) -> int:
        return GPU_THREADS // self.count

    @property
    def rank(self) -> int:
        return thread_idx.x // self.count

    def sum(self, value: Any) -> Any:
        return self.reduce(value, operator.add)

    def reduce(self, value: Any, op: Callable[[Any, Any], Any]) -> Any:
        """`op` must commute. Every eighth thread combines eight values, and then each combines those."""
        slots, own, me = Mailboxes(value, shared, GPU_THREADS), thread_idx.x % self.count, thread_idx.x
        barrier()  # The last round's readers have finished.
        slots.put(me, value)
        barrier()
        spacing = 8 if self._lanes > 16 else 1
        if spacing > 1:
            if self.rank % spacing == 0:
                slots.put(me, functools.reduce(op, [slots.get(me + r * self.count) for r in range(spacing)]))
            barrier()
        return functools.reduce(op, [slots.get(own + r * self.count) for r in range(0, self._lanes, spacing)])


class Team(NamedTuple):
    scope: CompiledIn
    lanes: CompiledIn  # Its threads.
    width: CompiledIn  # Of a thread's vector loads and stores. If it is over 1, rows are contiguous and aligned.
    items: CompiledIn = 16  # A thread's elements, of a row that is kept in registers.

    @property
    def is_across(self) -> bool:
        """Whether neighbouring threads are on neighbouring rows."""
        return self.lanes == 1 or type(self.scope) is Column

    @property
    def number(self) -> int:
        """Its place among the block's teams."""
        return _number_of(self.scope)


def _number_of(scope: Any) -> int:
    return thread_idx.x % scope.count if isinstance(scope, Column) else thread_idx.x // scope._lanes


class Job(NamedTuple):
    """The index of a team's row in a tensor of shape (outer, inner, n), and which piece of the row it takes."""

    outer: int
    inner: int
    piece: int


def job_of(scope: Scope, rows: Tensor, pieces: int) -> Job:
    """This team's job. Neighbouring teams, and neighbouring blocks, take neighbouring rows."""
    teams, team = (1, 0) if scope is block else (max(block_dim.x // scope._lanes, 1), _number_of(scope))
    if scope is block or target.kind == "cpu":
        rest, group = divmod(block_idx.x, max(ceildiv(rows.shape[1], teams), 1))
        outer, piece = divmod(rest, max(pieces, 1))
        return Job(outer, group * teams + team, piece)
    # A GPU's block goes on into the next `outer`, so that a short `inner` leaves no thread idle.
    piece, group = (0, block_idx.x) if pieces <= 1 else divmod(block_idx.x, max(grid_dim.x // pieces, 1))
    row, count = group * teams + team, max(rows.shape[1], 1)
    outer, inner = (i64(row >= count), row) if len(rows) == 1 else divmod(row, count)  # Division is slow.
    return Job(outer, inner, piece)


def is_past_end(scope: Scope, job: Job, rows: Tensor) -> bool:
    """Whether the team has no row. A block always has one, and knowing that makes its reductions cheaper."""
    return scope is not block and (job.inner >= rows.shape[1] if target.kind == "cpu" else job.outer >= len(rows))


def piece_of(rows: Tensor, job: Job, length: int) -> Tensor:
    return rows[job.outer, job.inner, max(job.piece * length, 0) :][: max(length, 0)]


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
