"""Decides whether `wgmma` can do a problem, how its operands reach shared memory, and in what tiles."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from gridwork.core.aliases import Bool
from gridwork.core.dtypes import bf16, f8e4m3, f8e5m2, f16, f32, i8, i32, i64, u8
from gridwork.core.layout.layout import Layout
from gridwork.core.layout.symbolic import every, select, surely
from gridwork.core.plan import MAX_PARAMETER_BYTES, TENSOR_MAP_BYTES
from gridwork.core.target import WARP_SIZE
from gridwork.core.tensor.tensor import Tensor
from gridwork.frontend.registry import in_cpython
from gridwork.frontend.session import SessionVar, active
from gridwork.frontend.values import type_of
from gridwork.lang.numbers.conversion import value_of
from gridwork.lang.numbers.integer_facts import upper_bound
from gridwork.lang.nvidia.hopper.groups import WARPGROUP_SIZE
from gridwork.lang.nvidia.hopper.tma import GRAIN, can_map, is_known_at_launch
from gridwork.lang.nvidia.hopper.wgmma import ROWS
from gridwork.lang.python.compile_time import static
from gridwork.lang.threads.budget import budget, is_disabled
from gridwork.lib.matmul.problem import Problem
from gridwork.lib.matmul.sources import is_global, is_k_major

STRATEGY = "wgmma"
ELEMENTS = f16, bf16, f8e4m3, f8e5m2, i8, u8  # And `f32`, as "tf32".
LINE = 128  # Bytes: a stage's depth along K, and the width of the swizzle.
PANEL_BYTES = 16 * LINE  # A warp's 16 rows of results leave in panels of one line each.
PANELS = 2  # For each warp.
MOST_STAGES = 16
LARGE_TILE, SMALL_TILE = (128, 256), (128, 64)
LEAST_SPLIT_DEPTH = 512  # A shorter share of K saves less time than the extra barrier costs.

_REGISTER_FILE = 64 * 1024
_WIDTH_FOR_REGISTERS = ((168, 256), (112, 128), (80, 64), (0, 0))
_LEAST_STAGES, _STAGES_OF_COPIES = 3, 4
_MOST_REPACKED_BYTES = 2**30
_LEAST_EXTENT, _LEAST_LARGE_OUTPUT = 64, 1024 * 1024

_calls_with_maps = SessionVar[set[Any]](set)


class LoadPath(NamedTuple):
    by_tma: bool
    repacks: tuple[bool, bool] = (False, False)  # Whether `a`, and `b`, are first copied to suit it.


class WgmmaPlan(NamedTuple):
    element: Any  # As `wgmma` names it.
    threads: int
    groups: tuple[int, int]  # Warpgroups down and across the tile.
    width: int  # The columns of one of them.
    depth: int  # Of a stage, in elements.
    stages: int
    loads_by_tma: bool
    stores_by_tma: bool
    splits_k: bool = False
    cluster: int = 1  # How many blocks, one below another, share their tile of `b`.
    few_rows: int = 0  # If `a` has at most this many, only they are loaded. TMA is slow to fill in zeros.
    is_whole_kernel: bool = False  # Then nothing before it or after it needs a fence.

    @property
    def tile(self) -> tuple[int, int]:
        return self.groups[0] * ROWS, self.groups[1] * self.width

    @property
    def warps(self) -> int:
        """How many warps multiply."""
        return self.groups[0] * self.groups[1] * WARPGROUP_SIZE // WARP_SIZE

    @property
    def has_producer_warp(self) -> bool:
        """Whether there is a spare warp to start the loads."""
        return self.threads >= (self.warps + 1) * WARP_SIZE

    @property
    def adds_each_step(self) -> bool:
        """The tensor cores keep too few bits of a long sum of `f8`s."""
        return self.element in (f8e4m3, f8e5m2)

    @property
    def staged_rows(self) -> tuple[int, int]:
        """A stage's rows of `a` and `b.T`. With `few_rows`, `wgmma` reads on into `b`, and those sums are dropped."""
        return self.few_rows or self.tile[0], self.tile[1]

    @property
    def stage_bytes(self) -> int:
        return sum(self.staged_rows) * LINE

    @property
    def epilogue_start(self) -> int:
        """The epilogue's offset in shared memory. It reuses the stages, unless TMA is already refilling them."""
        return self.stages * self.stage_bytes * self.loads_by_tma

    @property
    def shared_bytes(self) -> int:
        return max(self.stages * self.stage_bytes, self.epilogue_start + self.warps * PANELS * PANEL_BYTES)


@in_cpython
def stacked(problem: Problem, which: int) -> Tensor:
    """`a`, `b.T` or `out` for all of the batch, with its contiguous axis last."""
    matrix = (problem.a, problem.b.T, problem.out)[which]
    matrix = matrix if is_k_major(matrix) else matrix.T
    count, step = (problem.batch[0], problem.batch[1 + which]) if problem.batch else (1, 0)
    return matrix._view(Layout._trusted((select(step == 0, 1, count), *matrix.shape), (step, *matrix.strides)))


def _at_launch(condition: Bool) -> bool | None:
    """The value of `condition` in this launch, under a guard. None if the launch cannot tell."""
    try:
        return bool(static(condition))
    except ValueError:
        return None


def _element(problem: Problem) -> Any:
    dtype = problem.a.dtype
    if dtype is not problem.b.dtype:
        return None
    if dtype is f32:
        return problem.precision
    return dtype if dtype in ELEMENTS else None


def _identity(matrix: Tensor) -> Any:
    pointer, numbers = matrix._storage.address.value, (matrix._offset, *matrix.shape, *matrix.strides)
    return pointer, *(active().slicer.expression(value_of(number, i64)) for number in numbers)


def _has_room_for_maps(problem: Problem) -> bool:
    """Whether this call's tensor maps fit among the parameters. It may need three for each of two plans."""
    session = active()
    calls = _calls_with_maps.get()
    # A loop's body may be evaluated again, which needs no more maps. Unrolled, it may be given other views.
    views = (matrix for matrix in problem[:3] if is_known_at_launch(matrix))
    call = session.location(), *(_identity(matrix) for matrix in views)
    room = (MAX_PARAMETER_BYTES - 8 * len(session.function.body.params)) // TENSOR_MAP_BYTES - 2
    if call not in calls and 6 * (len(calls) + 1) <= room:
        calls.add(call)
    return call in calls


def _runs_along_k(operand: Tensor) -> bool:
    """Whether `wgmma` can read the operand as it lies. It transposes only 16-bit elements."""
    return operand.dtype.itemsize == 2 or is_k_major(operand)


def _load_path(problem: Problem, is_whole_grid: bool) -> LoadPath | None:
    operands = problem.a, problem.b.T
    needs_turning = not _runs_along_k(operands[0]), not _runs_along_k(operands[1])
    if all(map(is_known_at_launch, operands)) and _has_room_for_maps(problem):
        is_aligned = _at_launch(every(can_map(stacked(problem, side)) for side in (0, 1)))
        copies = needs_turning if is_aligned else (True, True)
        if not any(copies):
            return LoadPath(True)
        size = sum(operand.size for operand in operands) * problem.a.dtype.itemsize
        if is_whole_grid and _at_launch((size <= _MOST_REPACKED_BYTES) & every(x <= i32.max for x in problem.shape)):
            return LoadPath(True, copies)
        if is_aligned is False:
            return None
    # Only TMA rounds to `tf32` on the way. Doing that, or transposing, in registers is slower than `mma.sync`.
    return None if any(needs_turning) or problem.a.dtype is f32 else LoadPath(False)


@in_cpython
def load_path(problem: Problem, threads: int, is_whole_grid: bool) -> LoadPath | None:
    """How the operands would reach `wgmma`. None if this problem is better left to `mma.sync`."""
    if active().target.capability != 90 or is_disabled(STRATEGY) or threads < WARPGROUP_SIZE or not _element(problem):
        return None
    has_lines = all(is_global(x) and any(surely(stride == 1) for stride in x.strides) for x in problem[:2])
    if min(map(upper_bound, problem.shape)) < _LEAST_EXTENT or not has_lines:
        return None
    return _load_path(problem, is_whole_grid)


def _can_store_by_tma(problem: Problem) -> bool:
    out, alpha = problem.out, type_of(problem.alpha)
    if problem.epilogue is not None or not surely(problem.beta == 0) or not is_known_at_launch(out):
        return False
    keeps_type = alpha.dtype is f32 or (alpha.weak and not alpha.dtype.is_complex)
    is_packed = out.dtype in (f16, bf16) and problem.total is f32
    if not (keeps_type and (is_packed or out.dtype.itemsize == 4) and surely(out.strides[1] == 1)):
        return False
    return bool(_at_launch(can_map(stacked(problem, 2)) & (out.shape[1] % (GRAIN // out.dtype.itemsize) == 0)))


@in_cpython
def plan_for(problem: Problem, threads: int, tile: Any, by_tma: bool, is_grid: bool, **fields: Any) -> WgmmaPlan | None:
    """The nearest to `tile` that the threads, their registers and the shared memory allow."""
    session, element = active(), _element(problem)
    groups = 1 << min(threads // WARPGROUP_SIZE, 4).bit_length() - 1
    if not by_tma and threads != groups * WARPGROUP_SIZE:
        return None
    seats = math.ceil(threads / WARPGROUP_SIZE) * WARPGROUP_SIZE * (session.options.min_blocks or 1)
    registers = min(_REGISTER_FILE // seats, session.options.max_registers or 255)
    widest = next(width for least, width in _WIDTH_FOR_REGISTERS if registers >= least)
    widest //= 2 if element in (f8e4m3, f8e5m2) else 1
    m, n = (1 << (max(upper_bound(extent), ROWS) - 1).bit_length() for extent in problem.shape[:2])
    down = min(groups, tile[0] // ROWS, m // ROWS)
    width = min(max(min(tile[1], n) // (groups // down), ROWS), widest)
    # Only a grid's barrier is sure to clear each block's cache of what TMA has overwritten.
    ways = by_tma, by_tma and is_grid and not fields["splits_k"] and _can_store_by_tma(problem)
    room = min(budget.get().shared_bytes, session.target.max_shared_bytes // (session.options.min_blocks or 1) - 2048)
    while width >= ROWS:
        for stages in range(MOST_STAGES if by_tma else _STAGES_OF_COPIES, _LEAST_STAGES - 1, -1):
            shape = (down, groups // down), width, LINE // problem.a.dtype.itemsize, stages
            if (plan := WgmmaPlan(element, threads, *shape, *ways, **fields)).shared_bytes <= room:
                return plan
        width //= 2
    return None


@in_cpython
def plans_for(problem: Problem, threads: int, by_tma: bool, is_grid: bool) -> tuple[WgmmaPlan, ...]:
    """The plans to compile: none, one, or for a grid maybe two, with the larger tile first."""
    m, n, k = map(upper_bound, problem.shape)
    is_large = m * n >= _LEAST_LARGE_OUTPUT and n > SMALL_TILE[1]
    wishes = [(LARGE_TILE, False)] * (is_large or not is_grid) + [(SMALL_TILE, k >= 2 * LEAST_SPLIT_DEPTH)] * is_grid
    plans = [plan_for(problem, threads, tile, by_tma, is_grid, splits_k=splits) for tile, splits in wishes]
    return tuple({plan.tile: plan for plan in plans if plan}.values())
