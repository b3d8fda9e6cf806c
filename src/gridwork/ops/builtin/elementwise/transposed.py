"""Elementwise work where an operand runs down the columns of the result. Each tile of it is turned in shared memory."""

from typing import Any

from gridwork.core.target import CPU_LINE_BYTES, WARP_SIZE
from gridwork.core.tensor.annotations import CompiledIn
from gridwork.core.tensor.tensor import Tensor
from gridwork.lang.python.compile_time import target
from gridwork.lang.python.ranges import unroll
from gridwork.lang.tensors.allocation import shared
from gridwork.lang.threads.indices import block_idx, thread_idx
from gridwork.lib.scopes import barrier
from gridwork.ops.builtin.elementwise.kernels import coordinates, each, evaluate

ON_CPU, ON_GPU = (64, 128, 1), (32, 32, 8)  # A tile's rows and columns, and its block's warps.
LEAST_SIDE = 16


def in_tiles(function: Any, turned: CompiledIn, inner_axes: Any, outs: Any, *operands: Any) -> None:
    """Each block takes a tile of the last two axes. `turned` says which operands run down."""
    rows, columns, warps = ON_CPU if target.kind == "cpu" else ON_GPU
    *outer, down, across = coordinates(block_idx.x, inner_axes)
    (own, lane), top, left = divmod(thread_idx.x, WARP_SIZE), down * rows, across * columns
    height, width = min(outs[0].shape[-2] - top, rows), min(outs[0].shape[-1] - left, columns)
    shares = tuple([own + r * warps for r in range(1 if target.kind == "cpu" else rows // warps)])  # Loaded together.
    step = len(shares) * warps

    def turn(matrix: Tensor) -> Tensor:
        if target.kind == "cpu" and matrix.dtype.itemsize >= 4:
            return _turned_by_lines(matrix, top, left, height, width)
        tile, part = shared(matrix.dtype, (rows, columns + 1)), matrix[top:, left:]  # Padded against bank conflicts.
        for first in unroll(range(0, columns, step), by=1):
            places = [(base + lane, first + share) for base in range(0, rows, WARP_SIZE) for share in shares]
            values = [part[at] if is_inside(*at) else matrix.dtype(0) for at in places]
            for at, value in zip(places, values, strict=True):
                tile[at] = value
        return tile

    def is_inside(row: Any, column: Any) -> Any:
        return (row < height) & (column < width)

    def element(item: Any, is_turned: bool, row: Any, column: Any) -> Any:
        if is_turned or not isinstance(item, Tensor):
            return item[row, column] if is_turned else item
        return item[(*outer, top + row, left + column)] if is_inside(row, column) else item.dtype(0)

    pairs = [(turn(x[tuple(outer)]) if turns else x, turns) for x, turns in zip(operands, turned, strict=True)]
    barrier()
    for first in unroll(range(0, rows if rows == step else height, step), by=1):
        for base in unroll(range(0, columns if columns == WARP_SIZE else width, WARP_SIZE), by=1):
            places = [(first + share, base + lane) for share in shares]
            given = [[element(*pair, *at) for pair in pairs] for at in places]
            for (row, column), values in zip(places, given, strict=True):
                if is_inside(row, column):
                    for out, result in zip(outs, each(evaluate(function, *values)), strict=True):
                        out[(*outer, top + row, left + column)] = result


def _turned_by_lines(matrix: Tensor, top: Any, left: Any, height: Any, width: Any) -> Tensor:
    """Each lane reads whole lines of its column, which a CPU turns by shuffles. The last may start above the tile."""
    (rows, columns, _), line = ON_CPU, CPU_LINE_BYTES // matrix.dtype.itemsize
    tile = shared(matrix.dtype, (line + rows, columns + line))
    for base in unroll(range(0, width, WARP_SIZE), by=1):
        column = matrix[:, left + min(base + thread_idx.x, width - 1)]
        for first in unroll(range(0, height, line), by=1):
            start = min(first, height - line)
            for r, value in enumerate([column[top + start + r] for r in range(line)]):
                tile[line + start + r, base + thread_idx.x] = value
    return tile[line:]
