"""What a device is, and what a queue on one can do."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from gridwork.core.errors import LaunchError
from gridwork.core.expression import Expression
from gridwork.core.plan import Binary, LaunchPlan
from gridwork.core.target import MOST_RESIDENT_ON_HOST
from gridwork.runtime import pool
from gridwork.runtime.pool import Allocation

Triple = tuple[int, int, int]


@dataclass(frozen=True)
class Device:
    """Something that runs kernels. `id` is the name to give `DeviceContext`."""

    __module__ = "gridwork"

    id: str
    kind: str
    name: str
    arch: str
    memory: int  # In bytes.
    compute_units: int
    max_threads_per_block: int
    max_shared_bytes: int
    features: frozenset[str] = field(repr=False)


class Program:
    """Compiled code, loaded on one device."""

    plan: LaunchPlan
    requires: list[tuple[Expression, str]] | None = None  # The plan's, on this device.
    registers: int | None = None
    local_bytes: int | None = None

    def resident_blocks(self, threads: int, shared_bytes: int) -> int:
        """How many blocks keep the device full."""
        raise NotImplementedError

    def most_resident_blocks(self, threads: int, shared_bytes: int) -> int:
        return MOST_RESIDENT_ON_HOST


class Event:
    """A moment in a queue's order."""

    __module__ = "gridwork"

    _queue: Queue | None = None

    def synchronize(self) -> None:
        """Wait until the work before this event has finished. If a kernel on its queue has failed, raise its error."""
        self._wait()
        if self._queue is not None and self._queue.has_failed():
            self._queue.synchronize()

    def _wait(self) -> None:
        """On the host, work has finished once it is queued."""

    def elapsed_ms(self, later: Event) -> float:
        """Wait for both events, and give the milliseconds from this one to `later`."""
        if type(later) is not type(self):
            raise LaunchError("Time can be measured only between two events of one device.")
        self.synchronize()
        later.synchronize()
        return self._milliseconds_until(later)

    def _milliseconds_until(self, later: Any) -> float:
        raise NotImplementedError


class QueueState(ctypes.Structure):
    """What a queue shares with native launchers. Both sides change it only while they hold the GIL."""

    _fields_ = (
        # These four are the addresses of objects that the queue holds.
        ("device", ctypes.c_int64),
        ("pool", ctypes.c_int64),
        ("lease_type", ctypes.c_int64),
        ("faults", ctypes.c_int64),  # On the CPU, the dict of those that wait to be raised.
        ("waiters", ctypes.c_int64),  # While there are any, launches go through Python and its lock.
        # The rest are CUDA's.
        ("stream", ctypes.c_uint64),
        ("status", ctypes.c_uint64),  # The mailbox's two addresses, once there is one.
        ("record", ctypes.c_uint64),
        ("has_launched", ctypes.c_int64),
        ("launching", ctypes.c_int64),  # How many native launches are in the driver.
        ("may_be_captured", ctypes.c_int64),  # Whether its owner could be recording a graph.
    )


class Queue:
    """Work that runs in order on one device."""

    uses_host_memory = False  # Whether kernels here reach host arrays in place.
    pins_host_memory = False  # Whether they reach what `allocate_host` gives.
    dlpack_type: int  # What DLPack calls its device, unless it uses the host's memory.
    lease_type: type[pool.Lease] | None = None  # If it keeps dropped memory in a pool.

    def __init__(self, device: Device) -> None:
        self.device = device
        self.context: Any = None  # The `DeviceContext` that users see.
        self._sources: weakref.WeakSet[Queue] = weakref.WeakSet()  # Those whose results its work has used.
        self._pool = pool.new_pool() if self.lease_type else ()
        self._state = QueueState(id(device), id(self._pool), id(self.lease_type))
        self.state_address = ctypes.addressof(self._state)
        live_queues.add(self)

    @property
    def stream(self) -> int | None:
        """The CUDA stream that its work goes to."""
        return None

    @property
    def launches_cooperatively(self) -> bool:
        """Whether it starts all blocks together, so that a wait at grid scope costs less than a second launch."""
        return "grid_sync" in self.device.features

    @property
    def driver_version(self) -> str:
        return "no driver"

    def for_work(self) -> Queue:
        """Where work on its arrays runs, and to which the results belong."""
        return self

    def load(self, binary: Binary, plan: LaunchPlan) -> Program:
        """The result works on any queue of this device."""
        raise NotImplementedError

    def launch(self, program: Any, grid: Triple, block: Triple, shared_bytes: int, values: Sequence[Any]) -> None:
        raise NotImplementedError

    def _workspace(self, plan: LaunchPlan, grid: Triple, block: Triple, values: Sequence[Any]) -> Allocation | None:
        if plan.workspace is None:
            return None
        memory = self.allocate(plan.workspace.total_bytes.evaluate(values, grid, block))
        if zeroed := plan.workspace.zeroed_bytes.evaluate(values, grid, block):
            self.fill(memory.address, b"\0", zeroed)
        return memory

    def launch_and_wait(self, *launch: Any) -> None:
        """Raises this launch's fault, even while other threads use the queue."""
        self.launch(*launch)
        self.wait_for_results()

    def allocate(self, size: int) -> Allocation:
        if self.lease_type is None or size > pool.LARGEST:
            return self._new_block(size)
        spares = self._pool[pool.size_class(size)]
        try:
            return self.lease_type(spares.pop(), spares)
        except IndexError:
            pass
        spares.blocks.add(block := self._new_block(spares.size))
        return self.lease_type(block, spares)

    def _new_block(self, size: int) -> Allocation:
        try:
            return self._allocate(size)
        except LaunchError:  # There may be room once the pools have been emptied.
            for queue in list(live_queues):
                for spares in queue._pool if queue.device is self.device else ():
                    spares.release()
        return self._allocate(size)

    def _allocate(self, size: int) -> Allocation:
        raise NotImplementedError

    def allocate_host(self, size: int) -> Allocation:
        raise NotImplementedError

    def copy(self, destination: int, source: int, size: int) -> None:
        """Copy between any of this device's and the host's addresses. Ordinary host memory may be reused on return."""
        raise NotImplementedError

    def fill(self, address: int, pattern: bytes, count: int) -> bool:
        """Repeat `pattern`, if there is a way that needs no kernel. Give whether there was."""
        return False

    def record(self) -> Event:
        raise NotImplementedError

    def wait(self, event: Event) -> None:
        event._wait()

    def order_after(self, other: Queue) -> None:
        """Make later work here wait for what `other` has now."""
        if other is not self:
            self.wait(other.record())

    def follow(self, other: Queue) -> None:
        """Likewise, for work that uses the results of `other`."""
        if other is not self:
            self.order_after(other)
            self.inherit_faults(other)

    def inherit_faults(self, other: Queue) -> None:
        """Have the faults of `other` raised when results are read from here."""
        self._sources.update({other, *other._sources} - {self})

    def keep_alive(self, things: Any) -> None:
        """Hold `things` until the work queued so far has finished."""

    def synchronize(self) -> None:
        """Wait, then write what kernels printed, and raise the fault that one reported."""
        raise NotImplementedError

    def wait_for_results(self) -> None:
        """Synchronize before the host reads something, which the faults of its sources would have spoilt too."""
        self.synchronize()
        self.raise_inherited_faults()

    def raise_inherited_faults(self) -> None:
        for source in list(self._sources) if self._sources else ():
            if source.has_failed():
                source.synchronize()
            self._sources.discard(source)

    def finish(self) -> None:
        """Only wait. Ctrl-C ends this wait, where it would not end a copy's."""

    def has_pending_messages(self) -> bool:
        """Whether `synchronize` could print or raise."""
        raise NotImplementedError

    def has_failed(self) -> bool:
        """Whether a fault is known, without waiting."""
        return self.has_pending_messages()

    def is_held_up(self) -> bool:
        """Whether its work is not going straight to the device just now, as when a CUDA graph is being recorded."""
        return self._state.waiters != 0

    def is_usable(self) -> bool:
        """False if the driver's queue may be gone, as after a fork."""
        return True

    def drain(self) -> None:
        """The last wait, when the queue is dropped or the program ends."""
        if self.has_pending_messages():
            self.synchronize()


live_queues: weakref.WeakSet[Queue] = weakref.WeakSet()
