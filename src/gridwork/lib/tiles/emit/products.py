"""Products of tiles, by each kind of atom."""

from __future__ import annotations

import itertools
import math
from typing import Any

from gridwork.core.aliases import Bool, Number
from gridwork.core.dtypes import bool_, f32, f64, i64, u32
from gridwork.core.target import WARP_SIZE
from gridwork.frontend.evaluate.calls import call
from gridwork.frontend.session import active
from gridwork.frontend.values import scalar
from gridwork.ir.nodes import Op, Value
from gridwork.lang.numbers.conversion import bitcast, cast
from gridwork.lang.numbers.narrow_floats import side_by_side
from gridwork.lang.nvidia.hopper.wgmma import wgmma, wgmma_commit, wgmma_fence, wgmma_operand, wgmma_wait
from gridwork.lang.nvidia.tensor_cores import mma
from gridwork.lang.threads.indices import pinned
from gridwork.lib.matmul.engines import to_nearest_tf32
from gridwork.lib.tiles.atoms import Atom
from gridwork.lib.tiles.emit.elements import Elements, Registers
from gridwork.lib.tiles.indices import ZERO, Index, Place, total
from gridwork.lib.tiles.layouts import Offset
from gridwork.lib.tiles.plan.graph import definition, matrix_of
from gridwork.lib.tiles.plan.products import suits_wgmma
from gridwork.lib.tiles.teams import LANES, counting

_GROUP = total(Index.of(digit) * (digit.unit // 4) for digit in LANES[2:])  # Of four lanes.
_IN_GROUP = total(Index.of(digit) * digit.unit for digit in LANES[:2])
_ROWS_ON_A_GPU = 4  # That a thread multiplies at once, in memory.


def dot(op: Op, elements: Elements) -> list[Registers]:
    atom: Atom = op.attrs["atom"]
    if atom.kind == "loop":
        _in_memory(op, elements)
        return []
    order, layout = -1 if atom.is_swapped else 1, atom.result_layout
    zeros = dict.fromkeys(layout.places, cast(op.result.type.dtype, 0))
    given = elements.all_in(op.operands[2], layout) if len(op.operands) == 3 else zeros
    sums = {offset[::order]: number for offset, number in given.items()}
    {"wgmma": _by_wgmma, "mma": _by_mma, "fma": _by_fma}[atom.kind](op, elements, sums)
    return [{offset: sums[offset[::order]] for offset in layout.places}]


def wait(op: Op, elements: Elements) -> list[Registers]:
    products = [elements.registers[tile] for tile in op.operands[: len(op.results)]]
    finished = iter(wgmma_wait([number for product in products for number in product.values()], op.attrs["pending"]))
    return [{offset: next(finished) for offset in product} for product in products]


class _Operand:
    """`a`, or `b.T`: rows that run along K. A register holds a lane's part of 8 rows by 16 bytes."""

    def __init__(self, op: Op, side: int, elements: Elements) -> None:
        self.tile, self.atom, self.side, self.elements = op.operands[side], op.attrs["atom"], side, elements
        self.matrix, self.arena = matrix_of(self.tile), elements.arena(self.tile)
        is_held = side == 0 and op in elements.plan.memory.from_registers
        self.buffer = None if is_held else elements.buffers.get(self.matrix.root)
        self.slot = elements.slots.get(self.matrix.root, 0)
        if self.atom.kind == "wgmma" and self.matrix.root not in elements.slots:
            self.slot = pinned(cast(i64, 0)) & 1  # Else LLVM hoists each descriptor into two registers.
        self.is_turned = self.matrix.is_transposed != bool(side)  # Whether K is the root's first axis.
        self.is_across = self.buffer is not None and self.buffer.axis == int(not self.is_turned) ^ 1

    def _in_root(self, row: Index, k: int) -> Place:
        place = (ZERO + k, row) if self.is_turned else (row, ZERO + k)
        return tuple(map(Index.__add__, place, self.matrix.corner))

    def registers(self, corners: list[tuple[int, int]]) -> tuple[Any, ...]:
        """A register for each (row, k), counted from the warp's first row."""
        first, buffer, dtype = self.atom.warp_start(self.side), self.buffer, self.atom.dtype
        if buffer and self._has_matrices():
            places = [self._in_root(first + row, k) for row, k in corners]
            found = self.arena.load_matrices(buffer, places, self.slot, self.is_across)
        else:
            found = tuple(self._register(first + _GROUP + row, k) for row, k in corners)
        return tuple(call(to_nearest_tf32, word) for word in found) if dtype is f32 else found

    def _has_matrices(self) -> bool:
        assert self.buffer is not None
        size, axis = self.atom.dtype.itemsize, self.buffer.axis
        is_aligned = self.buffer.pitch % 16 == 0 and self.matrix.corner[axis] * size % 16 == 0
        return is_aligned and size < 8 and (size == 2 or not self.is_across)

    def _register(self, row: Index, k: int) -> Any:
        count = self.atom.per_register
        places = [(row, _IN_GROUP * count + (k + at))[:: -1 if self.side else 1] for at in range(count)]
        numbers = [self.elements.at(self.tile, place) for place in places]
        return numbers[0] if self.atom.dtype is f64 else side_by_side(numbers)

    def fragment(self, row: int, k: int) -> tuple[Any, ...]:
        """Of `a`, for one instruction."""
        half = self.atom.depth // 2
        return self.registers(
            [(row, k)] if self.atom.dtype is f64 else [(row + i, k + j) for j in (0, half) for i in (0, 8)]
        )

    def descriptor(self, row: Index, k: int) -> Any:
        assert self.buffer is not None
        start = self.arena.bytes_at(self.buffer, self._in_root(row, k), self.slot, is_swizzled=False)
        return wgmma_operand(
            start, self.buffer.swizzle, self.is_across, self.buffer.lines * self.buffer.swizzle * self.is_across
        )


def _shares(atom: Atom, height: int) -> tuple[list[int], list[int]]:
    """The first row and the first column of each of a warp's instructions."""
    rows, columns = (atom.layout.offsets_along(axis) for axis in (0, 1))
    return [row for row in rows if row % height == 0], [column for column in columns if column % 8 == 0]


def _sums_at(row: int, columns: list[int], height: int) -> list[Offset]:
    return [(row + i, column + j) for column in columns for i in range(0, height, 8) for j in (0, 1)]


def _by_wgmma(op: Op, elements: Elements, sums: Registers) -> None:
    atom, a, b = op.attrs["atom"], _Operand(op, 0, elements), _Operand(op, 1, elements)
    (rows, columns), steps = _shares(atom, 16), range(0, a.tile.type.shape[1], atom.depth)
    is_in_memory = a.buffer is not None and suits_wgmma(a.tile, 0, atom)
    fragments = {} if is_in_memory else {(row, k): a.fragment(row, k) for row in rows for k in steps}
    has_start = len(op.operands) == 3
    if has_start and not (_is_carried(op.operands[2]) or _is_running(op.operands[2])):
        sums.update(zip(list(sums), map(pinned_bits, sums.values()), strict=True))
    if not _is_carried(a.tile):
        fragments = {key: tuple(map(pinned_bits, words)) for key, words in fragments.items()}
    adds: Bool = has_start
    if not has_start and (spent := _spent_product(op, elements)):
        # The assembler gives each accumulator of a loop its own registers, unless it may be the same one.
        sums.update(zip(list(sums), elements.registers[spent].values(), strict=True))
        adds = False if active().target.interpreted else scalar(active().builder.pure("opaque_false", type=bool_))
    wgmma_fence()
    for k, row in itertools.product(steps, rows):
        first = fragments.get((row, k)) or a.descriptor(atom.group_start() + row, k)
        second, offsets = b.descriptor(atom.warp_start(1), k), _sums_at(row, columns, 16)
        totals = wgmma(first, second, [sums[offset] for offset in offsets], atom.element, k > 0 or adds)
        sums.update(zip(offsets, totals, strict=True))
    wgmma_commit()


def _spent_product(op: Op, elements: Elements) -> Value | None:
    """The product just before this one, if it has the same size and nothing reads it any more."""
    graph, positions = elements.plan.placement.graph, elements.plan.memory.positions
    steps = [x for x in positions if x.name in ("tile_dot", "tile_wait") and graph.region[x] is graph.region[op]]
    last = steps[max(steps.index(op) - 1, 0)]
    if last.name != "tile_wait" or not last.results or last.result.type != op.result.type:
        return None
    is_alike = len(elements.registers[last.result]) == op.attrs["atom"].layout.count
    return last.result if is_alike and all(positions[x] < positions[op] for x in graph.readers(last.result)) else None


def pinned_bits(number: Number) -> Number:
    """A 32-bit number, which is worked out before this point."""
    return bitcast(pinned(bitcast(number, u32)), number.dtype)


def _is_carried(tile: Value) -> bool:
    return bool(definition(tile).regions)


def _is_running(tile: Value) -> bool:
    return tile.op is not None and tile.op.name == "tile_dot" and tile.op.attrs["atom"].kind == "wgmma"


def _by_mma(op: Op, elements: Elements, sums: Registers) -> None:
    atom, a, b = op.attrs["atom"], _Operand(op, 0, elements), _Operand(op, 1, elements)
    height, halves = (8, [0]) if atom.dtype is f64 else (16, [0, atom.depth // 2])
    rows, columns = _shares(atom, height)
    # From sm_90, f64 reaches its full speed only with 16 rows at once. Any two sets of 8 will do.
    together = 2 if atom.dtype is f64 and active().target.capability >= 90 else 1
    bands = [rows[at : at + together] for at in range(0, len(rows), together)]
    for k in range(0, a.tile.type.shape[1], atom.depth):
        firsts = [tuple(word for row in band for word in a.fragment(row, k)) for band in bands]
        for pair in (columns[at : at + 2] for at in range(0, len(columns), 2)):
            seconds = b.registers([(column, k + half) for column in pair for half in halves])
            for band, first in zip(bands, firsts, strict=True):
                for number, column in enumerate(pair):
                    offsets = [offset for row in band for offset in _sums_at(row, [column], height)]
                    second = seconds[number * len(halves) :][: len(halves)]
                    totals: Any = [sums[offset] for offset in offsets]
                    is_deep = active().target.capability >= 80
                    for parts in [(first, second)] if is_deep else [(first[:2], second[:1]), (first[2:], second[1:])]:
                        totals = mma(*parts, totals, atom.element)
                    sums.update(zip(offsets, totals, strict=True))


def _products_added(op: Op, elements: Elements, places: list[Place], totals: list[Number], step: int) -> list[Number]:
    """`totals`, plus the product's elements at these places. The loop along K takes `step` at a time."""
    (a, b), dtype = op.operands[:2], op.result.type.dtype

    def add(turn: Index, *sums: Number) -> list[Number]:
        running = list(sums)
        for k in (turn * step + at for at in range(step)):
            left = {row: cast(dtype, elements.at(a, (row, k))) for row in dict.fromkeys(row for row, _ in places)}
            right = {col: cast(dtype, elements.at(b, (k, col))) for col in dict.fromkeys(col for _, col in places)}
            running = [total + left[row] * right[col] for total, (row, col) in zip(running, places, strict=True)]
        return running

    return counting(a.type.shape[1] // step, add, totals)


def _by_fma(op: Op, elements: Elements, sums: Registers) -> None:
    places, step = op.attrs["atom"].layout.places, math.gcd(op.operands[0].type.shape[1], 4)
    totals = _products_added(op, elements, list(places.values()), [sums[offset] for offset in places], step)
    sums.update(zip(places, totals, strict=True))


def _in_memory(op: Op, elements: Elements) -> None:
    """A thread has a few rows of one column. On a CPU each is a vector, and an element of `a` is broadcast."""
    arena, buffer, dtype = elements.arena(op.result), elements.buffers[op.result], op.result.type.dtype
    team, order, features = arena.team, -1 if op.attrs["atom"].is_swapped else 1, active().target.features.split(",")
    rows, columns = op.result.type.shape[::order]
    sum_bytes = 16 * 64 if "+avx512f" in features else 12 * 32
    height = min(max(sum_bytes // (WARP_SIZE * dtype.itemsize), 1) if team.is_cpu else _ROWS_ON_A_GPU, rows)

    def strip(first: Index, count: int, column: Index) -> None:
        places: list[Place] = [(first + at, column) for at in range(count)]
        totals = _products_added(op, elements, places, [cast(dtype, 0)] * count, 1)
        for place, number in zip((place[::order] for place in places), totals, strict=True):
            arena.store(
                buffer, place, [elements.at(op.operands[2], place) + number if len(op.operands) == 3 else number]
            )

    if team.is_cpu:  # A panel of `b` then stays in the nearest cache.
        team.each(columns, lambda column: counting(rows // height, lambda turn: strip(turn * height, height, column)))
    else:
        team.each_place((rows // height, columns), 1, lambda place: strip(place[0] * height, height, place[1]))
    if rows % height:
        team.each(columns, lambda column: strip(ZERO + rows // height * height, rows % height, column))
