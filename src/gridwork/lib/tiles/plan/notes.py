"""Says what became of each tile, for `gridwork show`."""

from __future__ import annotations

from gridwork.ir.nodes import Op, Value
from gridwork.lib.tiles.plan.graph import definition
from gridwork.lib.tiles.plan.planner import Plan

_INSTRUCTIONS = {"wgmma": "wgmma", "mma": "mma.sync", "fma": "FMAs in registers", "loop": "FMAs from memory"}


def notes_on(plan: Plan) -> list[str]:
    tiles = [tile for tile in plan.placement.tiles if tile not in plan.placement.lazy and definition(tile).location]
    rows = {}
    for tile in tiles:
        op = definition(tile)
        is_news = op.name.removeprefix("tile_") not in ("wait", "copy", "for", "loop", "block")
        if is_news or (tile in plan.memory.buffers and tile in plan.placement.layouts):
            place = op.location
            assert place is not None
            source = place.text.encode()[place.start : place.end].decode().strip()
            rows[place.line, place.start, f"line {place.line}: {source:.44}", f"{tile.type}", _home(tile, op, plan)] = (
                None
            )
    return [f"{where:56} {type:16} {home}" for _, _, where, type, home in sorted(rows)]


def _home(tile: Value, op: Op, plan: Plan) -> str:
    layout, buffer, words = plan.placement.layouts.get(tile), plan.memory.buffers.get(tile), []
    if op.name == "tile_dot":
        atom = op.attrs["atom"]
        words.append(f"by {_INSTRUCTIONS[atom.kind]}{', transposed' * atom.is_swapped}")
    if layout:
        words.append(f"registers, {layout.count} elements a thread")
    if op.name == "ring_stage":
        ring = op.attrs["ring"]
        words.append(f"shared memory, {ring.pipeline.stages} stages filled by {'TMA' if ring.map else 'cp.async'}")
    elif buffer:
        space = "shared" if buffer.is_shared else "global"
        words.append(f"{'a trip through ' * bool(layout)}{space} memory, {buffer.size:,} bytes")
    if "access" in op.attrs and op.name != "ring_stage":
        words.append(f"loaded {op.attrs['access'].width * tile.type.dtype.itemsize} bytes at a time")
    return "; ".join(words)
