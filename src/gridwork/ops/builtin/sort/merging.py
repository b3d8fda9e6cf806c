"""On a GPU, a short row is sorted in shared memory, and a middling one is merged from such runs. See `kernels.py`."""

from typing import Any

from gridwork.core.dtypes import i32, u16, u32, u64
from gridwork.core.layout.symbolic import ceildiv
from gridwork.core.tensor.annotations import CompiledIn
from gridwork.core.tensor.tensor import Tensor
from gridwork.lang.numbers.conversion import select
from gridwork.lang.python.ranges import unroll
from gridwork.lang.tensors.allocation import shared
from gridwork.lang.threads.indices import block_dim, block_idx, thread_idx
from gridwork.lib.scopes import barrier
from gridwork.ops.builtin.sort.kernels import Order, Pairs

TILE, MOST_WAY_BITS = 2048, 3
_HELD_BITS = 3  # A thread takes this many of the network's steps at once, in registers.
_HELD = 1 << _HELD_BITS
THREADS = TILE // _HELD


def sort_short(order: Order, source: Pairs, target: Pairs, bits: int, runs: Any) -> None:
    """Sort by a bitonic network. A tile holds several rows, each padded to `2**bits`.

    Unless `runs` is None, a row is that many tiles, and each is sorted by itself.
    """
    (outer, inner, length), size, me = source.keys.shape, 1 << bits, i32(thread_idx.x)
    own_row, run = (None, 0) if runs is None else divmod(block_idx.x, max(runs, 1))

    def locate(slot: int) -> tuple[Any, Any]:
        return ((block_idx.x * TILE + slot) >> bits, slot & size - 1) if runs is None else (own_row, run * TILE + slot)

    def rank_at(slot: int) -> Any:
        row, index = locate(slot)
        return u64(order.of(source.row(row).keys[index])) if row < outer * inner and index < length else ~u64(0)

    # An entry is a rank and then a position, so that no two are equal. They share a word if they fit.
    is_wide, slots = source.keys.dtype.bits == 64, tuple([me + turn * THREADS for turn in range(_HELD)])
    parts = tuple([shared(dtype, _padded(TILE)) for dtype in ((u64, u16) if is_wide else (u64,))])
    for slot, rank in zip(slots, tuple([rank_at(slot) for slot in slots]), strict=True):
        _put(parts, slot, (rank, u16(slot & size - 1)) if is_wide else (rank << 32 | u64(slot & size - 1),))
    for level in range(bits):
        for gap in range(level, -1, -_HELD_BITS):
            barrier()
            _take_steps(parts, me, i32(gap), i32((2 << level) & size - 1))
    barrier()
    for slot in unroll(range(me, TILE, THREADS), by=2):
        row, index = locate(slot)
        if row < outer * inner and index < length:
            given, position = source.row(row), run * TILE + i32(u32(parts[-1][_padded(slot)]))
            target.row(row).keys[index] = given.keys[position]
            if target.values is not None:
                target.row(row).values[index] = given.value(position)


def _padded(slot: Any) -> Any:
    """So that threads which each take neighbours do not meet in a bank."""
    return slot + (slot >> 4)


def _put(parts: tuple[Tensor, ...], slot: Any, entry: tuple[Any, ...]) -> None:
    for part, number in zip(parts, entry, strict=True):
        part[_padded(slot)] = number


def _take_steps(parts: tuple[Tensor, ...], me: Any, top: Any, falling: Any) -> None:
    """The steps whose gaps are `2**top` and the next smaller. Entries fall where their slots have the bit `falling`."""
    low = max(top - (_HELD_BITS - 1), 0) & 15
    first = me >> low << low + _HELD_BITS | me & (i32(1) << low) - 1
    slots = tuple([first | i32(k) << low for k in range(_HELD)])
    entries = [tuple([part[_padded(slot)] for part in parts]) for slot in slots]
    for bit in unroll(range(_HELD_BITS - 1, -1, -1)):
        for k in unroll([k for k in range(_HELD) if not k >> bit & 1]):
            a, b = entries[k], entries[k | 1 << bit]
            is_above = a[0] > b[0] if len(a) == 1 else (a[0] > b[0]) | ((a[0] == b[0]) & (a[1] > b[1]))
            swaps = (is_above != (slots[k] & falling != 0)) & (bit <= top)
            entries[k], entries[k | 1 << bit] = select(swaps, b, a), select(swaps, a, b)
    for slot, entry in zip(slots, tuple(entries), strict=True):
        _put(parts, slot, entry)


def merge(order: Order, source: Pairs, target: Pairs, bits: int, ways: CompiledIn) -> None:
    """Merge each `ways` sorted runs of `2**bits` keys. A thread bisects all the others at once for its key's place."""
    length, size = source.keys.shape[2], i32(1) << i32(bits)
    row, tile = divmod(block_idx.x, max(ceildiv(length, block_dim.x), 1))
    source, target, index = source.row(row), target.row(row), i32(tile * block_dim.x + thread_idx.x)
    if index < length:
        key, own, last = source.keys[index], index & -size, i32(length - 1)
        rank, starts = order.of(key), tuple([own ^ way * size for way in range(1, ways)])

        def after_those_before(start: Any, place: Any, step: Any) -> Any:
            probe, end = place + step - 1, min(start + size - 1, last)
            other = order.of(source.keys[min(probe, end)])
            return select(((other < rank) | ((other == rank) & (start < own))) & (probe <= end), place + step, place)

        places, step = starts, size
        while step > 0:
            places = tuple([after_those_before(*pair, step) for pair in zip(starts, places, strict=True)])
            step >>= 1
        place = (index & -(size * ways)) + index - own + sum(places) - sum(starts)
        target.keys[place] = key
        if target.values is not None:
            target.values[place] = source.values[index]
