"""Shares a GPU's matmul out: tiles among blocks or warps, and K too if there are too few tiles."""

from __future__ import annotations

from typing import TYPE_CHECKING

from gridwork.core.aliases import Int
from gridwork.core.target import WARP_SIZE
from gridwork.lang.numbers.integer_facts import upper_bound
from gridwork.lang.python.compile_time import target
from gridwork.lang.threads.indices import without_hoisting
from gridwork.lang.threads.launch_bounds import fixed_block_size
from gridwork.lib.matmul import plain, plans, repacking
from gridwork.lib.matmul.engines import Engine, engine_of_blocks, engine_of_warps
from gridwork.lib.matmul.epilogue import Finish, finish_of
from gridwork.lib.matmul.jobs import Columns, Jobs, jobs_for
from gridwork.lib.matmul.loop import Worker
from gridwork.lib.matmul.plans import Tiling
from gridwork.lib.matmul.problem import Problem
from gridwork.lib.matmul.seams import seam_for
from gridwork.lib.matmul.sources import is_column_major
from gridwork.lib.matmul.splitting import Shares
from gridwork.lib.tiles.build.promises import finish_stores, in_a_crew, promising

if TYPE_CHECKING:
    from gridwork.lib.scopes.base import Scope


def multiply(scope: Scope, problem: Problem) -> None:
    threads = fixed_block_size() if scope._name != "thread" else 1
    if threads < WARP_SIZE or not scope._has_whole_warps:
        plain.multiply(scope, problem)
        return
    problem = problem.transposed() if is_column_major(problem.out) else problem
    finish, is_grid = finish_of(problem), scope._name == "grid"
    if scope._has_whole_blocks:
        repacked = repacking.with_copies(problem) if is_grid and not scope._is_part else problem
        engine = engine_of_blocks(repacked, not finish.ends_threads)
        if tilings := plans.tilings_of_blocks(repacked, engine, finish, is_grid):
            without_hoisting(lambda: repacking.fill_copies(scope, problem, repacked))
            _by_blocks(scope, repacked, engine, finish, tilings)
            return
    most = 1 if scope._name == "warp" else min(upper_bound(scope.size), threads) // WARP_SIZE
    tiling = plans.tiling_of_warps(problem, engine_of_warps(problem), finish, max(most, 1))
    if threads % WARP_SIZE or not target._capability or not tiling:
        plain.multiply(scope, problem)
        return
    warps = scope.size // WARP_SIZE if scope._name != "warp" and (is_grid or scope._is_part) else most
    jobs = jobs_for(problem, tiling, scope.rank // WARP_SIZE if scope._name != "warp" else 0, warps)
    promising(lambda: Worker(scope._warp, finish, (True, True)).multiply(problem, jobs), is_ordered=True)


def _by_blocks(scope: Scope, problem: Problem, engine: Engine, finish: Finish, tilings: tuple[Tiling, ...]) -> None:
    block, blocks = scope._blocks if scope._name == "grid" else (0, 1)
    if len(tilings) == 1:
        do_jobs(scope, problem, engine, finish, jobs_for(problem, tilings[0], block, blocks), block)
    else:
        columns, other, busy = seam_for(problem, tilings, blocks)
        n, seam = problem.shape[1], int(columns) * tilings[0].width
        if columns > 0:
            jobs = jobs_for(problem, tilings[0], block, blocks, Columns(0, 1, min(seam, n)))
            do_jobs(scope, problem, engine, finish, jobs, block)
        for number, tiling in enumerate(tilings[1:], 1):
            if other == number and seam < n:
                jobs = jobs_for(
                    problem, tiling, block - int(busy), blocks - int(busy), Columns(columns, tilings[0].width, n)
                )
                do_jobs(scope, problem, engine, finish, jobs, block - int(busy))
    finish_stores(scope._holder)


def do_jobs(scope: Scope, problem: Problem, engine: Engine, finish: Finish, jobs: Jobs, block: Int) -> None:
    """Multiply a block's tiles. It is number `block` of those in the scope that share the jobs."""
    shares = Shares(problem, jobs.tiling[:2], block) if jobs.tiling.splits_k else None
    is_whole = jobs.tiling.threads == fixed_block_size()
    holder = scope._holder if is_whole else scope._crew(jobs.tiling.threads // WARP_SIZE)

    def work() -> None:
        promising(
            lambda: Worker(holder, finish, engine.in_place, jobs.cluster > 1).multiply(problem, jobs, shares),
            is_ordered=True,
            clears_cache=scope._name == "grid",
            by_warpgroups=engine.kind == "wgmma",
        )

    if is_whole:
        work()
    else:
        in_a_crew(holder, work)
    if shares is not None and jobs.splits > 1:
        finish_stores(scope._holder)
        without_hoisting(lambda: shares.add_up(scope, jobs))


def differentiably(scope: Scope, problem: Problem) -> None:
    """On any target. It makes no promises, so that the gradients' own loads and stores are put in order."""
    if not scope._has_whole_warps:
        plain.multiply(scope, problem)
        return
    tiling = plans.tiling_for_gradients(problem, scope._holder._lanes or fixed_block_size())
    jobs = jobs_for(problem, tiling, *(scope._blocks if scope._name == "grid" else (0, 1)))
    Worker(scope._holder, Finish()).multiply(problem, jobs)
