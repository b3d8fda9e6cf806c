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
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from gridwork.core.errors import LaunchError
from gridwork.core.plan import MAX_PARAMETER_BYTES, Binary, LaunchPlan
from gridwork.runtime import dlpack, messages, unraised, waiting
from gridwork.runtime.cpu import queues as cpu
from gridwork.runtime.cuda import capture as cuda_capture
from gridwork.runtime.cuda import devices as cuda_device
from gridwork.runtime.cuda import tensor_maps
from gridwork.runtime.cuda import watcher as cuda_watcher
from gridwork.runtime.cuda.capture import Capture, capture_on
from gridwork.runtime.cuda.devices import CudaProgram, Gpu
from gridwork.runtime.cuda.driver import OUT_OF_MEMORY, DriverError, LaunchConfig
from gridwork.runtime.cuda.mailbox import Mailbox
from gridwork.runtime.cuda.memory import CapturedAllocation, CudaLease, DeviceAllocation, PinnedAllocation
from gridwork.runtime.device import Device, Event, Program, Queue, Triple, live_queues
from gridwork.runtime.pool import Allocation

_NO_TIMING = 2
PARAMETER_BUFFER, PARAMETER_SIZE = 1, 2
EARLY_START = (ctypes.c_int * 18)(6, 0, 1)  # A CUlaunchAttribute: programmatic stream serialisation, allowed.
_LEGACY_STREAM = 1  # The default stream, as DLPack and the CUDA array interface number it.
_PER_THREAD_STREAM = 2  # In each thread, this names another stream.
_SPIN_SECONDS = 0.02
_MOST_DROPPED_MODULES = 64  # Past this, it is worth waiting for the GPU to unload them.


class CudaEvent(Event):
    def __init__(self, queue: CudaQueue, flags: int = 0) -> None:
        self.gpu = queue.gpu
        self.handle = self.gpu.get("cuEventCreate", flags)
        self.gpu.call("cuEventRecord", self.handle, queue.stream)

    def _wait(self) -> None:
        waiting.wait(self.has_passed, lambda: self.gpu.call("cuEventSynchronize", self.handle), _SPIN_SECONDS)

    def has_passed(self) -> bool:
        return self.gpu.has_finished("cuEventQuery", self.handle)

    def _milliseconds_until(self, later: Any) -> float:
        if later.gpu is not self.gpu:
            raise LaunchError("Time can be measured only between two events of one device.")
        return self.gpu.get("cuEventElapsedTime", self.handle, later.handle)

    def __del__(self) -> None:
        if hasattr(self, "handle") and self.gpu.can_clean_up():
            self.gpu.driver.functions["cuEventDestroy_v2"](self.handle)


# Freeing a mailbox or a stream would wait for the whole device, so those of dropped queues are used again.
_spare_streams: dict[Gpu, list[int]] = collections.defaultdict(list)
_spare_mailboxes: dict[Gpu, list[Mailbox]] = collections.defaultdict(list)
_borrowed: weakref.WeakValueDictionary[tuple[Gpu, int], CudaQueue] = weakref.WeakValueDictionary()
_borrowing = threading.RLock()


def queue_for_stream(gpu: Gpu, stream: int, owner: Any = None) -> CudaQueue:
    """The one queue that stands for another library's stream. Holding `owner` keeps the stream from being destroyed."""
    queue = _recently_borrowed(gpu, 0 if stream == _LEGACY_STREAM else stream)
    if owner is not None and stream != _PER_THREAD_STREAM:
        queue.stream_owner = owner
    return queue


def borrow_current_streams() -> None:
    """Make sure that there are queues for PyTorch's and CuPy's current streams."""
    current = []
    with contextlib.suppress(AttributeError):  # A destructor may run while either is half imported.
        if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
            current.append((torch.cuda.current_device(), torch.cuda.current_stream().cuda_stream, torch))
        if (cupy := sys.modules.get("cupy")) and cuda_device.gpus():
            current.append((cupy.cuda.Device().id, (stream := cupy.cuda.get_current_stream()).ptr, stream))
    for gpu in cuda_device.gpus() if current else ():
        for ordinal, handle, owner in current:
            if ordinal == gpu.ordinal:
                queue_for_stream(gpu, handle, owner)


def _queues_on(gpu: Gpu) -> list[CudaQueue]:
    return [queue for queue in list(live_queues) if isinstance(queue, CudaQueue) and queue.gpu is gpu]


def _any_capture(gpu: Gpu) -> Capture | None:
    """A graph that is being recorded on any stream that gridwork knows of."""
    borrow_current_streams()
    askable = (queue for queue in _queues_on(gpu) if not queue.is_transient or queue.handle == _PER_THREAD_STREAM)
    return next(filter(None, (queue.capture() for queue in askable)), None)


def clean_up(gpu: Gpu, action: Callable[[], None], find_capture: Callable[[], Capture | None] | None = None) -> None:
    """Do a destructor's work. During a recording it is put off, since it could spoil that, or free what it uses."""
    with contextlib.suppress(LaunchError):
        capture = find_capture() if find_capture else _any_capture(gpu)
        capture.clean_ups.append(functools.partial(clean_up, gpu, action)) if capture else action()


def _collect_garbage(gpu: Gpu) -> None:
    """Release what destroyed graphs kept, and unload dropped kernels if none can still be running."""
    for action in cuda_capture.end_destroyed():
        action()
    dropped = list(gpu.dropped_modules)
    if not dropped or _any_capture(gpu):
        return
    for queue in _queues_on(gpu):
        if queue._state.has_launched and len(dropped) > _MOST_DROPPED_MODULES:
            queue.finish()
        if queue._state.has_launched and not queue.is_idle():
            return
        if queue.has_failed() or (queue._mailbox and queue._mailbox.has_printed):
            return
    for module in dropped:
        if gpu.dropped_modules.pop(module, None):  # Unless another thread has it.
            gpu.call("cuModuleUnload", module)


@functools.lru_cache(maxsize=256)  # A queue must outlive its launches, to report their faults.
def _recently_borrowed(gpu: Gpu, stream: int) -> CudaQueue:
    with _borrowing:
        return _borrowed.get((gpu, stream)) or _borrowed.setdefault((gpu, stream), CudaQueue(gpu, stream))


def _reuse(spares: list[Any], make: Any) -> Any:
    try:
        return spares.pop()
    except IndexError:
        return make()


class _Joined(NamedTuple):
    """One thread's work on a queue goes to another's stream, for as long as that is being recorded."""

    thread: int
    origin: CudaQueue
    capture: Capture


class CudaQueue(Queue):
    dlpack_type = dlpack.CUDA
    pins_host_memory = True
    lease_type = CudaLease
    _mailbox: Mailbox | None = None  # Made at the first launch.
    _joined: _Joined | None = None
    _is_abandoned = False  # Whether Ctrl-C or an error ended its last wait, so that the exit should not wait again.

    def __init__(self, gpu: Gpu, stream: int | None = None) -> None:
        gpu.call("cuInit", 0)  # After a fork, this is where the user hears of it.
        self.gpu = gpu
        self.is_borrowed = self._is_watched = stream is not None
        self._stand_ins = threading.local()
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
        handle = _reuse(_spare_streams[gpu], gpu.new_stream) if stream is None else stream
        super().__init__(gpu.device)
        self._state.stream, self._state.may_be_captured = handle, bool(stream)  # The default stream cannot be.
        self.handle = self._state.stream

    @property
    def stream(self) -> int:
        joined = self._joined
        return joined.origin.handle if joined and self.capture() else self.handle

    @property
    def is_transient(self) -> bool:
        """Whether its stream can be named only during a call that was given an array on it."""
        return self.is_borrowed and self._state.stream != 0 and self.stream_owner is None

    def for_work(self) -> Queue:
        if not self.is_transient:
            return self
        if not hasattr(self._stand_ins, "queue"):
            self._stand_ins.queue = CudaQueue(self.gpu)
        self._stand_ins.queue.follow(self)
        return self._stand_ins.queue

    def is_usable(self) -> bool:
        return not self.is_transient and not self.gpu.driver.is_inherited

    def capture(self) -> Capture | None:
        """The graph of another library's that this thread's work here is being recorded into."""
        if joined := self._joined:
            if not joined.capture.is_destroyed and capture_on(self.gpu, joined.origin.handle) is joined.capture:
                return joined.capture if joined.thread == threading.get_ident() else None
            with self._lock:
                if self._joined is joined:
                    self._joined = None
                    self._state.waiters -= 1
        return capture_on(self.gpu, self.handle) if self._state.may_be_captured else None

    def _join(self, other: CudaQueue, capture: Capture) -> None:
        """A recording cannot wait for work outside it, so finish that work, and send the rest into the recording."""
        self.finish()
        with self._lock:
            self._state.waiters += self._joined is None
            self._joined = _Joined(threading.get_ident(), other._joined.origin if other._joined else other, capture)
        capture.held.append(self)

    def clean_up(self, action: Callable[[], None], may_wait: bool) -> None:
        """Do a destructor's work. If it cannot wait for the device, only a recording of this queue puts it off."""
        clean_up(self.gpu, action, None if may_wait else self.capture)

    @property
    def driver_version(self) -> str:
        return "driver for CUDA {}.{}".format(*self.gpu.driver.version)

    def load(self, binary: Binary, plan: LaunchPlan) -> Program:
        _collect_garbage(self.gpu)
        return CudaProgram(self.gpu, binary, plan)

    def launch(
        self, program: CudaProgram, grid: Triple, block: Triple, shared_bytes: int, values: Sequence[Any]
    ) -> None:
        gpu = self.gpu
        function = program.function(block[0] * block[1] * block[2], shared_bytes)
        number = messages.with_thread(program.number, threading.get_ident())
        with self._lock:
            mailbox = self._mailbox or self._open_mailbox()
            if capture := self.capture():
                if program.plan.prints:
                    raise LaunchError("A kernel that prints cannot be recorded into a CUDA graph.")
                capture.held += program, self
            elif gpu.driver.is_inherited or mailbox.record[0]:  # A forked process does not have the record's memory.
                self.synchronize()
            if program.plan.prints:
                mailbox.prepare_to_print()
            workspace = self._workspace(program.plan, grid, block, values)
            hidden = workspace.address if workspace else 0, mailbox.status, number
            program.packer.pack_into(self._parameters, 0, *values, *hidden)
            if program.plan.needs_residency or program.map_words:
                words = [word.evaluate(values, grid, block) for word in program.map_words]
                _kept, maps = tensor_maps.encode(gpu, words, hidden[0])
                self._launch_by_pointers(program, function, (*grid, *block, shared_bytes), maps)
            else:
                self._parameter_size.value = program.packer.size
                gpu.call("cuLaunchKernel", function, *grid, *block, shared_bytes, self.stream, None, self._extra)
            self._state.has_launched, self._is_abandoned = True, False
        if program.plan.prints and self.is_borrowed:
            self.synchronize()  # The stream's owner waits on it without telling us.

    def _open_mailbox(self) -> Mailbox:
        mailbox = self._mailbox = _reuse(_spare_mailboxes[self.gpu], functools.partial(Mailbox, self.gpu))
        self._state.record, self._state.status = ctypes.addressof(mailbox.record), mailbox.status
        cuda_watcher.watch(mailbox, self._clear_fault) if self._is_watched else mailbox.set_watched(False)
        return mailbox

    def watch(self) -> None:
        """Have its faults raised even from other libraries' waits, since those may now get its results."""
        for queue in (self, *self._sources):
            if isinstance(queue, CudaQueue) and not queue._is_watched:
                with queue._lock:
                    queue._is_watched = True
                    if queue._mailbox:
                        cuda_watcher.watch(queue._mailbox, queue._clear_fault)
        for queue in (self, *self._sources):
            if queue.has_failed() and not self.capture():  # That kernel may not have been held.
                queue.synchronize()

    def inherit_faults(self, other: Queue) -> None:
        super().inherit_faults(other)
        if self._is_watched and isinstance(other, CudaQueue) and not other.is_borrowed:
            other.watch()

    def _clear_fault(self) -> None:
        if not _any_capture(self.gpu):
            self.gpu.call("cuCtxSynchronize")  # A replay of a graph may be on any stream.
            self.synchronize()

    def _launch_by_pointers(self, program: CudaProgram, function: int, sizes: tuple[int, ...], maps: list[int]) -> None:
        start = ctypes.addressof(self._parameters)
        places = [start + offset for offset in program.offsets] + maps
        pointers = (ctypes.c_void_p * len(places))(*places)
        if program.plan.needs_residency:
            self.gpu.call("cuLaunchCooperativeKernel", function, *sizes, self.stream, pointers)
        else:
            config = LaunchConfig(sizes, self.stream, ctypes.addressof(EARLY_START), program.plan.starts_early)
            self.gpu.call("cuLaunchKernelEx", ctypes.byref(config), function, pointers, None)

    def launch_graph(self, executable: int) -> None:
        """The caller holds the lock."""
        if self.gpu.driver.inherited or self.has_failed():
            self.synchronize()
        self.gpu.call("cuGraphLaunch", executable, self.stream)
        self._state.has_launched = True

    def is_being_recorded(self) -> bool:
        """By its owner, into a CUDA graph of its own."""
        return self.capture() is not None

    def is_held_up(self) -> bool:
        return super().is_held_up() or self.is_being_recorded()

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
        if capture := self.capture():
            return self._make(CapturedAllocation, size, self.device, capture)
        return super().allocate(size)

    def _allocate(self, size: int) -> Allocation:
        return self._make(DeviceAllocation, size, self.device, self.handle)

    def allocate_host(self, size: int) -> Allocation:
        return self._make(PinnedAllocation, size, cpu.device())

    def _make(self, kind: Any, size: int, device: Device, *more: Any) -> Allocation:
        try:
            if size <= device.memory:
                return kind(self, max(size, 1), *more)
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
                if count:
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

    def order_after(self, other: Queue) -> None:
        if other is self or not isinstance(other, CudaQueue):
            return
        mine, theirs = self.capture(), other.capture()
        if mine and not theirs:
            other._join(self, mine)
        elif theirs and not mine:
            self._join(other, theirs)
        elif self.stream != other.stream:
            self.wait(CudaEvent(other, _NO_TIMING))

    def keep_alive(self, things: Any) -> None:
        if capture := self.capture():
            capture.held.append(things)
            return
        with self._lock:
            while self._held and self._held[0][0].has_passed():
                self._held.popleft()
            self._held.append((CudaEvent(self, _NO_TIMING), things))

    def finish(self) -> None:
        if self.capture():
            raise LaunchError(
                "A CUDA graph is being recorded, and this must wait for the GPU, as reading a result or using a host "
                "array does. Do it before or after the recording."
            )
        if self._is_watched and self._mailbox and not self.gpu.driver.is_inherited:
            with self._mailbox.waited_for():
                self._wait()
        else:
            self._wait()

    def is_idle(self) -> bool:
        return self.gpu.has_finished("cuStreamQuery", self.handle)

    def _wait(self) -> None:
        self._is_abandoned = True
        waiting.wait(self.is_idle, lambda: self.gpu.call("cuStreamSynchronize", self.handle), _SPIN_SECONDS)
        self._is_abandoned = False

    def synchronize(self) -> None:
        self._deliver()
        if self.gpu.dropped_modules or cuda_capture.captures:
            _collect_garbage(self.gpu)

    def _deliver(self) -> None:
        with self._alone():
            self.finish()
            self._held.clear()
            self._state.has_launched = False
            if self._mailbox and (fault := self._mailbox.empty()):
                raise fault

    def has_failed(self) -> bool:
        return self._mailbox is not None and not self.gpu.driver.is_inherited and self._mailbox.record[0] != 0

    def drain(self) -> None:
        if not hasattr(self, "handle") or not self.is_usable():
            return
        # A replayed CUDA graph may fail with no launch here.
        has_work = (self._state.has_launched or self._held) and not self._is_abandoned
        if (has_work or self.has_failed()) and not self.capture():
            self._deliver()

    def __del__(self) -> None:
        if hasattr(self, "handle") and self.gpu.can_clean_up():
            unraised.report(self)
            if self._is_abandoned:  # Its kernels may still use its stream and mailbox.
                return
            if self._mailbox:
                _spare_mailboxes[self.gpu].append(self._mailbox)
            if not self.is_borrowed:
                _spare_streams[self.gpu].append(self.handle)
