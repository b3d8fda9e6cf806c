"""The attributes that a struct argument has besides its fields. Those of a plain object are all such.

Most are nothing to a kernel, and some could not be passed. So each is left out until the kernel is found to read it.
"""

from __future__ import annotations

import types
from collections.abc import Iterable
from typing import Any

import numpy as np

from gridwork.core.tensor.tensor import Tensor
from gridwork.frontend.libraries import is_foreign

Attribute = tuple[type, str]
ANY = "*"  # Stands for every name.
_SURELY_PASSED = (int, float, np.number, np.ndarray, Tensor)


class NotPassed(BaseException):
    """The kernel reads an attribute that was left out, so it must be compiled again with it."""


class OwnAttributes:
    """The attributes that one launch's struct arguments have of their own, besides their fields."""

    def __init__(self, wanted: frozenset[Attribute]) -> None:
        self.wanted = wanted  # What the kernel is known to look for.
        self.kinds: set[type] = set()  # The arguments' classes whose instances may have any.
        self.left_out: set[Attribute] = set()
        self.read: set[Attribute] = set()  # What compiling looked for, and did not find among what was passed.
        self._examples: dict[type, Any] = {}

    def to_pass(self, value: Any, fields: tuple[str, ...]) -> tuple[str, ...]:
        kind = type(value)
        self.kinds.add(kind)
        self._examples[kind] = value
        others = {name for name in names_of(value) if name not in fields}
        self.left_out.update((kind, name) for name in others if not self.is_wanted(kind, name))
        wanted = (name for owner, name in self.wanted if owner is kind and name not in (*fields, ANY))
        others.update(name for name in wanted if is_computed_by_host(kind, name) and hasattr(value, name))
        return tuple(sorted(name for name in others if self.is_wanted(kind, name)))

    def is_wanted(self, kind: type, name: str) -> bool:
        return (kind, name) in self.wanted or (kind, ANY) in self.wanted

    def look_for(self, kind: type, name: str, nearby: Iterable[str] = ()) -> None:
        """Note that the kernel takes an attribute from a class. Raises NotPassed if an argument has its own.

        The same function goes on to read those `nearby`. Passing them too saves starting again for each.
        """
        if (kind := vars(kind).get("_stands_for", kind)) not in self.kinds:
            return
        self.read.add((kind, name))
        is_computed = name != ANY and (kind, name) not in self.wanted and is_computed_by_host(kind, name)
        if is_computed or any(owner is kind and name in (own, ANY) for owner, own in self.left_out):
            own = getattr(self._examples[kind], "__dict__", {})
            self.read.update((kind, other) for other in nearby if isinstance(own.get(other), _SURELY_PASSED))
            raise NotPassed(kind, name)


def is_computed_by_host(kind: type, name: str) -> bool:
    """Whether a plain object would get this attribute from `__getattr__`, or from a property of another library's."""
    if issubclass(kind, tuple) or hasattr(kind, "__dataclass_fields__"):
        return False
    for base in kind.__mro__:
        if name in vars(base):
            return isinstance(vars(base)[name], property) and is_foreign(base)
    return hasattr(kind, "__getattr__")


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
