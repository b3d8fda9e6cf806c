"""Remembers what a kernel read from the host program, so that a change takes effect at the next launch."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

_MISSING = object()
_STABLE_MODULES = ("gridwork", "math", "cmath", "numpy", "operator", "builtins", "functools", "itertools")


class Guard(NamedTuple):
    name: str
    read: Callable[[], Any]
    expected: Any

    def holds(self) -> bool:
        try:
            value = self.read()
        except (AttributeError, LookupError, ValueError):
            return False
        return value is self.expected or same(value, self.expected)


def same(a: Any, b: Any) -> bool:
    """Whether a kernel compiled with `b` is also right for `a`."""
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if isinstance(a, int | str | bytes | range):
        return a == b
    if isinstance(a, float | complex | np.generic):
        return repr(a) == repr(b)  # Tells -0.0 from 0.0, and makes NaN equal itself.
    if isinstance(a, tuple):
        return len(a) == len(b) and all(map(same, a, b))
    if isinstance(a, types.MethodType):
        return a.__func__ is b.__func__ and a.__self__ is b.__self__
    return isinstance(a, types.BuiltinMethodType) and a == b


@functools.lru_cache(maxsize=1024)
def is_stable(module_name: str | None) -> bool:
    return (module_name or "").partition(".")[0] in _STABLE_MODULES


class Guards:
    def __init__(self) -> None:
        self.entries: dict[Any, Guard] = {}
        self.host_lists: set[int] = set()

    def watch(self, key: Any, name: str, read: Callable[[], Any]) -> Any:
        if key not in self.entries:
            self.entries[key] = Guard(name, read, read())
            self.watch_contents(name, self.entries[key].expected)
        return self.entries[key].expected

    def watch_contents(self, name: str, value: Any) -> None:
        if isinstance(value, list):
            self.host_lists.add(id(value))
        if isinstance(value, list | set):
            self.watch((id(value), None), f"an item of {name}", functools.partial(tuple, value))
        elif isinstance(value, dict):
            self.watch((id(value), None), f"an item of {name}", lambda: tuple(value.items()))
        elif isinstance(value, tuple):
            for item in value:
                self.watch_contents(name, item)

    def global_value(self, namespace: dict[str, Any], name: str, default: Any) -> Any:
        if is_stable(namespace.get("__name__")):
            return namespace.get(name, default)
        value = self.watch((id(namespace), name), f"`{name}`", functools.partial(namespace.get, name, _MISSING))
        return default if value is _MISSING else value

    def closure_value(self, cell: types.CellType, name: str) -> Any:
        return self.watch(id(cell), f"`{name}`", functools.partial(getattr, cell, "cell_contents"))

    def attribute(self, owner: Any, name: str) -> Any:
        return self.watch((id(owner), name), f"the attribute `{name}`", functools.partial(getattr, owner, name))

    def has_attribute(self, owner: Any, name: str) -> bool:
        if is_stable(type(owner).__module__) and not isinstance(owner, type | types.ModuleType):
            return hasattr(owner, name)
        return self.watch(
            (id(owner), name, hasattr), f"the attribute `{name}`", functools.partial(hasattr, owner, name)
        )

    def function(self, function: types.FunctionType) -> None:
        """Notebooks' automatic reloading changes a function in place."""
        if not is_stable(function.__globals__.get("__name__")):
            name = f"`{function.__name__}`"
            for attribute in ("__code__", "__defaults__", "__kwdefaults__"):
                if getattr(function, attribute):
                    self.watch((id(function), attribute), name, functools.partial(getattr, function, attribute))
