"""Products of small tensors. Like `@`, each is computed in at least 32 bits."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from gridwork.core.dtypes import DType
from gridwork.core.promotion import promote
from gridwork.core.tensor.tensor import Tensor
from gridwork.frontend.registry import in_cpython
from gridwork.lang.tensors import reductions
from gridwork.lang.vectors.operands import (
    defines,
    expect_known,
    expect_small,
    from_numbers,
    numbers_of,
    small,
)

MOST_TERMS = 8192


def _operands(values: tuple[Any, ...], what: str) -> tuple[list[np.ndarray], DType]:
    tensors = [small(value, what) for value in values]
    dtype = reductions.accumulator(functools.reduce(promote, (tensor.dtype for tensor in tensors)))
    return [numbers_of(tensor, dtype) for tensor in tensors], dtype


@defines(np.dot)
def _dot(a: Any, b: Any) -> Any:
    if np.ndim(a) == 0 or np.ndim(b) == 0:
        return np.multiply(a, b)
    return np.matmul(a, b) if max(np.ndim(a), np.ndim(b)) <= 2 else np.tensordot(a, b, (-1, max(np.ndim(b) - 2, 0)))


@defines(np.inner)
def _inner(a: Any, b: Any) -> Any:
    return np.dot(a, b if np.ndim(b) < 2 or np.ndim(a) == 0 else np.matrix_transpose(b))


@defines(np.vdot)
def _vdot(a: Any, b: Any) -> Any:
    return np.conjugate(np.ravel(a)) @ np.ravel(b)


@defines(np.trace)
def _trace(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Any:
    return np.diagonal(a, offset, axis1, axis2).sum(axis=-1)


@defines(np.outer, np.linalg.outer)
@in_cpython
def _outer(a: Any, b: Any) -> Tensor:
    (left, right), dtype = _operands((a, b), "`np.outer`")
    expect_small((left.size, right.size), "`np.outer`")
    return from_numbers(np.outer(left, right), dtype, "`np.outer`")


@defines(np.kron)
@in_cpython
def _kron(a: Any, b: Any) -> Tensor:
    (left, right), dtype = _operands((a, b), "`np.kron`")
    expect_small(np.kron(np.zeros(left.shape), np.zeros(right.shape)).shape, "`np.kron`")
    return from_numbers(np.kron(left, right), dtype, "`np.kron`")


@defines(np.cross, np.linalg.cross)
@in_cpython
def _cross(a: Any, b: Any) -> Any:
    """Along the last axis. Two vectors in the plane give the one component that leaves it."""
    (left, right), dtype = _operands((a, b), "`np.cross`")
    expect_small(np.broadcast_shapes(left.shape[:-1], right.shape[:-1]), "`np.cross`")
    if left.shape[-1:] != right.shape[-1:] or left.shape[-1:] not in ((2,), (3,)):
        raise ValueError(f"`np.cross` needs vectors of 3 or of 2, but the shapes are {left.shape} and {right.shape}.")
    after, before = (0, 1) if left.shape[-1] == 2 else ([1, 2, 0], [2, 0, 1])
    numbers = left[..., after] * right[..., before] - left[..., before] * right[..., after]
    return from_numbers(numbers, dtype, "`np.cross`")


@defines(np.tensordot)
@in_cpython
def _tensordot(a: Any, b: Any, axes: Any = 2) -> Any:
    (left, right), dtype = _operands((a, b), "`np.tensordot`")
    axes = expect_known(axes, "`np.tensordot`")
    expect_small(np.tensordot(np.zeros(left.shape), np.zeros(right.shape), axes).shape, "`np.tensordot`")
    return from_numbers(np.tensordot(left, right, axes), dtype, "`np.tensordot`")


@defines(np.einsum)
@in_cpython
def _einsum(subscripts: str, *operands: Any) -> Any:
    if not isinstance(subscripts, str) or "." in subscripts or not operands:
        raise TypeError("In a kernel, `np.einsum` takes a string that names every axis, and then its operands.")
    arrays, dtype = _operands(operands, "`np.einsum`")
    labels = subscripts.replace(" ", "").partition("->")[0].split(",")
    pairs = zip(labels, arrays, strict=False)  # NumPy explains what does not match.
    axes = sorted(axis for term, numbers in pairs for axis in zip(term, numbers.shape, strict=False))
    if (terms := math.prod(dict(axes).values())) > MOST_TERMS:
        raise ValueError(f"This `np.einsum` has {terms:,} terms, and the limit is {MOST_TERMS:,}. Do it in two steps.")
    return from_numbers(np.einsum(subscripts, *arrays), dtype, "`np.einsum`")


@defines(np.matmul, np.linalg.matmul)
@in_cpython
def matmul(a: Any, b: Any) -> Any:
    """`a @ b`. Stacks of matrices must be small."""
    if max(getattr(side, "ndim", 0) for side in (a, b)) <= 2:
        return reductions.matmul(a, b)
    (left, right), dtype = _operands((a, b), "`@` of stacks of matrices")
    expect_small((np.zeros(left.shape) @ np.zeros(right.shape)).shape, "`@` of stacks of matrices")
    return from_numbers(left @ right, dtype, "`@`")


@defines(np.vecdot, np.linalg.vecdot)
def _vecdot(x1: Any, x2: Any, /, *, axis: int = -1) -> Any:
    left, right = np.conjugate(np.moveaxis(x1, axis, -1)), np.moveaxis(x2, axis, -1)
    if left.ndim == right.ndim == 1:
        return left @ right
    return np.matmul(left[..., None, :], right[..., None])[..., 0, 0]


@defines(np.linalg.multi_dot)
def _multi_dot(arrays: Any) -> Any:
    return functools.reduce(np.matmul, tuple(arrays))
