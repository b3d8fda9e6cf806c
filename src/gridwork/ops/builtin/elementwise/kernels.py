"""The kernels behind the host's elementwise work: `out = function(*operands)`.

An operand is a number, or a tensor that has been broadcast to the shape of `out`. With several `outs`,
the function gives a tuple.
"""

import operator
from typing import Any, NamedTuple

import numpy as np

from gridwork.core.dtypes import f32, i64, u64
from gridwork.core.promotion import mixes_signs
from gridwork.core.target import WARP_SIZE
from gridwork.core.tensor.annotations import CompiledIn
from gridwork.core.tensor.tensor import Tensor
from gridwork.frontend.evaluate.calls import call
from gridwork.frontend.registry import in_cpython
from gridwork.frontend.values import type_of
from gridwork.lang.math.dispatch import require
from gridwork.lang.math.integers import mulhi
from gridwork.lang.python.ranges import unroll
from gridwork.lang.tensors.access import read_all, write_all
from gridwork.lang.threads.indices import block_dim, block_idx, global_idx, thread_idx

ELEMENTS_PER_CPU_BLOCK = 1 << 14
_ARITHMETIC = (operator.add, operator.sub, operator.mul, operator.pow, np.add, np.subtract, np.multiply, np.power)
WRAPPING = (*_ARITHMETIC, operator.and_, operator.or_, operator.xor, np.bitwise_and, np.bitwise_or, np.bitwise_xor)


@in_cpython
def evaluate(function: Any, *numbers: Any) -> Any:
    """`function(*numbers)`, but a `u64` and a signed integer do not wrap to below zero, as in NumPy they never do."""
    result = call(function, *numbers)
    if function in _ARITHMETIC and mixes_signs(*map(type_of, numbers)):
        rough = call(function, *(call(f32, number) for number in numbers))
        message = "A u64 and a signed integer gave a negative result. Convert one with `.astype(...)`"
        require((rough > 0) | ((rough == 0) & (result <= i64.max)), OverflowError, message)
    return result


class Divisor(NamedTuple):
    """An extent, and the multiplication that divides any index by it. Division itself is slow on a GPU."""

    extent: Any
    multiplier: Any
    shift: Any


def coordinates(index: Any, inner_axes: tuple[Divisor, ...]) -> tuple[Any, ...]:
    inner: tuple[Any, ...] = ()
    for axis in inner_axes[::-1]:
        quotient = i64(mulhi(u64(index) << 1, axis.multiplier) >> axis.shift)
        inner = (index - quotient * axis.extent, *inner)
        index = quotient
    return (index, *inner)


class Runs(NamedTuple):
    """How many neighbours a thread takes, and whether the tensors of rank 1 are aligned for that many."""

    width: CompiledIn
    aligned: CompiledIn


def in_runs(function: Any, runs: Any, size: Any, inner_axes: Any, outs: Any, *operands: Any) -> None:
    """For GPUs. A tensor of rank 1 is dense, and so needs no coordinates."""
    width = runs.width
    start = global_idx.x * width
    if width > 1 and start + width <= size:
        # The dense ones come first, so that their loads are under way while the others' coordinates are worked out.
        columns = [_dense_run(item, start, runs) if _rank(item) == 1 else (item,) * width for item in operands]
        for place, item in enumerate(operands):
            if _rank(item) > 1:
                columns[place] = _strided_run(item, start, width, inner_axes)
        results = [each(evaluate(function, *row)) for row in zip(*columns, strict=True)]
        for place, target in enumerate(outs):
            write_all(target[start : start + width].reshape(width), [found[place] for found in results], runs.aligned)
    else:
        for index in unroll(range(start, min(start + width, size)), by=1):
            values = [item[_place(item, index, inner_axes)] if _rank(item) else item for item in operands]
            for target, result in zip(outs, each(evaluate(function, *values)), strict=True):
                target[_place(target, index, inner_axes)] = result


def one_by_one(function: Any, items: CompiledIn, size: Any, inner_axes: Any, outs: Any, *operands: Any) -> None:
    """For a GPU's results that are not dense. A thread starts the loads of all its `items` before it stores one."""
    indices = tuple([(block_idx.x * items + k) * block_dim.x + thread_idx.x for k in range(items)])

    def read(item: Any, index: Any) -> Any:
        return item if not _rank(item) else item[_place(item, index, inner_axes)] if index < size else item.dtype(0)

    for index, values in zip(indices, tuple([tuple([read(x, i) for x in operands]) for i in indices]), strict=True):
        if index < size:
            for target, result in zip(outs, each(evaluate(function, *values)), strict=True):
                target[_place(target, index, inner_axes)] = result


def each(one_or_more: Any) -> Any:
    return one_or_more if isinstance(one_or_more, tuple) else (one_or_more,)


def _rank(operand: Any) -> int:
    return operand.ndim if isinstance(operand, Tensor) else 0


def _place(tensor: Any, index: Any, inner_axes: Any) -> Any:
    return index if tensor.ndim == 1 else coordinates(index, inner_axes)


def _dense_run(tensor: Any, start: Any, runs: Any) -> Any:
    return read_all(tensor[start : start + runs.width].reshape(runs.width), runs.aligned)


def _strided_run(tensor: Any, start: Any, width: int, inner_axes: Any) -> Any:
    *outer, column = coordinates(start, inner_axes)
    if column + width <= tensor.shape[-1]:
        return read_all(tensor[tuple(outer)][column : column + width].reshape(width))
    if width <= tensor.shape[-1]:  # It ends in the next row.
        left = tensor.shape[-1] - column
        row, following = tensor[tuple(outer)], tensor[coordinates(start + left, inner_axes)[:-1]]
        return [row[column + k] if k < left else following[k - left] for k in unroll(range(width))]
    return [tensor[coordinates(start + k, inner_axes)] for k in unroll(range(width))]


def in_rows(function: Any, inner_axes: Any, outs: Any, *operands: Any) -> None:
    """For CPUs. Each block is one warp that goes along rows. A tensor that lacks the last axis is constant along it."""
    start, out = block_idx.x * ELEMENTS_PER_CPU_BLOCK, outs[0]
    end = min(start + ELEMENTS_PER_CPU_BLOCK, out.size)
    while start < end:
        *outer, first = coordinates(start, inner_axes)
        count = min(out.shape[-1] - first, end - start)
        rows = tuple([target[tuple(outer)] for target in outs])
        sources = [item[tuple(outer)] if isinstance(item, Tensor) else item for item in operands]
        for base in range(first, first + count, WARP_SIZE):
            column = base + thread_idx.x
            if column < first + count:
                results = evaluate(function, *[item[column] if isinstance(item, Tensor) else item for item in sources])
                for row, result in zip(rows, each(results), strict=True):
                    row[column] = result
        start += count
