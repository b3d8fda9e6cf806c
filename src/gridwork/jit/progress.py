"""Says on a terminal what is being compiled, once a program has waited for two seconds."""

from __future__ import annotations

import contextlib
import shutil
import sys
import threading
import time
from collections.abc import Iterator

PATIENCE = 2.0  # Seconds.
_LONGEST_PAUSE = 0.5  # Compiles that follow each other sooner, as a tuning's do, are one wait.
_began = _ended = -_LONGEST_PAUSE


@contextlib.contextmanager
def showing(name: str, target: object) -> Iterator[None]:
    """The line is erased at the end."""
    global _began, _ended
    stream = sys.stderr
    if getattr(stream, "closed", True) or not stream.isatty():
        yield
        return
    now, shown = time.monotonic(), []
    _began = _began if now - _ended < _LONGEST_PAUSE else now

    def show() -> None:
        shown.append(f"gridwork: compiling {name} for {target}..."[: shutil.get_terminal_size().columns - 1])
        print(shown[0], end="\r", file=stream, flush=True)

    timer = threading.Timer(max(_began + PATIENCE - now, _LONGEST_PAUSE / 10), show)
    with contextlib.suppress(RuntimeError):  # No thread can start while Python exits.
        timer.start()
    try:
        yield
    finally:
        timer.cancel()
        if timer.ident:
            timer.join()
        if shown:
            print(" " * len(shown[0]), end="\r", file=stream, flush=True)
        _ended = time.monotonic()
