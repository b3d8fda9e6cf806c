"""QR by Householder's reflections, with LAPACK's signs. Q is orthogonal whatever the rank is."""

from __future__ import annotations

import functools
import math
import operator
from typing import NamedTuple

from gridwork.core.aliases import Number
from gridwork.frontend.evaluate.calls import call
from gridwork.lang.linalg.rows import Row, Rows, dot, less_products, scaling
from gridwork.lang.math.basic import fused, square_root
from gridwork.lang.numbers.conversion import select

IN_CPYTHON = True  # Kernels have CPython run this module's code, and do not compile it.


class _Reflection(NamedTuple):
    """`I - tau * outer(v, v)`, where `v` is `(1, *tail)`."""

    tau: Number
    tail: Row

    def of(self, vector: Row) -> list[Number]:
        """Python's 0 and 1 stand for entries of the identity, which need no arithmetic."""
        head, *rest = vector
        terms = [(v, x) for v, x in zip(self.tail, rest, strict=True) if not _is_zero(x)]
        if _is_zero(head) and not terms:
            return list(vector)
        step = -self.tau * less_products(head, [-v for v, _ in terms], [x for _, x in terms])
        moved = [step * v if _is_zero(x) else fused(step, v, x) for v, x in zip(self.tail, rest, strict=True)]
        return [head + step, *moved]


def _is_zero(number: Number) -> bool:
    return type(number) is int and number == 0


def _reflection(column: Row) -> tuple[_Reflection, Number]:
    """The one that clears all of `column` but its first entry, and what that becomes."""
    shrink, grow = scaling(column)
    head, *tail = scaled = [number * shrink for number in column]
    is_clear = functools.reduce(operator.and_, (number == 0 for number in column[1:]))
    length = call(math.copysign, square_root(dot(scaled, scaled)), head)
    tau, inverse = select(is_clear, 0, 1 + head / length), select(is_clear, 0, 1 / (head + length))
    return _Reflection(tau, [number * inverse for number in tail]), select(is_clear, column[0], -length * grow)


def factorised(columns: Rows, count: int) -> tuple[Rows, Rows]:
    """The first `count` columns of Q, and the first `count` entries of each column of R."""
    height = len(columns[0])
    r, reflections = [list(column) for column in columns], []
    for k in range(min(height - 1, len(r))):
        reflection, diagonal = _reflection(r[k][k:])
        r[k][k:] = [diagonal, *[0] * (height - k - 1)]
        for column in r[k + 1 :]:
            column[k:] = reflection.of(column[k:])
        reflections.append(reflection)
    q: list[list[Number]] = [[int(row == column) for row in range(height)] for column in range(count)]
    for k, reflection in reversed(list(enumerate(reflections))):
        for column in q:
            column[k:] = reflection.of(column[k:])
    return tuple(map(tuple, q)), tuple(tuple(column[:count]) for column in r)
