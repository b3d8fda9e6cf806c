"""`softmax`."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from gridwork.core.dtypes import f32
from gridwork.core.errors import also_builtin
from gridwork.core.promotion import promote
from gridwork.core.symbolic import ceildiv
from gridwork.core.target import WARP_SIZE
from gridwork.core.tensor import Tensor
from gridwork.lib.scopes import block, warp
from gridwork.ops.builtin import operands, samples, sharing
from gridwork.ops.dispatch.declaring import op
from gridwork.ops.kernels import normalising
from gridwork.ops.kernels.teams import HELD, Team
from gridwork.runtime.device import Queue

_in_registers, _in_passes, _by_the_grid = map(
    sharing.unchecked, (normalising.in_registers, normalising.in_passes, normalising.by_the_grid)
)


@op("gridwork.softmax", samples=samples.along_axes())
def softmax(x: Any, axis: int = -1) -> Tensor:
    """`exp(x)` over its sum along an axis, with no overflow. Integers and `f8` give `f32`."""
    return softmax_by(launch, x, axis)


def softmax_by(launch: Callable[..., None], x: Any, axis: int) -> Tensor:
    source = operands.numbers("softmax", x)
    if source.dtype.is_complex:
        raise also_builtin(TypeError, f"`softmax` takes real numbers, not {source.dtype}.")
    axis = operands.one_axis("softmax", axis, source.ndim)
    dtype = source.dtype if source.dtype.is_float and source.dtype.bits > 8 else f32
    destination = operands.Destination("softmax", None, source.shape, dtype, source)
    if source.size:
        rows = (operands.as_rows(destination.queue, item, axis) for item in (source, destination.tensor))
        launch(destination.queue, promote(dtype, f32)(-math.inf), *sharing.side_by_side(*rows))
    return destination.tensor


def needs_the_grid(queue: Queue, x: Tensor, team: Team) -> bool:
    outer, inner, n = x.shape
    return sharing.are_long(0 if team.lanes == 1 or sharing.is_cpu(queue) else outer * inner, n)


def launch(queue: Queue, lowest: Any, x: Tensor, out: Tensor) -> None:
    (outer, inner, n), team = x.shape, sharing.team_for(queue, x, out)
    needed = ceildiv(n, HELD)
    if needs_the_grid(queue, x, team) and sharing.blocks_can_wait(queue):
        sharing.launch(_by_the_grid, queue, None, sharing.GPU_THREADS, lowest, x, out)
    elif team.lanes == 1 or sharing.is_cpu(queue) or needed > queue.device.max_threads_per_block:
        sharing.launch(_in_passes, queue, *sharing.whole_rows(queue, x, team).sizes, team, lowest, x, out)
    else:
        width = 1 if n % team.width else team.width
        scope: Any
        if needed > WARP_SIZE:
            scope, sizes = block, (outer * inner, needed + -needed % WARP_SIZE)
        else:
            scope = warp.split(8) if needed <= 8 else warp
            sizes = sharing.whole_rows(queue, x, team._replace(lanes=scope._lanes)).sizes
        sharing.launch(_in_registers, queue, *sizes, scope, width, lowest, x, out)
