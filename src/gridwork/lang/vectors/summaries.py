"""Running totals, statistics and comparisons of whole tensors, made of their reductions."""

from __future__ import annotations

from typing import Any

import numpy as np

from gridwork.core.aliases import Bool, Int, Number
from gridwork.core.tensor.tensor import Tensor
from gridwork.frontend import registry
from gridwork.frontend.registry import in_cpython
from gridwork.lang.tensors.reductions import reduced_type
from gridwork.lang.vectors.operands import (
    as_tensor,
    defines,
    expect_known,
    from_numbers,
    name_of,
    numbers_of,
    small,
)


def _define_running(function: Any) -> None:
    @defines(function)
    @in_cpython
    def rule(a: Any, axis: int | None = None) -> Tensor:
        tensor = small(a, what := name_of(function))
        dtype = reduced_type("sum", tensor.dtype)
        return from_numbers(function(numbers_of(tensor, dtype), expect_known(axis, what)), dtype, what)


@defines(np.diff)
@in_cpython
def _diff(a: Any, n: int = 1, axis: int = -1) -> Tensor:
    tensor, (n, axis) = small(a, "`np.diff`"), expect_known((n, axis), "`np.diff`")
    return from_numbers(np.diff(numbers_of(tensor), min(n, tensor.size), axis), tensor.dtype, "`np.diff`")


@defines(np.var)
def _var(a: Any, axis: Any = None, *, ddof: Number = 0, keepdims: bool = False) -> Any:
    tensor = as_tensor(a, "`np.var`")
    mean = tensor.mean(axis, keepdims=True)
    squares = np.square(np.abs(tensor - mean)).sum(axis, keepdims=keepdims)
    return squares / max(tensor.size // max(mean.size, 1) - ddof, 0)


@defines(np.std)
def _std(a: Any, axis: Any = None, *, ddof: Number = 0, keepdims: bool = False) -> Any:
    return np.sqrt(_var(a, axis, ddof=ddof, keepdims=keepdims))


@defines(np.average)
def _average(a: Any, axis: Any = None, weights: Any = None) -> Any:
    tensor: Any = as_tensor(a, "`np.average`")
    if weights is None:
        return tensor.mean(axis)
    weights = as_tensor(weights, "`np.average`")
    if axis is not None and weights.ndim == 1:
        tensor, axis = np.moveaxis(tensor, axis, -1), -1
    return (tensor * weights).sum(axis) / np.broadcast_to(weights, tensor.shape).sum(axis)


@defines(np.ptp)
def _ptp(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return np.max(a, axis, keepdims=keepdims) - np.min(a, axis, keepdims=keepdims)


@defines(np.count_nonzero)
def _count_nonzero(a: Any, axis: Any = None, *, keepdims: bool = False) -> Int:
    return (as_tensor(a, "`np.count_nonzero`") != 0).sum(axis, keepdims=keepdims)


@defines(np.allclose)
def _allclose(a: Any, b: Any, rtol: Number = 1e-05, atol: Number = 1e-08, equal_nan: bool = False) -> Bool:
    return np.isclose(as_tensor(a, "`np.allclose`"), b, rtol=rtol, atol=atol, equal_nan=equal_nan).all()


@defines(np.array_equal)
def _array_equal(a1: Any, a2: Any) -> Bool:
    first, second = as_tensor(a1, "`np.array_equal`"), as_tensor(a2, "`np.array_equal`")
    return first.shape == second.shape and (first == second).all()


@defines(np.polyval)
def _polyval(p: Any, x: Any) -> Any:
    coefficients = small(p, "`np.polyval`").tolist()
    total = x * 0 + coefficients[0]
    for coefficient in coefficients[1:]:
        total = total * x + coefficient
    return total


_define_running(np.cumsum)
_define_running(np.cumprod)
registry.replaces(np.amin)(registry.replacements[id(np.min)])
registry.replaces(np.amax)(registry.replacements[id(np.max)])
