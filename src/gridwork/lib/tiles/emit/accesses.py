"""Loads and stores of tiles."""

from __future__ import annotations

import copy
import functools
import math
import operator
from collections.abc import Callable
from typing import Any

from gridwork.core.aliases import Bool, Int, Number
from gridwork.core.dtypes import bool_, i64
from gridwork.core.layout.layout import Layout
from gridwork.core.layout.symbolic import every, known, minimum, select
from gridwork.core.tensor.tensor import Tensor
from gridwork.frontend.flow import control
from gridwork.frontend.session import active
from gridwork.frontend.values import Address, scalar
from gridwork.ir.nodes import GLOBAL, Op
from gridwork.lang.numbers.conversion import value_of
from gridwork.lang.tensors.access import kept_apart
from gridwork.lang.tensors.storage import in_range, new_memory
from gridwork.lang.threads import atomics
from gridwork.lang.threads.indices import rank_pinned
from gridwork.lib.tiles.buffers import Buffer
from gridwork.lib.tiles.emit.elements import Elements, Registers
from gridwork.lib.tiles.emit.runs import Run, Words
from gridwork.lib.tiles.indices import Place, replaced
from gridwork.lib.tiles.layouts import ThreadLayout
from gridwork.lib.tiles.plan.alignment import address_of, starts_of
from gridwork.lib.tiles.teams import only_if
from gridwork.lib.tiles.windows import moved_type, window_of

_FEWEST_FOR_TWO_PATHS = 8  # Runs in a thread.


class Mover:
    """One load or store, run by run."""

    def __init__(self, op: Op, elements: Elements) -> None:
        self.elements, self.window, self.type, self.team = (
            elements,
            window_of(op),
            moved_type(op),
            elements.plan.team(op),
        )
        self.axis, width, self.is_even, self._is_tested = op.attrs["access"]
        self.layout = elements.layouts.get(op) or (elements.layouts.get(op.result) if op.results else None)
        self.run = Run(self.type.dtype, math.gcd(width, self.layout.run(self.axis)) if self.layout else width)
        self._firsts: dict[Any, Int] = {}

    def is_aligned(self) -> Bool:
        """Whether the runs are, which the launch may have left for the kernel to find out."""
        if not self._is_tested:
            return True
        starts = functools.reduce(operator.or_, map(scalar, starts_of(self.window, self.axis)))
        size = self.run.width * self.type.dtype.itemsize
        return known((starts & self.run.width - 1 == 0) & (address_of(self.window.pointer) & size - 1 == 0))

    def _starts(self, layout: ThreadLayout) -> list[Place]:
        return [place for offset, place in layout.places.items() if offset[self.axis] % self.run.width == 0]

    def each_run(self, visit: Callable[[Place], Any]) -> None:
        """Visit each run once."""
        if (layout := self.layout) is None:
            self.team.each_run(self.type.shape, self.axis, self.run.width, visit)
        else:
            only_if(self.team.are_zero(layout.copies), lambda: list(map(visit, self._starts(layout))))

    def own_runs(self, move: Callable[[Place, bool], Words]) -> dict[Place, Words]:
        """`move(start, is_surely_inside)` for each of this thread's runs. A tile at no edge is spared their tests."""
        assert self.layout is not None
        starts, window = self._starts(self.layout), self.window

        def at_an_edge() -> tuple[Words, ...]:
            with rank_pinned():
                return tuple(move(start, False) for start in starts)

        if window.mask or window.rows or (self.is_even and len(starts) < _FEWEST_FOR_TWO_PATHS):
            return {start: move(start, False) for start in starts}
        sides = zip(map(scalar, window.corner), self.type.shape, map(scalar, window.extents), strict=True)
        is_whole = every([scalar(window.valid), *((start >= 0) & (start <= n - side) for start, side, n in sides)])
        found = control.branch(
            is_whole & self.is_aligned(), lambda: tuple(move(start, True) for start in starts), at_an_edge
        )
        return dict(zip(starts, found, strict=True))

    def places_in(self, start: Place) -> list[Place]:
        return [replaced(start, self.axis, start[self.axis] + at) for at in range(self.run.width)]

    def _index(self, place: Place, axis: int) -> tuple[Int, int]:
        """An index into the view, as a run-time part and a constant."""
        if axis == 0 and self.window.rows:
            return self.elements.at(self.window.rows, place), 0
        key = active().builder.region, axis, place[axis].varying
        if key not in self._firsts:
            self._firsts[key] = known(self.team.number(place[axis].varying) + scalar(self.window.corner[axis]))
        return self._firsts[key], place[axis].constant

    def is_inside(self, place: Place) -> Bool:
        window = self.window
        tests = [scalar(in_range(sum(self._index(place, axis)), scalar(n))) for axis, n in enumerate(window.extents)]
        return every([scalar(window.valid), *tests, *([self.elements.at(window.mask, place)] if window.mask else [])])

    def address(self, place: Place, unit: int) -> tuple[Int, int]:
        """In `unit`s of bytes, as a run-time part and a constant."""
        size = self.type.dtype.itemsize

        def scaled(number: Int) -> Int:
            return number * (size // unit) if unit <= size else number >> (unit // size).bit_length() - 1

        first, rest, beyond = scaled(known(scalar(self.window.offset))), 0, 0
        for axis, stride in enumerate(known(scalar(value)) for value in self.window.strides):
            varying, constant = self._index(place, axis)
            if isinstance(stride, int) and stride == 1 and axis == self.axis:
                first, beyond = first + scaled(varying), scaled(constant)
            else:
                first, rest = first + varying * scaled(stride), rest + constant * scaled(stride)
        return first + rest, beyond

    def _whole_or_apart(
        self, start: Place, is_sure: bool, whole: Callable[[Bool], Any], apart: Callable[..., Any]
    ) -> Any:
        """`whole(is_inside)` if the run is all inside or all outside; else `apart(places, flags)`."""
        if is_sure or self.is_even or self.run.width == 1:
            return whole(is_sure or self.is_inside(start))
        places = self.places_in(start)
        flags = list(map(self.is_inside, places))
        is_whole = every([*flags, self.is_aligned()])
        return control.branch(is_whole, lambda: whole(True), lambda: kept_apart(lambda: apart(places, flags)))

    def load(self, start: Place, is_sure: bool = False) -> Words:
        def read(run: Run, place: Place, is_inside: Bool) -> Words:
            return run.load(self.window.pointer, *self.address(place, run.unit), is_inside)

        def apart(places: list[Place], flags: list[Bool]) -> Words:
            one = Run(self.run.dtype)
            return self.run.words_of([one.numbers_in(read(one, *pair))[0] for pair in zip(places, flags, strict=True)])

        return self._whole_or_apart(start, is_sure, lambda is_inside: read(self.run, start, is_inside), apart)

    def store(self, start: Place, is_sure: bool, numbers: list[Number], adds: bool) -> None:
        def write(place: Place, is_inside: Bool, part: list[Number]) -> None:
            run = Run(self.run.dtype, len(part))
            if adds:
                only_if(is_inside, lambda: self._add(place, part))
            else:
                run.store(self.window.pointer, *self.address(place, run.unit), run.words_of(part), is_inside)

        def apart(places: list[Place], flags: list[Bool]) -> None:
            for place, flag, number in zip(places, flags, numbers, strict=True):
                write(place, flag, [number])

        self._whole_or_apart(start, is_sure, lambda is_inside: write(start, is_inside, numbers), apart)

    def _add(self, place: Place, numbers: list[Number]) -> None:
        memory, dtype = (
            new_memory(Address(self.window.pointer), (), "a tile's destination").unchecked(),
            self.type.dtype,
        )
        run = Tensor._make(memory, dtype, Layout.row_major(len(numbers)), sum(self.address(place, dtype.itemsize)))
        if len(numbers) > 1 and self.window.pointer.type is GLOBAL:
            atomics.add_run(run, numbers)
        else:
            for at, number in enumerate(numbers):
                atomics.add(run, at, number)

    def copy_async(self, buffer: Buffer, slot: Int) -> None:
        def singly() -> None:
            (mover := copy.copy(self)).run, mover.layout = Run(self.run.dtype), None
            mover.each_run(functools.partial(mover._copy_run, buffer, slot))

        control.branch(
            self.is_aligned(), lambda: self.each_run(functools.partial(self._copy_run, buffer, slot)), singly
        )

    def _copy_run(self, buffer: Buffer, slot: Int, start: Place) -> None:
        arena, itemsize, count = self.elements.arenas[self.team], self.type.dtype.itemsize, self.run.width
        if (size := count * itemsize) < 4:
            arena.store(buffer, start, self.run.numbers_in(self.load(start)), slot)
            return
        if not self.is_even and count > 1:  # The rest of a run that is cut short becomes zeros.
            count = minimum(scalar(self.window.extents[self.axis]) - sum(self._index(start, self.axis)), count)
        target, unit = sum(arena.locate(buffer, start, slot, 1)), min(itemsize, 4)
        source, count = sum(self.address(start, unit)), select(self.is_inside(start), count * itemsize, 0)
        operands = [value_of(True, bool_), arena.pointer(buffer), value_of(target, i64), self.window.pointer]
        operands += [value_of(source, i64), value_of(count, i64)]
        active().emit("cp_async", operands, site=0, size=size, unit=1, source_unit=unit)


def load(op: Op, elements: Elements) -> list[Registers]:
    mover = Mover(op, elements)
    run, team = mover.run, mover.team
    if layout := elements.layouts.get(op.result):
        found: dict[Place, Number] = {}
        for start, words in mover.own_runs(mover.load).items():
            found.update(zip(mover.places_in(start), run.numbers_in(words), strict=True))
        return [{offset: found[place] for offset, place in layout.places.items()}]
    buffer, arena = elements.buffers[op.result], elements.arena(op.result)
    is_async = team.capability >= 80 and mover.window.pointer.type is GLOBAL and buffer.is_shared
    is_async = is_async and not team.scope._is_part and run.dtype is not bool_
    if is_async and (mover.is_even or not mover.window.mask) and run.width * run.dtype.itemsize >= 4:
        mover.copy_async(buffer, 0)
        arena.note_write(buffer, is_async=True)
    elif mover.layout:

        def through_registers() -> None:  # All the loads go first, so that they are under way together.
            for start, words in mover.own_runs(mover.load).items():
                arena.store(buffer, start, run.numbers_in(words))

        only_if(team.are_zero(mover.layout.copies), through_registers)
    else:
        mover.each_run(lambda start: arena.store(buffer, start, run.numbers_in(mover.load(start))))
    return []


def store(op: Op, elements: Elements) -> list[Registers]:
    mover, tile = Mover(op, elements), op.operands[0]

    def write(start: Place, is_sure: bool = False) -> Words:
        mover.store(start, is_sure, [elements.at(tile, place) for place in mover.places_in(start)], op.attrs["adds"])
        return ()

    if mover.layout:
        only_if(mover.team.are_zero(mover.layout.copies), lambda: mover.own_runs(write))
    else:
        mover.each_run(write)
    return []
