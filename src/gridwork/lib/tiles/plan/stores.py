"""Sends a product out through panels of shared memory, so that whole lines are written and no warp waits for another.

A warp fills a panel from its registers. Then TMA stores it while the warp goes on, or else the warp's lanes do.
"""

from __future__ import annotations

import dataclasses
import math
from typing import NamedTuple

from gridwork.core.dtypes import f32
from gridwork.core.target import WARP_SIZE
from gridwork.ir.nodes import GLOBAL, Op
from gridwork.lang.nvidia.hopper.tma import SWIZZLES
from gridwork.lib.tiles.buffers import Buffer
from gridwork.lib.tiles.indices import Shape, replaced
from gridwork.lib.tiles.layouts import ThreadLayout
from gridwork.lib.tiles.plan.alignment import is_natural
from gridwork.lib.tiles.plan.placement import Placement
from gridwork.lib.tiles.plan.rings import Pipeline
from gridwork.lib.tiles.plan.tensor_maps import Boxes, map_for
from gridwork.lib.tiles.teams import LANES, Team
from gridwork.lib.tiles.windows import window_of

PANEL_BYTES = 2048
_CACHE_LINE, _LEAST_PANEL_FOR_TMA = 128, 1024
_MOST_WARPS_WITH_TWO = 8


class Panels(NamedTuple):
    shape: Shape  # Of one.
    buffer: Buffer  # A slot has one for each warp, in a stack.
    boxes: Boxes | None
    is_shared: bool  # Whether all the stores in a persistent loop take its slots in turn, with no barrier between.


def slots_beside_rings(warps: int) -> int:
    """How many panels a warp has while rings are running, since the two cannot share memory then."""
    return 1 + (warps <= _MOST_WARPS_WITH_TWO)


def send_through_panels(
    store: Op, placement: Placement, team: Team, pipelines: list[Pipeline], may_use_tma: bool
) -> None:
    """Give a store the attribute `panels`, if its tile's layout would write memory in short pieces."""
    tile, window, axis = store.operands[0], window_of(store), store.attrs["access"].axis
    layout, size = placement.layouts.get(tile), tile.type.dtype.itemsize
    is_plain = window.pointer.type is GLOBAL and not (window.mask or window.rows or "is_in_place" in store.attrs)
    if not (team.capability and layout and is_plain) or layout.copies or layout.warp_run(axis) * size >= _CACHE_LINE:
        return
    if not (shape := _panel_of(layout, axis, size)):
        return
    one = Buffer(dataclasses.replace(tile.type, shape=shape), axis, team)
    boxes = map_for(store, one) if may_use_tma and one.size >= _LEAST_PANEL_FOR_TMA and _can_leave_late(store) else None
    if not boxes and placement.layouts.get(store) == layout:  # Its pieces are whole sectors.
        return
    warps, across = team.size // WARP_SIZE, other_axis(shape, axis)
    buffer = Buffer(dataclasses.replace(one.type, shape=replaced(shape, across, shape[across] * warps)), axis, team)
    loops = placement.graph.loops_around(store)
    if running := next((x for x in pipelines if x.cursor and x.cursor.outer in loops and x.team is team), None):
        buffer.slots = slots_beside_rings(warps) if boxes else 1
        buffer = running.panels.setdefault((buffer.type, axis, buffer.slots), buffer)
    elif boxes:
        buffer.slots = layout.count * WARP_SIZE // math.prod(shape)
    store.attrs["panels"], placement.layouts[store] = Panels(shape, buffer, boxes, bool(running)), layout


def other_axis(shape: Shape, axis: int) -> int:
    return next(other for other, extent in enumerate(shape) if extent > 1 and other != axis)


def _can_leave_late(store: Op) -> bool:
    """Whether TMA may store it. Nothing waits for those writes to land, so nothing in the kernel may depend on them."""
    if store.attrs["is_watched"] and "clears_cache" not in store.attrs:
        return False
    is_addable = not store.attrs["adds"] or store.operands[0].type.dtype is f32
    return is_addable and store.attrs["access"].is_even and all(map(is_natural, window_of(store).corner))


def _panel_of(layout: ThreadLayout, axis: int, size: int) -> Shape | None:
    """The shape of the rectangles, each of which one warp holds, that make up a matrix."""
    if sum(extent > 1 for extent in layout.shape) != 2 or layout.shape[axis] == 1:
        return None

    def spans(axis: int) -> tuple[int, int]:
        """How far a warp's lanes reach along an axis, and how far the warp does without a gap."""
        steps = layout.along(axis)
        lanes = max((stride * digit.extent for stride, digit in steps if digit in LANES), default=1)
        return lanes, min((stride for stride, digit in steps if digit not in LANES), default=layout.shape[axis])

    across = other_axis(layout.shape, axis)
    (least_length, reach), (least_lines, most_lines) = spans(axis), spans(across)
    length = math.gcd(reach, max(_CACHE_LINE // size, 1))
    lines = math.gcd(most_lines, max(PANEL_BYTES // (length * size), least_lines))
    if length * size not in SWIZZLES or length % least_length or lines % math.lcm(least_lines, 8):
        return None
    return replaced(replaced(layout.shape, axis, length), across, lines)
