"""A bitonic sort in memory. Every exchange puts the lesser first, so a length need not be a power of two."""

from __future__ import annotations

from gridwork.core.aliases import Int
from gridwork.core.dtypes import i32
from gridwork.core.layout.symbolic import select
from gridwork.ir.nodes import Op
from gridwork.lang.numbers.conversion import cast
from gridwork.lib.tiles.emit.elements import Elements, Registers
from gridwork.lib.tiles.indices import Counter, Index, Place, replaced
from gridwork.lib.tiles.teams import loop, only_if


def sort(op: Op, elements: Elements) -> list[Registers]:
    (keys, origins), axis, arena = op.results, op.attrs["axis"], elements.arena(op.result)
    team, shape, buffers = arena.team, keys.type.shape, [elements.buffers[tile] for tile in op.results]
    length, levels = shape[axis], (shape[axis] - 1).bit_length()
    elements.fill(keys, lambda place: elements.at(op.operands[0], place))
    elements.fill(origins, lambda place: cast(i32, team.number(place[axis])))

    def exchange(*places: Place) -> None:
        (a, a_origin), (b, b_origin) = items = [[arena.get(buffer, place) for buffer in buffers] for place in places]
        (is_wrong,), (is_right,) = op.attrs["body"](op, [b, a]), op.attrs["body"](op, [a, b])
        swaps = is_wrong | ((is_right ^ True) & (b_origin < a_origin))
        for place, own, other in zip(places, items, items[::-1], strict=True):
            for buffer, *pair in zip(buffers, other, own, strict=True):
                arena.store(buffer, place, [select(swaps, *pair)])

    def one_round(level: Int, number: Int) -> None:
        distance = 1 << level - number

        def pair(place: Place) -> None:
            index = team.number(place[axis])
            low = (index & -distance) + index
            high = low ^ select(number == 0, 2 * distance - 1, distance)
            ends = [replaced(place, axis, Index.of(Counter(end, length))) for end in (low, high)]
            only_if(length == 1 << levels or high < length, lambda: exchange(*ends))

        team.sync()
        team.each_place(replaced(shape, axis, 1 << levels - 1), buffers[0].axis, pair)

    if levels:
        loop(levels, lambda level: loop(level + 1, lambda number: one_round(level, number)))
    return []
