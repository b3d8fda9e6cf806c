"""For sm_90. Each warpgroup multiplies 64 rows of a block's tile with `wgmma`, from a ring of stages."""

from __future__ import annotations

from typing import TYPE_CHECKING

from gridwork.core.aliases import Int
from gridwork.core.dtypes import f32
from gridwork.core.tensor.tensor import Tensor
from gridwork.lang.nvidia.hopper.groups import barrier_count
from gridwork.lang.threads.launch_bounds import scratch_memory
from gridwork.lang.threads.synchronisation import may_have_returned
from gridwork.lib.matmul.hopper import loop
from gridwork.lib.matmul.hopper.jobs import jobs_for
from gridwork.lib.matmul.hopper.plans import WgmmaPlan, load_path, plan_for, plans_for
from gridwork.lib.matmul.hopper.repacking import fill_copies, with_copies
from gridwork.lib.matmul.plans import duration
from gridwork.lib.matmul.problem import Problem
from gridwork.lib.matmul.splitting import Shares

if TYPE_CHECKING:
    from gridwork.lib.scopes.base import Scope

__all__ = ["multiply", "plan_for", "try_to_multiply"]
_SMALL_TILE_COST = 1.7  # For each element, compared with a large tile's.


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
    """Multiply with `wgmma`. With two plans, the one that should finish sooner is taken at run time."""
    scratch = scratch_memory(max([plan.shared_bytes for plan in plans]))
    block, blocks = scope._blocks if scope._name == "grid" else (0, 1)
    large, small = plans[0], plans[-1]
    if len(plans) > 1 and duration(problem, large, blocks) < _SMALL_TILE_COST * f32(duration(problem, small, blocks)):
        _multiply_by(scope, problem, large, scratch, block, blocks)
    else:
        _multiply_by(scope, problem, small, scratch, block, blocks)


def _multiply_by(scope: Scope, problem: Problem, plan: WgmmaPlan, scratch: Tensor, block: Int, blocks: Int) -> None:
    jobs = jobs_for(problem, plan, block, blocks)
    shares = Shares(problem, plan.tile, block) if plan.splits_k else None
    # A thread that has failed has already reported why, and the rest of its warpgroup would wait for it for ever.
    if not may_have_returned(or_failed=True) or barrier_count() == plan.threads:
        loop.run(problem, plan, jobs, scratch, shares)
    if shares is not None and jobs.splits > 1:
        shares.add_up(scope, int(jobs.tiles), int(jobs.splits), lambda number: jobs.tile(number).corner(plan))
