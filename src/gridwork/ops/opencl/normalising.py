"""`softmax` of long rows in pieces. The end of each kernel takes the place of the grid's barrier."""

import math
from typing import Any, NamedTuple

from gridwork.core.tensor import Tensor
from gridwork.lang.conversion import select
from gridwork.ops.builtin import normalising, reductions, sharing
from gridwork.ops.dispatch.declaring import implement
from gridwork.ops.kernels.normalising import greatest_of
from gridwork.ops.kernels.teams import Team, fold, is_spare, job_of, write_run
from gridwork.ops.opencl import NAME
from gridwork.runtime.device import Queue


class _Weights(NamedTuple):
    """For each piece: its greatest element, and the sum of `exp(element - top)`."""

    tops: Any
    totals: Any


@sharing.unchecked
def _weigh(team: Team, lowest: Any, x: _Weights, out: _Weights, length: Any) -> None:
    """Without `x.totals`, each of `x.tops` is one element."""
    job, dtype = job_of(team.scope, x.tops, out.tops.shape[2]), type(lowest)
    if is_spare(team.scope, job, x.tops):
        return
    piece = x.tops[job.outer, job.inner, job.piece * length :][:length]
    top = greatest_of(team, piece, lowest)
    shift = select(top > lowest, top, dtype(0))  # A piece that is all masked out weighs nothing.

    def add(total: Any, values: Any, first: Any) -> Any:
        for place, value in enumerate(tuple(values)):
            count = 1 if x.totals is None else x.totals[job.outer, job.inner, job.piece * length + first + place]
            total += count * math.exp(dtype(value) - shift)
        return total

    total = team.scope.sum(fold(team, piece, dtype(0), add))
    if team.scope.rank == 0:
        out.tops[job], out.totals[job] = top, total


@sharing.unchecked
def _divide(team: Team, x: Any, out: Any, rows: _Weights, length: Any, pieces: Any) -> None:
    job = job_of(team.scope, x, pieces)
    if is_spare(team.scope, job, x):
        return
    source, target = (item[job.outer, job.inner, job.piece * length :][:length] for item in (x, out))
    top, scale = rows.tops[job.outer, job.inner, 0], 1 / rows.totals[job.outer, job.inner, 0]

    def write(state: Any, values: Any, first: Any) -> Any:
        write_run(target, first, [math.exp(type(top)(value) - top) * scale for value in values])
        return state

    fold(team, source, 0, write)


def _weights_of_rows(queue: Queue, lowest: Any, x: _Weights) -> _Weights:
    plan = sharing.in_pieces(queue, x.tops, sharing.team_for(queue, x.tops))
    out = _Weights(*(reductions.for_pieces(queue, lowest.dtype, x.tops, plan) for _ in range(2)))
    sharing.launch(_weigh, queue, *plan.sizes, plan.team, lowest, x, out, plan.length)
    return out if plan.pieces == 1 else _weights_of_rows(queue, lowest, out)


def _launch(queue: Queue, lowest: Any, x: Tensor, out: Tensor) -> None:
    team = sharing.team_for(queue, x, out)
    if not normalising.needs_the_grid(queue, x, team):
        return normalising.launch(queue, lowest, x, out)
    rows, plan = _weights_of_rows(queue, lowest, _Weights(x, None)), sharing.in_pieces(queue, x, team)
    sharing.launch(_divide, queue, *plan.sizes, team, x, out, rows, plan.length, plan.pieces)


@implement(normalising.softmax, name=NAME, target="opencl")
def softmax(x: Any, axis: int = -1) -> Tensor:
    return normalising.softmax_by(_launch, x, axis)
