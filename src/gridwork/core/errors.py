"""The errors that gridwork raises, and the source locations that they show."""

from __future__ import annotations

import functools
import sys
from dataclasses import dataclass
from typing import Any

_MOST_CALLS_SHOWN = 8


@dataclass(frozen=True, slots=True)
class Location:
    """A span on one line of a user's source, and the call that led there."""

    file: str
    function: str
    line: int
    text: str
    start: int  # Offsets into the line's UTF-8 bytes, as `ast` gives them.
    end: int
    caller: Location | None = None

    def chain(self) -> list[Location]:
        """The inlined calls that led here, outermost first."""
        links: list[Location] = []
        link: Location | None = self
        while link is not None:
            links.append(link)
            link = link.caller
        return links[::-1]

    def render(self) -> str:
        """The chain as a traceback, with carets."""
        entries = [link._render_one() for link in self.chain()]
        if len(entries) > _MOST_CALLS_SHOWN:
            half = _MOST_CALLS_SHOWN // 2
            entries[half:-half] = [f"  ... {len(entries) - 2 * half} more calls ..."]
        return "\n".join(entries)

    def _render_one(self) -> str:
        encoded = self.text.encode()
        before = encoded[: self.start].decode(errors="ignore").lstrip()
        span = encoded[self.start : self.end].decode(errors="ignore").rstrip()
        carets = " " * len(before) + "^" * max(len(span), 1)
        return f'  File "{self.file}", line {self.line}, in {self.function}\n    {self.text.strip()}\n    {carets}'


class Error(Exception):
    """The base of every error that gridwork raises."""

    __module__ = "gridwork"

    def __init__(self, message: str, location: Location | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.location = location

    def __str__(self) -> str:
        return self.message if self.location is None else f"{self.message}\n{self.location.render()}"


class CompileError(Error):
    """A kernel uses something that the language does not have."""

    __module__ = "gridwork"


class LaunchError(Error):
    """A launch, an argument or a request that the device cannot carry out."""

    __module__ = "gridwork"


class OutOfResources(LaunchError):
    """A launch that needs more threads, registers or shared memory than its device has. The tuner skips it."""


class _Finding(Error):
    """What the `check` device found. The message itself shows the lines, since there may be two."""

    def __str__(self) -> str:
        return self.message


class RaceError(_Finding):
    """Two threads use the same bytes, at least one of them writes, and nothing orders them."""

    __module__ = "gridwork"


class UninitializedError(_Finding):
    """A thread reads memory that nothing has written."""

    __module__ = "gridwork"


class BarrierError(_Finding):
    """Threads that must wait together do not, or wait for ever."""

    __module__ = "gridwork"


def also_builtin(builtin: Any, message: str, location: Location | None = None) -> Error:
    """An error that both `except builtin` and `except gw.Error` catch."""
    return _class_for(builtin)(message, location)


@functools.cache
def _class_for(builtin: Any) -> type[Error]:
    def reduce(error: Error) -> tuple[Any, ...]:
        return also_builtin, (builtin, error.message, error.location)

    bases = (builtin,) if issubclass(builtin, Error) else (Error, builtin)
    return type(builtin.__name__, bases, {"__module__": "gridwork", "__reduce__": reduce, "__str__": Error.__str__})


def first_caller() -> tuple[Any, int]:
    """The nearest frame outside gridwork, and its level as `warnings.warn` counts."""
    frame: Any = sys._getframe(1)
    level = 1
    while frame and frame.f_globals.get("__name__", "").startswith("gridwork."):
        frame, level = frame.f_back, level + 1
    return frame, level
