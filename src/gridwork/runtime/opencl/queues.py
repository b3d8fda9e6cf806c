"""An OpenCL command queue as a queue."""

from __future__ import annotations

import ctypes
import sys
import threading
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from gridwork.core import opencl_image
from gridwork.core.errors import BarrierError, Error, LaunchError
from gridwork.core.plan import RECORD_HEADER_WORDS, Binary, LaunchPlan
from gridwork.runtime import messages, unraised, waiting
from gridwork.runtime.cpu.queues import HostAllocation
from gridwork.runtime.device import Event, Program, Queue, Triple
from gridwork.runtime.opencl import roll_call
from gridwork.runtime.opencl.buffers import locate, pool_of
from gridwork.runtime.opencl.devices import Processor
from gridwork.runtime.opencl.programs import OpenCLProgram
from gridwork.runtime.pool import Allocation

_FILL_SIZES = (1, 2, 4, 8, 16)
_SPIN_SECONDS = 0.0005  # The device may be this very processor.


def _host_bytes(address: int, size: int) -> Any:
    return memoryview((ctypes.c_char * size).from_address(address))


class OpenCLEvent(Event):
    def __init__(self, processor: Processor, handle: Any) -> None:
        self.processor, self.handle = processor, handle
        self.host_time: float | None = None  # When it passed, if the driver has no clock.

    def _wait(self) -> None:
        with self.processor.calling():
            waiting.wait(lambda: self.handle.command_execution_status <= 0, self.handle.wait, _SPIN_SECONDS)
            self.handle.wait()  # A status below zero is an error, which this raises.

    def _milliseconds_until(self, later: Any) -> float:
        if later.processor is not self.processor:
            raise LaunchError("Time can be measured only between two events of one device.")
        if self.host_time is not None:
            return 1000 * (later.host_time - self.host_time)
        with self.processor.calling():
            return (later.handle.profile.end - self.handle.profile.end) / 1e6


class OpenCLQueue(Queue):
    dlpack_type = 4  # kDLOpenCL
    _is_abandoned = False  # Whether Ctrl-C ended its last wait.

    def __init__(self, processor: Processor) -> None:
        self.processor, self.cl, self._buffers = processor, processor.cl, pool_of(processor)
        self._lock = threading.RLock()
        self._reporters: dict[int, LaunchPlan] = {}  # The plans that records not yet read may name.
        self._status: Any = None  # Each is made when a kernel first needs it.
        self._printed: Any = None
        self._roll: Any = None
        with processor.calling():
            timed = self.cl.command_queue_properties.PROFILING_ENABLE
            self.commands = self.cl.CommandQueue(processor.context, properties=timed)
        self._times_markers = processor.times_markers  # Asked now, since NVIDIA's driver would wait for any kernel.
        super().__init__(processor.device)

    @property
    def launches_cooperatively(self) -> bool:
        return False

    @property
    def driver_version(self) -> str:
        return self.processor.driver_version

    def load(self, binary: Binary, plan: LaunchPlan) -> Program:
        return OpenCLProgram(self.processor, binary, plan)

    def launch(
        self, program: OpenCLProgram, grid: Triple, block: Triple, shared_bytes: int, values: Sequence[Any]
    ) -> None:
        with self._lock, self.processor.calling():
            buffers, numbers = {}, list(values)
            for place in program.address_places:
                buffer, offset = self._locate(values[place])  # Only an empty tensor has no buffer.
                buffers[place], numbers[place] = buffer, 0 if buffer is None else offset
            arguments = program.arguments(buffers, numbers)
            workspace = self._workspace(program.plan, grid, block, values)

            def start() -> Any:
                with program.lock:
                    kernel = program.kernel(block, shared_bytes)
                    hidden = [self._hidden(name, program, workspace, shared_bytes) for name in program.hidden]
                    threads = grid[0] * block[0], grid[1] * block[1], grid[2] * block[2]
                    return kernel(self.commands, threads, block, *arguments, *hidden)

            if program.plan.needs_residency:
                roll_call.in_turn(self.processor, self.commands, start)
            else:
                start()
                self.commands.flush()

    def _locate(self, address: int) -> tuple[Any, int]:
        return locate(address, self.commands)

    def _hidden(self, name: str, program: OpenCLProgram, workspace: Any, shared_bytes: int) -> Any:
        if name == "status":
            if self._status is None:
                self._status = self.allocate(8 * (opencl_image.FAULT_RECORD + messages.fault_words()))
                self._reset_status()
            self._reporters[program.number] = program.plan
            return self._status.buffer
        if name == "printed":
            self._printed = self._printed or self.allocate(8 * (messages.PRINT_WORDS + 1))
            return self._printed.buffer
        if name == "shared":
            return program.local_memory(shared_bytes)
        if name == "roll":
            blank = roll_call.blank_roll(self.processor).tobytes()
            self._roll = self._roll or self.allocate(len(blank))
            self.fill(self._roll.address, blank, 1)
            return self._roll.buffer
        if name == "number":
            return program.number
        return workspace.buffer if name == "workspace" else program.tables

    def launch_and_wait(self, *launch: Any) -> None:
        with self._lock:
            super().launch_and_wait(*launch)

    def _allocate(self, size: int) -> Allocation:
        with self.processor.calling():
            return self._buffers.allocate(size, self.commands)

    def allocate_host(self, size: int) -> Allocation:
        try:
            return HostAllocation(size)
        except (MemoryError, ValueError):
            raise LaunchError(f"There is no room for {size:,} more bytes on the host.") from None

    def copy(self, destination: int, source: int, size: int) -> None:
        """It waits if either side is on the host."""
        if not size:
            return
        (target, start), (origin, first) = self._locate(destination), self._locate(source)
        with self.processor.calling():
            if target is not None and origin is not None:
                self.cl.enqueue_copy(self.commands, target, origin, byte_count=size, src_offset=first, dst_offset=start)
            elif target is not None:
                self.cl.enqueue_copy(self.commands, target, _host_bytes(source, size), dst_offset=start)
            elif origin is not None:
                self.cl.enqueue_copy(self.commands, _host_bytes(destination, size), origin, src_offset=first)
            else:
                ctypes.memmove(destination, source, size)

    def fill(self, address: int, pattern: bytes, count: int) -> bool:
        buffer, offset = self._locate(address)
        if len(pattern) not in _FILL_SIZES or offset % len(pattern):
            return False
        with self.processor.calling():
            element = np.frombuffer(pattern, np.uint8)
            self.cl.enqueue_fill_buffer(self.commands, buffer, element, offset, len(pattern) * count)
        return True

    def record(self) -> Event:
        event = self._mark()
        if not self._times_markers:
            event._wait()
            event.host_time = time.perf_counter()
        return event

    def order_after(self, other: Queue) -> None:
        if other is not self:
            self.wait(other._mark() if isinstance(other, OpenCLQueue) else other.record())

    def _mark(self) -> OpenCLEvent:
        with self.processor.calling():
            marker = self.cl.enqueue_marker(self.commands)
            self.commands.flush()  # Or another queue could wait for it for ever.
        return OpenCLEvent(self.processor, marker)

    def wait(self, event: Event) -> None:
        if isinstance(event, OpenCLEvent) and event.processor is self.processor:
            with self.processor.calling():
                self.cl.enqueue_barrier(self.commands, wait_for=[event.handle])
        else:
            event._wait()

    def finish(self) -> None:
        self._is_abandoned = True
        self._mark()._wait()
        self._is_abandoned = False

    def synchronize(self) -> None:
        with self._lock, self.processor.calling():
            self.finish()
            if not self._reporters:
                return
            messages.register_again(self._reporters)
            status = self._read(self._status, opencl_image.FAULT_RECORD + messages.fault_words())
            used = status[opencl_image.PRINT_USED]
            fault = _fault_from(status[opencl_image.FAULT_RECORD :]) if status[opencl_image.FAULT_LOCK] else None
            if used or fault:
                self._reset_status()
            if used:
                words = self._read(self._printed, min(used, messages.PRINT_WORDS))
                fault = messages.write_printed(words, used > messages.PRINT_WORDS, fault)
            self._reporters.clear()
            if fault:
                raise fault

    def _read(self, memory: Allocation, count: int) -> list[int]:
        words = np.empty(count, np.uint64)
        self.copy(words.ctypes.data, memory.address, words.nbytes)
        return words.tolist()

    def _reset_status(self) -> None:
        words = np.zeros(opencl_image.FAULT_RECORD, np.uint64)
        words[opencl_image.PRINT_CAPACITY] = messages.PRINT_WORDS
        self.copy(self._status.address, words.ctypes.data, words.nbytes)

    def has_pending_messages(self) -> bool:
        return bool(self._reporters)

    def is_usable(self) -> bool:
        return not self.processor.is_inherited

    def drain(self) -> None:
        """It waits even with no news, since a driver may crash if the program ends under a kernel."""
        if self.is_usable() and not self._is_abandoned:
            self.synchronize()

    def __del__(self, is_finalizing: Any = sys.is_finalizing) -> None:
        if hasattr(self, "device") and not is_finalizing():
            unraised.report(self)


def _fault_from(record: list[int]) -> Error:
    if record[1] != opencl_image.STUCK:
        return messages.fault_from(record)
    who = f"In block {tuple(record[2:5])}, thread {tuple(record[5:8])}"
    reason, present, blocks = record[RECORD_HEADER_WORDS:][:3]
    if reason == opencl_image.AT_THE_ROLL_CALL:
        return LaunchError(
            f"A kernel that waits at grid scope did nothing, since only {present:,} of its {blocks:,} blocks started. "
            "Other work has kept the rest of the device busy. Launch it again when that has finished."
        )
    if reason == opencl_image.SPINNING:
        return BarrierError(
            f"{who} gave up spinning on an atomic that never changed. OpenCL does not promise that another block runs "
            "while this one waits for it."
        )
    return BarrierError(
        f'{who} waits for threads that are at another barrier or collective. The "check" device names the lines.'
    )
