"""Chooses the instruction for each product, and gives it operands that it can read."""

from __future__ import annotations

import math
from collections.abc import Iterator

from gridwork.core.dtypes import DType, f32, f64
from gridwork.core.target import WARP_SIZE
from gridwork.ir.builder import clone
from gridwork.ir.nodes import Op, Value
from gridwork.lang.nvidia.hopper.groups import WARPGROUP_SIZE
from gridwork.lang.threads.budget import is_disabled
from gridwork.lib.tiles.atoms import Atom, fma_layout, tensor_core_layout
from gridwork.lib.tiles.buffers import Buffer, swizzle_for
from gridwork.lib.tiles.plan.graph import (
    VIEWS,
    Graph,
    copy_op,
    definition,
    is_in_place,
    is_loaded,
    matrix_of,
    transpose_op,
)
from gridwork.lib.tiles.plan.lines import is_formula, line_axis
from gridwork.lib.tiles.plan.tensor_maps import map_for
from gridwork.lib.tiles.precisions import tensor_core_type
from gridwork.lib.tiles.teams import Team

TF32_BY_WGMMA = "tf32 by wgmma"
_COST_OF_TRANSPOSING = 32  # An element, in a CPU's multiplications.


def choose_atom(dot: Op, team: Team, graph: Graph, may_use_tensor_cores: bool) -> None:
    a, b = dot.operands[:2]
    total = dot.result.type.dtype
    dtype = tensor_core_type(a.type.dtype, b.type.dtype, dot.attrs["precision"], team.capability)
    found = next(_tensor_core_atoms(dot, dtype, team, graph), None) if dtype and may_use_tensor_cores else None
    layout = fma_layout(dot.result.type.shape, team.digits) if team.digits and not found else None
    atom = found or (Atom("fma", total, False, layout) if layout else Atom("loop", total, _turns(dot, team, graph)))
    dot.attrs["atom"] = atom
    operands = [graph.define_early(transpose_op(tile, dot)) for tile in (b, a)] if atom.is_swapped else [a, b]
    for side, tile in enumerate(operands):
        if atom.kind == "wgmma" and atom.dtype is f32 and is_loaded(root := matrix_of(tile).root):
            definition(root).attrs["rounds_to_tf32"] = True
        graph.set_operand(dot, side, _readable(tile, side, dot, team, graph))


def has_warpgroups(team: Team) -> bool:
    return team.capability == 90 and team.is_undivided and team.size % WARPGROUP_SIZE == 0


def _tma_can_round(dot: Op, team: Team, graph: Graph) -> bool:
    """Whether `wgmma` can have both operands as tf32. It drops the low bits, and only TMA rounds for free."""

    def can_round(tile: Value, side: int) -> bool:
        load = definition(root := matrix_of(tile).root)
        if not is_loaded(root):  # The first can be rounded in registers.
            return side == 0 and graph.region[load] is graph.region[dot] and root in load.results
        is_fetched = any(op.name == "tile_fetched" for op in graph.region[load].ops)
        is_own = all(op is dot for op in graph.readers(root)) and root.type.dtype is f32
        if not (is_fetched and is_own and line_axis(tile) == 1 - side):
            return False
        (trial := clone(load, {})).attrs["rounds_to_tf32"] = True
        return map_for(trial, Buffer(root.type, line_axis(root), team)) is not None

    return not is_disabled(TF32_BY_WGMMA) and all(can_round(x, side) for side, x in enumerate(dot.operands[:2]))


def _tensor_core_atoms(dot: Op, dtype: DType, team: Team, graph: Graph) -> Iterator[Atom]:
    (a, b), shape = dot.operands[:2], dot.result.type.shape
    if a.type.shape[1] * dtype.itemsize % 32:
        return
    # Only the first operand can be in registers, so a computed one had better be that.
    is_plain = [is_loaded(matrix_of(tile).root) and tile.type.dtype is dtype for tile in (a, b)]
    turns = is_plain == [True, False] and "is_ordered" not in dot.attrs
    has_wgmma = (
        has_warpgroups(team) and dtype is not f64 and ("by_warpgroups" in dot.attrs or "is_ordered" not in dot.attrs)
    )
    if has_wgmma and dtype is f32:
        has_wgmma, turns = _tma_can_round(dot, team, graph), False
    options = [("wgmma", True)] * (has_wgmma and turns) + [("wgmma", False)] * has_wgmma
    keeps_rows = "by_warpgroups" in dot.attrs or _is_chained(dot, graph)
    for kind, is_swapped in [*options, ("mma", turns), ("mma", not turns)]:
        width = _least_width(a if is_swapped else b, is_swapped, dtype) if kind == "wgmma" else 8
        order = -1 if is_swapped else 1
        if layout := tensor_core_layout(kind, dtype, shape[::order], team.digits, width, keeps_rows):
            atom = Atom(kind, dtype, is_swapped, layout)
            can_interleave = kind == "mma" and dtype.itemsize == 1 and not is_swapped
            yield atom.interleaving(_interleaved(dot, atom)) if can_interleave else atom


def _interleaved(dot: Op, atom: Atom) -> tuple[bool, bool]:
    def is_across(tile: Value, side: int) -> bool:
        matrix = matrix_of(tile)
        is_staged = is_loaded(matrix.root) and not is_in_place(matrix.root) and tile.type.dtype is atom.dtype
        is_aligned = not any(n % 16 for n in (*matrix.corner, *matrix.root.type.shape))
        return is_staged and is_aligned and line_axis(tile) == side

    return is_across(dot.operands[0], 0), is_across(dot.operands[1], 1) and len(atom.layout.offsets_along(1)) % 4 == 0


def _least_width(second: Value, is_swapped: bool, dtype: DType) -> int:
    """The fewest columns that a warpgroup can take. One that reads across K must start at a panel."""
    matrix = matrix_of(second)
    axis = line_axis(matrix.root)
    if dtype.itemsize != 2 or axis ^ matrix.is_transposed ^ is_swapped == 0 or second.type.dtype is not dtype:
        return 8 if dtype.is_float else 16
    return max(swizzle_for(second.type, int(not is_swapped)) // 2, 8)


def _is_chained(dot: Op, graph: Graph) -> bool:
    """Whether its rows are reduced or multiplied again, or come from another product."""

    def reaches(start: Value, is_forward: bool) -> bool:
        pending, seen = [start], {start}
        while pending:
            value = pending.pop()
            for op in graph.users[value] if is_forward else [definition(value)]:
                is_operand = op.name == "tile_dot" and (value in op.operands[:2] or not is_forward)
                if is_operand or (is_forward and op.name == "tile_reduce"):
                    return True
                if op.name in (*VIEWS, "tile_map", "tile_each", "tile_copy"):
                    nearby = op.results if is_forward else [x for x in op.operands if hasattr(x.type, "shape")]
                    pending += [x for x in nearby if x not in seen]
                    seen.update(nearby)
        return False

    return reaches(dot.result, True) or reaches(dot.operands[0], False)


def _turns(dot: Op, team: Team, graph: Graph) -> bool:
    """Whether a CPU had better lay its lanes down the result's columns."""

    def cost(tile: Value, axis: int) -> float:
        lanes, others = tile.type.shape[axis], dot.result.type.shape[1 - axis] * tile.type.shape[1 - axis]
        is_hoisted = graph.loops_around_value(tile) != graph.loops_around(dot)
        copying = 0 if line_axis(tile) == axis else math.prod(tile.type.shape) * _COST_OF_TRANSPOSING
        return math.ceil(lanes / WARP_SIZE) * WARP_SIZE * others + copying / (16 if is_hoisted else 1)

    return team.is_cpu and cost(dot.operands[0], 0) < cost(dot.operands[1], 1)


def _readable(tile: Value, side: int, dot: Op, team: Team, graph: Graph) -> Value:
    """The operand, or a copy of it that has the type and the lines that the atom needs."""
    atom, matrix = dot.attrs["atom"], matrix_of(tile)
    is_whole = definition(matrix.root).name not in VIEWS and not is_formula(matrix.root)
    axis = line_axis(tile)
    if atom.kind == "loop":
        wanted = 1 if side and team.is_cpu else axis
        is_fit = is_whole and axis == wanted and (tile.type.dtype is atom.dtype or not team.is_cpu)
    elif atom.kind == "fma":
        wanted, is_fit = axis, is_whole
    else:
        is_across = atom.dtype.itemsize == 2 and axis != 1 - side and swizzle_for(tile.type, axis) > 0
        wanted = axis if is_across else 1 - side
        is_usable = atom.kind == "mma" or suits_wgmma(tile, side, atom) or (side == 0 and not is_loaded(matrix.root))
        is_fit = is_whole and tile.type.dtype is atom.dtype and is_usable
        if not is_fit and atom.kind == "wgmma":
            wanted = 1 - side
    if is_fit:
        return tile
    return graph.define_early(copy_op(tile, dot, tile.type.dtype if atom.kind == "fma" else atom.dtype, axis=wanted))


def suits_wgmma(tile: Value, side: int, atom: Atom) -> bool:
    """Whether `wgmma` could read an operand from its root's buffer."""
    matrix = matrix_of(tile)
    root, size = matrix.root.type, atom.dtype.itemsize
    if definition(matrix.root).name in VIEWS or not (swizzle := swizzle_for(root, axis := line_axis(matrix.root))):
        return False
    line, along = matrix.corner[1 - axis], matrix.corner[axis] * size
    if axis ^ matrix.is_transposed == 1 - side:  # Its lines run along K.
        return line % 8 == 0 and along % 32 == 0
    share = 64 if side == 0 else len(atom.layout.offsets_along(1)) * 4
    return size == 2 and line % 8 == 0 and along % swizzle == 0 and share * size % swizzle == 0
