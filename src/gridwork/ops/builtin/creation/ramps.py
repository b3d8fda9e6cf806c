"""Evenly spaced numbers."""

from __future__ import annotations

from typing import Any, cast

from gridwork.core.dtypes import DType, f64, i64
from gridwork.core.tensor.tensor import Tensor
from gridwork.lang.numbers.conversion import rounded, select
from gridwork.ops.builtin.copy import transfers
from gridwork.ops.builtin.elementwise.indexed import for_each_index
from gridwork.runtime.device import Queue


@for_each_index
def _ramp(index: int, out: Tensor, start: Any, step: Any, last: Any) -> None:
    value = start + rounded(type(step)(index) * step)
    out[index] = value if last is None else select(index == len(out) - 1, last, value)


def ramp(
    queue: Queue, dtype: DType, count: int, start: Any = 0, step: Any = 1, working: DType = i64, last: Any = None
) -> Tensor:
    """`start + i * step` for each `i` below `count`, computed in the type `working`. With `last`, it ends on that."""
    out, convert = transfers.allocate(queue, dtype, (count,)), cast(Any, working)
    if working is f64 or (working is i64 and abs(start) + abs(step) <= i64.max):  # No cast can overflow.
        convert = working.dtype.type
    _ramp(queue, count, out, convert(start), convert(step), None if last is None else convert(last))
    return out
