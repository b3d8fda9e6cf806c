"""Faults that nothing waited for. Each is printed, and makes the process's exit status non-zero."""

from __future__ import annotations

import atexit
import os
import sys
from typing import Any

from gridwork.core.errors import Error
from gridwork.runtime.device import Queue, live_queues

reported: list[str] = []


def report(queue: Queue) -> None:
    """Say what would otherwise be lost with a queue that nobody will wait on again."""
    try:
        queue.drain()
    except Error as error:
        reported.append(error.message)
        show(error)


def show(error: Error) -> None:
    print(f"gridwork: a kernel failed, and nothing waited for it.\n{type(error).__name__}: {error}", file=sys.stderr)


def report_all() -> None:
    for queue in list(live_queues):
        report(queue)


class _FailsLastFlush:
    """Makes Python exit with 120. An exit handler has no other way to set the status, short of skipping the rest."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def flush(self) -> None:
        self._stream.flush()
        if sys._getframe().f_back is None:  # The interpreter itself is calling.
            raise OSError


@atexit.register
def _fail_if_any() -> None:
    report_all()
    if reported:
        sys.stderr = _FailsLastFlush(sys.stderr)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=reported.clear)
