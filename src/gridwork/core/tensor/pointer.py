"""Pointers that remember the memory they came from."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from gridwork.core.aliases import DTypeLike, Index, Int
from gridwork.core.dtypes import DType
from gridwork.core.layout.layout import POINT
from gridwork.core.layout.symbolic import as_index, known, maximum
from gridwork.core.structs import as_dtype
from gridwork.core.tensor.annotations import PointerAnnotation
from gridwork.core.tensor.storage import Subscriptable

if TYPE_CHECKING:
    from gridwork.core.tensor.tensor import Tensor

IN_CPYTHON = True  # Kernels have CPython run this module's code, and do not compile it.


class Pointer(Subscriptable):
    """What `tensor.ptr` gives: `p[i]` is an element, and `p + n` another pointer. `p[-1]` is the one before `p[0]`."""

    __slots__ = ("_position", "_window")
    __module__ = "gridwork"

    _window: Tensor  # One axis of stride 1, over all that may be reached.
    _position: Any
    ndim = 1

    def __new__(cls, *_: Any) -> Any:
        raise TypeError("A pointer comes from a tensor, as `t.ptr`.")

    @classmethod
    def _make(cls, window: Tensor, position: Int) -> Pointer:
        pointer = object.__new__(cls)
        pointer._window, pointer._position = window, position
        return pointer

    def __class_getitem__(cls, dtype: DTypeLike) -> PointerAnnotation:
        return PointerAnnotation(as_dtype(dtype))

    @property
    def dtype(self) -> DType:
        """The type of the elements."""
        return self._window.dtype

    def _remaining(self) -> Any:
        return maximum(self._window.size - self._position, 0)

    def _pick(self, key: Index) -> tuple[Tensor, bool]:
        window, index = self._window, known(self._position + as_index(key, "A pointer's index"))
        return window._view(POINT, window._storage.check(window, [(index, window.size, 0)]), index), True

    __iter__ = None  # Or Python would index it until it fails.

    def __add__(self, count: Int) -> Pointer:
        return Pointer._make(self._window, known(self._position + as_index(count, "What is added to a pointer")))

    __radd__ = __add__

    def __sub__(self, other: Any) -> Any:
        """Move back by a number of elements, or count the elements from another pointer into the same memory."""
        if not isinstance(other, Pointer):
            return self + -as_index(other, "What is subtracted from a pointer")
        if other.dtype is not self.dtype or other._window._storage.address != self._window._storage.address:
            raise ValueError("Two pointers can be subtracted or compared only if they came from the same tensor.")
        return known(self._window._offset + self._position - (other._window._offset + other._position))

    def __eq__(self, other: Any) -> Any:
        return self - other == 0 if isinstance(other, Pointer) else NotImplemented

    def __lt__(self, other: Any) -> Any:
        return self - other < 0 if isinstance(other, Pointer) else NotImplemented

    def __le__(self, other: Any) -> Any:
        return self - other <= 0 if isinstance(other, Pointer) else NotImplemented

    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return f"Pointer({self.dtype}, at element {self._position} of {self._window.size})"
