"""Describes a load or a store to TMA, even where only the kernel knows the view's start and its extents.

A map has an outer axis in steps of 16 bytes, and so reaches any start. Along an axis whose extent the launch does not
know, the map is as long as the tile, and the box *slides* past its end by as much as the view lacks.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from gridwork.core.aliases import Bool, Int
from gridwork.core.dtypes import i32, i64
from gridwork.core.layout.layout import Layout
from gridwork.core.layout.symbolic import every, known, maximum, minimum, select
from gridwork.core.plan import MAX_PARAMETER_BYTES, TENSOR_MAP_BYTES
from gridwork.core.tensor.tensor import Tensor
from gridwork.frontend.session import SessionVar, active
from gridwork.frontend.values import Address, scalar
from gridwork.ir.nodes import Op, Region, Value, constant, identity
from gridwork.lang.numbers.conversion import cast, value_of
from gridwork.lang.nvidia.hopper.groups import cluster_size
from gridwork.lang.nvidia.hopper.tma import GRAIN, TensorMap, can_map, tensor_map
from gridwork.lang.tensors.storage import new_memory, wholes
from gridwork.lib.tiles.buffers import Buffer
from gridwork.lib.tiles.plan.alignment import holds_at_launch, is_known_at_launch, is_multiple, is_natural
from gridwork.lib.tiles.windows import Window, moved_type, window_of

_LONGEST_SIDE = 256
_MOST_BOXES_IN_A_LINE = 4  # More are quicker by `cp.async`.
_MAPS_FOR_USERS = 8
_made = SessionVar[set[Any]](set)


class Side(NamedTuple):
    axis: int  # Of the tile.
    length: int
    slides: bool
    is_a_tail: bool  # Whether the view is `whole[start:]` along it, so that the map can be of the whole.


class Boxes(NamedTuple):
    map: TensorMap
    sides: list[Side]  # The contiguous one is last. The tile's other axes have one element.

    def corner(self, window: Window) -> list[Int]:
        """Where the tile starts in the map."""
        for side in self.sides:
            window = _unsliced(window, side.axis) if side.is_a_tail else window
        offset, valid, corner = scalar(window.offset), scalar(window.valid), {}
        sides = {side.axis: side for side in self.sides}
        for axis, numbers in enumerate(zip(window.corner, window.extents, window.strides, strict=True)):
            start, extent, stride = map(scalar, numbers)
            if axis not in sides:
                offset, valid = offset + start * stride, valid & (start >= 0) & (start < extent)
            elif sides[axis].slides:
                inside = minimum(maximum(extent - start, 0), sides[axis].length)
                offset, valid = offset + (start + inside) * stride, valid & (start >= 0)
                corner[axis] = sides[axis].length - inside
            else:
                corner[axis] = start
        grains = offset >> (GRAIN // self.map._tensor.dtype.itemsize).bit_length() - 1
        return [cast(i32, select(known(valid), grains, -1)), *(known(corner[side.axis]) for side in self.sides)]


def map_for(load: Op, buffer: Buffer) -> Boxes | None:
    """For a load or a store whose tile, or each piece of it, lies in `buffer`."""
    window, type, team, access = window_of(load), moved_type(load), buffer.team, load.attrs["access"]
    size, whole = type.dtype.itemsize, wholes.get().get(window.pointer)
    axes = [*(axis for axis, n in enumerate(type.shape) if n > 1 and axis != buffer.axis), buffer.axis]
    if team.capability < 90 or not team.is_undivided or whole is None or whole._parts or access.is_tested:
        return None
    if len(axes) > 2 or window.mask or window.rows or size > 8 or access.width * size != GRAIN:
        return None
    sides = []
    for axis in axes:
        with active().builder.inside(Region()):
            is_a_tail = _is_a_tail(window, axis, GRAIN // size if axis == buffer.axis else 1)
            window = _unsliced(window, axis) if is_a_tail else window
        sides.append(Side(axis, type.shape[axis], not is_known_at_launch(window.extents[axis]), is_a_tail))
    box = _box_for(buffer, axes, cluster_size() if "is_common" in load.attrs else 1)
    if not box or not all(is_known_at_launch(window.strides[axis]) for axis in axes):
        return None
    if sides[-1].slides and not access.is_even:
        return None
    if not all(is_natural(window.corner[side.axis]) for side in sides if side.slides):
        return None
    with active().builder.inside(Region()):
        strides = [known(scalar(window.strides[axis])) for axis in axes]
        extents = [side.length if side.slides else known(scalar(window.extents[side.axis])) for side in sides]
        layout = Layout._trusted((i32.max, *extents), (GRAIN // size, *strides))
        start = known(-sum(side.length * stride for side, stride in zip(sides, strides, strict=True) if side.slides))
        tensor = Tensor._make(new_memory(Address(window.pointer), (), "a tile's source"), type.dtype, layout, start)
        if not holds_at_launch(lambda: _is_within_reach(tensor, whole)):
            return None
        described = tensor_map(tensor.unchecked(), (1, *box), buffer.swizzle, "rounds_to_tf32" in load.attrs)
    if not _has_room_for((window.pointer, described._description)):
        return None
    described.is_usable = True
    buffer.align(128)
    return Boxes(described, sides)


def _has_room_for(key: Any) -> bool:
    """Whether a map fits among the kernel's parameters. Equal ones are passed once."""
    room = (MAX_PARAMETER_BYTES - 8 * len(active().function.body.params)) // TENSOR_MAP_BYTES - _MAPS_FOR_USERS
    if len(_made.get()) < room:
        _made.get().add(key)
    return key in _made.get()


def _is_a_tail(window: Window, axis: int, grain: int) -> bool:
    extent = window.extents[axis]
    if is_known_at_launch(extent) or not (found := _whole_and_start(extent)):
        return False
    whole, start = found
    is_in_offset = any(_is_step(term, start, window.strides[axis]) for term in _terms(window.offset))
    is_sound = is_in_offset and is_known_at_launch(whole) and is_natural(start) and is_multiple(start, grain)
    return is_sound and window.corner[axis].constant == 0


def _whole_and_start(extent: Value) -> tuple[Value, Value] | None:
    """`a` and `b`, if the extent is `max(a - b, 0)`."""
    if not (extent.op and extent.op.name == "max" and extent.op.operands[1].constant == 0):
        return None
    difference = extent.op.operands[0].op
    return (difference.operands[0], difference.operands[1]) if difference and difference.name == "sub" else None


def _terms(value: Value) -> list[Value]:
    return [x for part in value.op.operands for x in _terms(part)] if value.op and value.op.name == "add" else [value]


def _is_step(term: Value, start: Value, stride: Value) -> bool:
    factors = term.op.operands if term.op and term.op.name == "mul" and term is not start else [term, constant(1, i64)]
    return factors[0] is start and identity(factors[1]) == identity(stride)


def _unsliced(window: Window, axis: int) -> Window:
    """The same elements, with the slice's start moved from the offset to the corner."""
    whole, start = _whole_and_start(window.extents[axis])  # type: ignore[misc]
    terms = _terms(window.offset)
    terms.remove(next(term for term in terms if _is_step(term, start, window.strides[axis])))
    extents, corner = list(window.extents), list(window.corner)
    extents[axis], corner[axis] = whole, start
    return window._replace(offset=value_of(sum(map(scalar, terms)), i64), extents=extents, corner=corner)


def _box_for(buffer: Buffer, axes: list[int], sharers: int) -> tuple[int, ...] | None:
    """The largest box that divides the buffer evenly among its `sharers`, each starting at a multiple of 128 bytes."""

    def longest(length: int, step: int) -> int | None:
        parts = (part for part in range(_LONGEST_SIDE, 0, -1) if length % part == 0)
        return next((part for part in parts if part == length or part % step == 0), None)

    size, length = buffer.type.dtype.itemsize, buffer.type.shape[axes[-1]]
    along = buffer.swizzle // size or longest(length, 128 // size)
    if len(axes) == 1:
        return (along,) if along and length <= _MOST_BOXES_IN_A_LINE * along else None
    lines = longest(buffer.type.shape[axes[0]] // (sharers if along and length // along % sharers else 1), 8)
    return (lines, along) if lines and along and (buffer.swizzle or along == length) else None


def _is_within_reach(tensor: Tensor, whole: Any) -> Bool:
    reach = whole.layout.cosize * whole.dtype.itemsize - tensor._offset * tensor.dtype.itemsize
    conditions = [can_map(tensor), reach < (i32.max - _LONGEST_SIDE) * GRAIN, *(extent > 0 for extent in tensor.shape)]
    return every([*conditions, *(stride >= 0 for stride in whole.strides)])
