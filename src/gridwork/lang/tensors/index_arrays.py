"""Small tensors and lists as indices, as in `points[triangle]`, `v[[1, 2, 0]]` and `v[v < 0] = 0`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gridwork.core.dtypes import bool_
from gridwork.core.layout.symbolic import equal, every, is_static, known
from gridwork.core.tensor.storage import Complaint
from gridwork.core.tensor.tensor import Tensor
from gridwork.frontend.flow import control
from gridwork.frontend.registry import builtin
from gridwork.frontend.values import NUMBERS, NegativeLiteral
from gridwork.lang.tensors.access import at, read_all, with_shape
from gridwork.lang.tensors.assignment import array, with_launch_shape
from gridwork.lang.tensors.values import MOST_IN_REGISTERS, expect_fresh, fits_in_registers, in_registers

_plain_get_item = Tensor.__getitem__


class Elements(NamedTuple):
    shape: tuple[int, ...]
    views: list[Tensor]  # Each has rank 0. They are in row-major order.

    def values(self, value: Any) -> list[Any]:
        """What each gets, if they are given `value`."""
        if isinstance(value, NUMBERS):
            return [value] * len(self.views)
        source = array(value, self.views[0].dtype if self.views else None)
        message = Complaint("A tensor of shape {} cannot be broadcast to {}.", source.shape, self.shape)
        return read_all(source._broadcast(self.shape, message))


def _items(key: Any) -> tuple[Any, ...]:
    return key if isinstance(key, tuple) else (key,)


def has_arrays(key: Any) -> bool:
    return any(isinstance(item, Tensor | list) for item in _items(key))


def elements_of(view: Tensor) -> Elements:
    view = with_launch_shape(view)
    _expect_small(view.shape)
    return Elements(view.shape, [at(view, *index) for index in np.ndindex(view.shape)])


def _expect_small(shape: tuple[Any, ...]) -> None:
    if not fits_in_registers(shape):
        raise ValueError(
            f"This picks a tensor of shape {shape}, but the shape must be known and have at most {MOST_IN_REGISTERS} "
            "elements. For one element at coordinates that are in a tensor, write `t[tuple(coordinates)]`."
        )


def picked(tensor: Tensor, key: Any) -> Elements:
    """The elements that NumPy's advanced indexing picks."""
    items = list(_items(key))
    places = [place for place, item in enumerate(items) if isinstance(item, (Tensor, list, *NUMBERS))]
    indices = np.broadcast_arrays(*(_indices(items[place]) for place in places))
    if not indices[0].size:
        raise ValueError("In a kernel, a tensor or a list that is an index cannot be empty.")
    slabs = []
    for numbers in zip(*(each.flat for each in indices), strict=True):
        chosen = dict(zip(places, numbers, strict=True))
        slabs.append(elements_of(tensor._pick(tuple(chosen.get(k, item) for k, item in enumerate(items)))[0]))
        _expect_small(shape := (*indices[0].shape, *slabs[0].shape))
    # The indices' axes stand where the indices do if those are neighbours, and else first.
    spanned = tensor.ndim - sum(item is not None and item is not ... for item in items)
    before = sum(spanned if item is ... else 1 for item in items[: places[0]])
    before *= places[-1] - places[0] == len(places) - 1
    rank, views = indices[0].ndim, [view for slab in slabs for view in slab.views]
    order = np.moveaxis(np.arange(len(views)).reshape(shape), range(rank), range(before, before + rank))
    return Elements(order.shape, [views[index] for index in order.flat])


def _indices(item: Any) -> np.ndarray:
    if isinstance(item, NUMBERS):
        return np.array(item, object)
    indices = array(item)
    if not indices.dtype.is_integer:
        advice = "A mask can only be given a number, as in `v[v < 0] = 0`. Use `np.where`."
        advice = advice if indices.dtype is bool_ else "Convert them with `.astype(gw.i32)`."
        raise TypeError(f"Indices must be integers, but these are {indices.dtype}. {advice}")
    numbers = [NegativeLiteral(x) if is_static(x) and x < 0 else x for x in map(known, read_all(indices))]
    return np.array(numbers, object).reshape(indices.shape)


@builtin(Tensor.__getitem__)
def _get_item(tensor: Tensor, key: Any) -> Any:
    if not has_arrays(key):
        return _plain_get_item(tensor, key)
    if tensor.dtype.kind == "V":
        raise TypeError("Several structs cannot be picked at once. Pick a field first, as in `t['name'][indices]`.")
    expect_fresh(tensor)
    shape, views = picked(tensor, key)
    result = in_registers([number for view in views for number in read_all(view)], tensor.dtype, shape)
    return result if shape else result[()]


def assign(tensor: Tensor, key: Any, value: Any, store: Callable[[Tensor, Any], None]) -> None:
    if isinstance(key, Tensor) and key.dtype is bool_ and key.ndim == tensor.ndim and isinstance(value, NUMBERS):
        mask = array(key)
        message = Complaint("A mask of shape {} does not fit a tensor of shape {}.", mask.shape, tensor.shape)
        tensor = tensor._required(every(map(equal, tensor.shape, mask.shape)), message)
        for view, is_set in zip(elements_of(with_shape(tensor, mask.shape)).views, read_all(mask), strict=True):
            control.branch(is_set, functools.partial(store, view, value), lambda: None)
        return
    elements = picked(tensor, key)
    for view, number in zip(elements.views, elements.values(value), strict=True):
        store(view, number)
