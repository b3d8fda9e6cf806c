"""Everything that a kernel can assign to, with a journal, so that a path can be evaluated and then taken back."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from gridwork.frontend.values import NUMBERS, UNBOUND, Conflict, Scalar
from gridwork.ir.nodes import next_serial


class Variables(dict[str, Any]):
    """One frame's variables."""

    def __init__(self) -> None:
        self.serial = next_serial()


class Cell:
    """A variable, an object's field, or (with the key None) all of a list."""

    __slots__ = ("key", "owner")

    def __init__(self, owner: Any, key: str | None) -> None:
        self.owner = owner
        self.key = key

    def __hash__(self) -> int:
        return hash((id(self.owner), self.key))

    def __eq__(self, other: Any) -> bool:
        return self.owner is other.owner and self.key == other.key

    def get(self) -> Any:
        if self.key is None:
            return tuple(self.owner)
        if isinstance(self.owner, Variables):
            return self.owner.get(self.key, UNBOUND)
        if self.key in getattr(self.owner, "__dict__", ()):
            return self.owner.__dict__[self.key]
        return getattr(self.owner, self.key, UNBOUND)

    def set(self, value: Any) -> None:
        if self.key is None:
            self.owner[:] = value
        elif isinstance(self.owner, Variables):
            self.owner[self.key] = value
        else:
            object.__setattr__(self.owner, self.key, value)


class Mark(NamedTuple):
    depth: int
    serial: int


class Choice(NamedTuple):
    """An object that a merged copy stands for when each condition has the truth value beside it."""

    original: Any
    conditions: tuple[tuple[Any, bool], ...]


Changes = dict[Cell, Any]

_MOST_CHOICES = 64
_ALIASED = Conflict(
    "it may or may not have been changed through another name, depending on the path taken",
    "Make a copy, with `dataclasses.replace(...)` or `list(...)`, before changing it.",
)


class State:
    def __init__(self, check_size: Callable[[Any], None]) -> None:
        self._check_size = check_size
        self._journal: list[tuple[int, Changes]] = [(-1, {})]  # Each scope's first serial, and the values it replaced.
        self._births: dict[int, tuple[Any, int]] = {}
        self.frozen: set[int] = set()
        self._discarded: set[int] = set()
        self._aliases: dict[int, dict[int, Any]] = {}
        self._choices: dict[int, list[Choice]] = {}

    def adopt(self, owner: Any) -> Any:
        """Note that the kernel made this list or object, and so may change it."""
        self._births.setdefault(id(owner), (owner, next_serial()))
        return owner

    def freeze(self, owner: Any) -> Any:
        """Note that this object is an argument, so that a change to it would be lost."""
        self.frozen.add(id(owner))
        return owner

    def discard_since(self, serial: int) -> None:
        """What an abandoned pass over a loop made has no name any more, so changes need not reach it."""
        for key, (_, birth) in reversed(self._births.items()):
            if birth < serial:
                break
            self._discarded.add(key)

    def owns(self, owner: Any) -> bool:
        return id(owner) in self._births

    def birth(self, owner: Any) -> int:
        return owner.serial if isinstance(owner, Variables) else self._births.get(id(owner), (None, -1))[1]

    def aliases(self, owner: Any) -> list[Any]:
        return list(self._aliases.get(id(owner), {}).values())

    def note_alias(self, copy: Any, original: Any) -> None:
        """`copy` stands for `original` on some paths, so a change to one leaves the other unknown."""
        for other in [original, *self.aliases(original)]:
            if other is not copy and self.owns(other) and id(other) not in self.frozen:
                self._aliases.setdefault(id(copy), {})[id(other)] = other
                self._aliases.setdefault(id(other), {})[id(copy)] = copy

    def note_choice(self, copy: Any, original: Any, condition: tuple[Any, bool], first_serial: int) -> None:
        """`copy` stands for `original` on one arm of a branch that began at `first_serial`."""
        choices = self._choices.setdefault(id(copy), [])
        if self.birth(original) >= first_serial:
            choices.append(Choice(original, ()))  # It is out of reach now, and so are its own conditions.
            return
        earlier = self._choices.get(id(original), [])
        for choice in earlier if 0 < len(earlier) <= _MOST_CHOICES else [Choice(original, ((True, True),))]:
            choices.append(choice._replace(conditions=choice.conditions and (*choice.conditions, condition)))

    def mutate(self, cell: Cell, value: Any) -> None:
        """Carry out a kernel's assignment to a field or a list, and to each object that it may be."""
        for other in self.aliases(cell.owner):
            if id(other) in self._discarded:
                continue
            twin, unknown = Cell(other, cell.key), _ALIASED if cell.key else (_ALIASED,) * len(other)
            is_it = self._is_it(cell.owner, other)
            if is_it is None or (cell.key is None and not len(value) == len(other) == len(cell.owner)):
                self.write(twin, unknown)
            elif cell.key:
                self.write(twin, _changed_if(is_it, value, twin.get()))
            else:
                items = zip(cell.get(), value, twin.get(), strict=True)
                self.write(twin, tuple(own if new is old else _changed_if(is_it, new, own) for old, new, own in items))
        self.write(cell, value)

    def _is_it(self, copy: Any, other: Any) -> Any:
        """A run-time bool for whether `copy` stands for `other`, or None if that is not known."""
        choices = self._choices.get(id(copy), [])
        own = [choice.conditions for choice in choices if choice.original is other]
        if not own or not all(own) or any(id(choice.original) in self._aliases[id(other)] for choice in choices):
            return None
        found = False
        for conditions in own:
            found = found | functools.reduce(operator.and_, (flag ^ (not truth) for flag, truth in conditions))
        return found

    def write(self, cell: Cell, value: Any) -> None:
        self._check_size(value)
        serial, replaced = self._journal[-1]
        if cell not in replaced and _outlives(cell, serial):
            replaced[cell] = cell.get()
        cell.set(value)

    def begin(self) -> Mark:
        self._journal.append((next_serial(), {}))
        return Mark(len(self._journal) - 1, self._journal[-1][0])

    def changes(self, mark: Mark) -> Changes:
        """The present value of everything written since `mark`."""
        return {cell: cell.get() for _, replaced in self._journal[mark.depth :] for cell in replaced}

    def undo(self, mark: Mark) -> None:
        while len(self._journal) > mark.depth:
            for cell, value in self._journal.pop()[1].items():
                cell.set(value)

    def commit(self, mark: Mark) -> None:
        while len(self._journal) > mark.depth:
            inner = self._journal.pop()[1]
            serial, replaced = self._journal[-1]
            for cell, value in inner.items():
                if _outlives(cell, serial):
                    replaced.setdefault(cell, value)


def _changed_if(condition: Any, new: Any, old: Any) -> Any:
    is_simple = isinstance(new, NUMBERS) and isinstance(old, NUMBERS)
    if not is_simple and type(new) is not type(old):
        return _ALIASED
    return condition._select(new, old) if isinstance(condition, Scalar) else new if condition else old


def _outlives(cell: Cell, serial: int) -> bool:
    """Whether a cell needs journalling. The variables of a call made inside the scope do not."""
    return not isinstance(cell.owner, Variables) or cell.owner.serial < serial
