"""Lists the places where a mask is true, or the elements at those places."""

from __future__ import annotations

from typing import Any

import gridwork.ops as ops
from gridwork.core.dtypes import i32, i64
from gridwork.core.layout.layout import POINT
from gridwork.core.tensor.tensor import Tensor
from gridwork.ops.builtin.copy import transfers
from gridwork.ops.builtin.elementwise.indexed import for_each_index
from gridwork.runtime import recording


def _store_place(outs: Any, place: int, index: int, inner_shape: Any) -> None:
    for out, extent in zip(outs[:0:-1], inner_shape[::-1], strict=True):
        index, out[place] = divmod(index, extent)
    outs[0][place] = index


@for_each_index
def _compact(index: int, mask: Tensor, counts: Tensor, values: Tensor | None, inner_shape: Any, outs: Any) -> None:
    if mask[index]:
        if values is None:
            _store_place(outs, counts[index] - 1, index, inner_shape)
        else:
            outs[0][counts[index] - 1] = values[index]


class Compaction:
    """For a mask's elements in row-major order. Making one waits, to learn how many are true."""

    def __init__(self, mask: Tensor) -> None:
        self._mask = mask = ops.ravel(mask)
        self._size = size = mask.shape[0]
        self._counts = ops.cumsum(mask, dtype=i32 if size <= i32.max else i64)
        self.queue = self._counts._storage.queue
        self.count = transfers.to_numpy(self._counts._view(POINT, None, size - 1)).item() if size else 0

    def places(self, shape: tuple[int, ...] = (1,)) -> tuple[Tensor, ...]:
        """The coordinates of each, in a shape whose first extent does not matter."""
        return self._fill(None, shape[1:], [i64] * len(shape))

    def pick(self, values: Tensor) -> Tensor:
        """From a vector that is as long as the mask."""
        if recording.recorder():  # A gradient needs the places.
            return ops.take(values, self.places()[0])
        return self._fill(values, (), [values.dtype])[0]

    def _fill(self, values: Tensor | None, inner_shape: Any, dtypes: list[Any]) -> tuple[Tensor, ...]:
        outs = tuple([transfers.allocate(self.queue, dtype, (self.count,)) for dtype in dtypes])
        if self.count:
            _compact(self.queue, self._size, self._mask, self._counts, values, inner_shape, outs)
        return outs
