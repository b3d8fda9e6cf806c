"""Takes a warp's 16 rows of sums out through its own panels of shared memory, with no wait for other warps.

Plain results are rounded, and stored by TMA while the next tile is multiplied. Others come back from the panels with
two columns of many rows in each lane, so that an epilogue reads a bias once for all of them.
"""

from __future__ import annotations

from typing import Any

from gridwork.core.aliases import Bool, Int
from gridwork.core.dtypes import i32, u32
from gridwork.core.layout.symbolic import surely
from gridwork.core.target import WARP_SIZE
from gridwork.core.tensor.tensor import Tensor
from gridwork.frontend.registry import in_cpython
from gridwork.lang.numbers.conversion import bitcast, cast
from gridwork.lang.numbers.narrow_floats import side_by_side
from gridwork.lang.nvidia.hopper.groups import elect
from gridwork.lang.nvidia.hopper.tma import fence_async, tensor_map, tma_commit, tma_store, tma_wait
from gridwork.lang.python.ranges import unroll
from gridwork.lang.tensors.access import WIDEST, read_all, write_all
from gridwork.lang.tensors.storage import base_is_aligned
from gridwork.lang.threads.indices import thread_rank, without_hoisting
from gridwork.lang.threads.synchronisation import synchronise, without_ending_threads
from gridwork.lib.matmul.hopper.jobs import TileIndex
from gridwork.lib.matmul.hopper.plans import LINE, PANEL_BYTES, PANELS, STRATEGY, WgmmaPlan, stacked
from gridwork.lib.matmul.problem import Problem
from gridwork.lib.matmul.sources import is_global, is_shared, vector_at

_ROWS = PANEL_BYTES // LINE
_LINE_WORDS, _PANEL_WORDS, _CHUNK_WORDS = LINE // 4, PANEL_BYTES // 4, WIDEST // 4
_BAND, _ROWS_TOGETHER = PANELS * _LINE_WORDS, 8  # The swizzle repeats after that many.


class Epilogue:
    def __init__(
        self, problem: Problem, plan: WgmmaPlan, scratch: Tensor, warp: Int, origin: Any, shares: Any, is_split: Bool
    ) -> None:
        """`origin` is where the warp's sums start in the tile."""
        self.problem, self.plan, self.origin, self.shares, self.is_split = problem, plan, origin, shares, is_split
        self.warp = warp
        self.words, self.start = scratch.view(u32), plan.epilogue_start // 4 + warp * (PANELS * _PANEL_WORDS)

    def store(self, acc: Any, tile: TileIndex) -> None:
        if self.plan.stores_by_tma:
            without_hoisting(lambda: self._by_tma(acc, tile))
        else:
            without_ending_threads(STRATEGY, without_hoisting, lambda: self._by_lanes(acc, tile))

    def drain(self) -> None:
        if self.plan.stores_by_tma and elect():
            tma_wait(reads_only=self.plan.is_whole_kernel)
            if not self.plan.is_whole_kernel:
                fence_async()

    def _by_tma(self, acc: Any, tile: TileIndex) -> None:
        problem, (top, left) = self.problem, tile.corner(self.plan)
        columns = LINE // problem.out.dtype.itemsize
        map, count = map_of_out(problem), self.plan.width // columns
        panels = min(PANELS, count)
        for number in unroll(range(count)):
            start = self.start + number % panels * _PANEL_WORDS
            if elect():
                tma_wait(panels - 1, reads_only=True)
            synchronise("warp")
            _fill_panel(self.words, start, _rounded(problem, acc[number * columns // 2 :][: columns // 2]))
            fence_async(shared_only=True)
            synchronise("warp")
            if elect():
                corner = i32(tile.batch), i32(top + self.origin[0]), i32(left + self.origin[1] + number * columns)
                tma_store(map, corner, self.words.ptr + start)
                tma_commit()

    def _by_lanes(self, acc: Any, tile: TileIndex) -> None:
        problem, (top, left) = self.problem.of_batch(int(tile.batch)), tile.corner(self.plan)
        col = thread_rank() % WARP_SIZE * 2
        panel, within = self.start + col // _LINE_WORDS * _PANEL_WORDS, col % _LINE_WORDS
        for turn in unroll(range(bands := self.plan.width // _BAND), by=1):
            band = (turn + self.warp) % bands  # So that a warp finds in the cache the bias that another has waited for.
            for number in unroll(range(self.plan.width // _LINE_WORDS)):
                if band == number // 2:
                    pairs = _pairs(acc[number * _LINE_WORDS // 2 :][: _LINE_WORDS // 2])
                    _fill_panel(self.words, self.start + number % 2 * _PANEL_WORDS, pairs)
            synchronise("warp")
            for row in unroll(range(0, _ROWS, _ROWS_TOGETHER), by=1):
                down, across = self.origin[0] + row, self.origin[1] + band * _BAND + col

                def read(i: Int, first: Int = panel + row * _LINE_WORDS) -> Any:
                    return _read_pair(self.words, first + i * _LINE_WORDS + (within ^ i * _CHUNK_WORDS), problem.total)

                if self.is_split:
                    for i in unroll(range(_ROWS_TOGETHER)):
                        self.shares.put(read(i), down + i, across)
                else:
                    _store_pairs(problem, read, top + down, left + across)
            synchronise("warp")


def _store_pairs(problem: Problem, read: Any, top: Int, left: Int) -> None:
    (m, n, _), out = problem.shape, problem.out
    if top + _ROWS_TOGETHER <= m and left + 2 <= n:
        rows = unroll(range(_ROWS_TOGETHER))
        totals = [read(i) for i in rows]
        pairs = [[problem.apply_epilogue(totals[i][j], top + i, left + j) for j in (0, 1)] for i in rows]
        if _has_aligned_pairs(out):
            for i, pair in enumerate(pairs):
                write_all(vector_at(out, (top + i) * out.strides[0] + left, 2), pair, True)
        else:
            for i, pair in enumerate(pairs):
                out[top + i, left], out[top + i, left + 1] = pair
    else:
        for index in unroll(range(2 * min(m - top, _ROWS_TOGETHER)), by=1):
            i, j = divmod(index, 2)
            if left + j < n:
                problem.store(read(i)[j], top + i, left + j)


@in_cpython
def _has_aligned_pairs(out: Tensor) -> Bool:
    if not (is_global(out) or is_shared(out)) or not surely(out.strides[1] == 1):
        return False
    is_aligned = base_is_aligned(out, min(2 * out.dtype.itemsize, WIDEST))
    return is_aligned & (out._offset % 2 == 0) & (out.strides[0] % 2 == 0)


@in_cpython
def map_of_out(problem: Problem) -> Any:
    return tensor_map(stacked(problem, 2), (1, _ROWS, LINE // problem.out.dtype.itemsize), LINE)


@in_cpython
def _pairs(numbers: Any) -> list[Any]:
    words = [bitcast(number, u32) for number in numbers]
    return [words[first : first + 2] for first in range(0, len(words), 2)]


@in_cpython
def _rounded(problem: Problem, acc: Any) -> list[Any]:
    """For each two neighbours in a row, their words in `out`."""
    dtype, values = problem.out.dtype, acc if problem.is_unscaled else [problem.alpha * total for total in acc]
    if dtype.itemsize == 4:
        return _pairs([cast(dtype, value) for value in values])
    return [[side_by_side([cast(dtype, value) for value in values[i : i + 2]])] for i in range(0, len(values), 2)]


@in_cpython
def _fill_panel(words: Tensor, start: Int, pairs: list[Any]) -> None:
    """Write a warp's sums to a panel, swizzled as TMA's are.

    A lane has two neighbours in each 8 columns of rows `lane // 4` and 8 below.
    """
    lane, size = thread_rank() % WARP_SIZE, len(pairs[0])
    line, within = start + (lane >> 2) * _LINE_WORDS, (lane & 3) * size ^ lane >> 2 << 2
    for eighth in range(len(pairs) // 2):
        offset = line + (within ^ eighth * 4 * size)
        for half in (0, 1):
            write_all(vector_at(words, offset + half * 8 * _LINE_WORDS, size), pairs[2 * eighth + half], True)


@in_cpython
def _read_pair(words: Tensor, offset: Int, dtype: Any) -> tuple[Any, ...]:
    return tuple(bitcast(word, dtype) for word in read_all(vector_at(words, offset, 2), True))
