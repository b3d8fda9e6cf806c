"""Makes a plan by noting a host function's allocations and launches as it runs."""

from __future__ import annotations

import ctypes
import dataclasses
import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gridwork.core.arithmetic import to_bits
from gridwork.core.dtypes import DType, c128, f32, f64, find_dtype, i64
from gridwork.core.plan import SMALL, WORTH_SHARING, LaunchPlan
from gridwork.core.tensor.tensor import Tensor
from gridwork.jit.arguments import Arguments, Variable
from gridwork.jit.compiler import Specialization
from gridwork.jit.launch import placement, tables
from gridwork.jit.launch.native import kinds, launches
from gridwork.jit.launch.tables import SLOT_WORDS, Command, NewResult, Plan, ViewResult
from gridwork.runtime import arrays, recording
from gridwork.runtime.cuda.tensor_maps import MAP_WORDS
from gridwork.runtime.device import Program, Queue, Triple
from gridwork.runtime.storage import DeviceStorage, address_of

NOT_NOW: Any = object()  # In place of a plan, where a later call may make one.
_BRIEF_WORK = 4 * WORTH_SHARING  # In elements that a built-in kernel reads and writes.
_WEAK: dict[type, DType] = {int: i64, float: f64, complex: c128}


class Slot(NamedTuple):
    """Where a storage's address comes from when the plan is run."""

    mark: object  # The planner's.
    number: int
    address: int  # What it holds now.


class Planner:
    def __init__(self, queue: Queue | None, argument_count: int = 0) -> None:
        self.queue, self.can_repeat = queue, True
        self.has_users_code = False  # Then a kernel may take any time, however few its elements.
        self._mark, self._argument_count = object(), argument_count
        self._arrays: dict[int, tuple[Any, int, Tensor]] = {}  # By slot: what was given, its role and its stand-in.
        self._sizes: list[int] = []  # Of the buffers.
        self._commands: list[tuple[Command, list[int]]] = []
        self._last_uses: dict[int, int] = {}  # By slot: the command.
        self._written: set[int] = set()
        self._guards: dict[int, Any] = {}
        self._kept: list[Any] = [tables.picks.get()]

    def refuse(self) -> None:
        """The function has done something that a plan cannot."""
        self.can_repeat = False

    def _expect_queue(self, queue: Queue) -> None:
        self.queue = self.queue or queue
        self.can_repeat &= queue is self.queue and queue.device.kind != "check"

    def stand_in(self, value: Any, role: int) -> Any:
        """What the function is given for the next argument. Each array has a storage of its own, to name its slot."""
        kind, number = kinds.by_type.get(type(value)) or kinds.classify(type(value)), self._argument_count
        self._argument_count += 1
        if kind == kinds.SEQUENCE:
            return type(value)([self.stand_in(item, role) for item in value])
        if kind > kinds.CUPY:
            self._kept += [value] * (kind == kinds.IDENTITY)
            is_variable = role == tables.OPERAND and kind in (kinds.INT, kinds.FLOAT, kinds.NUMBER)
            return Variable(value, number) if is_variable else value
        tensor = arrays.view_of(value)
        storage = tensor._storage.clone()
        storage.slot = Slot(self._mark, number, address_of(tensor))
        self._kept.append(tensor.dtype)
        self._arrays[number] = value, role, tensor._view(tensor.layout, storage)
        return self._arrays[number][2]

    def allocated(self, storage: DeviceStorage, size: int) -> None:
        self._expect_queue(storage.queue)  # type: ignore[arg-type]
        storage.slot = Slot(self._mark, self._argument_count + len(self._sizes), storage.address)
        self._last_uses[storage.slot.number] = len(self._commands)
        self._commands.append((Command(kind=tables.ALLOCATE, buffer=len(self._sizes), bytes=size), []))
        self._sizes.append(size)

    def _slot_of(self, tensor: Tensor) -> Slot | None:
        slot = tensor._storage.slot
        return slot if slot is not None and slot.mark is self._mark else None

    def _relative(self, tensor: Tensor, writes: bool) -> tuple[int, int]:
        """The offset of the slot that a tensor's address comes from, and what to add to that."""
        storage, slot, queue = tensor._storage, self._slot_of(tensor), self.queue
        assert queue is not None
        if slot is None or not placement.is_at_home(storage, queue):
            self.refuse()
            return 0, 0
        self._last_uses[slot.number] = len(self._commands)
        self._written.update([slot.number] * (writes and slot.number < self._argument_count))
        return 8 * SLOT_WORDS * slot.number, address_of(tensor) - slot.address

    def _add(self, launch: launches.Launch, words: list[int], patches: dict[int, tuple[int, int]]) -> None:
        for index, (_, addend) in patches.items():
            words[index] = addend
        pairs = [number for index, (offset, _) in patches.items() for number in (index, offset)]
        command = Command(kind=tables.LAUNCH, launch=ctypes.addressof(launch), word_count=len(words))
        self._commands.append((command, words + pairs))
        self._kept.append(launch)

    def copy(self, queue: Queue, destination: Tensor, source: Tensor, size: int) -> None:
        self._expect_queue(queue)
        patches = {0: self._relative(destination, True), 1: self._relative(source, False)}
        self._add(launches.in_python(_copy, 3), [0, 0, size], patches)

    def launch(
        self,
        queue: Queue,
        variant: Specialization,
        arguments: Arguments,
        launch: tuple[Program, Triple, Triple, int],
        work: int | None,
    ) -> None:
        """`work` is known only for gridwork's own kernels."""
        (program, grid, block, shared_bytes), plan, values = launch, variant._plan, arguments.values
        self._expect_queue(queue)
        if not self.can_repeat or arguments.copies:
            return self.refuse()
        sizes, maps = launches.size_words(program), launches.map_words(program)
        words = [*grid, *(int(item.evaluate(values, grid, block)) for item in sizes)]
        words += [to_bits(value, dtype or i64) for value, dtype in zip(values, plan.parameters, strict=True)]
        words += [int(item.evaluate(values, grid, block)) for item in maps]
        patches = {
            launches.VALUES + at: self._relative(tensor, at in plan.written or at in plan.exposed)
            for at, (_, tensor) in arguments.tensors.items()
            if tensor.size
        }
        for number, (_, base) in enumerate(plan.tensor_maps if maps else ()):
            if isinstance(base, int) and (found := patches.get(launches.VALUES + base)):
                index = launches.VALUES + len(values) + number * MAP_WORDS
                patches[index] = found[0], found[1] + words[index] - values[base]
        numbers = self._numbers(plan, arguments, [*sizes[:-1], *maps, *(guard for guard, _ in plan.guards)])
        patches |= {launches.VALUES + at: (offset, 0) for at, offset in numbers.items()}
        if not numbers.keys().isdisjoint(sizes[-1].leaves("parameter")):
            words[launches.IS_BRIEF] = 0
        if work is not None and not (self.has_users_code or plan.needs_residency or plan.spins):
            words[launches.IS_BRIEF] = work <= _BRIEF_WORK
        self._guards.update((id(guard), guard) for guard in variant._guards)
        self._add(launches.describe(program, block, shared_bytes), words, patches)

    def _numbers(self, plan: LaunchPlan, arguments: Arguments, fixed: Sequence[Any]) -> dict[int, int]:
        """For each parameter that is a variable, where its bits are among the slots."""
        offsets: dict[int, int] = {}
        for at, (variable, dtype) in arguments.variables.items():
            given, offset = _type_of(variable.given), 8 * SLOT_WORDS * variable.slot
            if given is dtype or (type(variable.given) is int and dtype.is_integer):
                offsets |= {at + part: offset + part * dtype.real.itemsize for part in range(1 + dtype.is_complex)}
            elif type(variable.given) in (int, float) and dtype is f32:
                offsets[at] = offset + 8
            else:
                self.refuse()
            self.can_repeat &= not (given.is_integer and variable.given == SMALL)  # The rest of its class is larger.
            self.can_repeat &= type(variable.given) is int or not (plan.limits and at in plan.limits.small)
        self.can_repeat &= all(offsets.keys().isdisjoint(item.leaves("parameter")) for item in fixed)
        return offsets

    def take_result(self, result: Any) -> tuple[Any, Any]:
        """What the caller gets for a result, with no stand-in left in it; and how the plan makes that."""
        slot = self._slot_of(result) if type(result) is Tensor else None
        if slot is None or slot.number not in self._arrays:
            return result, self.describe_result(result)
        given, role, stand_in = self._arrays[slot.number]
        if result is stand_in and (role == tables.OUT or type(given) is Tensor):
            return given, slot.number
        scale, remainder = divmod(stand_in.dtype.itemsize, result.dtype.itemsize)
        if remainder or result._storage is not stand_in._storage:
            self.refuse()
            return result, None
        view, template = (
            Tensor._make(arrays.view_of(given)._storage, result.dtype, result.layout, result._offset) for _ in range(2)
        )
        del template._storage, template._offset
        return view, ViewResult(slot.number, template, scale, result._offset - scale * stand_in._offset)

    def describe_result(self, result: Any) -> NewResult | None:
        slot = self._slot_of(result) if type(result) is Tensor else None
        if slot is None or slot.number < self._argument_count or result._storage.address != slot.address:
            self.can_repeat &= result is None
            return None
        self._last_uses.pop(slot.number, None)
        tensor = Tensor._make(result._storage, result.dtype, result.layout, result._offset)
        storage = dataclasses.replace(result._storage, slot=None)
        del tensor._storage, storage.address, storage.owner, storage.queue
        return NewResult(slot.number - self._argument_count, tensor, storage)

    def finish(self, results: tuple[Any, ...], is_tuple: bool, default_queue: Queue | None) -> Plan:
        releases: dict[int, list[Any]] = {}
        for slot, index in self._last_uses.items():
            if slot >= self._argument_count:
                releases.setdefault(index, []).append(
                    (Command(kind=tables.RELEASE, buffer=slot - self._argument_count), [])
                )
        pieces: list[bytes] = []
        for index, entry in enumerate(self._commands):
            for command, words in (entry, *releases.get(index, ())):
                command.size = ctypes.sizeof(command) // 8 + len(words)
                pieces += bytes(command), struct.pack(f"{len(words)}Q", *(word % 2**64 for word in words))
        holds = functools.partial(_all_hold, list(self._guards.values())) if self._guards else None
        commands, written = b"".join([*pieces, bytes(8)]), tuple(sorted(self._written))
        return Plan(commands, len(self._sizes), written, results, is_tuple, holds, default_queue, self._kept)


def record(function: Callable[..., Any], given: Sequence[Any], roles: bytes, queue: Queue | None) -> tuple[Any, Any]:
    """Call the function. Gives its result; and its plan, or None if it can have none."""
    planner = Planner(queue)
    stand_ins = list(map(planner.stand_in, given, roles))
    with recording.planned_by(planner):
        result = function(*stand_ins)
    is_tuple, used = type(result) is tuple, planner.queue
    taken = list(map(planner.take_result, result if is_tuple else [result]))
    result = tuple(item for item, _ in taken) if is_tuple else taken[0][0]
    if used is not None and used.is_held_up():
        return result, NOT_NOW
    if not planner.can_repeat:
        return result, None
    return result, planner.finish(tuple(described for _, described in taken), is_tuple, None if queue else used)


def _type_of(number: Any) -> Any:
    return find_dtype(number.dtype) if isinstance(number, np.generic) else _WEAK[type(number)]


def _copy(queue: Queue, packed: bytes, waits: bool) -> None:
    if waits:
        queue.wait_for_results()
    queue.copy(*struct.unpack("3Q", packed))


def _all_hold(guards: list[Any]) -> bool:
    for guard in guards:
        if not guard.holds():
            return False
    return True
