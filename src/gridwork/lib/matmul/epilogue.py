"""What becomes of a tile of sums: it is scaled, given to the caller's function, and stored."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

from gridwork.core.aliases import Bool, Int
from gridwork.core.dtypes import DType, i64
from gridwork.core.layout.layout import Layout
from gridwork.core.layout.symbolic import is_static
from gridwork.core.target import WARP_SIZE
from gridwork.core.tensor.tensor import Tensor
from gridwork.frontend.evaluate.calls import call
from gridwork.frontend.registry import in_cpython
from gridwork.frontend.session import active
from gridwork.ir.nodes import Region, walk
from gridwork.lang.numbers.integer_facts import known_factor
from gridwork.lang.python.ranges import unroll
from gridwork.lang.threads.budget import disable_on_error, is_disabled
from gridwork.lang.threads.indices import thread_rank
from gridwork.lang.threads.launch_bounds import fixed_block_size, scratch_memory
from gridwork.lib.matmul.problem import Problem
from gridwork.lib.matmul.sources import is_global, is_shared
from gridwork.lib.tiles.bodies import trace
from gridwork.lib.tiles.build.promises import promising
from gridwork.lib.tiles.precisions import sum_type

if TYPE_CHECKING:
    from gridwork.lib.scopes.base import Scope

_ON_TILES = "epilogues on tiles"
_PADDING = 8  # Of a row of sums in shared memory, against bank conflicts.


class Finish(NamedTuple):
    """What the caller's function allows."""

    by_threads: bool = False  # Whether it uses its thread's own variables or memory, as a tile's function cannot.
    ends_threads: bool = False
    is_harmless: bool = False  # Whether it can run again for an element with another value, and nothing can tell.

    @property
    def can_be_late(self) -> bool:
        return not (self.by_threads or self.ends_threads)


@in_cpython
def finish_of(problem: Problem) -> Finish:
    if problem.epilogue is None:
        return Finish()
    if is_disabled(_ON_TILES):
        return Finish(True, True)
    disable_on_error(_ON_TILES)
    with active().builder.inside(Region()):
        body = trace("An epilogue", lambda *x: [call(problem.call_epilogue, *x)], [_type_given(problem), i64, i64])
    return Finish(False, any(op.name == "exit" for op in walk(body.ops)), body.is_harmless)


def _type_given(problem: Problem) -> DType:
    """That of the values which the caller's function gets."""
    plain = problem._replace(epilogue=None)
    return trace("", lambda *x: [call(plain.apply_epilogue, *x)], [problem.total, i64, i64]).result_types[0]


@in_cpython
def kept_type(problem: Problem) -> DType:
    """In which sums wait to be finished. Those that only need rounding are rounded first, to save registers."""
    is_plain = problem.epilogue is None and problem.is_unread
    return problem.out.dtype if is_plain and problem.out.dtype.itemsize < problem.total.itemsize else problem.total


def staging_bytes(problem: Problem, finish: Finish, band: tuple[int, int]) -> int:
    return band[0] * (band[1] + _PADDING) * problem.total.itemsize * finish.by_threads


@in_cpython
def window(matrix: Tensor, corner: tuple[Int, Int], shape: tuple[int, int]) -> tuple[Tensor, tuple[Int, ...]]:
    """A view and a corner in it, for a tile of a matrix. Along an axis that tiles fill, it needs no test of bounds."""
    if not is_shared(matrix) and not (is_global(matrix) and active().target.capability < 90):
        return matrix, corner
    fills = [_is_multiple(extent, side) for extent, side in zip(matrix.shape, shape, strict=True)]
    extents = tuple(
        side if is_filled else extent for extent, side, is_filled in zip(matrix.shape, shape, fills, strict=True)
    )
    offset = sum(
        start * stride for start, stride, is_filled in zip(corner, matrix.strides, fills, strict=True) if is_filled
    )
    view = matrix._view(Layout._trusted(extents, matrix.strides), offset=offset)
    return view, tuple(0 if is_filled else start for start, is_filled in zip(corner, fills, strict=True))


def _is_multiple(extent: Int, side: int) -> bool:
    return (int(extent) if is_static(extent) else known_factor(extent)) % side == 0


def kept(problem: Problem, sums: Any) -> Any:
    return sums if kept_type(problem) is problem.total else _scaled(problem, sums).astype(kept_type(problem))


def _scaled(problem: Problem, sums: Any) -> Any:
    return sums if problem.is_unscaled else problem.alpha * sums


def store(holder: Scope, problem: Problem, finish: Finish, band: Any, corner: tuple[Int, Int]) -> None:
    """Finish a band of what is `kept`, whose first element belongs at `corner`."""
    if finish.by_threads:
        _store_by_threads(holder, problem, band, corner)
        return
    out, at = window(problem.out, corner, band.shape)
    values = _scaled(problem, band) if kept_type(problem) is problem.total else band
    if not problem.is_unread:
        earlier = holder.load(out, band.shape, at=at, mask=None if _is_nonzero(problem.beta) else problem.beta != 0)
        values = values + problem.beta * earlier.astype(sum_type(out.dtype, out.dtype))
    if problem.epilogue is not None:
        values = _mapped(holder, problem, finish, values, corner)
    promising(lambda: holder.store(out, values, at=at), is_in_place=is_shared(out) or holder._lanes > 0)


@in_cpython
def _is_nonzero(number: Any) -> bool:
    return isinstance(number, int | float | complex) and number != 0


def _mapped(holder: Scope, problem: Problem, finish: Finish, values: Any, corner: tuple[Int, Int]) -> Any:
    (m, n, _), (height, width), dtype = problem.shape, values.shape, problem.out.dtype
    rows, cols = corner[0] + holder.arange(height)[:, None], corner[1] + holder.arange(width)

    def inside(value: Any, row: Int, col: Int) -> Any:
        return dtype(problem.call_epilogue(value, row, col))

    def at_an_edge(value: Any, row: Int, col: Int) -> Any:
        return inside(value, row, col) if (row < m) & (col < n) else dtype(0)

    # With no test between them, elements share what they read, such as a bias.
    if _is_inside(problem, corner, values.shape):
        return values.map(inside, rows, cols)
    if finish.is_harmless:
        return values.map(inside, rows.map(min, m - 1), cols.map(min, n - 1))
    return values.map(at_an_edge, rows, cols)


@in_cpython
def _is_inside(problem: Problem, corner: tuple[Int, Int], shape: tuple[int, int]) -> Bool:
    down, across = (
        _is_multiple(n, side) or at + side <= n for n, at, side in zip(problem.shape, corner, shape, strict=False)
    )
    return down & across


def _store_by_threads(holder: Scope, problem: Problem, band: Any, corner: tuple[Int, Int]) -> None:
    (m, n, _), (height, width) = problem.shape, band.shape
    copies = fixed_block_size() // WARP_SIZE if holder._lanes else 1
    memory = scratch_memory(copies * height * (width + _PADDING) * band.dtype.itemsize).view(band.dtype)
    sums = memory.reshape(copies, height, -1)[thread_rank() // WARP_SIZE if holder._lanes else 0]
    promising(lambda: holder.store(sums, band), is_in_place=True)
    holder._wait()
    for index in unroll(range(holder.rank, height * width, holder.size), by=1):
        row, col = divmod(index, width)
        if corner[0] + row < m and corner[1] + col < n:
            problem.store(sums[row, col], corner[0] + row, corner[1] + col)
    holder._wait()
