"""Chooses a launch's queue, and makes its arrays usable there."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Iterable
from typing import Any

import numpy as np

from gridwork.core import settings
from gridwork.core.errors import Error, LaunchError
from gridwork.core.plan import LaunchPlan
from gridwork.core.structs import number_types
from gridwork.core.tensor.tensor import Tensor
from gridwork.jit.arguments import Arguments
from gridwork.runtime import discovery, recording, write_back
from gridwork.runtime.check import note_written
from gridwork.runtime.cpu.queues import HostAllocation
from gridwork.runtime.device import Program, Queue, Triple
from gridwork.runtime.storage import DeviceStorage, as_ndarray, byte_span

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
    return current.queues[-1] if current.queues else settings.default_device()


def choose_queue(named: Queue | None, arguments: Arguments) -> Queue:
    """The context named, else where the device arrays live, else the current one."""
    chosen, place, source, fallback = named, named, None, None
    for name, tensor in arguments.tensors.values():
        memory = tensor._storage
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
    return named or (chosen or fallback or ambient_queue()).for_work()


def run_with_arrays(
    queue: Queue, plan: LaunchPlan, arguments: Arguments, launch: tuple[Program, Triple, Triple, int]
) -> None:
    """Launch in order with each array's owner. If any is a host array, wait, and bring back what was written.

    `launch` is what `queue.launch` takes before the values.
    """
    owners: dict[Queue, bool] = {}  # With whether any of its arrays is written.
    travelling: dict[int, Tensor] = {}
    held: list[Tensor] = []
    must_wait = False
    for place, (name, tensor) in arguments.tensors.items():
        memory, writes = tensor._storage, place in plan.written or place in plan.exposed
        if not memory.writable and place in plan.written:
            raise LaunchError(f"The kernel writes to `{name}`, which is read-only. Pass a copy.")
        memory.access(writes)
        if writes:
            recording.before_write(tensor)
        owner = memory.queue
        if not memory.freed_in_order:
            held.append(tensor)
        must_wait = must_wait or (memory.is_loan and writes)  # Its owner cannot know to wait.
        if owner is queue and not memory.on_host:
            continue
        if memory.is_constant and not queue.uses_host_memory:
            arguments.values[place] += _uploaded(memory, queue) - memory.address
            held.append(tensor)
            continue
        if owner is not None and owner is not queue:
            owners[owner] = writes or owners.get(owner, False)
            if writes and queue.device.kind != "check":
                note_written(tensor)
        if must_be_copied(memory, queue):
            must_wait, travelling[place] = True, tensor
        elif memory.on_host and (owner is None or owner.device is not queue.device):
            must_wait = True
    changed = {place for place in plan.written | plan.exposed if arguments.tensors[place][1]._storage.writable}
    copies = _written_copies(plan, arguments, changed) if arguments.copies else []
    for owner in owners:
        queue.follow(owner) if owner.device is queue.device else owner.wait_for_results()
    if travelling:
        queue.finish()  # A copy would wait too, but Ctrl-C could not end that.
    trip = _Visit if queue.uses_host_memory else _Trip
    trips = [trip(queue, group, arguments, changed) for group in overlapping_groups(travelling)] if travelling else []
    if not must_wait:
        queue.launch(*launch, arguments.values)
        _leave_running(queue, owners, held)
        return
    try:
        queue.launch_and_wait(*launch, arguments.values)
    except Error:  # Even after a fault, the other threads' results are kept.
        _bring_back(trips, copies)
        raise
    except BaseException:  # Ctrl-C ends the wait, but not the kernel.
        _leave_running(queue, owners, held)
        raise
    _bring_back(trips, copies)


def must_be_copied(memory: DeviceStorage, queue: Queue) -> bool:
    """Whether the kernels of `queue` cannot reach this memory where it lies."""
    if queue.uses_host_memory or not memory.on_host:
        return queue.uses_host_memory and not memory.on_host
    return not (queue.pins_host_memory and memory.queue is not None and memory.queue.device is queue.device)


def is_at_home(memory: DeviceStorage, queue: Queue) -> bool:
    """Whether work on `queue` can use this memory where it lies, with no other queue to wait for."""
    return memory.queue in (queue, None) and not must_be_copied(memory, queue)


def _leave_running(queue: Queue, owners: dict[Queue, bool], held: list[Tensor]) -> None:
    if held:
        queue.keep_alive(held)
    for owner in owners:
        if owner.device is queue.device:
            owner.order_after(queue)
    for owner, is_written in owners.items():
        if is_written:
            owner.inherit_faults(queue)


def _written_copies(plan: LaunchPlan, arguments: Arguments, changed: set[int]) -> list[tuple[np.ndarray, ...]]:
    """For each copy of a misaligned array that the kernel may change: the original, its values now, and the copy."""
    _refuse_lost_aliasing(plan, arguments)
    found: list[tuple[np.ndarray, ...]] = []
    for need, copy in arguments.copies.values():
        is_written = any(arguments.tensors[place][1]._storage.owner is copy for place in changed)
        if need.memory:
            need.memory.access(is_written)
        if is_written:
            recording.before_write(need.array)
            found.append((need.array, copy.copy(), copy))
    return found


def _refuse_lost_aliasing(plan: LaunchPlan, arguments: Arguments) -> None:
    """A copied array no longer shares memory with the others, which matters if either is written."""
    originals = {id(copy): need.array for need, copy in arguments.copies.values()}
    on_host = [
        (name, place in plan.written, id(tensor._storage.owner), tensor)
        for place, (name, tensor) in arguments.tensors.items()
        if tensor._storage.on_host
    ]
    for (a, a_written, a_key, a_tensor), (b, b_written, b_key, b_tensor) in itertools.combinations(on_host, 2):
        if (a_written or b_written) and a_key != b_key and (a_key in originals or b_key in originals):
            a_array, b_array = (as_ndarray(tensor, only_to_read=True) for tensor in (a_tensor, b_tensor))
            if np.shares_memory(originals.get(a_key, a_array), originals.get(b_key, b_array)):
                raise LaunchError(
                    f"The arguments `{a}` and `{b}` overlap, and the kernel writes to one, but a misaligned or "
                    "byte-swapped array has to be copied. Convert it first, with `.astype(...)`."
                )


def _uploaded(constant: DeviceStorage, queue: Queue) -> int:
    """The address of a constant's copy on this device, which is made once."""
    array, copies = constant.owner
    if queue.device not in copies:
        queue = discovery.side_queue(queue.device.id)
        allocation = queue.allocate(max(array.nbytes, 1))
        queue.copy(allocation.address, constant.address, array.nbytes)
        queue.synchronize()  # Any of the device's queues may use it next.
        copies.setdefault(queue.device, allocation)
    return copies[queue.device].address


def _bring_back(trips: list[_Trip | _Visit], copies: list[tuple[np.ndarray, ...]]) -> None:
    for trip in trips:
        trip.bring_back()
    for copy in copies:
        write_back.store_changes(*copy)


def overlapping_groups(tensors: dict[int, Tensor]) -> list[dict[int, Tensor]]:
    """The host's addresses and a device's are kept apart, since they may be equal."""
    groups: list[dict[int, Tensor]] = []
    spans = {place: (tensor._storage.on_host, *byte_span(tensor)) for place, tensor in tensors.items()}
    reach = False, -1
    for place in sorted(tensors, key=spans.__getitem__):
        on_host, start, end = spans[place]
        if (on_host, start) >= reach:
            groups.append({})
        groups[-1][place] = tensors[place]
        reach = max(reach, (on_host, end))
    return groups


def _extent(tensors: Iterable[Tensor]) -> tuple[int, int]:
    starts, ends = zip(*map(byte_span, tensors), strict=True)
    return min(starts), max(ends)


def _unit(tensors: Iterable[Tensor]) -> str:
    """An unsigned type as wide as their narrowest number."""
    return f"u{min(dtype.real.itemsize for tensor in tensors for dtype in number_types(tensor.dtype))}"


class _Trip:
    """Host arrays that overlap go to the device as one piece, so that they overlap there too."""

    def __init__(self, queue: Queue, tensors: dict[int, Tensor], arguments: Arguments, changed: set[int]) -> None:
        start, end = _extent(tensors.values())
        self.queue, self.allocation = queue, queue.allocate(end - start + _ALIGNMENT)
        self.shift = self.allocation.address + start % _ALIGNMENT - start
        queue.copy(start + self.shift, start, end - start)
        for place in tensors:
            arguments.values[place] += self.shift
        self.written = [tensors[place] for place in changed & tensors.keys() if tensors[place].size]
        if self.written:
            self.start, self.end = _extent(self.written)
            self.before = queue.allocate(self.end - self.start)
            queue.copy(self.before.address, self.start + self.shift, self.end - self.start)

    def bring_back(self) -> None:
        if self.written:
            original = write_back.host_bytes(self.start, self.end - self.start).view(_unit(self.written))
            write_back.download_changes(self.queue, original, self.before.address, self.start + self.shift)


class _Visit:
    """The other way: GPU arrays come to the host for one launch on the `check` device."""

    def __init__(self, queue: Queue, tensors: dict[int, Tensor], arguments: Arguments, changed: set[int]) -> None:
        self.owner = next(iter(tensors.values()))._storage.queue
        self.start, end = _extent(tensors.values())
        self.size = end - self.start
        self.before = self._download()
        self.is_written = not changed.isdisjoint(tensors)
        self.allocation = HostAllocation(self.size + _ALIGNMENT)
        shift = self.allocation.address + self.start % _ALIGNMENT - self.start
        self.after = write_back.host_bytes(self.start + shift, self.size)
        self.after[...] = self.before
        for place in tensors:
            arguments.values[place] += shift

    def _download(self) -> np.ndarray:
        found = np.empty(self.size, np.uint8)
        self.owner.copy(found.ctypes.data, self.start, self.size)
        self.owner.synchronize()
        return found

    def bring_back(self) -> None:
        if self.is_written:
            current = self._download()
            write_back.store_changes(current, self.before, self.after)
            self.owner.copy(self.start, current.ctypes.data, self.size)
            self.owner.synchronize()
