"""`asarray`, `zeros`, `arange` and their kin. `device` is a context, a device or a device's name."""

from __future__ import annotations

import math
import numbers
from typing import Any

import numpy as np

import gridwork.ops as ops
from gridwork.core.dtypes import DType, bool_, c64, f64, i64
from gridwork.core.errors import also_builtin
from gridwork.core.promotion import promote
from gridwork.core.structs import as_dtype
from gridwork.core.tensor.tensor import Tensor
from gridwork.jit.arguments import current_value
from gridwork.jit.launch import placement
from gridwork.ops.builtin import operands
from gridwork.ops.builtin.copy import transfers
from gridwork.ops.builtin.creation.datatypes import default_float
from gridwork.ops.builtin.creation.ramps import ramp
from gridwork.ops.builtin.elementwise import arithmetic
from gridwork.ops.builtin.samples import sampled_op
from gridwork.ops.dispatch.choice import Operand, Option
from gridwork.runtime import recording
from gridwork.runtime.device import Queue


def _natural_type(queue: Queue, value: Any) -> DType:
    """For a Python number, or for what has a `dtype`."""
    if isinstance(value, float | complex) and not isinstance(value, np.generic):
        return promote(default_float(queue.device), c64 if isinstance(value, complex) else bool_)
    return transfers.from_host_data(value).dtype


def _has_tensors(data: Any) -> bool:
    return isinstance(data, list | tuple) and any(
        isinstance(item, Tensor) or _has_tensors(item) for item in data if not isinstance(item, int | float)
    )


@sampled_op(lambda x: (x, "f2"))
def asarray(a: Any, dtype: Any = None, *, device: Any = None, copy: bool | None = None) -> Tensor:
    """A tensor from any array, nested lists or a number. It shares an array's memory if it can, unless `copy`."""
    dtype, is_array = None if dtype is None else as_dtype(dtype), not isinstance(a, numbers.Number | list | tuple)
    x = ops.stack(a) if _has_tensors(a) else transfers.from_host_data(a, None if is_array else dtype)
    queue = operands.queue_on(device, x)
    if dtype is None and not (is_array or x._storage.queue or isinstance(a, np.generic)) and x.dtype.real is f64:
        dtype = promote(default_float(queue.device), c64 if x.dtype.is_complex else bool_)
    if not (home := x._storage.queue) and device is not None:
        recording.refuse_plan()  # Its key would lack the current context.
    # Work on a host array goes to the current context, so it stays as it is only where that is the CPU.
    is_there = home.device is queue.device if home else queue.device.kind == "cpu"
    is_there = is_there and bool(home or copy is False or queue is placement.ambient_queue())
    if is_array and is_there and dtype in (None, x.dtype) and not copy:
        return x
    if copy is False:
        raise also_builtin(ValueError, "`asarray` must copy this, for its type or its device, but `copy` is False.")
    out = transfers.allocate(queue, dtype or x.dtype, x.shape)
    transfers.copy(out, x, queue)
    return out


@sampled_op(lambda x: (x,))
def from_dlpack(x: Any, /, *, device: Any = None, copy: bool | None = None) -> Tensor:
    """A tensor over another library's array, on that array's device unless `device` says otherwise."""
    if not hasattr(x, "__dlpack__"):
        raise also_builtin(AttributeError, f"`from_dlpack` needs an array with `__dlpack__`, not {type(x).__name__}.")
    tensor = transfers.from_host_data(x)
    return tensor if device is None and not copy else asarray(tensor, device=device or tensor.ctx, copy=copy)


@sampled_op(lambda x: (x, "i4"))
def astype(x: Any, dtype: Option, /, *, copy: bool = True, device: Any = None) -> Tensor:
    """The elements converted to another type. Without `copy`, it is `x` itself if that has the type."""
    tensor, dtype = operands.numbers("astype", x), operands.number_type(dtype)
    moved = tensor if device is None else asarray(tensor, device=device)
    return moved if moved.dtype is dtype and (moved is not tensor or not copy) else arithmetic.apply(dtype, (moved,))


def _filled(out: Tensor, value: Any) -> Tensor:
    out.fill(value)
    return out


@sampled_op(lambda x: ((len(x), 0),))
def empty(shape: Option, dtype: Any = None, *, device: Any = None) -> Tensor:
    """A new tensor whose elements are not set."""
    queue = operands.queue_on(device)
    dtype = default_float(queue.device) if dtype is None else as_dtype(dtype)
    return transfers.allocate(queue, dtype, operands.shape(shape))


@sampled_op(lambda x: (x.shape,))
def zeros(shape: Option, dtype: Any = None, *, device: Any = None) -> Tensor:
    """A new tensor of zeros."""
    return _filled(empty(shape, dtype, device=device), 0)


@sampled_op(lambda x: (x.shape,))
def ones(shape: Option, dtype: Any = None, *, device: Any = None) -> Tensor:
    """A new tensor of ones."""
    return _filled(empty(shape, dtype, device=device), 1)


@sampled_op(lambda x: (x.shape, 7))
def full(shape: Option, fill_value: Operand, dtype: Any = None, *, device: Any = None) -> Tensor:
    """A new tensor with `fill_value` in every element."""
    if isinstance(fill_value, Tensor):
        dtype = fill_value.dtype if dtype is None else as_dtype(dtype)
        return _filled(
            transfers.allocate(operands.queue_on(device, fill_value), dtype, operands.shape(shape)), fill_value
        )
    if dtype is None:
        dtype = _natural_type(operands.queue_on(device), current_value(fill_value))
    return _filled(empty(shape, dtype, device=device), fill_value)


@sampled_op(lambda x: (x[:0],))
def empty_like(prototype: Any, /, dtype: Any = None, *, device: Any = None) -> Tensor:
    """A new tensor with an array's shape, type and device, whose elements are not set."""
    x = transfers.from_host_data(prototype)
    return transfers.allocate(operands.queue_on(device, x), x.dtype if dtype is None else as_dtype(dtype), x.shape)


@sampled_op(lambda x: (x,))
def zeros_like(a: Any, dtype: Any = None, *, device: Any = None) -> Tensor:
    """Zeros, with an array's shape, type and device."""
    return _filled(empty_like(a, dtype, device=device), 0)


@sampled_op(lambda x: (x,))
def ones_like(a: Any, dtype: Any = None, *, device: Any = None) -> Tensor:
    """Ones, with an array's shape, type and device."""
    return _filled(empty_like(a, dtype, device=device), 1)


@sampled_op(lambda x: (x, 7))
def full_like(a: Any, fill_value: Operand, dtype: Any = None, *, device: Any = None) -> Tensor:
    """`fill_value` in every element, with an array's shape, type and device."""
    return _filled(empty_like(a, dtype, device=device), fill_value)


def _number(name: str, value: Any) -> Any:
    if type(value) is int or type(value := operands.as_given(value)) is float:
        return value
    number = value.item() if hasattr(value, "item") and not getattr(value, "ndim", 0) else value
    if not isinstance(number, int | float | complex):
        raise also_builtin(TypeError, f"`{name}` takes single numbers, not {type(value).__name__}.")
    return number


@sampled_op(lambda x: (x.size,))
def arange(
    start: Operand, /, stop: Operand = None, step: Operand = 1, dtype: Any = None, *, device: Any = None
) -> Tensor:
    """The numbers from `start` in steps of `step`, short of `stop`. With one argument, those from 0 up to it."""
    start, stop = (0, _number("arange", start)) if stop is None else (_number("arange", start), _number("arange", stop))
    step, queue = _number("arange", step), operands.queue_on(device)
    working = i64 if isinstance(start + stop + step, int) else default_float(queue.device)
    if not step or not math.isfinite((stop - start) / step):
        raise also_builtin(ValueError, f"`arange` cannot go from {start} to {stop} in steps of {step}.")
    count = max(-((start - stop) // step) if working is i64 else math.ceil((stop - start) / step), 0)
    dtype = working if dtype is None else operands.number_type(dtype)
    for end in (start, start + (count - 1) * step) if count else ():
        if not dtype.is_integer:
            working = working if abs(end) <= i64.max else default_float(queue.device)
        elif not dtype.min <= end <= dtype.max:
            dtype.holding(end)
    return ramp(queue, dtype, count, start, step, working)


@sampled_op(lambda x: (0, 1, x.size))
def linspace(
    start: Operand, stop: Operand, num: int = 50, endpoint: bool = True, *, dtype: Any = None, device: Any = None
) -> Tensor:
    """`num` evenly spaced numbers from `start` to `stop`, which is the last of them if `endpoint`."""
    start, stop, queue = _number("linspace", start), _number("linspace", stop), operands.queue_on(device)
    (count,), working = operands.shape(num), _natural_type(queue, start + stop + 0.0)
    dtype = working if dtype is None else operands.number_type(dtype)
    step = (stop - start) / max(count - bool(endpoint), 1)
    last = stop if endpoint and count > 1 else None
    out = ramp(queue, working if dtype.is_integer else dtype, count, start, step, working, last)
    return ops.floor(out).astype(dtype) if dtype.is_integer else out


@sampled_op(lambda x: x.shape)
def eye(N: int, M: int | None = None, k: int = 0, dtype: Any = None, *, device: Any = None) -> Tensor:
    """A matrix with ones on the diagonal that is `k` above the main one, and zeros elsewhere."""
    out = zeros((N, N if M is None else M), dtype, device=device)
    ops.diagonal(out, k).fill(1)
    return out


def _triangle(name: str, m: Any, k: int, keep: Any) -> Tensor:
    x = operands.numbers(name, m)
    if not x.ndim:
        raise also_builtin(ValueError, f"`{name}` takes matrices, but the tensor has rank 0.")
    (rows, columns), queue = (x.shape * 2)[-2:], arithmetic.queue_for([x])
    k = min(max(operands.integer(f"The `k` of `{name}`", k), -rows), columns)
    return arithmetic.apply(keep, (x, ramp(queue, i64, rows, k)[:, None], ramp(queue, i64, columns)))


def _if_below(value: Any, diagonal: int, column: int) -> Any:
    return value if column <= diagonal else type(value)(0)


def _if_above(value: Any, diagonal: int, column: int) -> Any:
    return value if column >= diagonal else type(value)(0)


@sampled_op(lambda x: (x,))
def tril(m: Any, k: int = 0) -> Tensor:
    """A copy with zeros above the diagonal that is `k` above the main one, in the last two axes."""
    return _triangle("tril", m, k, _if_below)


@sampled_op(lambda x: (x,))
def triu(m: Any, k: int = 0) -> Tensor:
    """A copy with zeros below the diagonal that is `k` above the main one, in the last two axes."""
    return _triangle("triu", m, k, _if_above)


@sampled_op(lambda x: (x[0], x[:, 0]))
def meshgrid(*xi: Any, indexing: str = "xy") -> tuple[Tensor, ...]:
    """For each vector, its coordinates at every point of their grid. With "xy", the first two axes are swapped."""
    if indexing not in ("xy", "ij"):
        raise also_builtin(ValueError, f'`indexing` must be "xy" or "ij", not {indexing!r}.')
    axes = [1, 0, *range(2, len(xi))] if indexing == "xy" and len(xi) > 1 else range(len(xi))
    spread = [ops.ravel(x)[(..., *[None] * (len(xi) - 1 - axis))] for x, axis in zip(xi, axes, strict=True)]
    return tuple(asarray(x, copy=True) for x in ops.broadcast_arrays(*spread))
