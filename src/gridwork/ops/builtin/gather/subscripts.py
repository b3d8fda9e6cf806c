"""NumPy's advanced indexing: subscripts that have arrays of integers or bools."""

from __future__ import annotations

import numbers
from typing import Any, NamedTuple

import numpy as np

import gridwork.ops as ops
from gridwork.core.dtypes import bool_
from gridwork.core.errors import also_builtin
from gridwork.core.tensor.methods import is_array_index
from gridwork.core.tensor.tensor import Tensor
from gridwork.jit.launch.plans import Plans
from gridwork.jit.launch.tables import ARRAY, OUT
from gridwork.ops.builtin import operands
from gridwork.ops.builtin.elementwise import arithmetic
from gridwork.ops.builtin.gather import compaction, launch
from gridwork.ops.builtin.gather.launch import Picks
from gridwork.runtime import recording


class _Subscript(NamedTuple):
    view: Tensor  # After the key's integers, slices and `None`s.
    arrays: dict[int, Tensor]  # By the first of the view's axes that each takes.
    place: int  # Of the arrays' axes in the result.

    @property
    def only_mask(self) -> tuple[int, Tensor] | None:
        (axis, array), *others = self.arrays.items()
        return (axis, array) if array.dtype is bool_ and not others else None

    def with_picks(self) -> tuple[Tensor, Picks]:
        view = self.view
        if (found := self.only_mask) and not view._parts:
            axis, mask = found
            if operands.common_stride(view, range(axis, axis + mask.ndim)) is not None:
                merged = view.reshape(*view.shape[:axis], mask.size, *view.shape[axis + mask.ndim :])
                return merged, Picks([axis], [ops.flatnonzero(mask)], self.place, are_distinct=True)
        indices: dict[int, Tensor] = {}
        for axis, array in self.arrays.items():
            indices.update(enumerate(ops.nonzero(array) if array.dtype is bool_ else [array], axis))
        return view, Picks(list(indices), list(indices.values()), self.place, are_distinct=bool(found))


def _parse(tensor: Tensor, key: Any) -> _Subscript:
    parts = [_as_part(tensor, part) for part in (key if isinstance(key, tuple) else (key,))]
    spare = tensor.ndim - sum(map(_axes_taken_by, parts))
    basic: list[Any] = []
    arrays, advanced, axis = {}, [], 0
    for number, part in enumerate(parts):
        if isinstance(part, Tensor):
            arrays[axis] = part[None] if part.dtype is bool_ and not part.ndim else part
            taken: list[Any] = [slice(None)] * _axes_taken_by(part) or [None]
            basic, axis = basic + taken, axis + len(taken)
        else:
            basic.append(part)
            axis += spare if part is Ellipsis else part is None or isinstance(part, slice)
        if not (part is None or part is Ellipsis or isinstance(part, slice)):
            advanced.append(number)
    view = tensor[tuple(basic)]
    for axis, mask in arrays.items():
        if mask.dtype is bool_ and mask.shape != (covered := view.shape[axis : axis + mask.ndim]):
            raise also_builtin(IndexError, f"A mask of shape {mask.shape} cannot index axes of shape {covered}.")
    # As in NumPy, the arrays' axes go first if anything stands between the arrays and integers.
    return _Subscript(view, arrays, min(arrays) if advanced[-1] - advanced[0] < len(advanced) else 0)


def _as_part(tensor: Tensor, part: Any) -> Any:
    if not is_array_index(part):
        return part
    array = operands.indices(part, allows_masks=True)
    return operands.beside(tensor, array) if array.dtype is bool_ else array


def _axes_taken_by(part: Any) -> int:
    if isinstance(part, Tensor) and part.dtype is bool_:
        return part.ndim
    return part is not None and part is not Ellipsis


def _masks_all_of(tensor: Tensor, key: Any) -> bool:
    """Whether one pass can pick the elements, with no list of their places. A gradient needs that list."""
    is_mask = type(key) is Tensor and key.dtype is bool_ and key.shape == tensor.shape and tensor.dtype.kind != "V"
    return is_mask and key._storage.queue is tensor._storage.queue and not recording.recorder()


def _picks_rows_of(tensor: Tensor, key: Any) -> bool:
    """Whether it is the usual key, one tensor of integers, which needs no parsing."""
    return type(key) is Tensor and key.dtype.is_integer and tensor.ndim > 0


def _store_rows(tensor: Tensor, rows: Tensor, values: Tensor) -> None:
    launch.scatter(tensor, Picks([0], [rows], 0), values)


_row_stores = Plans(_store_rows, [OUT, ARRAY, ARRAY])


def read(tensor: Tensor, key: Any) -> Tensor:
    if _picks_rows_of(tensor, key):
        return ops.take(tensor, key, 0)
    if _masks_all_of(tensor, key):
        return compaction.compacted(compaction.flat(key), compaction.flat(tensor))
    view, picks = _parse(tensor, key).with_picks()
    if list(picks.axes) == [picks.place]:
        return ops.take(view, picks.indices[0], picks.place)
    return launch.gather(view, picks)


def write(tensor: Tensor, key: Any, value: Any) -> None:
    if _picks_rows_of(tensor, key):
        return _row_stores.call(tensor, key, operands.values_for(tensor, value))
    subscript = _parse(tensor, key)
    view, found = subscript.view, subscript.only_mask
    if found and isinstance(value, numbers.Number | np.generic) and view.dtype.kind != "V":  # This need not wait.
        mask = found[1][(..., *[None] * (view.ndim - found[0] - found[1].ndim))]
        arithmetic.apply(np.where, (mask, operands.values_for(view, value), view), view)
    else:
        launch.scatter(*subscript.with_picks(), operands.values_for(view, value))
