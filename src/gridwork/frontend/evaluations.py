"""The user's code that CPython runs while a kernel is compiled, and whether it would still give the same results.

What it may read is found by `reads.py`, which finds too much. So when any of that has changed, the code is run again,
and the kernel is compiled again only if a result differs.
"""

from __future__ import annotations

import dataclasses
import functools
import os
import re
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from gridwork.frontend.guards import Guard, contents_of, items_in, same
from gridwork.frontend.libraries import is_gridworks
from gridwork.frontend.reads import Reads

_MAY_OPEN_FILES = re.compile("open|load|read|file|from|memmap", re.IGNORECASE)
_DEEPEST = 32  # A result may contain itself.


class _Running(threading.local):
    files: dict[Any, Guard] | None = None


_running = _Running()
_with_effects: weakref.WeakValueDictionary[int, Evaluations] = weakref.WeakValueDictionary()


class Evaluations:
    """Stands among a kernel's guards for all of them. `is_private` picks out what the compiler made."""

    def __init__(self, is_private: Callable[[Any], bool]) -> None:
        self.name = "what `gw.comptime` reads"
        self.guards: dict[Any, Guard] = {}
        self.is_complete = True  # If not, the guards do not cover everything, and each launch runs the code again.
        private: dict[int, Any] = {}
        self._private, self._is_private = private, lambda value: id(value) in private or is_private(value)
        self._reads = Reads(self._is_private)
        self._roots: list[Any] = []
        self._results: list[tuple[Callable[[], Any], Any]] = []
        self._can_repeat = True
        self._files: dict[Any, Guard] = {}
        self._effects: set[Any] = set()  # The keys of the guards on what the code itself changes, such as a counter.

    @property
    def has_run_users_code(self) -> bool:
        """Whether CPython was given anything but gridwork's own code, and so may have read what no guard shows."""
        return not all(is_gridworks(getattr(root, "__globals__", {}).get("__name__")) for root in self._roots)

    def keep_private(self, value: Any) -> Any:
        """Note an object that was made only to hold the code's inputs, and so needs no guard."""
        self._private[id(value)] = value
        return value

    def run(self, function: Callable[[], Any], can_repeat: bool = True) -> Any:
        self._roots.append(function)
        self._can_repeat &= can_repeat
        self._results.append((function, _fingerprint(result := self._run(function))))
        return result

    def watch(self, value: Any) -> None:
        """Guard all that a function or an object reads, since other code is about to use it."""
        self._roots.append(value)
        self._can_repeat = False
        self._reads.follow(self.name, value)

    def _run(self, function: Callable[[], Any]) -> Any:
        self._reads.follow(self.name, function)
        if any(map(_MAY_OPEN_FILES.search, self._reads.names)):
            _listen_for_files()
        outer, _running.files = _running.files, self._files
        try:
            return function()
        finally:
            _running.files = outer

    def finish(self) -> None:
        """Make the guards, now that the code has had its effects."""
        before, after = self._reads.guards, Reads(self._is_private)
        for root in self._roots:
            after.follow(self.name, root)
        effects = {key for key, guard in before.items() if key in after.guards and not guard.holds()}
        if effects:
            self._effects |= effects
            others = [other for reference in _with_effects.valuerefs() if (other := reference())]
            _with_effects[id(self)] = self
            for other in others:  # Or two kernels that share a counter would take turns to spoil each other.
                shared = [key for key in effects & other._effects if key in other.guards]
                own = [key for key in shared if same(other.guards[key].expected, before[key].expected)]
                other.guards = other.guards | {key: after.guards[key] for key in own}
        self.guards, self.is_complete = after.guards | self._files, after.is_complete
        self._reads = Reads()

    def holds(self) -> bool:
        changed = next((guard for guard in self.guards.values() if not guard.holds()), None)
        if changed is None and self.is_complete:
            return True
        self.name = changed.name if changed else self.name
        if not self._can_repeat:
            return False
        again = Evaluations(self._is_private)  # Other threads may be asking too.
        again._roots = self._roots
        try:
            self._can_repeat = all(same(_fingerprint(again._run(code)), result) for code, result in self._results)
        except Exception:  # Compiling will meet it, and show the line.
            self._can_repeat = False
        again._effects = self._effects
        again.finish()
        if self._can_repeat:
            self.guards, self.is_complete = again.guards, again.is_complete
            if self._effects:
                _with_effects[id(self)] = self
        return self._can_repeat


def _fingerprint(value: Any, depth: int = 0) -> Any:
    """Something that later changes to a result do not reach, and that is the `same` for results that compile alike."""
    if isinstance(value, np.ndarray):
        return str(value.dtype), *contents_of(value)[1:]
    if depth < _DEEPEST and (type(value) in (list, dict, set, frozenset) or isinstance(value, tuple)):
        parts = (*items_in(value), *items_in(getattr(value, "__dict__", {})))
    elif depth < _DEEPEST and dataclasses.is_dataclass(type(value)) and hasattr(value, "__dict__"):
        parts = items_in(vars(value))
    else:
        return value
    return type(value), *(_fingerprint(part, depth + 1) for part in parts)


@functools.cache
def _listen_for_files() -> None:
    """Install the audit hook that notes opened files. It cannot be removed, so it is put off until needed."""
    sys.addaudithook(_note_file)


def _note_file(event: str, details: tuple[Any, ...]) -> None:
    if event != "open" or _running.files is None or isinstance(details[0], int):
        return
    path = os.path.abspath(os.fsdecode(details[0]))
    if not details[2] & (os.O_WRONLY | os.O_CREAT) and not path.endswith((".py", ".pyc")):
        _running.files[path] = Guard(f"the file {path}", functools.partial(_version_of, path), _version_of(path))


def _version_of(path: str) -> tuple[int, ...] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return (status.st_ino, status.st_size, status.st_mtime_ns) if status.st_size else ()  # A device's has no size.
