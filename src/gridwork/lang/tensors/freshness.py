"""Notices a store between the place where an expression or a reference is written and the place where it is read."""

from __future__ import annotations

import weakref
from contextlib import AbstractContextManager
from typing import Any

from gridwork.core.layout.symbolic import known
from gridwork.frontend.session import SessionVar, active
from gridwork.frontend.state import Cell
from gridwork.frontend.values import Address

_OVERWRITTEN = (
    "This row or struct was overwritten after it was put in a variable, which refers to it and does not hold its "
    "value. To keep the value, take a `.copy()`, as in `kept = a[i].copy()`. To swap, write `a[i], a[j] = a[j], a[i]`"
)

_watchers: SessionVar[weakref.WeakKeyDictionary[Freshness, None]] = SessionVar(weakref.WeakKeyDictionary)
_kept_fresh = SessionVar[list[list[bool]]](list)  # Flags.
_loaded = SessionVar[set[Any]](set)


class Freshness:
    """Whether there has been no store since it was made.

    Its flag is a kernel's list, so branches and loops merge it, and a store late in a loop spoils the next round.
    """

    def __init__(self, flag: list[bool] | None = None) -> None:
        self.flag = active().state.adopt([True]) if flag is None else flag
        _watchers.get()[self] = None

    @property
    def is_fresh(self) -> bool:
        return self.flag[0] is True


def note_store() -> None:
    session = active()
    for watcher in list(_watchers.get()):
        if watcher.is_fresh and not any(watcher.flag is flag for flag in _kept_fresh.get()):
            session.state.write(Cell(watcher.flag, None), (False,))


def kept_fresh(watchers: list[Freshness]) -> AbstractContextManager[None]:
    """Ignore stores for these watchers, since the caller sees to it that they do not change what is read."""
    return _kept_fresh.holding([*_kept_fresh.get(), *(watcher.flag for watcher in watchers)])


def note_load(memory: Any) -> None:
    refuse_reference(memory.unreadable)
    _loaded.get().add(_base(memory))


def was_loaded(memory: Any) -> bool:
    return _base(memory) in _loaded.get()


def _base(memory: Any) -> Any:
    return memory.address.value if isinstance(memory.address, Address) else memory.address


def refuse_reference(is_overwritten: Any) -> None:
    if (is_overwritten := known(is_overwritten)) is True:
        raise ValueError(f"{_OVERWRITTEN}.")
    if is_overwritten is not False:
        active().require((is_overwritten ^ True).value, ValueError, _OVERWRITTEN)
