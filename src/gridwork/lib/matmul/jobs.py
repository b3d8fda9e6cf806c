"""The order in which blocks, or warps, take tiles. It is in 32 bits, since a longer division would stall them."""

from __future__ import annotations

from typing import Any, NamedTuple

from gridwork.core.aliases import Int
from gridwork.core.dtypes import i64, u32
from gridwork.core.layout.symbolic import ceildiv, is_static, maximum, minimum, select
from gridwork.frontend.registry import in_cpython
from gridwork.frontend.session import active
from gridwork.lang.numbers.conversion import cast
from gridwork.lang.numbers.integer_facts import upper_bound
from gridwork.lang.threads.indices import pinned
from gridwork.lib.matmul.plans import LEAST_SPLIT_DEPTH, Tiling
from gridwork.lib.matmul.problem import Problem

_GROUP_HEIGHT = 2048  # Blocks that run at the same time go down this many rows before across, to share the L2 cache.
_MOST_STEPS = 2**30 - 1  # As a mask, it lets a step's place in the rings be worked out in 32 bits.


class Columns(NamedTuple):
    """From `first * unit` up to `stop`, which is at a tile's edge or the matrix's."""

    first: Any
    unit: int
    stop: Any


class Jobs(NamedTuple):
    """A job is one share of K for a tile, or for a cluster's column of tiles. This block does every `stride`-th."""

    first: Any
    stride: Any
    tiles: Any
    splits: Any
    steps: Any
    share: Any  # How many steps one job has.
    down: Any
    across: Any
    tiling: Tiling
    columns: Columns
    group: int  # How many rows of jobs go together. 0 if all do.
    cluster: int
    rank: Any  # In the cluster.
    is_batched: bool

    @property
    def count(self) -> Int:
        return self.tiles * self.splits

    @in_cpython
    def span(self, job: Int) -> tuple[Any, Any]:
        """The start and the stop of a job's steps along K."""
        start = cast(u32, job) % _positive(self.splits) * self.share
        return start, minimum(start + self.share, self.steps)

    @in_cpython
    def tile_of(self, job: Int) -> tuple[Any, Any, Any]:
        return self.tile(cast(u32, job) // _positive(self.splits))

    @in_cpython
    def tile(self, number: Any) -> tuple[Any, Any, Any]:
        """Its batch, its row and its column, each counted in tiles."""
        batch, number = cast(u32, 0), cast(u32, number)
        if self.is_batched:
            batch, number = _divided(number, self.down * self.across)
        if not self.group:
            col, row = _divided(number, self.down)
            return batch, row * self.cluster + self.rank, col
        group, within = _divided(number, self.across * self.group)
        col, row = _divided(within, minimum(self.down - group * self.group, self.group))
        # Every other group goes backwards, and so starts with the columns that are still in the cache.
        col = select(group % 2 == 0, col, self.across - 1 - col)
        return batch, (group * self.group + row) * self.cluster + self.rank, col

    def corner(self, tile: tuple[Any, Any, Any]) -> tuple[Int, Int]:
        first = int(self.columns.first) * self.columns.unit
        return int(tile[1]) * self.tiling.height, int(tile[2]) * self.tiling.width + first


def _positive(divisor: Int) -> Int:
    return maximum(divisor, 1)


def _divided(number: Any, divisor: Int) -> tuple[Any, Any]:
    quotient = number // _positive(divisor)
    return quotient, number - quotient * divisor


@in_cpython
def jobs_for(
    problem: Problem, tiling: Tiling, block: Int, blocks: Int, columns: Columns | None = None, cluster: int = 1
) -> Jobs:
    """For one of those that share the columns, which by default are all. A negative `block` has no job."""
    (m, n, k), sizes = problem.shape, (tiling.height * cluster, tiling.width, tiling.depth)
    columns = columns or Columns(0, 1, n)
    extents = m, columns.stop - cast(i64, columns.first) * columns.unit, k
    down, across, steps = (cast(u32, ceildiv(*pair)) for pair in zip(extents, sizes, strict=True))
    if tiling.stages and active().target.capability:  # Or what follows would be hoisted, and hold registers.
        down, across, steps, block, blocks = (
            x if is_static(x) else pinned(cast(u32, x)) for x in (down, across, steps, block, blocks)
        )
        steps = steps & _MOST_STEPS
    tiles = down * across * cast(u32, problem.batch[0] if problem.batch else 1)
    block, stride = cast(u32, block), _positive(cast(u32, blocks) // cluster)
    splits, share = 1, steps
    if tiling.splits_k:
        wanted = minimum(stride // _positive(tiles), steps // (LEAST_SPLIT_DEPTH // tiling.depth))
        share = ceildiv(steps, _positive(wanted))
        splits = _positive(ceildiv(steps, _positive(share)))
    group = max(_GROUP_HEIGHT // sizes[0], 1) if upper_bound(m) > _GROUP_HEIGHT else 0
    order = tiling, columns, group, cluster, block % cluster, problem.batch is not None
    return Jobs(block // cluster, stride, tiles, splits, steps, share, down, across, *order)
