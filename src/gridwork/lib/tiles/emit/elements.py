"""Gives any element of any tile: from this thread's registers, from a buffer, or by working it out."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from gridwork.core.aliases import Int, Number
from gridwork.core.dtypes import i64
from gridwork.core.layout.symbolic import known
from gridwork.frontend.flow import control
from gridwork.frontend.session import active
from gridwork.ir.nodes import Op, Value
from gridwork.lang.numbers.conversion import cast, select
from gridwork.lang.threads.indices import rank_pinned
from gridwork.lib.tiles.buffers import Buffer
from gridwork.lib.tiles.emit.arena import Arena
from gridwork.lib.tiles.emit.ranges import is_all_true
from gridwork.lib.tiles.emit.runs import widest_run
from gridwork.lib.tiles.indices import Place, replaced
from gridwork.lib.tiles.layouts import Offset, ThreadLayout
from gridwork.lib.tiles.plan.graph import definition, tiles_in
from gridwork.lib.tiles.plan.planner import Plan
from gridwork.lib.tiles.teams import Team
from gridwork.lib.tiles.views import parts_at

Registers = dict[Offset, Number]
_LOOKUPS_TOGETHER = 32  # Elements of a function that reads memory.


class Elements:
    def __init__(self, plan: Plan) -> None:
        self.plan, self.layouts, self.buffers = plan, plan.placement.layouts, plan.memory.buffers
        self.arenas: dict[Team, Arena] = {}
        for team in plan.teams:
            sharer = next((arena for other, arena in self.arenas.items() if other.pool == team.pool), None)
            self.arenas[team] = Arena(team, plan, sharer)
        self.registers: dict[Value, Registers] = {}
        self.slots: dict[Value, Int] = {}  # Of stages.
        self.in_place: dict[Value, Any] = {}  # What reads each load that makes no copy.
        self.carried: dict[Op, list[Any]] = {}  # The operands that each product keeps for its loop's next step.
        self._known: dict[Any, Any] = {}

    def arena(self, tile: Value) -> Arena:
        return self.arenas[self.plan.team_of(tile.type.scope)]

    def forget(self) -> None:
        """Drop what has been read, since buffers may change."""
        self._known.clear()

    def _remembered(self, key: Any, make: Callable[[], Any]) -> Any:
        key = active().builder.region, key
        if key not in self._known:
            self._known[key] = make()
        return self._known[key]

    def at(self, tile: Value, place: Place) -> Number:
        if tile in self.in_place:
            return self.in_place[tile].at(place)
        if tile in self.plan.placement.lazy:
            return self._remembered((tile, place), lambda: self.compute(definition(tile), place))
        if tile in self.registers and (offset := self.layouts[tile].offset_of(place)) is not None:
            return self.registers[tile][offset]
        return self.read(self.buffers[tile], place, self.slots.get(tile, 0))

    def read(self, buffer: Buffer, place: Place, slot: Int = 0) -> Number:
        """An element of a buffer. Its neighbours come with it, in case they are wanted."""
        index = place[buffer.axis]
        run = widest_run(buffer.type.dtype, index.factor, buffer.type.shape[buffer.axis])
        within = index.constant % run.width
        first = replaced(place, buffer.axis, index + -within)
        return self._remembered(
            (buffer, first, id(slot)), lambda: self.arenas[buffer.team].load(buffer, first, run, slot)
        )[within]

    def all_in(self, tile: Value, layout: ThreadLayout) -> Registers:
        if tile in self.registers and self.layouts[tile] == layout:
            return self.registers[tile]
        return {offset: self.at(tile, place) for offset, place in layout.places.items()}

    def compute(self, op: Op, place: Place) -> Number:
        """One element of the result of an elementwise operation or a view."""
        inputs, team = tiles_in(op.operands), self.plan.team(op)
        if op.name == "tile_view":
            return self.at(inputs[0], op.attrs["view"].source_of(place))
        if op.name == "tile_arange":
            return cast(
                i64, self._remembered(place[0].varying, lambda: team.number(place[0].varying)) + place[0].constant
            )
        if op.name == "tile_copy":
            return cast(op.result.type.dtype, self.at(inputs[0], place))
        if op.name != "tile_concatenate":
            return op.attrs["body"](op, [self.at(tile, place) for tile in inputs])[0]
        axis, chosen = op.attrs["axis"], None
        for number, start, inner in parts_at(place, axis, [part.type.shape[axis] for part in inputs]):
            element = self.at(inputs[number], inner)
            chosen = element if chosen is None else select(team.number(place[axis]) >= start, element, chosen)
        return chosen

    def fill(self, tile: Value, element: Callable[[Place], Number]) -> None:
        """Write a tile that lives in memory."""
        buffer, arena = self.buffers[tile], self.arena(tile)
        arena.team.each_place(
            buffer.type.shape, buffer.axis, lambda place: arena.store(buffer, place, [element(place)])
        )

    def elementwise(self, op: Op) -> list[Registers]:
        if op.result not in self.layouts:
            self.fill(op.result, functools.partial(self.compute, op))
            return []
        layout = self.layouts[op.result]

        def every_element() -> tuple[Number, ...]:
            places, inputs = list(layout.places.values()), tiles_in(op.operands)
            if op.name != "tile_each" or op.attrs["body"].must_run_once:
                return tuple(self.compute(op, place) for place in places)
            batches = (places[at : at + _LOOKUPS_TOGETHER] for at in range(0, len(places), _LOOKUPS_TOGETHER))
            elements = ([[self.at(tile, place) for tile in inputs] for place in batch] for batch in batches)
            return tuple(number for batch in elements for number in op.attrs["body"].for_each(op, batch))

        def unmasked() -> tuple[Number, ...]:
            return tuple(cast(op.result.type.dtype, x) for x in self.all_in(op.operands[1], layout).values())

        def once() -> tuple[Number, ...]:
            zeros = (cast(op.result.type.dtype, 0),) * layout.count
            return control.branch(self.plan.team(op).are_zero(layout.copies), every_element, lambda: zeros)

        def masked_in_place() -> tuple[Number, ...]:
            with rank_pinned():
                return every_element()

        if op.name == "tile_each" and op.attrs["body"].must_run_once:
            return [dict(zip(layout.places, once(), strict=True))]
        can_skip = known(is_all_true(op.operands[0])) if "is_choice" in op.attrs else False
        masked = every_element if can_skip is False else masked_in_place
        return [dict(zip(layout.places, control.branch(can_skip, unmasked, masked), strict=True))]
