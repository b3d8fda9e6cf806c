"""Keeps a queue's dropped blocks of memory for its next allocations, which then need no driver and no new pages.

Work on one queue runs in order, so a block can be used again at once. Native launchers take blocks from here too.
"""

from __future__ import annotations

from typing import Any

LARGEST = 32 << 20  # A kernel on more than this takes longer than the driver does to allocate it.
_SMALLEST_BITS, _STEP_BITS = 9, 3
_BYTES_OF_ONE_SIZE, _FEWEST, _MOST = 16 << 20, 3, 256


class Allocation:
    """Memory that is given back when this is dropped."""

    __slots__ = ()
    address: int
    is_lent = False  # Whether another library has been given an array over it.


class Spares(list[Allocation]):
    """The dropped blocks of one size."""

    __slots__ = ("blocks", "most", "size")

    def __init__(self, size: int) -> None:
        self.size, self.most = size, min(max(_BYTES_OF_ONE_SIZE // size, _FEWEST), _MOST)
        # Those in use too. The garbage collector would free a block that only a dead lease held, as that gave it back.
        self.blocks: set[Allocation] = set()

    def release(self) -> None:
        while self:
            self.blocks.discard(self.pop())


class Lease(Allocation):
    """The use of a block, which goes back to `spares` afterwards unless another library has had it."""

    __slots__ = ("__weakref__", "address", "block", "is_lent", "spares")

    def __init__(self, block: Any, spares: Spares) -> None:
        self.address, self.block, self.is_lent, self.spares = block.address, block, False, spares

    def __del__(self) -> None:
        spares = self.spares
        if len(spares) < spares.most and not self.is_lent:
            spares.append(self.block)
        else:
            spares.blocks.discard(self.block)


def size_class(size: int) -> int:
    """Which of a pool's lists serves this size. Each doubling has four."""
    bits = max((max(size, 1) - 1).bit_length(), _SMALLEST_BITS)
    return (bits - _SMALLEST_BITS) * 4 + max(((size - 1) >> (bits - _STEP_BITS)) - 4, 0)


def new_pool() -> tuple[Spares, ...]:
    doublings = range(_SMALLEST_BITS, LARGEST.bit_length())
    return tuple(Spares(steps << (bits - _STEP_BITS)) for bits in doublings for steps in (5, 6, 7, 8))
