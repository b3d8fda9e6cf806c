"""The order in which blocks take tiles. It is all in 32 bits, since a longer division would stall the tensor cores."""

from __future__ import annotations

from typing import Any, NamedTuple

from gridwork.core.aliases import Int
from gridwork.core.dtypes import u32
from gridwork.core.layout.symbolic import ceildiv, maximum, minimum, select
from gridwork.frontend.registry import in_cpython
from gridwork.lang.numbers.conversion import cast
from gridwork.lib.matmul.hopper.plans import LEAST_SPLIT_DEPTH, WgmmaPlan
from gridwork.lib.matmul.problem import Problem

_BAND_HEIGHT = 2048  # Blocks that run at the same time go down this many rows before across, to share the L2 cache.


class TileIndex(NamedTuple):
    batch: Any
    row: Any  # Counted in tiles.
    col: Any

    def corner(self, plan: WgmmaPlan) -> tuple[Any, Any]:
        return int(self.row) * plan.tile[0], int(self.col) * plan.tile[1]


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
    first_column: Any
    band: int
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
    def tile_of(self, job: Int) -> TileIndex:
        return self.tile(cast(u32, job) // _positive(self.splits))

    @in_cpython
    def tile(self, number: Any) -> TileIndex:
        batch, number = cast(u32, 0), cast(u32, number)
        if self.is_batched:
            batch, number = _divided(number, self.down * self.across)
        band, within = _divided(number, self.across * self.band)
        col, row = _divided(within, minimum(self.down - band * self.band, self.band))
        # Every other band goes backwards, and so starts with the columns that are still in the cache.
        col = select(band % 2 == 0, col, self.across - 1 - col)
        return TileIndex(batch, (band * self.band + row) * self.cluster + self.rank, self.first_column + col)


def _positive(divisor: Int) -> Int:
    return maximum(divisor, 1)


def _divided(number: Any, divisor: Int) -> tuple[Any, Any]:
    quotient = number // _positive(divisor)
    return quotient, number - quotient * divisor


@in_cpython
def jobs_for(problem: Problem, plan: WgmmaPlan, block: Int, blocks: Int, start: Int, stop: Int) -> Jobs:
    """For the columns from `start`, which is at a tile's edge, to `stop`. A negative `block` has no job."""
    (m, _, k), sizes = problem.shape, (plan.tile[0] * plan.cluster, plan.tile[1], plan.depth)
    down, across, steps = (cast(u32, ceildiv(*pair)) for pair in zip((m, stop - start, k), sizes, strict=True))
    tiles = down * across * cast(u32, problem.batch[0] if problem.batch else 1)
    block, stride = cast(u32, block), _positive(cast(u32, blocks) // plan.cluster)
    splits, share = 1, steps
    if plan.splits_k:
        wanted = minimum(stride // _positive(tiles), steps // (LEAST_SPLIT_DEPTH // plan.depth))
        share = ceildiv(steps, wanted)
        splits = _positive(ceildiv(steps, share))
    first = block // plan.cluster
    order = _BAND_HEIGHT // sizes[0], plan.cluster, block % plan.cluster, problem.batch is not None
    return Jobs(first, stride, tiles, splits, steps, share, down, across, cast(u32, start // sizes[1]), *order)
