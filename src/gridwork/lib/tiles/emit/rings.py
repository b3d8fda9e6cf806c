"""A pipeline's rings. With TMA, each stage has a barrier that says when it is full, and one for when it is free."""

from __future__ import annotations

import functools
from collections import defaultdict
from typing import Any

from gridwork.core.aliases import Bool, Int
from gridwork.core.dtypes import i64, u64
from gridwork.core.layout.symbolic import maximum
from gridwork.core.target import WARP_SIZE
from gridwork.frontend.evaluate.calls import call
from gridwork.frontend.session import active
from gridwork.frontend.values import scalar
from gridwork.ir.nodes import Op
from gridwork.lang.nvidia.hopper.groups import cluster_rank, cluster_rendezvous, elect
from gridwork.lang.nvidia.hopper.mbarriers import Mbarrier
from gridwork.lang.nvidia.hopper.tma import fence_async, tma_load
from gridwork.lang.nvidia.tensor_cores import cp_async_commit, cp_async_wait
from gridwork.lang.tensors.allocation import local, shared
from gridwork.lang.threads.indices import thread_rank
from gridwork.lang.threads.synchronisation import synchronise
from gridwork.lib.tiles.emit.accesses import Mover
from gridwork.lib.tiles.emit.arena import for_whole_kernel
from gridwork.lib.tiles.emit.elements import Elements
from gridwork.lib.tiles.plan.persistence import LAST_POSITION
from gridwork.lib.tiles.plan.rings import Pipeline, Ring
from gridwork.lib.tiles.teams import loop, only_if


def rings_for(elements: Elements) -> dict[Pipeline, Rings]:
    """Pipelines that are never open together have the same memory for their barriers."""
    sharing = defaultdict[int, list[Pipeline]](list)
    openings = {op.attrs["pipeline"]: op for op in elements.plan.placement.ops if op.name == "ring_open"}
    closings = {op.attrs["pipeline"]: op for op in elements.plan.placement.ops if op.name == "ring_close"}
    positions, found = elements.plan.memory.positions, dict[Pipeline, Rings]()
    for pipeline, op in openings.items():
        sharing[sum(positions[x] < positions[op] < positions[closings[y]] for y, x in openings.items())].append(
            pipeline
        )
    for group in sharing.values():
        counts = [2 * item.stages * len(item.groups) for item in group]
        words = for_whole_kernel(shared(u64, max(counts))) if any(counts) else None
        found |= {item: Rings(item, elements, words, is_reused=sum(map(bool, counts)) > 1) for item in group}
    return found


class Rings:
    """Each public method carries out the operation of its name."""

    def __init__(self, pipeline: Pipeline, elements: Elements, words: Any, is_reused: bool) -> None:
        self.pipeline, self.elements, self.stages = pipeline, elements, pipeline.stages
        self.arena, self.team = elements.arenas[pipeline.team], pipeline.team
        self.by_tma = [ring for ring in pipeline.rings if ring.map]
        self.has_copies = len(self.by_tma) < len(pipeline.rings)
        self.is_clustered = any(ring.sharers > 1 for ring in pipeline.rings)
        self.words, self.is_reused, self.resumed = words, is_reused or pipeline.is_repeated, 0
        if self.by_tma and pipeline.has_breaks:
            self.requested = local(i64, len(self.by_tma)).unchecked()  # How many steps of each.

    def _barrier(self, ring: Ring, position: Int, is_free: bool) -> Mbarrier:
        return Mbarrier(self.words)[
            position % self.stages + (2 * self.pipeline.groups.index(ring.group) + is_free) * self.stages
        ]

    def _sync(self) -> None:
        self.arena.sync(wait=functools.partial(synchronise, "block") if self.pipeline.has_spare_warps else None)

    def _position(self, op: Op) -> Int:
        return scalar(op.operands[0]) + self.resumed

    def _pointer(self) -> Any:
        return self.words._storage.address.value

    def ring_open(self, op: Op) -> None:
        if not self.pipeline.has_spare_warps:
            self.arena.prepare([], self.pipeline.buffers)
        if self.by_tma:
            warps = self.team.size // WARP_SIZE
            counts = (count for group in self.pipeline.groups for count in (len(group.rings), group.sharers * warps))
            arrivals = tuple(count for count in counts for _ in range(self.stages))
            only_if(thread_rank() == 0, lambda: self._initialise(arrivals))
            for number in range(len(self.by_tma) * self.pipeline.has_breaks):
                self.requested[number] = 0
        if self.by_tma or self.pipeline.is_written:
            self._sync()
        if self.is_clustered:
            cluster_rendezvous()
        if self.by_tma:  # Ordinary stores may have made what it loads, or used its stages.
            fence_async(shared_only=not self.pipeline.is_written)
        self.arena.later_groups += self.pipeline.lookahead(False) * self.has_copies

    def _initialise(self, arrivals: tuple[int, ...]) -> None:
        active().emit("mbarrier_init", [self._pointer()], arrivals=arrivals)
        stores = (op.attrs.get("panels") for op in self.elements.plan.placement.ops)
        ours = (panels.boxes for panels in stores if panels and panels.buffer in self.pipeline.buffers)
        for boxes in {x.map._description: x for x in (*(ring.map for ring in self.by_tma), *ours) if x}.values():
            boxes.map.prefetch()

    def ring_resume(self, op: Op) -> None:
        self.resumed = scalar(op.operands[0]) & LAST_POSITION

    def ring_wrap(self, op: Op) -> Int:
        return scalar(op.operands[0]) % (2 * self.stages)

    def ring_lookahead(self, op: Op) -> int:
        return self.pipeline.lookahead(op.attrs["by_tma"])

    def ring_lags(self, op: Op) -> bool:
        return self.pipeline.lookahead(True) < self.stages

    def ring_is_producer(self, op: Op) -> Bool:
        return self._produces(op.attrs["ring"])

    def _produces(self, ring: Ring) -> Bool:
        return self.team.warp_in_block() == self.pipeline.producer_of(ring)

    def ring_stage(self, op: Op) -> None:
        self.elements.slots[op.result] = self._position(op) % self.stages

    def ring_copy(self, op: Op) -> None:
        Mover(op, self.elements).copy_async(op.attrs["ring"].buffer, scalar(op.operands[0]) % self.stages)

    def ring_load(self, op: Op) -> None:
        ring, (step, *corner) = op.attrs["ring"], map(scalar, op.operands)
        full = self._barrier(ring, step, False)
        boxes = self.arena.each_box(ring.buffer, ring.map, corner, step % self.stages)

        def start() -> None:
            full.arrive(ring.buffer.lines * ring.buffer.pitch)
            for rank in range(ring.sharers):
                only_if(
                    ring.sharers == 1 or call(cluster_rank) == rank,
                    functools.partial(load, boxes[rank :: ring.sharers]),
                )

        def load(own: list[Any]) -> None:
            for target, corner in own:
                tma_load(target, ring.map.map, corner, full, (1 << ring.sharers) - 1 if ring.sharers > 1 else None)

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
        self._await(op.attrs["ring"], self._position(op))

    def _await(self, ring: Ring, step: Int) -> None:
        self._barrier(ring, step, False).wait(step // self.stages)

    def ring_release(self, op: Op) -> None:
        ring, lane = op.attrs["ring"], thread_rank() % WARP_SIZE
        if any(other.buffer in self.arena.unfenced for other in ring.group.rings):
            self.arena.fence()  # Or the arrival could overtake loads that are queued.
        synchronise("warp")
        free = self._barrier(ring, self._position(op), True)
        only_if(lane < ring.group.sharers, lambda: free.arrive(block=lane if ring.group.sharers > 1 else None))

    def ring_close(self, op: Op) -> None:
        if self.has_copies:
            cp_async_wait(0)
        for ring in self.by_tma if self.pipeline.has_breaks else ():
            only_if(self._produces(ring), functools.partial(self._drain, ring))
        self.arena.forget_reads()
        if self.is_clustered:  # Another block may still signal to this one.
            cluster_rendezvous()
        if self.by_tma and self.is_reused:
            self._sync()
            count = 2 * self.stages * len(self.pipeline.groups)
            only_if(thread_rank() == 0, lambda: active().emit("mbarrier_inval", [self._pointer()], count=count))

    def _drain(self, ring: Ring) -> None:
        stop = self.requested[self.by_tma.index(ring)]
        loop(stop, lambda step: self._await(ring, step), start=maximum(stop - self.stages, 0))
