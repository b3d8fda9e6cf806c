"""The memory behind a tensor on the host's side."""

from __future__ import annotations

import dataclasses
import functools
import types
from typing import Any

import numpy as np

from gridwork.core.errors import also_builtin
from gridwork.core.layout.layout import Layout
from gridwork.core.tensor.storage import Complaint, Storage
from gridwork.core.tensor.tensor import Tensor
from gridwork.runtime.check import note_written
from gridwork.runtime.device import Queue


@dataclasses.dataclass(slots=True, weakref_slot=True, eq=False)
class DeviceStorage(Storage):
    is_on_a_device = True

    address: int
    owner: Any  # Keeps the memory alive.
    queue: Queue | None  # None for a host array, which no queue orders.
    on_host: bool
    writable: bool = True
    checked: bool = True
    is_constant: bool = False
    freed_in_order: bool = True  # Whether its owner frees it only after the work on `queue`.
    is_loan: bool = False  # Lent through DLPack, so that its owner's stream is unknown, and `queue` only stands in.
    resize_lock: Any = None  # NumPy never resizes an array that has a weak reference, even with `refcheck=False`.
    recorder: Any = None  # With `node`, the step of a graph that has yet to give it an address.
    node: Any = None
    slot: Any = None  # While a plan is being made, where that will find the address.

    def check(self, tensor: Tensor, indices: list[tuple[Any, Any, int]]) -> Storage:
        for index, extent, axis in indices:
            if not 0 <= index < extent:
                written = index - extent if index < 0 else index
                raise also_builtin(
                    IndexError, f"Index {written} is out of bounds for axis {axis} of shape {tensor.shape}."
                )
        return self

    def require(self, condition: Any, message: str | Complaint) -> Storage:
        if not condition:
            raise also_builtin(ValueError, str(message))
        return self

    def clone(self) -> DeviceStorage:
        return dataclasses.replace(self)

    def unchecked(self) -> DeviceStorage:
        storage = self.clone()
        storage.checked = False
        return storage

    def access(self, writes: bool) -> None:
        """Tell the owner of work that is about to be queued. It may refuse."""

    def snapshot(self) -> DeviceStorage:
        """The same bytes with their address and queue as they are now, and with an owner that hears of nothing."""
        return self

    def fix_address(self) -> None:
        """Keep the owner from moving the bytes, since their address is being given to another library."""


def address_of(tensor: Tensor) -> int:
    return tensor._storage.address + tensor._offset * tensor.dtype.itemsize


def byte_span(tensor: Tensor) -> tuple[int, int]:
    """The first byte that a tensor's elements take, and the one after the last."""
    return span_from(address_of(tensor), tensor.layout, tensor.dtype.itemsize)


def span_from(start: int, layout: Layout, itemsize: int) -> tuple[int, int]:
    low, high = _offset_span(layout.shape, layout.strides, layout._swizzles)
    return start + low * itemsize, start + high * itemsize


@functools.lru_cache(maxsize=1024)  # A gradient's tape asks dozens of times for each launch.
def _offset_span(*parts: Any) -> tuple[int, int]:
    layout = Layout._trusted(*parts)
    return layout._lowest_offset(), layout.cosize


def as_ndarray(tensor: Tensor, only_to_read: bool = False) -> np.ndarray:
    """A NumPy view, which may be read only if the memory is on the host."""
    if not only_to_read:
        note_written(tensor)
    size = tensor.dtype.itemsize
    interface = {
        "version": 3,
        "data": (address_of(tensor) or 64, not tensor._storage.writable),  # An empty array may have no address.
        "shape": tensor.shape,
        "strides": tuple(stride * size for stride in tensor.strides),
        "typestr": f"|V{size}",
    }
    return np.asarray(types.SimpleNamespace(__array_interface__=interface, owner=tensor._storage)).view(
        tensor.dtype.dtype
    )
