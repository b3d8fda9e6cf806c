"""Says what became of each tile, for `gridwork show`."""

from __future__ import annotations

from pathlib import PurePath
from typing import NamedTuple

from gridwork.core.errors import Location
from gridwork.ir.nodes import Op, Value
from gridwork.lib.tiles.plan.graph import definition
from gridwork.lib.tiles.plan.planner import Plan

_INSTRUCTIONS = {"wgmma": "wgmma", "mma": "mma.sync", "fma": "FMAs", "loop": "a loop of FMAs"}
_HANDS_ON = ("tile_wait", "tile_copy", "for", "loop", "block")  # Their results are tiles that were made elsewhere.
_LONGEST_SOURCE = 44


class _Row(NamedTuple):
    place: Location
    type: str
    home: str
    is_routine: bool  # Whether it is only arithmetic in registers.

    def is_inside(self, other: _Row) -> bool:
        inner, outer = self.place, other.place
        is_within = outer.start <= inner.start and inner.end <= outer.end and _span(inner) != _span(outer)
        return is_within and (inner.file, inner.line) == (outer.file, outer.line)

    def cells(self) -> tuple[str, ...]:
        place = self.place
        source = place.text.encode()[place.start : place.end].decode().strip()
        source = source if len(source) <= _LONGEST_SOURCE else f"{source[: _LONGEST_SOURCE - 3]}..."
        return f"{PurePath(place.file).name}:{place.line}", source, self.type, self.home


def notes_on(plan: Plan) -> list[str]:
    """A table in the source's order. An expression's routine parts are left out."""
    rows = dict.fromkeys(row for tile in plan.placement.tiles if (row := _row_for(tile, plan)))
    shown = [row for row in rows if not (row.is_routine and any(map(row.is_inside, rows)))]
    shown.sort(key=lambda row: (row.place.file, row.place.line, *_span(row.place)))
    table = [("Line", "Tile", "Type", "Where it lives"), *dict.fromkeys(row.cells() for row in shown)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    spilled = plan.shared_bytes(False)
    return [
        *("  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table),
        "",
        f"Tiles take {plan.shared_bytes():,} bytes of a block's shared memory"
        + f", and spill {spilled:,} to global memory" * bool(spilled)
        + ".",
    ]


def _span(place: Location) -> tuple[int, int]:
    return place.start, place.end


def _row_for(tile: Value, plan: Plan) -> _Row | None:
    op, has_buffer = definition(tile), tile in plan.memory.buffers
    if tile in plan.placement.lazy or not op.location:
        return None
    if not (costs := _costs(tile, op, plan)) and op.name in _HANDS_ON and not has_buffer:
        return None
    return _Row(op.location, f"{tile.type}", "; ".join([_home(tile, op, plan), *costs]), not (costs or has_buffer))


def _home(tile: Value, op: Op, plan: Plan) -> str:
    if op.name == "ring_stage":
        ring = op.attrs["ring"]
        return f"shared memory, {ring.pipeline.stages} stages of {ring.buffer.slot_bytes:,} bytes"
    if layout := plan.placement.layouts.get(tile):
        return f"registers, {layout.count} a thread"
    buffer = plan.memory.buffers[tile]
    return f"{'shared' if buffer.is_shared else 'spilled to global'} memory, {buffer.size:,} bytes"


def _costs(tile: Value, op: Op, plan: Plan) -> list[str]:
    words = []
    if op.name == "ring_stage":
        words.append(f"loaded by {'TMA' if op.attrs['ring'].map else 'cp.async'}")
        words += ["runs on into the next job"] * bool(op.attrs["ring"].pipeline.cursor)
    elif op.name == "tile_load" and not plan.team(op).is_cpu:  # A CPU merges its lanes' accesses later.
        words.append(f"loaded up to {op.attrs['access'].width * tile.type.dtype.itemsize} bytes at a time")
    elif op.name == "tile_dot":
        atom = op.attrs["atom"]
        words.append(f"multiplied by {_INSTRUCTIONS[atom.kind]}{', transposed' * atom.is_swapped}")
    for panels in (user.attrs["panels"] for user in plan.placement.graph.users[tile] if "panels" in user.attrs):
        words.append("stored by TMA" if panels.boxes else "stored through each warp's panel")
    if plan.memory.scratch.get(op):
        words.append("warps meet in shared memory")
    if tile in plan.placement.layouts and (buffer := plan.memory.buffers.get(tile)):
        words.append(f"a trip through {'shared' if buffer.is_shared else 'global'} memory, {buffer.size:,} bytes")
    return words
