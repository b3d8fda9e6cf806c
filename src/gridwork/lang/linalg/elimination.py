"""Gaussian elimination with partial pivoting, and Cholesky's."""

from __future__ import annotations

import math

from gridwork.core.aliases import Number
from gridwork.frontend.evaluate.calls import call
from gridwork.lang.linalg.rows import Row, Rows, dot, less_products, scaling, swapped_if
from gridwork.lang.math.basic import magnitude, square_root
from gridwork.lang.numbers.conversion import cast, rounded, select

IN_CPYTHON = True  # Kernels have CPython run this module's code, and do not compile it.


def _triangulate(rows: Rows) -> tuple[list[Row], list[Number], Number]:
    """Each row from its diagonal on, what each has been multiplied by, and the sign of their reordering.

    It cross-multiplies in place of dividing, so equal rows, and singular matrices of small integers, cancel exactly.
    """
    rest, upper = list(rows), list[Row]()
    factors = [sign := cast(rows[0][0].dtype, 1)]
    while len(rest) > 1:
        top = rest.pop(0)
        for index, row in enumerate(rest):
            swaps = magnitude(row[0]) > magnitude(top[0])
            top, rest[index] = swapped_if(swaps, top, row)
            sign = select(swaps, -sign, sign)
        shrink, _ = scaling(top[:1])
        keep = select(top[0] == 0, 1, top[0] * shrink)
        rest = [
            [rounded(keep * x) - rounded(row[0] * shrink * y) for x, y in zip(row[1:], top[1:], strict=True)]
            for row in rest
        ]
        upper.append(top)
        factors.append(factors[-1] * keep)
    return [*upper, *rest], factors, sign


def pivots(rows: Rows) -> Row:
    """Numbers whose product is the determinant."""
    upper, factors, sign = _triangulate(rows)
    return (upper[0][0] * sign, *(row[0] / factor for row, factor in zip(upper[1:], factors[1:], strict=True)))


def product(numbers: Row) -> Number:
    """It overflows or vanishes only if the result does."""
    fractions, exponents = zip(*(call(math.frexp, number) for number in numbers), strict=True)
    return call(math.ldexp, math.prod(fractions), sum(exponents))


def by_cofactors(rows: Rows) -> Number:
    """The determinant of a matrix of side 1, 2 or 3."""
    if len(rows) < 3:
        return rows[0][0] if len(rows) == 1 else rows[0][0] * rows[1][1] - rows[0][1] * rows[1][0]
    a, b, c = rows
    return dot(a, [b[i] * c[j] - b[j] * c[i] for i, j in ((1, 2), (2, 0), (0, 1))])


def solved(rows: Rows, right: Rows, by_reciprocals: bool) -> Rows:
    """`x` for which `rows @ x` is `right`. Reciprocals are quicker, but overflow where the inverse would."""
    upper, _, _ = _triangulate([(*row, *more) for row, more in zip(rows, right, strict=True)])
    found: list[Row] = []
    for pivot, *row in reversed(upper):
        weights, totals = row[: len(found)], row[len(found) :]
        totals = [less_products(total, weights, [x[k] for x in found]) for k, total in enumerate(totals)]
        found.insert(0, tuple(total * (1 / pivot) if by_reciprocals else total / pivot for total in totals))
    return tuple(found)


def cholesky_rows(rows: Rows) -> Rows:
    """It reads only the lower triangle."""
    lower: list[list[Number]] = []
    inverses: list[Number] = []
    for index, row in enumerate(rows):
        own: list[Number] = []
        for column, above in enumerate(lower):
            own.append(less_products(row[column], own, above[:column]) * inverses[column])
        own.append(square_root(less_products(row[index], own, own)))
        inverses.append(1 / own[-1])
        lower.append(own)
    return tuple((*row, *[0] * (len(rows) - len(row))) for row in lower)
