"""Chooses the plan of a host `matmul` on sm_90, and copies an operand that TMA cannot take."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

from gridwork.core.dtypes import f32
from gridwork.core.layout.symbolic import ceildiv
from gridwork.core.target import WARP_SIZE, Options
from gridwork.core.tensor.tensor import Tensor
from gridwork.jit.kernel import Kernel
from gridwork.lib.matmul.hopper.plans import ELEMENTS, LEAST_SPLIT_DEPTH, LINE
from gridwork.lib.matmul.hopper.repacking import BYTES_FOR_A_THREAD
from gridwork.ops.builtin.copy import transfers
from gridwork.ops.builtin.matmul import costs, kernels
from gridwork.ops.builtin.matmul.costs import Cost
from gridwork.runtime.device import Queue

_kernels = {size: Kernel(kernels.by_warpgroups, Options(checked=False, cluster=size)) for size in (1, 2)}
_repack, _COPYING_THREADS = Kernel(kernels.repack_each, Options(checked=False)), 128
_LARGEST_EXTENT = 2**31 - 1024
_UNALIGNED_STORE = 2500  # Nanoseconds more for a tile, if TMA cannot store it.


@dataclasses.dataclass(frozen=True)
class Choice:
    tile: tuple[int, int]
    splits_k: bool = False
    cluster: int = 1
    few_rows: int = 0

    @property
    def threads(self) -> int:
        """A warpgroup for each 64 rows, and a warp to start the loads."""
        return 2 * self.tile[0] + WARP_SIZE


_COSTS = {
    Choice((128, 256), cluster=2): Cost(600, 1400, 0, 600),
    Choice((128, 256)): Cost(612, 1300, 0, 600),
    Choice((128, 192)): Cost(490, 980, 0, 600),
    Choice((128, 128)): Cost(400, 500, 0, 600),
    Choice((128, 128), splits_k=True): Cost(369, 2222, 554, 5200),
    Choice((128, 64)): Cost(265, 500, 0, 600),
    Choice((64, 64)): Cost(170, 414, 0, 600),
    Choice((64, 64), few_rows=16): Cost(112, 452, 0, 400),
}


class Plan(NamedTuple):
    duration: float
    choice: Choice
    copies: int  # Of operands that TMA cannot take as they are.


def choose(queue: Queue, out: Tensor, a: Tensor, b: Tensor, precision: Any) -> Plan | None:
    (count, m, n), k, units = out.shape, a.shape[2], queue.device.compute_units
    if queue.device.arch != "sm_90" or a.dtype is not b.dtype or max(count, m, n, k) > _LARGEST_EXTENT:
        return None
    if a.dtype not in ELEMENTS and not (a.dtype is f32 and precision):
        return None
    copied = [side for side in (a, b.permute(0, 2, 1)) if not _suits_tma(side)]
    copying = sum(2 * costs.LAUNCH + costs.of_moving(3 * costs.bytes_in(side), units) for side in copied)
    storing = 0 if costs.has_aligned_lines(out) else _UNALIGNED_STORE

    def plan(choice: Choice) -> Plan:
        tiles = count * ceildiv(m, choice.tile[0] * choice.cluster) * choice.cluster * ceildiv(n, choice.tile[1])
        splits = max(min(units // tiles, k // LEAST_SPLIT_DEPTH), 1) if choice.splits_k else 1
        steps, moved = ceildiv(k * a.dtype.itemsize, LINE * splits), costs.bytes_in(out, a, b)
        cost = _COSTS[choice]._replace(tile=_COSTS[choice].tile + storing)
        return Plan(copying + cost.of(tiles * splits, steps, moved, units), choice, len(copied))

    def fits(choice: Choice) -> bool:
        has_the_rows = not choice.few_rows or (m <= choice.few_rows and a.strides[2] == 1)
        return has_the_rows and (count == 1 or not choice.splits_k)

    return min(map(plan, filter(fits, _COSTS)), key=lambda plan: plan.duration)


def launch(queue: Queue, choice: Choice, out: Tensor, a: Tensor, b: Tensor, precision: Any, finish: Any) -> None:
    a, b = (side if _suits_tma(side) else _repacked(queue, side) for side in (a, b.permute(0, 2, 1)))
    arguments = out, a, b.permute(0, 2, 1), precision, choice, finish
    _kernels[choice.cluster]._launch_on(queue, None, choice.threads, *arguments)


def _suits_tma(operand: Tensor) -> bool:
    """For a batch of (rows, K)."""
    between, down, along = operand.strides
    if along != 1 and operand.dtype.itemsize != 2:
        return False
    return costs.has_aligned_lines(operand) and min(down, along) > 0 and between >= 0 and operand.shape[2] > 1


def _repacked(queue: Queue, operand: Tensor) -> Tensor:
    """A copy whose lines are aligned. They run the same way, if `wgmma` can transpose them."""
    keeps_order = operand.dtype.itemsize == 2 and abs(operand.strides[1]) < abs(operand.strides[2])
    source = operand.permute(0, 2, 1) if keeps_order else operand
    count, lines, length = source.shape
    distinct = count if source.strides[0] else 1
    copy = transfers.allocate(queue, source.dtype, (distinct, lines, length + -length % LINE))[..., :length]
    blocks = ceildiv(lines * length * source.dtype.itemsize, BYTES_FOR_A_THREAD * _COPYING_THREADS)
    if blocks and distinct:
        _repack._launch_on(queue, distinct * blocks, _COPYING_THREADS, copy, source[:distinct], blocks)
    copy = copy._broadcast(source.shape, "")
    return copy.permute(0, 2, 1) if keeps_order else copy
