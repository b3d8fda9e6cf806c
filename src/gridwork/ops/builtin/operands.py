"""Checks an op's arguments, and views its tensors as (outer, inner, n), which is how its kernels take them."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from gridwork.core.dtypes import DType
from gridwork.core.errors import LaunchError, also_builtin
from gridwork.core.layout.layout import Layout
from gridwork.core.structs import as_dtype
from gridwork.core.tensor.tensor import Tensor
from gridwork.ops.builtin.copy import transfers
from gridwork.ops.builtin.elementwise import arithmetic as host_arithmetic
from gridwork.runtime import arrays
from gridwork.runtime.device import Queue


def numbers(name: str, value: Any) -> Tensor:
    tensor = transfers.from_host_data(value)
    if tensor.dtype.kind == "V":
        raise also_builtin(TypeError, f"`{name}` takes numbers, but this holds {tensor.dtype}. Pick a field.")
    return tensor


def real_numbers(name: str, value: Any) -> Tensor:
    tensor = numbers(name, value)
    if tensor.dtype.is_complex:
        raise also_builtin(
            TypeError, f"Complex numbers have no order, so there is no `{name}`. Take their `abs` first."
        )
    return tensor


def number_type(dtype: Any) -> DType:
    try:
        if (found := as_dtype(dtype)).kind != "V":
            return found
    except TypeError:
        pass
    raise also_builtin(TypeError, f"`dtype` must be a type of number, not {dtype!r}.")


def integer(what: str, value: Any) -> int:
    try:
        if not isinstance(value, bool):
            return operator.index(value)
    except TypeError:
        pass
    raise also_builtin(TypeError, f"{what} must be an int, not {value!r}.")


def one_axis(name: str, axis: Any, rank: int) -> int:
    number = integer(f"The `axis` of `{name}`", axis)
    if not -rank <= number < rank:
        raise also_builtin(ValueError, f"`{name}` was given axis {number}, but the tensor has rank {rank}.")
    return number % rank


def some_axes(name: str, axis: Any, rank: int) -> list[int]:
    given = range(rank) if axis is None else axis if isinstance(axis, tuple | list) else [axis]
    axes = [one_axis(name, item, rank) for item in given]
    if len(set(axes)) < len(axes):
        raise also_builtin(ValueError, f"`{name}` was given an axis twice, in {axis}.")
    return axes


def checked_out(name: str, out: Any, shape: Sequence[int], dtype: DType) -> Tensor:
    view = arrays.view_of(out, "`out`")
    if view.shape != tuple(shape):
        raise also_builtin(ValueError, f"`{name}` gives shape {tuple(shape)}, but `out` has shape {view.shape}.")
    host_arithmetic.expect_writable(view, dtype)
    refuse_broadcast(name, view)
    return view


class Destination:
    """Where an op runs, and the dense tensor that its kernels fill: `out` itself if that will do."""

    def __init__(self, name: str, out: Any, shape: Sequence[int], dtype: DType, *operands: Tensor) -> None:
        self._out, self._view = out, None if out is None else checked_out(name, out, shape, dtype)
        view, shape = self._view, tuple(shape)
        self.queue = host_arithmetic.queue_for([*operands] if view is None else [view, *operands])
        if view is not None:
            is_plain = view.dtype is dtype and transfers.is_dense(view) and is_on(self.queue, view)
            if is_plain and not any(transfers.overlap(view, operand) for operand in operands):
                self.tensor = view
                return
        self.tensor = transfers.allocate(self.queue, dtype, shape)

    def result(self) -> Any:
        if self._view is None:
            return self.tensor
        if self._view is not self.tensor:
            transfers.copy(self._view, self.tensor)
        return self._out


def refuse_broadcast(name: str, out: Tensor) -> None:
    if not out._parts and any(extent > 1 and not step for extent, step in zip(out.shape, out.strides, strict=True)):
        raise LaunchError(f"The `out` of `{name}` is broadcast, so several results would go to one element.")


def is_on(queue: Queue, tensor: Tensor) -> bool:
    return tensor._storage.on_host == queue.uses_host_memory


def dense_copy(queue: Queue, tensor: Tensor, dtype: DType | None = None) -> Tensor:
    if is_on(queue, tensor) and dtype in (None, tensor.dtype):
        return transfers.copy_of(queue, tensor)
    copy = transfers.allocate(queue, dtype or tensor.dtype, tensor.shape)
    transfers.copy(copy, tensor, queue)
    return copy


def common_stride(tensor: Tensor, axes: Iterable[int]) -> int | None:
    """The one stride that goes through these axes in row-major order, if there is one."""
    modes = [(tensor.shape[axis], tensor.strides[axis]) for axis in axes if tensor.shape[axis] != 1]
    is_even = all(outer[1] == inner[0] * inner[1] for outer, inner in itertools.pairwise(modes))
    return (modes[-1][1] if modes else 0) if is_even else None


def merged(queue: Queue, tensor: Tensor, *groups: Sequence[int]) -> Tensor:
    """With one axis for each group of axes. It is a copy if it is elsewhere, or if strides cannot do that."""
    if tensor._parts or not is_on(queue, tensor):
        tensor = dense_copy(queue, tensor)
    shape = tuple(math.prod(tensor.shape[axis] for axis in group) for group in groups)
    strides = tuple(common_stride(tensor, group) for group in groups)
    if None in strides:
        return dense_copy(queue, tensor.permute(*itertools.chain(*groups))).reshape(shape)
    return tensor._view(Layout._trusted(shape, strides))


def as_rows(queue: Queue, tensor: Tensor, axis: int) -> Tensor:
    return merged(queue, tensor, range(axis), range(axis + 1, tensor.ndim), [axis])


def extreme(dtype: DType, greatest: bool) -> np.generic:
    return dtype((math.inf if greatest else -math.inf) if dtype.is_float else dtype.max if greatest else dtype.min)
