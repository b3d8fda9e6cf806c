"""Another library's recording of a CUDA graph, and what must stay alive for as long as that graph can be replayed."""

from __future__ import annotations

import collections
import ctypes
from collections.abc import Callable
from typing import Any

from gridwork.runtime.cuda.devices import Gpu

_NO_DESTRUCTOR_SYNC = _MOVE = 1
_api = ctypes.pythonapi
_new_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", _api))
_try_lock = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(("PyThread_acquire_lock", _api))
_free_lock = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyThread_free_lock", _api))


class Capture:
    """One graph, from the start of its recording until the driver has destroyed it and every copy of it."""

    def __init__(self, gpu: Gpu, graph: int | None) -> None:
        self.is_destroyed = False
        self.held: list[Any] = []
        self.clean_ups: list[Callable[[], None]] = []  # Put off until the graph is gone.
        self.spare_memory: dict[Any, list[Any]] = collections.defaultdict(list)  # By stream and size.
        # The driver releases this lock from a thread of its own, where no Python may run.
        self._lock = _new_lock()
        if graph:
            _try_lock(self._lock, 0)
            release = ctypes.cast(_api.PyThread_release_lock, ctypes.c_void_p)
            handle = gpu.get("cuUserObjectCreate", self._lock, release, 1, _NO_DESTRUCTOR_SYNC)
            gpu.call("cuGraphRetainUserObject", graph, handle, 1, _MOVE)


captures: dict[int, Capture] = {}  # By the driver's number.


def capture_on(gpu: Gpu, stream: int) -> Capture | None:
    """What a stream is being recorded into now."""
    status, number, graph = ctypes.c_int(), ctypes.c_uint64(), ctypes.c_void_p()
    gpu.call("cuStreamGetCaptureInfo_v2", stream, status, number, graph, None, None)
    if not status:
        return None
    if number.value not in captures:
        captures.setdefault(number.value, Capture(gpu, graph.value))
    return captures[number.value]


def end_destroyed() -> list[Callable[[], None]]:
    """Let go of what destroyed graphs held, and give their clean-ups."""
    clean_ups = []
    for number, capture in list(captures.items()):
        lock, capture._lock = capture._lock, None  # So that no other thread tries it too.
        if lock and _try_lock(lock, 0):
            _free_lock(lock)
            del captures[number]
            capture.is_destroyed = True
            clean_ups += capture.clean_ups
            capture.held.clear()
            capture.spare_memory.clear()
        elif lock:
            capture._lock = lock
    return clean_ups
