"""Where a tensor's elements are: on a device, in a kernel, or in a graph that is being traced."""

from __future__ import annotations

import abc
from typing import TYPE_CHECKING, Any, ClassVar

from gridwork.core.aliases import Bool, Index

if TYPE_CHECKING:
    from gridwork.core.tensor.operations import Operations
    from gridwork.core.tensor.tensor import Tensor

IN_CPYTHON = True  # Kernels have CPython run this module's code, and do not compile it.


class Complaint:
    """A message with a `{}` for each value, so that a kernel can show the numbers that it has only at run time."""

    def __init__(self, template: str, *values: Any) -> None:
        self.template, self.values = template, values

    def __str__(self) -> str:
        return self.template.format(*self.values)


class Storage:
    """Checks the views that are taken of it. Work on its elements goes to its `operations`."""

    __slots__ = ()
    operations: ClassVar[Operations]
    is_on_a_device: ClassVar[bool] = False  # Then its tensors' extents and strides are all plain ints.
    from_end: ClassVar[type] = object  # The negative indices that count from the end.

    @abc.abstractmethod
    def check(self, tensor: Tensor, indices: list[tuple[Any, Any, int]]) -> Storage:
        """Check (index, extent, axis) triples, and give the storage of the view that they pick."""

    @abc.abstractmethod
    def require(self, condition: Bool, message: str | Complaint) -> Storage:
        """Raise or report a ValueError unless `condition` holds, and give the storage of a view that relies on it."""

    @abc.abstractmethod
    def unchecked(self) -> Storage:
        """The same elements, with no bounds checks in kernels."""


class Subscriptable:
    """Something whose subscripts pick a view of a storage: a tensor, its `flat`, or a pointer."""

    __slots__ = ()

    @abc.abstractmethod
    def _pick(self, key: Index) -> tuple[Tensor, bool]:
        """The view that `key` picks, and whether it stands for one element."""

    def __getitem__(self, key: Index) -> Any:
        view, is_element = self._pick(key)
        return view._element() if is_element else view

    def __setitem__(self, key: Index, value: Any) -> None:
        view, _ = self._pick(key)
        view._storage.operations.assign(view, value)
