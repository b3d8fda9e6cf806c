"""Waits that Ctrl-C can end. A driver's own wait does not return until the device has finished."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

_LONGEST_SLEEP = 0.002


def wait(is_done: Callable[[], bool], block: Callable[[], object], spin_seconds: float) -> None:
    """Only the main thread handles signals, so any other uses the driver's wait, which is `block`."""
    if threading.get_ident() != threading.main_thread().ident:
        block()
        return
    start = time.perf_counter()
    while not is_done():
        if (waited := time.perf_counter() - start) > spin_seconds:
            time.sleep(min(waited / 200, _LONGEST_SLEEP))
