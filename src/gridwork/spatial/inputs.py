"""Brings the caller's arrays to the device, and reports what kernels find wrong with them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import gridwork as gw
from gridwork.core.dtypes import DType
from gridwork.core.errors import also_builtin
from gridwork.host.context import context_of
from gridwork.ops.builtin.copy.transfers import from_host_data
from gridwork.ops.builtin.elementwise.arithmetic import queue_for

THREADS = 256
MOST_ROWS = 2**31 - 2  # Indices are stored in 32 bits.
_NONE = 2**31 - 1

kernel = gw.kernel(checked=False)  # For building, whose indices are in bounds whatever the input holds.


def rows_of(name: str, data: Any, widths: tuple[int, ...]) -> gw.Tensor:
    """A view of an array of real numbers, whose shape must be `(n, width)`."""
    tensor = from_host_data(data)
    if tensor.shape == (0,):
        tensor = tensor.reshape(0, widths[-1])
    if tensor.ndim != 2 or tensor.shape[1] not in widths:
        wanted = " or ".join(f"(n, {width})" for width in widths)
        raise also_builtin(ValueError, f"`{name}` must have the shape {wanted}, not {tensor.shape}.")
    if tensor.dtype.kind not in "fiu":
        raise also_builtin(TypeError, f"`{name}` must hold real numbers, not {tensor.dtype}.")
    if len(tensor) > MOST_ROWS:
        raise also_builtin(ValueError, f"`{name}` has {len(tensor):,} rows, and the limit is {MOST_ROWS:,}.")
    return tensor


def context_for(*tensors: gw.Tensor) -> gw.DeviceContext:
    """Where a launch on these would run."""
    return context_of(queue_for(list(tensors)))


def float_for(ctx: gw.DeviceContext, *tensors: gw.Tensor) -> DType:
    """The float type that holds these coordinates."""
    is_wide = any(tensor.dtype.bits > (32 if tensor.dtype.is_float else 16) for tensor in tensors)
    return gw.f64 if is_wide and "f64" in ctx.device.features else gw.f32


def on_device(ctx: gw.DeviceContext, tensor: gw.Tensor, dtype: DType) -> gw.Tensor:
    return tensor if tensor.dtype is dtype and tensor._storage.queue is ctx._queue else ctx.tensor(tensor, dtype)


def not_finite(name: str, rows: gw.Tensor) -> Callable[[int], Exception]:
    advice = "Coordinates must be finite, with no NaN."
    return lambda row: also_builtin(ValueError, f"`{name}[{row}]` is {listed(rows[row])}. {advice}")


def listed(row: gw.Tensor) -> str:
    return f"({', '.join(map(str, row.numpy()))})"


class Findings:
    """The first row at which kernels found each of some things. One wait tells the host of them all.

    Each of `errors` makes the exception for one slot. One more slot, the last, is for news that is no error.
    """

    def __init__(self, ctx: gw.DeviceContext, *errors: Callable[[int], Exception]) -> None:
        self.slots, self._errors = ctx.full(len(errors) + 1, _NONE, gw.i32), errors

    def check(self) -> bool:
        """Raise the first error that was found. Otherwise say whether there is news, and forget it."""
        *rows, news = self.slots.numpy().tolist()
        for error, row in zip(self._errors, rows, strict=True):
            if row != _NONE:
                raise error(row)
        if news != _NONE:
            self.slots.fill(_NONE)
        return news != _NONE


def note(slots: gw.Tensor, slot: int, row: int) -> None:
    """In a kernel, record a finding."""
    if row < gw.atomic.load(slots, slot):  # Or a million threads could queue for one word.
        gw.atomic.min(slots, slot, row)
