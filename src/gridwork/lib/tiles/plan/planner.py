"""The steps of planning, in order."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from gridwork.core.target import WARP_SIZE
from gridwork.frontend.session import active
from gridwork.ir.nodes import Function, Op, walk
from gridwork.lang.threads.budget import budget, disable, is_disabled
from gridwork.lang.threads.launch_bounds import REGISTER_FILE, fixed_block_size, registers_for_a_thread
from gridwork.lib.tiles.plan import overlap, padding, pipelines, plain_loops, tidying
from gridwork.lib.tiles.plan.alignment import access_of
from gridwork.lib.tiles.plan.graph import Graph, tiles_in
from gridwork.lib.tiles.plan.memory import Memory
from gridwork.lib.tiles.plan.ordering import Ordering
from gridwork.lib.tiles.plan.placement import Placement
from gridwork.lib.tiles.plan.products import TF32_BY_WGMMA, choose_atom
from gridwork.lib.tiles.plan.rings import Pipeline
from gridwork.lib.tiles.plan.stages import synchronise
from gridwork.lib.tiles.plan.stores import send_through_panels
from gridwork.lib.tiles.teams import Team
from gridwork.passes.analyses.uniformity import BLOCK, WARP
from gridwork.passes.optimise.dead_code import remove_dead_code
from gridwork.passes.optimise.whole_warps import WarpUniformity

_TMA_STORES, _RINGS, _TENSOR_CORES = "tiles stored by TMA", "rings of tiles", "tiles on tensor cores"
_PERSISTENCE = "rings that run on into the next job"
RESERVED_BYTES = 1024  # For barriers in memory, and for alignment.
_USUAL_STAGES, _STAGES_FOR_WGMMA = 3, 6


class Plan:
    """If it does not `fit`, it has asked for the kernel to be compiled again, with less ambition."""

    def __init__(self, function: Function) -> None:
        self.team_of: Callable[[Any], Team] = functools.cache(Team)
        body, self.registers = function.body, registers_for_a_thread()
        remove_dead_code(function)
        _mark_stray_exits(function)
        tidying.tidy(body)
        tidying.fuse_sums(body)
        scopes = dict.fromkeys(tile.type.scope for op in body.walk() for tile in tiles_in(op.results))
        for team in filter(lambda team: team.digits, map(self.team_of, scopes)):
            padding.pad(body, team)
        for loop in list(body.walk()):
            if (dot := plain_loops.product_in(loop)) and self.team(dot).capability:
                plain_loops.mark_as_pipeline(loop, Graph(body), self.team(dot))
        for op in (moves := [op for op in body.walk() if op.name in ("tile_load", "tile_store")]):
            op.attrs["access"] = access_of(op, self.team(op))
        graph, ordering = Graph(body), Ordering(function)
        for op in list(body.walk()):
            if op.name in ("tile_load", "tile_store", "tile_each"):
                ordering.mark(op, graph)
            elif op.name == "tile_dot":
                choose_atom(op, self.team(op), graph, not is_disabled(_TENSOR_CORES))
        self.pipelines: list[Pipeline] = []
        for marker in [op for op in body.walk() if op.name == "tile_fetched"]:
            graph = Graph(body)
            loop, team = graph.owner[graph.region[marker]], self.team(marker)
            may_use_rings = not is_disabled(_RINGS) and not strays_in(loop)
            may_persist = not is_disabled(_PERSISTENCE) and overlap.has_room_for_a_cursor(loop, team, self.registers)
            self.pipelines += filter(
                None, [pipelines.prefetch(marker, team, graph, ordering, may_use_rings, may_persist)]
            )
        rings = [ring for pipeline in self.pipelines for ring in pipeline.rings]
        rounded = {ring.fetch.ops[-1] for ring in rings if ring.map}
        if any("rounds_to_tf32" in op.attrs and op not in rounded for op in moves):
            disable(TF32_BY_WGMMA)
            self.fits = False
            return
        for pipeline in reversed(self.pipelines):
            overlap.overlap_steps(pipeline, body, self.registers)
        remove_dead_code(function)
        tidying.copy_what_jumps_pass(body)
        overlap.insert_waits(body)
        synchronise(body)
        self.placement = Placement(body, self.team_of)
        stores = [op for op in self.placement.ops if op.name == "tile_store"]
        # The hardware's wait for such a store also waits for every `cp.async`.
        may_use_tma = all(ring.map for ring in rings) and not is_disabled(_TMA_STORES)
        for store in stores:
            send_through_panels(store, self.placement, self.team(store), self.pipelines, may_use_tma)
        self.has_tma_stores = any(store.attrs["panels"].boxes for store in stores if "panels" in store.attrs)
        self.memory = Memory(self.placement, self.team_of)
        self.teams = list(dict.fromkeys(self.team_of(tile.type.scope) for tile in self.placement.tiles))
        self.has_wgmma = any(map(overlap.is_async, body.walk()))
        self.fits = self._fit(min(budget.get().shared_bytes, active().target.max_shared_bytes) - RESERVED_BYTES)

    def team(self, op: Op) -> Team:
        if "ring" in op.attrs:
            return op.attrs["ring"].pipeline.team
        scopes = (value.type.scope for value in (*op.results, *op.operands) if hasattr(value.type, "scope"))
        return self.team_of(op.attrs.get("scope") or next(scopes))

    def shared_bytes(self, is_shared: bool = True) -> int:
        """What the buffers take there, or else in the workspace."""
        return sum({team.pool: self.memory.pack(team, is_shared) * team.count for team in self.teams}.values())

    def _fit(self, room: int) -> bool:
        """Give up stages, running on, stores by TMA, rings and tensor cores in turn; then spill the largest tiles."""
        share = room // self._blocks_at_once()
        for pipeline in self.pipelines:
            usual = _STAGES_FOR_WGMMA if self.has_wgmma else _USUAL_STAGES
            pipeline.stages = max(pipeline.marker.attrs["stages"] or usual, pipeline.fewest_stages)
        self._drop_stages(share, lambda item: item.stages if item.marker.attrs["stages"] else 3 + item.overlaps)
        self._drop_stages(room, lambda item: max(_USUAL_STAGES, item.fewest_stages))
        for panels in (panels for pipeline in self.pipelines for panels in pipeline.panels.values()):
            panels.slots = 1 if self.shared_bytes() > room else panels.slots
        if any(pipeline.cursor for pipeline in self.pipelines) and self.shared_bytes() > room:
            disable(_PERSISTENCE)
            return False
        if self.has_tma_stores and self.shared_bytes() > room:
            disable(_TMA_STORES)
            return False
        self._drop_stages(room, lambda item: item.fewest_stages)
        if self.shared_bytes() <= room:
            return True
        dots = [op for op in self.placement.ops if op.name == "tile_dot"]
        if self.pipelines or any(op.attrs["atom"].kind in ("wgmma", "mma") for op in dots):
            disable(_RINGS if self.pipelines else _TENSOR_CORES)
            return False
        for buffer in sorted(self.memory.all_buffers, key=lambda buffer: -buffer.size):
            buffer.is_shared = self.shared_bytes() <= room
        return True

    def _drop_stages(self, room: int, fewest: Callable[[Pipeline], int]) -> None:
        while self.shared_bytes() > room and (deep := [item for item in self.pipelines if item.stages > fewest(item)]):
            max(deep, key=lambda item: item.stages).stages -= 1

    def _blocks_at_once(self) -> int:
        """How many blocks a multiprocessor's registers should hold."""
        layouts = [(layout, tile) for tile in self.placement.tiles if (layout := self.placement.layouts.get(tile))]
        held = (
            layout.count * tile.type.dtype.itemsize // 4 for layout, tile in layouts if tile not in self.placement.lazy
        )
        registers = min(max(held, default=0) * 3 // 2 + 2 * WARP_SIZE, self.registers)
        return max(min(REGISTER_FILE // (registers * fixed_block_size()), 4), active().options.min_blocks or 1)


def _mark_stray_exits(function: Function) -> None:
    """Mark each place where part of a warp, or of the block, may end. Tensor cores would wait for those for ever."""
    uniformity = WarpUniformity(function)
    for op in function.body.walk():
        if op.name == "exit" and uniformity.of_control(op) > BLOCK:
            op.attrs["splits"] = "warp" if uniformity.of_control(op) > WARP else "block"
        elif op.name == "tile_each" and any(inner.name == "exit" for inner in walk(op.attrs["body"].ops)):
            op.attrs["splits"] = "warp"


def strays_in(op: Op) -> set[str]:
    return {inner.attrs["splits"] for inner in walk([op]) if "splits" in inner.attrs}
