"""`matmul` in code that is being differentiated: a loop over tiles, whose gradients use tensor cores too."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from gridwork.core.aliases import Int
from gridwork.core.layout.symbolic import ceildiv, is_static
from gridwork.frontend.registry import in_cpython
from gridwork.lang.threads.launch_bounds import fixed_block_size
from gridwork.lib.matmul import plain
from gridwork.lib.matmul.problem import Problem, sum_type

if TYPE_CHECKING:
    from gridwork.lib.scopes.base import Scope

_DEPTH = 32


@in_cpython
def _side(extent: Int, most: int) -> int:
    return min(max(extent, 1), most) if is_static(extent) else most


@in_cpython
def _longest_side(holder: Scope) -> int:
    """The backward pass holds several tiles at once, so a thread gets at most 32 elements of each."""
    return 32 if holder._lanes or fixed_block_size() < 128 else 64


def multiply(scope: Scope, problem: Problem) -> None:
    if not scope._has_whole_warps:
        plain.multiply(scope, problem)
        return
    (m, n, k), holder = problem.shape, scope._holder
    most = _longest_side(holder)
    height, width, depth = _side(m, most), _side(n, most), _side(k, _DEPTH)
    first, step = scope._blocks if scope._name == "grid" else (0, 1)
    across = max(ceildiv(n, width), 1)
    for number in range(first, ceildiv(m, height) * ceildiv(n, width), max(step, 1)):
        top, left = number // across * height, number % across * width
        total = holder.zeros((height, width), problem.total)
        for start in range(0, k, depth):
            a = holder.load(problem.a, (height, depth), at=(top, start))
            total = holder.dot(a, holder.load(problem.b, (depth, width), at=(start, left)), total, problem.precision)
        _finish(holder, problem, total, top, left)


def _finish(holder: Scope, problem: Problem, total: Any, top: Int, left: Int) -> None:
    out, (m, n, _) = problem.out, problem.shape
    value = total if problem.is_unscaled else problem.alpha * total
    if problem.beta != 0:
        value = value + problem.beta * holder.load(out, total.shape, at=(top, left)).astype(
            sum_type(out.dtype, out.dtype)
        )
    if problem.epilogue is not None:

        def inside(number: Any, row: Int, col: Int) -> Any:
            return out.dtype(problem.epilogue(number, row, col)) if row < m and col < n else out.dtype(0)

        rows, cols = top + holder.arange(total.shape[0])[:, None], left + holder.arange(total.shape[1])
        value = value.map(inside, rows, cols)
    holder.store(out, value, at=(top, left))
