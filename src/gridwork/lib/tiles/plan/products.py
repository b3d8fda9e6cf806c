"""Chooses the instruction for each product, and gives it operands that it can read."""

from __future__ import annotations

import math
from collections.abc import Iterator

from gridwork.core.dtypes import DType, f32, f64
from gridwork.core.target import WARP_SIZE
from gridwork.ir.nodes import Op, Value
from gridwork.lang.nvidia.hopper.groups import WARPGROUP_SIZE
from gridwork.lib.matmul.engines import tensor_core_type
from gridwork.lib.tiles.atoms import Atom, fma_layout, tensor_core_layout
from gridwork.lib.tiles.buffers import swizzle_for
from gridwork.lib.tiles.plan.graph import VIEWS, Graph, copy_op, definition, is_loaded, matrix_of, transpose_op
from gridwork.lib.tiles.plan.lines import is_formula, line_axis
from gridwork.lib.tiles.teams import Team

_COST_OF_TRANSPOSING = 32  # An element, in a CPU's multiplications.


def choose_atom(dot: Op, team: Team, graph: Graph, may_use_tensor_cores: bool) -> None:
    a, b = dot.operands[:2]
    total = dot.result.type.dtype
    dtype = tensor_core_type(a.type.dtype, b.type.dtype, dot.attrs["precision"], team.capability)
    dtype = f64 if total is f64 and team.capability >= 80 else dtype
    found = next(_tensor_core_atoms(dot, dtype, team, graph), None) if dtype and may_use_tensor_cores else None
    layout = fma_layout(dot.result.type.shape, team.digits) if team.digits and not found else None
    atom = found or (Atom("fma", total, False, layout) if layout else Atom("loop", total, _turns(dot, team, graph)))
    dot.attrs["atom"] = atom
    operands = [graph.define_early(transpose_op(tile, dot)) for tile in (b, a)] if atom.is_swapped else [a, b]
    for side, tile in enumerate(operands):
        graph.set_operand(dot, side, _readable(tile, side, dot, team, graph))


def _tensor_core_atoms(dot: Op, dtype: DType, team: Team, graph: Graph) -> Iterator[Atom]:
    (a, b), shape = dot.operands[:2], dot.result.type.shape
    if a.type.shape[1] * dtype.itemsize % 32:
        return
    # Only the first operand can be in registers, so a computed one had better be that.
    is_plain = [is_loaded(matrix_of(tile).root) and tile.type.dtype is dtype for tile in (a, b)]
    turns = is_plain == [True, False]
    has_wgmma = team.capability == 90 and team.is_block and team.size % WARPGROUP_SIZE == 0 and dtype not in (f32, f64)
    options = [("wgmma", True)] * (has_wgmma and turns) + [("wgmma", False)] * has_wgmma
    for kind, is_swapped in [*options, ("mma", turns), ("mma", not turns)]:
        width = _least_width(a if is_swapped else b, is_swapped, dtype) if kind == "wgmma" else 8
        order = -1 if is_swapped else 1
        if layout := tensor_core_layout(kind, dtype, shape[::order], team.digits, width, _is_chained(dot, graph)):
            yield Atom(kind, dtype, is_swapped, layout)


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
