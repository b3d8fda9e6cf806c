"""Chooses the plan of a host `matmul` on sm_90, and copies an operand that TMA cannot take."""

from __future__ import annotations

import dataclasses
import math
from typing import Any, NamedTuple

from gridwork.core.dtypes import bf16, f8e4m3, f8e5m2, f16, f32, i8, u8
from gridwork.core.layout.symbolic import ceildiv
from gridwork.core.target import WARP_SIZE, Options
from gridwork.core.tensor.tensor import Tensor
from gridwork.jit.kernel import Kernel
from gridwork.lib.matmul.engines import LINE
from gridwork.lib.matmul.plans import LEAST_SPLIT_DEPTH
from gridwork.lib.matmul.repacking import BYTES_FOR_A_THREAD
from gridwork.ops.builtin.copy import transfers
from gridwork.ops.builtin.matmul import costs, kernels
from gridwork.ops.builtin.matmul.costs import Cost
from gridwork.runtime.device import Queue

_kernels = {size: Kernel(kernels.by_warpgroups, Options(checked=False, cluster=size)) for size in (1, 2)}
_repack, _COPYING_THREADS = Kernel(kernels.repack_each, Options(checked=False)), 128
_ELEMENTS = f16, bf16, f8e4m3, f8e5m2, i8, u8  # And `f32`, as "tf32".
_LARGEST_EXTENT = 2**31 - 1024
_UNALIGNED_STORE = 2500  # Nanoseconds more for a tile, if TMA cannot store it.


@dataclasses.dataclass(frozen=True)
class Choice:
    tile: tuple[int, int]
    stages: int
    line: int = LINE  # The bytes of a step along K.
    splits_k: bool = False
    cluster: int = 1
    spare: int = 0  # Warps that only start loads.

    @property
    def threads(self) -> int:
        """A warpgroup for each 64 rows."""
        return 2 * max(self.tile[0], 64) + self.spare * WARP_SIZE


_COSTS = {
    Choice((128, 256), 4, cluster=2): Cost(600, 1300, 0, 600),
    Choice((128, 256), 4): Cost(606, 1300, 0, 600),
    Choice((192, 192), 4, cluster=2, spare=2): Cost(680, 1300, 0, 600),
    Choice((128, 192), 4, cluster=2, spare=2): Cost(465, 1000, 0, 700),
    Choice((128, 192), 4, spare=2): Cost(465, 980, 0, 600),
    Choice((128, 128), 6, cluster=2, spare=2): Cost(350, 600, 0, 700),
    Choice((128, 128), 6, spare=2): Cost(335, 600, 0, 600),
    Choice((128, 128), 6, splits_k=True, spare=2): Cost(335, 2222, 554, 5200),
    Choice((64, 256), 5, spare=2): Cost(330, 900, 0, 600),
    Choice((128, 64), 8, spare=2): Cost(230, 500, 0, 600),
    Choice((64, 128), 8, spare=2): Cost(215, 500, 0, 600),
    Choice((64, 64), 8, spare=2): Cost(150, 414, 0, 600),
    Choice((16, 64), 8, 2 * LINE, spare=2): Cost(100, 452, 0, 400),
}
# Nanoseconds for the L2 cache to give each block a line of a step; and the same if the line straddles sectors.
_LINE, _STRADDLING_LINE, _SECTOR = 1.4, 2.85, 32


class Plan(NamedTuple):
    duration: float
    choice: Choice
    copies: int  # Of operands that TMA cannot take as they are.


def choose(queue: Queue, out: Tensor, a: Tensor, b: Tensor, precision: Any) -> Plan | None:
    (count, m, n), k, units = out.shape, a.shape[2], queue.device.compute_units
    if queue.device.arch != "sm_90" or a.dtype is not b.dtype or max(count, m, n, k) > _LARGEST_EXTENT:
        return None
    if a.dtype not in _ELEMENTS and not (a.dtype is f32 and precision):
        return None
    sides = a, b.permute(0, 2, 1)
    copied = [side for side in sides if not _suits_tma(side)]
    copying = sum(2 * costs.LAUNCH + costs.of_moving(3 * _bytes_to_copy(side), units) for side in copied)
    storing = 0 if costs.has_aligned_lines(out) else _UNALIGNED_STORE
    lines = [
        _STRADDLING_LINE if _suits_tma(x) and max(x.strides[1:]) * x.dtype.itemsize % _SECTOR else _LINE for x in sides
    ]

    def plan(choice: Choice) -> Plan:
        tiles = count * ceildiv(m, choice.tile[0] * choice.cluster) * choice.cluster * ceildiv(n, choice.tile[1])
        splits = max(min(units // tiles, k // LEAST_SPLIT_DEPTH), 1) if choice.splits_k else 1
        steps, moved = ceildiv(k * a.dtype.itemsize, LINE * splits), costs.bytes_in(out, a, b)
        loading = (choice.tile[0] * lines[0] + choice.tile[1] * lines[1] / choice.cluster) * min(
            tiles * splits / units, 1
        )
        cost = _COSTS[choice]._replace(
            step=max(_COSTS[choice].step, round(loading)), tile=_COSTS[choice].tile + storing
        )
        return Plan(copying + cost.of(tiles * splits, steps, moved, units), choice, len(copied))

    def fits(choice: Choice) -> bool:
        has_the_rows = choice.tile[0] >= 64 or (m <= choice.tile[0] and a.strides[2] == 1)
        has_the_registers = math.prod(choice.tile) <= 128 * 128 or not (a.dtype.is_float and a.dtype.bits == 8)
        return has_the_rows and has_the_registers and (count == 1 or not choice.splits_k)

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


def _bytes_to_copy(operand: Tensor) -> int:
    """As it costs: a short line leaves lanes idle, and its end goes an element at a time."""
    length = operand.shape[1 if abs(operand.strides[1]) < abs(operand.strides[2]) else 2] * operand.dtype.itemsize
    return costs.bytes_in(operand) * (ceildiv(length, LINE) * LINE + LINE // 2) // max(length, 1)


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
