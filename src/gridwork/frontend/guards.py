"""Remembers what a kernel read from the host program, so that a change takes effect at the next launch."""

from __future__ import annotations

import collections
import functools
import gc
import operator
import types
from collections.abc import Callable, Iterator, MappingView
from typing import Any, NamedTuple

import numpy as np

from gridwork.frontend.libraries import is_stable, is_stable_class
from gridwork.frontend.values import own_items

MISSING: Any = object()
_MAPPINGS = (dict, types.MappingProxyType, collections.ChainMap, collections.UserDict)
_COLLECTIONS = (list, set, bytearray, collections.deque, collections.UserList, collections.UserString, MappingView)


class Guard(NamedTuple):
    name: str
    read: Callable[[], Any]
    expected: Any

    def holds(self) -> bool:
        try:
            value = self.read()
        except (AttributeError, LookupError, ValueError):
            return False
        return value is self.expected or same(value, self.expected) or _is_equal_copy(value, self.expected)


def same(a: Any, b: Any) -> bool:
    """Whether a kernel compiled with `b` is also right for `a`."""
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if type(a) is tuple:  # The commonest, at each call of a graph.
        return len(a) == len(b) and (all(map(operator.is_, a, b)) or all(map(same, a, b)))
    if isinstance(a, int | str | bytes | range):
        return a == b
    if isinstance(a, float | complex | np.generic):
        return repr(a) == repr(b)  # Tells -0.0 from 0.0, and makes NaN equal itself.
    if isinstance(a, tuple):
        return not (getattr(a, "__dict__", None) or getattr(b, "__dict__", None)) and same(own_items(a), own_items(b))
    if isinstance(a, types.MethodType):
        return a.__func__ is b.__func__ and a.__self__ is b.__self__
    return isinstance(a, types.BuiltinMethodType) and a == b


def _is_equal_copy(a: Any, b: Any) -> bool:
    """Whether two lists or dicts hold the same. A `__getattr__` or a descriptor may make a new list each time."""
    return type(a) is type(b) and type(a) in (list, dict) and same(items_in(a), items_in(b))


def is_container(value: Any) -> bool:
    """Whether this holds items, and can come to hold others."""
    return isinstance(value, _MAPPINGS + _COLLECTIONS)


def items_in(container: Any) -> tuple[Any, ...]:
    return (*container, *container.values()) if isinstance(container, _MAPPINGS) else tuple(container)


def contents_of(array: np.ndarray) -> tuple[Any, ...]:
    return array.dtype, array.shape, np.ndarray.tobytes(array)


def owners_of(array: np.ndarray) -> Iterator[Any]:
    """An array, and each thing that it is a view of."""
    owner: Any = array
    while owner is not None:
        yield owner
        owner = owner.base if isinstance(owner, np.ndarray) else None


def is_immutable(array: np.ndarray) -> bool:
    """Whether an array is a view of `bytes`. Any other read-only one could become writable, or view one that is."""
    return any(type(owner) is bytes for owner in owners_of(array))


def namespace_of(kind: type) -> dict[str, Any]:
    """The dict behind a class's `__dict__`, in which a native launcher can look a name up."""
    return gc.get_referents(vars(kind))[0]


class Guards:
    def __init__(self) -> None:
        self.entries: dict[Any, Guard] = {}
        self.host_values: dict[int, Any] = {}  # The host's lists and tuples, as against those that the kernel made.

    def watch(self, key: Any, name: str, read: Callable[[], Any]) -> Any:
        if key not in self.entries:
            self.entries[key] = Guard(name, read, read())
            self.watch_contents(name, self.entries[key].expected)
        return self.entries[key].expected

    def watch_contents(self, name: str, value: Any) -> None:
        if isinstance(value, list | tuple):
            if id(value) in self.host_values:
                return
            self.host_values[id(value)] = value
        if is_container(value):
            self.watch((id(value), None), f"an item of {name}", functools.partial(items_in, value))
        elif isinstance(value, tuple | frozenset):
            for item in own_items(value):
                self.watch_contents(name, item)
        elif isinstance(value, types.BuiltinMethodType | types.MethodType):
            self.watch_contents(name, value.__self__)

    def item(self, namespace: dict[str, Any], key: str, name: str) -> Any:
        """A dict's item, or `MISSING`."""
        return self.watch((id(namespace), key), name, functools.partial(namespace.get, key, MISSING))

    def global_value(self, namespace: dict[str, Any], name: str) -> Any:
        if is_stable(namespace.get("__name__")):
            return namespace.get(name, MISSING)
        return self.item(namespace, name, f"`{name}`")

    def closure_value(self, cell: types.CellType, name: str) -> Any:
        return self.watch(id(cell), f"`{name}`", functools.partial(getattr, cell, "cell_contents"))

    def attribute(self, owner: Any, name: str) -> Any:
        return self.watch((id(owner), name), f"the attribute `{name}`", functools.partial(getattr, owner, name))

    def class_attribute(self, kind: type, name: str) -> Any:
        """What the nearest base has for `name`, or `MISSING`. A nearer one may be given it later."""
        for base in kind.__mro__:
            if is_stable_class(base):
                found = vars(base).get(name, MISSING)
            else:
                found = self.item(namespace_of(base), name, f"the attribute `{name}`")
            if found is not MISSING:
                return found
        return MISSING

    def has_attribute(self, owner: Any, name: str) -> bool:
        if not can_change(owner):
            return hasattr(owner, name)
        return self.watch(
            (id(owner), name, hasattr), f"the attribute `{name}`", functools.partial(hasattr, owner, name)
        )

    def array(self, array: np.ndarray) -> None:
        if not is_immutable(array):
            self.watch((id(array), None), "a captured array", functools.partial(contents_of, array))

    def function(self, function: types.FunctionType) -> None:
        """Guard a function's code and defaults, which notebooks' automatic reloading changes in place."""
        if not is_stable(function.__globals__.get("__name__")):
            name = f"`{function.__name__}`"
            for attribute in ("__code__", "__defaults__", "__kwdefaults__"):
                if getattr(function, attribute):
                    self.watch((id(function), attribute), name, functools.partial(getattr, function, attribute))


def can_change(owner: Any) -> bool:
    """Whether a program may give this object other attributes."""
    if isinstance(owner, type):
        return not is_stable_class(owner)
    if isinstance(owner, types.FunctionType | types.ModuleType):
        return not is_stable(getattr(owner, "__globals__", vars(owner)).get("__name__"))
    if isinstance(owner, types.MethodType):
        return can_change(owner.__func__)
    if isinstance(owner, functools.partial):
        return True
    wrapped = vars(owner).get("__wrapped__") if callable(owner) and hasattr(owner, "__dict__") else None
    return not is_stable_class(type(owner)) or (wrapped is not None and can_change(wrapped))
