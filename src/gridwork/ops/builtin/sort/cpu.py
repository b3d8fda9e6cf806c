"""The sorts' kernels for a CPU, where each block is one warp. See `kernels.py`."""

from typing import Any

from gridwork.core.dtypes import i32, i64, u8, u16, u32, u64
from gridwork.core.target import WARP_SIZE
from gridwork.core.tensor.tensor import Tensor
from gridwork.lang.numbers.conversion import select
from gridwork.lang.python.ranges import unroll
from gridwork.lang.tensors.allocation import shared
from gridwork.lang.threads.indices import block_idx, thread_idx
from gridwork.lib.scopes import warp
from gridwork.ops.builtin.rows.teams import row_of
from gridwork.ops.builtin.sort.kernels import DIGITS, Order, Pairs, this_tile

TILE = 1 << 15
_CHUNK = 2048
_LEAST_FOR_RUNS = 20  # A shorter row is scattered by its own lane.


def _each_digit(order: Order, shift: int, keys: Tensor, start: int, length: int, visit: Any, visit_run: Any) -> None:
    """`visit(index, digit)` in order, on one lane. All the lanes work the digits out beforehand.

    Where many in a row are the same, as small integers' high ones are, all lanes call `visit_run(index, count, digit)`.
    """
    digits, end = shared(u8, _CHUNK), min(start + length, len(keys))
    for first in range(start, end, _CHUNK):
        count, leading, differences = min(end - first, _CHUNK), order.digit(keys[first], shift), i32(0)
        warp.sync()
        for base in unroll(range(0, count, WARP_SIZE), by=1):
            if (k := base + thread_idx.x) < count:
                digits[k] = digit = order.digit(keys[first + k], shift)
                differences |= digit ^ leading
        warp.sync()
        if not warp.ballot(differences != 0):
            visit_run(first, count, leading)
        elif thread_idx.x == 0:
            for at in unroll(range(count), by=4):
                visit(first + at, digits[at])
    warp.sync()


def count(order: Order, shift: int, source: Pairs, counts: Tensor, length: int) -> None:
    (row, tile), found = this_tile(counts), shared(i32, DIGITS)

    def add(index: int, digit: Any) -> None:
        found[digit] += 1

    def add_run(index: int, count: int, digit: Any) -> None:
        if thread_idx.x == 0:
            found[digit] += count

    for digit in warp.range(DIGITS):
        found[digit] = 0
    _each_digit(order, shift, source.row(row).keys, tile * length, length, add, add_run)
    for digit in warp.range(DIGITS):
        counts[row, digit, tile] = found[digit]


def scatter(order: Order, shift: int, source: Pairs, target: Pairs, starts: Tensor, length: int) -> None:
    """The tile is sorted in the cache first, since a core can have few stores under way to memory."""
    row, tile = this_tile(starts)
    source, target, ends, end = source.row(row), target.row(row), shared(i32, DIGITS), i32(0)
    held = Pairs(*[None if x is None else shared(x.dtype, TILE) for x in target])

    def hold(index: int, position: int) -> None:
        held.keys[position] = source.keys[index]
        if held.values is not None:
            held.values[position] = source.value(index)

    def move(index: int, digit: Any) -> None:
        position, ends[digit] = ends[digit], ends[digit] + 1
        hold(index, position)

    def move_run(index: int, count: int, digit: Any) -> None:
        position = i64(ends[digit])
        for k in warp.range(count):
            hold(index + k, position + k)
        warp.sync()
        if thread_idx.x == 0:
            ends[digit] += count

    for digit in unroll(range(DIGITS), by=1):
        following = (digit, tile + 1) if tile + 1 < starts.shape[2] else (digit + 1, 0)
        if thread_idx.x == 0:
            ends[digit] = end
        end += i32((starts[row][following] if following[0] < DIGITS else len(source.keys)) - starts[row, digit, tile])
    _each_digit(order, shift, source.keys, tile * length, length, move, move_run)
    for digit in unroll(range(DIGITS), by=1):
        first, last = i64(ends[digit - 1] if digit else 0), i64(ends[digit])
        for base in unroll(range(first, last, WARP_SIZE), by=1):
            if (position := base + thread_idx.x) < last:
                for into, sorted_tile in zip(target, held, strict=True):
                    if into is not None:
                        into[starts[row, digit, tile] - first + position] = sorted_tile[position]


def sort_side_by_side(order: Order, source: Pairs, target: Pairs) -> None:
    """Each lane sorts a row by Batcher's merge exchange. All take the same steps, so each step is whole vectors."""
    (outer, inner, length), lane, first = source.keys.shape, thread_idx.x, block_idx.x * WARP_SIZE
    ranked = shared(u64 if source.keys.dtype.bits == 64 else u32, (length, WARP_SIZE))
    positions, keys = shared(u16, (length, WARP_SIZE)), row_of(source.keys, min(first + lane, outer * inner - 1))
    for index in unroll(range(length), by=1):
        ranked[index, lane], positions[index, lane] = order.of(keys[index]), index

    def exchange(low: int, high: int) -> None:
        a, b = (ranked[low, lane], positions[low, lane]), (ranked[high, lane], positions[high, lane])
        is_wrong = (a[0] > b[0]) | ((a[0] == b[0]) & (a[1] > b[1]))
        ranked[low, lane], positions[low, lane] = select(is_wrong, b, a)
        ranked[high, lane], positions[high, lane] = select(is_wrong, a, b)

    # Depth first, so that short merges are done while their keys are in the nearest cache.
    for end in range(2, (1 << (length - 1).bit_length()) + 1, 2):
        half = 1
        while end & 2 * half - 1 == 0:
            start, gap = end - 2 * half, half
            while gap > 0 and start + half < length:
                stop = min(end, length) - gap
                for run in range(start + (gap & half - 1), stop, max(2 * gap, 1)):
                    for low in unroll(range(run, min(run + gap, stop)), by=1):
                        exchange(low, low + gap)
                gap >>= 1
            half *= 2
    warp.sync()

    def write(own: Any, start: Any, step: int) -> None:
        given, result = source.row(first + own), target.row(first + own)
        for base in unroll(range(0, length, step), by=1):
            if (place := base + start) < length:
                result.keys[place] = given.keys[position := positions[place, own]]
                if result.values is not None:
                    result.values[place] = given.value(position)

    if length >= _LEAST_FOR_RUNS:
        for own in unroll(range(min(outer * inner - first, WARP_SIZE)), by=1):
            write(own, lane, WARP_SIZE)
    elif first + lane < outer * inner:
        write(lane, 0, 1)
