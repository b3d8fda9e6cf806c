"""Raises a kernel's fault in a thread that is waiting through another library, which knows nothing of it.

A trap would stop that wait too, but it kills the context. So a failed thread holds its kernel open for up to a second,
and meanwhile a thread here sees its record and makes the exception pending. It is raised as the wait returns.
"""

from __future__ import annotations

import contextlib
import ctypes
import sys
import threading
import time
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

from gridwork.core.errors import Error
from gridwork.runtime import messages, unraised
from gridwork.runtime.cuda.mailbox import Mailbox

_POLL_SECONDS = 0.05
_MOST_POLLS = 8  # Well within the time for which a kernel waits.
# A thread in one of these has nothing to do. An exception there would end a pool's worker, or a notebook's event loop.
_IDLE_IN = ("threading", "queue", "selectors", "concurrent.futures.thread", "asyncio.windows_events", "_pyrepl")
_set_pending = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_ulong, ctypes.py_object)(
    ("PyThreadState_SetAsyncExc", ctypes.pythonapi)
)


class _Sighting:
    """A fault that has not been raised yet."""

    def __init__(self, number: int) -> None:
        self.number = number  # Of the times that its mailbox had been emptied.
        self.position: Any = None  # Where its thread was at the last poll.
        self.polls = 0
        self.is_shown = self.is_pending = False


_watched: weakref.WeakKeyDictionary[Mailbox, weakref.WeakMethod[Callable[[], None]]] = weakref.WeakKeyDictionary()
_sightings: weakref.WeakKeyDictionary[Mailbox, _Sighting] = weakref.WeakKeyDictionary()
_lock = threading.RLock()


def watch(mailbox: Mailbox, clear: Callable[[], None]) -> None:
    """`clear` is a method that waits for the failed kernel, and empties the mailbox."""
    with _lock:
        _watched[mailbox] = weakref.WeakMethod(clear)
        mailbox.set_watched(True)
        if _thread.ident is None:
            _thread.start()


def _poll_for_ever() -> None:
    while True:
        time.sleep(_POLL_SECONDS)
        for reference in _watched.keyrefs():
            if (mailbox := reference()) is not None and mailbox.record[0]:
                with mailbox.lock:
                    if mailbox.record[0] and mailbox.is_watched and not mailbox.waiters:
                        _attend(mailbox)


def _attend(mailbox: Mailbox) -> None:
    sighting = _sightings.get(mailbox)
    if sighting is None or sighting.number != mailbox.times_emptied:
        sighting = _sightings[mailbox] = _Sighting(mailbox.times_emptied)
    if sighting.is_pending:
        return
    ident, frame = _choose_thread(mailbox.record[0])
    position = frame and (ident, id(frame), frame.f_lasti)
    # Better to raise it from a wait than from wherever the thread happens to be, so give that a little time.
    stands_still, sighting.position = sighting.polls > 0 and position == sighting.position, position
    sighting.polls += 1
    has_given_up = not (mailbox.holds_kernel or sighting.is_shown)
    if not (stands_still or has_given_up or sighting.polls == _MOST_POLLS):
        return
    fault = messages.fault_from(list(mailbox.record))
    if frame is not None:
        sighting.is_pending = True
        _set_pending(ident, _raiser(fault, _watched[mailbox]))
    elif not sighting.is_shown:  # The record stays, for the next wait or launch to raise.
        sighting.is_shown = True
        unraised.show(fault)
    mailbox.release_kernel()


def _choose_thread(number: int) -> tuple[int, FrameType | None]:
    """The thread that launched, or the main one if that has ended or is idle. No frame means that both are idle."""
    frames = sys._current_frames()
    launchers = [ident for ident in frames if messages.was_launched_by(number, ident)]
    for ident in (*launchers, threading.main_thread().ident or 0):
        if (frame := frames.get(ident)) and not _is_idle(frame):
            return ident, frame
    return 0, None


def _is_idle(frame: FrameType) -> bool:
    module = str(frame.f_globals.get("__name__"))
    return module in _IDLE_IN or module.partition(".")[0] in _IDLE_IN


def _raiser(fault: Error, clear: weakref.WeakMethod[Callable[[], None]]) -> type[BaseException]:
    """Only a class can be made pending. Python calls it in the chosen thread, and raises what it gives."""

    def make(_: Any, *arguments: Any) -> Error:
        with contextlib.suppress(Error):
            if method := clear():
                method()
        return fault

    return type(type(fault).__name__, (type(fault),), {"__new__": make, "__module__": "gridwork"})


_thread = threading.Thread(target=_poll_for_ever, name="gridwork fault watcher", daemon=True)
