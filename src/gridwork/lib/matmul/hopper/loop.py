"""A block's way through its jobs. One step multiplies while those before it finish and those after it load."""

from __future__ import annotations

from typing import Any

from gridwork.core.dtypes import u32
from gridwork.core.target import WARP_SIZE
from gridwork.frontend.registry import in_cpython
from gridwork.lang.nvidia.hopper.groups import WARPGROUP_SIZE, follow_last_launch, warp_number
from gridwork.lang.nvidia.hopper.wgmma import (
    DEPTH_BYTES,
    ROWS,
    wgmma,
    wgmma_commit,
    wgmma_fence,
    wgmma_operand,
    wgmma_wait,
)
from gridwork.lang.python.ranges import changing, unroll
from gridwork.lang.threads.indices import pinned
from gridwork.lib.matmul.hopper.copy_feed import CopyFeed
from gridwork.lib.matmul.hopper.jobs import Jobs, Tile
from gridwork.lib.matmul.hopper.plans import LINE, Plan
from gridwork.lib.matmul.hopper.results import Results, map_of_out
from gridwork.lib.matmul.hopper.tma_feed import TmaFeed
from gridwork.lib.matmul.problem import Problem
from gridwork.lib.matmul.sources import is_k_major

_WARPS_IN_GROUP = WARPGROUP_SIZE // WARP_SIZE


def run(problem: Problem, plan: Plan, jobs: Jobs, scratch: Any, shares: Any) -> None:
    warp = warp_number()
    feed: Any = (TmaFeed if plan.loads_by_tma else CopyFeed)(problem, plan, jobs, scratch, warp)
    if plan.is_whole_kernel:
        if warp == 0:
            for map in (*feed.maps, map_of_out(problem)) if plan.stores_by_tma else feed.maps:
                map.prefetch()
        follow_last_launch()
    if plan.threads == plan.warps * WARP_SIZE or warp < plan.warps:
        down, across = divmod(warp // _WARPS_IN_GROUP, plan.groups[1])
        rows = down * ROWS, across * plan.width  # This warpgroup's first, of `a` and of `b.T`.
        place = rows[0] + warp % _WARPS_IN_GROUP * (ROWS // _WARPS_IN_GROUP), rows[1]
        results = Results(problem, plan, scratch, warp, place, shares, jobs.splits > 1)
        for job in changing(feed.moving_fields(), unroll(range(jobs.first, jobs.count, jobs.stride), by=1)):
            results.hand_over(*_sums(problem, plan, feed, job, rows))
        results.finish()
    elif plan.has_producer and warp == plan.warps:
        feed.produce()
    feed.finish()


def _sums(problem: Problem, plan: Plan, feed: Any, job: Any, rows: Any) -> Any:
    """Also gives the tile that they belong to."""
    start, stop = feed.jobs.span(job)
    tile = Tile(u32(0), u32(0), u32(0)) if start < stop else feed.jobs.tile_of(pinned(job))
    zeros = sums = (problem.total(0),) * (plan.width // 2)
    feed.begin(job)
    for step in changing(feed.moving_fields(), unroll(range(start, stop), by=1)):
        stage = feed.next_stage(step)
        started = _start_step(problem, plan, stage, rows, zeros if plan.adds_each_step else sums)
        feed.meanwhile(step)
        if step == start:  # Here the divisions cost nothing, since the tensor cores are busy.
            tile = feed.jobs.tile_of(pinned(job))
        if plan.adds_each_step:
            sums = _added(sums, wgmma_wait(started))
        else:
            sums = started
            wgmma_wait(pending=1)
        feed.release_one(step > start)
    sums = sums if plan.adds_each_step else wgmma_wait(sums)
    feed.end(start < stop)
    return sums, tile


@in_cpython
def _start_step(problem: Problem, plan: Plan, stage: Any, rows: Any, sums: Any) -> Any:
    """A stage holds a line for each row of `a`, then of `b.T`. If transposed, it is the same bytes in square panels."""
    starts = stage + rows[0] * LINE, stage + (rows[1] + plan.staged_rows[0]) * LINE
    wgmma_fence()
    for part in range(LINE // DEPTH_BYTES):
        a, b = (
            wgmma_operand(start + part * DEPTH_BYTES, LINE)
            if is_k_major(operand)
            else wgmma_operand(start + part * DEPTH_BYTES // 2 * LINE, LINE, True, plan.depth * LINE)
            for start, operand in zip(starts, (problem.a, problem.b.T), strict=True)
        )
        sums = wgmma(a, b, sums, plan.element, accumulate=part > 0 or not plan.adds_each_step)
    wgmma_commit()
    return sums


@in_cpython
def _added(sums: Any, more: Any) -> Any:
    return tuple(total + x for total, x in zip(sums, more, strict=True))
