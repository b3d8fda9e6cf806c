"""Estimates how long a product takes, to choose among kernels. Times are nanoseconds, fitted to an H200's."""

from __future__ import annotations

import math
from typing import NamedTuple

from gridwork.core.layout.symbolic import ceildiv
from gridwork.core.tensor.tensor import Tensor
from gridwork.lang.nvidia.hopper.tma import GRAIN
from gridwork.runtime.storage import address_of

LAUNCH = 2900  # Of one more small kernel.
_BYTES_FOR_A_UNIT = 34  # That memory moves in a nanosecond, for each multiprocessor.


class Cost(NamedTuple):
    step: int  # A multiprocessor's time for one tile's step along K.
    tile: int  # Likewise for starting and storing a tile.
    latency: int  # Of a step, however few tiles there are.
    start: int = 0  # Of the launch, beyond the quickest one's.

    def of(self, tiles: int, steps: int, moved: int, units: int) -> float:
        """`moved` is the bytes of the operands and the result."""
        work = max(ceildiv(tiles, units) * (steps * self.step + self.tile), steps * self.latency)
        return self.start + math.hypot(work, of_moving(moved, units))


def of_moving(size: int, units: int) -> float:
    return size / (_BYTES_FOR_A_UNIT * units)


def bytes_in(*tensors: Tensor) -> int:
    return sum(tensor.size * tensor.dtype.itemsize for tensor in tensors)


def has_aligned_lines(batch: Tensor) -> bool:
    """Whether its rows, or else its columns, are contiguous and can be moved 16 bytes at a time."""
    size, (between, down, along) = batch.dtype.itemsize, batch.strides
    offsets = address_of(batch), between * size, (down if along == 1 else along) * size
    return 1 in (down, along) and not any(offset % GRAIN for offset in offsets)
