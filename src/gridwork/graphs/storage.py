"""What stands behind a tensor until its step has run: a node, and no elements. Then it becomes real memory."""

from __future__ import annotations

import dataclasses
from typing import Any

from gridwork.core.dtypes import DType
from gridwork.core.errors import LaunchError
from gridwork.core.tensor.tensor import Tensor
from gridwork.graphs.nodes import Node
from gridwork.host.operations import HostOperations
from gridwork.runtime.storage import DeviceStorage, address_of

_FIELDS = [field.name for field in dataclasses.fields(DeviceStorage)]


class _TracedOperations(HostOperations):
    """The host's own operations ask the recorder, or else ask for the address."""

    def can_view_as(self, tensor: Tensor, dtype: DType) -> bool:
        return True  # New memory is aligned for any type.


class TracedStorage(DeviceStorage):
    """It has no `address` or `owner`. To ask for one makes its recorder run what is pending."""

    __slots__ = ()
    operations = _TracedOperations()

    def __init__(self, recorder: Any, node: Node) -> None:
        self.recorder, self.node, self.queue = recorder, node, node._queue
        self.on_host = node._queue is None or node._queue.uses_host_memory
        self.writable = self.checked = self.freed_in_order = True
        self.is_constant = self.is_loan = False

    def become(self, value: Tensor) -> None:
        """Be the memory of `value`, which has the node's layout, for every tensor that was made over this."""
        real = value._storage.snapshot()
        for name in _FIELDS:
            setattr(self, name, address_of(value) if name == "address" else getattr(real, name))
        self.__class__ = DeviceStorage  # type: ignore[assignment]

    def __getattr__(self, name: str) -> Any:
        if name not in _FIELDS:
            raise AttributeError(name)
        if self.recorder:
            self.recorder.flush()
        if type(self) is TracedStorage:
            raise no_elements()
        return getattr(self, name)

    def __repr__(self) -> str:
        return "TracedStorage()"

    def unchecked(self) -> TracedStorage:
        return self


def no_elements() -> LaunchError:
    return LaunchError(
        "This tensor has no elements. It was kept from a transform or a pattern, or from a call of a graph that "
        "failed before it was worked out."
    )
