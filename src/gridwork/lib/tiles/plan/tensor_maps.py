"""Describes a load to TMA, even where only the kernel knows the view's start and its extents.

A map has one more axis than the tile, in steps of 16 bytes, and so reaches any start. Along an axis whose extent the
launch does not know, the map is as long as the tile, and the box *slides* past its end by what the view lacks.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from gridwork.core.aliases import Bool, Int
from gridwork.core.dtypes import i32
from gridwork.core.layout.layout import Layout
from gridwork.core.layout.symbolic import every, known, maximum, minimum, select
from gridwork.core.plan import MAX_PARAMETER_BYTES, TENSOR_MAP_BYTES
from gridwork.core.tensor.tensor import Tensor
from gridwork.frontend.session import SessionVar, active
from gridwork.frontend.values import Address, scalar
from gridwork.ir.nodes import Op, Region
from gridwork.lang.nvidia.hopper.tma import GRAIN, TensorMap, can_map, tensor_map
from gridwork.lang.tensors.storage import new_memory, wholes
from gridwork.lib.tiles.buffers import swizzle_for
from gridwork.lib.tiles.indices import Shape
from gridwork.lib.tiles.plan.alignment import holds_at_launch, is_known_at_launch, is_natural
from gridwork.lib.tiles.teams import Team
from gridwork.lib.tiles.windows import Window, window_of

_LONGEST_SIDE = 256
_count = SessionVar(int)


class Boxes(NamedTuple):
    map: TensorMap
    shape: Shape  # The tile's, as (lines, along a line).
    axes: tuple[int, int]  # Which of the tile's axes those are.
    slides: tuple[bool, ...]

    def corner(self, window: Window) -> tuple[Int, Int, Int]:
        """Where the tile starts in the map."""
        offset, valid, corner = scalar(window.offset), scalar(window.valid), []
        for axis, side, slides in zip(self.axes, self.shape, self.slides, strict=True):
            start = scalar(window.corner[axis])
            if slides:
                inside = minimum(maximum(scalar(window.extents[axis]) - start, 0), side)
                offset, valid = offset + (start + inside) * scalar(window.strides[axis]), valid & (start >= 0)
                start = side - inside
            corner.append(known(start))
        grains = offset >> (GRAIN // self.map._tensor.dtype.itemsize).bit_length() - 1
        return select(known(valid), grains, -1), corner[0], corner[1]


def map_for(load: Op, team: Team) -> Boxes | None:
    window, type, access = window_of(load), load.result.type, load.attrs["access"]
    size, whole = type.dtype.itemsize, wholes.get().get(window.pointer)
    is_plain = len(type.shape) == 2 and not window.mask and not window.rows and access.width * size == GRAIN
    if not (
        team.capability >= 90 and team.is_block and is_plain and size <= 8 and whole is not None and not whole._parts
    ):
        return None
    axes, swizzle = (1 - access.axis, access.axis), swizzle_for(type, access.axis)
    slides = tuple(not is_known_at_launch(window.extents[axis]) for axis in axes)
    room = (MAX_PARAMETER_BYTES - 8 * len(active().function.body.params)) // TENSOR_MAP_BYTES // 2
    if not swizzle or _count.get() >= room or not is_known_at_launch(window.strides[axes[0]]):
        return None
    if not all(is_natural(window.corner[axis]) for axis, does in zip(axes, slides, strict=True) if does):
        return None
    shape = tuple(type.shape[axis] for axis in axes)
    with active().builder.inside(Region()):
        pitch = scalar(window.strides[axes[0]])
        extents = [
            side if does else scalar(window.extents[axis]) for axis, side, does in zip(axes, shape, slides, strict=True)
        ]
        layout = Layout._trusted((i32.max, *map(known, extents)), (GRAIN // size, known(pitch), 1))
        start = known(-(shape[0] * pitch * slides[0] + shape[1] * slides[1]))
        tensor = Tensor._make(new_memory(Address(window.pointer), (), "a tile's source"), type.dtype, layout, start)
        if not holds_at_launch(lambda: _is_within_reach(tensor, whole)):
            return None
        lines = max(side for side in range(8, _LONGEST_SIDE + 1, 8) if shape[0] % side == 0)
        described = tensor_map(tensor.unchecked(), (1, lines, swizzle // size), swizzle)
    described.is_usable = True
    _count.set(_count.get() + 1)
    return Boxes(described, shape, axes, slides)


def _is_within_reach(tensor: Tensor, whole: Any) -> Bool:
    reach = whole.layout.cosize * whole.dtype.itemsize - tensor._offset * tensor.dtype.itemsize
    is_forward = every(stride >= 0 for stride in whole.strides)
    return every(
        [can_map(tensor), is_forward, reach < (i32.max - _LONGEST_SIDE) * GRAIN, *(n > 0 for n in tensor.shape)]
    )
