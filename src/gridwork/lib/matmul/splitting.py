"""For an output of too few tiles to fill a GPU: blocks share K out, and their sums are added afterwards."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from gridwork.core.aliases import Int
from gridwork.lang.python.ranges import unroll
from gridwork.lang.tensors.access import read_all, write_all
from gridwork.lang.tensors.allocation import workspace
from gridwork.lang.threads.indices import block_idx, grid_dim
from gridwork.lib.matmul.jobs import Jobs
from gridwork.lib.matmul.problem import Problem
from gridwork.lib.matmul.sources import is_global, vector_at

if TYPE_CHECKING:
    from gridwork.lib.scopes.base import Scope

_RUN, _READ_TOGETHER = 4, 12  # Each wait for memory should bring in many sums.


class Shares:
    """A tile of sums for each block. The one at `index` in its scope has share `index % splits` of a tile."""

    def __init__(self, problem: Problem, tile: tuple[int, int], index: Int) -> None:
        self.problem, self.tile, self.index = problem, tile, index
        # Each block of the grid has its own, since other parts of the grid may be making this same call.
        shape = grid_dim.x * grid_dim.y * grid_dim.z, tile[0] * tile[1]
        everyone = workspace(problem.total, shape, zeroed=False).unchecked()
        self.acc = everyone[(block_idx.z * grid_dim.y + block_idx.y) * grid_dim.x + block_idx.x - index :]

    def put(self, holder: Scope, sums: Any) -> None:
        holder.store(self.acc[self.index].reshape(self.tile), sums)

    def add_up(self, scope: Scope, jobs: Jobs) -> None:
        """Add each tile's shares and store the result. They are added in order, so that the bits repeat."""
        (height, width), (m, n, _) = self.tile, self.problem.shape
        tiles, splits = int(jobs.tiles), int(jobs.splits)
        scope._wait()
        for index in unroll(range(scope.rank * _RUN, tiles * height * width, scope.size * _RUN), by=1):
            number, within = divmod(index, height * width)
            top, left = jobs.corner(jobs.tile(number))
            row, col = top + within // width, left + within % width
            if row < m and col < n:
                _store_run(self.problem, self._totals(number * splits, splits, within), row, col)

    def _totals(self, first: Int, splits: Int, within: Int) -> Any:
        totals = (self.problem.total(0),) * _RUN
        for start in unroll(range(0, splits, _READ_TOGETHER), by=1):
            shares = [start + i for i in unroll(range(_READ_TOGETHER))]
            runs = [read_all(vector_at(self.acc[first + min(i, splits - 1)], within, _RUN), True) for i in shares]
            for share, run in zip(shares, runs, strict=True):
                if share < splits:
                    totals = tuple([total + x for total, x in zip(totals, run, strict=True)])
        return totals


def _store_run(problem: Problem, totals: Any, row: Int, col: Int) -> None:
    """Finish and store neighbours in a row, as far as they are inside `out`."""
    out, n = problem.out, problem.shape[1]
    if is_global(out) and out.strides[1] == 1 and col + len(totals) <= n:
        values = [problem.apply_epilogue(total, row, col + j) for j, total in enumerate(totals)]
        write_all(vector_at(out, row * out.strides[0] + col, len(values)), values, False)
    else:
        for j in unroll(range(min(n - col, len(totals))), by=1):
            problem.store(totals[j], row, col + j)
