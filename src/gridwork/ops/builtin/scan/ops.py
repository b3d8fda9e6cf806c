"""`cumsum` and `cumprod`."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

from gridwork.core.dtypes import bool_
from gridwork.core.errors import also_builtin
from gridwork.core.layout.symbolic import ceildiv
from gridwork.core.tensor.tensor import Tensor
from gridwork.lib.scopes import block, warp
from gridwork.ops.builtin import operands, samples
from gridwork.ops.builtin.rows import partition, planner, reductions
from gridwork.ops.builtin.rows.teams import Team
from gridwork.ops.builtin.scan import kernels
from gridwork.ops.dispatch.declaring import op
from gridwork.runtime.device import Queue

_scan_pieces = partition.unchecked(kernels.scan_pieces)
_scan_serially = partition.unchecked(kernels.scan_serially)
_scan_tiles = partition.unchecked(kernels.scan_tiles, max_threads=kernels.THREADS, min_blocks=3)
_MOST_FOR_A_WARP = 256  # Of a row, where there are few.
_ELEMENTS_PER_CPU_BLOCK, _LEAST_FOR_LANES = 1 << 14, 96
_LEAST_LARGE_TILES = 4  # In a row. With fewer, too much of the last would be empty.


@op("gridwork.cumsum", samples=samples.along_axes(), rtol=1e-4)
def cumsum(a: Any, axis: Any = None, dtype: Any = None, out: Any = None, *, exclusive: bool = False) -> Any:
    """The running sum along an axis, or of all elements. With `exclusive`, each is the sum of those before it."""
    return scan_by("cumsum", scan_rows, a, axis, dtype, out, exclusive)


@op("gridwork.cumprod", samples=samples.along_axes(), rtol=1e-4)
def cumprod(a: Any, axis: Any = None, dtype: Any = None, out: Any = None) -> Any:
    """The running product along an axis, or of all elements."""
    return scan_by("cumprod", functools.partial(scan_rows, combine=operator.mul), a, axis, dtype, out, False)


def scan_by(
    name: str, scan_rows: Callable[..., Tensor], a: Any, axis: Any, dtype: Any, out: Any, exclusive: bool
) -> Any:
    x, dtype = reductions.with_sum_type(name, a, dtype)
    if dtype is bool_:
        raise also_builtin(TypeError, f"`{name}` cannot work in bool. Leave `dtype` out, and compare with 0.")
    axis = None if axis is None else operands.one_axis(name, axis, x.ndim)
    destination = operands.Destination(name, out, (x.size,) if axis is None else x.shape, dtype, x)
    if x.size:
        queue, both = destination.queue, (x, destination.tensor)
        if axis is None:
            rows = [operands.merged(queue, item, [], [], range(item.ndim)) for item in both]
        else:
            rows = [operands.as_rows(queue, item, axis) for item in both]
        scan_rows(queue, rows[0], rows[1], bool(exclusive))
    return destination.result()


def _is_better_serial(queue: Queue, x: Tensor, team: Team, zero: Any) -> bool:
    """A CPU's lanes pay only where they go side by side, or along long rows of floats. Many cores can share a row."""
    (outer, inner, n), (_, across, along) = x.shape, x.strides
    if team.lanes == 1 and inner > 1 and abs(across) < abs(along):
        return False
    leaves_cores_idle = 2 * outer * inner < queue.device.compute_units and n > _ELEMENTS_PER_CPU_BLOCK
    return not leaves_cores_idle and (n < _LEAST_FOR_LANES or zero.dtype.kind != "f" or along != 1)


def scan_rows(queue: Queue, x: Tensor, out: Tensor, exclusive: bool, combine: Any = operator.add) -> Tensor:
    zero = operands.working_type(out.dtype)(int(combine is operator.mul))
    x, target = partition.side_by_side(queue, x, out)
    team = partition.team_for(queue, x, target, passes=2)
    if partition.is_cpu(queue) and _is_better_serial(queue, x, team, zero):
        rows = ceildiv(_ELEMENTS_PER_CPU_BLOCK, x.shape[2])
        blocks = x.shape[0] * ceildiv(x.shape[1], rows)
        partition.launch(_scan_serially, queue, blocks, 1, combine, zero, x, target, rows, exclusive)
        return out
    is_long = team.scope is warp and x.shape[2] > _MOST_FOR_A_WARP and not partition.is_cpu(queue)
    if is_long and partition.leaves_idle(queue, partition.whole_rows(queue, x, team)):
        team = team._replace(scope=block, lanes=partition.GPU_THREADS)
    # A tile waits for those before it, so they must go on running.
    if team.lanes == partition.GPU_THREADS and partition.blocks_can_wait(queue) and combine is operator.add:
        items = kernels.LINE_BYTES // zero.itemsize
        if team.width == 1 or x.shape[2] < _LEAST_LARGE_TILES * kernels.THREADS * items:
            items //= 2
        tiling = kernels.Tiling(items, team.width, queue.device.compute_units)
        blocks = x.shape[0] * x.shape[1] * ceildiv(x.shape[2], kernels.THREADS * items)
        partition.launch(_scan_tiles, queue, blocks, kernels.THREADS, tiling, zero, x, target, exclusive)
        return out
    plan, starts = partition.whole_rows(queue, x, team), None
    if partition.leaves_idle(queue, plan) and (cut := partition.in_pieces(queue, x, team)).pieces > 1:
        plan, totals = cut, planner.totals_of_pieces(queue, combine, zero, x, cut)
        starts = scan_rows(queue, totals, partition.for_pieces(queue, totals.dtype, x, cut), True, combine)
    partition.launch(
        _scan_pieces,
        queue,
        *plan.sizes,
        team._replace(width=1),
        combine,
        zero,
        x,
        target,
        starts,
        plan.length,
        exclusive,
    )
    return out
