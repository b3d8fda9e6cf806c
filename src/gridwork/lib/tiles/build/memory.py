"""Loads and stores of tiles."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

from gridwork.core.dtypes import bool_, i64
from gridwork.core.layout.symbolic import as_index, every, known, surely
from gridwork.core.structs import StructType
from gridwork.core.tensor.tensor import Tensor
from gridwork.frontend.evaluate.calls import call
from gridwork.frontend.flow import control
from gridwork.frontend.values import NUMBERS, Address, TileValue, describe, scalar
from gridwork.ir.nodes import TileType, Value
from gridwork.lang.numbers.conversion import cast, expect_number, select, value_of
from gridwork.lang.tensors import freshness
from gridwork.lang.tensors import storage as tensors
from gridwork.lang.tensors.access import strided_parts
from gridwork.lang.tensors.values import Expression, expect_fresh
from gridwork.lang.threads import atomics
from gridwork.lang.threads.synchronisation import require
from gridwork.lib.tiles.build import elements, reductions
from gridwork.lib.tiles.build.elements import broadcast, compute, index_along, unwrapped
from gridwork.lib.tiles.indices import Shape
from gridwork.lib.tiles.windows import Window


class _Request:
    """The checked arguments of a load or a store."""

    def __init__(self, name: str, scope: Any, view: Any, shape: Shape, at: Any, mask: Any, rows: Any) -> None:
        if not isinstance(view, Tensor):
            raise TypeError(f"`{name}` takes a tensor or a view of one, not {describe(view)}.")
        if isinstance(view.dtype, StructType):
            raise TypeError(f"A tile holds numbers, not {view.dtype}. Pick a field, as in `t['name']`.")
        if view.ndim != len(shape):
            advice = "Add an axis with `[None]` or `[:, None]`, or drop one with an index."
            raise ValueError(f"`{name}` has a tile of shape {shape}, but a view of rank {view.ndim}. {advice}")
        corner = (0,) * len(shape) if at is None else at if isinstance(at, tuple | list) else (at,)
        if len(corner) != len(shape):
            raise ValueError(f"`at` needs {len(shape)} offsets, one for each axis, but has {len(corner)}.")
        expect_fresh(view)
        for part in strided_parts(view):
            tensors.report_if_invalid(part._storage)
        self.view, self.type = view, TileType(shape, view.dtype, scope)
        self.corner = [known(as_index(offset, "An offset in `at`")) for offset in corner]
        self.mask = None if mask is None else self._mask(unwrapped(mask))
        self.rows = None if rows is None else self._rows(unwrapped(rows))

    @property
    def is_strided(self) -> bool:
        return not self.view._parts and isinstance(self.view._storage.address, Address)

    def _mask(self, mask: Any) -> Value:
        if isinstance(mask, NUMBERS):
            return compute(lambda: cast(bool_, mask), like=TileType((1,), bool_, self.type.scope))
        if not isinstance(mask, Value) or mask.type.dtype is not bool_:
            kind = f"one of {mask.type.dtype}" if isinstance(mask, Value) else describe(mask)
            raise TypeError(f"`mask` is a tile of bools, or one bool, but this is {kind}.")
        broadcast(mask, self.type.shape)
        return mask

    def _rows(self, rows: Any) -> Value:
        """The index of each row, or -1 if it has none. A bad one is reported."""
        scope, (count, *rest) = self.type.scope, self.type.shape
        described = rows.type if isinstance(rows, Value) else rows
        if not isinstance(rows, Value | Tensor) or len(described.shape) != 1 or described.dtype.kind not in "iu":
            raise TypeError("`rows` must be a tile or a view of integers, of rank 1.")
        length, first, column = described.shape[0], self.corner[0], (count, *[1] * len(rest))
        if isinstance(rows, Tensor):
            rows = load(scope, rows, (count,), 0, first, None, None)
        else:
            rows = _shifted(rows, first, count)
        rows, places = elements.reshape(rows, column), index_along(scope, column, 0)
        if surely(first == 0):
            is_used = compute(operator.lt, places, length)
        else:
            is_used = compute(lambda place: scalar(tensors.in_range(place + first, length)), places)
        self.corner[0] = 0
        if mask := self.mask:
            mask = elements.reshape(mask, (1,) * (len(column) - len(mask.type.shape)) + mask.type.shape)
            is_wide = math.prod(mask.type.shape[1:]) > 1
            is_wanted = reductions.reduce("any", mask, tuple(range(1, len(column))), True) if is_wide else mask
            is_used = compute(operator.and_, is_used, is_wanted)
        if self.view._storage.checked is not False:
            compute(self._check_row, rows, is_used)
        return compute(lambda row, flag: select(flag, cast(i64, row), -1), rows, is_used)

    def _check_row(self, row: Any, is_used: Any) -> bool:
        is_right = (is_used ^ True) | scalar(tensors.in_range(row, self.view.shape[0]))
        require(is_right, "An index in `rows` is out of bounds for a view of shape ", self.view.shape, error=IndexError)
        return True

    def window(self) -> Window:
        view, shape = self.view, self.type.shape
        extents, strides, corner = (
            [value_of(x, i64) for x in part] for part in (view.shape, view.strides, self.corner)
        )
        mask, rows = (tile and broadcast(tile, shape) for tile in (self.mask, self.rows))
        place = view._storage.address.value, value_of(view._storage.valid, bool_), value_of(view._offset, i64)
        return Window(*place, extents, strides, corner, mask, rows)

    def indices(self) -> list[Value]:
        """For each axis, a tile of indices into the view."""
        scope, shape = self.type.scope, self.type.shape
        found = [compute(operator.add, index_along(scope, shape, axis), x) for axis, x in enumerate(self.corner)]
        return [self.rows or found[0], *found[1:]]

    def inside(self) -> Value:
        """Which elements are in the view, and not masked."""
        pairs = zip(self.indices(), self.view.shape, strict=True)
        tests = [compute(lambda index, n: (index >= 0) & (index < n), *pair) for pair in pairs]
        return compute(lambda *flags: every(flags), *tests, *filter(None, [self.mask]))

    def each_inside(self, visit: Callable[..., Any], otherwise: Any, *tiles: Value) -> Value:
        """`visit(index, *elements)` where an element is inside. It serves views that have no plain strides."""

        def guarded(is_inside: Any, *numbers: Any) -> Any:
            index, others = numbers[: self.view.ndim], numbers[self.view.ndim :]
            return control.branch(is_inside, lambda: visit(index, *others), lambda: otherwise)

        return compute(guarded, self.inside(), *self.indices(), *tiles, like=self.type)


def _shifted(tile: Value, first: Any, count: int) -> Value:
    """`count` elements of a tile of rank 1, from `first` on. Those that it does not have are any numbers."""
    scope, (length,) = tile.type.scope, tile.type.shape
    if not isinstance(first, int):
        if count * length > elements.MOST_ELEMENTS:
            raise ValueError(
                "This tile of `rows` is too long to start at a run-time offset. Store it, and pass a view."
            )
        wanted = compute(operator.add, index_along(scope, (count, 1), 0), first)
        is_chosen = compute(operator.eq, wanted, elements.arange(scope, length))
        return reductions.reduce("sum", elements.where(is_chosen, tile, 0), 1, False)
    taken = range(max(first, 0), min(first + count, length)) or range(1)
    before = min(max(-first, 0), count - len(taken))
    padding = [
        [broadcast(elements.sliced(tile, range(1)), (n,))] if n else [] for n in (before, count - len(taken) - before)
    ]
    parts = [*padding[0], elements.sliced(tile, taken), *padding[1]]
    return elements.concatenate(parts, 0) if len(parts) > 1 else parts[0]


def load(scope: Any, view: Any, shape: Any, fill: Any, at: Any, mask: Any, rows: Any) -> Value:
    request = _Request("load", scope, view, elements.static_shape(shape), at, mask, rows)
    is_zero = isinstance(fill, int | float) and fill == 0 and math.copysign(1, fill) > 0
    fill = cast(view.dtype, expect_number(fill, "`fill`"))
    if not request.is_strided:
        return request.each_inside(lambda index: cast(view.dtype, call(operator.getitem, view, index)), fill)
    freshness.note_load(view._storage)
    window, is_checked = request.window(), view._storage.checked is True
    op = elements.emit("tile_load", scope, window.operands, [request.type], is_checked=is_checked, **window.attrs)
    return op.result if is_zero else compute(select, request.inside(), op.result, fill, is_choice=True)


def store(scope: Any, view: Any, tile: TileValue, at: Any, mask: Any, rows: Any, adds: bool) -> None:
    name = "atomic_add" if adds else "store"
    value = elements.expect_tile(tile, f"`{name}`")
    request = _Request(name, scope, view, value.type.shape, at, mask, rows)
    if isinstance(view, Expression):
        raise TypeError(f"`{name}` writes to memory, but this view is an expression.")
    tensors.expect_writable(view)
    if adds:
        atomics.expect_allowed("add", view, "relaxed")
    value = elements.astype(value, view.dtype)
    if request.is_strided:
        window = request.window()
        elements.emit("tile_store", scope, [value, *window.operands], [], adds=adds, **window.attrs)
    else:

        def write(index: Any, number: Any) -> bool:
            call(atomics.add if adds else operator.setitem, view, index, number)
            return True

        request.each_inside(write, True, value)
    freshness.note_store()
