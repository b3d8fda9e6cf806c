"""Stable sorts of each row on a GPU. Keys and values are moved as unsigned bits. Values of None are the indices.

A short row is sorted in shared memory, and a middling one is merged from such runs. A long row takes one pass for
each digit: count the digits in each tile, sum the counts, and scatter.
"""

from typing import Any, NamedTuple

from gridwork.core.dtypes import i32, u16, u32, u64
from gridwork.core.layout.symbolic import ceildiv
from gridwork.core.target import WARP_SIZE
from gridwork.core.tensor.annotations import CompiledIn
from gridwork.core.tensor.tensor import Tensor
from gridwork.lang.numbers.conversion import select
from gridwork.lang.python.ranges import unroll
from gridwork.lang.tensors.allocation import shared
from gridwork.lang.threads import atomics
from gridwork.lang.threads.indices import block_dim, block_idx, thread_idx
from gridwork.lib.scopes import barrier, block, grid, warp
from gridwork.ops.builtin.rows.teams import row_of

DIGIT_BITS = 8
THREADS = DIGITS = 1 << DIGIT_BITS
WAY_BITS = 3
WAYS = 1 << WAY_BITS
TILE_BYTES = 16 * 1024  # Of a GPU block's keys or values, whichever are wider, and at least four bytes each.


class Order(NamedTuple):
    """Turns a key's bits into an unsigned number that sorts as the key does."""

    is_float: CompiledIn
    sign: Any  # The sign bit, or 0.
    limit: Any  # For floats, the greatest magnitude that is not NaN. For integers, the bits that count.

    def of(self, bits: Any) -> Any:
        if not self.is_float:
            return (bits ^ self.sign) & self.limit
        magnitude = bits & ~self.sign
        signed = select(bits == magnitude, self.sign + magnitude, self.sign - magnitude)  # Which makes -0.0 be 0.0.
        return select(magnitude > self.limit, ~type(bits)(0), signed)

    def digit(self, bits: Any, shift: int) -> Any:
        return i32(self.of(bits) >> (shift & bits.dtype.itemsize * 8 - 1)) & DIGITS - 1


class Pairs(NamedTuple):
    keys: Any
    values: Any

    def row(self, number: int) -> "Pairs":
        return Pairs(*[None if x is None else row_of(x, number) for x in self])

    def value(self, index: int) -> Any:
        return index if self.values is None else self.values[index]


def this_tile(counts: Tensor) -> tuple[int, int]:
    """This block's row, and its tile of that. `counts` is (rows, digits, tiles)."""
    return divmod(block_idx.x, max(counts.shape[2], 1))


# Long rows. Each block has a thread for each digit.


def count_together(order: Order, shift: int, source: Pairs, counts: Tensor, length: CompiledIn) -> None:
    row, tile = this_tile(counts)
    keys, found = source.row(row).keys, shared(i32, DIGITS)
    found[thread_idx.x] = 0
    indices = [tile * length + k * THREADS + thread_idx.x for k in range(length // THREADS)]
    held = [keys[min(index, len(keys) - 1)] for index in indices]
    barrier()
    for index, key in zip(tuple(indices), tuple(held), strict=True):
        if index < len(keys):
            atomics.add(found, order.digit(key, shift), 1, scope=block)
    barrier()
    counts[row, thread_idx.x, tile] = found[thread_idx.x]


def scatter_together(
    order: Order, shift: int, source: Pairs, target: Pairs, starts: Tensor, length: CompiledIn
) -> None:
    """Scatter a tile by one digit. It is sorted in shared memory first, so that the stores coalesce."""
    (row, tile), each, number = this_tile(starts), length // THREADS, thread_idx.x // WARP_SIZE
    source, target, last = source.row(row), target.row(row), source.keys.shape[2] - 1
    indices = tuple([tile * length + (number * each + k) * WARP_SIZE + warp.rank for k in range(each)])
    keys = tuple([source.keys[min(index, last)] for index in indices])
    # What is past the end has the last digit, and so stays past the end.
    digits = [select(i <= last, order.digit(key, shift), DIGITS - 1) for i, key in zip(indices, keys, strict=True)]
    positions, first_of_digit = _positions_in_tile(tuple(digits), number)

    shifts, sorted_keys = shared(starts.dtype, DIGITS), shared(target.keys.dtype, length)
    shifts[thread_idx.x] = starts[row, thread_idx.x, tile] - first_of_digit
    for position, key in zip(positions, keys, strict=True):
        sorted_keys[position] = key
    if target.values is not None:
        sorted_values = shared(target.values.dtype, length)
        values = tuple([source.value(min(index, last)) for index in indices])
        for position, value in zip(positions, values, strict=True):
            sorted_values[position] = value
    barrier()
    for position in unroll(range(thread_idx.x, min(length, last + 1 - tile * length), THREADS), by=4):
        key = sorted_keys[position]
        index = shifts[order.digit(key, shift)] + position
        target.keys[index] = key
        if target.values is not None:
            target.values[index] = sorted_values[position]


def _positions_in_tile(digits: tuple[Any, ...], number: int) -> tuple[tuple[Any, ...], Any]:
    """Where each of this thread's keys goes, and where the first key goes whose digit is this thread's index."""
    histograms = shared(i32, (THREADS // WARP_SIZE, DIGITS))
    for digit in unroll(range(0, DIGITS, WARP_SIZE)):
        histograms[number, digit + warp.rank] = 0
    ranks = tuple([_rank_in_warp(histograms[number], digit) for digit in digits])
    barrier()
    of_warps = tuple([histograms[other, thread_idx.x] for other in range(len(histograms))])
    first = start = block.scan(sum(of_warps), initial=i32(0))
    for other, count in enumerate(of_warps):
        histograms[other, thread_idx.x], start = start, start + count
    barrier()
    return tuple([histograms[number, digit] + rank for digit, rank in zip(digits, ranks, strict=True)]), first


def _rank_in_warp(histogram: Tensor, digit: Any) -> Any:
    """How many of the warp's keys so far have this digit."""
    alike = ~u32(0)
    for bit in unroll(range(DIGIT_BITS)):
        is_set = digit & 1 << bit != 0
        alike &= warp.ballot(is_set) ^ select(is_set, u32(0), ~u32(0))
    below = i32((alike & (u32(1) << warp.rank) - 1).bit_count())
    warp.sync()
    earlier = histogram[digit]
    warp.sync()
    if below == 0:
        histogram[digit] = earlier + i32(alike.bit_count())
    return earlier + below


# Short and middling rows.


def sort_short(order: Order, source: Pairs, target: Pairs, bits: int, tile: CompiledIn, runs: Any) -> None:
    """Sort by a bitonic network in shared memory. A tile holds several rows, each padded to `2**bits`.

    Unless `runs` is None, a row is that many tiles, and each is sorted by itself.
    """
    (outer, inner, length), size = source.keys.shape, 1 << bits
    own_row, run = (None, 0) if runs is None else divmod(block_idx.x, max(runs, 1))

    def locate(slot: int) -> tuple[Any, Any]:
        return ((block_idx.x * tile + slot) >> bits, slot & size - 1) if runs is None else (own_row, run * tile + slot)

    ranked, positions = shared(u64 if source.keys.dtype.bits == 64 else u32, tile), shared(u16, tile)
    for slot in block.range(tile):
        row, index = locate(slot)
        rank = ~ranked.dtype(0)
        if row < outer * inner and index < length:
            rank = ranked.dtype(order.of(source.row(row).keys[index]))
        ranked[slot], positions[slot] = rank, slot & size - 1
    for level in range(bits):
        for gap in range(level, -1, -1):
            barrier()
            partner = select(gap == level, (2 << gap) - 1, 1 << gap)
            for base in range(0, tile // 2, block_dim.x):
                pair = i32(base + thread_idx.x)
                low = pair + (pair & i32(-1 << gap))
                _exchange(ranked, positions, low, low ^ i32(partner))
    barrier()
    for slot in block.range(tile):
        row, index = locate(slot)
        if row < outer * inner and index < length:
            given, position = source.row(row), run * tile + positions[slot]
            target.row(row).keys[index] = given.keys[position]
            if target.values is not None:
                target.row(row).values[index] = given.value(position)


def _exchange(ranked: Tensor, positions: Tensor, low: int, high: int) -> None:
    a, b = (ranked[low], positions[low]), (ranked[high], positions[high])
    if (a[0] > b[0]) | ((a[0] == b[0]) & (a[1] > b[1])):
        ranked[low], positions[low], ranked[high], positions[high] = *b, *a


def merge(order: Order, source: Pairs, target: Pairs, bits: int) -> None:
    """Merge each `WAYS` sorted runs of `2**bits` keys. A thread finds its key's place by bisecting them all at once."""
    length, size = source.keys.shape[2], i32(1) << i32(bits)
    row, tile = divmod(block_idx.x, max(ceildiv(length, block_dim.x), 1))
    source, target, index = source.row(row), target.row(row), i32(tile * block_dim.x + thread_idx.x)
    if index < length:
        key, first, last = source.keys[index], index & -(size * WAYS), i32(length - 1)
        rank, starts = order.of(key), tuple([first + way * size for way in range(WAYS)])

        def after_those_before(start: Any, place: Any, step: Any) -> Any:
            probe = place + step - 1
            other = order.of(source.keys[min(probe, last)])
            is_before = (other < rank) | ((other == rank) & (probe < index))
            return select(is_before & (probe <= min(start + size - 1, last)), place + step, place)

        places, step = starts, size
        while step > 0:
            places = tuple([after_those_before(*pair, step) for pair in zip(starts, places, strict=True)])
            step >>= 1
        place = first + sum(places) - sum(starts)
        target.keys[place] = key
        if target.values is not None:
            target.values[place] = source.values[index]


def gather(indices: Tensor, values: Tensor, out: Tensor) -> None:
    """Take each row's `values` at its `indices`. Those are (rows, n), and the others are (rows, n, parts)."""
    for number in grid.range(out.size):
        rest, part = divmod(number, max(out.shape[2], 1))
        row, index = divmod(rest, max(out.shape[1], 1))
        out[row, index, part] = values[row, indices[row, index], part]
