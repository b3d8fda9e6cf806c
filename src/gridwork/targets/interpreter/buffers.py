"""A kernel's arguments and allocations, and the bytes behind them."""

from __future__ import annotations

import functools
import math
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from gridwork.ir.nodes import GLOBAL, Op, TensorNote, Value
from gridwork.targets.interpreter.cfg import ControlFlowGraph, element_type
from gridwork.targets.interpreter.lanes import Batch, Triple
from gridwork.targets.interpreter.shadow import Shadow

if TYPE_CHECKING:
    from gridwork.targets.interpreter.launch import Host

_ALIGNMENT = 16
_WIDEST_ACCESS = 8
_ALLOCATION_BITS = 48  # Allocations have made-up addresses, apart from each other and above any argument's.


class Backing:
    """Bytes, and what is known of them. Arguments that overlap share one, so races are found whatever the names."""

    def __init__(self, data: np.ndarray, initialised: np.ndarray | None, shadow: Shadow | None) -> None:
        self.data = data
        self.initialised = initialised  # 255 for each byte that has been written; None if all have.
        self.shadow = shadow  # None where there can be no race.
        self.was_read = False
        self.arriving: np.ndarray | None = None  # For each word, the stamp of the `cp_async` that is writing it, or 0.


class Window(NamedTuple):
    """A buffer's storage as elements of one type."""

    elements: np.ndarray
    words: np.ndarray  # The same, as unsigned integers.
    initialised: np.ndarray | None
    skip: int  # The bytes of the storage before the first of these.
    first: int  # The one that the pointer points to.
    low: int  # The indices that stay inside the buffer.
    high: int
    is_unwatched: bool  # Whether a read has nothing to check.


class View(NamedTuple):
    """A variable's elements, or a whole buffer's."""

    note: TensorNote
    shape: list[Any]
    strides: list[Any]
    start: int = 0  # In bytes from the pointer.

    def index_of(self, byte: int) -> tuple[int, ...] | None:
        """The element that holds the byte this far from the pointer."""
        if not self.note.has_own_axes or None in (*self.shape, *self.strides) or 0 in self.shape:
            return None
        lowest = sum(min((n - 1) * step, 0) for n, step in zip(self.shape, self.strides, strict=True))
        rest, index = (byte - self.start) // self.note.dtype.itemsize - lowest, [0] * len(self.shape)
        for axis in sorted(range(len(index)), key=lambda axis: -abs(self.strides[axis])):
            if (stride := self.strides[axis]) and rest >= 0:
                steps = min(rest // abs(stride), self.shape[axis] - 1)
                rest -= steps * abs(stride)
                index[axis] = steps if stride > 0 else self.shape[axis] - 1 - steps
        return None if rest else tuple(index)


@dataclass(eq=False)
class Buffer:
    """What a pointer points to. Shared memory has a copy for each block of a batch, and local for each lane."""

    pointer: Value
    name: str  # A variable's, or "" if none is known.
    whole: View
    views: Callable[[], list[View]]
    size: int  # In bytes, from `lowest`.
    lowest: int = 0  # Below 0 if a stride is negative.
    address: int = 0
    offset: int = 0  # Of the pointer, in `backing`.
    backing: Any = None
    _windows: dict[Op, Window] = field(default_factory=dict)

    @property
    def space(self) -> str:
        return self.pointer.type.space

    @property
    def itemsize(self) -> int:
        return self.whole.note.dtype.itemsize

    @property
    def pitch(self) -> int:
        """The bytes from one copy to the next."""
        return -(-self.size // _ALIGNMENT) * _ALIGNMENT

    def renew(self, cfg: ControlFlowGraph, batch: Batch) -> None:
        if self.space in ("shared", "local"):
            size = self.pitch * (batch.blocks if self.space == "shared" else batch.size)
            shadow = Shadow(size, _granule(cfg, [self]), is_shared=True) if self.space == "shared" else None
            self.backing = Backing(np.zeros(size, np.uint8), np.zeros(size, np.uint8), shadow)
            self._windows = {}

    def window(self, access: Op) -> Window:
        if access not in self._windows:
            backing, dtype = self.backing, element_type(access).dtype
            first, skip = divmod(self.offset, size := dtype.itemsize)
            part = slice(skip, skip + max(len(backing.data) - skip, 0) // size * size)
            words = backing.data[part].view(f"u{size}")
            flags = None if backing.initialised is None else backing.initialised[part].view(words.dtype)
            bounds = -(-self.lowest // size), (self.lowest + self.size) // size
            is_unwatched = flags is None and backing.shadow is None
            self._windows[access] = Window(words.view(dtype), words, flags, skip, first, *bounds, is_unwatched)
        return self._windows[access]


def make(cfg: ControlFlowGraph, host: Host, values: Sequence[Any], grid: Triple, block: Triple) -> list[Buffer]:
    function = cfg.function

    def view_of(note: TensorNote) -> View:
        layout = note.shape, note.strides, [note.start]
        shape, strides, start = ([part and part.evaluate(values, grid, block) for part in parts] for parts in layout)
        return View(note, shape, strides, start[0] or 0)

    def describe(pointer: Value, size: int = 0) -> Buffer:
        whole, variables = view_of(function.tensors[pointer]), function.variables.get(pointer, [])
        views = functools.cache(lambda: list(map(view_of, variables)))
        own = (note.name for note in variables if note[1:-1] == whole.note[1:-1])
        name = next(own, "") if pointer.op else whole.note.name.strip("`")
        return Buffer(pointer, name, whole, views, size)

    arguments, written = [], set()
    for index, pointer in enumerate(function.body.params):
        if pointer.type is GLOBAL:
            arguments.append(buffer := describe(pointer))
            buffer.address = values[index]
            if 0 not in buffer.whole.shape:
                reaches = [
                    (n - 1) * step * buffer.itemsize
                    for n, step in zip(buffer.whole.shape, buffer.whole.strides, strict=True)
                ]
                buffer.lowest = sum(min(reach, 0) for reach in reaches)
                buffer.size = sum(map(abs, reaches)) + buffer.itemsize
            if index in host.plan.written:
                written.add(buffer)
    for overlapping in _overlapping(arguments):
        _attach(cfg, host, overlapping, is_written=not written.isdisjoint(overlapping))

    allocations = []
    for op in cfg.allocations:
        if op.name in ("shared", "workspace"):
            extents = (cfg.slicer.expression(extent) for extent in op.operands)
            size = op.attrs["itemsize"] * math.prod(part.evaluate(values, grid, block) for part in extents if part)
        else:
            size = op.attrs["size"] if op.name == "local" else len(op.attrs["data"])
        allocations.append(buffer := describe(op.result, size))
        buffer.address = len(allocations) << _ALLOCATION_BITS
        if op.name == "table":
            buffer.backing = Backing(np.frombuffer(op.attrs["data"], np.uint8), None, None)
        elif op.name == "workspace":
            initialised = None if op.attrs["zeroed"] else np.zeros(size, np.uint8)
            shadow = Shadow(size, _granule(cfg, [buffer]), is_shared=False)
            buffer.backing = Backing(np.zeros(size, np.uint8), initialised, shadow)
    return arguments + allocations


def _overlapping(arguments: list[Buffer]) -> list[list[Buffer]]:
    groups: list[list[Buffer]] = []
    reach = -1
    for buffer in sorted(arguments, key=lambda buffer: buffer.address + buffer.lowest):
        start = buffer.address + buffer.lowest
        if start >= reach:
            groups.append([])
        groups[-1].append(buffer)
        reach = max(reach, start + buffer.size)
    return groups


def _attach(cfg: ControlFlowGraph, host: Host, arguments: list[Buffer], is_written: bool) -> None:
    start = min(buffer.address + buffer.lowest for buffer in arguments)
    size = max(buffer.address + buffer.lowest + buffer.size for buffer in arguments) - start
    for buffer in arguments:
        buffer.offset = buffer.address - start
    data = _bytes_at(start, size) if size else np.empty(0, np.uint8)
    shadow = Shadow(size, _granule(cfg, arguments), is_shared=False) if is_written else None
    backing = Backing(data, host.initialised(start, size), shadow)
    for buffer in arguments:
        buffer.backing = backing


def _bytes_at(address: int, size: int) -> np.ndarray:
    interface = {"version": 3, "data": (address, False), "shape": (size,), "typestr": "|u1"}
    return np.asarray(types.SimpleNamespace(__array_interface__=interface))


def _granule(cfg: ControlFlowGraph, sharing: list[Buffer]) -> int:
    """The most bytes that every access covers either wholly or not at all."""
    sizes = [size for buffer in sharing for size in cfg.access_sizes.get(buffer.pointer, ())]
    return math.gcd(_WIDEST_ACCESS, *sizes, *(buffer.offset for buffer in sharing))
