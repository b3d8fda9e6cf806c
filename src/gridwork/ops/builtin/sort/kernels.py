"""Stable sorts of each row on a GPU. Keys and values are moved as unsigned bits. Values of None are the indices.

A long row takes one pass for each digit: count the digits in each tile, sum the counts, and scatter. Shorter ones are
in `merging.py`.
"""

from typing import Any, NamedTuple

from gridwork.core.dtypes import i32, u32
from gridwork.core.target import WARP_SIZE
from gridwork.core.tensor.annotations import CompiledIn
from gridwork.core.tensor.tensor import Tensor
from gridwork.lang.numbers.conversion import select
from gridwork.lang.python.ranges import unroll
from gridwork.lang.tensors.allocation import shared
from gridwork.lang.threads import atomics
from gridwork.lang.threads.indices import block_idx, thread_idx
from gridwork.lib.scopes import barrier, block, grid, warp
from gridwork.ops.builtin.rows.teams import row_of

DIGIT_BITS = 8
THREADS = DIGITS = 1 << DIGIT_BITS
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

    def bits_of(self, rank: Any) -> Any:
        """The inverse of `of` where all bits count, for any key but -0.0 and NaN."""
        return (
            select(rank >= self.sign, rank - self.sign, self.sign - rank | self.sign)
            if self.is_float
            else rank ^ self.sign
        )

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


# Each block has a thread for each digit.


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


def gather(indices: Tensor, values: Tensor, out: Tensor) -> None:
    """Take each row's `values` at its `indices`. Those are (rows, n), and the others are (rows, n, parts)."""
    for number in grid.range(out.size):
        rest, part = divmod(number, max(out.shape[2], 1))
        row, index = divmod(rest, max(out.shape[1], 1))
        out[row, index, part] = values[row, indices[row, index], part]
