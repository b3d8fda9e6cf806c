"""Chooses a launch's queue, and makes its arrays usable there."""

from __future__ import annotations

import itertools
import threading
from typing import Any

import numpy as np

from gridwork.core import settings
from gridwork.core.errors import LaunchError
from gridwork.core.plan import LaunchPlan
from gridwork.core.tensor import Tensor
from gridwork.jit.arguments import Arguments
from gridwork.runtime import discovery
from gridwork.runtime.check import note_written
from gridwork.runtime.cpu import HostAllocation
from gridwork.runtime.device import Program, Queue, Triple
from gridwork.runtime.memory import RealMemory, address_of, as_ndarray, byte_span

_ALIGNMENT = 256


class _Current(threading.local):
    def __init__(self) -> None:
        self.queues: list[Queue] = []


current = _Current()


def ambient_queue() -> Queue:
    """Where work goes that names no context and has no device arrays."""
    return current.queues[-1] if current.queues else discovery.default_queue(settings.default_device() or "cpu")


def ambient_key() -> Any:
    """Changes when `ambient_queue` would, and is quicker."""
    return current.queues[-1] if current.queues else settings.stored.get(settings.STORED_DEVICE)


def choose_queue(named: Queue | None, arguments: Arguments) -> Queue:
    """The context named, else where the device arrays live, else the current one."""
    chosen, place, source, fallback = named, named, None, None
    for name, tensor in arguments.tensors.values():
        memory = tensor._memory
        if memory.on_host:
            fallback = fallback or memory.queue
            continue
        if discovery.checks_everything():  # Another library's GPU array does not take the launch away from it.
            return named if named is not None and named.uses_host_memory else ambient_queue()
        if place is None:
            place, source = memory.queue, name
        elif memory.queue.device is not place.device:
            reason = f"`{source}` is on" if source else "the launch names"
            raise LaunchError(
                f"The argument `{name}` is on {memory.queue.device.id}, but {reason} {place.device.id}. "
                "Copy it with `.to(ctx)`."
            )
        if chosen is None and not memory.is_loan:
            chosen = memory.queue
    if chosen is None and place is not None:  # Any queue of their device suits arrays that have no stream.
        chosen = current.queues[-1] if current.queues and current.queues[-1].device is place.device else place
    return chosen or fallback or ambient_queue()


def run_with_arrays(
    queue: Queue, plan: LaunchPlan, arguments: Arguments, launch: tuple[Program, Triple, Triple, int]
) -> None:
    """Launch in order with each array's owner. If any is a host array, wait, and bring back what was written.

    `launch` is what `queue.launch` takes before the values.
    """
    owners: set[Queue] = set()
    travelling: dict[int, Tensor] = {}
    must_wait = must_hold = False
    for place, (name, tensor) in arguments.tensors.items():
        memory = tensor._memory
        if not memory.writable and place in plan.written:
            raise LaunchError(f"The kernel writes to `{name}`, which is read-only. Pass a copy.")
        memory.access(writes=place in plan.written or place in plan.exposed)
        must_hold = must_hold or not memory.freed_in_order
        must_wait = must_wait or (memory.is_loan and place in plan.written)  # Its owner cannot know to wait.
        if memory.queue is queue:
            continue
        if memory.is_constant and not queue.uses_host_memory:
            arguments.values[place] += _uploaded(memory, queue) - memory.address
            must_hold = True
            continue
        if memory.queue is not None:
            owners.add(memory.queue)
            if place in plan.written and queue.device.kind != "check":
                note_written(tensor)
        if memory.on_host and (memory.queue is None or memory.queue.device is not queue.device):
            must_wait = True
            if not queue.uses_host_memory:
                travelling[place] = tensor
        elif queue.uses_host_memory and not memory.on_host:
            must_wait, travelling[place] = True, tensor
    if arguments.copies:
        _refuse_lost_aliasing(plan, arguments)
    for owner in owners:
        queue.follow(owner) if owner.device is queue.device else owner.synchronize()
    trip = _Visit if queue.uses_host_memory else _Trip
    trips = [trip(queue, group, arguments) for group in _overlapping_groups(travelling)] if travelling else []
    if must_wait:
        try:
            queue.launch_and_wait(*launch, arguments.values)
        finally:  # Even after a fault, the other threads' results are kept.
            if trips or arguments.copies:
                _bring_back(queue, plan, arguments, trips)
        return
    queue.launch(*launch, arguments.values)
    for owner in owners:
        owner.follow(queue)
    if must_hold:
        queue.keep_alive(arguments.tensors)


def _refuse_lost_aliasing(plan: LaunchPlan, arguments: Arguments) -> None:
    """A copied array no longer shares memory with the others, which matters if either is written."""
    originals = {id(copy): original for original, copy in arguments.copies.values()}
    on_host = [
        (name, place in plan.written, id(tensor._memory.owner), tensor)
        for place, (name, tensor) in arguments.tensors.items()
        if tensor._memory.on_host
    ]
    for (a, a_written, a_key, a_tensor), (b, b_written, b_key, b_tensor) in itertools.combinations(on_host, 2):
        if (a_written or b_written) and a_key != b_key and (a_key in originals or b_key in originals):
            a_array, b_array = (as_ndarray(tensor, only_to_read=True) for tensor in (a_tensor, b_tensor))
            if np.shares_memory(originals.get(a_key, a_array), originals.get(b_key, b_array)):
                raise LaunchError(
                    f"The arguments `{a}` and `{b}` overlap, and the kernel writes to one, but a misaligned or "
                    "byte-swapped array has to be copied. Convert it first, with `.astype(...)`."
                )


def _uploaded(constant: RealMemory, queue: Queue) -> int:
    """The address of a constant's copy on this device, which is made once."""
    array, copies = constant.owner
    if queue.device not in copies:
        allocation = queue.allocate(max(array.nbytes, 1))
        queue.copy(allocation.address, constant.address, array.nbytes)
        queue.synchronize()  # Any of the device's queues may use it next.
        copies.setdefault(queue.device, allocation)
    return copies[queue.device].address


def _bring_back(queue: Queue, plan: LaunchPlan, arguments: Arguments, trips: list[_Trip | _Visit]) -> None:
    changed = {place for place in plan.written | plan.exposed if arguments.tensors[place][1]._memory.writable}
    for trip in trips:
        trip.start_back(changed)
    if trips:
        queue.record().synchronize()
    for trip in trips:
        trip.finish()
    for original, copy in arguments.copies.values():
        if any(arguments.tensors[place][1]._memory.owner is copy for place in changed):
            original[...] = copy


def _overlapping_groups(tensors: dict[int, Tensor]) -> list[dict[int, Tensor]]:
    groups: list[dict[int, Tensor]] = []
    reach = -1
    for place in sorted(tensors, key=lambda key: byte_span(tensors[key])):
        start, end = byte_span(tensors[place])
        if start >= reach:
            groups.append({})
        groups[-1][place] = tensors[place]
        reach = max(reach, end)
    return groups


class _Trip:
    """Host arrays that overlap go to the device as one piece, so that they overlap there too."""

    def __init__(self, queue: Queue, tensors: dict[int, Tensor], arguments: Arguments) -> None:
        self.queue, self.tensors = queue, tensors
        spans = [byte_span(tensor) for tensor in tensors.values()]
        start, end = min(span[0] for span in spans), max(span[1] for span in spans)
        self.allocation = queue.allocate(end - start + _ALIGNMENT)
        self.shift = self.allocation.address + start % _ALIGNMENT - start
        self.landed: list[tuple[Tensor, Tensor]] = []
        queue.copy(start + self.shift, start, end - start)
        for place in tensors:
            arguments.values[place] += self.shift

    def start_back(self, changed: set[int]) -> None:
        for place, tensor in self.tensors.items():
            if place not in changed:
                continue
            start, end = byte_span(tensor)
            if tensor.layout._is_dense() or tensor.T.layout._is_dense():
                self.queue.copy(start, start + self.shift, end - start)
                continue
            # The gaps between its elements are not this launch's to write.
            landing = HostAllocation(end - start)
            self.queue.copy(landing.address, start + self.shift, end - start)
            memory = RealMemory(landing.address + address_of(tensor) - start, landing, None, on_host=True)
            self.landed.append((tensor, Tensor._make(memory, tensor.dtype, tensor.layout)))

    def finish(self) -> None:
        for tensor, copy in self.landed:
            np.copyto(as_ndarray(tensor), as_ndarray(copy))


class _Visit:
    """The other way: GPU arrays come to the host for one launch on the `check` device."""

    def __init__(self, queue: Queue, tensors: dict[int, Tensor], arguments: Arguments) -> None:
        self.spans = {place: byte_span(tensor) for place, tensor in tensors.items()}
        start, end = min(span[0] for span in self.spans.values()), max(span[1] for span in self.spans.values())
        self.owner = next(iter(tensors.values()))._memory.queue
        self.allocation = HostAllocation(end - start + _ALIGNMENT)
        self.shift = self.allocation.address + start % _ALIGNMENT - start
        self.owner.copy(start + self.shift, start, end - start)
        self.owner.synchronize()
        for place in tensors:
            arguments.values[place] += self.shift

    def start_back(self, changed: set[int]) -> None:
        for start, end in (self.spans[place] for place in changed & self.spans.keys()):
            self.owner.copy(start, start + self.shift, end - start)

    def finish(self) -> None:
        self.owner.synchronize()
