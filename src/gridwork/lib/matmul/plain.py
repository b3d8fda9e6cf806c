"""For any scope and memory: each thread takes small microtiles of the output, and reads its operands where they are."""

from __future__ import annotations

from typing import TYPE_CHECKING

from gridwork.core.aliases import Int
from gridwork.core.layout.symbolic import ceildiv, is_static
from gridwork.frontend.registry import in_cpython
from gridwork.lang.python.ranges import unroll
from gridwork.lib.matmul.problem import Problem

if TYPE_CHECKING:
    from gridwork.lib.scopes.base import Scope

_MICROTILE = 4


@in_cpython
def _microtile(m: Int, n: Int, threads: Int) -> tuple[int, int]:
    """The shape of a thread's microtile. A large one reuses what it reads, but a small output needs every thread."""
    if is_static(m, n) and not (is_static(threads) and m * n >= threads * _MICROTILE):
        return 1, 1
    height, width = (max(min(extent, _MICROTILE), 1) if is_static(extent) else _MICROTILE for extent in (m, n))
    return height, width


def multiply(scope: Scope, problem: Problem) -> None:
    rank, threads = scope.rank, scope.size
    (m, n, k), a, b, total = problem.shape, problem.a, problem.b, problem.total
    height, width = _microtile(m, n, threads)
    down, across = ceildiv(m, height), ceildiv(n, width)
    for microtile in range(rank, down * across, threads):
        # A microtile's columns are spread out, so that neighbouring threads read and write neighbouring elements.
        rows = [microtile // max(across, 1) * height + i for i in unroll(range(height))]
        cols = [microtile % max(across, 1) + j * across for j in unroll(range(width))]
        acc = [[total(0) for _ in cols] for _ in rows]
        for step in range(k):
            left = [total(a[min(row, m - 1), step]) for row in rows]
            right = [total(b[step, min(col, n - 1)]) for col in cols]
            acc = [[acc[i][j] + x * y for j, y in enumerate(right)] for i, x in enumerate(left)]
        for i, row in enumerate(rows):
            for j, col in enumerate(cols):
                if row < m and col < n:
                    problem.store(acc[i][j], row, col)
