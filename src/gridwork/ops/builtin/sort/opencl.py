"""The sorts, with passes that need no ballot, and no block to wait for another."""

from typing import Any

from gridwork.core.dtypes import i32, u16, u32
from gridwork.core.tensor.annotations import CompiledIn
from gridwork.core.tensor.tensor import Tensor
from gridwork.lang.numbers.conversion import select
from gridwork.lang.python.ranges import unroll
from gridwork.lang.tensors.allocation import shared
from gridwork.lang.threads.indices import thread_idx
from gridwork.lib.scopes import barrier, block
from gridwork.ops.builtin import OPENCL
from gridwork.ops.builtin.rows import partition
from gridwork.ops.builtin.scan import opencl as scans
from gridwork.ops.builtin.sort import ops as sorting
from gridwork.ops.builtin.sort.kernels import DIGIT_BITS, DIGITS, THREADS, Order, Pairs, this_tile
from gridwork.ops.dispatch.declaring import implement

_HALF_BITS = DIGIT_BITS // 2
_HALVES = 1 << _HALF_BITS
_INDEX_BITS = 16


def _padded(position: int) -> Any:
    """An index in shared memory, padded so that threads that each go along their own stretch are in different banks."""
    return position + position // 32


@partition.unchecked
def _scatter(order: Order, shift: int, source: Pairs, target: Pairs, starts: Tensor, length: CompiledIn) -> None:
    """Scatter a tile by one digit. Only tags are sorted in shared memory: each is a digit, and its key's index."""
    row, tile = this_tile(starts)
    source, target, first = source.row(row), target.row(row), tile * length
    tags, count = shared(u32, _padded(length)), i32(min(len(source.keys) - first, length))
    slots = tuple([i32(k * THREADS + thread_idx.x) for k in range(length // THREADS)])
    keys = tuple([source.keys[first + min(slot, count - 1)] for slot in slots])
    for slot, key in zip(slots, keys, strict=True):
        # What is past the end has the last digit, and so stays past the end.
        tags[_padded(slot)] = select(slot < count, order.digit(key, shift), DIGITS - 1) << _INDEX_BITS | slot
    for low in unroll(range(_INDEX_BITS, _INDEX_BITS + DIGIT_BITS, _HALF_BITS), by=1):
        barrier()
        _sort_by_half(tags, len(slots), u32(low))
    barrier()

    shifts = shared(starts.dtype, DIGITS)
    for slot in unroll(range(thread_idx.x, length, THREADS), by=4):
        digit = tags[_padded(slot)] >> _INDEX_BITS
        if (slot == 0) | (tags[_padded(max(slot - 1, 0))] >> _INDEX_BITS != digit):
            shifts[digit] = starts[row, digit, tile] - slot
    barrier()
    for slot in unroll(range(thread_idx.x, count, THREADS), by=4):
        tag = tags[_padded(slot)]
        index, position = first + u16(tag), shifts[tag >> _INDEX_BITS] + slot
        target.keys[position] = source.keys[index]
        if target.values is not None:
            target.values[position] = source.value(index)


def _sort_by_half(tags: Tensor, each: int, low: Any) -> None:
    """A stable counting sort by four bits. Each thread has its own counters, for its own stretch of the tags."""
    me, counters = i32(thread_idx.x), shared(u16, 2 * _padded(_HALVES * THREADS // 2))

    def at(number: int) -> Any:
        return number + number // 64 * 2

    mine = tuple([tags[_padded(me * each + k)] for k in range(each)])
    for half in unroll(range(_HALVES)):
        counters[at(half * THREADS + me)] = 0
    positions, ranks = tuple([at(i32(tag >> low & _HALVES - 1) * THREADS + me) for tag in mine]), []
    for position in positions:
        ranks.append(counters[position])
        counters[position] = ranks[-1] + 1
    barrier()
    counts = tuple([i32(counters[at(me * _HALVES) + k]) for k in range(_HALVES)])
    start = block.scan(sum(counts), initial=i32(0))
    for k, count in enumerate(counts):
        counters[at(me * _HALVES) + k], start = start, start + count
    barrier()
    for tag, position, rank in zip(mine, positions, tuple(ranks), strict=True):
        tags[_padded(i32(counters[position] + rank))] = tag


_PASS = sorting.TOGETHER._replace(scatter=_scatter, scan_rows=scans.scan_rows)


@implement(sorting.sort, name=OPENCL, target="opencl")
def sort(a: Any, axis: int | None = -1, kind: str | None = None, *, stable: bool | None = None) -> Tensor:
    return sorting.sort_by(_PASS, "sort", a, axis, kind)


@implement(sorting.argsort, name=OPENCL, target="opencl")
def argsort(a: Any, axis: int | None = -1, kind: str | None = None, *, stable: bool | None = None) -> Tensor:
    return sorting.sort_by(_PASS, "argsort", a, axis, kind)


@implement(sorting.sort_pairs, name=OPENCL, target="opencl")
def sort_pairs(keys: Any, values: Any, bits: int | None = None) -> tuple[Tensor, Tensor]:
    return sorting.sort_pairs_by(_PASS, keys, values, bits)
