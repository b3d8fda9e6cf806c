"""The CPU as a device. A launch has finished when it returns."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import platform
import signal
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gridwork.core import plan as layout
from gridwork.core import settings
from gridwork.core.errors import CompileError, Error, LaunchError
from gridwork.core.plan import Binary, LaunchPlan
from gridwork.core.target import CPU_SHARED_BYTES, MAX_THREADS_PER_BLOCK
from gridwork.runtime import messages, unraised
from gridwork.runtime.cpu import large_blocks
from gridwork.runtime.cpu import threads as cpu_pool
from gridwork.runtime.device import Device, Event, Program, Queue, Triple
from gridwork.runtime.pool import LARGEST, Allocation, Lease

_CHUNKS_PER_THREAD = 32
_MOST_KEPT = 256 << 20
_JOB_START = (0,) * layout.JOB_CHUNK
_NOT_HANDLED = (None, 1)  # SIG_DFL and SIG_IGN.
# What LLVM may call where the processor has no instruction. It aborts the process if one cannot be found.
_LIBRARY_CALLS = "memset memcpy memmove bzero __bzero __chkstk".split()
_LIBRARY_CALLS += "fma fmaf floor floorf ceil ceilf trunc truncf rint rintf".split()

_YIELD = ctypes.cast(
    ctypes.CDLL("kernel32").SwitchToThread if sys.platform == "win32" else ctypes.CDLL(None).sched_yield,
    ctypes.c_void_p,
).value
_set_signal_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(
    ("PyOS_setsig", ctypes.pythonapi)
)


@functools.cache
def device() -> Device:
    import llvmlite.binding as llvm

    features = frozenset({"f64", "atomic64", "grid_sync"})
    arch = settings.cpu_model() or llvm.get_host_cpu_name()
    threads = settings.cpu_threads()
    return Device("cpu", "cpu", _name(), arch, _memory(), threads, MAX_THREADS_PER_BLOCK, CPU_SHARED_BYTES, features)


def _name() -> str:
    with contextlib.suppress(OSError), open("/proc/cpuinfo", encoding="utf-8", errors="replace") as lines:
        for line in lines:
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def _memory() -> int:
    if hasattr(os, "sysconf"):
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    kilobytes = ctypes.c_uint64()
    ctypes.CDLL("kernel32").GetPhysicallyInstalledSystemMemory(ctypes.byref(kilobytes))
    return kilobytes.value * 1024


class HostAllocation(Allocation):
    def __init__(self, size: int) -> None:
        self.size = size
        self.buffer = self._new_bytes(size + 64)
        self.address = -(-self.buffer.ctypes.data // 64) * 64

    def _new_bytes(self, size: int) -> np.ndarray:
        return np.empty(size, np.uint8)


class _LargeAllocation(HostAllocation):
    """One that is too large for a queue's pool."""

    _new_bytes = staticmethod(large_blocks.take)

    def __del__(self, is_finalizing: Any = sys.is_finalizing) -> None:
        if hasattr(self, "buffer") and not is_finalizing():
            large_blocks.give_back(self.buffer, device().memory)


class _Worker:
    """One thread's memory. With a status block each, launches from several threads do not see each other's faults."""

    def __init__(self) -> None:
        self.scratch = HostAllocation(0)
        self.record = (ctypes.c_uint64 * messages.fault_words())()
        self.status = (ctypes.c_uint64 * layout.STATUS_WORDS)()
        self.status[layout.FAULT_RECORD] = ctypes.addressof(self.record)
        self.printed: np.ndarray | None = None

    def memory(self, size: int) -> HostAllocation:
        """It is kept if it is not huge, since new pages are slow."""
        if size > _MOST_KEPT:
            return HostAllocation(size)
        if self.scratch.size < size:
            self.scratch = HostAllocation(size)
        return self.scratch

    def run(self, program: CpuProgram, job: Any, block_bytes: int) -> None:
        # This frame also keeps the memory alive at exit, when Python drops a daemon thread's `threading.local`.
        memory = self.memory(program.work_bytes + block_bytes)
        program.run(job, memory.address)


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.worker = _Worker()


_mine = _PerThread()


def load_object(image: bytes) -> Any:
    """LLVM's engine for an object file. The code lasts as long as the engine does."""
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(jit=True)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    for name in _LIBRARY_CALLS:
        if f"{name}\0".encode() in image and not llvm.address_of_symbol(name):
            raise CompileError(f"This kernel needs the C library's `{name}`, which this process does not have.")
    engine.add_object_file(llvm.ObjectFileRef.from_data(image))
    engine.finalize_object()
    return engine


class CpuProgram(Program):
    def __init__(self, binary: Binary, plan: LaunchPlan) -> None:
        self.engine = load_object(binary.image)
        self.run = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(self.engine.get_function_address("run"))
        self.interrupt = self.engine.get_function_address("interrupt")
        self.stop_address = ctypes.c_uint64.from_address(self.engine.get_global_value_address("stop_address"))
        self.plan = plan
        self.number = messages.register(plan)
        self.scratch_bytes, self.work_bytes = binary.scratch_bytes, binary.work_bytes
        self.packer = messages.packer(["Q"] * layout.JOB_PARAMETERS + messages.parameter_format(plan), slot_bytes=8)
        self.job_type = ctypes.c_uint64 * (self.packer.size // 8)

    def resident_blocks(self, threads: int, shared_bytes: int) -> int:
        return 4 * device().compute_units


class CpuEvent(Event):
    def __init__(self) -> None:
        self.time = time.perf_counter()

    def _milliseconds_until(self, later: Any) -> float:
        return (later.time - self.time) * 1000


class HostQueue(Queue):
    """Runs each launch before it returns, on the host's own memory. Faults wait, as a GPU's do."""

    uses_host_memory = True

    def __init__(self, device: Device) -> None:
        super().__init__(device)
        self._faults: dict[int, Error] = {}  # By the thread that launched.
        self._state.faults = id(self._faults)

    def _keep_fault(self, fault: Error) -> None:
        self._faults[threading.get_ident()] = fault

    def _raise_own_fault(self) -> None:
        if self._faults and (fault := self._faults.pop(threading.get_ident(), None)):
            raise fault

    def launch_and_wait(self, *launch: Any) -> None:
        self.launch(*launch)
        self._raise_own_fault()
        self.raise_inherited_faults()

    def _allocate(self, size: int) -> Allocation:
        try:
            return self._block_of(size)
        except (MemoryError, ValueError):
            raise LaunchError(f"The host has no room for {size:,} more bytes.") from None

    def _block_of(self, size: int) -> Allocation:
        return _LargeAllocation(size) if size > LARGEST else HostAllocation(size)

    def allocate_host(self, size: int) -> Allocation:
        return self.allocate(size)

    def copy(self, destination: int, source: int, size: int) -> None:
        ctypes.memmove(destination, source, size)

    def record(self) -> Event:
        return CpuEvent()

    def synchronize(self) -> None:
        self._raise_own_fault()
        for ident in list(self._faults):
            if fault := self._faults.pop(ident, None):
                raise fault

    def has_pending_messages(self) -> bool:
        return bool(self._faults)

    def __del__(self, is_finalizing: Any = sys.is_finalizing) -> None:
        if getattr(self, "_faults", None) and not is_finalizing():  # At exit, globals may be None.
            unraised.report(self)


class CpuQueue(HostQueue):
    lease_type = Lease

    def __init__(self) -> None:
        super().__init__(device())

    def load(self, binary: Binary, plan: LaunchPlan) -> Program:
        return CpuProgram(binary, plan)

    def launch(
        self, program: CpuProgram, grid: Triple, block: Triple, shared_bytes: int, values: Sequence[Any]
    ) -> None:
        self._raise_own_fault()
        mine = _mine.worker
        status = mine.status
        if program.plan.prints and mine.printed is None:
            mine.printed = np.empty(messages.PRINT_WORDS + 1, np.uint64)
            status[layout.PRINT_BUFFER], status[layout.PRINT_CAPACITY] = mine.printed.ctypes.data, messages.PRINT_WORDS
        workspace = self._workspace(program.plan, grid, block, values)
        hidden = workspace.address if workspace else 0, ctypes.addressof(status), program.number
        block_bytes = -(-(program.scratch_bytes + shared_bytes) // 64) * 64

        def job_of(chunk: int) -> Any:
            job = program.job_type()
            program.packer.pack_into(job, 0, *_JOB_START, chunk, *grid, block_bytes, _YIELD, *block, *values, *hidden)
            return job

        blocks = grid[0] * grid[1] * grid[2]
        threads = min(self.device.compute_units, blocks)
        try:
            if program.plan.needs_residency or (program.plan.spins and blocks <= program.resident_blocks(0, 0)):
                self._run_resident(program, job_of, blocks, threads, block_bytes)
            elif not program.plan.is_brief.evaluate(values, grid, block):
                job = job_of(1 if program.plan.spins else min(blocks // (threads * _CHUNKS_PER_THREAD) or 1, 1024))
                _run_interruptibly(program, job, lambda: _mine.worker.run(program, job, block_bytes), threads - 1)
            else:
                mine.run(program, job_of(blocks), block_bytes)
        finally:
            if status[layout.FAULT_LOCK] or status[layout.PRINT_USED]:
                self._collect(mine)

    def _run_resident(self, program: CpuProgram, job_of: Any, blocks: int, threads: int, block_bytes: int) -> None:
        """Each thread keeps a share of the blocks going. All must turn up, so none may be short of memory."""
        with cpu_pool.reserved(threads - 1) as helpers:
            share = -(-blocks // (helpers + 1))
            job, each = job_of(share), program.work_bytes + share * block_bytes
            try:
                memory = _mine.worker.memory((helpers + 1) * each)
            except MemoryError:
                raise LaunchError(f"The host has no room to run {blocks:,} of this kernel's blocks at once.") from None
            if helpers and program.plan.spins:
                job[layout.JOB_ALL_BLOCKS] = memory.address
                for block in range(blocks):
                    start = memory.address + (block // share + 1) * program.work_bytes + block * block_bytes
                    ctypes.c_uint64.from_address(start + program.scratch_bytes - layout.BLOCK_STATE_BYTES).value = 0
            starts = [memory.address + place * each for place in range(helpers + 1)]
            _run_interruptibly(program, job, lambda: program.run(job, starts.pop()), helpers)

    def fill(self, address: int, pattern: bytes, count: int) -> bool:
        if any(pattern):
            return False
        ctypes.memset(address, 0, len(pattern) * count)
        return True

    def _collect(self, mine: _Worker) -> None:
        status = mine.status
        fault = messages.fault_from(list(mine.record)) if status[layout.FAULT_LOCK] else None
        used = status[layout.PRINT_USED]
        status[layout.FAULT_LOCK] = status[layout.PRINT_USED] = 0
        if used and mine.printed is not None:
            words = mine.printed[: min(used, messages.PRINT_WORDS)].tolist()
            lost = messages.write_printed(words, used > messages.PRINT_WORDS, fault)
            if lost is not fault:  # No later wait is needed to see the output, so none can be counted on.
                raise lost  # type: ignore[misc]
        if fault:
            self._keep_fault(fault)


def _run_interruptibly(program: CpuProgram, job: Any, work: Callable[[], None], helpers: int) -> None:
    takes_signal = threading.get_ident() == threading.main_thread().ident
    if takes_signal:
        program.stop_address.value = ctypes.addressof(job) + 8 * layout.JOB_STOP
        previous = _set_signal_handler(signal.SIGINT, program.interrupt)
        if previous in _NOT_HANDLED:  # The program has chosen what Ctrl-C does.
            _set_signal_handler(signal.SIGINT, previous)
    try:
        cpu_pool.run_together(work, helpers) if helpers else work()
    finally:
        if takes_signal:
            _set_signal_handler(signal.SIGINT, previous)
    if job[layout.JOB_STOP]:
        signal.raise_signal(signal.SIGINT)
        raise KeyboardInterrupt  # The kernel is unfinished, even if the program's own handler lets it go on.
