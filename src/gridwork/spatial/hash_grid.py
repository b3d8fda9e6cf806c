"""A hash grid: points in the order of their cells' buckets, by a counting sort.

A row of cells along x takes neighbouring buckets, from a start that is a hash of the row. So a query reads one run of
memory for each row, and the table's size depends only on how many points there are, never on where they lie.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
import numbers
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

import gridwork as gw
from gridwork.core.dtypes import DType
from gridwork.core.errors import also_builtin
from gridwork.spatial import inputs
from gridwork.spatial.points import as_points, epsilon, floats_in, is_finite, packed, word_for

_RECORD = 4  # Words: a point's coordinates, then its index.
_FARTHEST = 2.0**60  # All that lies past this cell is in it.
_MOST_BUCKETS = 2**30
# 2**32 over the plastic number, and over its square. Their multiples spread any block of rows evenly round the table.
_ROW_STEPS = (3242174889, 2447445413)


class _Axis(NamedTuple):
    """How one coordinate is cut into cells. The last two fields are None if it is not periodic."""

    scale: Any  # Cells for each unit of length.
    period: Any
    cells: Any

    def wrapped(self, x: Any) -> Any:
        return x if self.period is None or 0 <= x < self.period else x % self.period

    def gap(self, a: Any, b: Any) -> Any:
        return a - b if self.period is None else min(abs(a - b), self.period - abs(a - b))

    def _floor(self, x: Any) -> Any:
        return min(max(np.floor(self.scale.dtype(x) * self.scale), -_FARTHEST), _FARTHEST)

    def cell(self, x: Any) -> Any:
        """The cell of a wrapped coordinate, as a float. It never falls as `x` rises, however it is rounded."""
        return (
            self._floor(x) if self.period is None else min(np.floor(x * self.scale), self.scale.dtype(self.cells - 1))
        )

    def window(self, x: Any, radius: Any) -> tuple[Any, Any]:
        """The first cell within reach, and how many there are."""
        reach = radius + 4 * epsilon(self.scale.dtype) * (radius if self.period is None else radius + self.period)
        first = gw.i64(self._floor(x - reach))
        count = gw.i64(self._floor(x + reach)) - first + 1
        if self.period is None:
            return first, count
        return (0, self.cells) if count >= self.cells else (first + self.cells if first < 0 else first, count)

    def folded(self, cell: Any) -> Any:
        """A cell of a window, which may have run past the period's end."""
        return cell if self.period is None or cell < self.cells else cell - self.cells


def _bucket(cells: Any, buckets: Any) -> Any:
    row = gw.u32(0)
    for cell, step in zip(cells[1:], _ROW_STEPS, strict=False):
        row += gw.u32(cell) * gw.u32(step)
    return gw.i64((gw.mulhi(row, gw.u32(buckets)) + gw.u32(cells[0])) & gw.u32(buckets - 1))


def _placed(axes: tuple[_Axis, ...], point: gw.Tensor, buckets: Any) -> tuple[list[Any], Any]:
    wrapped = [axis.wrapped(point[k]) for k, axis in enumerate(axes)]
    return wrapped, _bucket([gw.i64(axis.cell(x)) for axis, x in zip(axes, wrapped, strict=True)], buckets)


@inputs.kernel
def _count(axes: Any, points: gw.Tensor, counts: gw.Tensor, ranks: gw.Tensor, findings: gw.Tensor) -> None:
    for i in gw.grid.range(len(points)):
        point, bucket = _placed(axes, points[i], len(counts) - 1)
        if not is_finite(point):
            inputs.note(findings, 0, i)
        ranks[i] = gw.atomic.add(counts, bucket, 1)


@inputs.kernel
def _scatter(axes: Any, points: gw.Tensor, starts: gw.Tensor, ranks: gw.Tensor, records: gw.Tensor) -> None:
    for i in gw.grid.range(len(points)):
        point, bucket = _placed(axes, points[i], len(starts) - 1)
        records.reshape(-1, _RECORD)[starts[bucket] + ranks[i]] = packed(point, i, _RECORD)


@dataclasses.dataclass(init=False, repr=False, eq=False)
class HashGrid:
    """A copy of `(n, 3)` or `(n, 2)` points, sorted into cells, for finding those near a place.

    Queries are quickest when `cell_size` is about their radius. `period` is the side of a periodic box: one number, or
    one for each axis, with `math.inf` for an axis that is not periodic.
    """

    _axes: Any
    _starts: gw.Tensor  # Where each bucket's records start, and where the last one's end.
    _records: gw.Tensor

    def __init__(self, points: Any, cell_size: float, period: float | Sequence[float] | None = None) -> None:
        points = inputs.rows_of("points", points, (2, 3))
        self._cell_size, self._periods = _length("cell_size", cell_size), _periods(period, points.shape[1])
        self._build(inputs.context_for(points), points)

    def rebuild(self, points: Any) -> None:
        """Replace the points, with any number of them. After an error, the grid is as it was."""
        self._build(self._starts.ctx, inputs.rows_of("points", points, (len(self._axes),)))

    def _build(self, ctx: gw.DeviceContext, points: gw.Tensor) -> None:
        n, real = len(points), inputs.float_for(ctx, points)
        buckets = min(1 << (2 * n).bit_length(), _MOST_BUCKETS)
        axes = tuple(_axis(real, self._cell_size, period, buckets) for period in self._periods)
        points = inputs.on_device(ctx, points, real)
        findings = inputs.Findings(ctx, inputs.not_finite("points", points))
        counts, ranks = ctx.zeros(buckets + 1, gw.i32), ctx.empty(n, gw.i32)
        _count[gw.AUTO, inputs.THREADS, ctx](axes, points, counts, ranks, findings.slots)
        starts, records = gw.ops.cumsum(counts, dtype=gw.i32, exclusive=True), ctx.empty(n * _RECORD, word_for(real))
        _scatter[gw.AUTO, inputs.THREADS, ctx](axes, points, starts, ranks, records)
        findings.check()
        self._axes, self._starts, self._records = axes, starts, records

    def __len__(self) -> int:
        return len(self._records) // _RECORD

    def __repr__(self) -> str:
        return f"<HashGrid of {len(self):,} points on {self._starts.ctx.device.id}>"

    @property
    def order(self) -> gw.Tensor:
        """The points' indices, cell by cell. Threads that take their points in this order read the same memory."""
        return self._records.reshape(len(self), _RECORD)[:, _RECORD - 1]

    def near(self, p: Any, radius: float) -> Iterator[int]:
        """In a kernel, the index of each point that is at most `radius` from `p`, once, in no set order."""
        axes, real = self._axes, self._axes[0].scale.dtype
        (p,) = as_points(real, len(axes), p)
        return self._near([axis.wrapped(p[k]) for k, axis in enumerate(axes)], p.dtype(radius))

    def _near(self, centre: list[Any], radius: Any) -> Iterator[int]:
        axes, records = self._axes, self._records.reshape(-1, _RECORD).unchecked()
        if not (is_finite(centre) and radius >= 0):
            return
        for start, stop, row, takes_all in self._runs([axis.window(centre[k], radius) for k, axis in enumerate(axes)]):
            for place in range(start, stop):
                record = records[place].copy()
                point = floats_in(record[: len(axes)])
                gap = gw.array([axis.gap(point[k], centre[k]) for k, axis in enumerate(axes)])
                if gap @ gap <= radius * radius:
                    # Two rows of the window may share buckets, so a point counts only in its own.
                    is_own = gw.array([axes[k].cell(point[k]) == cell for k, cell in enumerate(row, 1)]).all()
                    if is_own | takes_all:
                        yield gw.i64(record[-1])

    def _runs(self, windows: list[tuple[Any, Any]]) -> Iterator[tuple[Any, Any, list[Any], Any]]:
        """Each run of records that a window of cells has, with its row. A vast window has one run, of them all."""
        (along, *across), real = self._axes, self._axes[0].scale.dtype
        starts, buckets = self._starts.unchecked(), len(self._starts) - 1
        (first, width), *others = windows
        takes_all = width > buckets or math.prod([real(count) for _, count in others]) > real(len(self))
        for unfolded in itertools.product(*[range(low, low + (1 if takes_all else count)) for low, count in others]):
            cells = [axis.folded(cell) for axis, cell in zip(across, unfolded, strict=True)]
            row = [real(cell) for cell in cells]
            # Far from the origin, floats skip some cells, which then hold nothing.
            is_row = takes_all or all(gw.i64(rounded) == cell for rounded, cell in zip(row, cells, strict=True))
            done = 0 if is_row else width
            while done < width:  # A run stops at the table's end, and at the period's.
                cell = along.folded(first + done)
                bucket = _bucket([cell, *cells], buckets)
                length = min(width - done, buckets - bucket, width if along.period is None else along.cells - cell)
                done += length
                if takes_all:
                    bucket, length, done = 0, buckets, width
                yield starts[bucket], starts[bucket + length], row, takes_all


def _length(name: str, value: Any, may_be_infinite: bool = False) -> float:
    if not isinstance(value, numbers.Real) and not (hasattr(value, "__float__") and np.ndim(value) == 0):
        raise also_builtin(TypeError, f"`{name}` must be a number, not {value!r}.")
    if not (0 < (length := float(value)) < math.inf or (may_be_infinite and length == math.inf)):
        raise also_builtin(ValueError, f"`{name}` must be a length above zero, not {value}.")
    return length


def _periods(period: Any, dims: int) -> list[float]:
    sides = [period] * dims if np.ndim(period) == 0 else list(period)
    if len(sides) != dims:
        raise also_builtin(ValueError, f"`period` must be one number, or {dims} of them, not {len(sides)}.")
    return [math.inf if side is None else _length("period", side, may_be_infinite=True) for side in sides]


def _axis(real: DType, cell_size: float, period: float, buckets: int) -> _Axis:
    limits = np.finfo(real.dtype)
    least, most = float(limits.tiny), float(limits.max)
    if period == math.inf:
        return _Axis(real.dtype.type(min(max(1 / cell_size, least), most)), None, None)
    if not least * 2**limits.nmant < period < most:
        raise also_builtin(ValueError, f"A `period` of {period} is out of range for points of {real}.")
    cells = max(int(min(period / cell_size, 2 ** (limits.nmant - 3))), 1)  # No cell is as thin as a rounding error.
    if cells > buckets:
        cells -= cells % buckets  # So that the cells on either side of the seam have different buckets.
    return _Axis(real.dtype.type(cells / period), real.dtype.type(period), cells)
