"""Tells libraries' functions and classes from the user's."""

from __future__ import annotations

import functools
import sys
import types
from typing import Any

_STABLE_MODULES = ("gridwork", "math", "cmath", "numpy", "operator", "builtins", "functools", "itertools")
_PACKAGES = {*sys.stdlib_module_names, "numpy", "torch", "cupy", "jax", "numba", "scipy"}
MADE_AT_RUN_TIME = 1 << 9  # CPython's Py_TPFLAGS_HEAPTYPE.


@functools.lru_cache(maxsize=1024)
def is_stable(module_name: str | None) -> bool:
    """Whether a module is one that no program changes."""
    return (module_name or "").partition(".")[0] in _STABLE_MODULES


def is_gridworks(module_name: str | None) -> bool:
    return (module_name or "").partition(".")[0] == "gridwork"


@functools.lru_cache(maxsize=1024)
def runs_in_cpython(module_name: str | None) -> bool:
    """Whether a module of gridwork's sets `IN_CPYTHON`, which marks each of its functions and classes `@in_cpython`."""
    return is_gridworks(module_name) and "IN_CPYTHON" in getattr(sys.modules.get(module_name or ""), "__dict__", ())


def is_stable_class(kind: type) -> bool:
    return is_stable(kind.__module__) and not _has_no_module(kind)


def is_foreign_module(name: str | None) -> bool:
    package = (name or "").partition(".")[0]
    if package not in _PACKAGES:
        return False
    # A user's own `code.py` or `random.py` is not the standard library's.
    file = getattr(sys.modules.get(package), "__file__", None)
    return package not in sys.stdlib_module_names or not file or file.startswith((sys.base_prefix, sys.prefix))


def is_foreign(definition: Any) -> bool:
    """Whether a function or class is the standard library's or an array library's."""
    if isinstance(definition, type):
        return is_foreign_module(definition.__module__) and not _has_no_module(definition)
    module = definition.__globals__.get("__name__")
    if module == "functools" and definition.__name__ in ("__lt__", "__le__", "__gt__", "__ge__"):
        return False  # What `total_ordering` adds is plain code that calls the user's method.
    return is_foreign_module(module)


def module_of(definition: Any) -> str | None:
    """The name of a module, or of the one that has a function's or a class's code."""
    if isinstance(definition, types.FunctionType):
        return definition.__globals__.get("__name__")
    return definition.__module__ if isinstance(definition, type) else definition.__name__


def is_installed(definition: Any) -> bool:
    """Whether a module, a function or a class is from a package that was installed, other than those above."""
    module = module_of(definition) or ""
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return "-packages" in file and not is_foreign_module(module) and not is_stable(module)


def _has_no_module(kind: type) -> bool:
    """Whether a class only claims to be from `types` or `builtins`, as one from `make_dataclass` or `exec` does."""
    if kind.__module__ not in ("builtins", "types") or not kind.__flags__ & MADE_AT_RUN_TIME:
        return False
    return kind.__name__ not in vars(sys.modules[kind.__module__])
