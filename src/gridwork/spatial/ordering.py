"""Puts boxes in order along a space-filling curve, and finds how deep in the tree each pair of neighbours parts.

A key is a Morton code whose every bit halves the longest side of what is left. A box's size is one more coordinate, so
that a few large boxes part from the rest near the root. Where many boxes get one key, as in a cluster that is far from
the others, each such run is sorted again within its own bounds.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import gridwork as gw
from gridwork.spatial import inputs

_KEY_BITS = 32
_USUAL_ROUNDS, _MOST_ROUNDS = 3, 8
_TIED = _MOST_ROUNDS * _KEY_BITS  # From this depth on, neighbours have equal keys, and are parted by their positions.
_WIDTH = 4  # Floats in which a place is stored.
_CROWD = 32  # More boxes than this with one key are worth another round.


class Ordering(NamedTuple):
    items: gw.Tensor  # The boxes' indices, in order.
    depths: gw.Tensor  # Of the split before each position. Both ends have -1.
    height: int  # No leaf is deeper than this.


def _place(boxes: Any, item: Any) -> gw.Tensor:
    """A box's centre and size. They are kept so small that no difference overflows, though a box may be infinite."""
    limit = boxes.real(boxes.real.max / 8)
    lower, upper = [gw.array([min(max(x, -limit), limit) for x in corner]) for corner in boxes.box(item)]
    return gw.array([*((lower + upper) / 2), max(*(upper - lower))])


def _row(places: gw.Tensor, item: Any, dims: int) -> gw.Tensor:
    return places.reshape(-1, _WIDTH)[item].copy()[: dims + 1]


def _key(place: gw.Tensor, bounds: gw.Tensor) -> Any:
    """`bounds` has the least of each coordinate, and then the least of its negation."""
    count = len(place)
    offsets, sides = (
        [place[k] - bounds[k] for k in range(count)],
        [-bounds[count + k] - bounds[k] for k in range(count)],
    )
    key = gw.u32(0)
    for _ in range(_KEY_BITS):
        longest, is_halved, is_upper = max(sides), False, False
        for k in gw.unroll(range(count)):
            is_this = (sides[k] == longest) & ~is_halved if k else sides[k] == longest
            sides[k] = sides[k] / 2 if is_this else sides[k]
            passes = is_this & (offsets[k] > sides[k])
            offsets[k] = offsets[k] - sides[k] if passes else offsets[k]
            is_halved, is_upper = is_halved | is_this, is_upper | passes
        key = key << 1 | gw.u32(is_upper)
    return key


def _widen(bounds: gw.Tensor, extremes: Any) -> None:
    for k in gw.unroll(range(len(extremes))):
        if extremes[k] < gw.atomic.load(bounds, k):
            gw.atomic.min(bounds, k, extremes[k])


def _extremes(place: gw.Tensor) -> gw.Tensor:
    return gw.array([*place, *-place])


@inputs.kernel
def _place_all(boxes: Any, places: gw.Tensor, bounds: gw.Tensor) -> None:
    least = [boxes.real(math.inf)] * (2 * boxes.dims + 2)
    for item in gw.grid.range(boxes.count):
        place = _place(boxes, item)
        places.reshape(-1, _WIDTH)[item] = gw.array([*place, place[0]][:_WIDTH])
        least = [min(old, new) for old, new in zip(least, _extremes(place), strict=True)]
    least = gw.block.reduce(tuple(least), lambda a, b: tuple(map(min, a, b)))
    if gw.block.rank == 0:
        _widen(bounds, least)


@inputs.kernel
def _key_all(places: gw.Tensor, dims: gw.Static[int], bounds: gw.Tensor, keys: gw.Tensor, items: gw.Tensor) -> None:
    for item in gw.grid.range(len(keys)):
        keys[item], items[item] = _key(_row(places, item, dims), bounds), item


@inputs.kernel
def _bound_runs(places: gw.Tensor, dims: gw.Static[int], items: gw.Tensor, runs: gw.Tensor, bounds: gw.Tensor) -> None:
    for i in gw.grid.range(len(items)):
        _widen(bounds[runs[i] - 1], _extremes(_row(places, items[i], dims)))


@inputs.kernel
def _key_runs(
    places: gw.Tensor, dims: gw.Static[int], items: gw.Tensor, runs: gw.Tensor, bounds: gw.Tensor, keys: gw.Tensor
) -> None:
    for i in gw.grid.range(len(items)):
        keys[i] = gw.u64(runs[i]) << _KEY_BITS | _key(_row(places, items[i], dims), bounds[runs[i] - 1])


@inputs.kernel
def _split(places: gw.Tensor, keys: gw.Tensor, items: gw.Tensor, above: int, depths: gw.Tensor, news: Any) -> None:
    """Set the depths that are not settled yet. `above` is how many bits the earlier rounds had."""
    n, places = len(keys), places.reshape(-1, _WIDTH)
    for i in gw.grid.range(n + 1):
        if i == 0 or i == n:
            depths[i] = -1
        elif above == 0 or depths[i] >= _TIED:
            change = gw.u32(keys[i - 1] ^ keys[i])
            depths[i] = above + gw.clz(change) if change else _TIED + gw.clz(gw.u32((i - 1) ^ i))
            is_crowded = i + _CROWD <= n and keys[i - 1] == keys[i + _CROWD - 1]
            if is_crowded and (places[items[i - 1]] != places[items[i]]).any():
                inputs.note(news, len(news) - 1, 0)


def order(ctx: gw.DeviceContext, boxes: Any, findings: inputs.Findings) -> Ordering:
    """`boxes` has `count`, `dims`, `real` and `box(item)`. This checks `findings`, in the one wait of most builds."""
    n, dims, launch = boxes.count, boxes.dims, (gw.AUTO, inputs.THREADS, ctx)
    places, bounds = ctx.empty(n * _WIDTH, boxes.real), ctx.full(2 * dims + 2, math.inf, boxes.real)
    keys, items, depths = ctx.empty(n, gw.u32), ctx.empty(n, gw.i32), ctx.empty(n + 1, gw.i32)
    _place_all[launch](boxes, places, bounds)
    _key_all[launch](places, dims, bounds, keys, items)
    keys, items = gw.ops.sort_pairs(keys, items)
    _split[launch](places, keys, items, 0, depths, findings.slots)
    bits = _KEY_BITS
    while findings.check() and bits < _TIED:
        runs = gw.ops.cumsum(depths[:n] < _TIED, dtype=gw.i32)
        bounds, keys = ctx.full((n, 2 * dims + 2), math.inf, boxes.real), ctx.empty(n, gw.u64)
        _bound_runs[launch](places, dims, items, runs, bounds)
        _key_runs[launch](places, dims, items, runs, bounds, keys)
        keys, items = gw.ops.sort_pairs(keys, items, bits=_KEY_BITS + n.bit_length())
        _split[launch](places, keys, items, bits, depths, findings.slots)
        bits += _KEY_BITS
    # The height sizes each query's stack, so a new one compiles the caller's kernels again. There are only two.
    bits = _USUAL_ROUNDS * _KEY_BITS if bits <= _USUAL_ROUNDS * _KEY_BITS else _TIED
    return Ordering(items, depths, bits + inputs.MOST_ROWS.bit_length())
