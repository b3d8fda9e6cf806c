"""New tiles, elementwise work, and views. These take and give IR values, which `tile.py` wraps."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gridwork.core.dtypes import DType, bool_, i64
from gridwork.core.layout.symbolic import as_index, known
from gridwork.core.layout.views import as_axis
from gridwork.core.promotion import promote
from gridwork.frontend.evaluate.calls import call
from gridwork.frontend.objects import lift
from gridwork.frontend.session import active
from gridwork.frontend.values import NUMBERS, Address, Scalar, TileValue, describe, scalar
from gridwork.ir.nodes import LOCAL, Op, PointerType, TileType, Value
from gridwork.lang.numbers.conversion import cast, select
from gridwork.lang.python.compile_time import why_not_static
from gridwork.lang.threads.hooks import lowerings
from gridwork.lib.tiles.bodies import Body, number_from, trace
from gridwork.lib.tiles.build.promises import promises
from gridwork.lib.tiles.indices import Shape
from gridwork.lib.tiles.lowering import lower
from gridwork.lib.tiles.views import Broadcast, Permute, Reshape, Slice, View

MOST_ELEMENTS, MOST_AXES = 1 << 20, 8


def emit(name: str, scope: Any, /, operands: Sequence[Value], types: Sequence[Any] = (), **attrs: Any) -> Op:
    """Append an operation that all of the scope's threads must reach, with the same operands."""
    session, numbers = active(), [value for value in operands if not isinstance(value.type, TileType)]
    attrs |= promises.get() if name in ("tile_load", "tile_store", "tile_each", "tile_dot") else {}
    if any(value.type is LOCAL for value in numbers):
        raise TypeError("A tile belongs to all of a scope's threads, so it cannot use one thread's `gw.local` memory.")
    for value in operands:
        if isinstance(value.type, TileType) and value.type.scope != scope:
            raise TypeError(f"A tile of {value.type.scope} cannot be used in {scope}. Pass it through `gw.shared`.")
    if name not in ("tile_view", "tile_concatenate", "tile_arange") and "is_ordered" not in promises.get():
        alike = [Address(value) if isinstance(value.type, PointerType) else scalar(value) for value in numbers]
        call(scope._note, waits=True, shares_among="thread", alike=alike)
    lowerings.get()[lower] = None
    return session.emit(name, operands, types, cursor=(session.frame, session.node), **attrs)


def static_int(number: Any, what: str) -> int:
    if isinstance(number := known(as_index(number, what)), Scalar):
        raise ValueError(f"{what} must be known while compiling, but this one {why_not_static(number)}")
    return int(number)


def static_shape(shape: Any) -> Shape:
    extents = tuple(static_int(x, "A tile's extent") for x in (shape if isinstance(shape, tuple | list) else [shape]))
    if not 0 < len(extents) <= MOST_AXES or min(extents) < 1 or math.prod(extents) > MOST_ELEMENTS:
        limits = f"1 to {MOST_AXES} axes, and 1 to {MOST_ELEMENTS:,} elements"
        raise ValueError(f"A tile has {limits}, so it cannot have the shape {extents}.")
    return extents


def static_axis(axis: Any, rank: int) -> int:
    return as_axis(static_int(axis, "An axis"), rank)


def unwrapped(operand: Any) -> Any:
    return operand._value if isinstance(operand := lift(operand), TileValue) else operand


def arange(scope: Any, count: Any) -> Value:
    return emit("tile_arange", scope, [], [TileType(static_shape(static_int(count, "`n`")), i64, scope)]).result


def index_along(scope: Any, shape: Shape, axis: int) -> Value:
    """Each element's index along one axis, as a tile that broadcasts to `shape`."""
    return reshape(arange(scope, shape[axis]), [extent if at == axis else 1 for at, extent in enumerate(shape)])


def apply(function: Any, *operands: Any, like: TileType | None = None, **attrs: Any) -> Value:
    """A kernel's `function` of each element. The operands are tiles, or else are passed as they are."""
    return compute(functools.partial(call, function), *operands, like=like, **attrs)


def compute(function: Callable[..., Any], *operands: Any, like: TileType | None = None, **attrs: Any) -> Value:
    """As `apply`, for a function that CPython runs. The result has at least the shape of `like`."""
    tiles = [operand for operand in operands if isinstance(operand, Value)]
    types = [*(tile.type for tile in tiles), *([like] if like else [])]
    try:
        shape = static_shape(np.broadcast_shapes(*(type.shape for type in types)))
    except ValueError as error:
        shapes = " and ".join(str(type.shape) for type in types)
        raise (
            error if "A tile has" in str(error) else ValueError(f"Tiles of shapes {shapes} do not broadcast.")
        ) from None

    def of_elements(*elements: Any) -> list[Any]:
        remaining = iter(elements)
        return [function(*(next(remaining) if isinstance(operand, Value) else operand for operand in operands))]

    body = trace("A function of a tile's elements", of_elements, [tile.type.dtype for tile in tiles])
    name, scope = "tile_each" if body.has_effects else "tile_map", types[0].scope
    inputs = [*(broadcast(tile, shape) for tile in tiles), *body.captured]
    return emit(name, scope, inputs, [TileType(shape, body.result_types[0], scope)], body=body, **attrs).result


def astype(tile: Value, dtype: DType) -> Value:
    return tile if tile.type.dtype is dtype else apply(dtype, tile)


def where(condition: Any, if_true: Any, if_false: Any) -> Value:
    can_skip = isinstance(condition, Value) and isinstance(if_true, Value)
    attrs: dict[str, Any] = {"is_choice": True} if can_skip else {}
    if isinstance(if_true, Value) and isinstance(if_false, Value) and if_true.type.dtype is if_false.type.dtype:
        # This serves types that are only for storage too.
        return compute(lambda flag, a, b: select(cast(bool_, flag), a, b), condition, if_true, if_false, **attrs)
    return apply(np.where, condition, if_true, if_false, **attrs)


def item(tile: Value) -> Any:
    dtype, scope = tile.type.dtype, tile.type.scope
    call(scope._expect_member)
    types = [part.type for part in trace("", lambda x: [x], [dtype]).results]
    return number_from(iter(emit("tile_item", scope, [tile], types).results), dtype)


def with_body(name: str, tiles: Sequence[Value], body: Body, types: Sequence[TileType], **attrs: Any) -> list[Value]:
    return emit(name, types[0].scope, [*tiles, *body.captured], types, body=body, **attrs).results


# Views.


def _view(tile: Value, view: View, shape: Shape) -> Value:
    scope = tile.type.scope
    return emit("tile_view", scope, [tile], [TileType(shape, tile.type.dtype, scope)], view=view).result


def broadcast(tile: Value, shape: Shape) -> Value:
    own = tile.type.shape
    if len(own) > len(shape) or any(a not in (1, b) for a, b in zip(own[::-1], shape[::-1], strict=False)):
        raise ValueError(f"A tile of shape {own} does not broadcast to {shape}.")
    return reshape(tile, shape) if math.prod(own) == math.prod(shape) else _view(tile, Broadcast(own), shape)


def reshape(tile: Value, shape: Sequence[Any]) -> Value:
    extents, size = [static_int(extent, "A tile's extent") for extent in shape], math.prod(tile.type.shape)
    if extents.count(-1) == 1 and (rest := -math.prod(extents)) > 0:
        extents[extents.index(-1)] = size // rest
    if math.prod(extents) != size:
        raise ValueError(f"Cannot reshape a tile of shape {tile.type.shape} to {tuple(map(known, shape))}.")
    new = static_shape(extents)
    return tile if new == tile.type.shape else _view(tile, Reshape(tile.type.shape, new), new)


def permute(tile: Value, axes: Sequence[Any]) -> Value:
    shape = tile.type.shape
    order = tuple(static_axis(axis, len(shape)) for axis in axes)
    if sorted(order) != list(range(len(shape))):
        raise ValueError(f"The axes {order} are not an order for a tile of rank {len(shape)}.")
    return tile if list(order) == sorted(order) else _view(tile, Permute(order), tuple(shape[axis] for axis in order))


def sliced(tile: Value, *ranges: range) -> Value:
    """Those elements along the first axes."""
    taken = (*ranges, *map(range, tile.type.shape[len(ranges) :]))
    is_all = taken == tuple(map(range, tile.type.shape))
    return tile if is_all else _view(tile, Slice(taken), static_shape(tuple(map(len, taken))))


def subscript(tile: Value, key: Any) -> Any:
    """NumPy's basic indexing, with bounds that are known while compiling. One element is a number."""
    parts, shape = list(key) if isinstance(key, tuple) else [key], tile.type.shape
    gaps = [at for at, part in enumerate(parts) if part is Ellipsis]
    used = sum(part is not None for part in parts) - len(gaps)
    if used > len(shape) or len(gaps) > 1:
        raise IndexError(f"Too many indices for a tile of shape {shape}.")
    gap = gaps[0] if gaps else len(parts)
    parts[gap : gap + 1] = [slice(None)] * (len(shape) - used)
    ranges: list[range] = []
    extents: list[int] = []
    for part in parts:
        if part is None:
            extents.append(1)
        elif isinstance(part, slice):
            bounds = [x if x is None else static_int(x, "A tile's slice") for x in (part.start, part.stop, part.step)]
            ranges.append(range(shape[len(ranges)])[slice(*bounds)])
            extents.append(len(ranges[-1]))
        elif isinstance(part, TileValue) or isinstance(known(part), Scalar):
            raise TypeError(
                "A tile's index must be known while compiling. To pick by a run-time one, use `np.where` and `sum`; "
                "or store the tile, and load it with `rows=`."
            )
        else:
            index, extent = static_int(part, "A tile's index"), shape[len(ranges)]
            if not -extent <= index < extent:
                raise IndexError(f"The index {index} is out of bounds for a tile of shape {shape}.")
            ranges.append(range(index % extent, index % extent + 1))
    return reshape(sliced(tile, *ranges), extents) if extents else item(sliced(tile, *ranges))


def concatenate(tiles: Sequence[Value], axis: Any) -> Value:
    first = tiles[0].type
    along, shapes = static_axis(axis, len(first.shape)), [tile.type.shape for tile in tiles]
    if len({(len(shape), *shape[:along], *shape[along + 1 :]) for shape in shapes}) > 1:
        raise ValueError(f"Tiles of shapes {' and '.join(map(str, shapes))} cannot be joined along axis {along}.")
    dtype = functools.reduce(promote, (tile.type.dtype for tile in tiles))
    shape = static_shape([sum(x[along] for x in shapes) if at == along else n for at, n in enumerate(first.shape)])
    parts, type = [astype(tile, dtype) for tile in tiles], TileType(shape, dtype, first.scope)
    return emit("tile_concatenate", first.scope, parts, [type], axis=along).result


def stack(tiles: Sequence[Value], axis: Any) -> Value:
    shape = tiles[0].type.shape
    if any(tile.type.shape != shape for tile in tiles):
        raise ValueError(f"`np.stack` needs one shape, but got {' and '.join(str(x.type.shape) for x in tiles)}.")
    along = static_axis(axis, len(shape) + 1)
    return concatenate([reshape(tile, (*shape[:along], 1, *shape[along:])) for tile in tiles], along)


def expect_tile(operand: Any, what: str) -> Value:
    if not isinstance(found := unwrapped(operand), Value):
        advice = "Make one with `scope.full`." if isinstance(found, NUMBERS) else "Make one with `scope.load`."
        raise TypeError(f"{what} needs a tile, but got {describe(operand)}. {advice}")
    return found
