"""The sorts' kernels for a CPU, where each block is one warp. See `kernels.py`."""

from typing import Any

from gridwork.core.dtypes import i32, i64, u8, u16
from gridwork.core.target import WARP_SIZE
from gridwork.core.tensor.tensor import Tensor
from gridwork.lang.numbers.conversion import select
from gridwork.lang.python.ranges import unroll
from gridwork.lang.tensors.allocation import shared
from gridwork.lang.threads.indices import block_idx, thread_idx
from gridwork.lib.scopes import warp
from gridwork.ops.builtin.rows.teams import row_of
from gridwork.ops.builtin.sort.kernels import DIGIT_BITS, DIGITS, Order, Pairs, this_tile

TILE = 1 << 15
_CHUNK, _TOGETHER = 2048, 8
_LEAST_FOR_RUNS = 20  # A shorter row is scattered by its own lane.


def _in_batches(count: int, visit: Any) -> None:
    """`visit(indices)`, in order, on one lane.

    A load may wait for every earlier store's address, so `visit` should make its loads first.
    """
    if thread_idx.x == 0:
        whole = count - count % _TOGETHER
        for first in unroll(range(0, whole, _TOGETHER), by=1):
            visit(tuple([first + k for k in range(_TOGETHER)]))
        for index in unroll(range(whole, count), by=1):
            visit((index,))


def _take_next(ends: Tensor, digit: Any) -> Any:
    position, ends[digit] = ends[digit], ends[digit] + 1
    return position


def _each_digit(order: Order, shift: int, keys: Tensor, start: int, length: int, visit: Any, visit_run: Any) -> None:
    """`visit(indices, digits)` in order, on one lane. All the lanes work the digits out beforehand.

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
        else:
            _in_batches(count, lambda some: visit([first + at for at in some], [digits[at] for at in some]))  # noqa: B023
    warp.sync()


def count(order: Order, shift: int, source: Pairs, counts: Tensor, length: int) -> None:
    (row, tile), found = this_tile(counts), shared(i32, DIGITS)

    def add(indices: Any, digits: Any) -> None:
        for digit in tuple(digits):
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

    def pair_at(index: int) -> tuple[Any, Any]:
        return source.keys[index], None if held.values is None else source.value(index)

    def hold(position: int, pair: Any) -> None:
        held.keys[position] = pair[0]
        if held.values is not None:
            held.values[position] = pair[1]

    def move(indices: Any, digits: Any) -> None:
        pairs = tuple([pair_at(index) for index in indices])
        for position, pair in zip(tuple([_take_next(ends, digit) for digit in digits]), pairs, strict=True):
            hold(position, pair)

    def move_run(index: int, count: int, digit: Any) -> None:
        position = i64(ends[digit])
        for k in warp.range(count):
            hold(position + k, pair_at(index + k))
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


def sort_in_cache(order: Order, source: Pairs, target: Pairs) -> None:
    """Each block sorts a whole row by its digits. It moves only ranks and their places, and then fetches the pairs."""
    source, target = source.row(block_idx.x), target.row(block_idx.x)
    length, key_type = len(source.keys), source.keys.dtype
    ranks, places = shared(key_type, (2, length)), shared(u16, (2, length))
    counts, side = shared(i32, (key_type.itemsize, DIGITS)), 0
    least, most, is_lost = ~key_type(0), key_type(0), False
    for index in warp.range(length):
        ranks[0, index] = rank = order.of(key := source.keys[index])
        places[0, index], least, most = index, min(least, rank), max(most, rank)
        is_lost |= order.bits_of(rank) != key
    for index in warp.range(counts.size):
        counts.ptr[index] = 0
    limits, has_places = shared(key_type, 2), target.values is not None or warp.ballot(is_lost) != 0
    limits[0], limits[1] = warp.min(least), warp.max(most)  # What is read from one address is known to be uniform.
    warp.sync()
    least, span = limits[0], limits[1] - limits[0]  # Small integers of both signs then need few digits.
    for index in warp.range(length):
        ranks[0, index] -= least

    def tally(indices: Any) -> None:
        for rank in tuple([ranks[0, index] for index in indices]):
            for number in unroll(range(len(counts))):
                if number < 4 or span >> 32 != 0:
                    counts[number, u8(rank >> number * DIGIT_BITS)] += 1

    def move(indices: Any) -> None:
        held = tuple([ranks[side, index] for index in indices])
        positions = tuple([_take_next(ends, u8(rank >> shift)) for rank in held])
        if has_places:
            for position, place in zip(positions, tuple([places[side, index] for index in indices]), strict=True):
                places[1 - side, position] = place
        for position, rank in zip(positions, held, strict=True):
            ranks[1 - side, position] = rank

    warp.sync()
    _in_batches(length, tally)
    for number in unroll(range(len(counts)), by=1):
        ends, shift = counts[number], number * DIGIT_BITS & key_type.bits - 1
        warp.sync()
        if span >> shift != 0 and ends[0] < length:  # Or else all have one digit.
            warp.sync()
            if thread_idx.x == 0:
                total = i32(0)
                for digit in unroll(range(DIGITS), by=4):
                    ends[digit], total = total, total + ends[digit]
            _in_batches(length, move)
            side = 1 - side
    warp.sync()
    for index in warp.range(length):
        if has_places:
            target.keys[index] = source.keys[place := places[side, index]]
            if target.values is not None:
                target.values[index] = source.value(place)
        else:
            target.keys[index] = order.bits_of(ranks[side, index] + least)


def sort_side_by_side(order: Order, source: Pairs, target: Pairs) -> None:
    """Each lane sorts a row by Batcher's merge exchange. All take the same steps, so each step is whole vectors."""
    (outer, inner, length), lane, first = source.keys.shape, thread_idx.x, block_idx.x * WARP_SIZE
    key_type = source.keys.dtype
    wide = i64 if key_type.bits == 64 else i32  # AVX2 compares only signed numbers.
    ranked, positions = shared(wide, (length, WARP_SIZE)), shared(u16, (length, WARP_SIZE))
    keys, is_lost = row_of(source.keys, min(first + lane, outer * inner - 1)), False
    for index in unroll(range(length), by=1):
        rank = order.of(key := keys[index])
        ranked[index, lane], positions[index, lane] = wide(rank) ^ wide.min, index
        is_lost |= order.bits_of(rank) != key
    has_positions = target.values is not None or warp.ballot(is_lost) != 0  # Or else equal ranks are equal keys.

    def exchange(low: int, high: int) -> None:
        a, b = (ranked[low, lane], positions[low, lane]), (ranked[high, lane], positions[high, lane])
        is_wrong = (a[0] > b[0]) | ((a[0] == b[0]) & (a[1] > b[1]))
        ranked[low, lane], positions[low, lane] = select(is_wrong, b, a)
        ranked[high, lane], positions[high, lane] = select(is_wrong, a, b)

    def exchange_ranks(low: int, high: int) -> None:
        a, b = ranked[low, lane], ranked[high, lane]
        ranked[low, lane], ranked[high, lane] = min(a, b), max(a, b)

    if has_positions:
        _each_comparison(length, exchange)
    else:
        _each_comparison(length, exchange_ranks)
    warp.sync()

    def write(own: Any, start: Any, step: int) -> None:
        given, result = source.row(first + own), target.row(first + own)
        for base in unroll(range(0, length, step), by=1):
            if (place := base + start) < length:
                if has_positions:
                    result.keys[place] = given.keys[position := positions[place, own]]
                    if result.values is not None:
                        result.values[place] = given.value(position)
                else:
                    result.keys[place] = order.bits_of(key_type(ranked[place, own] ^ wide.min))

    if length >= _LEAST_FOR_RUNS:
        for own in unroll(range(min(outer * inner - first, WARP_SIZE)), by=1):
            write(own, lane, WARP_SIZE)
    elif first + lane < outer * inner:
        write(lane, 0, 1)


def _each_comparison(length: int, exchange: Any) -> None:
    """Depth first, so that short merges are done while their keys are in the nearest cache."""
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
