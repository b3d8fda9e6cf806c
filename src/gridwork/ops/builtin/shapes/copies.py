"""Ops that join, repeat and shift arrays, each by assigning views."""

from __future__ import annotations

import itertools
import math
from typing import Any

import gridwork.ops as ops
from gridwork.core.dtypes import bool_, i64
from gridwork.core.errors import also_builtin
from gridwork.core.tensor.tensor import Tensor
from gridwork.jit.arguments import current_value
from gridwork.ops.builtin import operands
from gridwork.ops.builtin.copy import transfers
from gridwork.ops.builtin.creation.ramps import ramp
from gridwork.ops.builtin.elementwise import arithmetic
from gridwork.ops.builtin.operands import cut, replaced
from gridwork.ops.builtin.samples import sampled_op
from gridwork.ops.dispatch.choice import Operand, Option


def _several(name: str, arrays: Any) -> list[Tensor]:
    tensors = list(map(transfers.from_host_data, ops.unstack(arrays) if hasattr(arrays, "shape") else arrays))
    if not tensors:
        raise also_builtin(ValueError, f"`{name}` needs at least one array.")
    return tensors


@sampled_op(lambda x: ((x, x), 1))
def concat(arrays: Any, /, axis: int | None = 0, out: Any = None, *, dtype: Any = None) -> Any:
    """The arrays one after another along an axis; with `axis=None`, all of their elements."""
    tensors = [ops.ravel(x) if axis is None else x for x in _several("concat", arrays)]
    first, types = tensors[0], dict.fromkeys(x.dtype for x in tensors)
    axis = operands.one_axis("concat", axis or 0, first.ndim)
    for x in tensors:
        if x.ndim != first.ndim or replaced(x.shape, axis, 0) != replaced(first.shape, axis, 0):
            raise also_builtin(ValueError, f"Shapes {first.shape} and {x.shape} cannot be joined along axis {axis}.")
    dtype = first.dtype if dtype is None and len(types) == 1 else ops.result_type(*([dtype] if dtype else types))
    ends = [0, *itertools.accumulate(x.shape[axis] for x in tensors)]
    result = transfers.allocate(arithmetic.queue_for(tensors), dtype, replaced(first.shape, axis, ends[-1]))
    for x, (start, stop) in zip(tensors, itertools.pairwise(ends), strict=True):
        cut(result, axis, start, stop).fill(x)
    return operands.delivered("concat", result, out)


@sampled_op(lambda x: ((x, x), 1))
def stack(arrays: Any, axis: int = 0, out: Any = None, *, dtype: Any = None) -> Any:
    """The arrays, which have one shape, side by side along a new axis."""
    tensors = _several("stack", arrays)
    if (other := next((x.shape for x in tensors if x.shape != tensors[0].shape), None)) is not None:
        raise also_builtin(ValueError, f"`stack` needs one shape, but got {tensors[0].shape} and {other}.")
    axis = operands.one_axis("stack", axis, tensors[0].ndim + 1)
    joined = concat([x[(*[slice(None)] * axis, None)] for x in tensors], axis, dtype=dtype)
    return operands.delivered("stack", joined, out)


def _dense(x: Tensor, spread: Any, shape: Any) -> Tensor:
    """A copy of `x` broadcast to `spread`, in a new shape."""
    return operands.dense_copy(arithmetic.queue_for([x]), x._broadcast(tuple(spread), "")).reshape(tuple(shape))


@sampled_op(lambda x: (x, (2, 3)))
def tile(A: Any, reps: Option) -> Tensor:
    """The whole array, repeated `reps[i]` times along each axis."""
    x, counts = transfers.from_host_data(A), operands.shape(reps)
    x, counts = x[(*[None] * (len(counts) - x.ndim), ...)], (1,) * (x.ndim - len(counts)) + counts
    pairs = list(zip(counts, x.shape, strict=True))
    return _dense(x[(*[None, slice(None)] * x.ndim, ...)], itertools.chain(*pairs), map(math.prod, pairs))


@sampled_op(lambda x: (x, 3, 1))
def repeat(a: Any, repeats: Option, axis: int | None = None) -> Tensor:
    """Each element along an axis, repeated. With an array of counts it waits, to learn the result's length."""
    x, axis = operands.along("repeat", transfers.from_host_data(a), axis)
    counts, n = repeats if type(repeats) is int else operands.indices(repeats), x.shape[axis]
    if isinstance(counts, Tensor) and counts.shape not in ((), (1,), (n,)):
        raise also_builtin(ValueError, f"`repeat` needs 1 or {n} counts, but their shape is {counts.shape}.")
    if isinstance(counts, Tensor) and counts.size == 1:
        counts = int(counts.item())
    if counts < 0 if isinstance(counts, int) else ops.any((counts := operands.beside(x, counts)) < 0):
        raise also_builtin(ValueError, "`repeat` cannot repeat an element a negative number of times.")
    if isinstance(counts, int):
        spread = x[(*[slice(None)] * (axis + 1), None)]
        return _dense(spread, replaced(spread.shape, axis + 1, counts), replaced(x.shape, axis, n * counts))
    ends = ops.cumsum(counts, dtype=i64)
    places = ramp(arithmetic.queue_for([ends]), i64, int(ends[-1]) if n else 0)
    return ops.take(x, ops.searchsorted(ends, places, "right"), axis)


@sampled_op(lambda x: (x, 3, 1))
def roll(a: Any, shift: Option, axis: Any = None) -> Tensor:
    """A copy whose elements are `shift` places further along `axis`. Those that pass the end come round."""
    x = transfers.from_host_data(a)
    if axis is None:
        return roll(ops.ravel(x), shift, 0).reshape(x.shape)
    shifts, axes, totals = operands.integers("A shift", shift), operands.integers("An axis", axis), [0] * x.ndim
    (count,) = operands.broadcast_shape([(len(shifts),), (len(axes),)])
    for step, item in zip((shifts * count)[:count], axes * count, strict=False):
        totals[operands.one_axis("roll", item, x.ndim)] += step
    result = transfers.allocate(arithmetic.queue_for([x]), x.dtype, x.shape)
    moves = [(result, x)]
    for item, (total, n) in enumerate(zip(totals, x.shape, strict=True)):
        if k := total % max(n, 1):
            halves = ((k, None), (0, -k)), ((0, k), (-k, None))
            moves = [(cut(to, item, *there), cut(of, item, *here)) for to, of in moves for there, here in halves]
    for target, source in moves:
        target.fill(source)
    return result


def _as_edge(item: Any, x: Tensor, axis: int) -> Tensor:
    """An array to join to `x`. One number stands for a whole slice."""
    if type(number := current_value(item)) in (int, float):
        item = ops.full((), item, ops.result_type(x, number), device=x.ctx if x._storage.queue else None)
    edge = operands.numbers("diff", operands.as_given(item))
    return edge if edge.ndim else edge._broadcast(replaced(x.shape, axis, 1), "")


@sampled_op(lambda x: (x,))
def diff(a: Any, n: int = 1, axis: int = -1, prepend: Operand = None, append: Operand = None) -> Tensor:
    """Each element less the one before it along an axis, `n` times over, after `prepend` and `append` are joined on."""
    x = operands.numbers("diff", a)
    axis, (n,) = operands.one_axis("diff", axis, x.ndim), operands.shape(n)
    if n and (prepend is not None or append is not None):
        given = [item for item in (prepend, x, append) if item is not None]
        x = concat([_as_edge(item, x, axis) for item in given], axis)
    for _ in range(min(n, x.shape[axis])):
        x = (ops.not_equal if x.dtype is bool_ else ops.subtract)(cut(x, axis, 1, None), cut(x, axis, 0, -1))
    return x
