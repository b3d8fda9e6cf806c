"""Fills the stages with TMA, running ahead from one tile into the next.

Each stage has a barrier that says when it is full, and one that says when every warp has finished with it. A spare warp
starts the loads if there is one. Otherwise the first warp does, between its multiplications.
"""

from __future__ import annotations

import functools
from typing import Any

from gridwork.core.aliases import Bool, Int
from gridwork.core.dtypes import i32, u32
from gridwork.core.layout.symbolic import minimum, select
from gridwork.core.target import WARP_SIZE
from gridwork.core.tensor.tensor import Tensor
from gridwork.frontend.registry import in_cpython
from gridwork.lang.numbers.conversion import cast
from gridwork.lang.nvidia.hopper.groups import cluster_rendezvous, elect
from gridwork.lang.nvidia.hopper.mbarriers import Mbarrier, mbarrier
from gridwork.lang.nvidia.hopper.tma import fence_async, tensor_map, tma_load
from gridwork.lang.python.ranges import unroll
from gridwork.lang.tensors.allocation import shared
from gridwork.lang.threads.hooks import at_start
from gridwork.lang.threads.indices import thread_rank
from gridwork.lang.threads.synchronisation import synchronise
from gridwork.lib.matmul.hopper.jobs import Jobs, TileIndex
from gridwork.lib.matmul.hopper.plans import LINE, MOST_STAGES, WgmmaPlan, stacked
from gridwork.lib.matmul.problem import Problem
from gridwork.lib.matmul.sources import is_k_major


@in_cpython
@functools.cache
def _ring_for(readers: int) -> Any:
    """What sets up the barriers that all of a kernel's calls share, and a word with each pair's parity so far."""

    def set_up() -> Any:
        parities = shared(u32, 1).unchecked()
        if thread_rank() == 0:
            parities[0] = 0
        synchronise("block")
        return _unchecked(mbarrier([1] * MOST_STAGES + [readers] * MOST_STAGES)), parities

    return set_up


@in_cpython
def _unchecked(barriers: Mbarrier) -> Mbarrier:
    return Mbarrier(barriers._words.unchecked())


class _Cursor:
    """Where a reader or the writer is in the ring."""

    def __init__(self, parities: Any) -> None:
        self.slot, self.parities = u32(0), parities

    @property
    def parity(self) -> Any:
        return self.parities >> (self.slot & 31) & 1

    def advance(self, stages: int) -> None:
        self.parities ^= u32(1) << (self.slot & 31)
        self.slot = _following(self.slot, stages)


@in_cpython
def _following(slot: Int, stages: int) -> Any:
    return select(slot == stages - 1, cast(u32, 0), slot + 1)


class TmaProducer:
    def __init__(self, problem: Problem, plan: WgmmaPlan, jobs: Jobs, scratch: Tensor, warp: Int) -> None:
        self.problem, self.plan, self.jobs, self.memory, self.warp = problem, plan, jobs, scratch.ptr, warp
        self.barriers, self.saved = at_start(_ring_for(plan.warps * plan.cluster))
        self.maps = _map(problem, plan, 0), _map(problem, plan, 1)
        self.reader, self.writer, self.oldest = _Cursor(self.saved[0]), _Cursor(self.saved[0]), u32(0)
        # For the first warp, if it is the writer too: how many stages are free, and what goes in the next.
        self.free, self.next_job = u32(plan.stages), jobs.first
        self.tile, self.step, self.stop = TileIndex(u32(0), u32(0), u32(0)), u32(0), u32(0)
        if not plan.is_whole_kernel and warp == (plan.warps if plan.has_producer_warp else 0):
            fence_async()  # Ordinary stores may have made the operands, or used this shared memory.

    @in_cpython
    def moving_fields(self) -> Any:
        """What changes from one step to the next."""
        own = (
            ("free", "oldest")
            if self.plan.has_producer_warp
            else ("free", "next_job", "oldest", "step", "stop", "tile")
        )
        cursors = (self.reader,) if self.plan.has_producer_warp else (self.writer, self.reader)
        return [(self, name) for name in own] + [(cursor, name) for cursor in cursors for name in ("parities", "slot")]

    def produce(self) -> None:
        jobs = self.jobs
        for job in unroll(range(jobs.first, jobs.count, jobs.stride), by=1):
            tile, (start, stop) = jobs.tile_of(job), jobs.span(job)
            for step in unroll(range(start, stop), by=1):
                self._load(tile, step)

    def _catch_up(self) -> None:
        while self.free:
            self.free -= 1
            if self.step == self.stop and self.next_job < self.jobs.count:
                self.tile, (self.step, self.stop) = self.jobs.tile_of(self.next_job), self.jobs.span(self.next_job)
                self.next_job += self.jobs.stride
            if self.step < self.stop:
                self._load(self.tile, self.step)
                self.step += 1

    def _load(self, tile: TileIndex, step: Int) -> None:
        slot = self.writer.slot
        self.barriers[MOST_STAGES + slot].wait(self.writer.parity ^ 1)
        if elect():
            self.barriers[slot].arrive(self.plan.stage_bytes)
            _start_loads(self, tile, step, slot)
        self.writer.advance(self.plan.stages)

    def begin(self, job: Int) -> None:
        """Nothing to do: the job's first stages are already on their way."""

    def next_stage(self, step: Int) -> Any:
        if not self.plan.has_producer_warp and self.warp == 0:
            self._catch_up()
        slot = self.reader.slot
        self.barriers[slot].wait(self.reader.parity)
        self.reader.advance(self.plan.stages)
        return self.memory + slot * self.plan.stage_bytes

    def meanwhile(self, step: Int) -> None:
        """Nothing to do: TMA needs no help."""

    def release_one(self, has_one: Bool) -> None:
        """Tell each block of the cluster that this warp has finished with its oldest stage."""
        lane = thread_rank() % WARP_SIZE
        if has_one & (lane < self.plan.cluster):
            self.barriers[MOST_STAGES + self.oldest].arrive(block=lane if self.plan.cluster > 1 else None)
        self.oldest = _following(self.oldest, self.plan.stages) if has_one else self.oldest
        self.free += u32(has_one)

    def end(self, has_one: Bool) -> None:
        self.release_one(has_one)

    def drain(self) -> None:
        # A block must not end while another of its cluster may still signal to it.
        cluster_rendezvous()
        if not self.plan.is_whole_kernel and thread_rank() == 0:
            self.saved[0] = self.reader.parities


def _rows_to_load(plan: WgmmaPlan, side: int) -> int:
    return plan.staged_rows[side] // (plan.cluster if side else 1)


@in_cpython
def _map(problem: Problem, plan: WgmmaPlan, side: int) -> Any:
    lines = _rows_to_load(plan, side) if is_k_major(problem.b.T if side else problem.a) else plan.depth
    return tensor_map(stacked(problem, side), (1, lines, plan.depth), LINE, plan.element == "tf32")


@in_cpython
def _start_loads(producer: TmaProducer, tile: TileIndex, step: Int, slot: Int) -> None:
    """Start to load one stage. The blocks of a cluster each load a part of `b` for all of them."""
    plan, full, k = producer.plan, producer.barriers[slot], cast(i32, step) * producer.plan.depth
    for side, (operand, map) in enumerate(zip((producer.problem.a, producer.problem.b.T), producer.maps, strict=True)):
        rows, is_shared = _rows_to_load(plan, side), side and plan.cluster > 1
        mine = producer.jobs.rank * rows if is_shared else 0
        batch = cast(i32, minimum(tile.batch, cast(u32, map._tensor.shape[0] - 1)))
        for row in range(0, rows, map.box[1]):
            first = cast(i32, tile[1 + side] * plan.tile[side] + mine + row)
            target = producer.memory + (slot * plan.stage_bytes + (side * plan.staged_rows[0] + mine + row) * LINE)
            corner = (batch, first, k) if is_k_major(operand) else (batch, k, first)
            tma_load(target, map, corner, full, (1 << plan.cluster) - 1 if is_shared else None)
