"""The one tensor type: memory and a layout, on the host and in kernels."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, ClassVar

import numpy as np

from gridwork.core.dtypes import DType
from gridwork.core.layout import views
from gridwork.core.layout.layout import POINT, Layout, leaves, spread
from gridwork.core.layout.symbolic import as_index, every, known, select, surely
from gridwork.core.structs import as_dtype
from gridwork.core.tensor.annotations import TensorType
from gridwork.core.tensor.methods import ArrayMethods, expect_row_major, has_array_index, planned_view
from gridwork.core.tensor.operators import TensorOperators
from gridwork.core.tensor.pointer import Pointer
from gridwork.core.tensor.storage import Complaint, Storage, Subscriptable

IN_CPYTHON = True  # Kernels have CPython run this module's code, and do not compile it.


def _view_of_each_part(method: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Let a view of strided memory also be taken of a tensor that is made of several such parts."""

    @functools.wraps(method)
    def view(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if not tensor._parts:
            return method(tensor, *args, **kwargs)
        return tensor._with_parts(tuple(view(part, *args, **kwargs) for part in tensor._parts))

    return view


class Tensor(TensorOperators, ArrayMethods, Subscriptable):
    """An array of any rank and layout. Indexing gives an element or a view; on the host, arrays as indices copy."""

    __slots__ = ("__weakref__", "_offset", "_storage", "dtype", "layout")
    __module__ = "gridwork"
    _adopt: ClassVar[Callable[[Any], Tensor]]  # Views another library's array. `gridwork/__init__.py` sets it.
    _parts: Any = ()  # See `zipped.py`.

    _storage: Any
    _offset: Any
    dtype: DType
    layout: Layout

    def __new__(cls, memory: Any, layout: Layout | None = None) -> Any:
        """View a tensor, a pointer or another library's array, with its own layout or with `layout`."""
        if layout is not None and not isinstance(layout, Layout):
            raise TypeError(f"A tensor's layout is a gw.Layout, not {type(layout).__name__}.")
        if isinstance(memory, Pointer):
            window, start = memory._window, memory._position
            return window._laid_out(layout or Layout.row_major(memory._remaining()), start)
        base = memory if isinstance(memory, Tensor) else Tensor._adopt(memory)
        if layout is None:
            return base._required(True, "")
        is_dense = not base._parts and base.layout._is_dense()
        return base._required(is_dense, "Only contiguous memory can take a new layout.")._laid_out(layout, 0)

    def _laid_out(self, layout: Layout, start: Any) -> Tensor:
        """These contiguous elements in a new layout, whose offset 0 is element `start`."""
        layout = layout._fitted(self.size - start)
        lowest = layout._lowest_offset()
        if layout._swizzles and surely(lowest < 0):
            raise ValueError(f"A swizzled layout cannot have negative offsets, as {layout} has.")
        bounds = [start + layout.cosize <= self.size, (0 if layout._swizzles else start) + lowest >= 0, start >= 0]
        inside = every([*bounds, *(extent >= 0 for extent in leaves(layout.shape))])
        template = "The layout {} reaches outside its {} elements" + (
            "." if surely(start == 0) else " from element {}."
        )
        memory = self._storage.require(inside, Complaint(template, layout, self.size, start))
        if layout._is_strided():
            return self._view(layout, memory, start)
        return memory.operations.nested(self._view(POINT, memory, start), layout)

    @classmethod
    def _make(cls, memory: Storage, dtype: DType, layout: Layout, offset: Any = 0) -> Tensor:
        tensor = object.__new__(Tensor)
        tensor._storage, tensor.dtype, tensor.layout, tensor._offset = memory, dtype, layout, offset
        return tensor

    def _with_parts(self, parts: tuple[Tensor, ...]) -> Tensor:
        raise NotImplementedError

    def __class_getitem__(cls, key: Any) -> TensorType:
        return TensorType.parse(key)

    def __copy__(self) -> Tensor:
        return Tensor(self)

    @property
    def shape(self) -> tuple[Any, ...]:
        """The extent of each axis."""
        return self.layout.shape

    @property
    def strides(self) -> tuple[Any, ...]:
        """The step along each axis, in elements."""
        return self.layout.strides

    @property
    def ndim(self) -> int:
        """How many axes there are."""
        return len(self.shape)

    @property
    def size(self) -> Any:
        """How many elements there are."""
        return self.layout.size

    def __len__(self) -> Any:
        if not self.shape:
            raise TypeError("A tensor of rank 0 has no len(). Read its one element as t[()].")
        return self.shape[0]

    # Views.

    def _view(self, layout: Layout, memory: Storage | None = None, offset: Any = 0) -> Tensor:
        return Tensor._make(memory or self._storage, self.dtype, layout, known(self._offset + offset))

    def _selected(self, picked: views.Selection) -> Tensor:
        memory = self._storage.check(self, picked.indices)
        for step in picked.steps:
            memory = memory.require(step != 0, "A slice's step cannot be zero.")
        return self._view(picked.layout, memory, picked.offset)

    def _pick(self, key: Any) -> tuple[Tensor, bool]:
        if isinstance(key, str):
            return self._field(key), False
        if self._storage.is_on_a_device and not self._parts and (found := views.host_subscript(self.layout, key)):
            return Tensor._make(self._storage, self.dtype, found[0], self._offset + found[1]), False
        if self._parts:
            picks = [part._pick(key) for part in self._parts]
            return self._with_parts(tuple(view for view, _ in picks)), picks[0][1]
        picked = views.subscript(self.layout, key, self._storage.from_end)
        return self._selected(picked), picked.is_element

    def __getitem__(self, key: Any) -> Any:
        if self._storage.is_on_a_device and not self._parts and (found := views.host_subscript(self.layout, key)):
            # As `_pick` does, but two calls would take half as long again.
            view = object.__new__(Tensor)
            view._storage, view.dtype = self._storage, self.dtype
            view.layout, view._offset = found[0], self._offset + found[1]
            return view
        if self._storage.is_on_a_device and has_array_index(key):
            return self._storage.operations.gather(self, key)
        return super().__getitem__(key)

    def __setitem__(self, key: Any, value: Any) -> None:
        if type(key) is not slice and self._storage.is_on_a_device and has_array_index(key):
            self._storage.operations.scatter(self, key, value)
        else:
            view = self._pick(key)[0]
            view._storage.operations.assign(view, value)

    def _element(self) -> Any:
        """What a view of rank 0 holds: a number, or a reference to a struct."""
        return self.dtype.record(self) if self.dtype.kind == "V" else self._storage.operations.load(self)  # type: ignore[attr-defined]

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def _field(self, name: str) -> Tensor:
        if self.dtype.kind != "V":
            raise TypeError(f"A tensor of {self.dtype} has no fields, so it cannot be indexed by {name!r}.")
        field = self.dtype.field(name)  # type: ignore[attr-defined]
        scale, size = self.dtype.itemsize // field.dtype.itemsize, field.dtype.itemsize
        inner = Layout.row_major(*field.shape)
        strides = (*(known(stride * scale) for stride in self.strides), *inner.strides)
        layout = Layout._trusted(self.shape + inner.shape, strides)
        return Tensor._make(self._storage, field.dtype, layout, known(self._offset * scale + field.offset // size))

    @property
    def T(self) -> Tensor:
        """The view with its axes in reverse order."""
        if self._parts:
            return self.permute(*reversed(range(self.ndim)))
        layout = Layout._trusted(self.layout.shape[::-1], self.layout.strides[::-1])
        return Tensor._make(self._storage, self.dtype, layout, self._offset)

    @planned_view
    @_view_of_each_part
    def permute(self, *axes: Any) -> Tensor:
        """The view whose i-th axis is this tensor's `axes[i]`."""
        return self._view(views.permute(self.layout, spread(axes)))

    @planned_view
    @_view_of_each_part
    def reshape(self, *shape: Any, order: str = "C") -> Tensor:
        """The same elements in row-major order, or "F" for column-major, in a new shape. One extent may be -1."""
        shape = spread(shape)
        if order == "F":
            return self.T.reshape(shape[::-1]).T
        if order != "C":
            raise ValueError(f'`order` must be "C" or "F", not {order!r}.')
        layout, sizes_agree, possible = views.reshape(self.layout, shape)
        memory = self._storage.require(
            sizes_agree, Complaint("Cannot reshape a tensor of shape {} to {}.", self.shape, shape)
        )
        memory = memory.require(
            possible, Complaint("Reshaping the layout {} to {} would need a copy.", self.layout, shape)
        )
        return self._view(layout, memory)

    @_view_of_each_part
    def tile(self, shape: Any, position: Any) -> Tensor:
        """The tile of this `shape` at this `position`, which counts tiles. It is cut short at the tensor's edges."""
        return self._selected(views.tile(self.layout, shape, position, self._storage.from_end))

    @_view_of_each_part
    def distribute(self, threads: Any, rank: Any) -> Tensor:
        """One thread's share: with `threads` laid out as `(R, C)`, the one at `(r, c)` gets `self[r::R, c::C]`."""
        return self._selected(views.distribute(self.layout, threads, rank))

    def view(self, dtype: Any) -> Tensor:
        """The same bytes as another element type. If its size differs, the last axis grows or shrinks."""
        dtype = as_dtype(dtype)
        old, new = self.dtype.itemsize, dtype.itemsize
        is_aligned = self._storage.operations.can_view_as(self, dtype)
        name = "struct" if dtype.kind == "V" else dtype  # A package must not have the name of its class.
        if old == new:
            memory = self._storage.require(is_aligned, f"This memory is not aligned for {name} elements.")
            return Tensor._make(memory, dtype, self.layout, self._offset)
        if not self.shape:
            raise ValueError(f"A tensor of rank 0 can be viewed only as a type of {old} bytes.")
        *outer, last = self.shape
        possible = ((self.strides[-1] == 1) | (last <= 1)) & (last * old % new == 0) & (self._offset * old % new == 0)
        for extent, stride in zip(outer, self.strides, strict=False):
            possible = possible & ((stride * old % new == 0) | (extent <= 1))
        possible = possible & is_aligned
        message = f"To be viewed as {name}, the last axis must be contiguous, and aligned to whole {name} elements."
        strides = (*(known(stride * old // new) for stride in self.strides[:-1]), 1)
        layout = Layout._trusted((*outer, known(last * old // new)), strides)
        return Tensor._make(self._storage.require(possible, message), dtype, layout, known(self._offset * old // new))

    @property
    def flat(self) -> Flat:
        """The elements in row-major order, by one index."""
        return Flat(self)

    @_view_of_each_part
    def _flat_element(self, key: Any) -> Tensor:
        index = as_index(key)
        if isinstance(key, self._storage.from_end):
            index = select(index < 0, index + self.size, index)
        memory = self._storage.check(self, [(index, self.size, 0)])
        return self._view(POINT, memory, self._storage.operations.flat_offset(self, index))

    @property
    def ptr(self) -> Any:
        """A pointer to the first element. It is checked against the stretch of memory that this tensor spans."""
        lowest = self.layout._lowest_offset()
        span = Layout._trusted((known(self.layout.cosize - lowest),), (1,))
        return Pointer._make(self._view(span, offset=lowest), known(-lowest))

    @_view_of_each_part
    def unchecked(self) -> Tensor:
        """A view whose accesses in a kernel are not bounds-checked."""
        return self._view(self.layout, self._storage.unchecked())

    @_view_of_each_part
    def _required(self, condition: Any, message: str | Complaint) -> Tensor:
        return self._view(self.layout, self._storage.require(condition, message))

    @_view_of_each_part
    def _broadcast(self, shape: tuple[Any, ...], message: str | Complaint) -> Tensor:
        layout, allowed = views.broadcast(self.layout, shape)
        return self._view(layout, self._storage.require(allowed, message))

    # Whole-tensor work.

    def fill(self, value: Any) -> None:
        """Set every element to `value`."""
        self._storage.operations.assign(self, value)

    def enqueue_fill(self, value: Any) -> None:
        """The same as `fill`."""
        self.fill(value)

    def copy(self, order: str = "C") -> Tensor:
        """A dense copy. In a kernel it is `gw.array(self)`, and so needs a small static shape."""
        expect_row_major(order)
        return self._storage.operations.copy(self)

    def _accepts(self, operand: Any) -> bool:
        return isinstance(operand, Tensor) or super()._accepts(operand)

    # The host's side.

    @property
    def ctx(self) -> Any:
        """The context whose queue owns this memory."""
        return self._storage.operations.context(self)

    def numpy(self) -> np.ndarray:
        """Wait, and copy the elements to a NumPy array."""
        return self._storage.operations.numpy(self)

    def item(self, *index: Any) -> Any:
        """Wait, and read the only element; or the one at a row-major index, or at an index for each axis."""
        index = spread(index)
        element = self._flat_element(*index) if len(index) == 1 else self[(*index, ...)] if index else self
        return self._storage.operations.item(element)

    def to(self, ctx: Any) -> Tensor:
        """A copy on another context."""
        return self._storage.operations.to(self, ctx)

    def map_to_host(self) -> AbstractContextManager[np.ndarray]:
        """A context manager that gives a NumPy array, and writes its changes back on leaving."""
        return self._storage.operations.map_to_host(self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return self._storage.operations.as_array(self, dtype, copy)

    def __dlpack__(
        self, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: Any = None
    ) -> Any:
        return self._storage.operations.dlpack(self, stream, max_version, dl_device, copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._storage.operations.dlpack_device(self)

    def __repr__(self) -> str:
        return self._storage.operations.describe(self)


class Flat(Subscriptable):
    """What `tensor.flat` gives."""

    __slots__ = ("tensor",)

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def _pick(self, key: Any) -> tuple[Tensor, bool]:
        return self.tensor._flat_element(key), True

    def __len__(self) -> Any:
        return self.tensor.size

    __iter__: Any = Tensor.__iter__
