"""Tensors that one stride for each axis cannot describe.

Such a tensor is made of parts: ordinary tensors of its own shape. A view of it is that view of each part, so slices,
tiles and the rest need no second implementation.
"""

from __future__ import annotations

from typing import Any

from gridwork.core.aliases import DTypeLike
from gridwork.core.dtypes import DType
from gridwork.core.layout.layout import POINT, Layout
from gridwork.core.layout.symbolic import known, product
from gridwork.core.structs import as_dtype
from gridwork.core.tensor.storage import Storage
from gridwork.core.tensor.tensor import Tensor

IN_CPYTHON = True  # Kernels have CPython run this module's code, and do not compile it.


def coordinates(memory: Storage, dtype: DType, shape: tuple[Any, ...]) -> tuple[Tensor, ...]:
    """For each axis, a tensor whose offsets are the coordinate along it. Only the checks of `memory` are used."""
    axes = range(len(shape))
    return tuple(
        Tensor._make(memory, dtype, Layout._trusted(shape, tuple(int(other == axis) for other in axes)))
        for axis in axes
    )


class Zipped(Tensor):
    __slots__ = ("_parts",)
    _what: str  # For messages.

    @classmethod
    def _of(cls, dtype: DType, parts: tuple[Tensor, ...], **fields: Any) -> Any:
        tensor = object.__new__(cls)
        tensor._storage, tensor.dtype, tensor._parts = parts[0]._storage, dtype, parts
        for name, value in fields.items():
            setattr(tensor, name, value)
        return tensor

    @property
    def shape(self) -> tuple[Any, ...]:
        return self._parts[0].shape

    @property
    def size(self) -> Any:
        return product(self.shape)

    @property
    def layout(self) -> Layout:  # type: ignore[override]
        raise TypeError(f"This is {self._what}, which has a shape, but no layout, strides or pointer of its own.")

    def view(self, dtype: DTypeLike) -> Tensor:
        raise TypeError(f"This is {self._what}, so its bytes cannot be viewed as {as_dtype(dtype)}.")

    def _field(self, name: str) -> Tensor:
        raise TypeError(f"This is {self._what}. Pick an element first, as in `t[i].{name}`.")


class Mapped(Zipped):
    """A tensor over a nested or swizzled layout, or a view of one. Its parts give the mapping's coordinates."""

    __slots__ = ("_is_whole", "_mapping", "_start")
    _what = "a view of a nested or swizzled tensor"
    _is_whole: bool
    _mapping: Layout
    _start: Any  # Where the mapping's offset 0 is in the memory.

    @classmethod
    def over(cls, first: Tensor, mapping: Layout) -> Tensor:
        """The tensor whose offset 0 is the element `first`."""
        if _is_nested(mapping):
            parts = coordinates(first._storage, first.dtype, mapping._axes())
        else:
            parts = (Tensor._make(first._storage, first.dtype, Layout._trusted(mapping.shape, mapping.strides)),)
        return cls._of(first.dtype, parts, _mapping=mapping, _start=first._offset, _is_whole=True)

    def _with_parts(self, parts: tuple[Tensor, ...]) -> Tensor:
        if parts[0].shape:
            same = self._is_whole and all(new.layout is old.layout for new, old in zip(parts, self._parts, strict=True))
            return self._of(self.dtype, parts, _mapping=self._mapping, _start=self._start, _is_whole=same)
        offsets = [part._offset for part in parts]
        offset = self._mapping(*offsets) if _is_nested(self._mapping) else self._mapping._swizzled(*offsets)
        return Tensor._make(parts[0]._storage, self.dtype, POINT, known(self._start + offset))

    @property
    def layout(self) -> Layout:  # type: ignore[override]
        return self._mapping if self._is_whole else super().layout

    @property
    def ptr(self) -> Any:
        return self._span().ptr - self.layout._lowest_offset()

    def _span(self) -> Tensor:
        """All the memory that the mapping spans, as one axis."""
        lowest = self._mapping._lowest_offset()
        span = Layout._trusted((known(self._mapping.cosize - lowest),), (1,))
        return Tensor._make(self._storage, self.dtype, span, known(self._start + lowest))


def _is_nested(layout: Layout) -> bool:
    return tuple in map(type, layout.shape)
