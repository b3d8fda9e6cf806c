"""A grid copies an operand that TMA cannot take into a workspace, once, which beats mending it in every tile."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from gridwork.core.aliases import Int
from gridwork.core.layout.layout import Layout
from gridwork.core.layout.symbolic import ceildiv, surely
from gridwork.core.tensor.tensor import Tensor
from gridwork.frontend.registry import in_cpython
from gridwork.lang.python.ranges import unroll
from gridwork.lang.tensors.access import WIDEST, read_all, write_all
from gridwork.lang.tensors.allocation import workspace
from gridwork.lib.matmul.hopper.plans import LINE
from gridwork.lib.matmul.problem import Problem
from gridwork.lib.matmul.sources import is_k_major, vector_at
from gridwork.lib.matmul.staging import has_aligned_lines

if TYPE_CHECKING:
    from gridwork.lib.scopes.base import Scope

_CHUNKS = LINE // WIDEST  # In a line.
_PIECE_ROWS = 4
BYTES_FOR_A_THREAD = _PIECE_ROWS * WIDEST


@in_cpython
def with_copies(problem: Problem, repacks: tuple[bool, bool]) -> Problem:
    """The same problem, but with memory for the copies in place of those operands."""
    pairs = zip((problem.a, problem.b.T), repacks, strict=True)
    a, b = (_memory_for(operand) if is_copied else operand for operand, is_copied in pairs)
    return problem._replace(a=a, b=b.T)


def _memory_for(operand: Tensor) -> Any:
    if operand.dtype.itemsize == 2 and not is_k_major(operand):
        return _memory_for(operand.T).T
    (rows, length), line = operand.shape, LINE // operand.dtype.itemsize
    memory = workspace(operand.dtype, (rows, ceildiv(length, line) * line), zeroed=False).unchecked()
    return memory._view(Layout._trusted(operand.shape, memory.strides))


def fill_copies(scope: Scope, given: Problem, repacked: Problem, repacks: tuple[bool, bool]) -> None:
    for source, copy, is_copied in zip((given.a, given.b.T), (repacked.a, repacked.b.T), repacks, strict=True):
        if is_copied:
            repack(*((copy, source) if is_k_major(copy) else (copy.T, source.T)), scope.rank, scope.size)
    scope._wait()


@in_cpython
def _has_lines(matrix: Tensor) -> bool:
    return surely(matrix.strides[1] == 1)


def repack(copy: Tensor, source: Any, rank: Int, threads: Int) -> None:
    """A thread moves 16 bytes from each of four rows. Eight neighbours write whole lines."""
    (rows, length), (down, along), width = copy.shape, source.strides, WIDEST // copy.dtype.itemsize
    pieces_down, is_turned = ceildiv(rows, _PIECE_ROWS), not is_k_major(source)
    pieces_along = ceildiv(length, width * _CHUNKS)
    has_runs = has_aligned_lines(source.T) if is_turned else _has_lines(source)
    for number in unroll(range(rank, pieces_down * pieces_along * _CHUNKS, threads), by=1):
        # Those that follow each other should be neighbours in the source.
        outer, inner = divmod(number // _CHUNKS, max(pieces_down if is_turned else pieces_along, 1))
        row, line = (inner, outer) if is_turned else (outer, inner)
        row, first = row * _PIECE_ROWS, (line * _CHUNKS + number % _CHUNKS) * width
        if row + _PIECE_ROWS <= rows and first + width <= length and has_runs:
            start, steps, across = row * down + first * along, unroll(range(width)), unroll(range(_PIECE_ROWS))
            if is_turned:
                columns = [read_all(vector_at(source, start + j * along, _PIECE_ROWS), True) for j in steps]
                chunks = [[column[i] for column in columns] for i in across]
            else:
                chunks = [read_all(vector_at(source, start + i * down, width)) for i in across]
            for i, chunk in enumerate(chunks):
                write_all(vector_at(copy, (row + i) * copy.strides[0] + first, width), chunk, True)
        else:
            for index in unroll(range(_PIECE_ROWS * width), by=1):
                i, j = row + index % _PIECE_ROWS, first + index // _PIECE_ROWS
                if i < rows and j < length:
                    copy[i, j] = source[i, j]
