"""The backward functions of `lang/linalg/factors.py`. They take what those of `gw.with_gradient` do."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from gridwork.lang.linalg import factors
from gridwork.lang.python.ranges import unroll

Matrix = Any  # A small tensor, which NumPy's functions take and give here.
_MOST_ROWS_FOR_MINORS = 4


def _others(count: int, skipped: int) -> list[int]:
    return [index for index in unroll(range(count)) if index != skipped]


def _cofactor(a: Matrix, row: int, column: int) -> Any:
    minor: Matrix = np.array([[a[i, j] for j in _others(len(a), column)] for i in _others(len(a), row)])
    return (-1) ** (row + column) * factors.det(minor)


def det(g: Any, out: Any, a: Matrix) -> Any:
    """The cofactors, which a singular matrix has too."""
    places = unroll(range(len(a)))
    if len(a) == 1:
        return (g,)
    if len(a) <= _MOST_ROWS_FOR_MINORS:
        return (g * np.array([[_cofactor(a, i, j) for j in places] for i in places]),)
    u, s, vh = factors.svd(a, len(a))
    rest = np.array([math.prod([s[j] for j in _others(len(a), i)]) for i in places])
    return (g * np.sign(factors.det(u @ vh)) * (u * rest) @ vh,)


def _unless_unused(g: Matrix, gradient: Matrix) -> Matrix:
    """A singular matrix on a path that was not taken gives no NaN."""
    return np.where(np.any(g != 0) | np.isfinite(gradient), gradient, 0)


def slogdet(g: Any, out: Any, a: Matrix) -> Any:
    return (_unless_unused(np.array([g[1]]), g[1] * factors.inv(a).T),)


def inv(g: Matrix, out: Matrix, a: Matrix) -> Any:
    return (_unless_unused(g, -out.T @ g @ out.T),)


def solve(g: Matrix, out: Matrix, a: Matrix, b: Matrix) -> Any:
    of_b = factors.solve(a.T, g)
    return _unless_unused(g, -of_b @ out.T), _unless_unused(g, of_b)


def _lower(a: Matrix, diagonal: float) -> Matrix:
    rows, columns = unroll(range(a.shape[0])), unroll(range(a.shape[1]))
    zero = a.dtype(0)
    return np.array([[a[i, j] if j < i else a[i, j] * diagonal if j == i else zero for j in columns] for i in rows])


def _folded(gradient: Matrix) -> Matrix:
    """Only the lower triangle is read, and it stands for the upper one too."""
    return _lower(gradient + gradient.T, 0.5)


def cholesky(g: Matrix, out: Matrix, a: Matrix) -> Any:
    inverse = factors.inv(out)
    return (_unless_unused(g, _folded(inverse.T @ _lower(out.T @ g, 0.5) @ inverse)),)


def _reduced(g: Matrix, full: Matrix, count: int) -> tuple[Matrix, Matrix]:
    """The gradient and the value of an orthogonal matrix's first columns. The others only follow those."""
    first = full[:, :count]
    if full.shape[1] == count:
        return g, first
    return g[:, :count] - full[:, count:] @ (g[:, count:].T @ first), first


def qr(g: Any, out: Any, a: Matrix, count: int) -> Any:
    side = min(a.shape)
    (of_q, q), of_r, r = _reduced(g[0], out[0], side), _lower(g[1][:side].T, 1).T, out[1][:side, :side]
    if a.shape[1] > side:
        of_q = of_q + a[:, side:] @ of_r[:, side:].T
    half = _lower(r @ of_r[:, :side].T - of_q.T @ q, 0.5)
    square = factors.solve(r, (of_q + q @ (half + half.T)).T).T
    whole = np.concatenate([square, q @ of_r[:, side:]], axis=1) if a.shape[1] > side else square
    return _unless_unused(np.array([np.any(g[0] != 0) | np.any(g[1] != 0)]), whole), None


def _over(numerator: Any, denominator: Any) -> Any:
    return numerator / denominator if denominator != 0 else 0


def _turning(g: Matrix, vectors: Matrix) -> Matrix:
    """How much a turn in the plane of each two vectors changes the result."""
    along = vectors.T @ g
    return along - along.T


def eigh(g: Any, out: Any, a: Matrix) -> Any:
    w, v, places = factors.rising_apart(out[0]), out[1], unroll(range(len(a)))
    turning = _turning(g[1], v)
    inner = np.array([[g[0][i] if i == j else _over(turning[i, j], 2 * (w[j] - w[i])) for j in places] for i in places])
    return (_folded(v @ inner @ v.T),)


def svd(g: Any, out: Any, a: Matrix, count: int) -> Any:
    s, vh, places = factors.falling_apart(out[1]), out[2], unroll(range(a.shape[1]))
    of_u, u = _reduced(g[0], out[0], len(s))
    left, right = _turning(of_u, u), _turning(g[2].T, vh.T)

    def inner(i: int, j: int) -> Any:
        both, apart = left[i, j] + right[i, j], left[i, j] - right[i, j]
        return g[1][i] if i == j else _over(both, 2 * (s[j] - s[i])) + _over(apart, 2 * (s[j] + s[i]))

    whole = u @ np.array([[inner(i, j) for j in places] for i in places])
    if len(a) > len(s):
        whole += (of_u - u @ (u.T @ of_u)) * np.array([_over(1, s[j]) for j in places])
    return whole @ vh, None
