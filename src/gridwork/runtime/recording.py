"""Who is noting this thread's work: the recorder of a `gw.graph`, the maker of a plan, or the tuner's journal."""

from __future__ import annotations

import contextlib
import ctypes
import os
import threading
from collections.abc import Iterator
from typing import Any


class _Current(threading.local):
    recorder: Any = None
    planner: Any = None
    journal: Any = None  # It hears of each write beforehand, so that the write can be undone.
    is_busy = False  # Whether it has any of them.


current, _counting = _Current(), threading.RLock()
count = ctypes.c_int64()  # Of threads that are busy. It is quick to test, and native launchers can read it.


def recorder() -> Any:
    return current.recorder if count else None


def planner() -> Any:
    return current.planner if count else None


def journal() -> Any:
    return current.journal if count else None


def sent_to(recorder: Any) -> contextlib.AbstractContextManager[None]:
    """With None, work is really done."""
    return _changed_to(recorder, current.planner, current.journal)


def planned_by(planner: Any) -> contextlib.AbstractContextManager[None]:
    return _changed_to(None, planner, current.journal)


def journaled_by(journal: Any) -> contextlib.AbstractContextManager[None]:
    return _changed_to(current.recorder, current.planner, journal)


@contextlib.contextmanager
def _changed_to(*chosen: Any) -> Iterator[None]:
    outer = current.recorder, current.planner, current.journal
    try:
        _change_to(*chosen)
        yield
    finally:
        _change_to(*outer)


def _change_to(recorder: Any, planner: Any, journal: Any) -> None:
    with _counting:
        is_busy = recorder is not None or planner is not None or journal is not None
        count.value += is_busy - current.is_busy
        current.recorder, current.planner, current.journal, current.is_busy = recorder, planner, journal, is_busy


def flush() -> None:
    """Run the work that this thread's recorder has put off, if it has one."""
    if count and current.recorder is not None:
        current.recorder.flush()


def refuse_plan() -> None:
    """Note work that a plan could not repeat."""
    if count and current.planner is not None:
        current.planner.refuse()


def catch_up() -> None:
    """Call this before a wait or an event, which can be neither put off nor planned."""
    flush()
    refuse_plan()


def before_write(tensor: Any) -> None:
    """Note that these elements are about to be written, or lent to a library that may write them."""
    if count and current.journal is not None:
        current.journal.save(tensor)


def _forget_other_threads() -> None:
    global _counting
    _counting, count.value = threading.RLock(), current.is_busy


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_other_threads)
