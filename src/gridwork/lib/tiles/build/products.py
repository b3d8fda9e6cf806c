"""Products of tiles."""

from __future__ import annotations

import functools
import operator
from typing import Any

import numpy as np

from gridwork.core.dtypes import bool_
from gridwork.frontend.session import active
from gridwork.frontend.values import describe
from gridwork.ir.nodes import TileType, Value
from gridwork.lib.tiles.build import elements
from gridwork.lib.tiles.build.elements import reshape, sliced
from gridwork.lib.tiles.precisions import sum_type

_LONGEST_F8_SUM = 128  # Tensor cores keep too few bits of a longer one.
_MOST_MATRICES = 64


def dot(a: Value, b: Value, acc: Any, precision: Any) -> Any:
    """NumPy's `a @ b`, plus `acc` unless that is None. The product of two vectors is a number."""
    if not (precision is None or (isinstance(precision, str) and precision == "tf32")):
        raise ValueError(f'`precision` must be None or "tf32", but is {describe(precision)}.')
    if bool_ in (a.type.dtype, b.type.dtype):
        raise TypeError("`@` takes tiles of numbers, not of bools. Convert them with `.astype`.")
    left, right = a.type.shape, b.type.shape
    if left[-1] != right[max(len(right) - 2, 0)]:
        raise ValueError(f"`@` cannot multiply tiles of shapes {left} and {right}.")
    rows, columns = left[-2:-1], right[-1:] if len(right) > 1 else ()
    batch = np.broadcast_shapes(left[:-2], right[:-2])
    if (count := int(np.prod(batch))) > _MOST_MATRICES:
        raise ValueError(f"`@` takes stacks of up to {_MOST_MATRICES} tiles, not {count}. Multiply them in a loop.")
    stacks = (
        _matrices(reshape(a, (*left[:-2], -1, left[-1])), batch),
        _matrices(reshape(b, (*right[:-2], left[-1], -1)), batch),
    )
    products = [_product(*pair, precision) for pair in zip(*stacks, strict=True)]
    result = elements.stack(products, 0) if count > 1 else products[0]
    result = reshape(result, (*batch, *rows, *columns) or (1,))
    result = result if acc is None else _added(acc, result)
    return result if batch or rows or columns or isinstance(acc, Value) else elements.item(result)


def _matrices(tile: Value, batch: tuple[int, ...]) -> list[Value]:
    shape = tile.type.shape[-2:]
    if not batch:
        return [tile]
    stacked = reshape(elements.broadcast(tile, (*batch, *shape)), (-1, *shape))
    return [elements.subscript(stacked, number) for number in range(stacked.type.shape[0])]


def _product(a: Value, b: Value, precision: Any) -> Value:
    (m, k), n, scope = a.type.shape, b.type.shape[1], a.type.scope
    is_f8 = all(tile.type.dtype.is_float and tile.type.dtype.bits == 8 for tile in (a, b))
    if is_f8 and k > _LONGEST_F8_SUM and active().target.capability:
        spans = [range(k)[start : start + _LONGEST_F8_SUM] for start in range(0, k, _LONGEST_F8_SUM)]
        return functools.reduce(_added, (_product(sliced(a, range(m), x), sliced(b, x), precision) for x in spans))
    type = TileType((m, n), sum_type(a.type.dtype, b.type.dtype), scope)
    return elements.emit("tile_dot", scope, [a, b], [type], precision=precision).result


def _added(a: Any, b: Value) -> Value:
    return elements.apply(operator.add, a, b)
