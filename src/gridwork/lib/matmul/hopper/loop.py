"""A block's way through its jobs. One step multiplies while those before it finish and those after it load."""

from __future__ import annotations

from typing import Any

from gridwork.core.aliases import Int
from gridwork.core.dtypes import u32
from gridwork.core.target import WARP_SIZE
from gridwork.core.tensor.tensor import Tensor
from gridwork.frontend.registry import in_cpython
from gridwork.lang.nvidia.hopper.groups import WARPGROUP_SIZE, grid_dependency_sync, warp_number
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
from gridwork.lib.matmul.hopper.copy_producer import CopyProducer
from gridwork.lib.matmul.hopper.epilogue import Epilogue, map_of_out
from gridwork.lib.matmul.hopper.jobs import Jobs, TileIndex
from gridwork.lib.matmul.hopper.plans import LINE, WgmmaPlan
from gridwork.lib.matmul.hopper.tma_producer import TmaProducer
from gridwork.lib.matmul.problem import Problem
from gridwork.lib.matmul.sources import is_k_major

_WARPS_IN_GROUP = WARPGROUP_SIZE // WARP_SIZE


def run(problem: Problem, plan: WgmmaPlan, jobs: Jobs, scratch: Tensor, shares: Any) -> None:
    warp = warp_number()
    producer: Any = (TmaProducer if plan.loads_by_tma else CopyProducer)(problem, plan, jobs, scratch, warp)
    if plan.is_whole_kernel:
        if warp == 0:
            for map in (*producer.maps, map_of_out(problem)) if plan.stores_by_tma else producer.maps:
                map.prefetch()
        grid_dependency_sync()
    if plan.threads == plan.warps * WARP_SIZE or warp < plan.warps:
        down, across = divmod(warp // _WARPS_IN_GROUP, plan.groups[1])
        rows = down * ROWS, across * plan.width  # This warpgroup's first, of `a` and of `b.T`.
        origin = rows[0] + warp % _WARPS_IN_GROUP * (ROWS // _WARPS_IN_GROUP), rows[1]
        epilogue = Epilogue(problem, plan, scratch, warp, origin, shares, jobs.splits > 1)
        for job in changing(producer.moving_fields(), unroll(range(jobs.first, jobs.count, jobs.stride), by=1)):
            epilogue.store(*_accumulate(problem, plan, producer, job, rows))
        epilogue.drain()
    elif plan.has_producer_warp and warp == plan.warps:
        producer.produce()
    producer.drain()


def _accumulate(problem: Problem, plan: WgmmaPlan, producer: Any, job: Int, rows: Any) -> Any:
    """Run one job's main loop. Give the accumulator, and the tile that it belongs to."""
    start, stop = producer.jobs.span(job)
    tile = TileIndex(u32(0), u32(0), u32(0)) if start < stop else producer.jobs.tile_of(pinned(job))
    zeros = acc = (problem.total(0),) * (plan.width // 2)
    producer.begin(job)
    for step in changing(producer.moving_fields(), unroll(range(start, stop), by=1)):
        stage = producer.next_stage(step)
        started = _start_step(problem, plan, stage, rows, zeros if plan.adds_each_step else acc)
        producer.meanwhile(step)
        if step == start:  # Here the divisions cost nothing, since the tensor cores are busy.
            tile = producer.jobs.tile_of(pinned(job))
        if plan.adds_each_step:
            acc = _added(acc, wgmma_wait(started))
        else:
            acc = started
            wgmma_wait(pending=1)
        producer.release_one(step > start)
    acc = acc if plan.adds_each_step else wgmma_wait(acc)
    producer.end(start < stop)
    return acc, tile


@in_cpython
def _start_step(problem: Problem, plan: WgmmaPlan, stage: Any, rows: Any, acc: Any) -> Any:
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
        acc = wgmma(a, b, acc, plan.element, accumulate=part > 0 or not plan.adds_each_step)
    wgmma_commit()
    return acc


@in_cpython
def _added(acc: Any, more: Any) -> Any:
    return tuple(total + x for total, x in zip(acc, more, strict=True))
