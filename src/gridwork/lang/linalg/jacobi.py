"""Jacobi's rotations: from both sides for a symmetric matrix, and from one for singular values.

A round rotates and swaps each even pair of neighbours, and then each odd pair. All pairs meet in `n / 2` rounds, so the
body of the loop over rounds has `n - 1` rotations, where a whole sweep would have `n * (n - 1) / 2`.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator

from gridwork.core.aliases import Bool, Number
from gridwork.core.dtypes import f32
from gridwork.frontend.evaluate.calls import call
from gridwork.lang.linalg.rows import Row, Rows, dot, epsilon, scaling
from gridwork.lang.math.basic import fused, magnitude, square_root
from gridwork.lang.math.hardware import approximate_sqrt, reciprocal
from gridwork.lang.math.powers import rsqrt
from gridwork.lang.numbers.conversion import cast, select

IN_CPYTHON = True  # Kernels have CPython run this module's code, and do not compile it.

MOST_SWEEPS = 30  # It takes 3 to 10.
_HEADROOM = 25  # Entries are brought near this power of two, where sums of their fourth powers just fit an `f32`.
_NOT_ZERO = 2.0**-62  # Negligible beside that.


def normalised(rows: Rows) -> tuple[Rows, Number, Number]:
    """The rows, scaled exactly; the sum of their squares; and what scales them back, or NaN if they are not finite."""
    shrink, grow = scaling(itertools.chain(*rows), _HEADROOM)
    scaled = tuple(tuple(number * shrink for number in row) for row in rows)
    total = functools.reduce(operator.add, (dot(row, row) for row in scaled))
    return scaled, total, fused(total, 0, grow)


def _neighbours(count: int) -> list[tuple[int, int]]:
    return [(p, p + 1) for first in (0, 1) for p in range(first, count - 1, 2)]


def _rotation(first: Number, second: Number, between: Number) -> tuple[Number, Number, Number]:
    """The tangent, cosine and sine of the least angle that diagonalises `[[first, between], [between, second]]`."""
    gap = (second - first) * 0.5
    # Left alone, it would soon be subnormal, which costs a CPU a hundred cycles for each operation.
    between = select(magnitude(between) < magnitude(gap) * epsilon(gap.dtype) ** 1.5, 0, between)
    square = fused(gap, gap, between * between)
    radius = approximate_sqrt(square) if square.dtype is f32 else square_root(square)
    tangent = between * call(reciprocal, call(math.copysign, magnitude(gap) + radius + _NOT_ZERO, gap))
    cosine = call(rsqrt, fused(tangent, tangent, 1))
    return tangent, cosine, tangent * cosine


def _turned(xs: Row, ys: Row, cosine: Number, sine: Number) -> tuple[Row, Row]:
    """Rotated, and swapped."""
    pairs = list(zip(xs, ys, strict=True))
    return tuple(fused(cosine, y, sine * x) for x, y in pairs), tuple(fused(cosine, x, -sine * y) for x, y in pairs)


def _any(conditions: list[Bool]) -> Bool:
    return functools.reduce(operator.or_, conditions, False)


# From both sides. Only the lower triangle is kept, so row `i` has `i + 1` entries.


def lower_triangle(rows: Rows) -> Rows:
    return tuple(tuple(row[: index + 1]) for index, row in enumerate(rows))


def is_not_diagonal(lower: Rows, total: Number) -> Bool:
    limit = square_root(total) * (epsilon(total.dtype) / 4)
    return _any([magnitude(number) > limit for row in lower for number in row[:-1]])


def symmetric_round(lower: Rows, vectors: Rows) -> tuple[Rows, Rows]:
    count, turned = len(lower), list(vectors)
    a = [[lower[max(i, j)][min(i, j)] for j in range(count)] for i in range(count)]
    for p, q in _neighbours(count):
        first, second, between = a[p][p], a[q][q], a[p][q]
        tangent, cosine, sine = _rotation(first, second, between)
        others = [k for k in range(count) if k not in (p, q)]
        xs, ys = _turned([a[p][k] for k in others], [a[q][k] for k in others], cosine, sine)
        for k, x, y in zip(others, xs, ys, strict=True):
            a[p][k] = a[k][p] = x
            a[q][k] = a[k][q] = y
        a[p][p], a[q][q] = fused(tangent, between, second), fused(-tangent, between, first)
        a[p][q] = a[q][p] = cast(first.dtype, 0)
        turned[p], turned[q] = _turned(turned[p], turned[q], cosine, sine)
    return lower_triangle(a), tuple(turned)


# From one side.


def are_not_orthogonal(columns: Rows, total: Number) -> Bool:
    """Whether some column has a part along a longer one that is more than the rounding of the whole matrix."""
    limit = total * epsilon(total.dtype) ** 2
    limits = [dot(column, column) * limit for column in columns]
    squares = {(p, q): dot(columns[p], columns[q]) ** 2 for p, q in itertools.combinations(range(len(columns)), 2)}
    return _any([(square > limits[p]) & (square > limits[q]) for (p, q), square in squares.items()])


def one_sided_round(columns: Rows, vectors: Rows) -> tuple[Rows, Rows]:
    a, turned = list(columns), list(vectors)
    for p, q in _neighbours(len(a)):
        _, cosine, sine = _rotation(dot(a[p], a[p]), dot(a[q], a[q]), dot(a[p], a[q]))
        a[p], a[q] = _turned(a[p], a[q], cosine, sine)
        turned[p], turned[q] = _turned(turned[p], turned[q], cosine, sine)
    return tuple(a), tuple(turned)
