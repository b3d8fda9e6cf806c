"""One warp's tile of the output on a GPU: its sums, step by step, and the way for operands that need no staging."""

from __future__ import annotations

from typing import Any

from gridwork.core.aliases import Int
from gridwork.core.layout.symbolic import ceildiv
from gridwork.lang.numbers.integer_facts import known_factor, upper_bound
from gridwork.lang.python.ranges import unroll
from gridwork.lang.tensors.access import write_all
from gridwork.lib.matmul.engines import Engine
from gridwork.lib.matmul.plans import TilePlan
from gridwork.lib.matmul.problem import Problem
from gridwork.lib.matmul.sources import has_aligned_rows, in_place, is_global, is_shared, vector_at


def zero_accumulators(engine: Engine, plan: TilePlan) -> Any:
    return ((engine.zeros(),) * plan.units[1],) * plan.units[0]


def read_step(engine: Engine, plan: TilePlan, sources: Any, warp_rows: Any, k: Int) -> Any:
    """Both operands' units for one step."""

    def units(side: int) -> Any:
        rows = unroll(range(plan.units[side]))
        return tuple([engine.read(sources[side], side, warp_rows[side], i * engine.unit[side], k) for i in rows])

    return units(0), units(1)


def add_step(engine: Engine, units: Any, acc: Any) -> Any:
    return tuple(
        [tuple([engine.multiply(a, b, acc[i][j]) for j, b in enumerate(units[1])]) for i, a in enumerate(units[0])]
    )


def store_run(problem: Problem, values: Any, row: Int, col: Int) -> None:
    """Store values that have had their epilogue, all in bounds, from a column that is a multiple of their count."""
    out = problem.out
    if len(values) > 1 and (is_shared(out) or is_global(out)):
        offset, step = row * out.strides[0] + col * out.strides[1], out.strides[1]
        if step == 1:
            write_all(vector_at(out, offset, len(values)), values, has_aligned_rows(out, len(values)))
            return
    for j, value in enumerate(values):
        out[row, col + j] = value


def store_in_bounds(problem: Problem, totals: Any, row: Int, col: Int) -> None:
    """Apply the epilogue to a run of sums and store it, as far as it is inside `out`."""
    m, n, _ = problem.shape
    if row < m and col + len(totals) <= n:
        store_run(problem, [problem.apply_epilogue(x, row, col + j) for j, x in enumerate(totals)], row, col)
    elif known_factor(n) % len(totals) and row < m:
        for j in unroll(range(min(n - col, len(totals))), by=1):
            problem.store(totals[j], row, col + j)


def multiply(problem: Problem, engine: Engine, plan: TilePlan, warp: Int, warps: Int) -> None:
    """Multiply with no staging. The warps take tiles in turn, and share nothing."""
    (m, n, k), (height, width) = problem.shape, plan.warp_tile
    a, b = (
        in_place(problem.a, engine.dtype, height, engine.depth),
        in_place(problem.b.T, engine.dtype, width, engine.depth),
    )
    across = ceildiv(n, width)
    together = 8 if engine.prefetches and a.has_chunks and b.has_chunks and upper_bound(k) <= 512 else 1
    for warp_tile in unroll(range(warp, ceildiv(m, height) * across, warps), by=1):
        row, col = warp_tile // max(across, 1) * height, warp_tile % max(across, 1) * width
        acc = zero_accumulators(engine, plan)
        for step in unroll(range(ceildiv(k, engine.depth)), by=together):
            sources = a.moved(row, 0), b.moved(col, 0)
            acc = add_step(engine, read_step(engine, plan, sources, (0, 0), step * engine.depth), acc)
        runs = [
            (row + down + i * engine.unit[0], col + along + j * engine.unit[1], totals)
            for i, line in enumerate(acc)
            for j, unit in enumerate(line)
            for down, along, totals in engine.runs(a, b, unit)
        ]
        _store(problem, runs, a.has_whole_rows, b.has_whole_rows)


def _store(problem: Problem, runs: Any, has_whole_rows: bool, has_whole_cols: bool) -> None:
    m, n, _ = problem.shape
    if has_whole_rows and has_whole_cols:
        # With no store among them, the epilogues can share what they read, such as a bias.
        finished = [
            [problem.apply_epilogue(x, row, col + j) for j, x in enumerate(totals)] for row, col, totals in runs
        ]
        for (row, col, _), values in zip(runs, finished, strict=True):
            store_run(problem, values, row, col)
        return
    for row, col, totals in runs:
        if known_factor(n) % len(totals) == 0:
            if (has_whole_rows or row < m) and (has_whole_cols or col < n):
                store_run(problem, [problem.apply_epilogue(x, row, col + j) for j, x in enumerate(totals)], row, col)
        else:
            for j, total in enumerate(totals):
                if row < m and col + j < n:
                    problem.store(total, row, col + j)
