"""The `check` device. Its memory is the host's, and it remembers which new bytes have been written."""

from __future__ import annotations

import dataclasses
import functools
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from gridwork.core.errors import Error, LaunchError, also_builtin
from gridwork.core.plan import Binary, LaunchPlan
from gridwork.core.target import SHARED_KIB
from gridwork.core.tensor.tensor import Tensor
from gridwork.core.tensor.zipped import Mapped
from gridwork.runtime import messages
from gridwork.runtime.cpu import queues as cpu
from gridwork.runtime.device import Device, Program, Triple

_RESIDENT_BLOCKS = 4
_FEATURES = frozenset({"f64", "atomic64", "grid_sync"})
_WRITTEN = 255

_unfinished: weakref.WeakValueDictionary[int, CheckedAllocation] = weakref.WeakValueDictionary()  # By address.


@functools.cache
def device(arch: str) -> Device:
    """`arch` is a GPU's, or "" for none."""
    plain = dataclasses.replace(
        cpu.device(), id="check", kind="check", name="Checker", arch="generic", compute_units=1, features=_FEATURES
    )
    if not arch:
        return plain
    limits = {f"sm_{number}": kib * 1024 for number, kib in SHARED_KIB.items()}
    if arch not in limits:
        raise LaunchError(f"The `check` device can stand in for {', '.join(limits)}, but not for {arch!r}.")
    features = plain.features | {"tensor_cores"}
    return dataclasses.replace(
        plain,
        id=f"check:{arch}",
        name=f"Checker, as {arch}",
        arch=arch,
        max_shared_bytes=limits[arch],
        features=features,
    )


class CheckedAllocation(cpu.HostAllocation):
    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.initialised = np.zeros(size, np.uint8)
        _unfinished[self.address] = self


def note_written(tensor: Tensor) -> None:
    """Something other than a checked kernel has written a tensor's elements, or been given the means to."""
    owner = tensor._storage.owner
    if not isinstance(owner, CheckedAllocation) or owner.address not in _unfinished or not tensor.size:
        return
    if isinstance(tensor, Mapped):
        tensor = tensor._span()
    size = tensor.dtype.itemsize
    if tensor.size * size == owner.size and tensor.layout._is_dense():
        _unfinished.pop(owner.address, None)
        owner.initialised = np.empty(0, np.uint8)
        return
    start = tensor._storage.address + tensor._offset * size - owner.address
    strides = (*(stride * size for stride in tensor.strides), 1)
    np.ndarray((*tensor.shape, size), np.uint8, owner.initialised, start, strides)[...] = _WRITTEN


def _initialised(address: int, size: int) -> np.ndarray | None:
    for reference in _unfinished.valuerefs():
        owner = reference()
        if owner is not None and 0 <= (start := address - owner.address) <= len(owner.initialised) - size:
            return owner.initialised[start : start + size]
    return None


class CheckProgram(Program):
    def __init__(self, binary: Binary, plan: LaunchPlan) -> None:
        self.interpret = binary.interpret
        self.plan = dataclasses.replace(plan, reported=tuple(range(len(plan.parameters))))
        self.number = messages.register(self.plan)

    def resident_blocks(self, threads: int, shared_bytes: int) -> int:
        return _RESIDENT_BLOCKS


class _Host:
    """What the interpreter needs from the queue during one launch."""

    resident_blocks = _RESIDENT_BLOCKS
    initialised = staticmethod(_initialised)

    def __init__(self, program: CheckProgram) -> None:
        self.plan, self.number = program.plan, program.number
        self.printed: list[int] = []
        self.overflowed = False

    def print(self, records: np.ndarray) -> None:
        room = (messages.PRINT_WORDS - len(self.printed)) // (records.shape[1] + 1)
        self.printed += np.insert(records[:room], 0, self.number, axis=1).ravel().tolist()
        self.overflowed = self.overflowed or room < len(records)

    def fault(self, record: list[int], detail: str) -> Error:
        error = messages.fault_from([self.number, *record])
        kind = self.plan.sites[record[0] - 1].error
        return also_builtin(kind, f"{error.message}\n{detail}", error.location) if detail else error


class CheckQueue(cpu.HostQueue):
    _block_of = CheckedAllocation

    def load(self, binary: Binary, plan: LaunchPlan) -> Program:
        return CheckProgram(binary, plan)

    def launch(
        self, program: CheckProgram, grid: Triple, block: Triple, shared_bytes: int, values: Sequence[Any]
    ) -> None:
        self._raise_own_fault()
        host = _Host(program)
        error = None
        try:
            error = program.interpret(grid, block, values, host)
        finally:
            if host.printed and (lost := messages.write_printed(host.printed, host.overflowed, error)) is not error:
                raise lost  # type: ignore[misc]
        if error:
            self._keep_fault(error)
