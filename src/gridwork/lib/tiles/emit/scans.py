"""Scans. In registers, totals go up through the levels of a layout, and then what comes before each share goes down."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from typing import Any

from gridwork.ir.nodes import Op
from gridwork.lang.numbers.conversion import select
from gridwork.lib.tiles.buffers import Buffer, last_long_axis
from gridwork.lib.tiles.emit.elements import Elements, Registers
from gridwork.lib.tiles.emit.reductions import Item, combiner, from_lane, rank_among
from gridwork.lib.tiles.indices import ZERO, Digit, Index, Place, replaced
from gridwork.lib.tiles.layouts import Offset, ThreadLayout
from gridwork.lib.tiles.plan.graph import tiles_in
from gridwork.lib.tiles.plan.memory import warp_levels
from gridwork.lib.tiles.teams import counting, only_if

Items = dict[Offset, Item]
Prefix = tuple[Any, Item] | None  # Whether anything comes before, and if so its total. None if surely nothing does.


def scan(op: Op, elements: Elements) -> list[Registers]:
    if op.result not in elements.layouts:
        _in_memory(op, elements)
        return []
    layout = elements.layouts[op.result]
    inputs = [elements.all_in(tile, layout) for tile in tiles_in(op.operands)]
    scanned = _Scanner(op, elements, layout).inclusive(
        {offset: [x[offset] for x in inputs] for offset in layout.places}
    )
    return [{offset: scanned[offset][number] for offset in layout.places} for number in range(len(inputs))]


class _Scanner:
    """A share of `span` elements has its total at its first offset."""

    def __init__(self, op: Op, elements: Elements, layout: ThreadLayout) -> None:
        self.elements, self.layout, self.axis, self.combine = elements, layout, op.attrs["axis"], combiner(op)
        self.arena, scratch, count = elements.arena(op.result), elements.plan.memory.scratch[op], len(op.results)
        self.digits = dict(layout.along(self.axis))  # By stride.
        levels = enumerate(warp_levels(layout, self.axis))
        self.warps = {
            level[0][0]: ([digit for _, digit in level], scratch[at * count :][:count]) for at, level in levels
        }

    def inclusive(self, items: Items) -> Items:
        span = self.layout.run(self.axis)
        own, totals = self._in_thread(items, span)
        before = self._before(totals, span)
        return {offset: self._after(before[self._start(offset, span)], item) for offset, item in own.items()}

    def _start(self, offset: Offset, span: int) -> Offset:
        return replaced(offset, self.axis, offset[self.axis] // span * span)

    def _in_thread(self, items: Items, span: int) -> tuple[Items, Items]:
        """The scan of each share, and its total."""
        scanned: Items = {}
        shares, totals = defaultdict(list), {}
        for offset in items:
            shares[self._start(offset, span)].append(offset)
        for start, offsets in shares.items():
            scanned.update(
                zip(offsets, itertools.accumulate(map(items.__getitem__, offsets), self.combine), strict=True)
            )
            totals[start] = scanned[offsets[-1]]
        return scanned, totals

    def _after(self, prefix: Prefix, item: Item) -> Item:
        return item if prefix is None else _either(prefix[0], self.combine(prefix[1], item), item)

    def _joined(self, first: Prefix, second: Prefix) -> Prefix:
        if first is None or second is None:
            return first or second
        return first[0] | second[0], _either(second[0], self._after(first, second[1]), first[1])

    def _before(self, totals: Items, span: int) -> dict[Offset, Prefix]:
        """What comes before each share of this span."""
        if span == self.layout.shape[self.axis]:
            return dict.fromkeys(totals)
        near: dict[Offset, Prefix]
        if span in self.warps:
            wider = span * math.prod(digit.extent for digit in self.warps[span][0])
            near, above = self._across_warps(totals, wider, *self.warps[span])
        elif span in self.digits:
            wider, (near, above) = 2 * span, self._across_lanes(totals, self.digits[span])
        else:
            wider = min((stride for stride in self.digits if stride > span), default=self.layout.shape[self.axis])
            scanned, above = self._in_thread(totals, wider)
            previous = {x: replaced(x, self.axis, x[self.axis] - span) for x in totals if x[self.axis] % wider}
            near = {x: (True, scanned[previous[x]]) if x in previous else None for x in totals}
        far = self._before(above, wider)
        return {offset: self._joined(far[self._start(offset, wider)], near[offset]) for offset in totals}

    def _across_lanes(self, totals: Items, digit: Digit) -> tuple[dict[Offset, Prefix], Items]:
        is_upper = self.arena.team.number(Index.of(digit)) != 0
        others = {offset: from_lane(item, digit) for offset, item in totals.items()}
        pairs = {x: (_either(is_upper, others[x], own), _either(is_upper, own, others[x])) for x, own in totals.items()}
        return {x: (is_upper, other) for x, other in others.items()}, {x: self.combine(*pairs[x]) for x in totals}

    def _across_warps(
        self, totals: Items, wider: int, digits: list[Digit], scratch: list[Buffer]
    ) -> tuple[dict[Offset, Prefix], Items]:
        team, axis, mine = self.arena.team, self.axis, rank_among(digits)
        places = {
            x: replaced(self.layout.places[x], axis, divmod(self.layout.places[x][axis], wider)[0]) for x in totals
        }

        def share() -> None:
            for offset, item in totals.items():
                for buffer, number in zip(scratch, item, strict=True):
                    self.arena.store(buffer, (*places[offset], mine), [number])

        lower = [digit for stride, digit in self.digits.items() if stride < wider and digit not in digits]
        only_if(team.are_zero([*self.layout.copies, *lower]), share)
        team.sync()
        near: dict[Offset, Prefix] = {}
        above, rank = {}, team.number(mine)
        for offset, place in places.items():
            items = (
                [self.elements.read(x, (*place, ZERO + at)) for x in scratch] for at in range(scratch[0].type.shape[-1])
            )
            *running, above[offset] = itertools.accumulate(items, self.combine)
            before = running[0]
            for at, item in enumerate(running[1:], 1):
                before = _either(rank > at, item, before)
            near[offset] = rank > 0, before
        return near, above


def _either(condition: Any, if_true: Item, if_false: Item) -> Item:
    return [select(condition, *pair) for pair in zip(if_true, if_false, strict=True)]


def _in_memory(op: Op, elements: Elements) -> None:
    """Each thread goes along whole lines."""
    inputs, axis, arena, combine = tiles_in(op.operands), op.attrs["axis"], elements.arena(op.result), combiner(op)
    shape, along = op.result.type.shape, elements.buffers[op.result].axis

    def step(place: Place, before: Item) -> Item:
        item = [elements.at(tile, place) for tile in inputs]
        item = combine(before, item) if before else item
        for result, number in zip(op.results, item, strict=True):
            arena.store(elements.buffers[result], place, [number])
        return item

    def line(start: Place) -> None:
        counting(shape[axis] - 1, lambda i, *item: step(replaced(start, axis, i + 1), list(item)), step(start, []))

    lines = replaced(shape, axis, 1)
    arena.team.each_place(lines, last_long_axis(lines) if along == axis else along, line)
