"""Looks numbers up in a sorted vector of any length, by bisection."""

from __future__ import annotations

from typing import Any

import numpy as np

from gridwork.core.aliases import Int, Number
from gridwork.core.dtypes import i64
from gridwork.core.tensor.storage import Complaint
from gridwork.core.tensor.tensor import Tensor
from gridwork.frontend.registry import in_cpython
from gridwork.lang.numbers.conversion import select
from gridwork.lang.vectors.operands import as_tensor, defines, one_of, small
from gridwork.lang.vectors.sorting import is_after


@in_cpython
def _vector(value: Any, what: str) -> Tensor:
    if (tensor := as_tensor(value, what)).ndim != 1:
        raise ValueError(f"{what} looks in a vector, but the shape is {tensor.shape}.")
    return tensor


def _for_each(function: Any, values: Any, what: str) -> Any:
    if not np.ndim(values):
        return function(values[()] if isinstance(values, Tensor) else values)
    tensor = small(values, what)
    return np.array([function(value) for value in tensor.flatten().tolist()]).reshape(tensor.shape)


def _place(keys: Tensor, value: Number, is_right: bool) -> Int:
    low, high = i64(0), i64(len(keys))
    while low < high:
        middle = (low + high) >> 1
        is_further = not is_after(keys[middle], value) if is_right else is_after(value, keys[middle])
        low, high = select(is_further, middle + 1, low), select(is_further, high, middle)
    return low


@defines(np.searchsorted)
def _searchsorted(a: Any, v: Any, side: str = "left") -> Any:
    keys, is_right = _vector(a, "`np.searchsorted`"), one_of(side, "side", "left", "right") == "right"
    return _for_each(lambda value: _place(keys, value, is_right), v, "`np.searchsorted`")


@in_cpython
def _table(xp: Any, fp: Any) -> tuple[Tensor, Tensor]:
    places, values = _vector(xp, "`np.interp`"), _vector(fp, "`np.interp`")
    message = Complaint("`np.interp` needs points, and a value for each, but got {} and {}.", places.size, values.size)
    return places._required((places.size == values.size) & (places.size > 0), message), values


@defines(np.interp)
def _interp(x: Any, xp: Any, fp: Any) -> Any:
    places, values = _table(xp, fp)

    def at(place: Number) -> Number:
        after = _place(places, place, True)
        low, high = max(after - 1, 0), min(after, len(places) - 1)
        start, first = places[low] * 1.0, values[low] * 1.0
        between = first + (place - start) / (places[high] - start) * (values[high] - first)
        return select((place == start) | ((low == high) & (place == place)), first, between)

    return _for_each(at, x, "`np.interp`")
