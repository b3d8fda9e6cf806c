"""What stands behind a tensor while a function is traced: a node, and no elements."""

from __future__ import annotations

import linecache
from typing import Any, NoReturn

from gridwork.core.errors import CompileError, Location, first_caller
from gridwork.core.tensor import Memory, Tensor
from gridwork.graphs.nodes import Node
from gridwork.runtime import recording
from gridwork.runtime.memory import OPERATIONS, RealMemory

_RECORDED = ("assign", "apply", "numpy_function", "reduce", "matmul", "flat_offset", "ctx", "to", "copy")


def refuse_to_read(*_: Any) -> NoReturn:
    frame, _level = first_caller()
    while frame and frame.f_globals.get("__name__", "").startswith("numpy"):
        frame = frame.f_back
    location = None
    if frame:
        file, line = frame.f_code.co_filename, frame.f_lineno
        text = linecache.getline(file, line, frame.f_globals).rstrip()
        location = Location(file, frame.f_code.co_name, line, text, len(text) - len(text.lstrip()), len(text.encode()))
    if not recording.recorder():
        raise CompileError("This tensor was kept from a trace by `gw.graph`, and has no elements. Return it.", location)
    raise CompileError(
        "A function that `gw.graph` traces cannot branch on a tensor's values or read them, since they are not known "
        "yet. Choose with `gw.ops.where`, or return the tensor and look at it outside.",
        location,
    )


class TracedMemory(Memory):
    checked, is_constant, freed_in_order, is_loan = True, False, True, False
    check, require = RealMemory.check, RealMemory.require
    address = owner = property(refuse_to_read)

    def __init__(self, recorder: Any, node: Node, real: Any = None) -> None:
        """`real` is an argument's own memory, at the place of its first element."""
        self.recorder, self.node = recorder, node
        self.queue = node._queue
        self.on_host = real.on_host if real else node._queue is None or node._queue.uses_host_memory
        self.writable: bool = real.writable if real else True
        self.alignment: int = real.address if real else 0

    def unchecked(self) -> Memory:
        return self

    def operate(self, operation: str, tensor: Tensor, *arguments: Any) -> Any:
        if operation == "__repr__":
            return f"Tensor(traced, shape={tensor.shape}, dtype={tensor.dtype})"
        if operation == "can_view_as":
            return self.alignment % arguments[0].real.itemsize == 0
        if operation == "load":
            return tensor.astype(tensor.dtype)
        if operation not in _RECORDED or recording.recorder() is not self.recorder:
            refuse_to_read()
        return OPERATIONS[operation](tensor, *arguments)
