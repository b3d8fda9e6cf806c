"""A few vectors times a matrix whose rows are contiguous, on a CPU. It streams along them, with its sums in a cache."""

from typing import Any

from gridwork.core.layout.symbolic import ceildiv
from gridwork.core.target import WARP_SIZE
from gridwork.core.tensor.annotations import CompiledIn
from gridwork.core.tensor.tensor import Tensor
from gridwork.lang.python.ranges import unroll
from gridwork.lang.tensors.allocation import shared
from gridwork.lang.threads.indices import block_idx, thread_idx
from gridwork.ops.builtin.elementwise.kernels import coordinates
from gridwork.ops.builtin.elementwise.launch import divisor
from gridwork.ops.builtin.rows import partition
from gridwork.runtime.device import Queue

PIECE = 2048  # Of K. More would let rounding build up.
_SUM_BYTES, _ROWS_TOGETHER = 16 * 1024, 8


@partition.unchecked
def _add_rows(count: CompiledIn, kind: Any, matrix: Tensor, vectors: Tensor, out: Tensor, axes: Any, span: int) -> None:
    """A block takes `span` columns of one piece. Its last run overlaps the one before, and so needs no mask."""
    (piece, batch, part), lane = coordinates(block_idx.x, axes), thread_idx.x
    (_, k, n), sums = matrix.shape, shared(kind, (count, _SUM_BYTES // (count * kind.itemsize)))
    left, stop = part * span, min((piece + 1) * PIECE, k)
    columns = min(span, n - left)

    def add(first: int, rows: int) -> None:
        factors = [[kind(vectors[batch, v, first + r]) for r in range(rows)] for v in range(count)]
        for base in unroll(range(0, columns, WARP_SIZE), by=1):
            column, totals = min(left + base, n - WARP_SIZE) + lane, [sums[v, base + lane] for v in range(count)]
            for r in unroll(range(rows)):
                value = kind(matrix[batch, first + r, column])
                totals = [total + factors[v][r] * value for v, total in enumerate(totals)]
            for v, total in enumerate(totals):
                sums[v, base + lane] = total

    for base in unroll(range(0, columns, WARP_SIZE), by=1):
        for v in unroll(range(count)):
            sums[v, base + lane] = 0
    rest = stop - stop % _ROWS_TOGETHER
    for first in unroll(range(piece * PIECE, rest, _ROWS_TOGETHER), by=1):
        add(first, _ROWS_TOGETHER)
    for first in unroll(range(rest, stop), by=1):
        add(first, 1)
    for v in range(count):
        for base in unroll(range(left, left + columns, WARP_SIZE), by=1):
            if (column := min(base, n - WARP_SIZE) + lane) >= base:
                out[piece, batch, v, column] = sums[v, base - left + lane]


def launch(queue: Queue, kind: Any, matrix: Tensor, vectors: Tensor, out: Tensor) -> None:
    """`out[piece, batch] = vectors[batch] @ matrix[batch]`, over a `PIECE` of K. It has at least a warp's columns."""
    pieces, batches, count, n = out.shape
    runs, most = ceildiv(n, WARP_SIZE), _SUM_BYTES // (count * kind.itemsize) // WARP_SIZE
    parts = max(ceildiv(runs, most), min(ceildiv(queue.device.compute_units, pieces * batches), runs // 8))
    span = ceildiv(runs, parts) * WARP_SIZE
    axes = divisor(batches), divisor(parts := ceildiv(n, span))
    partition.launch(
        _add_rows, queue, pieces * batches * parts, WARP_SIZE, count, kind, matrix, vectors, out, axes, span
    )
