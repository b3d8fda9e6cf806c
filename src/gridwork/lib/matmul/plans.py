"""Chooses a GPU's tiles while compiling, from what is known of the shapes, and from the registers and memory left."""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

from gridwork.core.aliases import Int
from gridwork.core.layout.symbolic import ceildiv, product
from gridwork.core.target import WARP_SIZE
from gridwork.core.tensor.tensor import Tensor
from gridwork.frontend.registry import in_cpython
from gridwork.frontend.session import active
from gridwork.lang.numbers.integer_facts import known_factor, upper_bound
from gridwork.lang.tensors.access import WIDEST
from gridwork.lang.threads.budget import budget
from gridwork.lib.matmul import sources
from gridwork.lib.matmul.engines import Engine, F64TensorCores, FmaUnits
from gridwork.lib.matmul.problem import Problem

_REGISTER_FILE = 64 * 1024
_ACCUMULATORS_FOR_REGISTERS = ((250, 128), (160, 64), (96, 32), (0, 16))  # What fits beside the operands and addresses.
_UNKNOWN_EXTENT = 4096
_LEAST_LARGE_OUTPUT = 1024 * 1024
_LEAST_LARGE_DEPTH = 512
_PIPELINES = ((128, 4), (128, 3), (64, 4), (64, 3), (64, 2), (32, 2))  # (Bytes along K, stages), best first.
# Without tensor cores a stage lasts long enough to hide a copy, so depth matters more than stages.
_DEEP_PIPELINES = tuple(sorted([*_PIPELINES, (128, 2)], reverse=True))
_F64_PIPELINES = ((256, 3), *_PIPELINES)  # 128 bytes are too few multiplications for each barrier.
BAND_PADDING = 8


class TilePlan(NamedTuple):
    """A block's warps stand in a grid, and each works out a warp tile of the block's tile."""

    warps: tuple[int, int]
    units: tuple[int, int]  # In a warp tile.
    warp_tile: tuple[int, int]
    depth: int = 0  # How much of K is staged at a time.
    stages: int = 0
    is_staged: tuple[bool, bool] = (False, False)
    starts: tuple[int, int] = (0, 0)  # Where each operand's stages are, in elements.
    shared_bytes: int = 0
    is_staggered: bool = False  # Whether half of the warps start their copies half a step after the others.

    @property
    def tile(self) -> tuple[int, int]:
        return self.warps[0] * self.warp_tile[0], self.warps[1] * self.warp_tile[1]


def _powers_of_two(most: int) -> list[int]:
    return [1 << power for power in range(max(most, 1).bit_length())]


def _bounds(problem: Problem) -> list[int]:
    return [min(max(upper_bound(extent), 1), _UNKNOWN_EXTENT) for extent in problem.shape]


def _most_accumulators(engine: Engine, threads: int, wanted: int) -> int:
    """How many accumulators each thread has registers for, up to `wanted`."""
    options = active().options
    registers = min(_REGISTER_FILE // (threads * (options.min_blocks or 1)), options.max_registers or 255)
    return min(wanted, next(accumulators for least, accumulators in _ACCUMULATORS_FOR_REGISTERS if registers >= least))


def _tiling(problem: Problem, engine: Engine, warps: int, accumulators: int) -> TilePlan:
    """The warps and warp tiles that should take the least time."""
    m, n, _ = _bounds(problem)
    most_units = max(accumulators * WARP_SIZE * 4 // (engine.unit[0] * engine.unit[1] * engine.total.itemsize), 1)

    def cost(plan: TilePlan) -> tuple[float, ...]:
        (down, across), (height, width) = plan.units, plan.tile
        rounds = ceildiv(m, height) * ceildiv(n, width) * max(plan.warps[0] * plan.warps[1] / 4, 1)
        # A multiprocessor runs four warps at a time, but more of them hide each other's waits.
        waits = 1 + 1 / max(plan.warps[0] * plan.warps[1], 4) * 2
        return rounds * waits * (down * across + engine.read_cost * (down + across)), height + width, height, down

    plans = [
        TilePlan((rows, cols), (down, across), (down * engine.unit[0], across * engine.unit[1]))
        for rows, cols in itertools.product(_powers_of_two(warps), repeat=2)
        for down, across in itertools.product(_powers_of_two(most_units), repeat=2)
        if rows * cols <= warps and down * across <= most_units
    ]
    return min(plans, key=cost)


@in_cpython
def unstaged_plan(problem: Problem, engine: Engine, threads: int, warps: int) -> TilePlan:
    """The plan for `warps` warps that read the operands where they are, in a block of `threads`."""
    return _tiling(problem, engine, warps, _most_accumulators(engine, threads, 64 if warps > 1 else 32))


def _reads_well_in_place(operand: Tensor, engine: Engine) -> bool:
    if not sources.has_chunks(operand, engine.dtype) or known_factor(operand.shape[1]) % engine.depth:
        return False
    return not engine.swizzle(sources.is_k_major(operand))[0] or sources.bank_conflicts(operand) <= 2


def _staggers(plan: TilePlan, engine: Engine, depth: int, stages: int) -> bool:
    """Two warps share a tensor core, and one can keep it busy with f64 while the other works out addresses."""
    is_long = depth >= 4 * engine.depth and stages > 2
    return isinstance(engine, F64TensorCores) and plan.warps[0] * plan.warps[1] >= 8 and is_long


def _pipeline(plan: TilePlan, problem: Problem, engine: Engine, depth: int, stages: int) -> TilePlan:
    k, operands = _bounds(problem)[2], (problem.a, problem.b.T)
    first, second = (not _reads_well_in_place(operand, engine) for operand in operands)
    depth = min(depth, 1 << (k - 1).bit_length(), depth if first and second else known_factor(problem.shape[2]))
    depth = max(depth, engine.depth)
    slots = min(stages, ceildiv(k, depth))
    sizes = [slots * depth * rows * is_staged for rows, is_staged in zip(plan.tile, (first, second), strict=True)]
    bands = plan.warps[0] * plan.warps[1] * engine.unit[0] * (plan.warp_tile[1] + BAND_PADDING) * engine.total.itemsize
    needed = max(sum(sizes) * engine.dtype.itemsize, bands)
    return plan._replace(
        depth=depth,
        stages=stages,
        is_staged=(first, second),
        starts=(0, sizes[0]),
        shared_bytes=needed + -needed % WIDEST,
        is_staggered=_staggers(plan, engine, depth, stages),
    )


def _staged_plan(problem: Problem, engine: Engine, threads: int, accumulators: int, preferred: int) -> TilePlan | None:
    spare, is_async = budget.get().shared_bytes, active().target.capability >= 80
    copies = is_async and any(sources.is_global(x) and x.dtype is engine.dtype for x in (problem.a, problem.b))
    pipelines = _DEEP_PIPELINES if copies and isinstance(engine, FmaUnits) else _PIPELINES
    pipelines = _F64_PIPELINES if isinstance(engine, F64TensorCores) else pipelines
    for fewer in reversed(_powers_of_two(accumulators // 16)):
        tiling = _tiling(problem, engine, threads // WARP_SIZE, fewer * 16)
        plans = [
            _pipeline(tiling, problem, engine, size // engine.dtype.itemsize, stages)
            for size, stages in pipelines
            if copies or stages == 2
        ]
        for limit in (min(preferred, spare), spare):
            if fitting := next((plan for plan in plans if plan.shared_bytes <= limit), None):
                return fitting
    return None


@in_cpython
def staged_plans(problem: Problem, engine: Engine, threads: int, is_grid: bool) -> tuple[TilePlan, ...]:
    """A plan; for a grid, maybe also some with larger tiles before it. None if staging does not fit, or pay."""
    if all(_reads_well_in_place(operand, engine) for operand in (problem.a, problem.b.T)):
        return ()
    m, n, k = _bounds(problem)
    is_large = m * n >= _LEAST_LARGE_OUTPUT and min(m, n) > 64 and k >= _LEAST_LARGE_DEPTH
    # An f64 takes two registers, so its smallest tile is too slow to be the only other choice.
    sizes = [128, 64, 32] if isinstance(engine, F64TensorCores) else [128, 32]
    wanted = (sizes if is_large else [32]) if is_grid else [128 if max(m, n) < _UNKNOWN_EXTENT else 64]
    accumulators = list(dict.fromkeys(_most_accumulators(engine, threads, count) for count in wanted))
    # Memory should not be what limits how many blocks a multiprocessor holds.
    resident = max(_REGISTER_FILE // (threads * (256 if accumulators[0] > 64 else 128)), 1)
    preferred = active().target.max_shared_bytes // resident - 1024 * (resident > 1)
    plans = [_staged_plan(problem, engine, threads, count, preferred) for count in accumulators]
    return tuple(dict.fromkeys(plan for plan in plans if plan))


def duration(problem: Problem, plan: Any, blocks: Int) -> Int:
    """The elements of output that the busiest block works out."""
    tiles = ceildiv(problem.shape[0], plan.tile[0]) * ceildiv(problem.shape[1], plan.tile[1])
    return ceildiv(tiles, blocks) * product(plan.tile)
