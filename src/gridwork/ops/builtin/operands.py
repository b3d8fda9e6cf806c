"""Checks an op's arguments, and views its tensors as (outer, inner, n), which is how its kernels take them."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from gridwork.core.dtypes import DType, bool_, f32, i32, i64, u32
from gridwork.core.errors import LaunchError, also_builtin
from gridwork.core.layout import views
from gridwork.core.layout.layout import Layout
from gridwork.core.structs import as_dtype
from gridwork.core.tensor.tensor import Tensor
from gridwork.jit.arguments import Variable, current_value
from gridwork.jit.launch import placement
from gridwork.ops.builtin.copy import transfers
from gridwork.ops.builtin.elementwise import arithmetic as host_arithmetic
from gridwork.runtime import arrays, discovery, recording
from gridwork.runtime.device import Queue


class AxisError(ValueError, IndexError):
    """NumPy's is both."""


def as_given(operand: Any) -> Any:
    """An operand that the host computes with. If it is a number, no plan could take it afresh."""
    if type(operand) is Variable:
        recording.refuse_plan()
    return current_value(operand)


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


def strided(value: Any) -> Tensor:
    """Any array, with one stride for each axis."""
    tensor = transfers.from_host_data(value)
    return dense_copy(host_arithmetic.queue_for([tensor]), tensor) if tensor._parts else tensor


def indices(value: Any, allows_masks: bool = False) -> Tensor:
    tensor = transfers.from_host_data(value)
    if not tensor.size and isinstance(value, list | tuple | range):
        return transfers.from_host_data(value, i64)
    if not (tensor.dtype.is_integer or (allows_masks and tensor.dtype is bool_)):
        kinds = "integers or bools" if allows_masks else "integers"
        raise also_builtin(IndexError if allows_masks else TypeError, f"This needs {kinds}, not {tensor.dtype}.")
    return tensor


def values_for(destination: Tensor, value: Any) -> Tensor:
    """What an assignment to `destination` would store, in the value's own shape."""
    is_number = not isinstance(value, Tensor) and isinstance(
        value, int | float | complex | np.number | np.bool_ | Variable
    )
    source = None if is_number else transfers.from_host_data(value, destination.dtype)
    if source is not None and source.dtype is destination.dtype:
        return source
    queue = host_arithmetic.queue_for([destination])
    values = transfers.allocate(queue, destination.dtype, () if source is None else source.shape)
    values.fill(value if source is None else source)
    return values


def beside(tensor: Tensor, other: Tensor) -> Tensor:
    """`other`; but if it is a host array, a copy where `tensor` is, so that work on it alone is done there."""
    queue = tensor._storage.queue
    return dense_copy(queue, other) if queue and not other._storage.queue else other


def queue_on(device: Any, like: Tensor | None = None) -> Queue:
    """For a new array. `device` is a context, a device, a name, or None for where work on `like` would go."""
    if hasattr(device, "_queue"):
        return device._queue
    usual = placement.ambient_queue().for_work() if like is None else host_arithmetic.queue_for([like])
    if device is None:
        return usual
    named = discovery.default_queue(discovery.stand_in_for(getattr(device, "id", device)))
    return usual if usual.device is named.device else named


def working_type(dtype: DType) -> DType:
    """The type to add in."""
    if dtype is bool_ or dtype.bits >= 32:
        return dtype
    return f32 if dtype.is_float else i32 if dtype.kind == "i" else u32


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


def integers(what: str, value: Any) -> tuple[int, ...]:
    """From one int, or from a sequence of them."""
    is_several = isinstance(value, tuple | list | range) or getattr(value, "ndim", 0) > 0
    return tuple(integer(what, item) for item in (value if is_several else [value]))


def shape(value: Any) -> tuple[int, ...]:
    if min(extents := integers("A size", value), default=0) < 0:
        raise also_builtin(ValueError, f"A size or a count cannot be negative, but got {value}.")
    return extents


def broadcast_shape(shapes: Sequence[tuple[int, ...]], error: type[Exception] = ValueError) -> tuple[int, ...]:
    result = views.broadcast_shape(list(shapes))
    if any(extent not in (1, full) for item in shapes for extent, full in zip(item[::-1], result[::-1], strict=False)):
        raise also_builtin(error, f"Arrays of shapes {' and '.join(map(str, shapes))} do not broadcast.")
    return result


def replaced(items: Sequence[int], axis: int, item: int) -> tuple[int, ...]:
    return (*items[:axis], item, *items[axis + 1 :])


def cut(tensor: Tensor, axis: int, start: int, stop: int | None) -> Tensor:
    return tensor[(*[slice(None)] * axis, slice(start, stop))]


def part_of(tensor: Tensor, part: int) -> Tensor:
    """The view of complex numbers' real parts, which are 0, or of their imaginary ones."""
    tensor = strided(tensor)
    layout = Layout._trusted(tensor.shape, tuple(2 * stride for stride in tensor.strides))
    return Tensor._make(tensor._storage, tensor.dtype.real, layout, 2 * tensor._offset + part)


def along(name: str, tensor: Tensor, axis: Any) -> tuple[Tensor, int]:
    """The tensor and the axis; or for None, all of its elements along one."""
    if axis is not None:
        return tensor, one_axis(name, axis, tensor.ndim)
    if tensor._parts or common_stride(tensor, range(tensor.ndim)) is None:
        tensor = dense_copy(host_arithmetic.queue_for([tensor]), tensor)
    return tensor.reshape(-1), 0


def one_axis(name: str, axis: Any, rank: int) -> int:
    number = integer(f"The `axis` of `{name}`", axis)
    if not -rank <= number < rank:
        raise also_builtin(AxisError, f"`{name}` was given axis {number}, but the tensor has rank {rank}.")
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


def delivered(name: str, result: Tensor, out: Any) -> Any:
    if out is None:
        return result
    transfers.copy(checked_out(name, out, result.shape, result.dtype), result)
    return out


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
    if host_arithmetic.is_broadcast(out):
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
