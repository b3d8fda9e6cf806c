"""Which thread holds which of a tile's elements."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from gridwork.core.target import WARP_SIZE
from gridwork.lib.tiles.indices import Digit, Index, Place, Shape, points

Offset = tuple[int, ...]  # From a thread's first element to another of its own.
Step = tuple[int, int] | None  # An axis and a stride. None if threads that differ only so hold the same elements.
_MOST_IN_EVERY_THREAD = 4  # So few elements are likely to be picked out as numbers.


@dataclass(frozen=True)
class ThreadLayout:
    """Each digit of a thread's rank steps along one axis. A thread holds all that those steps leave out."""

    shape: Shape
    digits: tuple[Digit, ...]
    steps: tuple[Step, ...]

    @staticmethod
    def at(shape: Shape, digits: tuple[Digit, ...], place: Place) -> ThreadLayout | None:
        """The layout in which each thread holds the element at `place`, if there is one."""
        terms = [(variable, (axis, factor)) for axis, index in enumerate(place) for variable, factor in index.terms]
        steps = dict(terms)
        if len(steps) < len(terms) or not steps.keys() <= set(digits):
            return None
        return ThreadLayout(shape, digits, tuple(map(steps.get, digits))).if_valid()

    def if_valid(self) -> ThreadLayout | None:
        for axis, extent in enumerate(self.shape):
            span = 1
            for stride, digit in self.along(axis):
                if stride % span:
                    return None
                span = stride * digit.extent
            if extent % span:
                return None
        return self

    def along(self, axis: int) -> list[tuple[int, Digit]]:
        """The digits that step along an axis, each after its stride, shortest first."""
        pairs = zip(self.digits, self.steps, strict=True)
        return sorted((step[1], digit) for digit, step in pairs if step and step[0] == axis)

    @functools.cached_property
    def first(self) -> Place:
        """Where a thread's first element is."""
        axes = map(self.along, range(len(self.shape)))
        return tuple(Index(frozenset((digit, stride) for stride, digit in axis)) for axis in axes)

    def offsets_along(self, axis: int) -> list[int]:
        steps = self.along(axis)
        return [i for i in range(self.shape[axis]) if all(i // stride % digit.extent == 0 for stride, digit in steps)]

    @functools.cached_property
    def places(self) -> dict[Offset, Place]:
        """Where each of a thread's elements is."""
        offsets = points(*map(self.offsets_along, range(len(self.shape))))
        return {offset: tuple(map(Index.__add__, self.first, offset)) for offset in offsets}

    def offset_of(self, place: Place) -> Offset | None:
        """Which of its own elements each thread finds at `place`. None if some thread does not hold that."""
        offset = tuple(index.constant for index in place)
        return offset if self.places.get(offset) == place else None

    @property
    def copies(self) -> tuple[Digit, ...]:
        """The digits that only make copies."""
        return tuple(digit for digit, step in zip(self.digits, self.steps, strict=True) if step is None)

    @property
    def count(self) -> int:
        """How many elements a thread holds."""
        return math.prod(self.shape) // math.prod(digit.extent for digit in self.digits if digit not in self.copies)

    def run(self, axis: int) -> int:
        """How many neighbours along an axis a thread holds."""
        return min((stride for stride, _ in self.along(axis)), default=self.shape[axis])

    def warp_run(self, axis: int) -> int:
        """How many neighbours along an axis a warp moves at once."""
        span = self.run(axis)
        for stride, digit in self.along(axis):
            span *= digit.extent if stride == span and digit.unit < WARP_SIZE else 1
        return span

    def changed(self, shape: Shape, change: Callable[[int, int], Step]) -> ThreadLayout | None:
        """The layout whose steps are `change(axis, stride)` of these, if that is one."""
        return ThreadLayout(shape, self.digits, tuple(step and change(*step) for step in self.steps)).if_valid()


def blocked(
    shape: Shape, digits: tuple[Digit, ...], axis: int, run: int, busy: Sequence[int] = (), joined: Sequence[int] = ()
) -> ThreadLayout:
    """The layout that suits memory that is contiguous along `axis`.

    If it can, it keeps the `busy` axes within a warp, and those along which tiles were `joined` within a thread.
    """
    threads = math.prod(digit.extent for digit in digits)
    if math.prod(shape) <= _MOST_IN_EVERY_THREAD:
        return ThreadLayout(shape, digits, (None,) * len(digits))
    run = math.gcd(run, shape[axis])
    while run > 1 and math.prod(shape) // run % threads:
        run //= 2
    strides = {other: run if other == axis else 1 for other in range(len(shape))}
    order = [axis, *(other for other in reversed(range(len(shape))) if other != axis)]
    steps: list[Step] = []
    for digit in digits:
        is_lane = digit.unit < WARP_SIZE
        wishes = sorted(order, key=lambda x: (x in joined and x != axis, x in busy and not (is_lane and x == axis)))
        found = next((other for other in wishes if shape[other] % (strides[other] * digit.extent) == 0), None)
        steps.append(None if found is None else (found, strides[found]))
        if found is not None:
            strides[found] *= digit.extent
    # Along a busy axis that is not the contiguous one, a thread's elements are all neighbours.
    spread = {other: shape[other] // strides[other] if other in busy and other != axis else 1 for other in strides}
    return ThreadLayout(shape, digits, tuple(step and (step[0], step[1] * spread[step[0]]) for step in steps))
