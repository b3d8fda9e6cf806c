"""Elementwise work on a CPU, where rows are too short to fill its lanes.

A block packs some rows end to end, for each tensor that is not dense, and then takes them as one long row. A tensor of
rank 1 is dense.
"""

from typing import Any

from gridwork.core.target import WARP_SIZE
from gridwork.core.tensor.tensor import Tensor
from gridwork.lang.python.ranges import unroll
from gridwork.lang.tensors.allocation import shared
from gridwork.lang.threads.indices import block_idx, thread_idx
from gridwork.lib.matmul.sources import vector_at
from gridwork.lib.scopes import warp
from gridwork.ops.builtin.elementwise.kernels import coordinates, each, evaluate

ELEMENTS_PER_BLOCK = 2048  # So that they stay in the nearest cache.
_RUN = 8  # Elements that are moved at once. Each quarter of the warp takes the same ones, so it is one instruction.


def in_short_rows(function: Any, size: int, width: int, rows: int, inner_axes: Any, outs: Any, *operands: Any) -> None:
    """Each block takes so many `rows`. `inner_axes` are for the number of a row."""
    first = block_idx.x * rows
    count = min(rows * width, size - first * width)

    def as_one_row(item: Any) -> Any:
        if not isinstance(item, Tensor):
            return item
        return item[first * width :] if item.ndim == 1 else shared(item.dtype, ELEMENTS_PER_BLOCK + _RUN)

    def move_all(move: Any, items: Any, buffers: Any) -> None:
        warp.sync()
        for item, packed in zip(items, buffers, strict=True):
            if isinstance(item, Tensor) and item.ndim > 1:
                row, done = first, 0
                while done < count:
                    *outer, top = coordinates(row, inner_axes)
                    matrix = item[tuple(outer)][top:][: first + rows - row]
                    move(matrix, packed[done:])
                    row, done = row + len(matrix), done + len(matrix) * width
        warp.sync()

    sources, targets = tuple([as_one_row(item) for item in operands]), tuple([as_one_row(item) for item in outs])
    move_all(_pack, operands, sources)
    for base in unroll(range(0, count, WARP_SIZE), by=1):
        if (index := base + thread_idx.x) < count:
            results = evaluate(function, *[item[index] if isinstance(item, Tensor) else item for item in sources])
            for target, result in zip(targets, each(results), strict=True):
                target[index] = result
    move_all(_unpack, outs, targets)


def _pack(matrix: Tensor, packed: Tensor) -> None:
    """A row's last run may go too far, and then the next row overwrites the excess."""
    (height, width), (down, along) = matrix.shape, matrix.strides
    memory, lane = vector_at(matrix, 0, 1), thread_idx.x % _RUN
    if along == 0:
        for row in unroll(range(height), by=1):
            for base in unroll(range(0, width, _RUN), by=1):
                packed[row * width + base + lane] = memory[row * down]
    elif along == 1 and width >= _RUN:
        _in_runs(height, width, packed, width, memory, down)
    else:
        whole = max(height - _RUN, 0) if along == 1 and down > 0 else 0  # Their runs end within the matrix.
        for row in unroll(range(whole), by=1):
            packed[row * width + lane] = memory[row * down + lane]
        for column in unroll(range(width), by=1):
            for row in unroll(range(whole, height), by=1):
                packed[row * width + column] = memory[row * down + column * along]


def _unpack(matrix: Tensor, packed: Tensor) -> None:
    (height, width), (down, along), memory = matrix.shape, matrix.strides, vector_at(matrix, 0, 1)
    if along == 1 and width >= _RUN:
        _in_runs(height, width, memory, down, packed, width)
    else:
        for column in unroll(range(width), by=1):
            for row in unroll(range(height), by=1):
                memory[row * down + column * along] = packed[row * width + column]


def _in_runs(height: int, width: int, target: Tensor, target_step: int, source: Tensor, source_step: int) -> None:
    """A row's last run overlaps the one before."""
    for row in unroll(range(height), by=1):
        for base in unroll(range(0, width, _RUN), by=1):
            column = min(base, width - _RUN) + thread_idx.x % _RUN
            target[row * target_step + column] = source[row * source_step + column]
