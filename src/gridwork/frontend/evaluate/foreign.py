"""Functions of other libraries. CPython runs the pure ones on known values, and the rest are refused."""

from __future__ import annotations

import dataclasses
import enum
import functools
import operator
from collections.abc import ItemsView, KeysView, ValuesView
from typing import Any

import numpy as np

from gridwork.core.dtypes import find_dtype
from gridwork.core.structs import Record
from gridwork.core.tensor.storage import Subscriptable
from gridwork.frontend import registry
from gridwork.frontend.evaluate import calls, iteration
from gridwork.frontend.guards import can_change
from gridwork.frontend.session import active
from gridwork.frontend.values import Closure, Method, describe, is_run_time, subject, to_python

_PURE_MODULES = ("math", "cmath", "_operator", "itertools")
_PURE = (ord, chr, hex, bin, oct, frozenset, set, issubclass, np.dtype, np.finfo, np.iinfo, np.result_type)
_ONLY_MOVE_VALUES = (dict, slice, functools.partial, dataclasses.fields, dataclasses.is_dataclass)
_IMMUTABLE = (str, bytes, int, float, complex, tuple, frozenset, range, slice)
_READING_METHODS = ("keys", "values", "items", "copy")

_INSTEAD = {
    **dict.fromkeys(["format", "join"], "Use an f-string."),
    **dict.fromkeys(["eval", "exec"], "Write the code itself, in a function that the kernel calls."),
    **dict.fromkeys(["exit", "Quitter"], "Use `return` to end the thread, or `assert` to report a fault."),
    "eig": "For a symmetric matrix, use `np.linalg.eigh`.",
    "eigvals": "For a symmetric matrix, use `np.linalg.eigvalsh`.",
    **dict.fromkeys(["nonzero", "argwhere", "unique"], "Its result's shape depends on the values. Use a loop."),
    "breakpoint": "Use `print`, or run the program with GRIDWORK_DEVICE=check.",
}


def call(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    session = active()
    if not callable(function):
        advice = "Index it with `[...]`" if hasattr(function, "__getitem__") else "Leave out the parentheses"
        raise session.error(f"{subject(function)} cannot be called. {advice}, or call a function.")
    if not isinstance(function, type) and (dtype := find_dtype(function)):  # Numba's types cast, too.
        return calls.call(dtype, *args, **kwargs)
    owner, name = getattr(function, "__self__", None), getattr(function, "__name__", type(function).__name__)
    module = getattr(function, "__module__", None) or type(owner).__module__
    if isinstance(function, operator.itemgetter | operator.attrgetter) and len(args) == 1:
        return _apply_getter(function, *args)
    moves_values = any(function is mover for mover in _ONLY_MOVE_VALUES) or module == "itertools"
    is_pure = (
        moves_values
        or module in _PURE_MODULES
        or isinstance(function, np.ufunc)
        or isinstance(owner, _IMMUTABLE)
        or (isinstance(owner, dict | list) and name in _READING_METHODS)
        or any(function is pure for pure in (*_PURE, operator.itemgetter, operator.attrgetter))
    )
    if not is_pure:
        raise session.error(f"`{name}` cannot be called in a kernel. {_advice(name, module, owner, (args, kwargs))}")
    if function is functools.partial and args:
        return _partial(*args, **kwargs)
    if function is not dataclasses.fields and function is not dataclasses.is_dataclass:
        args = tuple(tuple(iteration.items_of(arg)) if _is_lazy(arg) else arg for arg in args)
    if not moves_values:
        args, kwargs = to_python(args), {key: to_python(value) for key, value in kwargs.items()}
        if is_run_time((args, kwargs)):
            advice = _INSTEAD.get(name, "Write it out with operators, `if` and loops.")
            raise session.error(f"In a kernel, `{name}` works only on values that are known while compiling. {advice}")
    elif function is dict:
        args = tuple(map(_with_known_keys, args))
    elif module == "itertools" and any(isinstance(arg, Closure | Method) for arg in (*args, *kwargs.values())):
        raise session.error(f"`{name}` cannot run a kernel's function. Write a comprehension or a loop.")
    watch_what_python_reads(function, *args, *kwargs.values(), only_functions=moves_values)
    result = calls.call_in_cpython(function, *args, **kwargs)
    return tuple(result) if isinstance(result, KeysView | ValuesView | ItemsView) else result


def watch_what_python_reads(*values: Any, only_functions: bool = False) -> None:
    """Guard what the user's code in `values` reads, since CPython is about to be given them, and may run it."""
    session = active()
    for value in values:
        is_function = callable(value) and not isinstance(value, type | Closure | Method)
        if (is_function or not only_functions) and can_change(value) and not isinstance(value, enum.Enum):
            session.evaluations.watch(value)
        elif type(value) in (tuple, list) and not only_functions:
            watch_what_python_reads(*value)


def _is_lazy(value: Any) -> bool:
    return not isinstance(value, range) and iteration.as_source(value) is not None


def _with_known_keys(entries: Any) -> Any:
    if isinstance(entries, dict):
        return entries
    pairs = [iteration.items_of(entry, 2) for entry in iteration.items_of(entries)]
    return [(static_key(pair[0]), *pair[1:]) if pair else pair for pair in pairs]


def static_key(key: Any) -> Any:
    """`key` as a dict or a set can hold it."""
    key = to_python(key)
    if is_run_time(key) or _is_lazy(key):
        raise active().error("The keys of a dict or a set must be known while compiling. Use a tuple or a tensor.")
    try:
        hash(key)
    except TypeError:
        raise active().error(f"{subject(key)} like this cannot be a key. Use a number, a string or a tuple.") from None
    return key


def _partial(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return Method(_call_partial, (function, args, kwargs))


@registry.in_cpython
def _call_partial(held: tuple[Any, tuple[Any, ...], dict[str, Any]], /, *args: Any, **kwargs: Any) -> Any:
    return calls.call(held[0], *held[1], *args, **{**held[2], **kwargs})


def _apply_getter(getter: Any, owner: Any) -> Any:
    keys = getter.__reduce__()[1]
    if isinstance(getter, operator.itemgetter):
        found = [calls.call(operator.getitem, owner, key) for key in keys]
    else:
        found = [functools.reduce(functools.partial(calls.call, getattr), key.split("."), owner) for key in keys]
    return found[0] if len(found) == 1 else tuple(found)


def _advice(name: str, module: str, owner: Any, arguments: Any) -> str:
    if "random" in module:
        return "For random numbers, use `gw.random.Philox(seed, stream)`."
    if isinstance(owner, dict | list | set):
        return f"Build {describe(owner)} with a comprehension instead."
    if name in _INSTEAD:
        return _INSTEAD[name]
    if not is_known(arguments):
        return "Write it out with operators, `if` and loops; or call it before the launch, and pass its result."
    return (
        f"To run it once, in Python, while compiling, write `gw.comptime({name}(...))`; or call it before the launch, "
        "and pass its result as an argument."
    )


def is_known(value: Any) -> bool:
    """Whether `gw.comptime` could use it."""
    if isinstance(value, tuple | list | dict):
        return all(map(is_known, value.values() if isinstance(value, dict) else value))
    is_in_memory = isinstance(value, Subscriptable | Record)
    return not (is_in_memory or is_run_time(value) or _is_lazy(value) or active().state.owns(value))
