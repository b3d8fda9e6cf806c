"""NumPy's advanced indexing: subscripts that have arrays of integers or bools."""

from __future__ import annotations

import numbers
from typing import Any

import numpy as np

import gridwork.ops as ops
from gridwork.core.dtypes import bool_
from gridwork.core.errors import also_builtin
from gridwork.core.tensor.methods import is_array_index
from gridwork.core.tensor.tensor import Tensor
from gridwork.jit.arguments import current_value
from gridwork.jit.launch.plans import Plans
from gridwork.jit.launch.tables import ARRAY, OPERAND, OPTION, OUT
from gridwork.ops.builtin import operands
from gridwork.ops.builtin.copy import transfers
from gridwork.ops.builtin.elementwise import arithmetic
from gridwork.ops.builtin.gather import launch
from gridwork.ops.builtin.gather.compaction import Compaction
from gridwork.ops.builtin.gather.launch import Picks
from gridwork.runtime import recording

_WHOLE = slice(None)
Arrays = tuple[Tensor, ...]


def _parse(tensor: Tensor, key: Any) -> tuple[Tensor, int, Arrays]:
    """The view that the key's integers, slices and `None`s pick; and the arrays, which take its axes from a place."""
    parts = [_as_part(tensor, part) for part in key] if isinstance(key, tuple) else [_as_part(tensor, key)]
    place = 0
    while type(parts[place]) is slice and parts[place] == _WHOLE:
        place += 1
    end = place
    for part in parts[place:]:  # The usual keys have only arrays from here on, and need no view.
        if not isinstance(part, Tensor):
            return _parse_any(tensor, parts)
        if part.dtype is bool_ and (not part.ndim or part.shape != tensor.shape[end : end + part.ndim]):
            return _parse_any(tensor, parts)
        end += part.ndim if part.dtype is bool_ else 1
    return (tensor, place, tuple(parts[place:])) if end <= tensor.ndim else _parse_any(tensor, parts)


def _parse_any(tensor: Tensor, parts: list[Any]) -> tuple[Tensor, int, Arrays]:
    spare = tensor.ndim - sum(map(_axes_taken_by, parts))
    basic: list[Any] = []
    axes: list[int] = []  # Those that the arrays take.
    arrays, advanced, axis = {}, [], 0
    for number, part in enumerate(parts):
        if isinstance(part, Tensor):
            arrays[axis] = part[None] if part.dtype is bool_ and not part.ndim else part
            taken: list[Any] = [_WHOLE] * _axes_taken_by(part) or [None]
            axes += range(axis, axis + len(taken))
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
    if advanced[-1] - advanced[0] < len(advanced):
        return view, axes[0], tuple(arrays.values())
    # As in NumPy, the arrays' axes go first if anything stands between the arrays and integers.
    return view.permute(*axes, *(axis for axis in range(view.ndim) if axis not in axes)), 0, tuple(arrays.values())


def _as_part(tensor: Tensor, part: Any) -> Any:
    is_ready = type(part) is Tensor and (part.dtype.is_integer or (part.dtype is bool_ and part._storage.queue))
    if is_ready or type(part) is slice or not is_array_index(part):
        return part
    array = operands.indices(part, allows_masks=True)
    return operands.beside(tensor, array) if array.dtype is bool_ else array


def _axes_taken_by(part: Any) -> int:
    if isinstance(part, Tensor) and part.dtype is bool_:
        return part.ndim
    return part is not None and part is not Ellipsis


def _is_one_mask(arrays: Arrays) -> bool:
    return len(arrays) == 1 and arrays[0].dtype is bool_


def _with_picks(view: Tensor, place: int, arrays: Arrays) -> tuple[Tensor, Picks]:
    """It waits for each mask, to list its places."""
    if _is_one_mask(arrays) and arrays[0].ndim > 1 and not view._parts:
        (mask,), end = arrays, place + arrays[0].ndim
        if operands.common_stride(view, range(place, end)) is not None:
            view, arrays = view.reshape(*view.shape[:place], mask.size, *view.shape[end:]), (ops.ravel(mask),)
    indices = [item for array in arrays for item in (ops.nonzero(array) if array.dtype is bool_ else [array])]
    return view, Picks(range(place, place + len(indices)), indices, place, are_distinct=_is_one_mask(arrays))


def _read(view: Tensor, place: int, arrays: Arrays) -> Tensor:
    view, picks = _with_picks(view, place, arrays)
    return ops.take(view, picks.indices[0], place) if len(picks.indices) == 1 else launch.gather(view, picks)


def _write(view: Tensor, place: int, arrays: Arrays, value: Any) -> None:
    is_number = isinstance(current_value(value), numbers.Number | np.generic)
    if _is_one_mask(arrays) and is_number and view.dtype.kind != "V":  # This need not wait.
        mask = arrays[0][(..., *[None] * (view.ndim - place - arrays[0].ndim))]
        arithmetic.apply(np.where, (mask, operands.values_for(view, value), view), view)
    else:
        launch.scatter(*_with_picks(view, place, arrays), operands.values_for(view, value))


# A key's integers and slices have gone into the view, so a new one needs no new plan.
_reads, _writes = Plans(_read, [ARRAY, OPTION, ARRAY]), Plans(_write, [OUT, OPTION, ARRAY, OPERAND])


def read(tensor: Tensor, key: Any) -> Tensor:
    is_mask = type(key) is Tensor and key.dtype is bool_ and key.shape == tensor.shape and tensor.dtype.kind != "V"
    if is_mask and key._storage.queue is tensor._storage.queue:  # One pass picks them, with no list of places.
        return Compaction(key).pick(ops.ravel(tensor))
    return _reads.call(*_parse(tensor, key))


def write(tensor: Tensor, key: Any, value: Any) -> None:
    if isinstance(value, numbers.Number | np.generic) and tensor.dtype.kind != "V" and not recording.recorder():
        value = transfers.as_element(tensor.dtype, value)
    _writes.call(*_parse(tensor, key), value)
