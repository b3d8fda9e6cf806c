"""Moves a step's points between memory and a GPU's block, with neighbouring threads on neighbours in memory."""

from typing import Any

from gridwork.core.dtypes import i32
from gridwork.core.tensor.tensor import Tensor
from gridwork.lang.numbers.conversion import select
from gridwork.lang.python.ranges import unroll
from gridwork.lang.threads.indices import thread_idx
from gridwork.ops.builtin.fft.butterflies import Ends, twiddle
from gridwork.ops.builtin.fft.steps import Step, butterfly_of, get, put, share_across, slot_of

_LOADS_TOGETHER = 8


def _share(step: Step, is_across: bool) -> tuple[Any, Any, Any]:
    """As `share_across`; or with neighbouring threads on neighbouring points."""
    lane, first, stride = share_across(step)
    own, rank = divmod(i32(thread_idx.x), stride)
    return select(is_across, lane, own), select(is_across, first, rank), stride


def read(step: Step, ends: Ends, x: Tensor, parts: Tensor, dtype: Any) -> None:
    """The last block's spare lanes read the last row again."""
    (lane, first, stride), real = _share(step, step.reads_across), parts.dtype
    (outer, inner, j, k), turn = butterfly_of(step, lane), 1 / real(step.done * step.length)
    row = x[min(outer, len(x) - 1), inner]
    for base in unroll(range(first, step.length, stride * _LOADS_TOGETHER), by=1):
        points = tuple([i32(base) + r * stride for r in range(_LOADS_TOGETHER)])
        values = tuple([ends.load(row, j + point * step.spread, dtype) for point in points])
        if step.done > 1:
            values = tuple([value * twiddle(real(k) * real(points[r]) * turn) for r, value in enumerate(values)])
        for point, value in zip(points, values, strict=True):
            if point < step.length:
                put(parts, slot_of(step, point, lane), value)


def write(step: Step, ends: Ends, out: Tensor, parts: Tensor) -> None:
    lane, first, stride = _share(step, step.writes_across)
    outer, inner, j, k = butterfly_of(step, lane)
    if outer < len(out):
        row, start = out[outer, inner], (j - k) * step.length + k
        for point in unroll(range(first, step.length, stride), by=4):
            slot = slot_of(step, i32(point), lane)
            ends.store(row, start + point * step.done, get(parts, slot))
