"""Sorts small tensors with a network of comparisons, which needs no branch and no run-time index."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from gridwork.core.dtypes import i64
from gridwork.core.layout import views
from gridwork.core.tensor.tensor import Tensor
from gridwork.frontend.registry import in_cpython
from gridwork.lang.numbers.conversion import select
from gridwork.lang.vectors.operands import defines, from_numbers, numbers_of, small


@in_cpython
def comparisons(count: int) -> tuple[tuple[int, int], ...]:
    """The pairs of Batcher's odd-even merge sort. Each puts the lesser first."""

    def pairs() -> Iterator[tuple[int, int]]:
        for level in range((count - 1).bit_length()):
            run = 1 << level  # Sorted runs of this length are merged two by two.
            for gap in (run >> shift for shift in range(level + 1)):
                for low in range(count - gap):
                    is_start = (low // gap) % 2 == (gap != run)
                    if is_start and low // (2 * run) == (low + gap) // (2 * run):
                        yield low, low + gap

    return tuple(pairs())


def _sorted(a: Any, axis: int | None, gives_order: bool, what: str) -> Tensor:
    """As in NumPy, NaN comes last. Equal elements keep their order."""
    tensor = small(a, what)
    numbers = numbers_of(tensor).ravel() if axis is None else numbers_of(tensor)
    lines = np.moveaxis(numbers, views.as_axis(axis or 0, numbers.ndim), -1)
    for line in np.ndindex(lines.shape[:-1]):
        keys, order = list(lines[line]), list(range(lines.shape[-1]))
        for low, high in comparisons(len(keys)):
            swaps = is_after(keys[low], keys[high])
            if gives_order:
                swaps = swaps | ((is_after(keys[high], keys[low]) ^ True) & (order[low] > order[high]))
            for items in (keys, order) if gives_order else (keys,):
                items[low], items[high] = select(swaps, items[high], items[low]), select(swaps, items[low], items[high])
        lines[line] = order if gives_order else keys
    return from_numbers(numbers, i64 if gives_order else tensor.dtype, what)


@in_cpython
def is_after(a: Any, b: Any) -> Any:
    return ((a <= b) ^ True) & (b == b)


@defines(np.sort)
@in_cpython
def _sort(a: Any, axis: int | None = -1, kind: str | None = None, *, stable: bool | None = None) -> Tensor:
    return _sorted(a, axis, False, "`np.sort`")


@defines(np.argsort)
@in_cpython
def _argsort(a: Any, axis: int | None = -1, kind: str | None = None, *, stable: bool | None = None) -> Tensor:
    return _sorted(a, axis, True, "`np.argsort`")
