"""New small tensors: `np.array`, `np.zeros`, `np.eye` and their kin."""

from __future__ import annotations

import functools
import itertools
import math
from typing import Any

import numpy as np

from gridwork.core.aliases import DTypeLike, Int, Number, ShapeLike
from gridwork.core.dtypes import ALL, DType, i64
from gridwork.core.layout.layout import as_shape
from gridwork.core.layout.symbolic import as_index, known
from gridwork.core.structs import StructType, as_dtype
from gridwork.core.tensor.storage import Complaint
from gridwork.core.tensor.tensor import Tensor
from gridwork.frontend.evaluate.calls import call
from gridwork.frontend.registry import builtin, in_cpython
from gridwork.frontend.session import active
from gridwork.frontend.values import Scalar, type_of
from gridwork.lang.numbers.conversion import cast, expect_real, select
from gridwork.lang.tensors.access import read_all
from gridwork.lang.tensors.assignment import array
from gridwork.lang.tensors.overlap import at_launch
from gridwork.lang.tensors.values import in_registers
from gridwork.lang.vectors.operands import as_tensor, defines, expect_small, small


def _static_shape(shape: ShapeLike, what: str) -> tuple[int, ...]:
    extents = as_shape(tuple(map(at_launch, as_shape(shape))))
    expect_small(extents, what)
    return extents


def _element_type(dtype: DTypeLike | None, default: DType, what: str) -> DType:
    chosen = default if dtype is None else as_dtype(dtype)
    if isinstance(chosen, StructType):
        raise TypeError(f"{what} makes a tensor of numbers, not of {chosen}. Use `gw.local`.")
    return chosen


@defines(np.array, np.copy)
@in_cpython
def _array(object: Any, dtype: DTypeLike | None = None) -> Tensor:
    return array(small(object, "`np.array`") if isinstance(object, Tensor) else object, dtype)


@defines(np.asarray)
@in_cpython
def _asarray(a: Any, dtype: DTypeLike | None = None) -> Tensor:
    if not isinstance(a, Tensor):
        return _array(a, dtype)
    return a if dtype is None or as_dtype(dtype) is a.dtype else a.astype(dtype)


def _filled(shape: ShapeLike, value: Any, dtype: DTypeLike | None, default: DType | None, what: str) -> Tensor:
    shape, source = _static_shape(shape, what), small(value, what)
    chosen = _element_type(dtype, default or source.dtype, what)
    if not isinstance(value, Tensor):
        source = array(value, chosen)  # So that a Python number is rounded once.
    message = Complaint("A tensor of shape {} cannot fill one of shape {}.", source.shape, shape)
    return in_registers(read_all(source._broadcast(shape, message)), chosen, shape)


@defines(np.full)
@in_cpython
def _full(shape: ShapeLike, fill_value: Any, dtype: DTypeLike | None = None) -> Tensor:
    return _filled(shape, fill_value, dtype, None, "`np.full`")


@defines(np.full_like)
@in_cpython
def _full_like(a: Any, fill_value: Any, dtype: DTypeLike | None = None) -> Tensor:
    like = as_tensor(a, "`np.full_like`")
    return _filled(like.shape, fill_value, dtype, like.dtype, "`np.full_like`")


def _define_constant(name: str, value: int) -> None:
    @defines(getattr(np, name))
    @in_cpython
    def of_shape(shape: ShapeLike, dtype: DTypeLike | None = None) -> Tensor:
        return _filled(shape, value, dtype, active().default_float, f"`np.{name}`")

    @defines(getattr(np, f"{name}_like"))
    @in_cpython
    def like(a: Any, dtype: DTypeLike | None = None) -> Tensor:
        model = as_tensor(a, f"`np.{name}_like`")
        return _filled(model.shape, value, dtype, model.dtype, f"`np.{name}_like`")


@defines(np.eye)
@in_cpython
def _eye(N: Int, M: Int | None = None, k: Int = 0, dtype: DTypeLike | None = None) -> Tensor:
    rows, columns = _static_shape((N, N if M is None else M), "`np.eye`")
    ones = [column - row == as_index(k) for row in range(rows) for column in range(columns)]
    return in_registers(ones, _element_type(dtype, active().default_float, "`np.eye`"), (rows, columns))


@defines(np.identity)
@in_cpython
def _identity(n: Int, dtype: DTypeLike | None = None) -> Tensor:
    return _eye(n, dtype=dtype)


@defines(np.arange)
@in_cpython
def _arange(start: Number, stop: Number | None = None, step: Number = 1, dtype: DTypeLike | None = None) -> Tensor:
    given = (0, start, step) if stop is None else (start, stop, step)
    is_integer = all(type_of(expect_real(number, "`np.arange`")).dtype.kind in "biu" for number in given)
    start, stop, step = (known(at_launch(number)) for number in given)
    if any(isinstance(number, Scalar) for number in (start, stop, step)):
        raise ValueError(
            "`np.arange` needs bounds that are known while compiling, since they decide its length. Add the start "
            "afterwards, as in `i + np.arange(3)`, or loop over a `range`."
        )
    if step == 0 or not math.isfinite((stop - start) / step):
        raise ValueError("`np.arange` needs finite bounds, and a step that is not zero.")
    count = -((start - stop) // step) if is_integer else math.ceil((stop - start) / step)
    shape = _static_shape(max(count, 0), "`np.arange`")
    chosen = _element_type(dtype, i64 if is_integer else active().default_float, "`np.arange`")
    return in_registers([start + index * step for index in range(shape[0])], chosen, shape)


@defines(np.linspace)
@in_cpython
def _linspace(start: Number, stop: Number, num: Int = 50, endpoint: bool = True) -> Tensor:
    (count,) = _static_shape(num, "`np.linspace`")
    start, stop = (expect_real(number, "`np.linspace`") * 1.0 for number in (start, stop))
    step = (stop - start) / select(endpoint, max(count - 1, 1), max(count, 1))
    return array([select(endpoint & (0 < index == count - 1), stop, start + index * step) for index in range(count)])


@defines(np.ndindex)
def _ndindex(*shape: Any) -> Any:
    extents = shape[0] if len(shape) == 1 and isinstance(shape[0], tuple) else shape
    return itertools.product(*[range(extent) for extent in extents])


def _convert(dtype: DType, value: Any = 0) -> Any:
    """`np.float32(x)`, which takes a list too."""
    return call(np.asarray, value, dtype) if isinstance(value, Tensor | tuple | list) else cast(dtype, value)


for _name, _value in (("zeros", 0), ("empty", 0), ("ones", 1)):
    _define_constant(_name, _value)
for _dtype in ALL:
    if hasattr(np, _dtype.numpy_name):
        builtin(getattr(np, _dtype.numpy_name))(functools.partial(_convert, _dtype))
