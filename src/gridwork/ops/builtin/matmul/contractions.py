"""Products that are `matmul`, a multiplication or a sum, of views."""

from __future__ import annotations

import math
from typing import Any

import gridwork.ops as ops
from gridwork.core.errors import also_builtin
from gridwork.core.tensor.tensor import Tensor
from gridwork.ops.builtin import operands
from gridwork.ops.builtin.samples import sampled_op


@sampled_op(lambda x: (x, x, (1, 1)), rtol=1e-4)
def tensordot(a: Any, b: Any, axes: Any = 2) -> Tensor:
    """The sums of products over `a`'s last `axes` and `b`'s first, or over a pair of lists of axes."""
    a, b = (operands.numbers("tensordot", x) for x in (a, b))
    if not isinstance(axes, tuple | list):
        (count,) = operands.shape(axes)
        axes = list(range(-count, 0)), list(range(count))
    left, right = (operands.some_axes("tensordot", given, x.ndim) for given, x in zip(axes, (a, b), strict=True))
    if (summed := [a.shape[axis] for axis in left]) != [b.shape[axis] for axis in right]:
        raise also_builtin(ValueError, f"`tensordot` cannot match axes {left} of {a.shape} to {right} of {b.shape}.")
    a, b = ops.moveaxis(a, left, list(range(-len(left), 0))), ops.moveaxis(b, right, list(range(len(right))))
    rows, columns, depth = a.shape[: a.ndim - len(left)], b.shape[len(right) :], math.prod(summed)
    product = ops.matmul(ops.reshape(a, (math.prod(rows), depth)), ops.reshape(b, (depth, math.prod(columns))))
    return product.reshape(rows + columns)


@sampled_op(lambda x: (x, x.T), rtol=1e-4)
def dot(a: Any, b: Any, out: Any = None) -> Any:
    """The sums of products over `a`'s last axis and `b`'s last but one, or its only one."""
    x, y = (operands.numbers("dot", item) for item in (a, b))
    if not (x.ndim and y.ndim):
        return ops.multiply(a, b, out)
    return operands.delivered("dot", tensordot(x, y, (-1, max(y.ndim - 2, 0))), out)


@sampled_op(lambda x: (x[0], x[:, 0]))
def outer(a: Any, b: Any, out: Any = None) -> Any:
    """The matrix of each element of `a` times each element of `b`."""
    return ops.multiply(ops.ravel(a)[:, None], ops.ravel(b), out)


@sampled_op(lambda x: (x,), rtol=1e-4)
def trace(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None, out: Any = None) -> Any:
    """The sum along `diagonal`."""
    return ops.sum(ops.diagonal(a, offset, axis1, axis2), -1, dtype, out)
