"""Copies one step of an operand into a block's shared memory, with zeros past the operand's edges."""

from __future__ import annotations

from typing import Any

from gridwork.core.aliases import Bool
from gridwork.core.layout.symbolic import surely
from gridwork.core.tensor.tensor import Tensor
from gridwork.frontend.registry import in_cpython
from gridwork.frontend.session import active
from gridwork.lang.nvidia.tensor_cores import cp_async
from gridwork.lang.python.ranges import unroll
from gridwork.lang.tensors.access import WIDEST, read_all, write_all
from gridwork.lang.tensors.storage import base_is_aligned
from gridwork.lang.threads.indices import pinned, thread_rank, without_hoisting
from gridwork.lib.matmul.sources import Staged, is_global, is_shared, vector_at


@in_cpython
def has_aligned_lines(matrix: Tensor) -> Bool:
    """Whether each line is contiguous, and starts at a multiple of 16 bytes."""
    if not (is_global(matrix) or is_shared(matrix)) or not surely(matrix.strides[1] == 1):
        return False
    width = WIDEST // matrix.dtype.itemsize
    return base_is_aligned(matrix, WIDEST) & (matrix._offset % width == 0) & (matrix.strides[0] % width == 0)


@in_cpython
def _can_copy_async(matrix: Tensor, tile: Staged) -> bool:
    return active().target.capability >= 80 and is_global(matrix) and matrix.dtype is tile.dtype


def stage(tile: Staged, shape: tuple[int, int], operand: Tensor, corner: Any, threads: int) -> None:
    """Start to fill `tile` with the (rows, K) `shape` of `operand` at `corner`. The first `threads` threads do it."""
    # From here on, both axes are in memory's order: a line, and a place along it.
    order = 1 if tile.k_major else -1
    matrix = operand if tile.k_major else operand.T
    (lines, length), (first_line, first) = shape[::order], corner[::order]
    width, is_async = WIDEST // tile.dtype.itemsize, _can_copy_async(matrix, tile)
    per_line = min(length // width, threads)
    line_step, step = threads // per_line, per_line * width
    is_chunked = matrix.dtype is tile.dtype and has_aligned_lines(matrix)
    # Half of all f64 matrices have lines that are not aligned, and an element is half a chunk.
    has_halves = is_async and width == 2 and tile.dtype.real is tile.dtype and surely(matrix.strides[1] == 1)

    def inside() -> None:
        line, along = thread_rank() // per_line, thread_rank() % per_line * width
        if line >= min(lines, line_step):
            return
        start = (first_line + line) * matrix.strides[0] + first + along
        moves = [(i, j) for i in unroll(range(0, lines, line_step)) for j in unroll(range(0, length, step))]
        targets = [tile.chunk((line, along)[::order], move[::order]) for move in moves]
        pitch = pinned(line_step * matrix.strides[0])
        chunks = [vector_at(matrix, start + i // line_step * pitch + j, width) for i, j in moves]
        if has_halves and not is_chunked:
            for target, chunk in zip(targets, chunks, strict=True):
                for e in (0, 1):
                    cp_async(target[e:], chunk[e:], tile.dtype.itemsize)
        elif is_async:
            for target, chunk in zip(targets, chunks, strict=True):
                cp_async(target, chunk)
        else:
            for target, values in zip(targets, [read_all(chunk, True) for chunk in chunks], strict=True):
                write_all(target, values, True)

    def at_an_edge() -> None:
        for number in unroll(range(thread_rank(), lines * length // width, threads), by=1):
            i, j = divmod(number * width, length)
            target, row, col = tile.chunk((i, j)[::order], (0, 0)), first_line + i, first + j
            count = max(min(matrix.shape[1] - col, width), 0) if row < matrix.shape[0] else 0
            if is_async and is_chunked:
                chunk = vector_at(matrix, row * matrix.strides[0] + col, width)
                cp_async(target, chunk, WIDEST, count * tile.dtype.itemsize)
            elif is_async and tile.dtype.itemsize == tile.dtype.real.itemsize >= 4:
                for e in unroll(range(width)):
                    element = vector_at(matrix, row * matrix.strides[0] + (col + e) * matrix.strides[1], 1)
                    cp_async(target[e:], element, tile.dtype.itemsize, e < count)
            else:
                zero = tile.dtype(0)
                values = [tile.dtype(matrix[row, col + e]) if e < count else zero for e in unroll(range(width))]
                write_all(target, values, True)

    if (has_halves or is_chunked) and first_line + lines <= matrix.shape[0] and first + length <= matrix.shape[1]:
        without_hoisting(inside)
    elif thread_rank() < threads:
        without_hoisting(at_an_edge)
