"""Sums of a function of each element, with no temporary: `var`, `std`, `count_nonzero` and `vecdot`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import gridwork.ops as ops
from gridwork.core.dtypes import DType, i64
from gridwork.core.errors import also_builtin
from gridwork.core.tensor.tensor import Tensor
from gridwork.ops.builtin import operands
from gridwork.ops.builtin.copy import transfers
from gridwork.ops.builtin.creation.datatypes import default_float
from gridwork.ops.builtin.elementwise import arithmetic
from gridwork.ops.builtin.rows import planner, reductions
from gridwork.ops.builtin.rows.programs import Builder
from gridwork.ops.builtin.samples import sampled_op
from gridwork.runtime import recording


def sum_of(
    function: Callable[..., Any], tensors: Sequence[Tensor], axes: Sequence[int], dtype: DType, keepdims: bool = False
) -> Tensor:
    """The sum of `function`, which gives `dtype`'s working type, of the broadcast tensors' elements."""
    shape = operands.broadcast_shape([x.shape for x in tensors])
    if recording.recorder():  # It fuses these with each other, and with their neighbours.
        return ops.sum(arithmetic.apply(function, tuple(tensors)), tuple(axes), dtype, keepdims=keepdims)
    queue, build = arithmetic.queue_for(list(tensors)), Builder()
    out = transfers.allocate(queue, dtype, tuple(1 if axis in axes else n for axis, n in enumerate(shape)))
    given = [x._broadcast(out.shape if x.shape == out.shape else shape, "") for x in tensors]
    terms = build.map(function, operands.working_type(dtype), *(build.read(x.dtype, x.shape == shape) for x in given))
    if out.size:
        planner.run(
            queue, build.program(build.reduce(*reductions.adding(dtype), dtype, terms)), shape, axes, [out], given
        )
    return out if keepdims else out.squeeze(tuple(axes))


def _squared_distance(value: Any, centre: Any) -> Any:
    step = type(centre)(value) - centre
    return step.real * step.real + step.imag * step.imag if centre.dtype.is_complex else step * step


@functools.cache
def _finish(dtype: DType, takes_root: bool) -> Callable[[Any, Any], Any]:
    return lambda total, count: dtype(math.sqrt(total / count) if takes_root else total / count)


def _spread(name: str, a: Any, axis: Any, dtype: Any, out: Any, ddof: Any, keepdims: bool, correction: Any) -> Any:
    x, result = reductions.with_sum_type(name, a, dtype)
    if correction is not None and ddof:
        raise also_builtin(ValueError, f"`{name}` takes `ddof` or `correction`, but not both.")
    wide = default_float(arithmetic.queue_for([x]).device)
    working = operands.working_type(result) if result.kind in "fc" else wide
    axes = operands.some_axes(name, axis, x.ndim)
    length, kind = (
        math.prod(x.shape[item] for item in axes),
        wide if dtype is None and result.is_integer else result.real,
    )
    count, finish = max(length - float(ddof if correction is None else correction), 0.0), _finish(kind, name == "std")
    if recording.recorder() or not x.size:
        centre = ops.mean(x, tuple(axes), working, keepdims=True)
        total = sum_of(_squared_distance, (x, centre), axes, working.real, keepdims)
        return operands.delivered(name, arithmetic.apply(finish, (total, count)), out)
    queue, build, real = arithmetic.queue_for([x]), Builder(), working.real
    values, by_length, by_count = build.read(x.dtype), build.read(None, False), build.read(None, False)
    squares = build.map(
        _squared_distance, real, values, build.reduce(*reductions.adding(working), working, values, by_length)
    )
    program = build.program(build.map(finish, kind, build.reduce(*reductions.adding(real), real, squares), by_count))
    spread = transfers.allocate(queue, kind, tuple(1 if axis in axes else n for axis, n in enumerate(x.shape)))
    planner.run(queue, program, x.shape, axes, [spread], [x, real(length), real(count)])
    return operands.delivered(name, spread if keepdims else spread.squeeze(tuple(axes)), out)


@sampled_op(lambda x: (x, 1), rtol=1e-4)
def var(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    ddof: float = 0,
    keepdims: bool = False,
    *,
    correction: float | None = None,
) -> Any:
    """The sum of squared distances from the mean, over their count less `ddof`, whose other name is `correction`."""
    return _spread("var", a, axis, dtype, out, ddof, keepdims, correction)


@sampled_op(lambda x: (x, 1), rtol=1e-4)
def std(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    ddof: float = 0,
    keepdims: bool = False,
    *,
    correction: float | None = None,
) -> Any:
    """The square root of `var`."""
    return _spread("std", a, axis, dtype, out, ddof, keepdims, correction)


def _one_if_nonzero(value: Any) -> Any:
    return i64(value != 0)


@sampled_op(lambda x: (x > 0, 1))
def count_nonzero(a: Any, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    """How many elements are not zero: of all, or along one or several axes."""
    x = operands.numbers("count_nonzero", a)
    return sum_of(_one_if_nonzero, [x], operands.some_axes("count_nonzero", axis, x.ndim), i64, keepdims)


@functools.cache
def _conjugate_product(dtype: DType) -> Callable[[Any, Any], Any]:
    return lambda a, b: dtype((dtype(a).conjugate() if dtype.is_complex else dtype(a)) * dtype(b))


@sampled_op(lambda x: (x, x[0]), rtol=1e-4)
def vecdot(x1: Any, x2: Any, /, *, axis: int = -1) -> Tensor:
    """The sum of `conjugate(x1) * x2` along an axis. The other axes broadcast."""
    a, b = (ops.moveaxis(operands.numbers("vecdot", x), operands.integer("`axis`", axis), -1) for x in (x1, x2))
    if a.shape[-1] != b.shape[-1]:
        raise also_builtin(ValueError, f"`vecdot` needs vectors of one length, not {a.shape[-1]} and {b.shape[-1]}.")
    dtype = ops.result_type(a, b)
    return sum_of(_conjugate_product(operands.working_type(dtype)), (a, b), [max(a.ndim, b.ndim) - 1], dtype)
