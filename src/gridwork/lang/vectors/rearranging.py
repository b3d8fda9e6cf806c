"""NumPy's functions that copy elements to new places. In registers that only renames them, and costs nothing."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from gridwork.core.aliases import Int
from gridwork.core.layout import views
from gridwork.core.layout.symbolic import select
from gridwork.core.tensor.tensor import Tensor
from gridwork.frontend.registry import in_cpython
from gridwork.frontend.values import NUMBERS, describe
from gridwork.lang.numbers.conversion import cast
from gridwork.lang.tensors.assignment import common_type
from gridwork.lang.tensors.values import MOST_IN_REGISTERS
from gridwork.lang.vectors.operands import (
    as_tensor,
    define_method,
    defines,
    expect_known,
    expect_small,
    from_numbers,
    items_in,
    name_of,
    numbers_of,
    small,
)
from gridwork.lang.vectors.views import diagonal


def _rearranged(function: Any, operands: list[Any], *options: Any, **keywords: Any) -> Any:
    """`function(*operands, *options, **keywords)`. An operand is a number, a tensor, or nested lists of them."""
    what, found = name_of(function), []

    def as_objects(value: Any) -> Any:
        if isinstance(value, tuple | list | range):
            return [as_objects(item) for item in items_in(value, what)]
        numbers = np.asarray(value, object) if isinstance(value, NUMBERS) else numbers_of(small(value, what))
        found.extend([cast(value.dtype, 0)] if isinstance(value, Tensor) else [value])
        return numbers if numbers.ndim else numbers.item()

    arrays = [as_objects(operand) for operand in operands]
    keywords = {name: expect_known(value, what) for name, value in keywords.items()}
    if {"out", "dtype", "casting"} & keywords.keys():
        raise TypeError(f"In a kernel, {what} takes no `out`, `dtype` or `casting`. Use `.astype` on its result.")
    return from_numbers(function(*arrays, *expect_known(options, what), **keywords), common_type(found), what)


def _define_join(function: Any) -> None:
    @defines(function)
    @in_cpython
    def rule(arrays: Any, *options: Any, **keywords: Any) -> Tensor:
        return _rearranged(function, [items_in(arrays, name_of(function))], *options, **keywords)


def _define_unary(function: Any) -> None:
    @defines(function)
    @in_cpython
    def rule(a: Any, *options: Any, **keywords: Any) -> Tensor:
        return _rearranged(function, [small(a, name_of(function))], *options, **keywords)


def _expect_few(counts: Any, what: str) -> Any:
    """Refuse counts that are too large before NumPy makes so large an array."""
    counts = expect_known(counts, what)
    if max(map(abs, np.ravel(counts).tolist()), default=0) > MOST_IN_REGISTERS:
        raise ValueError(f"{what} works in registers, which hold up to {MOST_IN_REGISTERS} elements. Use `gw.local`.")
    return counts


@defines(np.append)
@in_cpython
def _append(arr: Any, values: Any, axis: int | None = None) -> Tensor:
    return _rearranged(np.append, [arr, values], axis)


@defines(np.tile)
@in_cpython
def _tile(A: Any, reps: Any) -> Tensor:
    reps = expect_known(reps, "`np.tile`")
    _expect_few(math.prod(max(count, 1) for count in np.ravel(reps).tolist()), "`np.tile`")
    return _rearranged(np.tile, [A], reps)


@defines(np.repeat)
@in_cpython
def _repeat(a: Any, repeats: Any, axis: int | None = None) -> Tensor:
    return _rearranged(np.repeat, [a], _expect_few(repeats, "`np.repeat`"), axis)


@defines(np.diag)
@in_cpython
def _diag(v: Any, k: int = 0) -> Tensor:
    tensor = as_tensor(v, "`np.diag`")
    return diagonal(tensor, k) if tensor.ndim == 2 else _rearranged(np.diag, [tensor], _expect_few(k, "`np.diag`"))


@defines(np.take)
@in_cpython
def take(a: Any, indices: Any, axis: Int | None = None) -> Any:
    """`a` may have any shape, and be in any memory. As in NumPy, a negative index counts from the end."""
    tensor, places = as_tensor(a, "`np.take`"), small(indices, "`np.take`")
    if not places.dtype.is_integer:
        raise TypeError(f"Indices must be integers, but these are {places.dtype}. To mask elements, use `np.where`.")
    if tensor.dtype.kind == "V":
        raise TypeError(f"Registers hold numbers, not {describe(tensor.dtype)}. Take one element at a time.")
    axis = axis if axis is None else views.as_axis(axis, tensor.ndim)
    length = tensor.size if axis is None else tensor.shape[axis]

    def slab(index: Int) -> np.ndarray:
        index = select(index < 0, index + length, index)
        view = tensor.flat._pick(index)[0] if axis is None else tensor[(*[slice(None)] * axis, index, ...)]
        return numbers_of(small(view, "`np.take`"))

    slabs = []
    for index in numbers_of(places).flat:
        slabs.append(slab(index._as_index()))
        expect_small((*places.shape, *slabs[0].shape), "`np.take`")
    if not slabs:
        raise ValueError("`np.take` needs at least one index in a kernel.")
    numbers = np.stack(slabs, axis or 0)
    shape = (*numbers.shape[: axis or 0], *places.shape, *numbers.shape[(axis or 0) + 1 :])
    return from_numbers(numbers.reshape(shape), tensor.dtype, "`np.take`")


@in_cpython
def _tolist(tensor: Tensor) -> Any:
    return numbers_of(small(tensor, "`tolist`")).tolist()


for _function in (np.stack, np.concatenate, np.hstack, np.vstack, np.column_stack, np.block):
    _define_join(_function)
for _other in (np.tril, np.triu, np.roll, np.delete):
    _define_unary(_other)
define_method("tolist", _tolist)
