"""A grid copies an operand that is misaligned, or runs the wrong way, to a workspace, not in each tile."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from gridwork.core.aliases import Bool, Int
from gridwork.core.dtypes import f32, f64
from gridwork.core.layout.layout import Layout
from gridwork.core.layout.symbolic import ceildiv, surely
from gridwork.core.tensor.tensor import Tensor
from gridwork.frontend.registry import in_cpython
from gridwork.frontend.session import active
from gridwork.lang.numbers.integer_facts import upper_bound
from gridwork.lang.nvidia.hopper.tma import is_known_at_launch
from gridwork.lang.python.ranges import unroll
from gridwork.lang.tensors.access import WIDEST, read_all, write_all
from gridwork.lang.tensors.allocation import workspace
from gridwork.lang.tensors.storage import base_is_aligned
from gridwork.lib.matmul.engines import LEAST_FOR_WGMMA, LINE, core_type, has_chunks, must_be_turned
from gridwork.lib.matmul.problem import Problem
from gridwork.lib.matmul.sources import is_k_major, vector_at
from gridwork.lib.tiles.plan.alignment import holds_at_launch, known_to_hold

if TYPE_CHECKING:
    from gridwork.lib.scopes.base import Scope

_CHUNKS = LINE // WIDEST  # In a line.
_PIECE_ROWS, _MOST_BYTES = 4, 2**30
_SECTOR, _LEAST_TO_REALIGN = 32, 2048
BYTES_FOR_A_THREAD = _PIECE_ROWS * WIDEST


@in_cpython
def with_copies(problem: Problem) -> Problem:
    """The same problem, but with memory for a copy in place of each operand that tensor cores would be slow to get."""
    operands, dtype, capability = (problem.a, problem.b.T), core_type(problem), active().target.capability
    is_large = min(map(upper_bound, problem.shape)) >= LEAST_FOR_WGMMA
    if capability < 80 or not is_large or dtype is f64 or (dtype is f32 and capability != 90):
        return problem
    if not all(x.dtype is dtype and is_known_at_launch(x) and any(surely(n == 1) for n in x.strides) for x in operands):
        return problem
    are_copied = [must_be_turned(operand) or not has_chunks(operand, True) for operand in operands]
    are_copied[1] = are_copied[1] or (capability == 90 and known_to_hold(lambda: _straddles_sectors(problem)))
    size = sum(operand.size * operand.dtype.itemsize for operand in operands)
    if not any(are_copied) or not holds_at_launch(lambda: size <= _MOST_BYTES):
        return problem
    a, b = (
        _memory_for(operand) if is_copied else operand for operand, is_copied in zip(operands, are_copied, strict=True)
    )
    return problem._replace(a=a, b=b.T)


def _straddles_sectors(problem: Problem) -> Bool:
    """Whether `b`'s lines do, and are loaded for enough tiles that a copy pays. TMA takes nearly twice as long then."""
    (m, n, _), b = problem.shape, problem.b
    pitch = b.strides[1 if is_k_major(b.T) else 0] * b.dtype.itemsize
    return (pitch % _SECTOR != 0) & (m >= _LEAST_TO_REALIGN) & (n >= _LEAST_TO_REALIGN)


def _memory_for(operand: Tensor) -> Any:
    if operand.dtype.itemsize == 2 and not is_k_major(operand):
        return _memory_for(operand.T).T
    (rows, length), line = operand.shape, LINE // operand.dtype.itemsize
    memory = workspace(operand.dtype, (rows, ceildiv(length, line) * line), zeroed=False).unchecked()
    return memory._view(Layout._trusted(operand.shape, memory.strides))


def fill_copies(scope: Scope, given: Problem, repacked: Problem) -> None:
    for source, copy in _copies(given, repacked):
        repack(*((copy, source) if is_k_major(copy) else (copy.T, source.T)), scope.rank, scope.size)
    if _copies(given, repacked):
        scope._wait()


@in_cpython
def _copies(given: Problem, repacked: Problem) -> tuple[tuple[Tensor, Tensor], ...]:
    pairs = (given.a, repacked.a), (given.b.T, repacked.b.T)
    return tuple(
        (x, y) for x, y in pairs if given is not repacked and x._storage.address.value is not y._storage.address.value
    )


@in_cpython
def _has_aligned_lines(matrix: Tensor) -> Bool:
    width = WIDEST // matrix.dtype.itemsize
    is_aligned = base_is_aligned(matrix, WIDEST) & (matrix._offset % width == 0) & (matrix.strides[0] % width == 0)
    return _has_lines(matrix) and is_aligned


@in_cpython
def _has_lines(matrix: Tensor) -> bool:
    return surely(matrix.strides[1] == 1)


def repack(copy: Tensor, source: Any, rank: Int, threads: Int) -> None:
    """A thread moves 16 bytes from each of four rows. Eight neighbours write whole lines."""
    (rows, length), (down, along), width = copy.shape, source.strides, WIDEST // copy.dtype.itemsize
    pieces_down, is_turned = ceildiv(rows, _PIECE_ROWS), not is_k_major(source)
    pieces_along = ceildiv(length, width * _CHUNKS)
    has_runs = _has_aligned_lines(source.T) if is_turned else _has_lines(source)
    is_aligned = _has_aligned_lines(source)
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
            elif is_aligned:  # With no test between the loads, they are under way together.
                chunks = [read_all(vector_at(source, start + i * down, width), True) for i in across]
            else:
                chunks = [read_all(vector_at(source, start + i * down, width)) for i in across]
            for i, chunk in enumerate(chunks):
                write_all(vector_at(copy, (row + i) * copy.strides[0] + first, width), chunk, True)
        else:
            for index in unroll(range(_PIECE_ROWS * width), by=1):
                i, j = row + index % _PIECE_ROWS, first + index // _PIECE_ROWS
                if i < rows and j < length:
                    copy[i, j] = source[i, j]
