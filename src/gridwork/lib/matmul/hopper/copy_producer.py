"""Fills the stages with `cp.async`, for views that only the kernel knows. A block's barrier stands between steps."""

from __future__ import annotations

from typing import Any

from gridwork.core.aliases import Bool, Int
from gridwork.core.dtypes import u32
from gridwork.core.tensor.tensor import Tensor
from gridwork.frontend.registry import in_cpython
from gridwork.lang.nvidia.hopper.tma import fence_async
from gridwork.lang.nvidia.tensor_cores import cp_async_commit, cp_async_wait
from gridwork.lang.python.ranges import unroll
from gridwork.lang.threads.synchronisation import synchronise
from gridwork.lib.matmul.hopper.jobs import Jobs
from gridwork.lib.matmul.hopper.plans import LINE, WgmmaPlan
from gridwork.lib.matmul.problem import Problem
from gridwork.lib.matmul.sources import Staged, is_k_major, staged
from gridwork.lib.matmul.staging import stage


class CopyProducer:
    def __init__(self, problem: Problem, plan: WgmmaPlan, jobs: Jobs, scratch: Tensor, warp: Int) -> None:
        self.operands, self.plan, self.jobs, self.scratch = (problem.a, problem.b.T), plan, jobs, scratch
        self.ahead = plan.stages - 2  # The step before this one may still be reading its stage.
        self.corner, self.stop = (0, 0), u32(0)

    def moving_fields(self) -> Any:
        return ()

    def begin(self, job: Int) -> None:
        start, self.stop = self.jobs.span(job)
        self.corner = self.jobs.tile_of(job).corner(self.plan)
        synchronise("block")  # The last tile's results have left.
        for step in unroll(range(start, start + self.ahead), by=1):
            self._request(step)

    def next_stage(self, step: Int) -> Any:
        cp_async_wait(self.ahead - 1)
        fence_async(shared_only=True)
        synchronise("block")
        return self.scratch.ptr + self._start(step)

    def meanwhile(self, step: Int) -> None:
        self._request(step + self.ahead)

    def release_one(self, has_one: Bool) -> None:
        """Nothing to do: the next step's barrier releases the stage."""

    def end(self, has_one: Bool) -> None:
        synchronise("block")  # The results are about to take the stages' memory.

    def drain(self) -> None:
        """Nothing to do: the scope's own barrier follows."""

    def _start(self, step: Int) -> Any:
        return int(u32(step) % self.plan.stages) * self.plan.stage_bytes

    def _request(self, step: Int) -> None:
        plan = self.plan
        if step < self.stop:
            for side, operand in enumerate(self.operands):
                start = (self._start(step) + side * plan.tile[0] * LINE) // operand.dtype.itemsize
                tile = _layout(self.scratch, operand, plan.depth).moved(start)
                corner = self.corner[side], int(step) * plan.depth
                stage(tile, (plan.tile[side], plan.depth), operand, corner, plan.threads)
        cp_async_commit()


@in_cpython
def _layout(scratch: Tensor, operand: Tensor, depth: int) -> Staged:
    """An operand's tile in a stage, laid out as TMA would leave it."""
    tile = staged(scratch.view(operand.dtype), depth, depth, is_k_major(operand), 1, 1)
    return tile if is_k_major(operand) else tile._replace(panel=depth * depth)
