"""A pipeline's rings. With TMA, each stage has a barrier that says when it is full, and one for when it is free."""

from __future__ import annotations

import functools
from typing import Any

from gridwork.core.aliases import Bool, Int
from gridwork.core.dtypes import i64, u64
from gridwork.core.layout.symbolic import maximum
from gridwork.core.target import WARP_SIZE
from gridwork.frontend.session import active
from gridwork.frontend.values import scalar
from gridwork.ir.nodes import Op
from gridwork.lang.nvidia.hopper.groups import elect
from gridwork.lang.nvidia.hopper.mbarriers import Mbarrier
from gridwork.lang.nvidia.hopper.tma import fence_async, tma_load
from gridwork.lang.nvidia.tensor_cores import cp_async_commit, cp_async_wait
from gridwork.lang.tensors.allocation import local, shared
from gridwork.lang.threads.indices import thread_rank
from gridwork.lang.threads.synchronisation import synchronise
from gridwork.lib.tiles.emit.accesses import Mover
from gridwork.lib.tiles.emit.arena import for_whole_kernel
from gridwork.lib.tiles.emit.elements import Elements
from gridwork.lib.tiles.plan.pipelines import Pipeline, Ring
from gridwork.lib.tiles.teams import loop, only_if
from gridwork.lib.tiles.windows import window_of


class Rings:
    """Each public method carries out the operation of its name."""

    def __init__(self, pipeline: Pipeline, elements: Elements) -> None:
        self.pipeline, self.elements, self.stages = pipeline, elements, pipeline.stages
        self.arena, self.team = elements.arenas[pipeline.team], pipeline.team
        self.by_tma = [ring for ring in pipeline.rings if ring.map]
        self.has_copies = len(self.by_tma) < len(pipeline.rings)
        if self.by_tma:
            self.words = for_whole_kernel(shared(u64, 2 * self.stages * len(self.by_tma)))
            self.requested = local(i64, len(self.by_tma)).unchecked()  # How many steps of each, for a `break`.

    def _barrier(self, ring: Ring, step: Int, is_free: bool) -> Mbarrier:
        return Mbarrier(self.words)[step % self.stages + (2 * self.by_tma.index(ring) + is_free) * self.stages]

    def _pointer(self) -> Any:
        return self.words._storage.address.value

    def ring_open(self, op: Op) -> None:
        buffers = [ring.buffer for ring in self.pipeline.rings]
        self.arena.prepare([], buffers)
        if self.by_tma:
            arrivals = ((1,) * self.stages + (self.team.size // WARP_SIZE,) * self.stages) * len(self.by_tma)
            only_if(thread_rank() == 0, lambda: self._initialise(arrivals))
            for number in range(len(self.by_tma) * self.pipeline.has_breaks):
                self.requested[number] = 0
        if self.by_tma or self.pipeline.is_written:
            self.arena.sync()
        if self.by_tma:  # Ordinary stores may have made what it loads, or used its stages.
            fence_async(shared_only=not self.pipeline.is_written)
        self.arena.later_groups += self.pipeline.lookahead(False) * self.has_copies

    def _initialise(self, arrivals: tuple[int, ...]) -> None:
        active().emit("mbarrier_init", [self._pointer()], arrivals=arrivals)
        for ring in self.by_tma:
            ring.map.map.prefetch()

    def ring_lookahead(self, op: Op) -> int:
        return self.pipeline.lookahead(op.attrs["by_tma"])

    def ring_lags(self, op: Op) -> bool:
        return self.pipeline.lookahead(True) < self.stages

    def ring_is_producer(self, op: Op) -> Bool:
        return self._produces(op.attrs["ring"])

    def _produces(self, ring: Ring) -> Bool:
        """The rings go to different warpgroups and schedulers in turn, so that no warp falls behind."""
        return self.team.warp_in_block() == 5 * self.by_tma.index(ring) % (self.team.size // WARP_SIZE)

    def ring_stage(self, op: Op) -> None:
        self.elements.slots[op.result] = scalar(op.operands[0]) % self.stages

    def ring_request(self, op: Op) -> None:
        ring, step = op.attrs["ring"], scalar(op.operands[0])
        if not ring.map:
            Mover(op, self.elements).copy_async(ring.buffer, step % self.stages)
            return
        full = self._barrier(ring, step, False)
        boxes = self.arena.each_box(ring.buffer, ring.map, window_of(op), step % self.stages)

        def start() -> None:
            full.arrive(ring.buffer.lines * ring.buffer.pitch)
            for target, corner in boxes:
                tma_load(target, ring.map.map, corner, full)

        self._barrier(ring, step, True).wait(step // self.stages ^ 1)
        only_if(elect(), start)
        if self.pipeline.has_breaks:
            self.requested[self.by_tma.index(ring)] = step + 1

    def ring_commit(self, op: Op) -> None:
        cp_async_commit()

    def ring_advance(self, op: Op) -> None:
        cp_async_wait(self.pipeline.lookahead(False) - 1)
        if self.elements.plan.has_wgmma:
            fence_async(shared_only=True)
        self.arena.sync()

    def ring_await(self, op: Op) -> None:
        self._await(op.attrs["ring"], scalar(op.operands[0]))

    def _await(self, ring: Ring, step: Int) -> None:
        self._barrier(ring, step, False).wait(step // self.stages)

    def ring_release(self, op: Op) -> None:
        synchronise("warp")
        only_if(thread_rank() % WARP_SIZE == 0, self._barrier(op.attrs["ring"], scalar(op.operands[0]), True).arrive)

    def ring_close(self, op: Op) -> None:
        if self.has_copies:
            cp_async_wait(0)
        for ring in self.by_tma if self.pipeline.has_breaks else ():
            only_if(self._produces(ring), functools.partial(self._drain, ring))
        self.arena.forget_reads()
        if self.by_tma and self.pipeline.is_repeated:
            self.arena.sync()
            count = 2 * self.stages * len(self.by_tma)
            only_if(thread_rank() == 0, lambda: active().emit("mbarrier_inval", [self._pointer()], count=count))

    def _drain(self, ring: Ring) -> None:
        stop = self.requested[self.by_tma.index(ring)]
        loop(stop, lambda step: self._await(ring, step), start=maximum(stop - self.stages, 0))
