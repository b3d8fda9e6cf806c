"""An undo log for memory: it copies elements before they are first written, and can put them back."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from gridwork.core.dtypes import find_dtype
from gridwork.core.layout.layout import Layout
from gridwork.core.tensor.tensor import Tensor
from gridwork.ops.builtin.copy import transfers
from gridwork.runtime import recording
from gridwork.runtime.storage import address_of, as_ndarray, byte_span

Array = Tensor | np.ndarray  # NumPy has types and alignments that a tensor cannot.


class Span(NamedTuple):
    device: str | None  # None for the host's memory.
    start: int
    end: int

    def overlaps(self, other: Span) -> bool:
        return self.device == other.device and self.start < other.end and other.start < self.end

    def contains(self, other: Span) -> bool:
        return self.device == other.device and self.start <= other.start and other.end <= self.end


def span_of(array: Array) -> Span:
    if isinstance(array, np.ndarray):
        return Span(None, *np.lib.array_utils.byte_bounds(array))
    storage = array._storage
    return Span(None if storage.on_host else storage.queue.device.id, *byte_span(_strided(array)))


def is_writable(array: Array) -> bool:
    return bool(array.size) and (array.flags.writeable if isinstance(array, np.ndarray) else array._storage.writable)


class _Entry:
    """Some elements, and a copy of them."""

    def __init__(self, array: Array, is_written: bool) -> None:
        self._array, self.span, self.is_written = array, span_of(array), is_written
        self.is_dense = array.flags.forc if isinstance(array, np.ndarray) else transfers.is_dense(_strided(array))
        self.lasts = True  # Whether the copy has the elements as they were before any trial.
        bits = self._bits()
        if isinstance(bits, Tensor):
            self._copy: Any = transfers.allocate(bits._storage.queue.for_work(), bits.dtype, bits.shape)
            transfers.copy(self._copy, bits)
        else:
            self._copy = bits.copy(order="K")

    def _bits(self) -> Any:
        """The elements as unsigned integers, so that each NaN is kept. Autograd hears nothing of this view."""
        array = self._array
        if isinstance(array, Tensor):
            array = transfers.detached(_strided(array))  # Made each time, since PyTorch may move its memory.
            if not array._storage.on_host:
                shape = tuple(n if stride else 1 for n, stride in zip(array.shape, array.strides, strict=True))
                array = array._view(Layout._trusted(shape, array.strides))
                unsigned = array.dtype.kind in "biuf" and find_dtype(f"u{8 * array.dtype.itemsize}")
                return array.view(unsigned) if unsigned else array
            if array._storage.queue is not None:
                array._storage.queue.finish()
            array = as_ndarray(array, only_to_read=True)
        size = array.itemsize
        return (
            array if array.dtype.hasobject else np.asarray(array).view(f"{'u' if size in (1, 2, 4, 8) else 'V'}{size}")
        )

    def has_changed(self) -> bool:
        bits = self._bits()
        if isinstance(bits, np.ndarray):
            return bits.dtype.hasobject or not np.array_equal(bits, self._copy)
        if bits.dtype.kind == "u":
            return bool((bits != self._copy).any().item())
        return bits.numpy().tobytes() != self._copy.numpy().tobytes()

    def put_back(self) -> None:
        bits = self._bits()
        transfers.copy(bits, self._copy) if isinstance(bits, Tensor) else np.copyto(bits, self._copy)


class Journal:
    """While it is the thread's journal, launches and ops call `save` before they write."""

    def __init__(self, known: Iterable[Array]) -> None:
        """`known` are the arrays that outlive a trial. The copies of their elements serve every trial."""
        self._known = [span_of(array) for array in known]
        self._entries: dict[Any, _Entry] = {}  # In the order of their making.
        self._new: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.writes = 0  # How many it has heard of.

    def ignore(self, owner: Any) -> None:
        """Note memory that the trial has allocated, and so has nothing to go back to."""
        self._new[id(owner)] = owner

    def guard(self, array: Array) -> None:
        """Copy an array that may be written with no warning."""
        if (key := _key_of(array)) not in self._entries:
            with recording.journaled_by(None):
                self._entries[key] = _Entry(array, is_written=False)

    def save(self, array: Array) -> None:
        self.writes += 1
        if not is_writable(array) or (isinstance(array, Tensor) and id(array._storage.owner) in self._new):
            return
        if entry := self._entries.get(key := _key_of(array)):
            entry.is_written = True
            return
        span = span_of(array)
        earlier = [entry for entry in self._entries.values() if entry.span.overlaps(span)]
        for entry in earlier:  # This copy may have what they have undone, so they are put back after it.
            entry.is_written = True
        if not any(entry.is_dense and entry.span.contains(span) for entry in earlier):
            with recording.journaled_by(None), recording.planned_by(None):
                entry = _Entry(array, is_written=True)
            entry.lasts = any(known.contains(span) for known in self._known) and all(item.lasts for item in earlier)
            self._entries[key] = entry

    def find_changes(self) -> None:
        """Look for writes to the guarded arrays."""
        for entry in self._entries.values():
            entry.is_written = entry.is_written or entry.has_changed()

    @property
    def written(self) -> list[Span]:
        return [entry.span for entry in self._entries.values() if entry.is_written]

    def undo(self) -> None:
        """If it is interrupted, it can be done again."""
        for entry in reversed(self._entries.values()):
            if entry.is_written:
                entry.put_back()
        self._entries = {key: entry for key, entry in self._entries.items() if entry.lasts}
        self._new.clear()


def _strided(tensor: Any) -> Tensor:
    return tensor._span() if tensor._parts else tensor


def _key_of(array: Array) -> Any:
    """Equal for two views of the same elements."""
    if isinstance(array, np.ndarray):
        return None, array.ctypes.data, array.itemsize, array.shape, array.strides
    tensor, size = _strided(array), array.dtype.itemsize
    strides = tuple(stride * size for stride in tensor.strides)
    return span_of(tensor).device, address_of(tensor), size, tensor.shape, strides
