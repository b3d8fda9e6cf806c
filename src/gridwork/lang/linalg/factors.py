"""The decompositions, as kernel functions from small `f32` or `f64` matrices to tensors. Their callers check shapes."""

from __future__ import annotations

import math

import numpy as np

from gridwork.core.aliases import Number
from gridwork.core.tensor.tensor import Tensor
from gridwork.lang.custom_gradients import has_backward, nudged
from gridwork.lang.linalg import elimination, householder, jacobi
from gridwork.lang.linalg.rows import dot, epsilon, identity, matrix_of, of_columns, rows_of, sorted_by_first
from gridwork.lang.tensors.assignment import array

_SAFE_DETERMINANT = 2.0**-64  # Below it, a cofactor may have vanished.


@has_backward
def det(a: Tensor) -> Number:
    rows = rows_of(a)
    if len(rows) <= 3:
        quick = elimination.by_cofactors(rows)
        if (abs(quick) > _SAFE_DETERMINANT) & math.isfinite(quick):
            return quick
    return elimination.product(elimination.pivots(rows))


@has_backward
def slogdet(a: Tensor) -> tuple[Number, Number]:
    pivots = array(elimination.pivots(rows_of(a)))
    return np.sign(pivots).prod(), np.log(abs(pivots)).sum()


@has_backward
def inv(a: Tensor) -> Tensor:
    return matrix_of(elimination.solved(rows_of(a), identity(len(a), a.dtype), by_reciprocals=True), a.dtype)


@has_backward
def solve(a: Tensor, b: Tensor) -> Tensor:
    """`b` is a matrix."""
    return matrix_of(elimination.solved(rows_of(a), rows_of(b), by_reciprocals=False), a.dtype)


@has_backward
def cholesky(a: Tensor) -> Tensor:
    """From the lower triangle."""
    return matrix_of(elimination.cholesky_rows(rows_of(a)), a.dtype)


@has_backward
def qr(a: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """With `count` columns of Q."""
    q, r = householder.factorised(rows_of(a.T), count)
    return of_columns(q, a.dtype), of_columns(r, a.dtype)


def eigh(a: Tensor) -> tuple[Tensor, Tensor]:
    """From the lower triangle."""
    values, vectors = _eigh(a)
    return nudged(values, rising_apart), vectors


@has_backward
def _eigh(a: Tensor) -> tuple[Tensor, Tensor]:
    lower, total, unit = jacobi.normalised(jacobi.lower_triangle(rows_of(a)))
    vectors, rounds = identity(len(a), a.dtype), np.int32(jacobi.MOST_SWEEPS * len(a) // 2)
    while jacobi.is_not_diagonal(lower, total) & (rounds > 0):
        lower, vectors = jacobi.symmetric_round(lower, vectors)
        rounds -= 1
    pairs = sorted_by_first([(row[-1], *vector) for row, vector in zip(lower, vectors, strict=True)], falling=False)
    return array([pair[0] * unit for pair in pairs]), of_columns([pair[1:] for pair in pairs], a.dtype)


def svd(a: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Of a matrix that is not wide, with `count` columns of U."""
    u, values, vh = _svd(a, count)
    return u, nudged(values, falling_apart), vh


@has_backward
def _svd(a: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Rotations make the columns of `a @ V` orthogonal. Their QR then gives U, even where some of them are zero."""
    height, width = a.shape
    columns, total, unit = jacobi.normalised(rows_of(a.T))
    vectors, rounds = identity(width, a.dtype), np.int32(jacobi.MOST_SWEEPS * width // 2)
    while jacobi.are_not_orthogonal(columns, total) & (rounds > 0):
        columns, vectors = jacobi.one_sided_round(columns, vectors)
        rounds -= 1
    ordered = sorted_by_first([(dot(x, x), *x, *v) for x, v in zip(columns, vectors, strict=True)], falling=True)
    q, r = householder.factorised([item[1 : height + 1] for item in ordered], count)
    diagonal = [column[k] for k, column in enumerate(r)]
    signs = array([math.copysign(1, number) for number in diagonal] + [1] * (count - width), a.dtype)
    values = [abs(diagonal[0])]
    for number in diagonal[1:]:
        values.append(min(abs(number), values[-1]))  # Rounding must not reorder those that are equal.
    vh = matrix_of([item[height + 1 :] for item in ordered], a.dtype)
    return of_columns(q, a.dtype) * signs, array(values) * unit, vh


def rising_apart(values: Tensor) -> Tensor:
    """Rising values, with any that are equal moved a little apart.

    The gradient of `U @ f(S) @ Vh` has `(f(a) - f(b)) / (a - b)` for each pair. This makes that the slope of `f`.
    """
    gap, noise = math.sqrt(epsilon(values.dtype)), 8 * epsilon(values.dtype)
    size = abs(values).max()
    size, found = size if size > 0 else 1, [values[0]]
    for value in tuple(values)[1:]:
        found.append(max(value, found[-1] + gap * (abs(value) if abs(value) > noise * size else size)))
    return array(found)


def falling_apart(values: Tensor) -> Tensor:
    return rising_apart(values[::-1])[::-1]
