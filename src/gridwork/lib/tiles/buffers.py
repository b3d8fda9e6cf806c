"""How a tile lies in memory: in lines along one axis, which on a GPU are cut into swizzled panels as TMA's are."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from gridwork.core.aliases import Int
from gridwork.ir.nodes import TileType
from gridwork.lang.nvidia.hopper.tma import SWIZZLES, alignment_for
from gridwork.lib.tiles.indices import Index, Place, Shape, ravel
from gridwork.lib.tiles.teams import Team

_CACHE_LINE = 64
_PADDED_LINES = 256  # Lines of a multiple of this many bytes would share too few of a CPU's cache sets.


def last_long_axis(shape: Shape) -> int:
    return max((axis for axis, extent in enumerate(shape) if extent > 1), default=len(shape) - 1)


def swizzle_for(type: TileType, axis: int) -> int:
    """The bytes in a line of a panel, or 0 if the tile cannot be swizzled."""
    length, lines = type.shape[axis] * type.dtype.itemsize, math.prod(type.shape) // type.shape[axis]
    return max((size for size in SWIZZLES if length % size == 0 and lines % 8 == 0), default=0)


@dataclass(eq=False)
class Buffer:
    type: TileType
    axis: int
    team: Team
    pipeline: Any = None  # If it is a ring, with a slot for each of that one's stages.
    start: int = 0  # In bytes.
    is_shared: bool = True  # If not, it is in a workspace.
    slots: int = 1  # If it is not a ring.

    def __post_init__(self) -> None:
        shape, size = self.type.shape, self.type.dtype.itemsize
        self.lines = math.prod(shape) // shape[self.axis]
        self.swizzle = swizzle_for(self.type, self.axis) if self.team.digits else 0
        is_padded = self.team.is_cpu and self.lines > 1 and shape[self.axis] * size % _PADDED_LINES == 0
        self.pitch = shape[self.axis] * size + _CACHE_LINE * is_padded
        self.alignment = alignment_for(self.swizzle) if self.swizzle else _CACHE_LINE if self.team.is_cpu else 16

    def align(self, alignment: int) -> None:
        self.alignment = max(self.alignment, alignment)

    @property
    def slot_bytes(self) -> int:
        return -(-self.lines * self.pitch // self.alignment) * self.alignment

    @property
    def size(self) -> int:
        return self.slot_bytes * (self.pipeline.stages if self.pipeline else self.slots)

    def overlaps(self, other: Buffer) -> bool:
        is_near = self.start < other.start + other.size and other.start < self.start + self.size
        return is_near and self.is_shared == other.is_shared

    def unswizzled(self, place: Place, unit: int) -> Index:
        """The offset of `place` in a slot, in `unit`s of bytes, before any swizzle."""
        shape, size, axis = self.type.shape, self.type.dtype.itemsize, self.axis
        line = ravel((*place[:axis], *place[axis + 1 :]), (*shape[:axis], *shape[axis + 1 :]))
        along = place[axis] * (size // unit) if unit <= size else divmod(place[axis], unit // size)[0]
        if not self.swizzle:
            return line * (self.pitch // unit) + along
        panel, within = divmod(along, self.swizzle // unit)
        return (panel * self.lines + line) * (self.swizzle // unit) + within

    def offset(self, place: Place, unit: int) -> tuple[Int, int]:
        """The offset of `place` in a slot, in `unit`s, as a run-time part that many places share, and a constant."""
        flat = self.unswizzled(place, unit)
        if not self.swizzle:
            return self.team.number(flat.varying), flat.constant
        mask = (self.swizzle - 16) // unit

        def swizzled(number: Int) -> Int:
            return number ^ number >> 3 & mask

        if not _adds_without_carry(flat, self.alignment // unit):
            return swizzled(self.team.number(flat)), 0
        constant = swizzled(flat.constant)
        return swizzled(self.team.number(flat.varying)) ^ constant & mask, constant & ~mask


def _adds_without_carry(index: Index, period: int) -> bool:
    """Whether the terms have no bits below `period` in common."""
    used = index.constant % period
    for variable, factor in index.terms:
        bits = ((1 << (factor * (variable.extent - 1)).bit_length()) - 1) & -(factor & -factor) & period - 1
        if used & bits:
            return False
        used |= bits
    return True
