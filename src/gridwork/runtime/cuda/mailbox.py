"""How a GPU's kernels report faults and print."""

from __future__ import annotations

import contextlib
import ctypes
import threading
from collections.abc import Iterator

import numpy as np

from gridwork.core import plan
from gridwork.core.errors import Error
from gridwork.runtime import messages
from gridwork.runtime.cuda.devices import Gpu

PORTABLE_AND_MAPPED = 3


class Mailbox:
    """A queue's status block on the device, and its fault record in host memory, where looking costs no wait."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.has_printed = False
        self._words = np.zeros(plan.STATUS_WORDS, np.uint64)
        self.lock = threading.RLock()  # Shared with `cuda_watcher.py`, as the next three are.
        self.is_watched = False
        self.waiters = 0  # How many of gridwork's own waits will read the record.
        self.times_emptied = 0
        self.status = gpu.get("cuMemAlloc_v2", self._words.nbytes)
        address = gpu.get("cuMemHostAlloc", 8 * messages.fault_words(), PORTABLE_AND_MAPPED)
        self.record = (ctypes.c_uint64 * messages.fault_words()).from_address(address)
        self._words[plan.FAULT_RECORD] = address
        self._reset()

    def set_watched(self, is_watched: bool) -> None:
        with self.lock:
            self.is_watched = is_watched
            self._update_hold()

    def _update_hold(self) -> None:
        self.record[plan.HOLD_WORD] = plan.HOLD if self.is_watched and not self.waiters else 0

    @property
    def holds_kernel(self) -> bool:
        return self.record[plan.HOLD_WORD] == plan.HOLD

    def release_kernel(self) -> None:
        self.record[plan.HOLD_WORD] = 0

    @contextlib.contextmanager
    def waited_for(self) -> Iterator[None]:
        """Around a wait that raises the fault itself, so that a failed kernel need not be held."""
        with self.lock:
            self.waiters += 1
            self._update_hold()
        try:
            yield
        finally:
            with self.lock:
                self.waiters -= 1
                self._update_hold()

    def prepare_to_print(self) -> None:
        if not self._words[plan.PRINT_BUFFER]:
            self._words[plan.PRINT_BUFFER] = self.gpu.get("cuMemAlloc_v2", 8 * (messages.PRINT_WORDS + 1))
            self._words[plan.PRINT_CAPACITY] = messages.PRINT_WORDS
            # Only these two words: a running kernel may hold the fault lock.
            self._copy(self.status + 8 * plan.PRINT_BUFFER, self._words[plan.PRINT_BUFFER :].ctypes.data, 16)
        self.has_printed = True

    def empty(self) -> Error | None:
        """Once the queue's kernels have finished: write what they printed, and give their fault."""
        fault = messages.fault_from(list(self.record)) if self.record[0] else None
        if self.has_printed:
            self.has_printed = False
            used = self._read(self.status + 8 * plan.PRINT_USED, 1)[0]
            words = self._read(int(self._words[plan.PRINT_BUFFER]), min(used, messages.PRINT_WORDS))
            self._reset()
            fault = messages.write_printed(words, used > messages.PRINT_WORDS, fault)
        elif fault:
            self._reset()
        return fault

    def _reset(self) -> None:
        with self.lock:
            self.record[0] = 0
            self.times_emptied += 1
            self._update_hold()
        self._copy(self.status, self._words.ctypes.data, self._words.nbytes)

    def _read(self, address: int, count: int) -> list[int]:
        words = np.empty(count, np.uint64)
        if count:
            self._copy(words.ctypes.data, address, words.nbytes)
        return words.tolist()

    def _copy(self, destination: int, source: int, size: int) -> None:
        stream = self.gpu.side_stream
        self.gpu.call("cuMemcpyAsync", destination, source, size, stream)
        self.gpu.call("cuStreamSynchronize", stream)
