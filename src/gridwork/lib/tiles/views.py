"""The ways to rearrange a tile. None moves anything: each says where an element of the result comes from."""

from __future__ import annotations

from typing import NamedTuple

from gridwork.lib.tiles.indices import ZERO, Derived, Index, Place, Shape, ravel, replaced, unravel
from gridwork.lib.tiles.layouts import ThreadLayout


class Broadcast(NamedTuple):
    source: Shape

    def source_of(self, place: Place) -> Place:
        kept = place[len(place) - len(self.source) :]
        return tuple(index if extent > 1 else ZERO for index, extent in zip(kept, self.source, strict=True))

    def layout_from(self, layout: ThreadLayout, shape: Shape) -> ThreadLayout | None:
        """The source says too little about a larger result."""
        return None


class Permute(NamedTuple):
    axes: tuple[int, ...]

    def source_of(self, place: Place) -> Place:
        return tuple(place[self.axes.index(axis)] for axis in range(len(place)))

    def layout_from(self, layout: ThreadLayout, shape: Shape) -> ThreadLayout | None:
        return layout.changed(shape, lambda axis, stride: (self.axes.index(axis), stride))


class Slice(NamedTuple):
    ranges: tuple[range, ...]

    def source_of(self, place: Place) -> Place:
        def source(index: Index, taken: range) -> Index:
            if taken.step > 0:
                return index * taken.step + taken.start
            if not index.terms:
                return ZERO + taken[index.constant]
            return Index.of(Derived("flip", index, len(taken) - 1, len(taken))) * -taken.step + taken[-1]

        return tuple(map(source, place, self.ranges))

    def layout_from(self, layout: ThreadLayout, shape: Shape) -> ThreadLayout | None:
        steps = [taken.step for taken in self.ranges]
        if any(step and (steps[step[0]] < 0 or step[1] % steps[step[0]]) for step in layout.steps):
            return None
        return layout.changed(shape, lambda axis, stride: (axis, stride // steps[axis]))


class Reshape(NamedTuple):
    source: Shape
    result: Shape

    def source_of(self, place: Place) -> Place:
        return unravel(ravel(place, self.result), self.source)

    def layout_from(self, layout: ThreadLayout, shape: Shape) -> ThreadLayout | None:
        return ThreadLayout.at(shape, layout.digits, unravel(ravel(layout.first, self.source), shape))


View = Broadcast | Permute | Slice | Reshape


def parts_at(place: Place, axis: int, extents: list[int]) -> list[tuple[int, int, Place]]:
    """The parts of a concatenation that `place` may be in: each one's number, its start, and the place in it."""
    index, start, found = place[axis], 0, []
    for number, extent in enumerate(extents):
        if start <= index.constant and index.highest < start + extent:
            found.append((number, start, replaced(place, axis, index + -start)))
        elif index.constant < start + extent and start <= index.highest:
            found.append((number, start, replaced(place, axis, Index.of(Derived("clamp", index, start, extent)))))
        start += extent
    return found
