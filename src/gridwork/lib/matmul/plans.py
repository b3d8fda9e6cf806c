"""Chooses a GPU's tiles while compiling, from what is known of the shapes, and from the registers and memory left."""

from __future__ import annotations

import itertools
import math
import operator
from typing import Any, NamedTuple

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
_DEEPEST_IN_PLACE, _SUMS_IN_A_BAND = 128, 32


class Tiling(NamedTuple):
    height: int
    width: int
    depth: int  # Of a step along K.
    stages: int  # 0 for a plain loop.
    band: tuple[int, int]  # The part of a tile that is finished at once.
    late: int = 0  # How many bands, at the tile's end, are finished while the next tile is multiplied.
    splits_k: bool = False
    is_only_job: bool = False  # Whether one tile surely covers the output.
    threads: int = WARP_SIZE  # That hold a tile.
    cost: int = 1  # Of one tile, for each element along K.

    @property
    def bands(self) -> int:
        return self.height * self.width // (self.band[0] * self.band[1])


def _bounds(problem: Problem) -> tuple[int, ...]:
    return tuple(min(max(upper_bound(extent), 1), _UNKNOWN_EXTENT) for extent in problem.shape)


def _adds_apart(engine: Engine) -> bool:
    """Whether each step's product is added to the sums afterwards, as tensor cores keep too few bits for `f8`."""
    return engine.dtype.is_float and engine.dtype.bits == 8


def _most_sums(problem: Problem, engine: Engine) -> int:
    """How many sums a thread has registers for."""
    table = _SUMS_FOR_REGISTERS["wgmma" if engine.kind == "wgmma" else "others"]
    words = next(words for least, words in table if engine.registers >= least)
    return (
        (min(words, 64) if _adds_apart(engine) or engine.copier == "threads" else words) * 4 // problem.total.itemsize
    )


def _cost(engine: Engine, height: int, width: int) -> int:
    if engine.kind == "wgmma":  # Nanoseconds for a step: the tensor cores', or shared memory's to be filled and read.
        return max(height * width // 54, (height // ROWS * (ROWS + width) + height + width) // 2)
    fetching = _COST_OF_FETCHING // (4 if engine.kind == "fma" else 1)
    return max(height * width, engine.threads * 8) + fetching * (height + width)


def _shape(bounds: tuple[int, ...], engine: Engine, sums: int) -> tuple[int, int]:
    """The tile that should take the least time, with at most that many sums in a thread."""
    (m, n, _), warps = bounds, ceildiv(engine.threads, WARP_SIZE)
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


def _band(engine: Engine, shape: tuple[int, int]) -> tuple[int, int]:
    """The least part of a tile in which each thread has enough sums to finish together, and keeps its own."""
    digits, axis = digits_of(engine.threads), int(engine.kind == "wgmma")
    if engine.kind == "fma":
        layout = fma_layout(shape, digits)
    else:
        layout = tensor_core_layout(engine.kind, engine.dtype, shape, digits, ROWS if axis else 8, False)
    if not layout or not active().target.capability:
        return shape
    span = max((stride * digit.extent for stride, digit in layout.along(axis)), default=1)
    lengths = (x for x in range(span, shape[axis], span) if shape[axis] % x == 0 and x & x - 1 == 0)
    fitting = (x for x in lengths if layout.count * x >= _SUMS_IN_A_BAND * shape[axis])
    return replaced(shape, axis, next(fitting, shape[axis]))


class Planner(NamedTuple):
    problem: Problem
    engine: Engine
    finish: Finish
    is_grid: bool
    bounds: tuple[int, ...]  # Of M, N and K, or `_UNKNOWN_EXTENT`.

    def tiling(self, shape: tuple[int, int], depth: int, stages: int, splits_k: bool) -> Tiling:
        """Decide how a tile of this shape is finished."""
        problem, engine, finish = self[:3]
        is_only_job = not self.is_grid and all(n <= side for n, side in zip(self.bounds, shape, strict=False))
        band, late = _band(engine, shape), 0
        if engine.kind == "wgmma" and engine.copier == "tma" and finish.can_be_late and not (splits_k or is_only_job):
            sums = math.prod(shape) // engine.threads * (1 + _adds_apart(engine))
            spare = min(max(engine.registers - sums - _OTHER_REGISTERS, 0), _MOST_LATE) * 4 * engine.threads
            late = min(spare // (math.prod(band) * kept_type(problem).itemsize), math.prod(shape) // math.prod(band))
        if problem.epilogue is None and problem.is_unread and not late:
            band = shape
        return Tiling(*shape, depth, stages, band, late, splits_k, is_only_job, engine.threads, _cost(engine, *shape))

    def staged(self, shape: tuple[int, int], splits_k: bool = False) -> Tiling | None:
        """With the deepest pipeline that fits; and if it can, that leaves room for as many blocks as registers do."""
        engine, options = self.engine, active().options
        words = math.prod(shape) * self.problem.total.itemsize // (4 * engine.threads)
        registers = 256 if words > (64 if engine.kind == "wgmma" else 32) else 128
        resident = 1 if engine.kind == "wgmma" and self.is_grid else REGISTER_FILE // (fixed_block_size() * registers)
        resident = max(resident, options.min_blocks or 1)
        tilings = [self._pipelined(shape, *pair, splits_k) for pair in _PIPELINES[engine.kind]]
        for room in (active().target.max_shared_bytes // resident - 1024 * (resident > 1), math.inf):
            for tiling in tilings:
                if self._shared_bytes(tiling) <= min(room, budget.get().shared_bytes - RESERVED_BYTES):
                    return tiling
        return None

    def _pipelined(self, shape: tuple[int, int], line: int, stages: int, splits_k: bool) -> Tiling:
        engine, k = self.engine, self.bounds[2]
        depth = min(line // engine.dtype.itemsize, 1 << (k - 1).bit_length())
        if any(engine.in_place):
            depth = min(depth, known_factor(self.problem.shape[2]))
        if engine.copier == "threads":
            fetched = max(_FETCHED_BY_A_THREAD * engine.threads // max(shape), 1)
            depth, stages = min(depth, 1 << fetched.bit_length() - 1), 2
        depth = max(depth, engine.depth)
        if engine.copier != "tma":
            stages = 1 if k <= depth else min(stages, _MOST_STAGES_OF_COPIES)
        return self.tiling(shape, depth, stages, splits_k)

    def _shared_bytes(self, tiling: Tiling) -> int:
        engine, warps = self.engine, self.engine.threads // WARP_SIZE
        rows = sum(side for side, is_in_place in zip(tiling[:2], engine.in_place, strict=True) if not is_in_place)
        rings = rows * tiling.depth * engine.dtype.itemsize * (1 if engine.copier == "threads" else tiling.stages)
        slots = slots_beside_rings(warps) if engine.kind == "wgmma" else bool(active().target.capability)
        join = operator.add if engine.copier == "tma" and not tiling.is_only_job else max
        return join(rings, warps * slots * PANEL_BYTES) + staging_bytes(self.problem, self.finish, tiling.band)

    def largest(self, sums: int, splits_k: bool = False) -> Tiling | None:
        """The best that fits, with at most that many sums in a thread."""
        shapes = (
            _shape(self.bounds, self.engine, sums >> halvings) for halvings in range(max(sums.bit_length() - 2, 1))
        )
        return next(filter(None, (self.staged(shape, splits_k) for shape in shapes)), None)

    def for_a_block(self) -> Tiling | None:
        (m, n, k), most, shape = self.bounds, _most_sums(self.problem, self.engine), self.problem.shape
        # Many small products would waste most of a large tile, and its registers would keep other blocks out.
        if max(m, n) > _SMALL and known_to_hold(lambda: (shape[0] <= _SMALL) & (shape[1] <= _SMALL)):
            return self._replace(bounds=(min(m, _SMALL), min(n, _SMALL), k)).largest(most)
        is_vague = max(m, n) >= _UNKNOWN_EXTENT and self.engine.kind != "wgmma"
        return self.largest(min(most, 256 // self.problem.total.itemsize) if is_vague else most)

    def for_a_grid(self) -> list[Tiling | None]:
        """Largest first. The last can split K, if K may be long."""
        (m, n, k), engine, most = self.bounds, self.engine, _most_sums(self.problem, self.engine)
        splits_k, has_many = k >= 2 * LEAST_SPLIT_DEPTH, m * n >= _LEAST_LARGE_OUTPUT and min(m, n) > _SMALL
        found = [large := self.largest(most) if has_many else None]
        # One that costs little more for each element, and so may fill the last round better.
        if large and engine.kind == "wgmma" and large.width == 4 * ROWS and 2 * large.height == engine.threads:
            found.append(self.staged((large.height, 3 * ROWS)))
        elif large and engine.dtype is f64:
            found.append(self.staged((large.height, large.width // 2)))
        has_spares = engine.copier == "tma" and self.finish.can_be_late and fixed_block_size() > WARPGROUP_SIZE
        if engine.kind != "wgmma" or not has_spares or most < 2 * ROWS * ROWS // WARPGROUP_SIZE:
            return [*found, self.largest(min(most, 128 // self.problem.total.itemsize), splits_k)]
        # A small tile's steps are too short for the warps that multiply to start its loads as well.
        crew = self._replace(engine=engine._replace(threads=WARPGROUP_SIZE))
        return [*found, crew.staged((2 * ROWS, ROWS)) if has_many else None, crew.largest(ROWS, splits_k)]


@in_cpython
def tilings_of_blocks(problem: Problem, engine: Engine, finish: Finish, is_grid: bool) -> tuple[Tiling, ...]:
    """One; or for a grid, several to choose from as it runs. None if staging does not fit, or pay."""
    if all(engine.in_place):
        return ()
    planner = Planner(problem, engine, finish, is_grid, _bounds(problem))
    found = planner.for_a_grid() if is_grid else [planner.for_a_block()]
    return tuple({tiling[:2]: tiling for tiling in found if tiling}.values()) if found[-1] else ()


@in_cpython
def given_tiling(problem: Problem, engine: Engine, finish: Finish, *choices: Any) -> Tiling:
    """For a grid, whose shape, depth and stages, and whether it splits K, the host has chosen."""
    return Planner(problem, engine, finish, True, _bounds(problem)).tiling(*choices)


@in_cpython
def tiling_of_warps(problem: Problem, engine: Engine, finish: Finish, warps: int) -> Tiling | None:
    """For that many warps that take tiles in turn, and read the operands where they are."""
    (m, n, _), k = _bounds(problem), problem.shape[2]
    words = 64 if warps > 1 and not finish.by_threads else 32
    most = min(_most_sums(problem, engine), words * 4 // problem.total.itemsize)

    def cost(shape: tuple[int, int]) -> tuple[float, int]:
        # A multiprocessor runs four warps at a time, but more of them hide each other's waits.
        tiles = ceildiv(m, shape[0]) * ceildiv(n, shape[1])
        busy = ceildiv(tiles, warps) * max(min(warps, tiles) / 4, 1)
        return busy * (1 + 2 / max(min(warps, tiles), 4)) * (math.prod(shape) + 8 * sum(shape)), shape[0]

    shapes = [x for x in itertools.product((16, 32, 64), (16, 32, 64)) if math.prod(x) <= max(most * WARP_SIZE, 256)]
    shape, depth = min(shapes, key=cost), engine.depth
    if known_factor(k) % depth == 0 and all(map(is_shared, problem[:2])):
        is_short = engine.kind == "mma" and is_static(k) and 0 < k <= _DEEPEST_IN_PLACE
        depth = k if is_short else min(known_factor(k), 4 * depth)
    fits = staging_bytes(problem, finish, shape) * (fixed_block_size() // WARP_SIZE) <= budget.get().shared_bytes
    return Tiling(*shape, depth, 0, shape) if fits else None


@in_cpython
def tiling_for_gradients(problem: Problem, threads: int) -> Tiling:
    """The backward pass holds several tiles at once, so a thread gets at most 32 elements of each."""
    longest = 32 if threads < 128 else 64
    pairs = zip(problem.shape, (longest, longest, 32), strict=True)
    height, width, depth = (min(max(extent, 1), most) if is_static(extent) else most for extent, most in pairs)
    return Tiling(height, width, depth, 0, (height, width))
