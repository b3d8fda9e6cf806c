"""NumPy's functions that give views. They take a tensor of any shape, in any memory."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from gridwork.core.aliases import ShapeLike
from gridwork.core.layout import views
from gridwork.core.layout.layout import Layout, as_shape, spread
from gridwork.core.layout.symbolic import known, maximum, minimum
from gridwork.core.tensor.storage import Complaint
from gridwork.core.tensor.tensor import Tensor
from gridwork.frontend.registry import in_cpython
from gridwork.lang.tensors.access import on_parts
from gridwork.lang.tensors.assignment import array
from gridwork.lang.tensors.overlap import at_launch
from gridwork.lang.tensors.values import MOST_IN_REGISTERS
from gridwork.lang.vectors.operands import as_tensor, define_method, defines, expect_known, small


def _axes(axis: Any, rank: int) -> list[int]:
    axes = [views.as_axis(item, rank) for item in spread((axis,))]
    if len(set(axes)) < len(axes):
        raise ValueError(f"An axis is given twice, in {axis}.")
    return axes


@defines(np.transpose)
@in_cpython
def transpose(a: Any, axes: Any = None) -> Tensor:
    tensor = as_tensor(a, "`np.transpose`")
    return tensor.T if axes is None else tensor.permute(*axes)


@defines(np.swapaxes)
@in_cpython
def _swapaxes(a: Any, axis1: int, axis2: int) -> Tensor:
    tensor = as_tensor(a, "`np.swapaxes`")
    first, second = (views.as_axis(axis, tensor.ndim) for axis in (axis1, axis2))
    return tensor.permute(*({first: second, second: first}.get(axis, axis) for axis in range(tensor.ndim)))


@defines(np.matrix_transpose, np.linalg.matrix_transpose)
@in_cpython
def _matrix_transpose(x: Any) -> Tensor:
    return _swapaxes(x, -1, -2)


@defines(np.moveaxis)
@in_cpython
def _moveaxis(a: Any, source: Any, destination: Any) -> Tensor:
    tensor = as_tensor(a, "`np.moveaxis`")
    moved, places = _axes(source, tensor.ndim), _axes(destination, tensor.ndim)
    if len(moved) != len(places):
        raise ValueError("`np.moveaxis` needs one destination for each source.")
    rest = (axis for axis in range(tensor.ndim) if axis not in moved)
    return tensor.permute(*(moved[places.index(axis)] if axis in places else next(rest) for axis in range(tensor.ndim)))


@defines(np.reshape)
@in_cpython
def _reshape(a: Any, shape: ShapeLike) -> Tensor:
    """A view where the strides allow one, and else a copy."""
    tensor = as_tensor(a, "`np.reshape`")
    needs_copy = not tensor._parts and at_launch(views.reshape(tensor.layout, spread((shape,)))[2]) is False
    return (array(small(tensor, "`np.reshape`")) if needs_copy else tensor).reshape(shape)


@defines(np.ravel)
@in_cpython
def _ravel(a: Any) -> Tensor:
    return _reshape(a, -1)


@defines(np.expand_dims)
@in_cpython
def _expand_dims(a: Any, axis: Any) -> Tensor:
    tensor = as_tensor(a, "`np.expand_dims`")
    rank = tensor.ndim + len(spread((axis,)))
    return tensor[tuple(None if item in _axes(axis, rank) else slice(None) for item in range(rank))]


@defines(np.squeeze)
@in_cpython
def _squeeze(a: Any, axis: Any = None) -> Tensor:
    tensor = as_tensor(a, "`np.squeeze`")
    if axis is None:
        are_ones = expect_known([at_launch(extent == 1) for extent in tensor.shape], "`np.squeeze`")
        axis = [item for item, is_one in enumerate(are_ones) if is_one]
    for item in (axes := _axes(axis, tensor.ndim)):
        message = Complaint("`squeeze` needs an extent of 1 along axis {}, but the shape is {}.", item, tensor.shape)
        tensor = tensor._required(tensor.shape[item] == 1, message)
    return tensor[(*(0 if item in axes else slice(None) for item in range(tensor.ndim)), ...)]


@defines(np.flip)
@in_cpython
def _flip(m: Any, axis: Any = None) -> Tensor:
    tensor = as_tensor(m, "`np.flip`")
    axes = range(tensor.ndim) if axis is None else _axes(axis, tensor.ndim)
    return tensor[tuple(slice(None, None, -1 if item in axes else 1) for item in range(tensor.ndim))]


@defines(np.broadcast_to)
@in_cpython
def _broadcast_to(array: Any, shape: ShapeLike) -> Tensor:
    tensor, shape = as_tensor(array, "`np.broadcast_to`"), as_shape(shape)
    return tensor._broadcast(shape, Complaint("The shape {} cannot be broadcast to {}.", tensor.shape, shape))


@defines(np.diagonal)
@in_cpython
def diagonal(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    offset = expect_known(offset, "`np.diagonal`")
    tensor = _moveaxis(as_tensor(a, "`np.diagonal`"), (axis1, axis2), (-2, -1))
    row, column = max(-offset, 0), max(offset, 0)
    length = known(maximum(minimum(tensor.shape[-2] - row, tensor.shape[-1] - column), 0))

    def along(part: Tensor) -> Tensor:
        *outer, down, across = part.strides
        layout = Layout._trusted((*part.shape[:-2], length), (*outer, known(down + across)))
        return part._view(layout, offset=row * down + column * across)

    return on_parts(tensor, along)


@defines(np.fill_diagonal)
@in_cpython
def _fill_diagonal(a: Tensor, val: Any) -> None:
    if not isinstance(a, Tensor) or a.ndim != 2:
        raise TypeError("In a kernel, `np.fill_diagonal` takes a tensor of two dimensions.")
    diagonal(a).fill(val)


@defines(np.split)
@in_cpython
def _split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    tensor, cuts = as_tensor(ary, "`np.split`"), indices_or_sections
    before = [slice(None)] * views.as_axis(axis, tensor.ndim)
    if not isinstance(cuts, tuple | list):
        count, length = expect_known(cuts, "`np.split`"), tensor.shape[len(before)]
        message = Complaint("`np.split` cannot cut {} into {} equal parts.", length, count)
        tensor = tensor._required(0 < count <= MOST_IN_REGISTERS and length % count == 0, message)
        cuts = [length // count * place for place in range(1, count)]
    return [tensor[(*before, slice(*ends))] for ends in itertools.pairwise([None, *cuts, None])]


for _name in ("shape", "ndim", "size"):
    defines(getattr(np, _name))(in_cpython(lambda a, name=_name: getattr(as_tensor(a, f"`np.{name}`"), name)))
define_method("squeeze", np.squeeze)  # It asks the launch which extents are 1.
