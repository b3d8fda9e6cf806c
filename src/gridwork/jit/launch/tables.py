"""A table of plans, as data that Python writes and `native/replay.py` reads."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from gridwork.core.caches import Cache

# What an argument is to its op: an array, an array or a number, an array that may be written, or anything else.
ARRAY, OPERAND, OUT, OPTION = range(4)
ALLOCATE, LAUNCH, RELEASE = range(3)
# Each argument has a slot, and then each buffer does. It holds an address, or a number's bits. A Python float's second
# word has it as an `f32`.
SLOT_WORDS = 2

# The implementations that `gw.ops.use` has picked. Its identity is part of every key.
picks: ContextVar[dict[str, str] | None] = ContextVar("gridwork.ops.use", default=None)


class Token:
    """Stands for a value in a plan's key, by its identity."""

    def __init__(self, value: Any) -> None:
        self.value = value


class Command(ctypes.Structure):
    """A launch is followed by its words, and then by pairs: a word's index, and the offset of the slot to add to it."""

    _fields_ = tuple((name, ctypes.c_int64) for name in ("size", "kind", "buffer", "bytes", "launch", "word_count"))


@dataclass(slots=True, repr=False)
class Plan:
    """The allocations and launches that carry out an op, for arguments of some types and layouts."""

    commands: bytes  # The last has the size 0.
    buffers: int
    written: tuple[int, ...]  # The arguments that it writes.
    # Each is None, an argument's index, or a buffer's with a tensor and a storage to clone.
    results: tuple[Any, ...]
    is_tuple: bool
    holds: Callable[[], bool] | None  # Whether all that its kernels read of the host program is unchanged.
    queue: Any  # For calls that are on none, and outside any `with ctx:`.
    kept: list[Any]  # What the key and the commands have the addresses of.


class PlanTable:
    __slots__ = ("is_for_one_queue", "plans", "roles", "special")
    is_for_one_queue: bool  # Else a plan serves any queue of its device.
    plans: Cache  # By key. None stands for work that no plan can do.
    roles: bytes
    special: tuple[float, ...]  # The values of an operand that have code of their own.
