"""The one lock under which gridwork compiles, loads code, and imports its own larger parts."""

import gc
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from gridwork.core import settings
from gridwork.core.errors import CompileError

TOO_DEEP = "This is nested too deeply to compile. Split it into several statements, or look values up in a tuple."
_RECURSION_LIMIT = 20_000  # Each inlined call takes dozens of Python frames.
_held_across_fork: list[Any] = []
lock = threading.RLock()  # Held while compiling or loading code.


@contextmanager
def compiler_lock_and_stack() -> Iterator[None]:
    """Let one thread at a time compile, with a deep stack. The collector would only go over the IR again and again."""
    with lock:
        limit, collects = sys.getrecursionlimit(), gc.isenabled()
        gc.disable()
        sys.setrecursionlimit(max(limit, _RECURSION_LIMIT))
        try:
            yield
        except CompileError as error:
            if settings.logs("internals"):
                raise
            raise type(error)(error.message, error.location) from None  # Our own frames would bury the user's.
        except RecursionError:
            raise CompileError(TOO_DEEP) from None
        finally:
            sys.setrecursionlimit(limit)
            if collects:
                gc.enable()


def _before_fork() -> None:
    """A child must not inherit half of another thread's compile. Freeing code takes only llvmlite's own lock."""
    lock.acquire()
    llvm = getattr(sys.modules.get("llvmlite.binding.ffi"), "lib", None)
    if llvm is not None:
        llvm._lock._lock.acquire()
        _held_across_fork.append(llvm._lock._lock)


def _after_fork() -> None:
    while _held_across_fork:
        _held_across_fork.pop().release()
    lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
