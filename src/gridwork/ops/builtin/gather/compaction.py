"""Lists the places where a mask is true, or the elements at those places."""

from __future__ import annotations

from typing import Any

import gridwork.ops as ops
from gridwork.core.dtypes import i32, i64
from gridwork.core.layout.layout import POINT
from gridwork.core.layout.symbolic import ceildiv
from gridwork.core.target import WARP_SIZE
from gridwork.core.tensor.tensor import Tensor
from gridwork.lang.math.integers import ctz, popcount
from gridwork.lang.python.ranges import unroll
from gridwork.lang.threads.indices import block_idx
from gridwork.lib.scopes import warp
from gridwork.ops.builtin.copy import transfers
from gridwork.ops.builtin.elementwise import arithmetic
from gridwork.ops.builtin.elementwise.indexed import for_each_index
from gridwork.ops.builtin.rows import partition
from gridwork.runtime import recording

_LEAST_CPU_PIECE, _MOST_CPU_PIECES = 1 << 15, 256


def _keep(index: int, place: int, values: Tensor | None, inner_shape: Any, outs: Any) -> None:
    for out, extent in zip(outs[:0:-1], inner_shape[::-1], strict=True):
        index, out[place] = divmod(index, extent)
    outs[0][place] = index if values is None else values[index]


@for_each_index
def _compact(index: int, mask: Tensor, counts: Tensor, *kept: Any) -> None:
    """`counts` is the mask's running sum."""
    if mask[index]:
        _keep(index, counts[index] - 1, *kept)


def _each_word(mask: Tensor, length: int, state: Any, step: Any) -> Any:
    """`state = step(state, start, bits)` for each 32 elements of this block's piece."""
    start, end = block_idx.x * length, min((block_idx.x + 1) * length, len(mask))
    for base in unroll(range(start, end, WARP_SIZE), by=1):
        state = step(state, base, warp.ballot(base + warp.rank < end and mask[base + warp.rank]))
    return state


@partition.unchecked
def _count_pieces(mask: Tensor, length: int, counts: Tensor) -> None:
    counts[block_idx.x] = _each_word(mask, length, i64(0), lambda count, _, bits: count + i64(popcount(bits)))


@partition.unchecked
def _compact_pieces(mask: Tensor, length: int, counts: Tensor, *kept: Any) -> None:
    """For a CPU, which would take longer to write and read a running sum."""

    def keep_each(place: int, start: int, bits: Any) -> int:
        while bits:
            _keep(start + i64(ctz(bits)), place, *kept)
            place, bits = place + 1, bits & bits - 1
        return place

    first = i64(0)
    for piece in range(block_idx.x):
        first += counts[piece]
    _each_word(mask, length, first, keep_each)


class Compaction:
    """For a mask's elements in row-major order. Making one waits, to learn how many are true."""

    def __init__(self, mask: Tensor) -> None:
        self._mask = mask = ops.ravel(mask)
        self._size, self._piece = mask.shape[0], 0
        if self._size > 2 * _LEAST_CPU_PIECE and partition.is_cpu(queue := arithmetic.queue_for([mask])):
            self._piece = max(_LEAST_CPU_PIECE, ceildiv(self._size, _MOST_CPU_PIECES))
            self._counts = transfers.allocate(queue, i64, (ceildiv(self._size, self._piece),))
            _count_pieces[len(self._counts), WARP_SIZE](mask, self._piece, self._counts)
            self.count = int(transfers.to_numpy(self._counts).sum())
        else:
            self._counts = ops.cumsum(mask, dtype=i32 if self._size <= i32.max else i64)
            self.count = self._size and transfers.to_numpy(self._counts._view(POINT, None, self._size - 1)).item()

    def places(self, shape: tuple[int, ...] = (1,)) -> tuple[Tensor, ...]:
        """The coordinates of each, in a shape whose first extent does not matter."""
        return self._fill(None, shape[1:], [i64] * len(shape))

    def pick(self, values: Tensor) -> Tensor:
        """From a vector that is as long as the mask."""
        if recording.recorder():  # A gradient needs the places.
            return ops.take(values, self.places()[0])
        return self._fill(values, (), [values.dtype])[0]

    def _fill(self, values: Tensor | None, inner_shape: Any, dtypes: list[Any]) -> tuple[Tensor, ...]:
        queue = self._counts._storage.queue
        outs = tuple([transfers.allocate(queue, dtype, (self.count,)) for dtype in dtypes])
        if self.count and self._piece:
            _compact_pieces[len(self._counts), WARP_SIZE](
                self._mask, self._piece, self._counts, values, inner_shape, outs
            )
        elif self.count:
            _compact(queue, self._size, self._mask, self._counts, values, inner_shape, outs)
        return outs
