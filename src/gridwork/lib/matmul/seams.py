"""Shares a grid's columns between large tiles and smaller ones, so that the last round of each is nearly full."""

from __future__ import annotations

from typing import Any, NamedTuple

from gridwork.core.aliases import Int
from gridwork.core.dtypes import i64, u32
from gridwork.core.layout.symbolic import ceildiv, known, maximum, minimum, select
from gridwork.frontend.registry import in_cpython
from gridwork.frontend.session import active
from gridwork.lang.numbers.conversion import cast
from gridwork.lang.threads.hooks import once_at_start
from gridwork.lang.threads.indices import pinned
from gridwork.lib.matmul.plans import Tiling
from gridwork.lib.matmul.problem import Problem

# As elements along K that could be multiplied meanwhile: storing a tile; filling the stages for another tiling; and
# adding up shares of K.
_STORING, _RESTARTING, _ADDING = 64, 256, 1024
_DEEPEST = 1 << 24  # Beyond this, depth changes no choice, and a duration might overflow.
_BITS = 16  # More blocks than this counts are never resident.


class Seam(NamedTuple):
    columns: Any  # Of the first tiling's tiles, that lie before it.
    other: Any  # Which tiling has the rest.
    busy: Any  # How many blocks take none of those, since they have one more large tile than the others.


@in_cpython
def seam_for(problem: Problem, tilings: tuple[Tiling, ...], blocks: Int) -> Seam:
    """It is worked out once if it can be, and kept in one number, since the tiles need all the registers."""
    packed = _best(problem, tilings, maximum(cast(u32, blocks), 1))
    packed = pinned(once_at_start(packed)) if active().target.capability else packed
    return Seam(*(cast(u32, known(x)) for x in (packed >> 32, packed >> _BITS & 7, packed & (1 << _BITS) - 1)))


def _best(problem: Problem, tilings: tuple[Tiling, ...], count: Int) -> Int:
    (m, n, k), large = problem.shape, tilings[0]
    down, across = cast(u32, ceildiv(m, large.height)), cast(u32, ceildiv(n, large.width))
    depth = minimum(k, _DEEPEST) + _STORING

    def after(columns: Int, other: int) -> tuple[Int, Int]:
        """The duration with a seam after that many columns, and the seam."""
        small, rounds = tilings[other], ceildiv(down * columns, count)
        width = maximum(n - cast(i64, columns) * large.width, 0)
        rest, idle = cast(u32, ceildiv(m, small.height) * ceildiv(width, small.width)), rounds * count - down * columns
        fits = rest <= idle * (large.cost // small.cost)
        more = cast(i64, ceildiv(rest, count)) * depth
        if small.splits_k:  # In 256ths, to keep the division short.
            more = minimum(
                more,
                (depth * cast(i64, minimum(rest, count) * 256 // count) >> 8)
                + select(2 * rest <= count, _ADDING, more),
            )
        duration = large.cost * (cast(i64, rounds) * depth + select((columns > 0) & (rest > 0), _RESTARTING, 0))
        seam = cast(i64, columns) << 32 | other << _BITS | cast(i64, select(fits, count - idle, 0))
        return duration + select(fits, 0, small.cost * more), seam

    least, best = after(across, 1)
    for columns in (cast(u32, 0), down * across // count * count // maximum(down, 1)):
        for duration, seam in (after(columns, other) for other in range(1, len(tilings))):
            least, best = minimum(duration, least), select(duration < least, seam, best)
    return best
