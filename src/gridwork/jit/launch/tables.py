"""A table of plans, as data that Python writes and `native/replay.py` reads."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from gridwork.core.caches import Cache

# What an argument is to its op: an array, an array or a number, an array that may be written, or anything else.
# The first and the last may also be a list or a tuple of such.
ARRAY, OPERAND, OUT, OPTION = range(4)
ALLOCATE, LAUNCH, RELEASE = range(3)
# Each argument has a slot, which its items' follow, and then each buffer does. It holds an address, or a number's bits.
# The second word of a Python int or float has it as an `f32`.
SLOT_WORDS = 2

# The implementations that `gw.ops.use` has picked. Its identity is part of every key.
picks: ContextVar[dict[str, str] | None] = ContextVar("gridwork.ops.use", default=None)


class Token:
    """Stands for a value in a plan's key, by its identity."""

    def __init__(self, value: Any) -> None:
        self.value = value


class Context:
    """Stands for its queue, as an op's argument."""

    _queue: Any


class Command(ctypes.Structure):
    """A launch is followed by its words, and then by pairs: a word's index, and the offset of the slot to add to it."""

    _fields_ = tuple((name, ctypes.c_int64) for name in ("size", "kind", "buffer", "bytes", "launch", "word_count"))


@dataclass(slots=True, repr=False)
class NewResult:
    """A tensor and its storage to clone, which lack all that a buffer gives them."""

    buffer: int
    tensor: Any
    storage: Any


@dataclass(slots=True, repr=False)
class ViewResult:
    """A tensor to clone. It gets an argument's storage, and `scale` times that argument's offset plus `offset`."""

    slot: int
    tensor: Any
    scale: int
    offset: int


@dataclass(slots=True, repr=False)
class Plan:
    """The allocations and launches that carry out an op, for arguments of some types and layouts."""

    commands: bytes  # The last has the size 0.
    buffers: int
    written: tuple[int, ...]  # The arguments that it writes.
    results: tuple[NewResult | ViewResult | int | None, ...]  # An int is the slot of an argument.
    is_tuple: bool
    holds: Callable[[], bool] | None  # Whether all that its kernels read of the host program is unchanged.
    queue: Any  # For calls that are on none, and outside any `with ctx:`.
    kept: list[Any]  # What the key and the commands have the addresses of.


class PlanTable:
    __slots__ = ("is_for_one_queue", "plans", "roles", "special")
    is_for_one_queue: bool  # Else a plan serves any queue of its device.
    plans: Cache  # By key. For work that no plan can do, it has the function to call.
    roles: bytes
    special: tuple[float, ...]  # The values of an operand that have code of their own.
