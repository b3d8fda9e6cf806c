"""`softmax`, as programs for the row engine."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from gridwork.core.dtypes import DType, f32, f64
from gridwork.core.errors import also_builtin
from gridwork.core.promotion import promote
from gridwork.core.tensor.tensor import Tensor
from gridwork.lang.numbers.conversion import select
from gridwork.lang.python.compile_time import target
from gridwork.ops.builtin import operands, samples
from gridwork.ops.builtin.rows import partition, planner
from gridwork.ops.builtin.rows.programs import Builder, Program
from gridwork.ops.dispatch.declaring import op
from gridwork.runtime.device import Queue

_MOST_FOR_A_THREAD = 8


@op("gridwork.softmax", samples=samples.along_axes())
def softmax(x: Any, axis: int = -1) -> Tensor:
    """`exp(x)` over its sum along an axis, with no overflow. Integers and `f8` give `f32`."""
    source = operands.numbers("softmax", x)
    if source.dtype.is_complex:
        raise also_builtin(TypeError, f"`softmax` takes real numbers, not {source.dtype}.")
    axis = operands.one_axis("softmax", axis, source.ndim)
    dtype = source.dtype if source.dtype.is_float and source.dtype.bits > 8 else f32
    destination = operands.Destination("softmax", None, source.shape, dtype, source)
    if source.dtype.is_integer and source.dtype.bits >= 32 and "f64" in destination.queue.device.features:
        source = source.astype(f64)  # `f32` could lose their differences.
    if source.size:
        is_turned = axis == source.ndim - 1 and not source._parts and abs(source.strides[axis]) > 1
        if is_turned and source.shape[axis] > _MOST_FOR_A_THREAD and not partition.is_cpu(destination.queue):
            source = operands.dense_copy(destination.queue, source)  # Or either its loads or its stores would scatter.
        rows = (operands.as_rows(destination.queue, item, axis) for item in (source, destination.tensor))
        _on_rows(destination.queue, *partition.side_by_side(destination.queue, *rows))
    return destination.tensor


def _on_rows(queue: Queue, x: Tensor, out: Tensor) -> None:
    program, totals = _normalising(x.dtype, out.dtype, has_totals=False), []
    plan = planner.plan_for(queue, program, x, out)
    if plan.pieces > 1:  # The planner's own stages would read the row once more.
        program, totals = _normalising(x.dtype, out.dtype, has_totals=True), _tops_and_totals(queue, x)
    planner.launch(queue, program, plan, x, [out], [x, *totals])


def _tops_and_totals(queue: Queue, x: Tensor, *counts: Tensor) -> list[Tensor]:
    """Each row's greatest element, and its sum of `counts * exp(x - top)`: from those of its pieces, in one read."""
    plan, dtype = partition.in_pieces(queue, x, partition.reducing_team(queue, x)), promote(x.dtype, f32)
    build = Builder()
    values = build.read(x.dtype)
    top = build.reduce(_greater, dtype(-math.inf), dtype, values)
    weights = build.map(_weight, dtype, values, build.map(_zero_if_masked, dtype, top))
    weights = build.map(operator.mul, dtype, weights, build.read(dtype)) if counts else weights
    outs = [partition.for_pieces(queue, dtype, x, plan) for _ in range(2)]
    program = build.program(top, build.reduce(operator.add, dtype(0), dtype, weights))
    planner.launch(queue, program, plan, x, outs, [x, *counts])
    return outs if plan.pieces == 1 else _tops_and_totals(queue, *outs)


def _normalising(source: DType, result: DType, has_totals: bool) -> Program:
    """Softmax of the first operand. With `has_totals`, the other two are what `_tops_and_totals` gave."""
    build, dtype = Builder(), promote(source, f32)
    values = build.read(source)
    top = build.read(dtype, False) if has_totals else build.reduce(_greater, dtype(-math.inf), dtype, values)
    weights = build.map(_weight, dtype, values, top)
    total = build.read(dtype, False) if has_totals else build.reduce(operator.add, dtype(0), dtype, weights)
    shares = build.map(operator.mul, result, weights, build.map(_reciprocal, dtype, total))
    return build.program(shares, padding=dtype(-math.inf))


def _greater(a: Any, b: Any) -> Any:
    """A maximum in one instruction. It may drop a NaN, which then spoils the sum, or give either zero."""
    return np.fmax(a, b) if target.kind == "cuda" else select(b > a, b, a)


def _weight(value: Any, top: Any) -> Any:
    return math.exp(type(top)(value) - top)


def _zero_if_masked(top: Any) -> Any:
    """What to subtract, so that a piece that is all minus infinity weighs nothing."""
    return select(top > -math.inf, top, type(top)(0))


def _reciprocal(total: Any) -> Any:
    return 1 / total
