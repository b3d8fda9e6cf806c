"""Reads a loaded tile where it lies, for a product that needs no copy of it."""

from __future__ import annotations

from typing import Any

from gridwork.core.aliases import Int, Number
from gridwork.core.layout.layout import Layout
from gridwork.core.layout.symbolic import known, minimum, surely
from gridwork.core.tensor.tensor import Tensor
from gridwork.frontend.session import active
from gridwork.frontend.values import Address, scalar
from gridwork.ir.nodes import SHARED, Op
from gridwork.lang.numbers.conversion import cast, select
from gridwork.lang.nvidia.tensor_cores import ldmatrix
from gridwork.lang.tensors.access import WIDEST
from gridwork.lang.tensors.storage import new_memory
from gridwork.lib.tiles.emit.accesses import Mover
from gridwork.lib.tiles.emit.arena import lines_of_lanes
from gridwork.lib.tiles.emit.elements import Elements
from gridwork.lib.tiles.emit.runs import widest_run
from gridwork.lib.tiles.indices import Place, replaced


class InPlace:
    def __init__(self, load: Op, elements: Elements) -> None:
        self._mover, self._access = Mover(load, elements), load.attrs["access"]
        self.axis, self._runs = self._access.axis, dict[Any, list[Number]]()

    def _is_whole_along(self, axis: int) -> bool:
        window, length = self._mover.window, self._mover.type.shape[axis]
        return window.corner[axis].constant == 0 and surely(known(scalar(window.extents[axis])) >= length)

    def at(self, place: Place) -> Number:
        """An element. Its neighbours come with it, in case they are wanted."""
        mover, index = self._mover, place[self.axis]
        mover.run = widest_run(mover.type.dtype, index.factor, self._access.width if self._access.is_even else 1)
        within = index.constant % mover.run.width
        first = replaced(place, self.axis, index + -within)
        if (key := (active().builder.region, first)) not in self._runs:
            words = mover.run.load(mover.window.pointer, *self._address(first, mover.run.width, mover.run.unit))
            is_inside = all(map(self._is_whole_along, (0, 1))) or mover.is_inside(first)
            self._runs[key] = mover.run.numbers_in(
                tuple(select(is_inside, word, cast(word.dtype, 0)) for word in words)
            )
        return self._runs[key][within]

    def _address(self, place: Place, width: int, unit: int) -> tuple[Int, int]:
        """As `Mover.address`, for the nearest run that is inside. A load with no predicate waits for no other."""
        window, size = self._mover.window, self._mover.type.dtype.itemsize
        if all(map(self._is_whole_along, (0, 1))):
            return self._mover.address(place, unit)
        offset = scalar(window.offset)
        for axis, index in enumerate(place):
            number = self._mover.team.number(index) + known(scalar(window.corner[axis]))
            last = scalar(window.extents[axis]) - (width if axis == self.axis else 1)
            offset += (number if self._is_whole_along(axis) else minimum(number, last)) * scalar(window.strides[axis])
        return offset * (size // unit) if unit <= size else offset >> (unit // size).bit_length() - 1, 0

    def has_matrices(self, summed: int) -> bool:
        """Whether `ldmatrix` can read it, for a product that sums along that axis."""
        has_chunks = self._access.width * self._mover.type.dtype.itemsize == WIDEST and self._access.is_even
        return self._mover.window.pointer.type is SHARED and has_chunks and self._is_whole_along(summed)

    def load_matrices(self, places: list[Place], transpose: bool) -> tuple[Any, ...]:
        """As `Arena.load_matrices`. Rows past the end repeat the last."""
        window, dtype = self._mover.window, self._mover.type.dtype
        offset = sum(self._address(lines_of_lanes(self.axis, places), self._access.width, dtype.itemsize))
        memory = new_memory(Address(window.pointer), (), "an operand").unchecked()
        chunk = Tensor._make(memory, dtype, Layout.row_major(self._access.width), known(offset))
        return ldmatrix(chunk, len(places), transpose)
