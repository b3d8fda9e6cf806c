"""Hands to TMA the stores of products, so that threads need not wait for them."""

from __future__ import annotations

from gridwork.core.dtypes import f32
from gridwork.ir.nodes import GLOBAL, Op
from gridwork.lib.tiles.buffers import Buffer
from gridwork.lib.tiles.plan.alignment import is_natural
from gridwork.lib.tiles.plan.lines import line_axis
from gridwork.lib.tiles.plan.placement import Placement
from gridwork.lib.tiles.plan.tensor_maps import map_for
from gridwork.lib.tiles.teams import Team
from gridwork.lib.tiles.windows import window_of

_LEAST_BYTES = 8 * 1024
_CACHE_LINE = 128


def send_by_tma(store: Op, placement: Placement, team: Team) -> None:
    """Give a store the attribute `boxes`, if its tile's layout would write memory in short pieces."""
    tile, window, (axis, _, is_even) = store.operands[0], window_of(store), store.attrs["access"]
    layout, size = placement.layouts.get(tile), tile.type.dtype.itemsize
    if not layout or tile in placement.lazy or layout.warp_run(axis) * size >= _CACHE_LINE:
        return
    # Nothing waits for the writes to land, so nothing else in the kernel may depend on them.
    if store.attrs["waits_after"] or (store.attrs["adds"] and tile.type.dtype is not f32):
        return
    buffer = Buffer(tile.type, axis, team)
    if window.pointer.type is not GLOBAL or axis != line_axis(tile) or not buffer.swizzle or buffer.size < _LEAST_BYTES:
        return
    if is_even and all(map(is_natural, window.corner)) and (boxes := map_for(store, buffer)):
        store.attrs["boxes"] = boxes
        placement.layouts.pop(store, None)
