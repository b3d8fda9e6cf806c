"""A CUDA stream as a queue."""

from __future__ import annotations

import collections
import contextlib
import ctypes
import functools
import sys
import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

from gridwork.core.errors import LaunchError
from gridwork.core.plan import MAX_PARAMETER_BYTES, Binary, LaunchPlan
from gridwork.runtime import cpu, dlpack
from gridwork.runtime.cuda_device import CudaProgram, Gpu
from gridwork.runtime.cuda_driver import NOT_READY, OUT_OF_MEMORY, DriverError, LaunchConfig
from gridwork.runtime.cuda_mailbox import PORTABLE_AND_MAPPED, Mailbox
from gridwork.runtime.device import Allocation, Device, Event, Program, Queue, Triple, report_unseen

_NO_TIMING = 2
PARAMETER_BUFFER, PARAMETER_SIZE = 1, 2
_EARLY_START = (ctypes.c_int * 18)(6, 0, 1)  # A CUlaunchAttribute: programmatic stream serialisation, allowed.
_LEGACY_STREAM = 1  # The default stream, as DLPack and the CUDA array interface number it.


class CudaEvent(Event):
    def __init__(self, queue: CudaQueue, flags: int = 0) -> None:
        self.gpu = queue.gpu
        self.handle = self.gpu.get("cuEventCreate", flags)
        self.gpu.call("cuEventRecord", self.handle, queue.stream)

    def _wait(self) -> None:
        self.gpu.call("cuEventSynchronize", self.handle)

    def has_passed(self) -> bool:
        return self.gpu.driver.functions["cuEventQuery"](self.handle) != NOT_READY

    def _milliseconds_until(self, later: Any) -> float:
        if later.gpu is not self.gpu:
            raise LaunchError("Time can be measured only between two events of one device.")
        return self.gpu.get("cuEventElapsedTime", self.handle, later.handle)

    def __del__(self) -> None:
        if hasattr(self, "handle") and self.gpu.can_clean_up():
            self.gpu.driver.functions["cuEventDestroy_v2"](self.handle)


class DeviceAllocation(Allocation):
    def __init__(self, queue: CudaQueue, size: int) -> None:
        self.queue = queue
        self.borrowers: set[CudaQueue] = set()  # Other libraries' streams that were given this memory.
        gpu = queue.gpu
        size += -size % 16  # A `cp.async` of part of the last 16 bytes counts, for `compute-sanitizer`, as reading all.
        if gpu.pool:
            self.address = gpu.get("cuMemAllocFromPoolAsync", size, gpu.pool, queue.stream)
        else:
            self.address = gpu.get("cuMemAlloc_v2", size)

    def take_back(self) -> None:
        """Make its queue's later work wait for the streams that it was lent to."""
        while self.borrowers:
            borrower = self.borrowers.pop()
            borrower.finish_if_it_exists() if borrower.may_be_destroyed else self.queue.follow(borrower)

    def __del__(self) -> None:
        gpu = self.queue.gpu
        if hasattr(self, "address") and gpu.can_clean_up():
            with contextlib.suppress(LaunchError):
                self.take_back()
                if gpu.pool:
                    gpu.call("cuMemFreeAsync", self.address, self.queue.stream)
                else:
                    gpu.call("cuMemFree_v2", self.address)


class PinnedAllocation(Allocation):
    def __init__(self, queue: CudaQueue, size: int) -> None:
        self.queue = queue
        self.address = queue.gpu.get("cuMemHostAlloc", size, PORTABLE_AND_MAPPED)

    def __del__(self) -> None:
        if hasattr(self, "address") and self.queue.gpu.can_clean_up():
            with contextlib.suppress(LaunchError):
                self.queue.finish_if_it_exists()
                self.queue.gpu.call("cuMemFreeHost", self.address)


# Freeing a mailbox or a stream would wait for the whole device, so those of dropped queues are used again.
_spare_streams: dict[Gpu, list[int]] = collections.defaultdict(list)
_spare_mailboxes: dict[Gpu, list[Mailbox]] = collections.defaultdict(list)
_borrowed: weakref.WeakValueDictionary[tuple[Gpu, int], CudaQueue] = weakref.WeakValueDictionary()
_borrowing = threading.RLock()


def queue_for_stream(gpu: Gpu, stream: int, owner: Any = None) -> CudaQueue:
    """The one queue that stands for another library's stream. Holding `owner` keeps the stream from being destroyed."""
    queue = _recently_borrowed(gpu, 0 if stream == _LEGACY_STREAM else stream)
    if owner is not None:
        queue.stream_owner = owner
    return queue


@functools.lru_cache(maxsize=256)  # A queue must outlive its launches, to report their faults.
def _recently_borrowed(gpu: Gpu, stream: int) -> CudaQueue:
    with _borrowing:
        return _borrowed.get((gpu, stream)) or _borrowed.setdefault((gpu, stream), CudaQueue(gpu, stream))


def _reuse(spares: list[Any], make: Any) -> Any:
    try:
        return spares.pop()
    except IndexError:
        return make()


class QueueState(ctypes.Structure):
    """What a queue shares with native launchers. Both sides change it only while they hold the GIL."""

    _fields_ = (
        ("stream", ctypes.c_uint64),
        ("status", ctypes.c_uint64),  # The mailbox's two addresses, once there is one.
        ("record", ctypes.c_uint64),
        ("has_launched", ctypes.c_uint64),
        ("launching", ctypes.c_uint64),  # How many native launches are in the driver.
        ("waiters", ctypes.c_uint64),  # While there are any, launches go through Python and its lock.
    )


class CudaQueue(Queue):
    stream: int
    dlpack_type = dlpack.CUDA
    _mailbox: Mailbox | None = None  # Made at the first launch.

    def __init__(self, gpu: Gpu, stream: int | None = None) -> None:
        gpu.call("cuInit", 0)  # After a fork, this is where the user hears of it.
        super().__init__(gpu.device)
        self.gpu = gpu
        self.is_borrowed = stream is not None
        self.stream_owner: Any = None
        self._lock = threading.RLock()
        self._held: collections.deque[tuple[CudaEvent, Any]] = collections.deque()
        self._parameter_size = ctypes.c_size_t()
        self._parameters = ctypes.create_string_buffer(MAX_PARAMETER_BYTES)
        self._extra = (ctypes.c_void_p * 5)(
            PARAMETER_BUFFER,
            ctypes.addressof(self._parameters),
            PARAMETER_SIZE,
            ctypes.addressof(self._parameter_size),
        )
        self._state = QueueState()
        self.state_address = ctypes.addressof(self._state)
        self.stream = self.handle = self._state.stream = (
            _reuse(_spare_streams[gpu], gpu.new_stream) if stream is None else stream
        )

    @property
    def may_be_destroyed(self) -> bool:
        return self.is_borrowed and self.stream != 0 and self.stream_owner is None

    def is_usable(self) -> bool:
        return not self.may_be_destroyed and not self.gpu.driver.is_inherited

    def load(self, binary: Binary, plan: LaunchPlan) -> Program:
        return CudaProgram(self.gpu, binary, plan)

    def launch(
        self, program: CudaProgram, grid: Triple, block: Triple, shared_bytes: int, values: Sequence[Any]
    ) -> None:
        gpu = self.gpu
        function = program.function(block[0] * block[1] * block[2], shared_bytes)
        with self._lock:
            mailbox = self._mailbox or self._open_mailbox()
            if gpu.driver.is_inherited or mailbox.record[0]:  # A forked process does not have the record's memory.
                self.synchronize()
            if program.plan.prints:
                mailbox.prepare_to_print()
            workspace = self._workspace(program.plan, grid, block, values)
            hidden = workspace.address if workspace else 0, mailbox.status, program.number
            program.packer.pack_into(self._parameters, 0, *values, *hidden)
            if program.plan.needs_residency or program.tensor_maps:
                maps = program.tensor_maps.encode(values, grid, block, hidden[0]) if program.tensor_maps else None
                self._launch_by_pointers(program, function, (*grid, *block, shared_bytes), maps)
            else:
                self._parameter_size.value = program.packer.size
                gpu.call("cuLaunchKernel", function, *grid, *block, shared_bytes, self.stream, None, self._extra)
            self._state.has_launched = True
        if program.plan.prints and self.is_borrowed:
            self.synchronize()  # The stream's owner waits on it without telling us.

    def _open_mailbox(self) -> Mailbox:
        mailbox = self._mailbox = _reuse(_spare_mailboxes[self.gpu], functools.partial(Mailbox, self.gpu))
        self._state.record, self._state.status = ctypes.addressof(mailbox.record), mailbox.status
        return mailbox

    def _launch_by_pointers(self, program: CudaProgram, function: int, sizes: tuple[int, ...], maps: Any) -> None:
        start = ctypes.addressof(self._parameters)
        places = [start + offset for offset in program.offsets] + (maps.addresses if maps else [])
        pointers = (ctypes.c_void_p * len(places))(*places)
        if program.plan.needs_residency:
            self.gpu.call("cuLaunchCooperativeKernel", function, *sizes, self.stream, pointers)
        else:
            config = LaunchConfig(sizes, self.stream, ctypes.addressof(_EARLY_START), program.plan.starts_early)
            self.gpu.call("cuLaunchKernelEx", ctypes.byref(config), function, pointers, None)

    def launch_graph(self, executable: int) -> None:
        """The caller holds the lock."""
        if self.gpu.driver.inherited or self.has_failed():
            self.synchronize()
        self.gpu.call("cuGraphLaunch", executable, self.stream)
        self._state.has_launched = True

    def is_being_recorded(self) -> bool:
        """By its owner, into a CUDA graph of its own."""
        if not (self.is_borrowed and self.stream):
            return False
        status = ctypes.c_int()
        self.gpu.call("cuStreamIsCapturing", self.stream, ctypes.byref(status))
        return bool(status)

    def launch_and_wait(self, *launch: Any) -> None:
        with self._alone():
            super().launch_and_wait(*launch)

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        """No other thread launches meanwhile."""
        with self._lock:
            self._state.waiters += 1
            try:
                while self._state.launching and not self.gpu.driver.is_inherited:
                    time.sleep(0)
                yield
            finally:
                self._state.waiters -= 1

    def allocate(self, size: int) -> Allocation:
        return self._allocate(DeviceAllocation, size, self.device)

    def allocate_host(self, size: int) -> Allocation:
        return self._allocate(PinnedAllocation, size, cpu.device())

    def _allocate(self, kind: Any, size: int, device: Device) -> Allocation:
        try:
            if size <= device.memory:
                return kind(self, max(size, 1))
        except DriverError as error:
            if error.code != OUT_OF_MEMORY:
                raise
        raise LaunchError(
            f"There is no room for {size:,} more bytes on {device.id}, which has {device.memory:,} in all."
        )

    def copy(self, destination: int, source: int, size: int) -> None:
        if size:
            self.gpu.call("cuMemcpyAsync", destination, source, size, self.stream)

    def fill(self, address: int, pattern: bytes, count: int) -> bool:
        for width in (1, 2, 4):
            repeats = len(pattern) // width
            if repeats and pattern == pattern[:width] * repeats:
                value = int.from_bytes(pattern[:width], sys.byteorder)
                self.gpu.call(f"cuMemsetD{8 * width}Async", address, value, count * repeats, self.stream)
                return True
        return False

    def record(self) -> Event:
        return CudaEvent(self)

    def wait(self, event: Event) -> None:
        if isinstance(event, CudaEvent):
            self.gpu.call("cuStreamWaitEvent", self.stream, event.handle, 0)
        else:
            event._wait()

    def follow(self, other: Queue) -> None:
        if other is not self and isinstance(other, CudaQueue):
            self.wait(CudaEvent(other, _NO_TIMING))

    def keep_alive(self, things: Any) -> None:
        with self._lock:
            while self._held and self._held[0][0].has_passed():
                self._held.popleft()
            self._held.append((CudaEvent(self, _NO_TIMING), things))

    def finish(self) -> None:
        self.gpu.call("cuStreamSynchronize", self.stream)

    def finish_if_it_exists(self) -> None:
        """To name a destroyed stream may crash the driver, so if this one could be, wait for them all."""
        self.gpu.call("cuCtxSynchronize") if self.may_be_destroyed else self.finish()

    def synchronize(self) -> None:
        with self._alone():
            self.finish()
            self._deliver()

    def _deliver(self) -> None:
        self._held.clear()
        self._state.has_launched = False
        if self._mailbox and (fault := self._mailbox.empty()):
            raise fault

    def has_failed(self) -> bool:
        return self._mailbox is not None and self._mailbox.record[0] != 0

    def drain(self) -> None:
        if not hasattr(self, "stream") or self.gpu.driver.is_inherited:
            return
        # A replayed CUDA graph may fail with no launch here.
        if self._state.has_launched or self._held or self.has_failed():
            self.finish_if_it_exists()
            self._deliver()

    def __del__(self) -> None:
        if hasattr(self, "stream") and self.gpu.can_clean_up():
            report_unseen(self)
            if self._mailbox:
                _spare_mailboxes[self.gpu].append(self._mailbox)
            if not self.is_borrowed:
                _spare_streams[self.gpu].append(self.stream)
