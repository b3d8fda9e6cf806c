"""What stands behind a tensor until its step has run: a node, and no elements. Then it becomes real memory."""

from __future__ import annotations

import dataclasses
from typing import Any

from gridwork.core.errors import LaunchError
from gridwork.core.tensor import Tensor
from gridwork.graphs.nodes import Node
from gridwork.runtime import recording
from gridwork.runtime.memory import OPERATIONS, RealMemory, address_of

_RECORDED = ("assign", "apply", "numpy_function", "reduce", "matmul", "flat_offset", "ctx", "to", "copy")
_FIELDS = [field.name for field in dataclasses.fields(RealMemory)]


class TracedMemory(RealMemory):
    """It has no `address` or `owner`. To ask for one makes its recorder run what is pending."""

    __slots__ = ()

    def __init__(self, recorder: Any, node: Node) -> None:
        self.recorder, self.node, self.queue = recorder, node, node._queue
        self.on_host = node._queue is None or node._queue.uses_host_memory
        self.writable = self.checked = self.freed_in_order = True
        self.is_constant = self.is_loan = False

    def become(self, value: Tensor) -> None:
        """Be the memory of `value`, which has the node's layout, for every tensor that was made over this."""
        real = value._memory.snapshot()
        for name in _FIELDS:
            setattr(self, name, address_of(value) if name == "address" else getattr(real, name))
        self.__class__ = RealMemory  # type: ignore[assignment]
        vars(self).clear()

    def __getattr__(self, name: str) -> Any:
        if name not in _FIELDS:
            raise AttributeError(name)
        if recorder := vars(self).get("recorder"):
            recorder.flush()
        if type(self) is TracedMemory:
            raise no_elements()
        return getattr(self, name)

    def __repr__(self) -> str:
        return "TracedMemory()"

    def unchecked(self) -> TracedMemory:
        return self

    def operate(self, operation: str, tensor: Tensor, *arguments: Any) -> Any:
        recorder = vars(self).get("recorder")
        if operation == "can_view_as":  # New memory is aligned for any type.
            return True
        if recorder and (operation not in _RECORDED or recording.recorder() is not recorder):
            tensor = recorder.realise(tensor)
            if type(tensor._memory) is TracedMemory:
                raise no_elements()
        return OPERATIONS[operation](tensor, *arguments)


def no_elements() -> LaunchError:
    return LaunchError(
        "This tensor has no elements. It was kept from a transform or a pattern, or from a call of a graph that "
        "failed before it was worked out."
    )
