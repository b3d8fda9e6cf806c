"""The attributes that a struct argument has besides its fields.

Most are nothing to a kernel, and some could not be passed. So each is left out until the kernel is found to read it.
"""

from __future__ import annotations

import types
from typing import Any

Attribute = tuple[type, str]
ANY = "*"  # Stands for every name.


class NotPassed(BaseException):
    """The kernel reads an attribute that was left out, so it must be compiled again with it."""


class OwnAttributes:
    """The attributes that one launch's struct arguments have of their own, besides their fields."""

    def __init__(self, wanted: frozenset[Attribute]) -> None:
        self.wanted = wanted  # What the kernel is known to look for.
        self.kinds: set[type] = set()  # The arguments' classes whose instances may have any.
        self.left_out: set[Attribute] = set()
        self.read: set[Attribute] = set()  # What compiling looked for, and did not find among what was passed.

    def to_pass(self, value: Any, fields: tuple[str, ...]) -> tuple[str, ...]:
        kind = type(value)
        self.kinds.add(kind)
        others = [name for name in names_of(value) if name not in fields]
        self.left_out.update((kind, name) for name in others if not self.is_wanted(kind, name))
        return tuple(sorted(name for name in others if self.is_wanted(kind, name)))

    def is_wanted(self, kind: type, name: str) -> bool:
        return (kind, name) in self.wanted or (kind, ANY) in self.wanted

    def look_for(self, kind: type, name: str) -> None:
        """Note that the kernel takes an attribute from a class. Raises NotPassed if an argument has its own."""
        if kind in self.kinds:
            self.read.add((kind, name))
            if any(owner is kind and name in (own, ANY) for owner, own in self.left_out):
                raise NotPassed(kind, name)


def slots_of(kind: type) -> list[str]:
    bases = (base for base in kind.__mro__ if vars(base).get("__slots__"))
    return [name for base in bases for name, member in vars(base).items() if type(member) is types.MemberDescriptorType]


def names_of(value: Any) -> list[str]:
    """The attributes that an object has itself."""
    names = list(getattr(value, "__dict__", ()))
    if hasattr(value, "__slots__"):
        names += [name for name in slots_of(type(value)) if hasattr(value, name)]
    return names


def with_attributes(items: tuple[Any, ...], attributes: dict[str, Any]) -> tuple[Any, ...]:
    """A new instance of a subclass of tuple."""
    made = tuple.__new__(type(items), tuple.__iter__(items))
    if attributes:
        vars(made).update(attributes)
    return made
