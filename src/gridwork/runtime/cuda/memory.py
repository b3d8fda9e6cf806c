"""Memory on a GPU and pinned memory on the host, each freed in its queue's order."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from gridwork.runtime.cuda.capture import captures
from gridwork.runtime.cuda.mailbox import PORTABLE_AND_MAPPED
from gridwork.runtime.pool import Allocation, Lease

if TYPE_CHECKING:
    from gridwork.runtime.cuda.queues import CudaQueue


class DeviceAllocation(Allocation):
    def __init__(self, queue: CudaQueue, size: int, stream: int) -> None:
        """It can be used once `stream` has got this far."""
        self.queue = queue
        self.borrowers: set[CudaQueue] = set()  # Other libraries' streams that were given this memory.
        gpu = queue.gpu
        size += -size % 16  # A `cp.async` of part of the last 16 bytes counts, for `compute-sanitizer`, as reading all.
        if gpu.pool:
            self.address = gpu.get("cuMemAllocFromPoolAsync", size, gpu.pool, stream)
        else:
            self.address = gpu.get("cuMemAlloc_v2", size)

    def take_back(self) -> None:
        """Make its queue's later work wait for the streams that it was lent to."""
        _take_back(self.queue, self.borrowers)

    def may_be_recorded(self) -> bool:
        return not self.queue.gpu.can_clean_up() or self.queue.is_being_recorded()

    def __del__(self) -> None:
        queue = self.queue
        if hasattr(self, "address") and queue.gpu.can_clean_up():
            is_plain = queue.gpu.pool and not self.borrowers
            queue.clean_up(functools.partial(_free, queue, self.address, self.borrowers), may_wait=not is_plain)


class CudaLease(Lease):
    __slots__ = ()

    @property
    def borrowers(self) -> set[CudaQueue]:
        return self.block.borrowers

    def take_back(self) -> None:
        self.block.take_back()

    def __del__(self, captures: dict[int, Any] = captures) -> None:
        """A block that a recording may have used must last as long as that graph, which its own `__del__` sees to."""
        spares, block = self.spares, self.block
        if len(spares) < spares.most and not self.is_lent and not (captures and block.may_be_recorded()):
            spares.append(block)
        else:
            spares.blocks.discard(block)


def _take_back(queue: CudaQueue, borrowers: set[CudaQueue]) -> None:
    while borrowers:
        borrower = borrowers.pop()
        # To name a destroyed stream may crash the driver, so if this one could be, wait for them all.
        queue.gpu.call("cuCtxSynchronize") if borrower.is_transient else queue.order_after(borrower)


def _free(queue: CudaQueue, address: int, borrowers: set[CudaQueue]) -> None:
    _take_back(queue, borrowers)
    if queue.gpu.pool:
        queue.gpu.call("cuMemFreeAsync", address, queue.handle)
    else:
        queue.gpu.call("cuMemFree_v2", address)


class CapturedAllocation(Allocation):
    """Memory that a graph's replays use. The graph keeps it, and its later work may have it again once this is dropped.

    The driver could allocate within the graph, but then a result would not exist until the first replay.
    """

    def __init__(self, queue: CudaQueue, size: int, capture: Any) -> None:
        self._spares = capture.spare_memory[queue.stream, size]
        if self._spares:
            self._block = self._spares.pop()
        else:
            gpu = queue.gpu
            self._block = DeviceAllocation(queue, size, gpu.side_stream)
            capture.held.append(self._block)
            gpu.call("cuStreamSynchronize", gpu.side_stream)
        self.address, self.borrowers = self._block.address, self._block.borrowers

    def __del__(self) -> None:
        if hasattr(self, "address"):
            self._spares.append(self._block)


class PinnedAllocation(Allocation):
    def __init__(self, queue: CudaQueue, size: int) -> None:
        self.queue = queue
        self.address = queue.gpu.get("cuMemHostAlloc", size, PORTABLE_AND_MAPPED)

    def __del__(self) -> None:
        if hasattr(self, "address") and self.queue.gpu.can_clean_up():
            self.queue.clean_up(functools.partial(_free_pinned, self.queue, self.address), may_wait=True)


def _free_pinned(queue: CudaQueue, address: int) -> None:
    queue.gpu.call("cuStreamSynchronize", queue.handle)
    queue.gpu.call("cuMemFreeHost", address)
