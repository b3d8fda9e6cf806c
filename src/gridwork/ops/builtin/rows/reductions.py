"""`sum` and its kin. A row that is cut into pieces is reduced again, so the bits repeat from run to run."""

from __future__ import annotations

import builtins
import math
import operator
from typing import Any

from gridwork.core.dtypes import DType, bool_, f32, f64, i32, i64, u32, u64
from gridwork.core.errors import also_builtin
from gridwork.core.promotion import promote
from gridwork.core.tensor.tensor import Tensor
from gridwork.lib.scopes.combining import greatest, least
from gridwork.ops.builtin import operands, samples
from gridwork.ops.builtin.copy import transfers
from gridwork.ops.builtin.operands import Destination
from gridwork.ops.builtin.rows import partition, reducing
from gridwork.ops.dispatch.declaring import op
from gridwork.runtime import recording
from gridwork.runtime.device import Queue

_combine_pieces, _find_in_pieces = map(partition.unchecked, (reducing.combine_pieces, reducing.find_in_pieces))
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
    return _reduce("argmin", x, axis, out, keepdims, i64, reducing.is_less, _worst(x, wants_greatest=False))


@op("gridwork.argmax", samples=_FLOATS)
def argmax(a: Any, axis: Any = None, out: Any = None, *, keepdims: bool = False) -> Any:
    """The row-major index of the first that is greatest, or of the first NaN."""
    x = operands.real_numbers("argmax", a)
    return _reduce("argmax", x, axis, out, keepdims, i64, reducing.is_greater, _worst(x, wants_greatest=True))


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


def working_type(dtype: DType) -> DType:
    if dtype is bool_ or dtype.bits >= 32:
        return dtype
    return promote(dtype, f32 if dtype.is_float else i32 if dtype.kind == "i" else u32)


def adding(dtype: DType) -> tuple[Any, Any]:
    return operator.or_ if dtype is bool_ else operator.add, working_type(dtype)(0)


def _worst(x: Tensor, wants_greatest: bool) -> Any:
    dtype = i32 if x.dtype is bool_ else working_type(x.dtype)
    return operands.extreme(dtype, not wants_greatest)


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
    name: str, x: Tensor, along: Any, out: Tensor, combine: Any, start: Any, divisor: Any, queue: Any = None
) -> Tensor:
    """`out` is dense."""
    if out.size:
        queue, axes = queue or out._storage.queue, [axis % x.ndim for axis in along]
        kept, is_search = [axis for axis in range(x.ndim) if axis not in axes], name.startswith("arg")
        if not is_search and not x._parts:  # Any order will do, so take the memory's.
            axes.sort(key=lambda item: -abs(x.strides[item]))
        cut = _cut(x, kept)
        rows = operands.merged(queue, x, kept[:cut], kept[cut:], axes)
        rows, results = partition.side_by_side(rows, out.reshape(*rows.shape[:2], 1))
        if is_search:
            _find(queue, combine, start, rows, None, results)
        else:
            _combine(queue, combine, start, rows, results, divisor)
    return out


def _cut(x: Tensor, kept: list[int]) -> int:
    """Where the axes that are kept must be cut in two, for the second part to have one stride."""
    if x._parts:
        return 0
    return builtins.min(cut for cut in range(len(kept) + 1) if operands.common_stride(x, kept[cut:]) is not None)


def for_pieces(queue: Queue, dtype: Any, x: Tensor, plan: partition.Plan) -> Tensor:
    """Memory for one number from each piece, in the order in which it is written."""
    (outer, inner, _), dtype = x.shape, operands.number_type(dtype)
    if plan.team.lanes == 1:
        return transfers.allocate(queue, dtype, (outer, plan.pieces, inner)).permute(0, 2, 1)
    return transfers.allocate(queue, dtype, (outer, inner, plan.pieces))


def totals_of_pieces(queue: Queue, combine: Any, start: Any, x: Tensor, plan: partition.Plan) -> Tensor:
    totals = for_pieces(queue, start.dtype, x, plan)
    partition.launch(_combine_pieces, queue, *plan.sizes, plan.team, combine, start, x, totals, plan.length, None)
    return totals


def _combine(queue: Queue, combine: Any, start: Any, x: Tensor, out: Tensor, divisor: Any) -> None:
    while (plan := partition.in_pieces(queue, x, partition.team_for(queue, x))).pieces > 1:
        x = totals_of_pieces(queue, combine, start, x, plan)
    partition.launch(_combine_pieces, queue, *plan.sizes, plan.team, combine, start, x, out, plan.length, divisor)


def _find(queue: Queue, beats: Any, worst: Any, x: Tensor, known: Tensor | None, out: Tensor) -> None:
    plan = partition.in_pieces(queue, x, partition.team_for(queue, x))
    best, places = (for_pieces(queue, kind, x, plan) for kind in (worst.dtype, i64)) if plan.pieces > 1 else (None, out)
    partition.launch(_find_in_pieces, queue, *plan.sizes, plan.team, beats, worst, x, known, places, best, plan.length)
    if best is not None:
        _find(queue, beats, worst, best, places, out)
