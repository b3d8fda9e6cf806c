"""`softmax`."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from gridwork.core.dtypes import f32, f64
from gridwork.core.errors import also_builtin
from gridwork.core.layout.symbolic import ceildiv
from gridwork.core.promotion import promote
from gridwork.core.target import WARP_SIZE
from gridwork.core.tensor.tensor import Tensor
from gridwork.lib.scopes import block, warp
from gridwork.ops.builtin import operands, samples
from gridwork.ops.builtin.rows import normalising, partition, reductions
from gridwork.ops.builtin.rows.normalising import Weights
from gridwork.ops.builtin.rows.teams import HELD, Team
from gridwork.ops.dispatch.declaring import op
from gridwork.runtime.device import Queue

_in_registers, _in_passes, _by_the_grid = map(
    partition.unchecked, (normalising.in_registers, normalising.in_passes, normalising.by_the_grid)
)
_weigh_pieces, _divide_pieces = map(partition.unchecked, (normalising.weigh_pieces, normalising.divide_pieces))
_MOST_FOR_ONE_LAUNCH = 1 << 24  # With more elements, the read that pieces save is worth their launches.


@op("gridwork.softmax", samples=samples.along_axes())
def softmax(x: Any, axis: int = -1) -> Tensor:
    """`exp(x)` over its sum along an axis, with no overflow. Integers and `f8` give `f32`."""
    return softmax_by(_by_size, x, axis)


def softmax_by(for_long_rows: Callable[..., None], x: Any, axis: int) -> Tensor:
    source = operands.numbers("softmax", x)
    if source.dtype.is_complex:
        raise also_builtin(TypeError, f"`softmax` takes real numbers, not {source.dtype}.")
    axis = operands.one_axis("softmax", axis, source.ndim)
    dtype = source.dtype if source.dtype.is_float and source.dtype.bits > 8 else f32
    destination = operands.Destination("softmax", None, source.shape, dtype, source)
    if source.dtype.is_integer and source.dtype.bits >= 32 and "f64" in destination.queue.device.features:
        source = source.astype(f64)  # `f32` could lose their differences.
    if source.size:
        rows = (operands.as_rows(destination.queue, item, axis) for item in (source, destination.tensor))
        lowest = promote(source.dtype, f32)(-math.inf)
        _launch(for_long_rows, destination.queue, lowest, *partition.side_by_side(*rows))
    return destination.tensor


def _by_size(queue: Queue, team: Team, lowest: Any, x: Tensor, out: Tensor) -> None:
    if x.size > _MOST_FOR_ONE_LAUNCH and not partition.is_cpu(queue):
        in_pieces(queue, team, lowest, x, out)
    elif partition.blocks_can_wait(queue):
        partition.launch(_by_the_grid, queue, None, partition.GPU_THREADS, lowest, x, out)
    else:
        _by_teams(queue, team, lowest, x, out)


def in_pieces(queue: Queue, team: Team, lowest: Any, x: Tensor, out: Tensor) -> None:
    """The end of each kernel takes the place of the grid's barrier."""
    rows, plan = _weights_of_rows(queue, lowest, Weights(x, None)), partition.in_pieces(queue, x, team)
    partition.launch(_divide_pieces, queue, *plan.sizes, team, x, out, rows, plan.length, plan.pieces)


def _weights_of_rows(queue: Queue, lowest: Any, x: Weights) -> Weights:
    plan = partition.in_pieces(queue, x.tops, partition.team_for(queue, x.tops))
    out = Weights(*(reductions.for_pieces(queue, lowest.dtype, x.tops, plan) for _ in range(2)))
    partition.launch(_weigh_pieces, queue, *plan.sizes, plan.team, lowest, x, out, plan.length)
    return out if plan.pieces == 1 else _weights_of_rows(queue, lowest, out)


def _by_teams(queue: Queue, team: Team, lowest: Any, x: Tensor, out: Tensor) -> None:
    partition.launch(_in_passes, queue, *partition.whole_rows(queue, x, team).sizes, team, lowest, x, out)


def _launch(for_long_rows: Callable[..., None], queue: Queue, lowest: Any, x: Tensor, out: Tensor) -> None:
    (outer, inner, n), team = x.shape, partition.team_for(queue, x, out)
    needed = ceildiv(n, HELD)
    if partition.are_long(0 if team.lanes == 1 or partition.is_cpu(queue) else outer * inner, n):
        for_long_rows(queue, team, lowest, x, out)
    elif team.lanes == 1 or partition.is_cpu(queue) or needed > queue.device.max_threads_per_block:
        _by_teams(queue, team, lowest, x, out)
    else:
        width = 1 if n % team.width else team.width
        scope: Any
        if needed > WARP_SIZE:
            scope, sizes = block, (outer * inner, needed + -needed % WARP_SIZE)
        else:
            scope = warp.split(8) if needed <= 8 else warp
            sizes = partition.whole_rows(queue, x, team._replace(lanes=scope._lanes)).sizes
        partition.launch(_in_registers, queue, *sizes, scope, width, lowest, x, out)
