"""A thread's share of the indices of a shape, for `scope.range((rows, columns))`."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from gridwork.core.layout.symbolic import is_static
from gridwork.core.target import WARP_SIZE
from gridwork.frontend.registry import in_cpython
from gridwork.lang.threads.indices import thread_rank
from gridwork.lib.scopes.marks import share_indices


@in_cpython
def is_shape(start: Any, stop: Any) -> bool:
    """Whether the bounds of a `range` are tuples, which must then be of one length."""
    ranks = [len(bound) if isinstance(bound, tuple | list) else None for bound in (start, stop) if bound is not None]
    if len(set(ranks)) > 1:
        raise TypeError("`start` and `stop` must be two numbers, or two tuples of one length. Write `(1, 1), (m, n)`.")
    return bool(ranks) and ranks[0] is not None


def axes_of(start: Any, stop: Any) -> list[range]:
    if stop is None:
        return [range(end) for end in start]
    return [range(first, end) for first, end in zip(start, stop, strict=True)]


def count_of(axes: list[range]) -> int:
    return math.prod([len(axis) for axis in axes])


def _unravel(place: int, axes: list[range]) -> tuple[int, ...]:
    if len(axes) < 2:
        return tuple([axis.start + place for axis in axes])
    outer, inner = divmod(place, max(len(axes[-1]), 1))
    return (*_unravel(outer, axes[:-1]), axes[-1].start + inner)


@in_cpython
def _has_long_rows(axes: list[Any]) -> bool:
    return len(axes) > 1 and not (is_static(axes[-1].start, axes[-1].stop) and len(axes[-1]) < WARP_SIZE // 4)


class Indices:
    """The indices whose places in row-major order are in `share`. With `is_stretch`, a warp's are all neighbours."""

    def __init__(self, axes: list[range], share: range, is_stretch: bool, scope: Any, by: Any) -> None:
        self._scope, self._by = scope, by
        self._axes, self._share, self._by_rows = axes, share, is_stretch and _has_long_rows(axes)

    def __iter__(self) -> Iterator[tuple[int, ...]]:
        axes, share = self._axes, self._share
        if not self._by_rows:
            for place in share:
                yield share_indices(self._scope, self._by, _unravel(place, axes), axes, 1)
            return
        # On the CPU a warp keeps to one row at a time, so that it divides once for the row and its moves are vectors.
        lane, width = thread_rank() % WARP_SIZE, max(len(axes[-1]), 1)
        begin, end = share.start - lane, share.stop
        # Each `min` with `most` changes nothing, but shows the launch how brief a small one is.
        most, top = (count_of(axes) // max(self._scope.size, 1) + 1) * WARP_SIZE, begin // width
        for row in range(top, min((end + width - 1) // width, top + most // width + 2)):
            outer, first = _unravel(row, axes[:-1]), axes[-1].start
            low, high = max(begin - row * width, 0), min(end - row * width, width)
            for column in range(first + low + lane, min(first + high, first + low + most), share.step):
                yield share_indices(self._scope, self._by, (*outer, column), axes, 2)
