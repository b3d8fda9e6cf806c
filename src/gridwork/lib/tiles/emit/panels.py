"""Stores a tile through its warps' panels. See `plan/stores.py`."""

from __future__ import annotations

import functools
import math
import operator
from collections import defaultdict

from gridwork.core.aliases import Int
from gridwork.core.target import WARP_SIZE
from gridwork.ir.nodes import Op
from gridwork.lang.nvidia.hopper.groups import elect
from gridwork.lang.nvidia.hopper.tma import tma_commit, tma_store, tma_wait
from gridwork.lang.threads.indices import rank_pinned
from gridwork.lang.threads.synchronisation import synchronise
from gridwork.lib.tiles.emit.accesses import Mover
from gridwork.lib.tiles.emit.elements import Elements, Registers
from gridwork.lib.tiles.emit.runs import Run
from gridwork.lib.tiles.indices import ZERO, Index, Place, replaced, total
from gridwork.lib.tiles.layouts import Offset, ThreadLayout
from gridwork.lib.tiles.plan.stores import Panels, other_axis
from gridwork.lib.tiles.teams import LANES, counting, only_if
from gridwork.lib.tiles.windows import window_of

_LANE = total(Index.of(digit) * digit.unit for digit in LANES)
_MOST_UNROLLED = 4  # Runs of a panel that one lane stores.


def store(op: Op, elements: Elements) -> list[Registers]:
    layout, writer = elements.layouts[op], _Writer(op, elements)
    by_panel: dict[Offset, dict[Offset, Place]] = defaultdict(dict)
    for offset, place in layout.places.items():
        within = tuple(map(operator.mod, offset, writer.panels.shape))
        by_panel[tuple(map(operator.sub, offset, within))][within] = place
    first = tuple(Index(frozenset(term for term in index.terms if term[0] not in LANES)) for index in layout.first)
    pieces = [(tuple(map(Index.__add__, first, corner)), places) for corner, places in by_panel.items()]
    together = len(pieces) if len(pieces) <= writer.panels.buffer.slots else 1  # One fence then serves them all.
    for at in range(0, len(pieces), together):
        with rank_pinned():
            writer.write(pieces[at : at + together])
    return []


class _Writer:
    def __init__(self, op: Op, elements: Elements) -> None:
        self.op, self.elements, self.arena = op, elements, elements.arena(op.operands[0])
        self.panels: Panels = op.attrs["panels"]
        shape, buffer, layout = self.panels.shape, self.panels.buffer, elements.layouts[op]
        self.across = other_axis(shape, buffer.axis)
        warps = [(self.across, digit.unit // WARP_SIZE * shape[self.across]) for digit in layout.digits[len(LANES) :]]
        self.layout = ThreadLayout(buffer.type.shape, layout.digits, (*layout.steps[: len(LANES)], *warps))
        lines = total(Index.of(digit) * step[1] for digit, step in zip(layout.digits[len(LANES) :], warps, strict=True))
        self.start = replaced((ZERO,) * len(shape), self.across, lines)  # Of this warp's panel, in a slot.

    def write(self, batch: list[tuple[Place, dict[Offset, Place]]]) -> None:
        """Store panels, each given by its corner in the tile and the places of this thread's elements."""
        buffer, by_tma, slots = self.panels.buffer, bool(self.panels.boxes), list[Int](range(len(batch)))
        if by_tma and self.panels.is_shared:
            slots = [self.arena.next_slot(buffer) for _ in batch]
            only_if(elect(), lambda: tma_wait(buffer.slots - len(batch), reads_only=True))
        synchronise("warp")
        for (_, places), slot in zip(batch, slots, strict=True):
            numbers = {offset: self.elements.at(self.op.operands[0], place) for offset, place in places.items()}
            self.arena.spill(buffer, self.layout, numbers, slot)
        if by_tma:
            self.arena.fence()
        synchronise("warp")
        if by_tma:
            only_if(elect(), lambda: self._by_tma([corner for corner, _ in batch], slots))
        else:
            self._by_lanes(batch[0][0])

    def _by_tma(self, corners: list[Place], slots: list[Int]) -> None:
        boxes, number = self.panels.boxes, self.arena.team.number
        assert boxes is not None
        outer, *first = boxes.corner(window_of(self.op))

        for corner, slot in zip(corners, slots, strict=True):
            place = [outer, *(at + number(corner[side.axis]) for at, side in zip(first, boxes.sides, strict=True))]
            source = self.arena.bytes_at(self.panels.buffer, self.start, slot, is_swizzled=False)
            only_if(outer >= 0, functools.partial(tma_store, boxes.map, place, source, self.op.attrs["adds"]))
            tma_commit()

    def _by_lanes(self, corner: Place) -> None:
        mover, (shape, buffer, *_), axis = Mover(self.op, self.elements), self.panels, self.panels.buffer.axis
        width = math.gcd(self.op.attrs["access"].width, math.prod(shape) // WARP_SIZE)
        mover.run, turns = Run(buffer.type.dtype, width), math.prod(shape) // (WARP_SIZE * width)
        together = math.gcd(turns, _MOST_UNROLLED)

        def move(turn: Index) -> None:
            lines = [
                divmod(((turn * together + at) * WARP_SIZE + _LANE) * width, shape[axis]) for at in range(together)
            ]
            places = [replaced(replaced((ZERO,) * len(shape), axis, along), self.across, line) for line, along in lines]
            runs = [self.arena.load(buffer, tuple(map(operator.add, self.start, at)), mover.run) for at in places]
            for place, numbers in zip(places, runs, strict=True):
                mover.store(tuple(map(operator.add, corner, place)), False, numbers, self.op.attrs["adds"])

        counting(turns // together, move)
