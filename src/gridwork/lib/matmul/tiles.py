"""One block's tile of the output on a GPU: a pipeline through shared memory, and a coalesced way out."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gridwork.core.aliases import Int
from gridwork.core.target import WARP_SIZE
from gridwork.core.tensor.tensor import Tensor
from gridwork.lang.nvidia.tensor_cores import cp_async_commit, cp_async_wait
from gridwork.lang.python.compile_time import target
from gridwork.lang.python.ranges import unroll
from gridwork.lang.tensors.access import WIDEST, read_all, write_all
from gridwork.lang.threads.indices import thread_rank, without_hoisting
from gridwork.lang.threads.synchronisation import synchronise
from gridwork.lib.matmul.engines import Engine
from gridwork.lib.matmul.plans import BAND_PADDING, TilePlan
from gridwork.lib.matmul.problem import Problem
from gridwork.lib.matmul.sources import in_place, is_k_major, staged, vector_at
from gridwork.lib.matmul.staging import stage
from gridwork.lib.matmul.warp_tiles import add_step, read_step, zero_accumulators

_FMA_STEPS_TOGETHER = 2


class Tile:
    """The tile whose first element is `out[corner]`. Spare warps repeat the work of others, and store nothing."""

    def __init__(self, problem: Problem, engine: Engine, plan: TilePlan, scratch: Tensor, corner: Any) -> None:
        self.engine, self.plan, self.scratch, self.corner = engine, plan, scratch, corner
        self.operands = problem.a, problem.b.T
        self.warps = plan.warps[0] * plan.warps[1]

    def multiply(self, start: Int, stop: Int, take: Callable[[Any, Any, Any], None]) -> None:
        acc = without_hoisting(lambda: self._accumulate(start, stop))
        without_hoisting(lambda: self._store(acc, take))

    @property
    def warp_rows(self) -> tuple[Any, Any]:
        down, across = divmod(thread_rank() // WARP_SIZE % self.warps, self.plan.warps[1])
        return down * self.plan.warp_tile[0], across * self.plan.warp_tile[1]

    def _source(self, side: int, step: Int, slot: Int) -> Any:
        engine, plan, operand = self.engine, self.plan, self.operands[side]
        rows, k_major = plan.tile[side], is_k_major(operand)
        if not plan.is_staged[side]:
            return in_place(operand, engine.dtype, rows, plan.depth).moved(self.corner[side], step * plan.depth)
        first = staged(self.scratch.view(engine.dtype), rows, plan.depth, k_major, *engine.swizzle(k_major))
        return first.moved(plan.starts[side] + slot * rows * plan.depth)

    def _read(self, step: Int, slot: Int, k: Int) -> Any:
        sources = self._source(0, step, slot), self._source(1, step, slot)
        return read_step(self.engine, self.plan, sources, self.warp_rows, k)

    def _request(self, step: Int, slot: Int, stop: Int) -> None:
        plan = self.plan
        if step < stop:
            for side in (0, 1):
                if plan.is_staged[side]:
                    shape, corner = (plan.tile[side], plan.depth), (self.corner[side], step * plan.depth)
                    stage(self._source(side, step, slot), shape, self.operands[side], corner, self.warps * WARP_SIZE)
        if target._capability >= 80:
            cp_async_commit()

    def _await_oldest(self) -> None:
        if target._capability >= 80:
            cp_async_wait(self.plan.stages - 2)
        synchronise("block")

    def _accumulate(self, start: Int, stop: Int) -> Any:
        """This warp's tile, summed over a range of steps along K."""
        engine, plan, stages = self.engine, self.plan, self.plan.stages
        for slot in unroll(range(stages - 1), by=1):
            self._request(start + slot, slot, stop)
        acc = zero_accumulators(engine, plan)
        if not engine.prefetches:
            for step in range(start, stop):
                self._await_oldest()
                self._request(step + stages - 1, _slot(step - start + stages - 1, stages), stop)
                for k in unroll(range(0, plan.depth, engine.depth), by=_FMA_STEPS_TOGETHER):
                    acc = add_step(engine, self._read(step, _slot(step - start, stages), k), acc)
        elif start < stop:
            # Each multiplication runs while the next one's operands are read, even across the barrier.
            self._await_oldest()
            units = self._read(start, 0, 0)
            # Warps take the four schedulers in turn, so each scheduler has some that are late and some that are not.
            is_late = plan.is_staggered and thread_rank() // (4 * WARP_SIZE) % 2 == 1
            for step in range(start, stop):
                ahead = step + stages - 1, _slot(step - start + stages - 1, stages)
                if not is_late:
                    self._request(*ahead, stop)
                for k in unroll(range(engine.depth, plan.depth, engine.depth)):
                    if k == plan.depth // 2 + engine.depth and is_late:
                        self._request(*ahead, stop)
                    following = self._read(step, _slot(step - start, stages), k)
                    acc, units = add_step(engine, units, acc), following
                self._await_oldest()
                after = min(step + 1, stop - 1)
                following = self._read(after, _slot(after - start, stages), 0)
                acc, units = add_step(engine, units, acc), following
        synchronise("block")
        return acc

    def _store(self, acc: Any, take: Callable[[Any, Any, Any], None]) -> None:
        """Call `take(totals, row, col)` for short runs along the tile's rows, with neighbours in neighbouring lanes.

        A band at a time goes through shared memory. That also keeps the epilogue in a loop, and so the code small.
        """
        engine, plan, warp = self.engine, self.plan, thread_rank() // WARP_SIZE
        (height, unit_width), pitch = engine.unit, plan.warp_tile[1] + BAND_PADDING
        memory, start, width = self.scratch.view(engine.total), warp * height * pitch, WIDEST // engine.total.itemsize
        sources = self._source(0, 0, 0), self._source(1, 0, 0)
        for band in unroll(range(plan.units[0] if warp < self.warps else 0), by=1):
            for i, line in enumerate(acc):
                if band == i:
                    for j, unit in enumerate(line):
                        for row, col, totals in engine.runs(*sources, unit):
                            offset = start + row * pitch + col + j * unit_width
                            write_all(vector_at(memory, offset, len(totals)), totals, True)
            synchronise("warp")
            for turn in unroll(range(height * plan.warp_tile[1] // width // WARP_SIZE), by=1):
                row, col = divmod((turn * WARP_SIZE + thread_rank() % WARP_SIZE) * width, plan.warp_tile[1])
                totals = read_all(vector_at(memory, start + row * pitch + col, width), True)
                take(totals, self.warp_rows[0] + band * height + row, self.warp_rows[1] + col)
            synchronise("warp")
        synchronise("block")


def _slot(steps_done: Int, stages: int) -> Int:
    return steps_done % stages
