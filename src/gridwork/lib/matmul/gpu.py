"""Shares a GPU's matmul out: warp tiles among warps, tiles among blocks, and K too if there are too few tiles."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from gridwork.core.aliases import Int
from gridwork.core.dtypes import f32
from gridwork.core.layout.symbolic import ceildiv
from gridwork.core.target import WARP_SIZE
from gridwork.core.tensor.tensor import Tensor
from gridwork.lang.numbers.integer_facts import upper_bound
from gridwork.lang.python.ranges import unroll
from gridwork.lang.threads.indices import pinned, without_hoisting
from gridwork.lang.threads.launch_bounds import fixed_block_size, scratch_memory
from gridwork.lib.matmul import hopper, plain, warp_tiles
from gridwork.lib.matmul.engines import Engine, engine_for
from gridwork.lib.matmul.plans import TilePlan, duration, staged_plans, unstaged_plan
from gridwork.lib.matmul.problem import Problem
from gridwork.lib.matmul.sources import is_column_major
from gridwork.lib.matmul.splitting import Shares
from gridwork.lib.matmul.tiles import Tile

if TYPE_CHECKING:
    from gridwork.lib.scopes.base import Scope

_ROWS_TOGETHER = 8  # Blocks that run at the same time go down this many tiles before across, to share the L2 cache.
_LEAST_SPLIT_DEPTH = 256  # A shorter share of K saves less time than the extra barrier costs.
_SMALL_TILE_COST = 1.6  # For each element, compared with a large tile's.
_MIDDLE_TILE_COST = 1.15


def multiply(scope: Scope, problem: Problem) -> None:
    threads = fixed_block_size() if scope._name != "thread" else 1
    if threads < WARP_SIZE or not scope._has_whole_warps or (threads % WARP_SIZE and not scope._has_whole_blocks):
        plain.multiply(scope, problem)
        return
    problem = problem.transposed() if is_column_major(problem.out) else problem
    engine, is_grid = engine_for(problem), scope._name == "grid"
    if hopper.try_to_multiply(scope, problem, threads):
        return
    plans = staged_plans(problem, engine, threads, is_grid) if scope._has_whole_blocks else ()
    if plans:
        _share_tiles(scope, problem, engine, plans)
    elif threads % WARP_SIZE:
        plain.multiply(scope, problem)
    else:
        most_warps = 1 if scope._name == "warp" else min(upper_bound(scope.size), threads) // WARP_SIZE
        warps = scope.size // WARP_SIZE if is_grid or not scope._has_whole_blocks else most_warps
        plan = unstaged_plan(problem, engine, threads, most_warps)
        warps = 1 if scope._name == "warp" else warps
        without_hoisting(lambda: warp_tiles.multiply(problem, engine, plan, scope.rank // WARP_SIZE, warps))


def _counts(problem: Problem, plan: TilePlan) -> tuple[Any, Any]:
    return ceildiv(problem.shape[0], plan.tile[0]), ceildiv(problem.shape[1], plan.tile[1])


def _share_tiles(scope: Scope, problem: Problem, engine: Engine, plans: Any) -> None:
    scratch = scratch_memory(max([plan.shared_bytes for plan in plans]))
    block, blocks = scope._blocks if scope._name == "grid" else (0, 1)
    large, middle, small = plans[0], plans[len(plans) // 2], plans[-1]
    by_large, by_small = f32(duration(problem, large, blocks)), _SMALL_TILE_COST * f32(duration(problem, small, blocks))
    if len(plans) > 2 and _MIDDLE_TILE_COST * f32(duration(problem, middle, blocks)) < min(by_large, by_small):
        _multiply_tiles(problem, engine, middle, scratch, block, blocks)
    elif len(plans) > 1 and by_large < by_small:
        _multiply_tiles(problem, engine, large, scratch, block, blocks)
    elif scope._name == "grid" and upper_bound(problem.shape[2]) >= 2 * _LEAST_SPLIT_DEPTH:
        _multiply_with_split(scope, problem, engine, small, scratch)
    else:
        _multiply_tiles(problem, engine, small, scratch, block, blocks)


def _corner(problem: Problem, plan: TilePlan, tile: Any) -> tuple[Any, Any]:
    down, across = _counts(problem, plan)
    if upper_bound(across) <= _ROWS_TOGETHER:
        row, col = divmod(tile, max(across, 1))
    else:
        down, across = pinned(down), pinned(across)  # Or their reciprocals would hold registers for the whole tile.
        group, within = divmod(tile, max(across, 1) * _ROWS_TOGETHER)
        col, row = divmod(within, max(min(down - group * _ROWS_TOGETHER, _ROWS_TOGETHER), 1))
        row += group * _ROWS_TOGETHER
    return row * plan.tile[0], col * plan.tile[1]


def _multiply_tiles(
    problem: Problem,
    engine: Engine,
    plan: TilePlan,
    scratch: Tensor,
    block: Int,
    blocks: Int,
    splits: Int = 1,
    parts: Any = None,
) -> None:
    """Multiply this block's tiles. With several `splits` it has at most one share of one, and leaves it in `parts`."""
    (down, across), steps = _counts(problem, plan), ceildiv(problem.shape[2], plan.depth)
    for job in unroll(range(block, down * across * splits, blocks), by=1):
        number, share = divmod(job, splits)
        top, left = _corner(problem, plan, number)
        tile = Tile(problem, engine, plan, scratch, (top, left))

        def take(totals: Any, row: Int, col: Int, top: Int = top, left: Int = left) -> None:
            if splits > 1:
                parts.put(totals, row, col)
            else:
                warp_tiles.store_in_bounds(problem, totals, top + row, left + col)

        tile.multiply(steps * share // splits, steps * (share + 1) // splits, take)


def _multiply_with_split(scope: Scope, problem: Problem, engine: Engine, plan: TilePlan, scratch: Tensor) -> None:
    (block, blocks), (down, across) = scope._blocks, _counts(problem, plan)
    shares = Shares(problem, plan.tile, block)
    splits = max(min(blocks // max(down * across, 1), problem.shape[2] // _LEAST_SPLIT_DEPTH), 1)
    _multiply_tiles(problem, engine, plan, scratch, block, blocks, splits, shares)
    if splits > 1:
        shares.add_up(scope, down * across, splits, lambda number: _corner(problem, plan, number))
