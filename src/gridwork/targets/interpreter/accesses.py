"""Loads, stores and atomics: each is checked for its bounds, for uninitialised bytes and for races."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from gridwork.ir.nodes import Op
from gridwork.targets.interpreter import atomics, reports
from gridwork.targets.interpreter.arithmetic import all_within
from gridwork.targets.interpreter.buffers import Buffer, Window
from gridwork.targets.interpreter.cfg import as_lanes, element_type
from gridwork.targets.interpreter.lanes import Group
from gridwork.targets.interpreter.shadow import Kind, Race

if TYPE_CHECKING:
    from gridwork.targets.interpreter.operations import Executor


def access(executor: Executor, op: Op, group: Group, predicate: Any, pointer: Any, index: Any, *values: Any) -> Any:
    position = index + op.attrs["beyond"] if "beyond" in op.attrs else index
    return _access(executor, op, group, predicate, pointer, position, *values)


def _access(executor: Executor, op: Op, group: Group, predicate: Any, pointer: Any, index: Any, *values: Any) -> Any:
    """Carry out an access. The lanes are split until all of a group use one buffer, inside its bounds."""
    if not (predicate.all() if predicate.ndim else predicate):
        executor.check_predicate(op, group, predicate)
        parts = [(predicate, pointer)]
    elif pointer.ndim:
        parts = [(pointer == number, number) for number in np.unique(pointer)]
    else:
        buffer = executor.launch.buffers[pointer]
        window = buffer.window(op)
        if all_within(index, window.low, window.high):
            if op.name == "load" and window.is_unwatched:
                return window.elements[index + window.first if window.first else index]
            return getattr(_Access(executor, op, group, buffer, window, index), op.name)(*values)
        # Predicates keep a tensor's indices in bounds. This stops whatever else could reach outside its memory.
        inside = as_lanes((window.low <= index) & (index < window.high), group.size)
        position = inside.argmin()
        byte = int(as_lanes(index, group.size)[position]) * window.elements.itemsize
        error = reports.outside_memory(executor.batch, op, group["thread"][position], buffer, byte)
        executor.fault(group.only(~inside), error)
        parts = [(inside, pointer)]

    result = np.zeros(group.size, element_type(op).dtype)
    for which, source in parts:
        if which.any():
            operands = (value[which] if value.ndim else value for value in (source, index, *values))
            found = _access(executor, op, group.only(which), np.True_, *operands)
            result[which] = found if op.results else 0
    return result


def store_in_block(executor: Executor, op: Op, group: Group, block: int, pointer: Any, index: Any, value: Any) -> None:
    """A store, known to be in bounds, to the shared memory of any block of the batch."""
    buffer = executor.launch.buffers[pointer]
    _Access(executor, op, group, buffer, buffer.window(op), index, block).store(value)


class _Access:
    """One operation, by one group, on one buffer."""

    def __init__(
        self, executor: Executor, op: Op, group: Group, buffer: Buffer, window: Window, index: Any, block: Any = None
    ) -> None:
        self.executor, self.op, self.group, self.buffer, self.index = executor, op, group, buffer, index
        self.backing, self.shadow = buffer.backing, buffer.backing.shadow
        self.elements, self.words, self.initialised = window.elements, window.words, window.initialised
        self.size, self.skip = self.words.itemsize, window.skip
        if block is not None:
            self.offsets = block * (buffer.pitch // self.size) + index
        elif buffer.space in ("shared", "local"):
            key = buffer.space, buffer.pitch // self.size
            if key not in group.memo:
                group.memo[key] = (group["block"] if buffer.space == "shared" else group.lanes) * key[1]
            self.offsets = group.memo[key] + index
        else:
            self.offsets = as_lanes(index + window.first if window.first else index, group.size)
        if self.backing.arriving is not None:
            self._expect_arrived(self.backing.arriving)

    def _expect_arrived(self, arriving: np.ndarray) -> None:
        executor = self.executor
        for part in range(0, self.size, 4):
            if (stamps := arriving[(self.offsets * self.size + part) >> 2]).any():
                stamp = int(stamps[position := int(stamps.argmax())])
                copy = executor.cfg.accesses[executor.order.site_of(stamp) - 1], executor.order.thread_of(stamp)
                act = self.op, self.group["thread"][position]
                error = reports.still_copying(executor.batch, self.buffer, self._byte(position) + part, copy, act)
                executor.launch.stop(error, self.backing)

    def load(self) -> Any:
        for part, cells in enumerate(self._cells()):
            self._watch(self.shadow.read, part, cells)
        self._note_read()
        return self.elements[self.offsets]

    def store(self, value: Any) -> None:
        bits = value.view(self.words.dtype)
        before = self._before()
        self.words[self.offsets] = bits
        self._note_write(before)
        if self.shadow:
            after = self.words[self.offsets]
            # Each row is one lane's word, cut into cells.
            changed = (before ^ after).view(f"u{self.shadow.granule}").reshape(self.group.size, -1) != 0
            for part, cells in enumerate(self._cells()):
                self._watch(self.shadow.write, part, cells, changed[:, part], after != bits)

    def atomic(self, *values: Any) -> Any:
        executor, group, attrs = self.executor, self.group, self.op.attrs
        name, observes = attrs["kind"], executor.cfg.observes(self.op)
        is_shared = self.buffer.space == "shared"
        kind = Kind(name != "load", "grid" if is_shared else attrs["scope"])
        for part, cells in enumerate(self._cells()):
            self._watch(self.shadow.atomic, part, cells, kind, observes)
        if observes or name not in ("load", "store", "exchange"):
            self._note_read(changes_what_follows=observes)
        before = self._before()
        columns = [as_lanes(value, group.size) for value in values]
        old = atomics.update(name, self.elements, self.offsets, columns, observes)
        if kind.writes:
            self._note_write(before)
        if handoffs := executor.order.handoffs:
            wrote = old == columns[0] if name == "compare_exchange" else np.full(group.size, kind.writes)
            elements = [(self.backing, byte) for byte in (self.offsets * self.size + self.skip).tolist()]
            scope = "block" if is_shared else attrs["scope"]
            handoffs.atomic(group, elements, wrote, name != "store", attrs["order"], scope)
        return old

    def _before(self) -> Any:
        return self.words[self.offsets] if self.shadow or self.executor.cfg.may_spin else None

    def _cells(self) -> list[np.ndarray]:
        if not self.shadow:
            return []
        granule = self.shadow.granule
        if granule == self.size:
            return [self.offsets]
        count = self.size // granule
        return [self.offsets * count + (self.skip // granule + part) for part in range(count)]

    def _watch(self, method: Callable[..., None], part: int, cells: np.ndarray, *details: Any) -> None:
        executor, order = self.executor, self.executor.order
        try:
            method(order, self.group, executor.cfg.sites[self.op], self.shadow.slots(cells), *details)
            return
        except Race as conflict:
            position, stamp = conflict.position, conflict.stamp
        earlier = executor.cfg.accesses[order.site_of(stamp) - 1], order.thread_of(stamp)
        later = self.op, int(self.group["thread"][position])
        byte = self._byte(position) + part * self.shadow.granule
        error = reports.race(executor.launch, executor.batch, self.buffer, byte, earlier, later)
        executor.launch.stop(error, self.backing)

    def _byte(self, position: int) -> int:
        return int(self.index[position] if self.index.ndim else self.index) * self.size

    def _note_read(self, changes_what_follows: bool = True) -> None:
        executor = self.executor
        if changes_what_follows and not self.backing.was_read:
            self.backing.was_read = True
            executor.launch.memory_version += 1
        if self.initialised is not None and (missing := ~self.initialised[self.offsets]).any():
            position = int(np.flatnonzero(missing)[0])
            thread = self.group["thread"][position]
            error = reports.uninitialised(executor.batch, self.op, thread, self.buffer, self._byte(position))
            executor.fault(self.group.only(missing != 0), error, self.backing)

    def _note_write(self, before: Any) -> None:
        if self.initialised is not None:
            self.initialised[self.offsets] = (1 << 8 * self.size) - 1
        if self.executor.cfg.may_spin and self.backing.was_read and (before != self.words[self.offsets]).any():
            self.executor.launch.memory_version += 1
