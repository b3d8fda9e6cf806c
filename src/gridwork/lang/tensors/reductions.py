"""Reductions and `@` in a kernel, done by the calling thread."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gridwork.core.aliases import DTypeLike, Int
from gridwork.core.dtypes import DType, bool_, f32, i32, i64, u32, u64
from gridwork.core.layout import views
from gridwork.core.layout.symbolic import is_static, product
from gridwork.core.promotion import promote
from gridwork.core.tensor.storage import Complaint
from gridwork.core.tensor.tensor import Tensor
from gridwork.frontend.evaluate.calls import call
from gridwork.frontend.flow import control
from gridwork.frontend.flow.control import LoopHints
from gridwork.frontend.registry import builtin, in_cpython
from gridwork.frontend.session import active
from gridwork.frontend.values import TileValue, describe
from gridwork.lang.numbers.conversion import cast, select
from gridwork.lang.numbers.integer_facts import upper_bound
from gridwork.lang.tensors.access import at, each_run, read_all, with_shape
from gridwork.lang.tensors.expressions import as_operand, materialised
from gridwork.lang.tensors.long_sums import SHORT, carried, in_strips, is_inexact, sum_of
from gridwork.lang.tensors.overlap import at_launch
from gridwork.lang.tensors.values import Expression, fits_in_registers, in_registers

_MOST_PRODUCTS_UNROLLED = 512


class _Elements(control.LoopSource):
    """The elements of tensors of one shape, side by side, in row-major order."""

    def __init__(self, *operands: Tensor) -> None:
        self.operands = list(operands)

    def each(self, body: Callable[[Any], Any], hints: LoopHints) -> None:
        def visit(runs: list[Tensor], is_wide: bool) -> None:
            for row in zip(*[read_all(run, is_wide) for run in runs], strict=True):
                body(row)

        each_run(self.operands, visit, hints)


@in_cpython
def _elements(*operands: Tensor) -> Any:
    return _Elements(*operands)


# These are kernel code. `dtype` is the type of the result.


def _sum(tensor: Tensor, dtype: DTypeLike) -> Any:
    return _added((dtype(value) for (value,) in _elements(tensor)), tensor, dtype)


def _added(terms: Any, like: Any, dtype: DTypeLike) -> Any:
    """The sum of `terms`, of which there is one for each element of `like`."""
    total = dtype(0)
    if is_inexact(total) and _may_be_long(like.shape):
        return sum_of(terms, total)
    for term in terms:
        total += term
    return total


@in_cpython
def _may_be_long(shape: tuple[Any, ...]) -> Any:
    return math.prod(map(upper_bound, shape)) > SHORT and product(shape) > SHORT


def _prod(tensor: Tensor, dtype: DTypeLike) -> Any:
    total = dtype(1)
    for (value,) in _elements(tensor):
        total *= dtype(value)
    return total


def _mean(tensor: Tensor, dtype: DTypeLike) -> Any:
    if tensor.dtype.kind not in "biu":
        return _sum(tensor, dtype) / dtype(tensor.size)
    if tensor.dtype.bits < 64:
        return float(_sum(tensor, i64)) / tensor.size
    high = low = i64(0)  # Neither half's sum can overflow.
    for (value,) in _elements(tensor):
        high += i64(value >> 32) + (i32(value) < 0)
        low += i32(value)
    return (high * 2.0**32 + low) / tensor.size


def _any(tensor: Tensor, dtype: DTypeLike) -> Any:
    found = False
    for (value,) in _elements(tensor):
        found |= bool(value)
    return found


def _all(tensor: Tensor, dtype: DTypeLike) -> Any:
    holds = True
    for (value,) in _elements(tensor):
        holds &= bool(value)
    return holds


def _extreme(tensor: Tensor, greatest: bool) -> Any:
    best = _worst(tensor.dtype, greatest)
    for (element,) in _elements(tensor):
        best = (np.maximum if greatest else np.minimum)(best, _comparable(element, tensor.dtype))
    return tensor.dtype(best)


def _index_of_extreme(tensor: Tensor, greatest: bool) -> Any:
    """As in NumPy, the first NaN wins."""
    best, where, index = _worst(tensor.dtype, greatest), i64(0), i64(0)
    for (element,) in _elements(tensor):
        value = _comparable(element, tensor.dtype)
        wins = (value > best if greatest else value < best) | ((value != value) & (best == best))
        best, where, index = select(wins, value, best), select(wins, index, where), index + 1
    return where


@in_cpython
def _comparable(element: Any, dtype: DType) -> Any:
    return cast(f32, element) if dtype.is_float and dtype.bits < 32 else element


@in_cpython
def _worst(dtype: DType, greatest: bool) -> Any:
    if dtype.is_float:
        return cast(promote(dtype, f32), -math.inf if greatest else math.inf)
    return cast(dtype, dtype.min if greatest else dtype.max)


def _min(tensor: Tensor, dtype: DTypeLike) -> Any:
    return _extreme(tensor, False)


def _max(tensor: Tensor, dtype: DTypeLike) -> Any:
    return _extreme(tensor, True)


def _argmin(tensor: Tensor, dtype: DTypeLike) -> Any:
    return _index_of_extreme(tensor, False)


def _argmax(tensor: Tensor, dtype: DTypeLike) -> Any:
    return _index_of_extreme(tensor, True)


def _dot(a: Any, b: Any, dtype: DTypeLike) -> Any:
    return _added((dtype(x) * dtype(y) for x, y in _elements(a, b)), a, dtype)


def _outer_products(a: Any, b: Any, dtype: DTypeLike, steps: Any) -> Any:
    """`a @ b` for a result that fits in registers. Each element of `a` and `b` is read once."""
    sums = [dtype(0)] * (a.shape[0] * b.shape[1])
    totals = list(sums)

    def add(steps: Any) -> None:
        for k in steps:
            column, row = _slab(a.T, k), _slab(b, k)
            products = [dtype(x) * dtype(y) for x in column for y in row]
            sums[:] = [total + term for total, term in zip(sums, products, strict=True)]

    def pause() -> None:
        totals[:], sums[:] = zip(*[carried(*pair) for pair in zip(totals, sums, strict=True)], strict=True)

    # A long product takes twice the registers, so a short one gets its own code where the launch can tell.
    if len(sums) and is_inexact(dtype(0)) and at_launch(_may_be_long(b.shape[:1])):
        add(in_strips(steps, pause))
        return [total + rest for total, rest in zip(totals, sums, strict=True)]
    add(steps)
    return sums


@in_cpython
def _slab(matrix: Tensor, index: Any) -> tuple[Any, ...]:
    return tuple(read_all(at(matrix, index)))


# These run while compiling.

_EXTREMES = {"min": _min, "max": _max, "argmin": _argmin, "argmax": _argmax}
_REDUCTIONS = {"sum": _sum, "prod": _prod, "mean": _mean, "any": _any, "all": _all, **_EXTREMES}


def reduced_type(name: str, dtype: DType) -> DType:
    if name in _EXTREMES:
        if dtype.is_complex:
            raise TypeError(f"Complex numbers have no order, so there is no `{name}`. Take their `abs` first.")
        return i64 if name.startswith("arg") else dtype
    if name in ("any", "all"):
        return bool_
    if dtype.kind in "biu":
        return active().default_float if name == "mean" else u64 if dtype.kind == "u" else i64
    return promote(dtype, f32)


def reduce(tensor: Tensor, name: str, axis: Any, keepdims: bool = False) -> Any:
    tensor = as_operand(tensor)
    dtype = reduced_type(name, tensor.dtype)
    wanted = range(tensor.ndim) if axis is None else axis if isinstance(axis, tuple) else (axis,)
    reduced = sorted(views.as_axis(item, tensor.ndim) for item in wanted)
    if len(set(reduced)) < len(reduced):
        raise ValueError(f"`{name}` was given an axis twice, in {axis}.")
    kept = [item for item in range(tensor.ndim) if item not in reduced]
    if name in _EXTREMES:
        count = product(tensor.shape[item] for item in reduced)
        tensor = tensor._required(
            count > 0, Complaint("`{}` needs at least one element, but the shape is {}.", name, tensor.shape)
        )
    if not kept:
        total = call(_REDUCTIONS[name], tensor, dtype)
        return in_registers([total], dtype, (1,) * tensor.ndim) if keepdims else total
    shape = tuple(tensor.shape[item] for item in kept)
    result = materialised(
        Expression.of_coordinates(_reduce_at, dtype, shape, name, tensor.permute(*kept, *reduced), dtype)
    )
    return (
        result[tuple(None if item in reduced else slice(None) for item in range(tensor.ndim))] if keepdims else result
    )


@in_cpython
def _reduce_at(name: str, tensor: Tensor, dtype: DType, *indices: Any) -> Any:
    return call(_REDUCTIONS[name], _inside(tensor, indices), dtype)


def _inside(tensor: Tensor, indices: tuple[Any, ...]) -> Tensor:
    """The view at `indices`. They are out of bounds where the index into the expression was."""
    return tensor[(*indices, ...)]


def matmul(a: Any, b: Any) -> Any:
    a, b = as_operand(a), as_operand(b)
    shapes = [getattr(side, "shape", ()) for side in (a, b)]
    if not all(1 <= len(shape) <= 2 for shape in shapes):
        raise ValueError(
            f"In a kernel, `@` takes vectors and matrices, but the shapes are {shapes[0]} and {shapes[1]}."
        )
    left, right = a if a.ndim == 2 else a[None], b if b.ndim == 2 else b[:, None]
    (rows, depth), (other_depth, columns) = left.shape, right.shape
    agree, message = depth == other_depth, Complaint("`@` cannot multiply the shapes {} and {}.", a.shape, b.shape)
    depth = other_depth if is_static(other_depth) else depth
    left = with_shape(left._required(agree, message), (rows, depth))
    right = with_shape(right._required(agree, message), (depth, columns))
    dtype = accumulator(promote(a.dtype, b.dtype))

    result: Tensor
    if a.ndim == b.ndim == 1:
        return call(_dot, at(left, 0), at(right.T, 0), dtype)
    if fits_in_registers((rows, columns)):
        is_short = is_static(depth) and rows * columns * depth <= _MOST_PRODUCTS_UNROLLED
        steps = tuple(range(depth)) if is_short else call(range, depth)
        result = in_registers(call(_outer_products, left, right, dtype, steps), dtype, (rows, columns))
    else:
        result = materialised(Expression.of_coordinates(_dot_at, dtype, (rows, columns), left, right.T, dtype))
    return at(result, 0) if a.ndim == 1 else at(result.T, 0) if b.ndim == 1 else result


def accumulator(dtype: DType) -> DType:
    return dtype if dtype.bits >= 32 else f32 if dtype.is_float else u32 if dtype.kind == "u" else i32


@in_cpython
def _dot_at(rows: Tensor, columns: Tensor, dtype: DType, row: Int, column: Int) -> Any:
    return call(_dot, _inside(rows, (row,)), _inside(columns, (column,)), dtype)


def _define_numpy_function(name: str) -> None:
    @builtin(getattr(np, name))
    def rule(values: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
        if isinstance(values, TileValue):
            return getattr(values, name)(axis, keepdims=keepdims)
        return reduce(_expect_tensor(values, name), name, axis, keepdims)


def _expect_tensor(value: Any, name: str) -> Tensor:
    if not isinstance(operand := as_operand(value), Tensor):
        raise TypeError(f"`np.{name}` needs a tensor or a tuple, but got {describe(value)}.")
    return operand


for _name in _REDUCTIONS:
    _define_numpy_function(_name)
