"""For CPUs. One thread of each block takes tiles of the output, and works through them with the whole core.

A tile goes through K in slices. The slice of `b` is packed to fit the second-level cache, and then each strip of a
few rows of `a` is packed to fit the first. A microtile of that strip's sums stays in registers for the whole slice.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, NamedTuple

from gridwork.core import settings
from gridwork.core.aliases import Bool, Int
from gridwork.core.dtypes import DType, f32
from gridwork.core.layout.symbolic import ceildiv, is_static, surely
from gridwork.core.target import CPU_LINE_BYTES, WARP_SIZE
from gridwork.core.tensor.tensor import Tensor
from gridwork.frontend.registry import in_cpython
from gridwork.frontend.session import active
from gridwork.lang.numbers.integer_facts import upper_bound
from gridwork.lang.python.ranges import unroll
from gridwork.lang.tensors.access import strided_parts
from gridwork.lang.threads.indices import block_dim
from gridwork.lang.threads.vector_lanes import can_take_lanes, scratch, with_lanes
from gridwork.lib.matmul import plain
from gridwork.lib.matmul.problem import Problem
from gridwork.lib.matmul.sources import is_global, vector_at

if TYPE_CHECKING:
    from gridwork.lib.scopes.base import Scope

_DEPTH, _ROWS, _COLS = 256, 1024, 512  # The most of a slice, and of a tile of `f32`.
_PACKING_COST = 24  # Of an element, in multiplications.
_PAD = 16  # Keeps rows out of each other's cache sets.
_MOST_UNPACKED = 32**3


class _Sizes(NamedTuple):
    packed: DType  # The type that is multiplied.
    width: int  # Of a microtile. The 32 lanes cover `32 // width` rows of it at a time.
    height: int
    depth: int  # Of a slice.
    most_rows: int  # Of a tile.
    most_columns: int


def _round_up(number: Any, step: Int) -> Int:
    return ceildiv(number, step) * step


@in_cpython
def _sizes(problem: Problem) -> _Sizes:
    (m, n, k), features = problem.shape, active().target.features.split(",")
    # A slice's sums of 8-bit integers are exact in `f32`.
    packed = f32 if problem.a.dtype.bits == problem.b.dtype.bits == 8 else problem.total
    # Two registers across, and sums that fill three quarters of the registers.
    row_bytes, most_accumulators = (128, 24 * 64) if "+avx512f" in features else (64, 12 * 32)
    width = max(row_bytes // packed.itemsize, 4)
    while is_static(n) and width > 4 and n <= width // 2:
        width //= 2
    step = WARP_SIZE // width
    height = max(most_accumulators // (WARP_SIZE * packed.itemsize), 1) * step
    if is_static(m) and m:
        height = _round_up(ceildiv(m, ceildiv(m, height)), step)
    limits = (k, _DEPTH, WARP_SIZE), (m, _ROWS, height), (n, _COLS * 4 // packed.itemsize, WARP_SIZE)
    extents = (_round_up(max(min(upper_bound(extent), most), 1), step) for extent, most, step in limits)
    return _Sizes(packed, width, height, *extents)


@in_cpython
def _is_worth_packing(scope: Scope, problem: Problem) -> bool:
    """Whether to pack. Small matrices of a few threads each are better done side by side in a warp's lanes."""
    is_small = math.prod(map(upper_bound, problem.shape)) <= _MOST_UNPACKED
    return can_take_lanes() and not (is_small and not scope._has_whole_warps)


@in_cpython
def _runs_down(tensor: Tensor) -> bool:
    """Whether neighbours in a column are known to be neighbours in memory, and those in a row are not."""
    down, across = strided_parts(tensor)[0].strides
    return surely(down == 1) and not surely(across == 1)


@in_cpython
def _cores() -> int:
    return settings.cpu_threads()


def multiply(scope: Scope, problem: Problem) -> None:
    if not _is_worth_packing(scope, problem):
        plain.multiply(scope, problem)
        return
    threads = block_dim.x * block_dim.y * block_dim.z
    if scope.rank % threads == 0:
        if scope._name == "grid":
            _multiply_share(problem, scope.rank // threads, max(scope.size // threads, 1))
        else:
            _multiply_share(problem, 0, 1)


def _multiply_share(problem: Problem, worker: Int, workers: Int) -> None:
    """Do this worker's share. One thread makes the call for each."""
    problem = problem.transposed() if _runs_down(problem.out) else problem
    sizes = _sizes(problem)
    m, n, _ = problem.shape
    rows, columns = _tile_shape(m, n, sizes, max(min(workers, _cores()), 1))
    across = max(ceildiv(n, columns), 1)
    tiles = ceildiv(m, rows) * ceildiv(n, columns)

    def work(lane: Int) -> None:
        for tile in range(ceildiv(worker * tiles, workers), ceildiv((worker + 1) * tiles, workers)):
            top, left = tile // across * rows, tile % across * columns
            _multiply_tile(problem, sizes, lane, top, left, min(rows, m - top), min(columns, n - left))

    with_lanes(work)


def _tile_shape(m: Int, n: Int, sizes: _Sizes, cores: Int) -> tuple[Any, Any]:
    """The rows and columns that should let the cores finish soonest."""
    least_down, least_across = max(ceildiv(m, sizes.most_rows), 1), max(ceildiv(n, sizes.most_columns), 1)
    best, least_time = (1, 1), -1
    for down in range(least_down, least_down + cores):
        rounds = ceildiv(down * least_across, cores)
        rows = max(_round_up(ceildiv(m, down), sizes.height), 1)
        columns = max(_round_up(ceildiv(n, max(rounds * cores // down, 1)), sizes.width), 1)
        time = rounds * (rows * columns + _PACKING_COST * (rows + columns))
        if least_time < 0 or time < least_time:
            best, least_time = (rows, columns), time
    return best


def _multiply_tile(problem: Problem, sizes: _Sizes, lane: Int, top: Int, left: Int, rows: Any, columns: Int) -> None:
    packed, width, height, depth, most_rows, most_columns = sizes
    k = problem.shape[2]
    panels = scratch(packed, (most_columns // width, depth + 1, width))
    if _runs_down(problem.a):
        strips = scratch(packed, (depth, _round_up(height, WARP_SIZE))).T
    else:
        strips = scratch(packed, (height, depth + _PAD))
    together = len(strips) // height * height  # The rows that are packed at once.
    acc = scratch(problem.total, (most_rows, most_columns + _PAD))
    slices = max(ceildiv(k, depth), 1)
    for part in range(slices):
        first = part * depth
        steps = min(k - first, depth)
        _pack_b(panels, problem.b, lane, first, left, steps, columns)
        for row in range(0, rows, height):
            count = min(rows - row, height)
            if row % together == 0:
                _pack_a(strips, problem.a, lane, top + row, first, min(rows - row, together), steps)
            strip, kept = strips[row % together :], row if slices > 1 else 0
            for panel in range(ceildiv(columns, width)):
                _microkernel(acc, kept, panel * width, strip, panels[panel], sizes, lane, steps, part == 0)
            if part == slices - 1:
                for i in range(count):
                    _store_row(problem, acc[kept + i], lane, top + row + i, left, columns, top + rows)


@in_cpython
def _has_plain_rows(matrix: Tensor) -> bool:
    return not matrix._parts and is_global(matrix) and surely(matrix.strides[1] == 1)


def _read_run(matrix: Any, row: Int, first: Int, lane: Int) -> Any:
    """`matrix[row, first + lane]`, or anything past the row's end. Masks are slow, so it reads on where it can."""
    if _has_plain_rows(matrix):
        (rows, columns), pitch = matrix.shape, matrix.strides[0]
        if first + WARP_SIZE <= columns + (rows - 1 - row) * max(pitch, 0):
            return vector_at(matrix, row * pitch + first, WARP_SIZE)[lane]
    return matrix[row, first + lane] if first + lane < matrix.shape[1] else matrix.dtype(0)


def _store_row(problem: Problem, totals: Tensor, lane: Int, row: Int, left: Int, columns: Int, bottom: Int) -> None:
    """With nothing to read first, a run may spill into the rows down to `bottom`, since they are written later."""
    out, room = problem.out, 0
    if _has_plain_rows(out) and problem.epilogue is None and problem.beta == 0 and out.strides[0] == columns:
        room = (bottom - row) * columns
    for j in range(0, columns, WARP_SIZE):
        if _has_plain_rows(out) and problem.epilogue is None and j + WARP_SIZE <= room:
            value = totals[j + lane] if problem.is_unscaled else problem.alpha * totals[j + lane]
            vector_at(out, row * columns + left + j, WARP_SIZE)[lane] = value
        elif j + lane < columns:
            problem.store(totals[j + lane], row, left + j + lane)


def _pack_a(strips: Tensor, a: Any, lane: Int, top: Int, first: Int, rows: Any, steps: Int) -> None:
    if _runs_down(a):
        for step in range(steps):
            for i in unroll(range(0, len(strips), WARP_SIZE)):
                strips[i + lane, step] = strips.dtype(_read_run(a.T, first + step, top + i, lane))
    else:
        for i in range(len(strips)):
            for step in range(0, steps, WARP_SIZE):
                strips[i, step + lane] = strips.dtype(_read_run(a, top + min(i, rows - 1), first + step, lane))


def _pack_b(panels: Tensor, b: Any, lane: Int, first: Int, left: Int, steps: Int, columns: Int) -> None:
    dtype, width = panels.dtype, panels.shape[2]
    line = CPU_LINE_BYTES // b.dtype.itemsize
    if _runs_down(b) and b.dtype.itemsize >= 4 and steps >= line:  # Whole lines are transposed by shuffles.
        for j in range(0, columns, WARP_SIZE):
            column = left + min(j + lane, columns - 1)
            for base in unroll(range(0, steps, line), by=1):
                step = min(base, steps - line)
                for r, value in enumerate([b[first + step + r, column] for r in range(line)]):
                    panels[j // width + lane // width, step + r, lane % width] = dtype(value)
    elif _runs_down(b) and b.dtype.itemsize < 4 and steps >= line:
        for j in range(_round_up(columns, width)):
            column = left + min(j, columns - 1)
            for step in range(0, steps, WARP_SIZE):
                panels[j // width, step + lane, j % width] = dtype(_read_run(b.T, column, first + step, lane))
    else:
        for step in range(steps):
            for j in range(0, columns, WARP_SIZE):
                value = dtype(_read_run(b, first + step, left + j, lane))
                panels[j // width + lane // width, step, lane % width] = value


def _microkernel(
    acc: Any, top: Int, left: Int, strip: Tensor, panel: Tensor, sizes: _Sizes, lane: Int, steps: Int, is_first: Bool
) -> None:
    rows, column = (
        [i + lane // sizes.width for i in range(0, sizes.height, WARP_SIZE // sizes.width)],
        lane % sizes.width,
    )
    totals = [sizes.packed(0) for _ in rows]
    for step in unroll(range(steps), by=2):
        right = panel[step, column]
        totals = [total + strip[row, step] * right for total, row in zip(totals, rows, strict=True)]
    totals = [acc.dtype(total) for total in totals]
    if not is_first:
        totals = [total + acc[top + row, left + column] for total, row in zip(totals, rows, strict=True)]
    for total, row in zip(totals, rows, strict=True):
        acc[top + row, left + column] = total
