"""A device's memory.

OpenCL 1.2 has buffers but no addresses. So each buffer is given a range of numbers that no host address can be in, and
a launch turns each address back into a buffer and an offset.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
from dataclasses import dataclass
from typing import Any

from gridwork.core.errors import LaunchError
from gridwork.runtime.opencl.devices import Processor
from gridwork.runtime.pool import Allocation

_RANGE_BITS = 41  # A buffer starts in the middle of its range, since an empty view may lie before it.
_FIRST_RANGE = 1 << 62 - _RANGE_BITS
_MOST_KEPT = 64


@dataclass(eq=False)
class _Buffer:
    handle: Any
    size: int
    commands: Any  # The only queue that has used it, or None.


_buffers: dict[int, _Buffer] = {}  # By range.
_new_ranges = itertools.count(_FIRST_RANGE)
_spare_ranges: list[int] = []


class BufferAllocation(Allocation):
    def __init__(self, pool: Pool, buffer: _Buffer) -> None:
        try:
            self._range = _spare_ranges.pop()
        except IndexError:
            self._range = next(_new_ranges)
        _buffers[self._range], self._pool, self.buffer = buffer, pool, buffer.handle
        self.address = (2 * self._range + 1) << _RANGE_BITS - 1

    def __del__(self, buffers: dict[int, _Buffer] = _buffers, spare: list[int] = _spare_ranges) -> None:
        self._pool.take_back(buffers.pop(self._range))
        spare.append(self._range)


def locate(address: int, commands: Any) -> tuple[Any, int]:
    """The buffer that this queue is about to use, and the offset in it. The buffer is None for the host's memory."""
    buffer = _buffers.get(address >> _RANGE_BITS)
    if buffer and buffer.commands is not commands:
        buffer.commands = None
    return buffer and buffer.handle, address % (1 << _RANGE_BITS) - (1 << _RANGE_BITS - 1)


class Pool:
    """Keeps some dropped buffers, since a driver may take a millisecond to make one.

    Work may still be using one, so it goes only to the same queue, which runs in order. One that is not kept is held by
    the driver until that work has finished. There is no lock, since a buffer can be dropped at any moment.
    """

    def __init__(self, processor: Processor) -> None:
        self._processor = processor
        self._largest = min(processor.handle.max_mem_alloc_size, 1 << _RANGE_BITS - 2)
        self._kept: collections.deque[_Buffer] = collections.deque()
        self._bytes_in_use = 0

    def allocate(self, size: int, commands: Any) -> BufferAllocation:
        processor, device = self._processor, self._processor.device
        if size > self._largest:
            raise LaunchError(
                f"There is no room for {size:,} more bytes on {device.id}, which has {device.memory:,} in all, and "
                f"allows {self._largest:,} in one piece."
            )
        step = max(1 << size.bit_length() >> 5, 16)  # So that near sizes share. An atomic may also swap a whole word.
        size = min(max(size + -size % step, step), self._largest)
        buffer = self._reuse(size, commands)
        if buffer is None:
            self._trim(self._bytes_in_use + size)
            buffer = _Buffer(
                processor.cl.Buffer(processor.context, processor.cl.mem_flags.READ_WRITE, size), size, commands
            )
        self._bytes_in_use += size
        return BufferAllocation(self, buffer)

    def _reuse(self, size: int, commands: Any) -> _Buffer | None:
        for buffer in reversed(list(self._kept)):
            if buffer.size == size and buffer.commands is commands:
                with contextlib.suppress(ValueError):  # Another thread took it.
                    self._kept.remove(buffer)
                    return buffer
        return None

    def take_back(self, buffer: _Buffer) -> None:
        self._bytes_in_use -= buffer.size
        if buffer.commands is not None:
            self._kept.append(buffer)
            self._trim(self._bytes_in_use)

    def _trim(self, bytes_in_use: int) -> None:
        """A driver may not say that memory has run out until a launch, which is too late to make room."""
        memory = self._processor.device.memory
        room = min(memory // 8, memory // 2 - bytes_in_use)
        try:
            while len(self._kept) > _MOST_KEPT or sum(buffer.size for buffer in list(self._kept)) > room:
                self._kept.popleft()
        except IndexError:
            pass


pool_of = functools.cache(Pool)
