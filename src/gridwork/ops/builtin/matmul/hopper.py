"""Chooses the plan of a host `matmul` on sm_90, and copies a batch that TMA cannot take if that pays."""

from __future__ import annotations

import dataclasses
from typing import Any

from gridwork.core.dtypes import f32
from gridwork.core.layout.symbolic import ceildiv
from gridwork.core.target import WARP_SIZE, Options
from gridwork.core.tensor.tensor import Tensor
from gridwork.jit.kernel import Kernel
from gridwork.lang.nvidia.hopper.tma import GRAIN
from gridwork.lib.matmul.hopper.plans import ELEMENTS, LEAST_SPLIT_DEPTH, LINE
from gridwork.ops.builtin.copy import transfers
from gridwork.ops.builtin.matmul import kernels
from gridwork.runtime.device import Queue
from gridwork.runtime.storage import address_of

_kernels = {size: Kernel(kernels.by_warpgroups, Options(checked=False, cluster=size)) for size in (1, 2)}
_LEAST_USES_OF_A_COPY = 128  # How many rows or columns must meet an operand.
_LARGEST_EXTENT = 2**31 - 1024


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


# The nanoseconds for one step along K, and those for starting and storing a tile, as measured on an H100.
_COSTS = {
    Choice((128, 256), cluster=2): (600, 1400),
    Choice((128, 256)): (615, 900),
    Choice((128, 128)): (400, 500),
    Choice((128, 128), splits_k=True): (400, 7000),
    Choice((128, 64)): (230, 400),
    Choice((64, 64)): (170, 400),
    Choice((64, 64), few_rows=16): (120, 400),
}


def choose(count: int, m: int, n: int, k: int, a: Tensor, units: int) -> Choice:
    def duration(choice: Choice) -> float:
        tiles = count * ceildiv(m, choice.tile[0] * choice.cluster) * choice.cluster * ceildiv(n, choice.tile[1])
        splits = max(min(units // tiles, k // LEAST_SPLIT_DEPTH), 1) if choice.splits_k else 1
        each_step, each_tile = _COSTS[choice]
        return ceildiv(tiles, units) * (ceildiv(k * a.dtype.itemsize, LINE * splits) * each_step + each_tile)

    def fits(choice: Choice) -> bool:
        has_the_rows = not choice.few_rows or (m <= choice.few_rows and a.strides[2] == 1)
        return has_the_rows and (count == 1 or not choice.splits_k)

    return min(filter(fits, _COSTS), key=duration)


def launch(queue: Queue, out: Tensor, a: Tensor, b: Tensor, precision: Any, finish: Any) -> bool:
    """Launch the product, unless another kernel must do it. Give whether it did."""
    (count, m, n), k, device = out.shape, a.shape[2], queue.device
    if device.arch != "sm_90" or a.dtype is not b.dtype or max(count, m, n, k) > _LARGEST_EXTENT:
        return False
    if a.dtype not in ELEMENTS and not (a.dtype is f32 and precision):
        return False
    sides = [(a, n), (b.permute(0, 2, 1), m)]
    # A single product's kernel makes its own copies.
    if any((count == 1 or uses < _LEAST_USES_OF_A_COPY) and not _suits_tma(side) for side, uses in sides):
        return False
    a, b = (side if _suits_tma(side) else _repacked(queue, side) for side, _ in sides)
    b, choice = b.permute(0, 2, 1), choose(count, m, n, k, a, device.compute_units)
    _kernels[choice.cluster]._launch_on(queue, None, choice.threads, out, a, b, precision, choice, finish)
    return True


def _suits_tma(operand: Tensor) -> bool:
    """For a batch of (rows, K)."""
    size, (between, down, along) = operand.dtype.itemsize, operand.strides
    if along != 1 and not (down == 1 and size == 2):
        return False
    pitch = down if along == 1 else along
    is_aligned = not any(offset % GRAIN for offset in (address_of(operand), between * size, pitch * size))
    return is_aligned and pitch > 0 and between >= 0 and operand.shape[2] > 1


def _repacked(queue: Queue, operand: Tensor) -> Tensor:
    """A copy whose lines are aligned. They run the same way, if `wgmma` can transpose them."""
    keeps_order = operand.dtype.itemsize == 2 and abs(operand.strides[1]) < abs(operand.strides[2])
    source = operand.permute(0, 2, 1) if keeps_order else operand
    count, lines, length = source.shape
    distinct = count if source.strides[0] else 1
    copy = transfers.allocate(queue, source.dtype, (distinct, lines, length + -length % LINE))[..., :length]
    transfers.copy(copy, source[:distinct])
    copy = copy._broadcast(source.shape, "")
    return copy.permute(0, 2, 1) if keeps_order else copy
