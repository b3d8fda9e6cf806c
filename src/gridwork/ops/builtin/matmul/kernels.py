"""The kernels behind the host's `matmul`. All but the first take a batch of matrices.

`finish` is None; or a function of (value, row, col, *others), and then those others.
"""

from __future__ import annotations

import itertools
from typing import Any

from gridwork.core.layout.symbolic import ceildiv
from gridwork.core.target import WARP_SIZE
from gridwork.core.tensor.annotations import CompiledIn
from gridwork.lang.nvidia.hopper.groups import cluster_size, grid_dependency_sync
from gridwork.lang.python.ranges import unroll
from gridwork.lang.threads.indices import block_dim, block_idx, thread_idx
from gridwork.lang.threads.launch_bounds import fixed_block_size
from gridwork.lib.matmul import gpu, plans
from gridwork.lib.matmul.engines import engine_of_blocks
from gridwork.lib.matmul.epilogue import finish_of
from gridwork.lib.matmul.jobs import jobs_for
from gridwork.lib.matmul.problem import checked
from gridwork.lib.matmul.repacking import repack
from gridwork.lib.scopes import block, grid
from gridwork.lib.tiles.precisions import sum_type


def epilogue_of(finish: Any) -> Any:
    return None if finish is None else lambda value, row, col: finish[0](value, row, col, *finish[1:])


def _epilogue_of_tile(finish: Any, top: Any, left: Any) -> Any:
    return lambda value, row, col: epilogue_of(finish)(value, top + row, left + col)


def by_the_grid(out: Any, a: Any, b: Any, precision: Any, finish: Any = None) -> None:
    grid.matmul(a, b, out, epilogue=epilogue_of(finish), precision=precision)


def by_blocks(out: Any, a: Any, b: Any, precision: Any, shape: CompiledIn, finish: Any = None) -> None:
    """Each takes tiles of this shape."""
    (count, m, n), (height, width) = out.shape, shape
    across = max(ceildiv(n, width), 1)
    for job in grid.range(count * ceildiv(m, height) * across, by=block):
        i, tile = divmod(job, max(ceildiv(m, height) * across, 1))
        row, col = divmod(tile, across)
        left, right = a[i].tile((height, a.shape[2]), (row, 0)), b[i].tile((a.shape[2], width), (0, col))
        epilogue = None if finish is None else _epilogue_of_tile(finish, row * height, col * width)
        block.matmul(left, right, out[i].tile(shape, (row, col)), epilogue=epilogue, precision=precision)


def by_threads(out: Any, a: Any, b: Any, finish: Any = None) -> None:
    """Each takes single elements."""
    (count, m, n), kind = out.shape, sum_type(a.dtype, b.dtype)
    for index in grid.range(count * m * n):
        rest, col = divmod(index, n)
        i, row = divmod(rest, m)
        total = kind(0)
        for k in range(a.shape[2]):
            total += kind(a[i, row, k]) * kind(b[i, k, col])
        out[i, row, col] = total if finish is None else epilogue_of(finish)(total, row, col)


def by_rows(out: Any, a: Any, b: Any, each: int, finish: Any = None) -> None:
    """For a CPU. A warp takes `each` small products, with its lanes along their rows, which needs no scatter."""
    (count, m, n), kind = out.shape, sum_type(a.dtype, b.dtype)
    for i in unroll(range(block_idx.x * each, min((block_idx.x + 1) * each, count)), by=1):
        for base, row in itertools.product(range(0, n, block_dim.x), range(m)):
            if (col := base + thread_idx.x) < n:
                total = kind(0)
                for k in range(a.shape[2]):
                    total += kind(a[i, row, k]) * kind(b[i, k, col])
                out[i, row, col] = total if finish is None else epilogue_of(finish)(total, row, col)


def repack_each(copies: Any, sources: Any, blocks: int) -> None:
    """This many blocks copy each matrix."""
    i, part = divmod(block_idx.x, max(blocks, 1))
    repack(copies[i], sources[i], part * block_dim.x + thread_idx.x, blocks * block_dim.x)


def by_warpgroups(out: Any, a: Any, b: Any, precision: Any, choice: CompiledIn, finish: Any = None) -> None:
    """What `grid.matmul` does on sm_90, but with one plan, and for operands that the host knows TMA can take."""
    _, problem = checked(a[0], b[0], out[0], 1, 0, epilogue_of(finish), precision)
    problem = problem._replace(batch=(len(out), a.strides[0], b.strides[0], out.strides[0]))
    engine, style = engine_of_blocks(problem), finish_of(problem)
    engine = engine._replace(threads=fixed_block_size() - choice.spare * WARP_SIZE)
    tiling = plans.given_tiling(
        problem, engine, style, choice.tile, choice.line // a.dtype.itemsize, choice.stages, choice.splits_k
    )
    jobs = jobs_for(problem, tiling, *grid._blocks, cluster=cluster_size())
    grid_dependency_sync()
    gpu.do_jobs(grid, problem, engine, style, jobs, block.index)
