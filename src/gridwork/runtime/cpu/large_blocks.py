"""Keeps large dropped blocks of the host's memory for a second, since new pages cost more than a pass over them."""

from __future__ import annotations

import contextlib
import functools
import gc
import os
import queue
import threading
import time
from typing import Any

import numpy as np

_SECONDS, _MOST_BYTES = 1.0, 2 << 30
_spares: dict[int, tuple[np.ndarray, float]] = {}  # Oldest first, by their ids, each with when it goes.


def take(size: int) -> np.ndarray:
    """At least `size` bytes, and at most an eighth more."""
    with contextlib.suppress(RuntimeError):  # There are no more threads, so nothing will be kept.
        _sweeper()  # Here, since a destructor may run where none can safely be started.
    for key, (block, _) in reversed(list(_spares.items())):
        if size <= len(block) <= size + size // 8 and _spares.pop(key, None) is not None:
            return block
    try:
        return np.empty(size, np.uint8)
    except MemoryError:
        _spares.clear()
        return np.empty(size, np.uint8)


def give_back(block: np.ndarray, memory: int) -> None:
    """`memory` is the host's, of which only a small part may be kept."""
    _spares[id(block)], room = (block, time.monotonic() + _SECONDS), min(_MOST_BYTES, memory // 16)
    for key, (kept, _) in reversed(list(_spares.items())):
        if (room := room - len(kept)) < 0:
            _spares.pop(key, None)
    if _sweeper.cache_info().currsize:
        _sweeper().put(None)
    else:
        _spares.clear()


@functools.cache
def _sweeper() -> queue.SimpleQueue[None]:
    """It is woken through what this gives."""
    calls: queue.SimpleQueue[None] = queue.SimpleQueue()

    def sweep() -> None:
        while True:
            calls.get()
            while _spares:
                time.sleep(_SECONDS / 2)
                for key in [key for key, (_, until) in list(_spares.items()) if until < time.monotonic()]:
                    _spares.pop(key, None)

    threading.Thread(target=sweep, name="gridwork memory", daemon=True).start()
    gc.callbacks.append(_after_collection)
    return calls


def _after_collection(phase: str, details: dict[str, Any], forget: Any = _spares.clear) -> None:
    """A program that calls `gc.collect()` wants its memory back."""
    if phase == "stop" and details["generation"] == 2:
        forget()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_spares.clear)
    os.register_at_fork(after_in_child=_sweeper.cache_clear)
