"""Reductions: within a thread, then across its warp's lanes, and then across warps."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from gridwork.core.aliases import Number
from gridwork.core.target import WARP_SIZE
from gridwork.frontend.flow import control
from gridwork.frontend.values import scalar
from gridwork.ir.nodes import Op
from gridwork.lang.threads.indices import thread_rank
from gridwork.lang.threads.synchronisation import read_lane
from gridwork.lib.tiles.bodies import parts_of
from gridwork.lib.tiles.buffers import last_long_axis
from gridwork.lib.tiles.emit.elements import Elements, Registers
from gridwork.lib.tiles.indices import ZERO, Counter, Digit, Index, Place, ravel, unravel
from gridwork.lib.tiles.layouts import Offset, ThreadLayout
from gridwork.lib.tiles.plan.graph import tiles_in
from gridwork.lib.tiles.plan.lines import line_axis
from gridwork.lib.tiles.teams import LANES, counting, only_if

Item = list[Number]  # One element of each tile.
Combine = Callable[[Item, Item], Item]
_CHAINS = 4  # Of a thread's sums, which need not wait for each other.
_LONGEST_CHAIN = 256  # Longer sums are added in pieces, so that rounding does not build up.


def combiner(op: Op) -> Combine:
    return lambda a, b: op.attrs["body"](op, [*a, *b])


def from_lane(item: Item, digit: Digit) -> Item:
    """`item` as the lane has it that differs from this one in that digit."""
    return list(read_lane(tuple(item), thread_rank() & WARP_SIZE - 1 ^ digit.unit, is_whole=True))


def rank_among(digits: Sequence[Digit]) -> Index:
    return ravel([Index.of(digit) for digit in digits[::-1]], tuple(digit.extent for digit in digits[::-1]))


def _folded(items: list[Item], combine: Combine) -> Item:
    chains = [functools.reduce(combine, items[first::_CHAINS]) for first in range(min(_CHAINS, len(items)))]
    while len(chains) > 1:
        chains = [*chains[2:], combine(chains[0], chains[1])]
    return chains[0]


def reduce(op: Op, elements: Elements) -> list[Registers]:
    if op in elements.layouts:
        return _in_registers(op, elements, elements.layouts[op])
    _in_memory(op, elements)
    return []


def _in_registers(op: Op, elements: Elements, layout: ThreadLayout) -> list[Registers]:
    axes, combine, arena = op.attrs["axes"], combiner(op), elements.arena(op.result)
    inputs, groups = [elements.all_in(tile, layout) for tile in tiles_in(op.operands)], defaultdict(list)
    for offset in layout.places:
        groups[tuple(0 if axis in axes else i for axis, i in enumerate(offset))].append([x[offset] for x in inputs])
    totals: dict[Offset, Item] = {offset: _folded(items, combine) for offset, items in groups.items()}
    digits = [digit for axis in axes for _, digit in layout.along(axis)]
    for digit in (digit for digit in digits if digit in LANES):
        totals = {offset: combine(item, from_lane(item, digit)) for offset, item in totals.items()}
    if scratch := elements.plan.memory.scratch[op]:
        warps = [digit for digit in digits if digit not in LANES]
        places = {x: tuple(ZERO if axis in axes else i for axis, i in enumerate(layout.places[x])) for x in totals}

        def share() -> None:
            for offset, item in totals.items():
                for buffer, number in zip(scratch, item, strict=True):
                    arena.store(buffer, (*places[offset], rank_among(warps)), [number])

        only_if(arena.team.are_zero([*layout.copies, *(digit for digit in digits if digit in LANES)]), share)
        arena.team.sync()
        others = [ZERO + number for number in range(scratch[0].type.shape[-1])]
        totals = {
            offset: _folded(
                [[elements.read(buffer, (*place, other)) for buffer in scratch] for other in others], combine
            )
            for offset, place in places.items()
        }
    return [{offset: item[number] for offset, item in totals.items()} for number in range(len(op.results))]


def _fold_in_loop(count: int, item_at: Callable[[Index], Item], combine: Combine) -> Item:
    if count <= _LONGEST_CHAIN:
        return counting(count - 1, lambda i, *total: combine(list(total), item_at(i + 1)), item_at(ZERO))
    pieces, rest = divmod(count, _LONGEST_CHAIN)

    def piece(first: Index, length: int) -> Item:
        return _fold_in_loop(length, lambda i: item_at(first + i), combine)

    total = _fold_in_loop(pieces, lambda number: piece(number * _LONGEST_CHAIN, _LONGEST_CHAIN), combine)
    return combine(total, piece(ZERO + pieces * _LONGEST_CHAIN, rest)) if rest else total


def _in_memory(op: Op, elements: Elements) -> None:
    inputs, combine, arena = tiles_in(op.operands), combiner(op), elements.arena(op.result)
    team, shape, kept, along = arena.team, inputs[0].type.shape, op.result.type.shape, line_axis(inputs[0])
    cut = tuple(extent if axis in op.attrs["axes"] else 1 for axis, extent in enumerate(shape))
    count, outputs = math.prod(cut), math.prod(kept)

    def item_at(place: Place, index: Index) -> Item:
        return [elements.at(tile, tuple(map(Index.__add__, place, unravel(index, cut)))) for tile in inputs]

    def put(place: Place, item: Item) -> None:
        for result, number in zip(op.results, item, strict=True):
            arena.store(elements.buffers[result], place, [number])

    def by_thread(place: Place) -> None:
        put(place, _fold_in_loop(count, functools.partial(item_at, place), combine))

    def by_warp(place: Place) -> None:
        lane, (turns, rest) = Index.of(Counter(team.rank() & WARP_SIZE - 1, WARP_SIZE)), divmod(count, WARP_SIZE)
        total = _fold_in_loop(turns, lambda turn: item_at(place, turn * WARP_SIZE + lane), combine)
        if rest:
            more = lambda: tuple(combine(total, item_at(place, lane + turns * WARP_SIZE)))  # noqa: E731
            total = list(control.branch(team.number(lane) < rest, more, lambda: tuple(total)))
        for digit in LANES:
            total = combine(total, from_lane(total, digit))
        only_if(team.number(lane) == 0, lambda: put(place, total))

    def warps_take_turns(turn: Index) -> None:
        warps = team.size // WARP_SIZE
        number = turn * warps + Index.of(Counter(team.rank() >> 5, warps))
        only_if(outputs % warps == 0 or team.number(number) < outputs, lambda: by_warp(unravel(number, kept)))

    if team.has_warps and count >= WARP_SIZE and (cut[along] > 1 or 2 * outputs < WARP_SIZE):
        team.as_worker(lambda: counting(-(-outputs * WARP_SIZE // team.size), warps_take_turns))
    else:
        team.each_place(kept, along if kept[along] > 1 else last_long_axis(kept), by_thread)


def item(op: Op, elements: Elements) -> list[Any]:
    """The parts of a tile's only element, in every thread."""
    tile, arena = op.operands[0], elements.arena(op.operands[0])
    has_idle_threads = arena.team.is_cpu and not arena.team.is_warp
    if has_idle_threads:
        arena.flush(whole_scope=True)
    number = elements.at(tile, (ZERO,) * len(tile.type.shape))
    if has_idle_threads:
        arena.sync(whole_scope=True)
    return list(map(scalar, parts_of(number, tile.type.dtype)))
