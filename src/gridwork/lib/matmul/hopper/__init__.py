"""For sm_90. Each warpgroup multiplies 64 rows of a block's tile with `wgmma`, from a ring of stages."""

from __future__ import annotations

from typing import TYPE_CHECKING

from gridwork.core.aliases import Int
from gridwork.core.tensor.tensor import Tensor
from gridwork.lang.nvidia.hopper.groups import barrier_count
from gridwork.lang.threads.launch_bounds import scratch_memory
from gridwork.lang.threads.synchronisation import may_have_returned, synchronise
from gridwork.lib.matmul.hopper import loop
from gridwork.lib.matmul.hopper.jobs import jobs_for
from gridwork.lib.matmul.hopper.plans import WgmmaPlan, load_path, plan_for, plans_for
from gridwork.lib.matmul.hopper.repacking import fill_copies, with_copies
from gridwork.lib.matmul.hopper.seams import seam_for
from gridwork.lib.matmul.problem import Problem
from gridwork.lib.matmul.splitting import Shares

if TYPE_CHECKING:
    from gridwork.lib.scopes.base import Scope

__all__ = ["multiply", "plan_for", "try_to_multiply"]


def try_to_multiply(scope: Scope, problem: Problem, threads: int) -> bool:
    is_grid = scope._name == "grid"
    path = load_path(problem, threads, is_grid and not scope._is_part) if scope._has_whole_blocks else None
    if path is None or not plans_for(problem, threads, path.by_tma, is_grid):
        return False
    repacked = with_copies(problem, path.repacks)
    if any(path.repacks):
        fill_copies(scope, problem, repacked, path.repacks)
    multiply(scope, repacked, plans_for(repacked, threads, path.by_tma, is_grid))
    return True


def multiply(scope: Scope, problem: Problem, plans: tuple[WgmmaPlan, ...]) -> None:
    """Multiply with `wgmma`. Two plans share the columns out at run time."""
    scratch = scratch_memory(max([plan.shared_bytes for plan in plans]))
    block, blocks = scope._blocks if scope._name == "grid" else (0, 1)
    large, small, n = plans[0], plans[-1], problem.shape[1]
    if len(plans) == 1:
        _multiply_by(scope, problem, small, scratch, block, blocks, 0, n)
        return
    _, seam, busy = seam_for(problem, large, small, blocks)
    if seam > 0:
        _multiply_by(scope, problem, large, scratch, block, blocks, 0, seam)
        if seam < n:
            synchronise("block")
    if seam < n:
        _multiply_by(scope, problem, small, scratch, block - busy, blocks - busy, seam, n)


def _multiply_by(
    scope: Scope, problem: Problem, plan: WgmmaPlan, scratch: Tensor, block: Int, blocks: Int, start: Int, stop: Int
) -> None:
    jobs = jobs_for(problem, plan, block, blocks, start, stop)
    shares = Shares(problem, plan.tile, block) if plan.splits_k else None
    # A thread that has failed has already reported why, and the rest of its warpgroup would wait for it for ever.
    if not may_have_returned(or_failed=True) or barrier_count() == plan.threads:
        loop.run(problem, plan, jobs, scratch, shares)
    if shares is not None and jobs.splits > 1:
        shares.add_up(scope, int(jobs.tiles), int(jobs.splits), lambda number: jobs.tile(number).corner(plan))
