"""The launch that a native launcher is made from."""

from __future__ import annotations

from typing import Any, NamedTuple

from gridwork.core.plan import Limits
from gridwork.jit.arguments import Arguments
from gridwork.jit.compiler import Specialization
from gridwork.runtime.device import Program, Queue, Triple


class Example(NamedTuple):
    """A launch that Python has checked, and what it found."""

    sizes: tuple[Any, ...]  # As they were written.
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    positions: list[int | None]  # Where in the call each of the kernel's arguments is. None stands for its default.
    arguments: Arguments
    queue: Queue
    variant: Specialization
    missed: list[Limits]  # Those of quicker variants, which this launch is outside.
    launch: tuple[Program, Triple, Triple, int]


class Unsupported(Exception):
    """This kind of launch is left to Python."""
