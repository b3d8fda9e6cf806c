"""Products of tiles, by each kind of atom."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator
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
from gridwork.lang.nvidia.tensor_cores import ldmatrix, mma
from gridwork.lang.tensors.allocation import local
from gridwork.lang.threads.indices import pinned
from gridwork.lib.tiles.atoms import Atom
from gridwork.lib.tiles.buffers import Buffer
from gridwork.lib.tiles.emit.elements import Elements, Registers
from gridwork.lib.tiles.indices import ZERO, Index, Place, replaced, total
from gridwork.lib.tiles.layouts import Offset
from gridwork.lib.tiles.plan.graph import definition, matrix_of
from gridwork.lib.tiles.plan.products import suits_wgmma
from gridwork.lib.tiles.precisions import to_nearest_tf32
from gridwork.lib.tiles.teams import LANES, counting

_GROUP = total(Index.of(digit) * (digit.unit // 4) for digit in LANES[2:])  # Of four lanes.
_IN_GROUP = total(Index.of(digit) * digit.unit for digit in LANES[:2])
_EVEN_BYTES, _ODD_BYTES = 0x00FF00FF, 0xFF00FF00
_FMA_DEPTH = 16  # Unrolled, so that later operands are read while earlier ones are multiplied.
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
    if product := op.attrs.get("product"):
        order = -1 if product.attrs["atom"].is_swapped else 1
        given = elements.all_in(op.operands[0], product.attrs["atom"].result_layout)
        _multiply_carried(product, elements, sums := {offset[::order]: number for offset, number in given.items()})
        return [{offset: sums[offset[::order]] for offset in given}]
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
        self.in_place = elements.in_place.get(self.matrix.root)
        self.is_across = (source := self.buffer or self.in_place) is not None and source.axis == int(self.is_turned)

    def _in_root(self, row: Index, k: int) -> Place:
        place = (ZERO + k, row) if self.is_turned else (row, ZERO + k)
        return tuple(map(Index.__add__, place, self.matrix.corner))

    def registers(self, corners: list[tuple[int, int]]) -> tuple[Any, ...]:
        """A register for each (row, k), counted from the warp's first row."""
        first, buffer, dtype = self.atom.warp_start(self.side), self.buffer, self.atom.dtype
        places = [self._in_root(first + row, k) for row, k in corners]
        is_readable = dtype.itemsize < 8 and (dtype.itemsize == 2 or not self.is_across)
        if is_readable and buffer and self._has_matrices(buffer):
            found = self.arena.load_matrices(buffer, places, self.slot, self.is_across)
        elif is_readable and self.in_place and self.in_place.has_matrices(int(not self.is_turned)):
            found = self.in_place.load_matrices(places, self.is_across)
        else:
            found = tuple(self._register(first + _GROUP + row, k) for row, k in corners)
        return tuple(call(to_nearest_tf32, word) for word in found) if dtype is f32 else found

    def _has_matrices(self, buffer: Buffer) -> bool:
        return buffer.pitch % 16 == 0 and self.matrix.corner[buffer.axis] * self.atom.dtype.itemsize % 16 == 0

    def _register(self, row: Index, k: int) -> Any:
        count = self.atom.per_register
        places = [(row, _IN_GROUP * count + (k + at))[:: -1 if self.side else 1] for at in range(count)]
        numbers = [self.elements.at(self.tile, place) for place in places]
        return numbers[0] if self.atom.dtype is f64 else side_by_side(numbers)

    def evens_and_odds(self, row: int, k: int) -> list[tuple[Any, ...]]:
        """For 16 rows of bytes that lie across K: two registers of the even ones, and two of the odd ones."""
        assert self.buffer is not None
        line = total(Index.of(digit) * step for digit, step in zip(LANES, (2, 4, 8, 1, 16), strict=True))
        place = self._in_root(self.atom.warp_start(self.side) + row, k)
        place = replaced(place, 1 - self.buffer.axis, place[1 - self.buffer.axis] + line)
        words = ldmatrix(self.arena.bytes_at(self.buffer, place, self.slot), 4, True)
        evens = tuple(words[at] & _EVEN_BYTES | words[at + 1] << 8 & _ODD_BYTES for at in (0, 2))
        return [evens, tuple(words[at] >> 8 & _EVEN_BYTES | words[at + 1] & _ODD_BYTES for at in (0, 2))]

    def fragment(self, row: int, k: int) -> tuple[Any, ...]:
        """Of `a`, for one instruction."""
        if self.atom.interleaves[0]:
            return tuple(word for pair in zip(*self.evens_and_odds(row, k), strict=True) for word in pair)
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
    firsts = [column for column in columns if (column % 16 < 2 if atom.interleaves[1] else column % 8 == 0)]
    return [row for row in rows if row % height == 0], firsts


def _sums_at(atom: Atom, row: int, columns: list[int], height: int) -> list[Offset]:
    downs, across = (0, 1) if atom.interleaves[0] else range(0, height, 8), (0, 1 + atom.interleaves[1])
    return [(row + i, column + j) for column in columns for i in downs for j in across]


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
        second, offsets = b.descriptor(atom.warp_start(1), k), _sums_at(atom, row, columns, 16)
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


def _bands(atom: Atom) -> tuple[list[list[int]], list[int], int]:
    """The first rows of each of a warp's `mma`s, their first columns, and the height from each of those rows."""
    height = 8 if atom.dtype is f64 else 16
    rows, columns = _shares(atom, height)
    # From sm_90, f64 reaches its full speed only with 16 rows at once. Any two sets of 8 will do.
    together = 2 if atom.dtype is f64 and active().target.capability >= 90 else 1
    return [rows[at : at + together] for at in range(0, len(rows), together)], columns, height


def _multiply_slice(atom: Atom, firsts: list[Any], seconds: Iterable[Any], sums: Registers) -> None:
    """Add one instruction's depth, given registers for each band of rows and for each column."""
    (bands, columns, height), is_deep = _bands(atom), active().target.capability >= 80
    for column, second in zip(columns, seconds, strict=True):
        for band, first in zip(bands, firsts, strict=True):
            offsets = [offset for row in band for offset in _sums_at(atom, row, [column], height)]
            totals: Any = [sums[offset] for offset in offsets]
            for parts in [(first, second)] if is_deep else [(first[:2], second[:1]), (first[2:], second[1:])]:
                totals = mma(*parts, totals, atom.element)
            sums.update(zip(offsets, totals, strict=True))


def _by_mma(op: Op, elements: Elements, sums: Registers) -> None:
    atom, a, b = op.attrs["atom"], _Operand(op, 0, elements), _Operand(op, 1, elements)
    (bands, columns, _), halves = _bands(atom), [0] if atom.dtype is f64 else [0, atom.depth // 2]

    def seconds(k: int) -> Iterator[Any]:
        for pair in (columns[at : at + 2] for at in range(0, len(columns), 2)):
            if atom.interleaves[1]:
                yield from b.evens_and_odds(pair[0], k)
                continue
            words = b.registers([(column, k + half) for column in pair for half in halves])
            yield from (words[at : at + len(halves)] for at in range(0, len(words), len(halves)))

    cells = elements.carried.get(op)
    for k in range(0, a.tile.type.shape[1], atom.depth):
        firsts = [tuple(word for row in band for word in a.fragment(row, k)) for band in bands]
        if not cells:
            _multiply_slice(atom, firsts, seconds(k), sums)
            continue
        following = [*firsts, *seconds(k)]
        _multiply_carried(op, elements, sums)
        for cell, words in zip(cells, following, strict=True):
            for at, word in enumerate(words):
                cell[at] = word


def prime(op: Op, elements: Elements) -> list[Registers]:
    atom = op.attrs["product"].attrs["atom"]
    (bands, columns, _), dtype = _bands(atom), f64 if atom.dtype is f64 else u32
    counts = [len(band) if dtype is f64 else 4 for band in bands] + [1 if dtype is f64 else 2] * len(columns)
    elements.carried[op.attrs["product"]] = cells = [local(dtype, count).unchecked() for count in counts]
    for cell in cells:
        for at in range(len(cell)):
            cell[at] = cast(dtype, 0)
    return []


def _multiply_carried(dot: Op, elements: Elements, sums: Registers) -> None:
    atom, words = dot.attrs["atom"], [tuple(cell[at] for at in range(len(cell))) for cell in elements.carried[dot]]
    count = len(_bands(atom)[0])
    _multiply_slice(atom, words[:count], words[count:], sums)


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
    places, step = op.attrs["atom"].layout.places, math.gcd(op.operands[0].type.shape[1], _FMA_DEPTH)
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
