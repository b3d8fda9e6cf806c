"""A scope's calls that make tiles or take them."""

from __future__ import annotations

from typing import Any

from gridwork.core.dtypes import DType
from gridwork.core.structs import StructType, as_dtype
from gridwork.frontend.values import type_of
from gridwork.ir.nodes import TileType
from gridwork.lang.numbers.conversion import cast, expect_number, settled
from gridwork.lib.tiles.build import elements, memory, products
from gridwork.lib.tiles.build.elements import expect_tile, static_int, unwrapped
from gridwork.lib.tiles.build.pipelines import Pipeline
from gridwork.lib.tiles.build.tile import Tile, wrapped

IN_CPYTHON = True  # Kernels have CPython run this module's code, and do not compile it.


def _holder(scope: Any) -> Any:
    if scope._name not in ("block", "warp") or not scope._has_whole_warps:
        raise TypeError(f"Tiles belong to `gw.block`, `gw.warp` or a range of warps, not to {scope}.")
    if not scope._is_part:
        return scope
    # A new one, since an object that a kernel makes loses its fields when its branch or its loop ends.
    return type(scope)(*(static_int(x, "A range of warps that holds tiles") for x in (scope._start, scope._stop)))


def load(scope: Any, view: Any, shape: Any, fill: Any, at: Any, mask: Any, rows: Any) -> Tile:
    return Tile(memory.load(_holder(scope), view, shape, fill, at, mask, rows))


def store(scope: Any, view: Any, tile: Any, at: Any, mask: Any, rows: Any, adds: bool) -> None:
    memory.store(_holder(scope), view, tile, at, mask, rows, adds)


def full(scope: Any, shape: Any, value: Any, dtype: Any) -> Tile:
    number = expect_number(value, "`full`")
    kind: DType = type_of(settled(number)).dtype if dtype is None else as_dtype(dtype)
    if isinstance(kind, StructType):
        raise TypeError(f"A tile holds numbers, not {kind}.")
    like = TileType(elements.static_shape(shape), kind, _holder(scope))
    return Tile(elements.compute(lambda: cast(kind, number), like=like))


def arange(scope: Any, n: Any) -> Tile:
    return Tile(elements.arange(_holder(scope), n))


def dot(scope: Any, a: Any, b: Any, acc: Any, precision: Any) -> Any:
    left, right = expect_tile(a, "`dot`"), expect_tile(b, "`dot`")
    if left.type.scope != scope:
        raise TypeError(f"A tile of {left.type.scope} cannot be used in {scope}. Pass it through `gw.shared`.")
    return wrapped(products.dot(left, right, unwrapped(acc), precision))


def pipeline(scope: Any, steps: Any, fetch: Any, stages: Any) -> Pipeline:
    return Pipeline(_holder(scope), steps, fetch, stages)
