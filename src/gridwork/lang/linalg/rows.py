"""A matrix as rows of a kernel's numbers, all `f32` or all `f64`. CPython's loops over them leave straight code."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from gridwork.core.aliases import Bool, Number
from gridwork.core.dtypes import DType
from gridwork.core.tensor.tensor import Tensor
from gridwork.frontend.evaluate.calls import call
from gridwork.lang.math.basic import fused, magnitude
from gridwork.lang.math.floats import bits_of, format_of, power_of_two
from gridwork.lang.numbers.conversion import cast, select
from gridwork.lang.tensors.values import in_registers
from gridwork.lang.vectors.operands import numbers_of
from gridwork.lang.vectors.sorting import comparisons

IN_CPYTHON = True  # Kernels have CPython run this module's code, and do not compile it.

Row: TypeAlias = Sequence[Number]
Rows: TypeAlias = Sequence[Row]


def rows_of(matrix: Tensor) -> Rows:
    return tuple(tuple(cast(matrix.dtype, number) for number in row) for row in numbers_of(matrix))


def matrix_of(rows: Rows, dtype: DType) -> Tensor:
    return in_registers([number for row in rows for number in row], dtype, (len(rows), len(rows[0])))


def of_columns(columns: Rows, dtype: DType) -> Tensor:
    """Row-major, like any other result, so that the two can meet in a variable with static strides."""
    return matrix_of(list(zip(*columns, strict=True)), dtype)


def identity(count: int, dtype: DType) -> Rows:
    return tuple(tuple(cast(dtype, row == column) for column in range(count)) for row in range(count))


def dot(xs: Row, ys: Row) -> Number:
    total = xs[0] * ys[0]
    for x, y in zip(xs[1:], ys[1:], strict=True):
        total = fused(x, y, total)
    return total


def less_products(total: Number, xs: Row, ys: Row) -> Number:
    for x, y in zip(xs, ys, strict=True):
        total = fused(-x, y, total)
    return total


def swapped_if(condition: Bool, first: Row, second: Row) -> tuple[list[Number], list[Number]]:
    pairs = list(zip(first, second, strict=True))
    return [select(condition, y, x) for x, y in pairs], [select(condition, x, y) for x, y in pairs]


def sorted_by_first(rows: Rows, falling: bool) -> Rows:
    ordered = list(rows)
    for low, high in comparisons(len(ordered)):
        first, second = ordered[low], ordered[high]
        swaps = first[0] < second[0] if falling else first[0] > second[0]
        ordered[low], ordered[high] = swapped_if(swaps, first, second)
    return tuple(map(tuple, ordered))


def scaling(numbers: Iterable[Number], target: int = 0) -> tuple[Number, Number]:
    """The power of two that brings the largest of `numbers` near `2**target`, and its inverse."""
    sizes = [magnitude(number) for number in numbers]
    form = format_of(sizes[0])
    bits = functools.reduce(lambda a, b: call(max, a, b), map(bits_of, sizes))  # They are ordered as the floats are.
    exponent = call(min, call(max, (bits >> form.fraction_bits) - (form.bias + target), 1 - form.bias), form.bias - 1)
    return call(power_of_two, -exponent, sizes[0]), call(power_of_two, exponent, sizes[0])


def epsilon(dtype: DType) -> Any:
    return 2.0 ** -format_of(cast(dtype, 0)).fraction_bits
