"""While `gw.graph` traces a function, that thread's work goes to a recorder and is not done."""

from __future__ import annotations

import contextlib
import ctypes
import threading
from collections.abc import Iterator
from typing import Any


class _Current(threading.local):
    recorder: Any = None


_current, _counting = _Current(), threading.Lock()
count = ctypes.c_int64()  # Of recorders in all threads. It is quick to test, and native launchers can read it.


def recorder() -> Any:
    return _current.recorder if count else None


@contextlib.contextmanager
def sent_to(chosen: Any) -> Iterator[None]:
    """With None, work is really done."""
    outer, _current.recorder = _current.recorder, chosen
    with _counting:
        count.value += chosen is not None
    try:
        yield
    finally:
        _current.recorder = outer
        with _counting:
            count.value -= chosen is not None
