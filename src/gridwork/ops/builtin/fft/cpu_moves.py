"""Moves a step's points between memory and a CPU's block, where each lane has a butterfly.

Gathers and scatters would take most of the time. So neighbouring butterflies are moved as runs where they are
neighbours in memory, and each one's points a line at a time where those are.
"""

from typing import Any

from gridwork.core.dtypes import i32, u32
from gridwork.core.target import CPU_LINE_BYTES, WARP_SIZE
from gridwork.core.tensor.tensor import Tensor
from gridwork.lang.math.integers import mulhi
from gridwork.lang.python.ranges import unroll
from gridwork.lang.tensors.access import read_all, write_all
from gridwork.lang.threads.indices import block_idx, thread_idx
from gridwork.lib.matmul.sources import vector_at
from gridwork.ops.builtin.fft.butterflies import Ends, twiddle
from gridwork.ops.builtin.fft.steps import Step, butterfly_of, get, put, reciprocal_of, slot_of

_SHORTEST_RUN, _MOST_TOGETHER = 6, 8
_TWIDDLES_TOGETHER = 4


def read(step: Step, ends: Ends, x: Tensor, parts: Tensor, dtype: Any) -> None:
    """The last block's spare lanes read the last row again, or nothing."""
    me, (_, columns, n), (_, across, along) = thread_idx.x, x.shape, x.strides
    outer, inner, j, k = butterfly_of(step, me)
    row, together, first = x[min(outer, len(x) - 1), inner], _together(x), 0
    is_along_inner = step.is_columns or step.spread == 1
    if (across == 1 and columns >= _SHORTEST_RUN) if is_along_inner else (along == 1 and step.spread >= _SHORTEST_RUN):
        _read_in_runs(step, ends, x, parts, dtype, is_along_inner)
        first = step.length
    elif step.spread == along == 1 and n >= together:
        for base in unroll(range(0, n, together), by=1):
            start = min(base, n - together)
            for r, value in enumerate(read_all(vector_at(row, start, together))):
                put(parts, slot_of(start + r, me), ends.prepared(start + r, value, dtype))
        first = n
    for point in unroll(range(first, step.length), by=1):
        put(parts, slot_of(point, me), ends.load(row, j + point * step.spread, dtype))
    if step.done > 1:
        _twiddle(step, parts, parts.dtype(k))


def _together(x: Tensor) -> int:
    return min(CPU_LINE_BYTES // x.dtype.itemsize, _MOST_TOGETHER)


def _read_in_runs(step: Step, ends: Ends, x: Tensor, parts: Tensor, dtype: Any, is_along_inner: Any) -> None:
    me, (_, columns, n), (between, across, along), lane = thread_idx.x, x.shape, x.strides, 0

    def take(start: Any, index: Any, slot: Any, count: Any) -> None:
        if me < count:
            value = vector_at(x, start, WARP_SIZE)[me] if index < n else x.dtype(0)
            put(parts, slot, ends.prepared(index, value, dtype))

    while lane < WARP_SIZE:
        outer, inner, j, _ = butterfly_of(step, lane)
        count = min(columns - inner if is_along_inner else step.spread - j, WARP_SIZE - lane)
        first, gap = min(outer, len(x) - 1) * between + inner * across + j * along, step.spread * along
        for point in unroll(range(step.length), by=1):
            index, slot, start = j + point * step.spread, slot_of(point, lane + me), first + point * gap
            if is_along_inner:
                take(start, index, slot, count)
            else:
                take(start, index + me, slot, count)
        lane += count


def _twiddle(step: Step, parts: Tensor, k: Any) -> None:
    real = parts.dtype
    turn = 1 / real(step.done * step.length)
    nearby = tuple([twiddle(k * r * turn) for r in range(1, _TWIDDLES_TOGETHER)])
    for base in unroll(range(0, step.length, _TWIDDLES_TOGETHER), by=1):
        factor = twiddle(k * real(base) * turn)
        for r, own in enumerate((factor, *[factor * near for near in nearby])):
            if base + r < step.length:
                slot = slot_of(base + r, thread_idx.x)
                put(parts, slot, get(parts, slot) * own)


def write(step: Step, ends: Ends, out: Tensor, parts: Tensor) -> None:
    """`out` is dense."""
    if step.writes_across:
        _write_in_runs(step, ends, out, parts)
    else:
        _write_one_run(step, ends, out, parts)


def _write_in_runs(step: Step, ends: Ends, out: Tensor, parts: Tensor) -> None:
    me, (_, columns, n), (between, across, along), lane = thread_idx.x, out.shape, out.strides, 0

    def give(start: Any, index: Any, slot: Any, count: Any) -> None:
        if me < count and (ends.after is None or index < n):
            vector_at(out, start, WARP_SIZE)[me] = ends.finished(index, get(parts, slot))

    while lane < WARP_SIZE:
        outer, inner, j, k = butterfly_of(step, lane)
        if outer >= len(out):
            break
        count = min(columns - inner if step.is_columns else step.done - k, WARP_SIZE - lane)
        lowest = (j - k) * step.length + k
        first, gap = outer * between + inner * across + lowest * along, step.done * along
        for point in unroll(range(step.length), by=1):
            index, slot, start = lowest + point * step.done, slot_of(point, lane + me), first + point * gap
            if step.is_columns:
                give(start, index, slot, count)
            else:
                give(start, index + me, slot, count)
        lane += count


def _write_one_run(step: Step, ends: Ends, out: Tensor, parts: Tensor) -> None:
    """For a first step along rows, where each butterfly's points follow the last one's."""
    length = i32(min(step.length, out.shape[2]))
    first, reciprocal = block_idx.x * WARP_SIZE * length, reciprocal_of(length)
    count, together, me = min(out.size - first, WARP_SIZE * length), _together(out), thread_idx.x
    if length >= together:
        for base in unroll(range(0, length, together), by=1):
            start = min(base, length - together)
            values = [ends.finished(start + r, get(parts, slot_of(start + r, me))) for r in range(together)]
            if me * length < count:
                write_all(vector_at(out, first + me * length + start, together), values)
        return
    for base in unroll(range(0, count, WARP_SIZE), by=1):
        if (number := base + me) < count:
            lane = i32(mulhi(u32(number) << 1, reciprocal))
            slot = slot_of(point := i32(number) - lane * length, lane)
            vector_at(out, first, count)[number] = ends.finished(point, get(parts, slot))
