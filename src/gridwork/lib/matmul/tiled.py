"""For a GPU of any make: each block multiplies tiles through a little shared memory, with only its own barrier."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, NamedTuple

from gridwork.core.aliases import Int
from gridwork.core.layout.symbolic import ceildiv
from gridwork.core.tensor.tensor import Tensor
from gridwork.frontend.registry import in_cpython
from gridwork.frontend.session import active
from gridwork.lang.numbers.integer_facts import upper_bound
from gridwork.lang.python.ranges import unroll
from gridwork.lang.tensors.access import read_all
from gridwork.lang.tensors.allocation import local
from gridwork.lang.threads.budget import budget
from gridwork.lang.threads.indices import thread_rank
from gridwork.lang.threads.launch_bounds import fixed_block_size, scratch_memory
from gridwork.lang.threads.synchronisation import synchronise
from gridwork.lib.matmul import plain
from gridwork.lib.matmul.problem import Problem
from gridwork.lib.matmul.sources import is_column_major, vector_at

if TYPE_CHECKING:
    from gridwork.lib.scopes.base import Scope

_RUN = 4  # The most neighbours that a thread reads at once. Lines are padded by as many.
_DEPTHS = (16, 8, 4, 2)
_MOST_BYTES = 17 * 1024
_MOST_FETCHED = 4  # Of one operand's elements, by one thread in a step.
_LEAST_THREADS = 16  # With fewer, each element would be staged for too few uses.
_MOST_THREADS_FOR_64_SUMS = 256


class _Side(NamedTuple):
    """A tile's rows, or its columns."""

    threads: int
    each: int

    @property
    def width(self) -> int:
        return self.threads * self.each

    @property
    @in_cpython
    def run(self) -> int:
        return math.gcd(self.each, _RUN)

    def position(self, thread: Int, number: Any) -> Any:
        """The index in the tile of one of a thread's rows. Neighbouring threads have neighbouring runs."""
        return (number // self.run * self.threads + thread) * self.run + number % self.run


@in_cpython
def _plan(problem: Problem, threads: int) -> tuple[_Side, _Side, int]:
    """The tile's rows, its columns, and the depth of a step, which is 0 if nothing suits."""
    bits, itemsize = threads.bit_length() - 1, problem.total.itemsize
    most = 8 if itemsize == 4 and 64 <= threads <= _MOST_THREADS_FOR_64_SUMS else 4
    down, across = (
        _Side(count, min(1 << (max(ceildiv(upper_bound(extent), count), 1) - 1).bit_length(), most))
        for count, extent in zip((1 << bits - bits // 2, 1 << bits // 2), problem.shape, strict=False)
    )
    room = min(budget.get().shared_bytes, _MOST_BYTES) // ((down.width + across.width + 2 * _RUN) * itemsize)
    deepest = min(room, _MOST_FETCHED * threads // max(down.width, across.width)) * (threads >= _LEAST_THREADS)
    return down, across, next((depth for depth in _DEPTHS if depth <= deepest), 0)


@in_cpython
def _steps_at_once() -> int:
    return 1 if active().target.loops_over_threads else 8


def multiply(scope: Scope, problem: Problem) -> None:
    threads = fixed_block_size()
    down, across, depth = _plan(problem, threads)
    if not scope._has_whole_blocks or not depth:
        plain.multiply(scope, problem)
        return
    (m, n, k), a, b, total = problem.shape, problem.a, problem.b.T, problem.total
    memory = scratch_memory(depth * (down.width + across.width + 2 * _RUN) * total.itemsize).view(total)
    left = memory[: depth * (down.width + _RUN)].reshape(depth, -1)
    right = memory[left.size :].reshape(depth, -1)
    # Spare threads repeat the work of others, and store nothing.
    row, col = divmod(thread_rank() % (down.threads * across.threads), across.threads)
    in_a_row = ceildiv(n, across.width)
    block, blocks = scope._blocks if scope._name == "grid" else (0, 1)
    for tile in unroll(range(block, ceildiv(m, down.width) * in_a_row, blocks), by=1):
        top, first = tile // max(in_a_row, 1) * down.width, tile % max(in_a_row, 1) * across.width
        acc = tuple([total(0) for _ in unroll(range(down.each * across.each))])
        fetched = _fetch(left, a, top, 0, threads), _fetch(right, b, first, 0, threads)
        for start in unroll(range(0, k, depth), by=1):
            _stage(left, a, fetched[0], threads)
            _stage(right, b, fetched[1], threads)
            synchronise("block")
            # The next step's elements arrive while this one's are multiplied.
            fetched = _fetch(left, a, top, start + depth, threads), _fetch(right, b, first, start + depth, threads)
            for step in unroll(range(depth), by=_steps_at_once()):
                xs, ys = _read(left[step], down, row), _read(right[step], across, col)
                acc = tuple([acc[i * len(ys) + j] + x * y for i, x in enumerate(xs) for j, y in enumerate(ys)])
            synchronise("block")
        if thread_rank() < down.threads * across.threads:
            _store(problem, acc, (top, first), (down, across), (row, col))


def _shares(tile: Any, operand: Tensor, threads: int) -> Any:
    """The (k, row) of each element that this thread stages. Neighbours take neighbours."""
    depth, width = tile.shape[0], tile.shape[1] - _RUN
    numbers = [(base + thread_rank()) % (depth * width) for base in unroll(range(0, depth * width, threads))]
    return [divmod(number, width) if is_column_major(operand) else divmod(number, depth)[::-1] for number in numbers]


def _fetch(tile: Any, operand: Tensor, top: Int, start: Int, threads: int) -> tuple[Any, ...]:
    """Load this thread's elements of one step, with 0 past the operand's edges."""
    (rows, depth), values = operand.shape, []
    for k, row in tuple(_shares(tile, operand, threads)):
        is_inside = (top + row < rows) & (start + k < depth)
        values.append(tile.dtype(operand[top + row, start + k]) if is_inside else tile.dtype(0))
    return tuple(values)


def _stage(tile: Any, operand: Tensor, values: tuple[Any, ...], threads: int) -> None:
    for turn, index in enumerate(tuple(_shares(tile, operand, threads))):
        if turn * threads + thread_rank() < len(tile) * (tile.shape[1] - _RUN):
            tile[index] = values[turn]


def _read(line: Any, side: _Side, thread: Int) -> tuple[Any, ...]:
    starts = [side.position(thread, number) for number in unroll(range(0, side.each, side.run))]
    return tuple([value for start in starts for value in read_all(vector_at(line, start, side.run), True)])


def _store(
    problem: Problem, acc: tuple[Any, ...], corner: Any, sides: tuple[_Side, _Side], thread: tuple[Int, Int]
) -> None:
    """Store this thread's sums. It is a loop, so that the epilogue is compiled once."""
    (m, n, _), (down, across), kept = problem.shape, sides, local(problem.total, len(acc)).unchecked()
    for number, value in enumerate(acc):
        kept[number] = value
    for number in unroll(range(len(acc)), by=1):
        row = corner[0] + down.position(thread[0], number // across.each)
        col = corner[1] + across.position(thread[1], number % across.each)
        if (row < m) & (col < n):
            problem.store(kept[number], row, col)
