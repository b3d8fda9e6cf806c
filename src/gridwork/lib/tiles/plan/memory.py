"""Finds which tiles must be read from memory, and packs their buffers together."""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from gridwork.ir.nodes import Op, Value, walk
from gridwork.ir.ops import passed_on
from gridwork.lib.tiles.buffers import Buffer
from gridwork.lib.tiles.indices import ZERO, Digit, Place
from gridwork.lib.tiles.layouts import ThreadLayout
from gridwork.lib.tiles.plan.graph import JUMPS, LOOPS, definition, is_tile, is_tile_op, tiles_in
from gridwork.lib.tiles.plan.lines import line_axis
from gridwork.lib.tiles.plan.placement import Placement, shares_buffer_with
from gridwork.lib.tiles.teams import LANES, Team
from gridwork.lib.tiles.views import parts_at


def warp_levels(layout: ThreadLayout, axis: int) -> list[list[tuple[int, Digit]]]:
    """The runs of warps' digits that follow each other along an axis."""
    levels: list[list[tuple[int, Digit]]] = []
    for stride, digit in layout.along(axis):
        if digit not in LANES:
            if not levels or levels[-1][-1][0] * levels[-1][-1][1].extent != stride:
                levels.append([])
            levels[-1].append((stride, digit))
    return levels


class Memory:
    def __init__(self, placement: Placement, team_of: Callable[[Any], Team]) -> None:
        self.placement, self._team_of = placement, team_of
        self.buffers: dict[Value, Buffer] = {}  # Of tiles that live there, and of copies of those in registers.
        self.reads: dict[Op, list[Buffer]] = defaultdict(list)
        self.scratch: dict[Op, list[Buffer]] = {}
        self.from_registers: set[Op] = set()  # The products whose first operand is read where it is.
        self._spans: dict[Buffer, list[int]] = {}
        self.positions = {op: position for position, op in enumerate(placement.ops)}
        for tile in placement.tiles:
            if tile in placement.in_memory:
                self._buffer(tile)
        for op in placement.ops:
            if not any(result in placement.lazy for result in op.results):
                self._note_reads(op)
                self._note_scratch(op)

    # Buffers, and when they are in use.

    def _end(self, op: Op) -> int:
        return self.positions[op] + sum(1 for _ in walk([op])) - 1

    def _buffer(self, tile: Value) -> Buffer:
        if tile not in self.buffers:
            op, owner = definition(tile), shares_buffer_with(tile) if tile in self.placement.in_memory else tile
            if op.name == "ring_stage":
                self.buffers[tile] = op.attrs["ring"].buffer
            elif owner is not tile and owner in self.placement.in_memory:
                self.buffers[tile] = self._buffer(owner)
            else:
                self.buffers[tile] = Buffer(tile.type, line_axis(tile), self._team_of(tile.type.scope))
                self._spans[self.buffers[tile]] = [self.positions[op], self._end(op) + bool(op.regions)]
        return self.buffers[tile]

    def _use(self, buffer: Buffer, op: Op) -> None:
        span = self._spans.setdefault(buffer, [self.positions[op]] * 2)
        entered = [loop for loop in self.placement.graph.loops_around(op) if self.positions[loop] >= span[0]]
        span[1] = max(span[1], self._end(entered[0]) if entered else self.positions[op])

    def _note_reads(self, op: Op) -> None:
        for buffer in op.attrs["pipeline"].buffers if op.name in ("ring_open", "ring_close") else ():
            self._use(buffer, op)
        for tile, places in self._wants(op):
            for leaf in self._not_held(tile, places):
                self.reads[op].append(buffer := self._buffer(leaf))
                self._use(buffer, op)

    def _wants(self, op: Op) -> Iterator[tuple[Value, list[Place] | None]]:
        """Each tile that `op` reads, and where a thread reads it. None stands for anywhere."""
        layouts, inputs = self.placement.layouts, tiles_in(op.operands)

        def places(layout: ThreadLayout | None) -> list[Place] | None:
            return list(layout.places.values()) if layout else None

        if op.name in (*JUMPS, *LOOPS):
            yield from ((x, places(layouts.get(receiver))) for receiver, x in passed_on(op) if is_tile(x))
        elif op.name == "tile_item":
            yield inputs[0], [(ZERO,) * len(inputs[0].type.shape)]
        elif op.name == "tile_dot":
            atom, a = op.attrs["atom"], inputs[0]
            first = places(atom.layout_of_a(a.type.shape[1])) if atom.takes_registers else None
            self.from_registers.update([op] if first and not self._not_held(a, first) else ())
            yield from [(a, first), (inputs[1], None), *((x, places(layouts.get(op.result))) for x in inputs[2:])]
        elif op.name == "tile_wait":  # The products go on reading their operands until here.
            for tile in inputs[len(op.results) :]:
                yield from ((leaf, None) for leaf in self._leaves(tile) if leaf in self.buffers)
        elif is_tile_op(op):
            layout = layouts.get(op) or (layouts.get(op.result) if op.results and op.name != "tile_reduce" else None)
            yield from ((tile, places(layout)) for tile in inputs)

    def _leaves(self, tile: Value) -> list[Value]:
        """The tiles with a place of their own that this one's elements come from."""
        if tile not in self.placement.lazy:
            return [tile]
        if definition(tile).attrs.get("is_formula"):
            return []
        return list(dict.fromkeys(leaf for x in tiles_in(definition(tile).operands) for leaf in self._leaves(x)))

    def _not_held(self, tile: Value, places: list[Place] | None) -> list[Value]:
        """Those leaves of which a thread needs elements that are not in its registers."""
        op, layout = definition(tile), self.placement.layouts.get(tile)
        if tile not in self.placement.lazy:
            is_held = places is not None and layout and all(layout.offset_of(place) is not None for place in places)
            return [] if is_held else [tile]
        if places is None or op.attrs.get("is_formula"):
            return self._leaves(tile)
        if op.name == "tile_view":
            return self._not_held(op.operands[0], list(dict.fromkeys(map(op.attrs["view"].source_of, places))))
        if op.name != "tile_concatenate":
            return [leaf for x in tiles_in(op.operands) for leaf in self._not_held(x, places)]
        axis, by_part = op.attrs["axis"], defaultdict(list)
        for place in places:
            for number, _, inner in parts_at(place, axis, [part.type.shape[axis] for part in op.operands]):
                by_part[number].append(inner)
        return [leaf for number, inner in by_part.items() for leaf in self._not_held(op.operands[number], inner)]

    def _note_scratch(self, op: Op) -> None:
        """Room for a store's panels; or for warps to exchange their shares of a reduction or a scan, on a last axis."""
        layouts, shapes = self.placement.layouts, []
        if op.name == "tile_reduce" and (layout := layouts.get(op)):
            warps = math.prod(
                digit.extent for axis in op.attrs["axes"] for _, digit in layout.along(axis) if digit not in LANES
            )
            shapes = [(*op.result.type.shape, warps)] * (warps > 1)
        elif op.name == "tile_scan" and (layout := layouts.get(op.result)):
            axis, shape = op.attrs["axis"], layout.shape
            for level in warp_levels(layout, axis):
                warps = math.prod(digit.extent for _, digit in level)
                shapes.append((*shape[:axis], shape[axis] // (level[0][0] * warps), *shape[axis + 1 :], warps))
        types = [dataclasses.replace(result.type, shape=shape) for shape in shapes for result in op.results]
        self.scratch[op] = [Buffer(type, len(type.shape) - 1, self._team_of(type.scope)) for type in types]
        if "panels" in op.attrs and not op.attrs["panels"].is_shared:
            self.scratch[op].append(op.attrs["panels"].buffer)
        for buffer in self.scratch[op]:
            self._use(buffer, op)

    # Packing.

    @property
    def all_buffers(self) -> list[Buffer]:
        return list(self._spans)

    def pack(self, team: Team, is_shared: bool) -> int:
        """Give each of a team's buffers the lowest start that is free for as long as it is in use; and the total."""
        placed: list[Buffer] = []
        own = [buffer for buffer in self._spans if buffer.team.pool == team.pool and buffer.is_shared == is_shared]
        for buffer in sorted(own, key=lambda buffer: -buffer.size):
            first, last = self._spans[buffer]
            rivals = [other for other in placed if self._spans[other][0] <= last and first <= self._spans[other][1]]
            buffer.start = 0
            for other in sorted(rivals, key=lambda other: other.start):
                if buffer.overlaps(other):
                    buffer.start = -(-(other.start + other.size) // buffer.alignment) * buffer.alignment
            placed.append(buffer)
        alignment = max((buffer.alignment for buffer in own), default=1)
        return -(-max((buffer.start + buffer.size for buffer in own), default=0) // alignment) * alignment
