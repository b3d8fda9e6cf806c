"""Chooses a GPU's tiles while compiling, from what is known of the shapes, and from the registers and memory left."""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

from gridwork.core.dtypes import f64
from gridwork.core.layout.symbolic import ceildiv, is_static
from gridwork.core.target import WARP_SIZE
from gridwork.frontend.registry import in_cpython
from gridwork.frontend.session import active
from gridwork.lang.numbers.integer_facts import known_factor, upper_bound
from gridwork.lang.nvidia.hopper.groups import WARPGROUP_SIZE
from gridwork.lang.nvidia.hopper.wgmma import ROWS
from gridwork.lang.threads.budget import budget
from gridwork.lang.threads.launch_bounds import REGISTER_FILE, fixed_block_size
from gridwork.lib.matmul.engines import LINE, Engine
from gridwork.lib.matmul.epilogue import Finish, kept_type, staging_bytes
from gridwork.lib.matmul.problem import Problem
from gridwork.lib.matmul.sources import is_shared
from gridwork.lib.tiles.atoms import fma_layout, tensor_core_layout
from gridwork.lib.tiles.indices import replaced
from gridwork.lib.tiles.plan.alignment import known_to_hold
from gridwork.lib.tiles.plan.planner import RESERVED_BYTES
from gridwork.lib.tiles.plan.stores import PANEL_BYTES, slots_beside_rings
from gridwork.lib.tiles.teams import digits_of

LEAST_SPLIT_DEPTH = 512  # A shorter share of K saves less time than the extra barrier costs.
_UNKNOWN_EXTENT, _LEAST_LARGE_OUTPUT, _SMALL = 4096, 1024 * 1024, 64
# The words of sums that fit in a thread's registers, beside the operands and the addresses.
_SUMS_FOR_REGISTERS = {"wgmma": ((168, 128), (112, 64), (0, 32)), "others": ((250, 128), (160, 64), (96, 32), (0, 16))}
_OTHER_REGISTERS, _MOST_LATE = 56, 32  # What the main loop and a band's epilogue need; and the most for late bands.
# Bytes along K, and stages, best first. Without tensor cores a stage lasts long enough to hide a copy.
_PIPELINES = {
    "wgmma": tuple((LINE, stages) for stages in range(8, 2, -1)),
    "mma": ((128, 4), (128, 3), (64, 4), (64, 3), (64, 2), (32, 2)),
    "fma": ((128, 3), (128, 2), (64, 3), (64, 2), (32, 2)),
}
_MOST_STAGES_OF_COPIES = 4
_FETCHED_BY_A_THREAD = 16  # Elements of a step, where they pass through its registers.
_COST_OF_FETCHING = 96  # A row of either operand, where multiplying a pair of rows costs 1.
_DEEPEST_IN_PLACE = 128
_SPARE, _BAND = True, 16


class Tiling(NamedTuple):
    height: int
    width: int
    depth: int  # Of a step along K.
    stages: int  # 0 for a plain loop.
    band: tuple[int, int]  # The part of a tile that is finished at once.
    late: int = 0  # How many bands, at the tile's end, are finished while the next tile is multiplied.
    splits_k: bool = False
    threads: int = WARP_SIZE  # That hold a tile.
    cost: int = 1  # Of one tile, for each element along K.

    @property
    def bands(self) -> int:
        return self.height * self.width // (self.band[0] * self.band[1])


def _bounds(problem: Problem) -> list[int]:
    return [min(max(upper_bound(extent), 1), _UNKNOWN_EXTENT) for extent in problem.shape]


def _most_sums(problem: Problem, engine: Engine) -> int:
    """How many sums a thread has registers for."""
    table = _SUMS_FOR_REGISTERS["wgmma" if engine.kind == "wgmma" else "others"]
    words = next(words for least, words in table if engine.registers >= least)
    is_f8 = engine.dtype.is_float and engine.dtype.bits == 8  # Each step's product is added apart.
    return (min(words, 64) if is_f8 or engine.copier == "threads" else words) * 4 // problem.total.itemsize


def _cost(engine: Engine, height: int, width: int) -> int:
    if engine.kind == "wgmma":  # It multiplies as fast as the L2 cache can feed it.
        return height + width
    fetching = _COST_OF_FETCHING // (4 if engine.kind == "fma" else 1)
    return max(height * width, engine.threads * 8) + fetching * (height + width)


def _shape(bounds: tuple[int, int], engine: Engine, sums: int) -> tuple[int, int]:
    """The tile that should take the least time, with at most that many sums in a thread."""
    (m, n), warps = bounds, ceildiv(engine.threads, WARP_SIZE)
    odd, least = warps // (warps & -warps), ROWS if engine.kind == "wgmma" else 16
    sides = [least << power for power in range(5) if least << power <= 256]
    most = max(sums * warps * WARP_SIZE, least * least * odd)
    shapes = [
        (height * odd, width) for height, width in itertools.product(sides, sides) if height * odd * width <= most
    ]
    if engine.kind == "wgmma":  # Each warpgroup needs 64 by 64.
        shapes = [shape for shape in shapes if math.prod(shape) >= 32 * engine.threads]
    return min(
        shapes,
        key=lambda x: (
            ceildiv(m, x[0]) * ceildiv(n, x[1]) * _cost(engine, *x),
            math.prod(x),
            abs(2 * x[0] - engine.threads),
        ),
    )


def _band(engine: Engine, shape: tuple[int, int], sums: int) -> tuple[int, int]:
    """The least part of a tile in which each thread has that many sums, and keeps its own."""
    digits, axis = digits_of(engine.threads), int(engine.kind == "wgmma")
    if engine.kind == "fma":
        layout = fma_layout(shape, digits)
    else:
        layout = tensor_core_layout(engine.kind, engine.dtype, shape, digits, ROWS if axis else 8, False)
    if not layout or not active().target.capability:
        return shape
    span = max((stride * digit.extent for stride, digit in layout.along(axis)), default=1)
    lengths = (x for x in range(span, shape[axis], span) if shape[axis] % x == 0 and x & x - 1 == 0)
    return replaced(shape, axis, next((x for x in lengths if layout.count * x >= sums * shape[axis]), shape[axis]))


@in_cpython
def tiling_of(
    problem: Problem, engine: Engine, finish: Finish, shape: tuple[int, int], depth: int, stages: int, splits_k: bool
) -> Tiling:
    """Decide how a tile of this shape is finished."""
    band = _band(engine, shape, _BAND if problem.epilogue is not None else 32)
    tiling = Tiling(*shape, depth, stages, band, 0, splits_k, engine.threads, _cost(engine, *shape))
    has_one_job = all(upper_bound(extent) <= side for extent, side in zip(problem.shape, shape, strict=False))
    if engine.kind == "wgmma" and engine.copier == "tma" and finish.can_be_late and not splits_k:
        sums = math.prod(shape) // engine.threads * (2 if engine.dtype.is_float and engine.dtype.bits == 8 else 1)
        words = math.prod(band) * kept_type(problem).itemsize // (4 * engine.threads)
        late = min(min(max(engine.registers - sums - _OTHER_REGISTERS, 0), _MOST_LATE) // words, tiling.bands)
        tiling = tiling._replace(late=0 if has_one_job and problem.batch is None else late)
    is_plain = problem.epilogue is None and problem.is_unread and not tiling.late
    return tiling._replace(band=shape) if is_plain else tiling


def _staged(
    problem: Problem, engine: Engine, finish: Finish, shape: tuple[int, int], splits_k: bool, is_grid: bool
) -> Tiling | None:
    """The deepest pipeline that fits, and if it can, that leaves room for as many blocks as the registers do."""
    k, size, warps = _bounds(problem)[2], engine.dtype.itemsize, engine.threads // WARP_SIZE
    rows = sum(side for side, is_in_place in zip(shape, engine.in_place, strict=True) if not is_in_place)
    panels = warps * PANEL_BYTES * (slots_beside_rings(warps) if engine.kind == "wgmma" else 1)
    options = []
    for line, stages in ((256, 3), *_PIPELINES["mma"]) if engine.dtype is f64 else _PIPELINES[engine.kind]:
        depth = min(line // size, 1 << (k - 1).bit_length())
        if any(engine.in_place):
            depth = min(depth, known_factor(problem.shape[2]))
        if engine.copier == "threads":
            depth, stages = (
                min(depth, 1 << max(_FETCHED_BY_A_THREAD * engine.threads // max(shape), 1).bit_length() - 1),
                2,
            )
        depth = max(depth, engine.depth)
        is_one_step = engine.copier != "tma" and k <= depth
        tiling = tiling_of(problem, engine, finish, shape, depth, 1 if is_one_step else stages, splits_k)
        rings = rows * depth * size * (1 if engine.copier == "threads" else tiling.stages)
        has_one_job = not is_grid and all(upper_bound(n) <= side for n, side in zip(problem.shape, shape, strict=False))
        needed = (
            rings + panels
            if engine.copier == "tma" and not has_one_job
            else max(rings, panels * bool(active().target.capability))
        )
        if engine.copier == "tma" or stages <= _MOST_STAGES_OF_COPIES:
            options.append((needed + staging_bytes(problem, finish, tiling.band), tiling))
    registers = 256 if math.prod(shape) * problem.total.itemsize > 256 * engine.threads else 128
    resident = max(REGISTER_FILE // (fixed_block_size() * registers), 1)
    resident = max(1 if engine.kind == "wgmma" and is_grid else resident, active().options.min_blocks or 1)
    rooms = active().target.max_shared_bytes // resident - 1024 * (resident > 1), math.inf
    fitting = (
        x for room in rooms for needed, x in options if needed <= min(room, budget.get().shared_bytes - RESERVED_BYTES)
    )
    return next(fitting, None)


@in_cpython
def tilings_of_blocks(problem: Problem, engine: Engine, finish: Finish, is_grid: bool) -> tuple[Tiling, ...]:
    """One; for a grid, maybe also some larger ones before it. None if staging does not fit, or pay."""
    (m, n, k), most = _bounds(problem), _most_sums(problem, engine)
    if all(engine.in_place):
        return ()

    def largest(sums: int, splits_k: bool = False, engine: Engine = engine) -> Tiling | None:
        shapes = (_shape((m, n), engine, sums >> halvings) for halvings in range(max(sums.bit_length() - 2, 1)))
        return next(
            filter(None, (_staged(problem, engine, finish, shape, splits_k, is_grid) for shape in shapes)), None
        )

    if not is_grid:
        # Many small products would waste most of a large tile, and its registers would keep other blocks out.
        if max(m, n) > _SMALL and known_to_hold(lambda: (problem.shape[0] <= _SMALL) & (problem.shape[1] <= _SMALL)):
            m, n = min(m, _SMALL), min(n, _SMALL)
        is_vague = max(m, n) >= _UNKNOWN_EXTENT and engine.kind != "wgmma"
        return tuple(filter(None, [largest(min(most, 256 // problem.total.itemsize) if is_vague else most)]))
    small, splits_k = None, k >= 2 * LEAST_SPLIT_DEPTH
    if (
        engine.kind == "wgmma"
        and engine.copier == "tma"
        and finish.can_be_late
        and engine.threads == fixed_block_size() > WARPGROUP_SIZE
        and _SPARE
    ):
        # A small tile's steps are too short for the warps that multiply to start its loads as well.
        small = largest(min(most, 64), splits_k, engine._replace(threads=WARPGROUP_SIZE))
    small = small or largest(min(most, 128 // problem.total.itemsize), splits_k)
    large = largest(most) if m * n >= _LEAST_LARGE_OUTPUT and min(m, n) > 64 else None
    if not small or not large or large[:2] == small[:2]:
        return (small,) if small else ()
    # Between the two, one that costs little more than the large one for each element, and so fills more rounds well.
    narrower = large.width * 3 // 4 if engine.kind == "wgmma" else large.width // 2 * (engine.dtype is f64)
    has_middle = (
        narrower % ROWS == 0
        and 2 * large.height >= engine.threads
        and narrower * large.height > small.height * small.width
    )
    middle = _staged(problem, engine, finish, (large.height, narrower), False, True) if has_middle else None
    return tuple(filter(None, (large, middle, small)))


@in_cpython
def tiling_of_warps(problem: Problem, engine: Engine, finish: Finish, warps: int) -> Tiling | None:
    """For that many warps that take tiles in turn, and read the operands where they are."""
    (m, n, _), k = _bounds(problem), problem.shape[2]
    most = min(
        _most_sums(problem, engine), (64 if warps > 1 and not finish.by_threads else 32) * 4 // problem.total.itemsize
    )

    def cost(shape: tuple[int, int]) -> tuple[float, int]:
        # A multiprocessor runs four warps at a time, but more of them hide each other's waits.
        tiles = ceildiv(m, shape[0]) * ceildiv(n, shape[1])
        busy = max(ceildiv(tiles, warps) * min(warps, tiles) / 4, ceildiv(tiles, warps))
        return busy * (1 + 2 / max(min(warps, tiles), 4)) * (math.prod(shape) + 8 * sum(shape)), shape[0]

    shapes = [x for x in itertools.product((16, 32, 64), (16, 32, 64)) if math.prod(x) <= max(most * WARP_SIZE, 256)]
    shape, depth = min(shapes, key=cost), engine.depth if engine.kind == "mma" else 16
    if known_factor(k) % depth == 0 and engine.kind == "mma" and all(map(is_shared, problem[:2])):
        depth = k if is_static(k) and 0 < k <= _DEEPEST_IN_PLACE else min(known_factor(k), 4 * depth)
    fits = staging_bytes(problem, finish, shape) * (fixed_block_size() // WARP_SIZE) <= budget.get().shared_bytes
    return Tiling(*shape, depth, 0, shape) if fits else None


@in_cpython
def tiling_for_gradients(problem: Problem, threads: int) -> Tiling:
    """The backward pass holds several tiles at once, so a thread gets at most 32 elements of each."""
    longest = 32 if threads < 128 else 64
    pairs = zip(problem.shape, (longest, longest, 32), strict=True)
    height, width, depth = (min(max(extent, 1), most) if is_static(extent) else most for extent, most in pairs)
    return Tiling(height, width, depth, 0, (height, width))
