"""`ndarray`'s usual methods and attributes. Views are made here, and the rest is up to the tensor's memory."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any

import numpy as np

from gridwork.core.errors import also_builtin
from gridwork.core.layout import views
from gridwork.core.layout.layout import spread
from gridwork.core.layout.symbolic import surely

IN_CPYTHON = True  # Kernels have CPython run this module's code, and do not compile it.


def is_array_index(part: Any) -> bool:
    """Whether this part of a subscript on the host asks for a copy. Another library's integer of rank 0 does not."""
    return isinstance(part, (ArrayMethods, list, tuple, range, bool, np.bool_)) or bool(
        hasattr(part, "ndim") and (part.ndim or "bool" in str(part.dtype))
    )


def has_array_index(key: Any) -> bool:
    return any(map(is_array_index, key)) if isinstance(key, tuple) else is_array_index(key)


def expect_row_major(order: str) -> None:
    if order not in ("C", "K", "A"):
        raise also_builtin(ValueError, f"A new tensor is row-major, so `order` cannot be {order!r}. Transpose it.")


def planned_view(method: Callable[..., Any]) -> Callable[..., Any]:
    """On the host, the view is worked out once for each layout. That suits arguments that seldom change."""

    @functools.wraps(method)
    def view(tensor: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs or tensor._parts or not tensor._storage.is_on_a_device:
            return method(tensor, *args, **kwargs)
        return tensor._storage.operations.view(method, tensor, args)

    return view


class ArrayMethods:
    __slots__ = ()
    _storage: Any
    dtype: Any
    shape: Any

    def _function(self, name: str, *args: Any, **options: Any) -> Any:
        return self._storage.operations.function(name, self, *args, **options)

    @property
    def itemsize(self) -> int:
        """The bytes of one element."""
        return self.dtype.itemsize

    @property
    def nbytes(self: Any) -> Any:
        """The bytes of all elements."""
        return self.size * self.dtype.itemsize

    @property
    def mT(self) -> Any:
        """The view with the last two axes swapped."""
        return self.swapaxes(-2, -1)

    @property
    def real(self) -> Any:
        """The real parts. On the host it is a view, which may be assigned."""
        return self._function("real")

    @real.setter
    def real(self, value: Any) -> None:
        self.real[...] = value

    @property
    def imag(self) -> Any:
        """The imaginary parts. On the host it is a view, which may be assigned."""
        return self._function("imag")

    @imag.setter
    def imag(self, value: Any) -> None:
        if not self.dtype.is_complex:
            raise also_builtin(TypeError, f"A tensor of {self.dtype} has no imaginary parts to assign.")
        self.imag[...] = value

    def transpose(self: Any, *axes: Any) -> Any:
        """The view whose i-th axis is `axes[i]`. By default the axes are reversed."""
        return self.T if not axes or axes[0] is None else self.permute(*axes)

    @planned_view
    def swapaxes(self: Any, axis1: int, axis2: int) -> Any:
        """The view with two axes swapped."""
        order, a, b = list(range(self.ndim)), views.as_axis(axis1, self.ndim), views.as_axis(axis2, self.ndim)
        order[a], order[b] = b, a
        return self.permute(order)

    @planned_view
    def squeeze(self: Any, axis: Any = None) -> Any:
        """The view without these axes, which have one element each. By default, without all such axes."""
        ones = [item for item, extent in enumerate(self.shape) if surely(extent == 1)]
        axes = ones if axis is None else [views.as_axis(item, self.ndim) for item in spread((axis,))]
        if not set(axes) <= set(ones):
            raise also_builtin(ValueError, f"Axis {axis} of shape {self.shape} is not 1, so it cannot be squeezed out.")
        return self[(*(0 if item in axes else slice(None) for item in range(self.ndim)), ...)]

    def diagonal(self, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Any:
        """The view of the diagonal that is `offset` above the main one."""
        return self._function("diagonal", offset, axis1, axis2)

    def ravel(self: Any, order: str = "C") -> Any:
        """All elements along one axis, in row-major order or "F" for column-major. It is a view if it can be."""
        if order not in ("C", "F"):
            raise also_builtin(ValueError, f'`order` must be "C" or "F", not {order!r}.')
        return (self.T if order == "F" else self)._function("ravel")

    def flatten(self: Any, order: str = "C") -> Any:
        """A copy of all elements along one axis, in row-major order or "F" for column-major."""
        return self.T.copy().ravel() if order == "F" else self.copy().ravel(order)

    def conjugate(self) -> Any:
        """The complex conjugates."""
        return self._storage.operations.apply(np.conjugate, (self,), None)

    def conj(self) -> Any:
        """The complex conjugates."""
        return self.conjugate()

    def clip(self, min: Any = None, max: Any = None, out: Any = None) -> Any:
        """The elements kept within bounds, of which one may be None."""
        return self._function("clip", min, max, out=out)

    def round(self, decimals: int = 0, out: Any = None) -> Any:
        """To that many decimals, with halves going to the even neighbour."""
        return self._function("round", decimals, out=out)

    def var(self, axis: Any = None, dtype: Any = None, out: Any = None, ddof: float = 0, keepdims: bool = False) -> Any:
        """The sum of squared distances from the mean, over their count less `ddof`."""
        return self._function("var", axis, dtype, out, ddof, keepdims)

    def std(self, axis: Any = None, dtype: Any = None, out: Any = None, ddof: float = 0, keepdims: bool = False) -> Any:
        """The square root of `var`."""
        return self._function("std", axis, dtype, out, ddof, keepdims)

    def cumsum(self, axis: int | None = None, dtype: Any = None, out: Any = None) -> Any:
        """The running sum along an axis, or of all elements."""
        return self._function("cumsum", axis, dtype, out)

    def cumprod(self, axis: int | None = None, dtype: Any = None, out: Any = None) -> Any:
        """The running product along an axis, or of all elements."""
        return self._function("cumprod", axis, dtype, out)

    def dot(self, b: Any, out: Any = None) -> Any:
        """The sums of products over the last axis and `b`'s last but one, or its only one."""
        return self._function("dot", b, out=out)

    def trace(self, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None, out: Any = None) -> Any:
        """The sum along `diagonal`."""
        return self._function("trace", offset, axis1, axis2, dtype, out)

    def sort(self: Any, axis: int = -1, kind: str | None = None, *, stable: bool | None = None) -> None:
        """Sort along an axis, in place. `gw.ops.sort` gives a copy."""
        self[...] = self._function("sort", views.as_axis(axis, self.ndim), kind)

    def argsort(self, axis: int | None = -1, kind: str | None = None, *, stable: bool | None = None) -> Any:
        """The indices that would sort along an axis."""
        return self._function("argsort", axis, kind)

    def searchsorted(self, v: Any, side: str = "left", sorter: Any = None) -> Any:
        """For each of `v`, the place in this sorted vector where it would keep the order."""
        return self._function("searchsorted", v, side, sorter)

    def nonzero(self) -> Any:
        """For each axis, the indices of the elements that are not zero."""
        return self._function("nonzero")

    def take(self, indices: Any, axis: int | None = None, out: Any = None) -> Any:
        """The elements at `indices` along an axis, or of all elements."""
        return self._function("take", indices, axis, out)

    def compress(self, condition: Any, axis: int | None = None, out: Any = None) -> Any:
        """The slices along an axis for which `condition` holds."""
        return self._storage.operations.function("compress", condition, self, axis, out)

    def repeat(self, repeats: Any, axis: int | None = None) -> Any:
        """Each element along an axis, repeated."""
        return self._function("repeat", repeats, axis)

    def tolist(self: Any) -> Any:
        """Wait, and copy the elements to nested lists of Python's numbers."""
        return self.numpy().tolist()

    def tobytes(self: Any, order: str = "C") -> bytes:
        """Wait, and copy the elements' bytes."""
        return self.numpy().tobytes(order)

    def __contains__(self: Any, value: Any) -> Any:
        return (self == value).any()

    def __divmod__(self: Any, other: Any) -> Any:
        return self // other, self % other

    def __format__(self: Any, spec: str) -> str:
        return format(self.item(), spec) if spec and not self.shape else object.__format__(self, spec)

    def __index__(self: Any) -> int:
        if self.shape or not self.dtype.is_integer or not self._storage.is_on_a_device:
            raise TypeError("An index must be an integer, not Tensor. On the host, one integer of rank 0 will do.")
        return int(self)

    # The array API standard's.

    @property
    def device(self: Any) -> Any:
        """The `Device` that holds the elements."""
        return self.ctx.device

    def to_device(self, device: Any, /, *, stream: Any = None) -> Any:
        """This tensor if it is on that device, and otherwise a copy there."""
        if stream is not None:
            raise also_builtin(ValueError, "`to_device` takes no stream. Give it a `gw.DeviceContext` as the device.")
        return self._function("asarray", device=device)

    def __array_namespace__(self, /, *, api_version: str | None = None) -> Any:
        if api_version not in (None, "2021.12", "2022.12", "2023.12", "2024.12"):
            raise also_builtin(ValueError, f"gridwork has the array API standard up to 2024.12, not {api_version!r}.")
        return importlib.import_module("gridwork.array_api")
