"""Ops that give a view of the same memory wherever strides allow."""

from __future__ import annotations

from typing import Any

from gridwork.core.errors import also_builtin
from gridwork.core.layout import views
from gridwork.core.layout.layout import Layout
from gridwork.core.tensor.tensor import Tensor
from gridwork.ops.builtin import operands
from gridwork.ops.builtin.copy import transfers
from gridwork.ops.builtin.elementwise import arithmetic
from gridwork.ops.builtin.samples import sampled_op
from gridwork.ops.dispatch.choice import Option


@sampled_op(lambda x: (x.T, -1))
def reshape(a: Any, /, shape: Option, *, copy: bool | None = None) -> Tensor:
    """The same elements in row-major order, in a new shape. It is a copy if `copy`, or if strides cannot do it."""
    x, shape = transfers.from_host_data(a), operands.integers("An extent", shape)
    if copy or (copy is None and (x._parts or not views.reshape(x.layout, shape)[2])):
        x = operands.dense_copy(arithmetic.queue_for([x]), x)
    return x.reshape(shape)


@sampled_op(lambda x: (x.T,))
def ravel(a: Any) -> Tensor:
    """All elements in row-major order, along one axis. It is a copy if strides cannot do it."""
    return reshape(a, -1)


@sampled_op(lambda x: (x,))
def permute_dims(a: Any, /, axes: Any = None) -> Tensor:
    """The view whose i-th axis is `axes[i]`. By default the axes are reversed."""
    x = transfers.from_host_data(a)
    return x.T if axes is None else x.permute(operands.integers("An axis", axes))


@sampled_op(lambda x: (x,))
def matrix_transpose(x: Any, /) -> Tensor:
    """The view with the last two axes swapped."""
    return transfers.from_host_data(x).mT


@sampled_op(lambda x: (x, 0, 1))
def swapaxes(a: Any, axis1: int, axis2: int) -> Tensor:
    """The view with two axes swapped."""
    return transfers.from_host_data(a).swapaxes(axis1, axis2)


@sampled_op(lambda x: (x, 0, 1))
def moveaxis(a: Any, source: Option, destination: Option) -> Tensor:
    """The view with the axes `source` at the places `destination`, and the others in their order."""
    x = transfers.from_host_data(a)
    sources, places = (operands.some_axes("moveaxis", axes, x.ndim) for axes in (source, destination))
    if len(sources) != len(places):
        raise also_builtin(ValueError, f"`moveaxis` needs a place for each axis, but got {source} and {destination}.")
    order = [axis for axis in range(x.ndim) if axis not in sources]
    for place, axis in sorted(zip(places, sources, strict=True)):
        order.insert(place, axis)
    return x.permute(order)


@sampled_op(lambda x: (x, 1))
def expand_dims(a: Any, axis: Any = 0) -> Tensor:
    """The view with a new axis of one element at each place in `axis`."""
    x, places = transfers.from_host_data(a), operands.integers("An axis", axis)
    rank = x.ndim + len(places)
    new = operands.some_axes("expand_dims", places, rank)
    return x[(*(None if place in new else slice(None) for place in range(rank)), ...)]


@sampled_op(lambda x: (x[None], 0))
def squeeze(a: Any, axis: Any = None) -> Tensor:
    """The view without these axes, which have one element each. By default, without all such axes."""
    return transfers.from_host_data(a).squeeze(axis)


@sampled_op(lambda x: (x,))
def flip(m: Any, axis: Any = None) -> Tensor:
    """The view that runs backwards along these axes, or along all."""
    x = transfers.from_host_data(m)
    axes = operands.some_axes("flip", axis, x.ndim)
    return x[(*(slice(None, None, -1 if item in axes else 1) for item in range(x.ndim)), ...)]


@sampled_op(lambda x: (x[:4],))
def unstack(x: Any, /, *, axis: int = 0) -> tuple[Tensor, ...]:
    """A view of each slice along an axis."""
    slices = moveaxis(x, operands.integer("The `axis` of `unstack`", axis), 0)
    return tuple(slices[index, ...] for index in range(len(slices)))


@sampled_op(lambda x: (x[0], x.shape))
def broadcast_to(array: Any, shape: Option) -> Tensor:
    """The view that repeats the elements to fill a shape."""
    x, shape = transfers.from_host_data(array), operands.shape(shape)
    message = f"A tensor of shape {x.shape} cannot be broadcast to {shape}."
    return x._required(x.ndim <= len(shape), message)._broadcast(shape, message)


@sampled_op(lambda x: (x[0], x[:, :1]))
def broadcast_arrays(*args: Any) -> tuple[Tensor, ...]:
    """A view of each, with the shape that they broadcast to."""
    tensors = list(map(transfers.from_host_data, args))
    shape = operands.broadcast_shape([x.shape for x in tensors])
    return tuple(x._broadcast(shape, "") for x in tensors)


@sampled_op(lambda x: (x,))
def diagonal(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    """The view of the diagonal that is `offset` above the main one. It takes the place of two axes, and goes last."""
    x, offset = moveaxis(operands.strided(a), (axis1, axis2), (-2, -1)), operands.integer("`offset`", offset)
    x = x[..., max(-offset, 0) :, max(offset, 0) :]
    return x._view(Layout._trusted((*x.shape[:-2], min(x.shape[-2:])), (*x.strides[:-2], sum(x.strides[-2:]))))


@sampled_op(lambda x: (x * 1j,))
def real(val: Any) -> Tensor:
    """The view of the real parts."""
    x = operands.numbers("real", val)
    return operands.part_of(x, 0) if x.dtype.is_complex else x


@sampled_op(lambda x: (x * 1j,))
def imag(val: Any) -> Tensor:
    """The view of the imaginary parts. For real numbers, new zeros."""
    x = operands.numbers("imag", val)
    if x.dtype.is_complex:
        return operands.part_of(x, 1)
    (zeros := transfers.allocate(arithmetic.queue_for([x]), x.dtype, x.shape)).fill(0)
    return zeros
