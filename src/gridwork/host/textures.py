"""`gw.Texture`: read-only texels that kernels sample with filtering."""

from __future__ import annotations

from typing import Any, NoReturn

import numpy as np

from gridwork.core.dtypes import f32
from gridwork.core.errors import LaunchError
from gridwork.core.layout.layout import Layout
from gridwork.core.tensor.tensor import Tensor
from gridwork.frontend import registry
from gridwork.host.context import DeviceContext, context_of
from gridwork.jit.bundles import Bundle, Bundled
from gridwork.jit.launch import placement
from gridwork.lib.textures import REPEATING, Sampler
from gridwork.ops.builtin.copy import transfers
from gridwork.runtime.cuda.queues import CudaQueue
from gridwork.runtime.cuda.textures import TextureObject

_FILTERS, _ADDRESSES = ("linear", "nearest"), ("clamp", "border", *REPEATING)
_LARGEST = {1: (131072,), 2: (65536, 131072), 3: (16384,) * 3}  # The hardware's limits, which hold on every device.


class Texture(Bundled):
    """A copy of an array of 1 to 3 dimensions, as `f32`. In a kernel, `sample(x, y)` reads it at a place in texels.

    `x` runs along the last axis, and centres are at `+0.5`. `filter` is "linear" or "nearest". `address` says what is
    outside: "clamp", "border" (zero), "wrap" or "mirror". With `channels`, the last axis holds 1, 2 or 4 channels.
    """

    __module__ = "gridwork"

    def __init__(
        self,
        array: Any,
        filter: str = "linear",
        address: str = "clamp",
        ctx: DeviceContext | None = None,
        channels: bool = False,
    ) -> None:
        source = transfers.from_host_data(array)
        _check(source, filter, address, ctx, channels)
        on_device = None if source._storage.on_host else source._storage.queue
        self.ctx = ctx or context_of(on_device or placement.ambient_queue())
        self.shape, self.filter, self.address = source.shape, filter, address
        self._options = filter, address, range(source.shape[-1] if channels else 0)

        source, queue = source if channels else source[..., None], self.ctx._queue
        if isinstance(queue, CudaQueue):
            texels = transfers.to_numpy(source).astype(np.float32, copy=False)
            hardware = TextureObject(queue.gpu, texels, filter, address, normalised=address in REPEATING)
            # A launch needs a tensor to tell it the device and the shape, and to keep the hardware's object alive.
            anchor = self.ctx.zeros(source.shape[-1], f32)
            anchor._storage.owner, anchor._storage.freed_in_order = (anchor._storage.owner, hardware), False
            self._texels = anchor._view(Layout(source.shape, (*[0] * (source.ndim - 1), 1)))
            self._handle = np.uint64(hardware.handle)
        else:
            self._texels, self._handle = self.ctx.tensor(source, f32), np.uint64(0)

    def _bundle(self) -> Bundle:
        return Bundle(_rebuild, (self._texels, self._handle, *self._options))

    def sample(self, *coordinates: Any) -> NoReturn:
        """In a kernel, the filtered value at these coordinates."""
        raise LaunchError("A texture is sampled inside a kernel. Pass it as an argument.")

    def __repr__(self) -> str:
        return f"Texture(shape={self.shape}, filter={self.filter!r}, address={self.address!r}, ctx={self.ctx})"


def _rebuild(texels: Tensor, handle: Any, filter: str, address: str, channels: range) -> Sampler:
    return Sampler(texels, handle, filter, address, len(channels))


def _check(source: Tensor, filter: Any, address: Any, ctx: Any, channels: bool) -> None:
    for name, value, choices in (("filter", filter, _FILTERS), ("address", address, _ADDRESSES)):
        if value not in choices:
            raise LaunchError(f"A texture's `{name}` is one of {', '.join(map(repr, choices))}, not {value!r}.")
    if ctx is not None and not isinstance(ctx, DeviceContext):
        raise LaunchError(f"A texture's `ctx` is a gw.DeviceContext, not {ctx!r}.")
    if source.dtype.kind not in "biuf":
        raise LaunchError(f"A texture holds real numbers, not {source.dtype}.")
    if channels and source.shape[-1:] not in ((1,), (2,), (4,)):
        raise LaunchError(f"With `channels=True` the last axis has 1, 2 or 4 items, but the shape is {source.shape}.")
    extents = source.shape[:-1] if channels else source.shape
    if len(extents) not in _LARGEST:
        raise LaunchError(f"A texture has 1 to 3 dimensions besides its channels, but the shape is {source.shape}.")
    limits = _LARGEST[len(extents)]
    if not all(1 <= extent <= limit for extent, limit in zip(extents, limits, strict=True)):
        raise LaunchError(f"A texture's extents run from 1 to {limits}, but these are {extents}.")


def _refuse_capture(texture: Texture) -> NoReturn:
    raise TypeError("A kernel cannot capture a texture, which belongs to one device. Pass it as an argument.")


registry.captures[Texture] = _refuse_capture
