"""Reductions, scans and sorts of tiles."""

from __future__ import annotations

import dataclasses
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gridwork.core.dtypes import DType, bool_, f32, i32, i64
from gridwork.frontend.evaluate.calls import call
from gridwork.frontend.values import describe
from gridwork.ir.nodes import TileType, Value
from gridwork.lang.numbers.conversion import cast, is_narrow_float, select
from gridwork.lang.tensors.reductions import reduced_type
from gridwork.lib.tiles.bodies import trace
from gridwork.lib.tiles.build import elements
from gridwork.lib.tiles.build.elements import astype, static_axis, with_body

_COMBINERS = {"sum": operator.add, "mean": operator.add, "prod": operator.mul, "max": np.maximum, "min": np.minimum}
_COMBINERS |= {"any": operator.or_, "all": operator.and_}


def _working_type(dtype: DType) -> DType:
    return f32 if is_narrow_float(dtype) else dtype


def _comes_before(a: Any, b: Any) -> Any:
    """`a < b`, with NaN last."""
    return (a < b) | ((b != b) & (a == a))


def _better(is_max: bool, a: Any, a_index: Any, b: Any, b_index: Any) -> list[Any]:
    """The extreme of two, with its index. The first NaN wins, and so does the first of equals."""
    is_level = (a == b) | ((a != a) & (b != b))
    takes_b = select(is_level, b_index < a_index, (b > a if is_max else b < a) | (b != b))
    return [select(takes_b, b, a), select(takes_b, b_index, a_index)]


def _identity(name: str, dtype: DType) -> Any:
    """A number that changes no result, if it comes last."""
    if name[-3:] not in ("max", "min"):
        return 1 if name in ("prod", "all") else -0.0 if dtype.is_float else 0
    least, greatest = (-math.inf, math.inf) if dtype.is_float else (0, 1) if dtype is bool_ else (dtype.min, dtype.max)
    return least if name.endswith("max") else greatest


def reduce(name: str, tile: Value, axis: Any, keepdims: Any) -> Any:
    shape, scope, dtype = tile.type.shape, tile.type.scope, reduced_type(name, tile.type.dtype)
    wanted = range(len(shape)) if axis is None else axis if isinstance(axis, tuple) else (axis,)
    axes = tuple(sorted(static_axis(item, len(shape)) for item in wanted))
    if len(set(axes)) < len(axes):
        raise ValueError(f"`{name}` was given an axis twice, in {axis}.")
    extents = [extent if at in axes else 1 for at, extent in enumerate(shape)]
    combine: Callable[..., list[Any]]
    if name.startswith("arg"):
        indices = elements.reshape(astype(elements.arange(scope, math.prod(extents)), i32), extents)
        inputs = [astype(tile, _working_type(tile.type.dtype)), elements.broadcast(indices, shape)]
        combine = lambda *numbers: _better(name == "argmax", *numbers)  # noqa: E731
    else:
        inputs = [astype(tile, _working_type(dtype))]
        combine = lambda a, b: [call(_COMBINERS[name], a, b)]  # noqa: E731
    dtypes, kept = [item.type.dtype for item in inputs], tuple(1 if at in axes else n for at, n in enumerate(shape))
    types = [TileType(kept, item, scope) for item in dtypes]
    body, identity = trace(name, combine, dtypes * 2), _identity(name, dtypes[0])
    result = with_body("tile_reduce", inputs, body, types, axes=axes, identity=identity, kind=name)[-1]
    result = astype(elements.apply(operator.truediv, result, math.prod(extents)) if name == "mean" else result, dtype)
    rest = [extent for at, extent in enumerate(shape) if at not in axes]
    return result if keepdims else elements.reshape(result, rest) if rest else elements.item(result)


def cumsum(tile: Value, axis: Any) -> Value:
    flat = elements.reshape(tile, [-1]) if axis is None else tile
    summed = astype(flat, reduced_type("sum", tile.type.dtype))
    return scan([summed], lambda a, b: [a[0] + b[0]], 0 if axis is None else axis)[0]


def scan(tiles: Sequence[Value], combine: Callable[[Any, Any], Any], axis: Any) -> list[Value]:
    """`combine`, which CPython runs, takes two tuples with a number for each tile, and gives a third."""
    shape, count = np.broadcast_shapes(*(tile.type.shape for tile in tiles)), len(tiles)

    def of_numbers(*numbers: Any) -> Sequence[Any]:
        result = combine(numbers[:count], numbers[count:])
        if not isinstance(result, tuple | list) or len(result) != count:
            raise TypeError(f"The `op` of a scan of {count} tiles must give {count} numbers, not {describe(result)}.")
        return result

    # The tiles take the types that `op` gives, so that those stay the same from step to step.
    what = "The `op` of a scan"
    dtypes = trace(what, of_numbers, [tile.type.dtype for tile in tiles] * 2).result_types
    inputs = [elements.broadcast(astype(*pair), shape) for pair in zip(tiles, dtypes, strict=True)]
    body = trace(what, lambda *numbers: list(map(cast, dtypes, of_numbers(*numbers))), dtypes * 2)
    if body.must_run_once:
        raise ValueError("The `op` of a scan runs any number of times, so it cannot store or print.")
    return with_body("tile_scan", inputs, body, [tile.type for tile in inputs], axis=static_axis(axis, len(shape)))


def sort(tile: Value, axis: Any) -> tuple[Value, Value]:
    """The tile in order, and where each element came from. It is stable."""
    if tile.type.dtype.is_complex:
        raise TypeError("Complex numbers have no order, so they cannot be sorted. Take their `abs` first.")
    flat = elements.reshape(tile, [-1]) if axis is None else tile
    keys, along = (
        astype(flat, _working_type(tile.type.dtype)),
        static_axis(-1 if axis is None else axis, len(flat.type.shape)),
    )
    body = trace("sort", lambda a, b: [_comes_before(a, b)], [keys.type.dtype] * 2)
    ordered, places = with_body(
        "tile_sort", [keys], body, [keys.type, dataclasses.replace(keys.type, dtype=i32)], axis=along
    )
    return astype(ordered, tile.type.dtype), astype(places, i64)
