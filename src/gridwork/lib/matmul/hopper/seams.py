"""Shares a grid's columns between large tiles and small ones, so that the last round of large ones is nearly full."""

from __future__ import annotations

from typing import Any, NamedTuple

from gridwork.core.aliases import Int
from gridwork.core.dtypes import f32, u32
from gridwork.core.layout.symbolic import ceildiv
from gridwork.lib.matmul.hopper.plans import WgmmaPlan
from gridwork.lib.matmul.problem import Problem

_SMALL_TILE_COST = 1.7  # For each element, compared with a large tile's.
_RESTART_STEPS = 4  # Of a large tile, that pass while the stages are filled again.


class Seam(NamedTuple):
    duration: Any  # In steps of a large tile.
    column: Any  # Large tiles lie before it, and small ones from it on.
    busy: Any  # How many blocks take no small tile, since they have one more large one than the others.


def seam_for(problem: Problem, large: WgmmaPlan, small: WgmmaPlan, blocks: Int) -> Seam:
    (m, n, k), (height, width), count = problem.shape, large.tile, max(u32(blocks), 1)
    down, across, steps = u32(ceildiv(m, height)), u32(ceildiv(n, width)), f32(u32(ceildiv(k, large.depth)))
    cost = _SMALL_TILE_COST * small.tile[1] / width

    def after(columns: Any) -> Seam:
        column = min(int(columns) * width, n)
        rest, rounds = down * u32(ceildiv(n - column, small.tile[1])), _rounds(down * columns, count)
        idle = rounds * count - down * columns
        fits = rest <= idle * int(1 / cost)
        restart = f32(_RESTART_STEPS if columns > 0 and rest > 0 else 0)
        more = f32(0) if fits else cost * f32(_rounds(rest, count))
        return Seam((f32(rounds) + more) * steps + restart, column, int(count - idle) if fits else 0)

    best = after(u32(0))
    for other in (after(across), after(down * across // count * count // max(down, 1))):
        best = other if other.duration < best.duration else best
    return best


def _rounds(tiles: Any, blocks: Any) -> Any:
    return (tiles + blocks - 1) // blocks
