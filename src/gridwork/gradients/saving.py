"""Keeps the values that the backward pass needs. They are copied only if they are about to be overwritten."""

from __future__ import annotations

import dataclasses
import weakref
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from gridwork.core.dtypes import u8
from gridwork.core.layout.layout import Layout
from gridwork.core.tensor.tensor import Tensor
from gridwork.host.context import context_of
from gridwork.ops.builtin.copy import transfers
from gridwork.runtime import arrays
from gridwork.runtime.pool import Allocation
from gridwork.runtime.storage import as_ndarray, byte_span
from gridwork.runtime.torch_storage import TorchStorage

_ALIGNMENT = 256  # A copy is aligned as its original is, so that the same code serves it.


def is_own(tensor: Tensor) -> bool:
    """Whether only gridwork can read and write it."""
    owner = tensor._storage.owner
    return isinstance(owner, Allocation) and not owner.is_lent


def strided(tensor: Tensor) -> Tensor:
    return tensor._span() if tensor._parts else tensor  # type: ignore[attr-defined]


def bytes_under(tensors: Sequence[Tensor]) -> Tensor:
    """From the first byte of tensors that overlap to the last."""
    starts, ends = zip(*(byte_span(strided(tensor)) for tensor in tensors), strict=True)
    memory = tensors[0]._storage.snapshot()
    layout = Layout._trusted((max(max(ends) - min(starts), 0),), (1,))
    return Tensor._make(memory, u8, layout, min(starts) - memory.address)


def copy_of(original: Tensor) -> Tensor:
    """Of bytes."""
    memory, size = original._storage, original.size + _ALIGNMENT
    if memory.queue is None:
        room = arrays.view_of(np.empty(size, np.uint8))
    else:
        room = context_of(memory.queue.for_work()).empty(size, u8)
    first = (byte_span(original)[0] - room._storage.address) % _ALIGNMENT
    copy = Tensor._make(room._storage, u8, original.layout, room._offset + first)
    copy[:] = original
    return copy


def moved(tensors: Sequence[Tensor], old: Tensor, new: Tensor) -> list[Tensor]:
    """The same views of other bytes."""
    shift = byte_span(new)[0] - byte_span(old)[0]
    return [
        Tensor._make(
            dataclasses.replace(new._storage, address=x._storage.address + shift, checked=x._storage.checked),
            x.dtype,
            x.layout,
            x._offset,
        )
        for x in tensors
    ]


class Saved:
    """Strided tensors as they are now. If there are several, they overlap, and go on doing so."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.tensors, self.bytes = list(tensors), bytes_under(tensors)

    def move_to(self, copy: Tensor) -> None:
        self.tensors, self.bytes = moved(self.tensors, self.bytes, copy), copy

    def scratch(self) -> list[Tensor]:
        """Copies that may be written."""
        return moved(self.tensors, self.bytes, copy_of(self.bytes))


class Keeper:
    def __init__(self) -> None:
        self._waiting: dict[int, list[weakref.ref[Saved]]] = defaultdict(list)  # Not yet copied, by owner.
        self._of_others: dict[Any, tuple[Any, Tensor]] = {}  # The last copy of some bytes, and their version.

    def save(self, *tensors: Tensor) -> Saved:
        saved, memory = Saved(tensors), tensors[0]._storage
        if all(map(is_own, tensors)):
            self._waiting[id(memory.owner)].append(weakref.ref(saved))
        elif not memory.is_constant and saved.bytes.size:
            saved.move_to(self._copy_of_foreign(memory, saved.bytes))
        return saved

    def _copy_of_foreign(self, memory: Any, original: Tensor) -> Tensor:
        """Its library may write to it unseen, so it is copied at once; but only once while it stays the same."""
        key, version = (memory.on_host or memory.queue.device, byte_span(original)), None
        if type(memory) is TorchStorage and not memory.owner.is_inference():
            version = memory.owner, memory.owner._version
        old, copy = self._of_others.get(key, (None, None))
        if copy is not None and memory.on_host:
            transfers.wait_for(original)
            is_same = copy._storage.on_host and np.array_equal(as_ndarray(original, True), as_ndarray(copy, True))
        else:
            is_same = bool(old and version and old[0] is version[0] and old[1] == version[1])
        if copy is None or not is_same:
            self._of_others[key] = version, (copy := copy_of(original))
        return copy

    def before_write(self, tensor: Tensor) -> None:
        if id(tensor._storage.owner) in self._waiting:
            self._copy(id(tensor._storage.owner), byte_span(strided(tensor)))

    def copy_all(self) -> None:
        """The caller is about to get control, and may write to anything."""
        for owner in list(self._waiting):
            self._copy(owner, (0, 1 << 64))

    def _copy(self, owner: int, written: tuple[int, int]) -> None:
        copies: dict[tuple[int, int], Tensor] = {}
        for reference in self._waiting.pop(owner):
            if (saved := reference()) is None:
                continue
            span = byte_span(saved.bytes)
            if span[0] < written[1] and written[0] < span[1]:
                copies[span] = copies[span] if span in copies else copy_of(saved.bytes)
                saved.move_to(copies[span])
            else:
                self._waiting[owner].append(reference)
