"""For a GPU of any make: a block multiplies tiles through a little shared memory, with only its own barrier."""

from __future__ import annotations

from typing import Any

from gridwork.core.symbolic import ceildiv
from gridwork.frontend.registry import native
from gridwork.frontend.session import active
from gridwork.lang.indices import thread_rank
from gridwork.lang.integer_facts import upper_bound
from gridwork.lang.launch_bounds import fixed_block_size, scratch_memory
from gridwork.lang.ranges import unroll
from gridwork.lang.synchronisation import synchronise
from gridwork.lib.matmul import plain
from gridwork.lib.matmul.problem import Problem
from gridwork.lib.matmul.sources import is_column_major

_PATCH = 4  # A thread works out this many rows and columns.
_DEPTHS = (16, 8, 4)
_MOST_BYTES = 16 * 1024
_LEAST_SIDE = 4  # In threads. With fewer, each element would be staged for too few uses.


@native
def _plan(problem: Problem, threads: int) -> tuple[int, int, int]:
    """The threads along a side of the square tile, each one's rows, and the depth, which is 0 if nothing suits."""
    side = 1 << (threads.bit_length() - 1) // 2
    patch = max(min(_PATCH, ceildiv(max(map(upper_bound, problem.shape[:2])), side)), 1)
    room = min(active().spare_shared_bytes, _MOST_BYTES) // (2 * (side * patch + 1) * problem.total.itemsize)
    return side, patch, next((depth for depth in _DEPTHS if depth <= room and side >= _LEAST_SIDE), 0)


def multiply(scope: Any, problem: Problem) -> None:
    threads = fixed_block_size()
    side, patch, depth = _plan(problem, threads)
    if scope._name != "block" or scope._is_part or not depth:
        plain.multiply(problem, scope.rank, scope.size)
        return
    (m, n, k), total, width = problem.shape, problem.total, side * patch
    memory = scratch_memory(2 * depth * (width + 1) * total.itemsize).view(total).reshape(2, depth, width + 1)
    left, right = memory[0], memory[1]
    # Spare threads repeat the work of others, and store nothing.
    down, across = divmod(thread_rank() % (side * side), side)
    for top in unroll(range(0, m, width), by=1):
        for first in unroll(range(0, n, width), by=1):
            sums = [[total(0) for _ in unroll(range(patch))] for _ in unroll(range(patch))]
            for start in unroll(range(0, k, depth), by=1):
                _stage(left, problem.a, top, start, threads)
                _stage(right, problem.b.T, first, start, threads)
                synchronise("block")
                for step in unroll(range(depth), by=4):
                    xs = [left[step, down + i * side] for i in unroll(range(patch))]
                    ys = [right[step, across + j * side] for j in unroll(range(patch))]
                    sums = [[sums[i][j] + x * y for j, y in enumerate(ys)] for i, x in enumerate(xs)]
                synchronise("block")
            for i, line in enumerate(sums):
                for j, value in enumerate(line):
                    row, col = top + down + i * side, first + across + j * side
                    if (row < m) & (col < n) & (thread_rank() < side * side):
                        problem.store(value, row, col)


def _stage(tile: Any, operand: Any, top: Any, start: Any, threads: int) -> None:
    """`tile[k, row] = operand[top + row, start + k]`, or 0 past its edges. Neighbours read neighbours."""
    depth, width = tile.shape[0], tile.shape[1] - 1
    for base in unroll(range(0, depth * width, threads), by=1):
        number = base + thread_rank()
        k, row = divmod(number, width) if is_column_major(operand) else divmod(number, depth)[::-1]
        if number < depth * width:
            is_inside = (top + row < operand.shape[0]) & (start + k < operand.shape[1])
            tile[k, row] = tile.dtype(operand[top + row, start + k]) if is_inside else tile.dtype(0)
