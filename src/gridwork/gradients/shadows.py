"""The gradients of the host's tensors. An allocation has one shadow, so views that overlap share their gradients."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gridwork import ops
from gridwork.core.dtypes import DType, f32
from gridwork.core.layout.layout import Layout
from gridwork.core.layout.symbolic import ceildiv
from gridwork.core.target import AUTO, Options
from gridwork.core.tensor.tensor import Tensor
from gridwork.host.context import DeviceContext
from gridwork.jit.kernel import Kernel
from gridwork.lang.threads import atomics
from gridwork.lib.autodiff.emitting import gradient_type
from gridwork.lib.autodiff.shadows import scale_for
from gridwork.lib.operands import coordinates
from gridwork.lib.scopes import grid
from gridwork.runtime.storage import span_from

next_serial = itertools.count().__next__


@dataclass(eq=False)
class Buffer:
    """What is known of an allocation. It does not keep the memory alive."""

    ctx: DeviceContext
    types: frozenset[DType]  # Of the real numbers in it.
    size: int = 0  # In bytes, as far as any view has reached.
    serial: int = field(default_factory=next_serial)

    @property
    def scale(self) -> int:
        return scale_for([dtype for dtype in self.types if dtype.is_float])


class View(NamedTuple):
    """Where a tensor's elements are in a buffer."""

    buffer: Buffer
    dtype: DType
    layout: Layout
    start: int  # In bytes.

    @property
    def span(self) -> tuple[int, int]:
        return span_from(self.start, self.layout, self.dtype.itemsize)

    @property
    def words(self) -> slice:
        """Its part of the shadow, which is a tensor of `f32`."""
        low, high = (end * self.buffer.scale for end in self.span)
        return slice(low // f32.itemsize, ceildiv(max(high, low), f32.itemsize))


class Shadows:
    """Those of one backward pass. A buffer that has none has a gradient of zero."""

    def __init__(self) -> None:
        self.by_buffer: dict[Buffer, Tensor] = {}

    def __contains__(self, view: View) -> bool:
        return view.buffer in self.by_buffer

    def whole(self, buffer: Buffer) -> Tensor:
        if buffer not in self.by_buffer:
            self.by_buffer[buffer] = buffer.ctx.zeros(ceildiv(buffer.size * buffer.scale, f32.itemsize), f32)
        return self.by_buffer[buffer]

    def of(self, view: View) -> Tensor:
        """The gradient of a view of numbers, in at least 32 bits."""
        whole, dtype, scale = self.whole(view.buffer), gradient_type(view.dtype), view.buffer.scale
        factor = view.dtype.itemsize * scale // dtype.itemsize
        layout = Layout._trusted(view.layout.shape, tuple(stride * factor for stride in view.layout.strides))
        return Tensor._make(whole._storage, dtype, layout, view.start * scale // dtype.itemsize)

    def add(self, view: View, gradient: Tensor, is_spare: bool = False) -> None:
        """`gradient` has the shape that the view was broadcast to. If it `is_spare`, it may become the shadow."""
        shape, buffer, dtype = view.layout.shape, view.buffer, gradient_type(view.dtype)
        if not gradient.size:
            return
        gradient = gradient.real if gradient.dtype.is_complex and not dtype.is_complex else gradient
        extra = gradient.ndim - len(shape)
        repeats = [axis for axis, step in enumerate(view.layout.strides) if shape[axis] == 1 or not step]
        if axes := tuple(axis for axis in (*range(extra), *(extra + x for x in repeats)) if gradient.shape[axis] > 1):
            gradient, is_spare = ops.sum(gradient, axes, keepdims=True), True
        gradient = gradient[(*[0] * extra, ...)] if extra else gradient
        if gradient.ctx.device is not buffer.ctx.device:
            gradient, is_spare = gradient.to(buffer.ctx), True
        is_whole = view.span == (0, buffer.size) and view.dtype.itemsize * buffer.scale == dtype.itemsize
        is_alike = gradient.dtype is dtype and gradient.layout == view.layout and view.layout._is_dense()
        if is_spare and is_whole and is_alike and view not in self and not gradient._offset:
            self.by_buffer[buffer] = Tensor._make(gradient._storage, f32, Layout.row_major(view.words.stop), 0)
            return
        target = self.of(view)[(*(slice(1 if axis in repeats else None) for axis in range(len(shape))), ...)]
        if overlaps_itself(target.layout):
            _add_atomically[AUTO, 256, buffer.ctx](target, gradient)
        else:
            ops.add(target, gradient, out=target)


def overlaps_itself(layout: Layout) -> bool:
    reach = 0
    for step, extent in sorted((abs(step), n) for step, n in zip(layout.strides, layout.shape, strict=True) if n > 1):
        if step <= reach:
            return True
        reach += step * (extent - 1)
    return False


def _add_each(target: Any, gradient: Any) -> None:
    for number in grid.range(target.size):
        index = coordinates(number, target.shape)
        atomics.add(target, index, gradient[index])


_add_atomically = Kernel(_add_each, Options(checked=False))
