"""The decompositions, as kernel functions from small `f32` or `f64` matrices to tensors. Their callers check shapes."""

from __future__ import annotations

import math

import numpy as np

from gridwork.core.aliases import Number
from gridwork.core.tensor.tensor import Tensor
from gridwork.lang.linalg import elimination, householder, jacobi
from gridwork.lang.linalg.rows import dot, identity, matrix_of, of_columns, rows_of, sorted_by_first
from gridwork.lang.tensors.assignment import array

_SAFE_DETERMINANT = 2.0**-64  # Below it, a cofactor may have vanished.


def det(a: Tensor) -> Number:
    rows = rows_of(a)
    if len(rows) <= 3:
        quick = elimination.by_cofactors(rows)
        if (abs(quick) > _SAFE_DETERMINANT) & math.isfinite(quick):
            return quick
    return elimination.product(elimination.pivots(rows))


def slogdet(a: Tensor) -> tuple[Number, Number]:
    pivots = array(elimination.pivots(rows_of(a)))
    return np.sign(pivots).prod(), np.log(abs(pivots)).sum()


def inv(a: Tensor) -> Tensor:
    return matrix_of(elimination.solved(rows_of(a), identity(len(a), a.dtype), by_reciprocals=True), a.dtype)


def solve(a: Tensor, b: Tensor) -> Tensor:
    """`b` is a matrix."""
    return matrix_of(elimination.solved(rows_of(a), rows_of(b), by_reciprocals=False), a.dtype)


def cholesky(a: Tensor) -> Tensor:
    """From the lower triangle."""
    return matrix_of(elimination.cholesky_rows(rows_of(a)), a.dtype)


def qr(a: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """With `count` columns of Q."""
    q, r = householder.factorised(rows_of(a.T), count)
    return of_columns(q, a.dtype), of_columns(r, a.dtype)


def eigh(a: Tensor) -> tuple[Tensor, Tensor]:
    """From the lower triangle."""
    lower, total, unit = jacobi.normalised(jacobi.lower_triangle(rows_of(a)))
    vectors, rounds = identity(len(a), a.dtype), np.int32(jacobi.MOST_SWEEPS * len(a) // 2)
    while jacobi.is_not_diagonal(lower, total) & (rounds > 0):
        lower, vectors = jacobi.symmetric_round(lower, vectors)
        rounds -= 1
    pairs = sorted_by_first([(row[-1], *vector) for row, vector in zip(lower, vectors, strict=True)], falling=False)
    return array([pair[0] * unit for pair in pairs]), of_columns([pair[1:] for pair in pairs], a.dtype)


def svd(a: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Of a matrix that is not wide, with `count` columns of U.

    Rotations make the columns of `a @ V` orthogonal. Their QR then gives U, even where some of them are zero.
    """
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
