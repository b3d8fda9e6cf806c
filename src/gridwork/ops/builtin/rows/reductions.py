"""`sum` and its kin, each a program of one reduction."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from gridwork.core.dtypes import DType, bool_, f32, f64, i32, i64, u64
from gridwork.core.errors import also_builtin
from gridwork.core.tensor.tensor import Tensor
from gridwork.lib.scopes.combining import greatest, least
from gridwork.ops.builtin import operands, samples
from gridwork.ops.builtin.operands import Destination, working_type
from gridwork.ops.builtin.rows import planner, programs
from gridwork.ops.dispatch.declaring import op
from gridwork.runtime import recording
from gridwork.runtime.device import Queue

_FLOATS, _BOOLS = samples.along_axes(), samples.along_axes(bool)


@op("gridwork.sum", samples=_FLOATS, rtol=1e-4)
def sum(a: Any, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: bool = False) -> Any:
    """The sum, in at least 32 bits: of all elements, or along one or several axes."""
    x, result = with_sum_type("sum", a, dtype)
    return _reduce("sum", x, axis, out, keepdims, result, *adding(result))


@op("gridwork.prod", samples=_FLOATS, rtol=1e-4)
def prod(a: Any, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: bool = False) -> Any:
    """The product, in at least 32 bits."""
    x, result = with_sum_type("prod", a, dtype)
    combine = operator.and_ if result is bool_ else operator.mul
    return _reduce("prod", x, axis, out, keepdims, result, combine, working_type(result)(1))


@op("gridwork.mean", samples=_FLOATS, rtol=1e-4)
def mean(a: Any, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: bool = False) -> Any:
    """The mean: `f64` for integers, and NaN of nothing."""
    x, result = with_sum_type("mean", a, dtype)
    result = f64 if dtype is None and result.is_integer else result
    zero = working_type(result if result.kind in "fc" else f64)(0)
    return _reduce("mean", x, axis, out, keepdims, result, operator.add, zero)


@op("gridwork.min", samples=_FLOATS)
def min(a: Any, axis: Any = None, out: Any = None, keepdims: bool = False) -> Any:
    """The least, or NaN if there is one."""
    x = operands.real_numbers("min", a)
    return _reduce("min", x, axis, out, keepdims, x.dtype, least, _worst(x, wants_greatest=False))


@op("gridwork.max", samples=_FLOATS)
def max(a: Any, axis: Any = None, out: Any = None, keepdims: bool = False) -> Any:
    """The greatest, or NaN if there is one."""
    x = operands.real_numbers("max", a)
    return _reduce("max", x, axis, out, keepdims, x.dtype, greatest, _worst(x, wants_greatest=True))


@op("gridwork.argmin", samples=_FLOATS)
def argmin(a: Any, axis: Any = None, out: Any = None, *, keepdims: bool = False) -> Any:
    """The row-major index of the first that is least, or of the first NaN."""
    x = operands.real_numbers("argmin", a)
    return _reduce("argmin", x, axis, out, keepdims, i64, _is_less, _worst(x, wants_greatest=False))


@op("gridwork.argmax", samples=_FLOATS)
def argmax(a: Any, axis: Any = None, out: Any = None, *, keepdims: bool = False) -> Any:
    """The row-major index of the first that is greatest, or of the first NaN."""
    x = operands.real_numbers("argmax", a)
    return _reduce("argmax", x, axis, out, keepdims, i64, _is_greater, _worst(x, wants_greatest=True))


@op("gridwork.any", samples=_BOOLS)
def any(a: Any, axis: Any = None, out: Any = None, keepdims: bool = False) -> Any:
    """Whether any is true."""
    return _reduce("any", operands.numbers("any", a), axis, out, keepdims, bool_, operator.or_, bool_(False))


@op("gridwork.all", samples=_BOOLS)
def all(a: Any, axis: Any = None, out: Any = None, keepdims: bool = False) -> Any:
    """Whether each is true."""
    return _reduce("all", operands.numbers("all", a), axis, out, keepdims, bool_, operator.and_, bool_(True))


def with_sum_type(name: str, a: Any, dtype: Any) -> tuple[Tensor, DType]:
    """NumPy's type for a sum; but `f32` for `f8`, which is only for storage."""
    x = operands.numbers(name, a)
    own = x.dtype
    if dtype is None:
        return x, u64 if own.kind == "u" else i64 if own.kind in "bi" else f32 if own.bits == 8 else own
    wanted = operands.number_type(dtype)
    if own.is_complex and not wanted.is_complex:
        raise also_builtin(TypeError, f"The `{name}` of {own} cannot be worked out in {wanted}.")
    return x, wanted


def adding(dtype: DType) -> tuple[Any, Any]:
    return operator.or_ if dtype is bool_ else operator.add, working_type(dtype)(0)


def _worst(x: Tensor, wants_greatest: bool) -> Any:
    dtype = i32 if x.dtype is bool_ else working_type(x.dtype)
    return operands.extreme(dtype, not wants_greatest)


def _is_less(a: Any, b: Any) -> bool:
    """`a < b`; but as in NumPy, a NaN beats any number."""
    return (a < b) | ((a != a) & (b == b))


def _is_greater(a: Any, b: Any) -> bool:
    return (a > b) | ((a != a) & (b == b))


def _reduce(name: str, x: Tensor, axis: Any, out: Any, keepdims: bool, dtype: DType, combine: Any, start: Any) -> Any:
    axes = sorted(operands.some_axes(name, axis, x.ndim))
    count, kept = math.prod(x.shape[item] for item in axes), [item for item in range(x.ndim) if item not in axes]
    if not count and name.endswith(("min", "max")):
        raise also_builtin(ValueError, f"`{name}` needs at least one element, but the shape is {x.shape}.")
    shape = [1 if item in axes else extent for item, extent in enumerate(x.shape) if keepdims or item in kept]
    divisor = start.real.dtype.type(count) if name == "mean" else None
    if recorder := recording.recorder():
        if out is not None:
            operands.checked_out(name, out, shape, dtype)
        return recorder.reduce(name, x, axes, (tuple(shape), dtype), out, combine, start, divisor)
    destination = Destination(name, out, shape, dtype, x)
    reduce_into(name, x, axes, destination.tensor, combine, start, divisor, destination.queue)
    return destination.result()


def reduce_into(
    name: str,
    x: Tensor,
    along: Sequence[int],
    out: Tensor,
    combine: Callable[..., Any],
    start: Any,
    divisor: Any,
    queue: Queue | None = None,
) -> Tensor:
    """Reduce `x` into `out`, which is dense. `start` is the identity of `combine`, in the type to work in."""
    if out.size:
        queue, axes = queue or out._storage.queue, [axis % x.ndim for axis in along]
        results = out.reshape(tuple(1 if axis in axes else extent for axis, extent in enumerate(x.shape)))
        if name.startswith("arg"):
            planner.search(queue, combine, start, x, axes, results)
        else:
            program = programs.reduction(x.dtype, combine, start, out.dtype, divisor is not None)
            planner.run(queue, program, x.shape, axes, [results], [x] if divisor is None else [x, divisor])
    return out
