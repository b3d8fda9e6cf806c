"""Loads and stores of tiles."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from gridwork.core.aliases import Bool, Int, Number
from gridwork.core.dtypes import bool_, i64
from gridwork.core.layout.layout import Layout
from gridwork.core.layout.symbolic import every, known, select
from gridwork.core.tensor.tensor import Tensor
from gridwork.frontend.flow import control
from gridwork.frontend.session import active
from gridwork.frontend.values import Address, scalar
from gridwork.ir.nodes import GLOBAL, Op
from gridwork.lang.numbers.conversion import value_of
from gridwork.lang.tensors.storage import in_range, new_memory
from gridwork.lang.threads import atomics
from gridwork.lib.tiles.buffers import Buffer
from gridwork.lib.tiles.emit.elements import Elements, Registers
from gridwork.lib.tiles.emit.runs import Run
from gridwork.lib.tiles.indices import Place, replaced
from gridwork.lib.tiles.teams import only_if
from gridwork.lib.tiles.windows import moved_type, window_of


class Mover:
    """One load or store, run by run."""

    def __init__(self, op: Op, elements: Elements) -> None:
        self.elements, self.window, self.type, self.team = (
            elements,
            window_of(op),
            moved_type(op),
            elements.plan.team(op),
        )
        self.axis, width, self.is_even = op.attrs["access"]
        self.layout = elements.layouts.get(op) or (elements.layouts.get(op.result) if op.results else None)
        self.run = Run(self.type.dtype, math.gcd(width, self.layout.run(self.axis)) if self.layout else width)
        self._firsts: dict[Any, Int] = {}

    def each_run(self, visit: Callable[[Place], Any], only_once: bool) -> None:
        """With `only_once`, threads that hold copies do nothing."""
        if self.layout is None:
            self.team.each_run(self.type.shape, self.axis, self.run.width, visit)
            return
        starts = [place for offset, place in self.layout.places.items() if offset[self.axis] % self.run.width == 0]
        only_if(not only_once or self.team.are_zero(self.layout.copies), lambda: list(map(visit, starts)))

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

    def _whole_or_apart(self, start: Place, move: Callable[[Run, int, Place, Bool], Any]) -> tuple[Any, ...]:
        """`move(run, position, place, is_inside)` for a whole run; but at an edge, for each element."""
        if self.is_even or self.run.width == 1:
            return tuple(move(self.run, 0, start, self.is_inside(start)) or ())
        places = self.places_in(start)
        flags = list(map(self.is_inside, places))

        def apart() -> tuple[Any, ...]:
            active().emit("keep_apart")
            found = [move(Run(self.run.dtype), at, *pair) for at, pair in enumerate(zip(places, flags, strict=True))]
            active().emit("keep_apart")
            return tuple(number for numbers in found for number in numbers or ())

        return control.branch(every(flags), lambda: tuple(move(self.run, 0, start, True) or ()), apart)

    def load(self, start: Place) -> tuple[Number, ...]:
        def move(run: Run, _: int, place: Place, is_inside: Bool) -> list[Number]:
            return run.load(self.window.pointer, *self.address(place, run.unit), is_inside)

        return self._whole_or_apart(start, move)

    def store(self, start: Place, numbers: list[Number], adds: bool) -> None:
        def move(run: Run, at: int, place: Place, is_inside: Bool) -> None:
            if adds:
                only_if(is_inside, lambda: self._add(place, numbers[at : at + run.width]))
            else:
                run.store(self.window.pointer, *self.address(place, run.unit), numbers[at : at + run.width], is_inside)

        self._whole_or_apart(start, move)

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
        arena, size = self.elements.arenas[self.team], self.run.width * self.type.dtype.itemsize

        def copy(start: Place) -> None:
            target, unit = sum(arena.locate(buffer, start, slot, 1)), min(self.type.dtype.itemsize, 4)
            source, count = sum(self.address(start, unit)), select(self.is_inside(start), size, 0)
            operands = [value_of(True, bool_), arena.pointer(buffer), value_of(target, i64), self.window.pointer]
            operands += [value_of(source, i64), value_of(count, i64)]
            active().emit("cp_async", operands, site=0, size=size, unit=1, source_unit=unit)

        self.each_run(copy, only_once=True)


def load(op: Op, elements: Elements) -> list[Registers]:
    mover, found = Mover(op, elements), {}
    if op.result in elements.layouts:

        def hold(start: Place) -> None:
            offsets = map(mover.layout.offset_of, mover.places_in(start))  # type: ignore[union-attr]
            found.update(zip(offsets, mover.load(start), strict=True))

        mover.each_run(hold, only_once=False)
        return [{offset: found[offset] for offset in elements.layouts[op.result].places}]
    buffer, arena = elements.buffers[op.result], elements.arena(op.result)
    is_async = mover.team.capability >= 80 and mover.window.pointer.type is GLOBAL and buffer.is_shared
    if (
        is_async
        and mover.is_even
        and mover.run.width * buffer.type.dtype.itemsize >= 4
        and not mover.team.scope._is_part
    ):
        mover.copy_async(buffer, 0)
        arena.note_write(buffer, is_async=True)
    elif mover.layout:  # All the loads go first, so that they are under way together.

        def through_registers() -> None:
            mover.each_run(lambda start: found.update({start: mover.load(start)}), only_once=False)
            for start, numbers in found.items():
                arena.store(buffer, start, list(numbers))

        only_if(mover.team.are_zero(mover.layout.copies), through_registers)
    else:
        mover.each_run(lambda start: arena.store(buffer, start, list(mover.load(start))), only_once=True)
    return []


def store(op: Op, elements: Elements) -> list[Registers]:
    mover = Mover(op, elements)

    def write(start: Place) -> None:
        mover.store(start, [elements.at(op.operands[0], place) for place in mover.places_in(start)], op.attrs["adds"])

    mover.each_run(write, only_once=True)
    return []
