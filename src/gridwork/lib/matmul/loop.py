"""The main loop, on tiles. While one job is multiplied, the next one's operands load and the last one's bands leave."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from gridwork.core.aliases import Int
from gridwork.core.dtypes import u32
from gridwork.lang.python.ranges import unroll
from gridwork.lib.matmul import epilogue
from gridwork.lib.matmul.epilogue import Finish, window
from gridwork.lib.matmul.jobs import Jobs
from gridwork.lib.matmul.plans import Tiling
from gridwork.lib.matmul.problem import Problem
from gridwork.lib.tiles.build.promises import promising

if TYPE_CHECKING:
    from gridwork.lib.scopes.base import Scope


class Worker(NamedTuple):
    """The threads that hold tiles, and how they go about a problem."""

    holder: Scope
    finish: Finish
    in_place: tuple[bool, bool] = (False, False)
    shares_b: bool = False  # Whether the blocks of a cluster do.

    def product(
        self, problem: Problem, tiling: Tiling, corner: Any, steps: Any, meanwhile: Callable[[Int], None] | None = None
    ) -> Any:
        """The tile of sums at `corner`, over a range of steps. It calls `meanwhile` once each step is under way."""
        holder, (height, width, depth) = self.holder, tiling[:3]

        def load(side: int, corner: Any, shape: tuple[int, int]) -> Any:
            view, at = window(problem.b if side else problem.a, corner, shape)
            is_common = side == 1 and self.shares_b
            return promising(
                lambda: holder.load(view, shape, at=at), is_in_place=self.in_place[side], is_common=is_common
            )

        def fetch(step: Int) -> Any:
            return load(0, (corner[0], step * depth), (height, depth)), load(
                1, (step * depth, corner[1]), (depth, width)
            )

        sums = holder.zeros((height, width), problem.total)
        if not tiling.stages:
            for step in steps:
                a, b = fetch(step)
                sums = holder.dot(a, b, sums, problem.precision)
            return sums
        for step, (a, b) in holder.pipeline(steps, fetch, tiling.stages):
            sums = holder.dot(a, b, sums, problem.precision)
            if meanwhile is not None:
                meanwhile(step)
        return sums

    def multiply(self, problem: Problem, jobs: Jobs, shares: Any = None) -> None:
        """Do this holder's jobs. If K is split, their sums go to `shares`."""
        tiling, bands = jobs.tiling, jobs.tiling.bands
        # The last job's tile, its late bands, and the first of its bands that has not been stored.
        last, owed = (u32(0),) * 3, u32(bands)
        late = [self.holder.zeros(tiling.band, epilogue.kept_type(problem)) for _ in unroll(range(tiling.late))]

        def store(band: Any, number: Int, tile: Any) -> None:
            (top, left), (height, width), number = jobs.corner(tile), tiling.band, int(u32(number))
            corner = (top, left + number * width) if height == tiling.height else (top + number * height, left)
            if bands == 1 or (corner[0] < problem.shape[0]) & (corner[1] < problem.shape[1]):
                epilogue.store(self.holder, problem.of_batch(int(tile[0])), self.finish, band, corner)

        def store_first(parts: list[Any], count: Int, tile: Any) -> None:
            for number in unroll(range(count), by=1):
                store(_chosen(parts, number), number, tile)

        def store_late(step: Int) -> None:
            if (number := owed + u32(step)) < bands:
                store(_chosen(late, number - (bands - tiling.late)), number, last)

        if tiling.is_only_job:  # With no loop, the epilogue can have the stages' memory.
            if jobs.count:
                sums = self.product(problem, tiling, (0, 0), range(jobs.steps))
                store_first(_bands_of(epilogue.kept(problem, sums), tiling), bands, last)
            return
        for job in unroll(range(jobs.first, jobs.count, jobs.stride), by=1):
            tile, steps, meanwhile = jobs.tile_of(job), range(*jobs.span(job)), store_late if tiling.late else None
            sums = self.product(problem.of_batch(int(tile[0])), tiling, jobs.corner(tile), steps, meanwhile)
            if shares is not None and jobs.splits > 1:
                shares.put(self.holder, sums)
            else:
                parts = _bands_of(epilogue.kept(problem, sums), tiling)
                now = bands - min(tiling.late, jobs.steps) if tiling.late and job + jobs.stride < jobs.count else bands
                store_first(parts, now, tile)
                if tiling.late:
                    late, last, owed = parts[-tiling.late :], tile, u32(now)


def _bands_of(tile: Any, tiling: Tiling) -> list[Any]:
    (height, width), numbers = tiling.band, unroll(range(tiling.bands))
    if height == tiling.height:
        return [tile[:, number * width : (number + 1) * width] for number in numbers]
    return [tile[number * height : (number + 1) * height] for number in numbers]


def _chosen(tiles: list[Any], number: Int) -> Any:
    """`tiles[number]`. One copy of the epilogue then serves them all."""
    if len(tiles) == 1:
        return tiles[0]
    half = len(tiles) // 2
    return _chosen(tiles[:half], number) if number < half else _chosen(tiles[half:], number - half)
