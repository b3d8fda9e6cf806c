"""Notices a store between the place where an expression or a reference is written and the place where it is read."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from gridwork.core.layout.symbolic import known
from gridwork.frontend.session import active
from gridwork.frontend.state import Cell
from gridwork.frontend.values import Address

_OVERWRITTEN = (
    "This row or struct was overwritten after it was put in a variable, which refers to it and does not hold its "
    "value. To keep the value, take a `.copy()`, as in `kept = a[i].copy()`. To swap, write `a[i], a[j] = a[j], a[i]`"
)


class Freshness:
    """Its flag is a kernel's list, so branches and loops merge it: a store late in a loop spoils the next round."""

    def __init__(self, flag: list[bool] | None = None) -> None:
        session = active()
        self.flag = session.state.adopt([True]) if flag is None else flag
        session.memo.setdefault("freshness", weakref.WeakKeyDictionary())[self] = None

    @property
    def is_fresh(self) -> bool:
        return self.flag[0] is True


def note_store() -> None:
    session = active()
    for watcher in list(session.memo.get("freshness", ())):
        if watcher.is_fresh and not any(watcher.flag is flag for flag in session.memo.get("kept fresh", ())):
            session.state.write(Cell(watcher.flag, None), (False,))


@contextmanager
def kept_fresh(watchers: list[Freshness]) -> Iterator[None]:
    """For a caller that sees to it that its stores do not change what these expressions read."""
    memo = active().memo
    outer = memo.get("kept fresh", [])
    memo["kept fresh"] = [*outer, *(watcher.flag for watcher in watchers)]
    try:
        yield
    finally:
        memo["kept fresh"] = outer


def note_load(memory: Any) -> None:
    refuse_reference(memory.unreadable)
    active().memo.setdefault("loaded", set()).add(_base(memory))


def was_loaded(memory: Any) -> bool:
    return _base(memory) in active().memo.get("loaded", ())


def _base(memory: Any) -> Any:
    return memory.address.value if isinstance(memory.address, Address) else memory.address


def refuse_reference(is_overwritten: Any) -> None:
    if (is_overwritten := known(is_overwritten)) is True:
        raise ValueError(f"{_OVERWRITTEN}.")
    if is_overwritten is not False:
        active().require((is_overwritten ^ True).value, ValueError, _OVERWRITTEN)
