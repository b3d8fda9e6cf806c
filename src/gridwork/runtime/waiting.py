"""Waits that Ctrl-C can end. A driver's own wait does not return until the device has finished."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

_LONGEST_SLEEP = 0.002


def poll_until(is_done: Callable[[], bool], spin_seconds: float) -> None:
    """Go before a driver's wait. Only the main thread handles signals, so in any other this returns at once."""
    if threading.current_thread() is not threading.main_thread():
        return
    start = time.perf_counter()
    while not is_done():
        if (waited := time.perf_counter() - start) > spin_seconds:
            time.sleep(min(waited / 200, _LONGEST_SLEEP))
