"""Has other processes make the code of independent kernels, on other cores. LLVM can use only one in each.

A worker is sent the IR, and leaves its code in the cache. If it fails, the code is not there, and is made as usual.
"""

from __future__ import annotations

import collections
import contextlib
import os
import pickle
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from typing import Any

from gridwork.core import settings
from gridwork.core.target import Options, Target
from gridwork.ir import nodes
from gridwork.ir.nodes import Function
from gridwork.ir.ops.declaration import TRAITS
from gridwork.jit import cache, progress
from gridwork.jit.requests import Code
from gridwork.targets import backend

LEAST_LINES = 300  # Of IR. LLVM is done with fewer before a worker has started.
_MOST_WORKERS = 8
_PROGRAM = "import sys; sys.path[:] = sys.argv[1:]; from gridwork.jit import workers; workers.work()"


class Deferred(BaseException):
    """A worker is making this kernel's code. Do something else, and try again after `Workers.wait`."""


class _Pickler(pickle.Pickler):
    """The targets know each type of pointer by its identity."""

    def reducer_override(self, value: Any) -> Any:
        return (_pointer_type, (value.space,)) if type(value) is nodes.PointerType else NotImplemented


def _pointer_type(space: str) -> nodes.PointerType:
    return getattr(nodes, space.upper())


class Workers:
    def __init__(self) -> None:
        self._running: collections.deque[tuple[subprocess.Popen[bytes], str, Target]] = collections.deque()
        self._finished: set[str] = set()
        self._started: set[str] = set()
        self._most = min(settings.cpu_threads(), _MOST_WORKERS)

    def offer(self, key: str, ir: str, function: Function, target: Target, options: Options) -> bool:
        """Whether a worker has taken this on. OpenCL's code costs little until its driver gets it."""
        is_worth_it = self._most > 1 and target.kind in ("cpu", "cuda") and ir.count("\n") >= LEAST_LINES
        if not is_worth_it or key in self._finished or getattr(sys, "frozen", False) or not settings.cache_folder():
            return False
        if key not in self._started:
            self._wait_until(self._most - 1)
            with contextlib.suppress(OSError, pickle.PicklingError), tempfile.TemporaryFile() as job:
                _Pickler(job).dump((key, ir, function, target, options, TRAITS))
                job.seek(0)
                command, nowhere = [sys.executable, "-c", _PROGRAM, *map(os.fspath, sys.path)], subprocess.DEVNULL
                worker = subprocess.Popen(command, stdin=job, stdout=nowhere, stderr=nowhere)
                self._running.append((worker, function.name, target))
                self._started.add(key)
                settings.log("compile", "  another process is making its code")
        return key in self._started

    def wait(self) -> None:
        if self._running:
            with progress.showing(*self._running[0][1:]):
                self._wait_until(0)
        self._finished |= self._started

    def _wait_until(self, most_left: int) -> None:
        while len(self._running) > most_left:
            self._running[0][0].wait()
            self._running.popleft()

    def close(self) -> None:
        for worker, *_ in self._running:
            worker.kill()
        self._wait_until(0)


class _Current(threading.local):
    workers: Workers | None = None


current = _Current()


@contextlib.contextmanager
def deferring_to(workers: Workers | None) -> Iterator[None]:
    """Meanwhile, a launch of this thread's that needs much new code raises `Deferred`."""
    outer, current.workers = current.workers, workers
    try:
        yield
    finally:
        current.workers = outer


def work() -> None:
    sys.setrecursionlimit(20_000)
    key, ir, function, target, options, declared = pickle.load(sys.stdin.buffer)
    TRAITS.update(declared)  # The language declares its intrinsics, and a worker does not load it.
    cache.store(key, Code(key, ir, backend(target.kind).generate(function, target, options)))
