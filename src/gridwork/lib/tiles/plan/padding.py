"""Rounds odd extents up, so that tiles fit the threads' registers and the tensor cores.

An extent grows in every tile that has it. What fills the padding does not matter: loads and stores are clipped, and
reductions and products mask it.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

from gridwork.core.dtypes import bool_, f64, i64
from gridwork.ir.builder import Builder
from gridwork.ir.nodes import Op, Region, TileType, Value, constant
from gridwork.lang.numbers.conversion import cast, select
from gridwork.lib.tiles.atoms import is_worth_holding
from gridwork.lib.tiles.bodies import trace
from gridwork.lib.tiles.indices import Shape
from gridwork.lib.tiles.layouts import blocked
from gridwork.lib.tiles.plan.graph import Graph, definition, new_op, tiles_in, under_views
from gridwork.lib.tiles.precisions import tensor_core_type
from gridwork.lib.tiles.teams import Team
from gridwork.lib.tiles.views import Broadcast, Reshape, Slice
from gridwork.lib.tiles.windows import moved_type, window_of

Growth = dict[int, int]
_MOST_IN_A_THREAD = 128
_MOST_WASTE = 2  # For the sake of registers alone.
_MMA_ROWS, _MMA_COLUMNS, _MMA_BYTES = 16, 8, 32


def pad(body: Region, team: Team) -> None:
    def own(values: list[Value]) -> list[Value]:
        return [tile for tile in tiles_in(values) if tile.type.scope == team.scope]

    tiles = [x for op in body.walk() for x in own([*op.results, *(p for part in op.regions for p in part.params)])]
    ops = [op for op in body.walk() if own([*op.operands, *op.results])]
    shapes = list(dict.fromkeys(tile.type.shape for tile in tiles))
    fixed = {1, *(extent for op in ops for extent in _fixed_extents(op))}
    growth: Growth = {}
    for wanted in (_for_tensor_cores(op, team) for op in ops if op.name == "tile_dot"):
        grown = growth | {old: max(new, growth.get(old, 0)) for old, new in wanted.items()}
        growth = grown if fixed.isdisjoint(wanted) and _is_small(shapes, grown, team) else growth
    for shape in sorted(shapes, key=math.prod, reverse=True):
        grown = _for_registers(shape, growth, fixed, team)
        growth = grown if _is_small(shapes, grown, team) else growth
    if not growth:
        return
    graph, original = Graph(body), {tile: tile.type.shape for tile in tiles}
    for tile in tiles:
        tile.type = dataclasses.replace(tile.type, shape=_grown(tile.type.shape, growth))
    for op in ops:
        _adapt(op, original, growth, graph)


def _grown(shape: Shape, growth: Growth) -> Shape:
    return tuple(growth.get(extent, extent) for extent in shape)


def _is_small(shapes: list[Shape], growth: Growth, team: Team) -> bool:
    sizes = ((math.prod(shape), math.prod(_grown(shape, growth))) for shape in shapes)
    return all(new == old or new <= _MOST_IN_A_THREAD * team.size for old, new in sizes)


def _fixed_extents(op: Op) -> Iterator[int]:
    """Those along which padding would change what `op` means."""
    shapes, view = [tile.type.shape for tile in tiles_in([*op.operands, *op.results])], op.attrs.get("view")
    is_regrouped = isinstance(view, Reshape) and [n for n in view.source if n > 1] != [n for n in view.result if n > 1]
    if is_regrouped or op.name in ("tile_each", "tile_sort"):
        yield from (extent for shape in shapes for extent in shape)
    elif op.name == "tile_concatenate":
        yield from (shape[op.attrs["axis"]] for shape in shapes)
    elif isinstance(view, Slice):
        yield from (len(taken) for taken, extent in zip(view.ranges, shapes[0], strict=True) if taken != range(extent))
    elif op.attrs.get("gathers"):
        yield moved_type(op).shape[0]


def _for_tensor_cores(dot: Op, team: Team) -> Growth:
    a, b = (tile.type for tile in dot.operands[:2])
    if not (dtype := tensor_core_type(a.dtype, b.dtype, dot.attrs["precision"], team.capability)) or dtype is f64:
        return {}
    small, large = sorted(dot.result.type.shape, key=lambda extent: (extent % _MMA_ROWS == 0, extent))
    growth: Growth = {}
    for extent, unit in (small, _MMA_COLUMNS), (large, _MMA_ROWS), (a.shape[1], _MMA_BYTES // dtype.itemsize):
        if extent % unit:
            growth[extent] = max(extent + -extent % max(unit, _MMA_ROWS), growth.get(extent, 0))
    return growth


def _for_registers(shape: Shape, growth: Growth, fixed: set[int], team: Team) -> Growth:
    """Give extents factors of two, wherever that costs least, until the threads can share the tile."""
    tried, most = dict(growth), _MOST_WASTE * math.prod(_grown(shape, growth))
    while not is_worth_holding(blocked(_grown(shape, tried), team.digits, len(shape) - 1, 1)):
        now = {old: tried.get(old, old) for old in shape if old not in fixed}
        options = [((new & -new) / new, old, new + (new & -new)) for old, new in now.items()]
        if not options:
            return growth
        _, old, tried[old] = min(options)
        if math.prod(_grown(shape, tried)) > most:
            return growth
    return tried


def _adapt(op: Op, original: dict[Value, Shape], growth: Growth, graph: Graph) -> None:
    view = op.attrs.get("view")
    if isinstance(view, Broadcast | Reshape):
        op.attrs["view"] = type(view)(*(_grown(shape, growth) for shape in view))
    elif isinstance(view, Slice):
        pairs = zip(view.ranges, op.result.type.shape, strict=True)
        op.attrs["view"] = Slice(tuple(taken if len(taken) == extent else range(extent) for taken, extent in pairs))
    elif op.name in ("tile_load", "tile_store"):
        _clip(op, original[(op.results or op.operands)[0]], graph)
    elif op.name == "tile_reduce":
        shape = original[op.operands[0]]
        for axis in op.attrs["axes"]:
            _mask(op, 0, axis, shape[axis], op.attrs["identity"], graph)
    elif op.name == "tile_dot":
        depth = original[op.operands[0]][1]
        for side, tile in enumerate(op.operands[:2]):
            root = under_views(tile)
            has_zeros = definition(root).name == "tile_load" and sorted(original[root]) == sorted(original[tile])
            if not has_zeros:
                _mask(op, side, 1 - side, depth, 0, graph)


def _clip(op: Op, shape: Shape, graph: Graph) -> None:
    window, builder = window_of(op), Builder(Region())
    for axis, (old, new) in enumerate(zip(shape, moved_type(op).shape, strict=True)):
        if old != new:
            end = builder.pure("max", builder.pure("add", window.corner[axis], constant(old, i64)), constant(0, i64))
            position = len(op.operands) - len(window.operands) + 3 + axis
            graph.set_operand(op, position, builder.pure("min", window.extents[axis], end))
    graph.insert(builder.region.ops, before=op)


def _mask(op: Op, position: int, axis: int, extent: int, fill: Any, graph: Graph) -> None:
    """Have an operand be `fill` from `extent` on, along an axis."""
    tile = op.operands[position]
    shape, dtype = tile.type.shape, tile.type.dtype
    if shape[axis] == extent:
        return

    def made(name: str, operands: list[Value], shape: Shape, dtype: Any, **attrs: Any) -> Value:
        graph.insert([new := new_op(name, op, operands, [TileType(shape, dtype, tile.type.scope)], **attrs)], before=op)
        return new.result

    line, turned = (shape[axis],), tuple(n if at == axis else 1 for at, n in enumerate(shape))
    is_real = made("tile_arange", [], line, i64)
    is_real = made("tile_map", [is_real], line, bool_, body=trace("", lambda index: [index < extent], [i64]))
    is_real = made("tile_view", [is_real], turned, bool_, view=Reshape(line, turned))
    is_real = made("tile_view", [is_real], shape, bool_, view=Broadcast(turned))
    body = trace("", lambda flag, number: [select(flag, number, cast(dtype, fill))], [bool_, dtype])
    graph.set_operand(op, position, made("tile_map", [is_real, tile], shape, dtype, body=body))
