"""Two facts about a tile that follow from how it was made."""

from __future__ import annotations

from gridwork.frontend.session import active
from gridwork.ir.nodes import Op, Value
from gridwork.ir.ops import carried_values, passed_on
from gridwork.lib.tiles.buffers import last_long_axis
from gridwork.lib.tiles.plan.graph import VIEWS, definition, tiles_in
from gridwork.lib.tiles.views import Permute, Slice


def is_formula(tile: Value) -> bool:
    """Whether any thread can cheaply work out any element, as of `zeros`, `arange`, or a mask that is made of them."""
    op = definition(tile)
    if "is_formula" not in op.attrs:
        inputs = tiles_in(op.operands)
        is_cheap = op.name in (*VIEWS, "tile_arange") or (
            op.name == "tile_map" and (not inputs or tile.type.dtype.kind in "biu")
        )
        if not is_cheap:
            return False
        op.attrs["is_formula"] = all(map(is_formula, inputs))
    return op.attrs["is_formula"]


def line_axis(tile: Value) -> int:
    """The axis along which the tile is contiguous, if it is put in memory."""
    return _or_last(tile, _wish(tile, set()))


def _or_last(tile: Value, axis: int | None) -> int:
    return last_long_axis(tile.type.shape) if axis is None or tile.type.shape[axis] == 1 else axis


def _wish(tile: Value, seen: set[Value]) -> int | None:
    op = definition(tile)
    if tile in seen:
        return None
    seen.add(tile)
    if op.name in ("tile_load", "ring_stage"):
        return op.attrs["access"].axis
    if op.name == "for" and (first := dict(passed_on(op)).get(tile)) and "is_carried" in definition(first).attrs:
        return _wish(first, seen)  # Products were planned for the load that this stands for.
    if op.name == "tile_copy" and "axis" in op.attrs:
        return op.attrs["axis"]
    if op.name == "tile_view":
        view, source = op.attrs["view"], op.operands[0]
        axis = _or_last(source, _wish(source, seen)) if isinstance(view, Permute | Slice) else None
        return view.axes.index(axis) if isinstance(view, Permute) else axis
    if op.name == "tile_dot":
        return int(not op.attrs["atom"].is_swapped) if "atom" in op.attrs and op.attrs["atom"].kind == "loop" else None
    # A CPU's vectors run along lines, so a result follows its operands.
    wishes = (_wish(source, seen) for source in _sources(tile, op)) if active().target.kind == "cpu" else ()
    return next((axis for axis in wishes if axis is not None), None)


def _sources(tile: Value, op: Op) -> list[Value]:
    if not op.regions:
        return [value for value in tiles_in(op.operands) if value.type.shape == tile.type.shape]
    receiver = carried_values(op)[op.results.index(tile)] if op.name == "for" and tile in op.results else tile
    jumps = (jump for jump in op.body.walk() if jump.target is op)
    return [source for jump in jumps for target, source in passed_on(jump) if target is receiver]
