"""All that can be done with a tensor's elements. The host, kernels and graphs each implement it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from gridwork.core.aliases import DTypeLike
from gridwork.core.dtypes import DType
from gridwork.core.layout.layout import Layout
from gridwork.core.tensor.tensor import Tensor
from gridwork.core.tensor.zipped import Mapped

IN_CPYTHON = True  # Kernels have CPython run this module's code, and do not compile it.


class Operations(ABC):
    def nested(self, first: Tensor, layout: Layout) -> Tensor:
        """The tensor over a nested or swizzled layout whose offset 0 is the element `first`."""
        return Mapped.over(first, layout)

    def view(self, method: Callable[..., Tensor], tensor: Tensor, args: tuple[Any, ...]) -> Tensor:
        """`method(tensor, *args)`, which is a view that depends only on the layout and `args`."""
        return method(tensor, *args)

    def function(self, name: str, *args: Any, **options: Any) -> Any:
        """What the method of this name does, as NumPy's function of that name."""
        raise TypeError(f"The method `{name}` works on the host, but not inside a kernel.")

    @abstractmethod
    def can_view_as(self, tensor: Tensor, dtype: DType) -> Any:
        """Whether the memory is aligned for `dtype`."""

    @abstractmethod
    def flat_offset(self, tensor: Tensor, index: Any) -> Any:
        """The offset of the element with this row-major index."""

    @abstractmethod
    def load(self, element: Tensor) -> Any:
        """The number in a view of rank 0."""

    @abstractmethod
    def load_struct(self, element: Tensor) -> Any:
        """The struct in a view of rank 0, as a value."""

    @abstractmethod
    def item(self, tensor: Tensor) -> Any:
        """The only element."""

    @abstractmethod
    def assign(self, tensor: Tensor, value: Any) -> None:
        """`tensor[...] = value`."""

    @abstractmethod
    def copy(self, tensor: Tensor) -> Tensor:
        """A dense copy."""

    @abstractmethod
    def apply(self, function: Callable[..., Any], operands: tuple[Any, ...], out: Any) -> Any:
        """An operator, a ufunc or a cast, of each element."""

    @abstractmethod
    def reduce(self, tensor: Tensor, name: str, axis: Any, keepdims: bool) -> Any:
        """The reduction that NumPy calls `name`."""

    @abstractmethod
    def matmul(self, a: Any, b: Any) -> Any:
        """`a @ b`."""

    @abstractmethod
    def numpy_function(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """One of NumPy's functions that is not a ufunc."""

    @abstractmethod
    def describe(self, tensor: Tensor) -> str:
        """Its `repr`."""

    @abstractmethod
    def context(self, tensor: Tensor) -> Any:
        """The `DeviceContext` that owns it."""

    @abstractmethod
    def to(self, tensor: Tensor, ctx: Any) -> Tensor:
        """A copy on another context."""

    @abstractmethod
    def numpy(self, tensor: Tensor) -> np.ndarray:
        """A copy on the host."""

    @abstractmethod
    def as_array(self, tensor: Tensor, dtype: DTypeLike, copy: bool | None) -> np.ndarray:
        """NumPy's `__array__`."""

    @abstractmethod
    def map_to_host(self, tensor: Tensor) -> AbstractContextManager[np.ndarray]:
        """An array whose changes are written back."""

    @abstractmethod
    def dlpack(self, tensor: Tensor, stream: Any, max_version: Any, device: Any, copy: bool | None) -> Any:
        """A DLPack capsule."""

    @abstractmethod
    def dlpack_device(self, tensor: Tensor) -> tuple[int, int]:
        """DLPack's type and number for its device."""
