"""While `gw.graph` runs a function, that thread's work goes to a recorder, which does it later."""

from __future__ import annotations

import contextlib
import ctypes
import os
import threading
from collections.abc import Iterator
from typing import Any


class _Current(threading.local):
    recorder: Any = None


_current, _counting = _Current(), threading.RLock()
count = ctypes.c_int64()  # Of threads that have a recorder. It is quick to test, and native launchers can read it.


def recorder() -> Any:
    return _current.recorder if count else None


@contextlib.contextmanager
def sent_to(chosen: Any) -> Iterator[None]:
    """With None, work is really done."""
    outer = _current.recorder
    _change_to(chosen)
    try:
        yield
    finally:
        _change_to(outer)


def _change_to(chosen: Any) -> None:
    with _counting:
        count.value += (chosen is not None) - (_current.recorder is not None)
        _current.recorder = chosen


def flush() -> None:
    """Run the work that this thread's recorder has put off, if it has one."""
    if count and _current.recorder is not None:
        _current.recorder.flush()


def _forget_other_threads() -> None:
    global _counting
    _counting, count.value = threading.RLock(), _current.recorder is not None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_other_threads)
