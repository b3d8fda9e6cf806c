"""Arguments and results: arrays and numbers, in tuples, lists, dicts and structs."""

from __future__ import annotations

import copy
import dataclasses
import numbers
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from gridwork.core.errors import also_builtin
from gridwork.core.tensor.tensor import Tensor

_DEEPEST = 32
_ARRAY_PROTOCOLS = ("__dlpack__", "__cuda_array_interface__")


def is_array(value: Any) -> bool:
    is_foreign = not isinstance(value, type | np.generic) and any(hasattr(value, name) for name in _ARRAY_PROTOCOLS)
    return isinstance(value, Tensor) or is_foreign


def is_inexact(value: Any) -> bool:
    """Whether it is a number that can have a gradient."""
    return isinstance(value, numbers.Complex | np.inexact) and not isinstance(value, numbers.Integral)


def _children(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, tuple | list | dict):
        return dict(value.items() if isinstance(value, dict) else enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def mapped(function: Callable[[Any], Any], value: Any, depth: int = _DEEPEST) -> Any:
    """The same structure, with `function` of everything else in it."""
    if (children := _children(value)) is None:
        return function(value)
    if not depth:
        raise also_builtin(ValueError, f"This structure is nested more than {_DEEPEST} deep. Does it contain itself?")
    new = {key: mapped(function, child, depth - 1) for key, child in children.items()}
    if isinstance(value, tuple):
        return tuple.__new__(type(value), new.values())
    twin = copy.copy(value)
    for key, child in new.items():
        twin.__setitem__(key, child) if isinstance(value, list | dict) else object.__setattr__(twin, key, child)
    return twin


def leaves(value: Any) -> list[Any]:
    found: list[Any] = []
    mapped(found.append, value)
    return found


def paired(value: Any, gradient: Any, what: str) -> Iterator[tuple[Any, Any]]:
    """Each leaf of `value` with its part of `gradient`, in which None stands for no gradient."""
    children, given = _children(value), _children(gradient)
    if gradient is None:
        return
    if children is None:
        yield value, gradient
    elif given is None or given.keys() != children.keys():
        wanted = f"a {type(value).__name__} with the same {len(children)} items"
        raise also_builtin(TypeError, f"{what} must be {wanted}, but it is a {type(gradient).__name__}.")
    else:
        for key, child in children.items():
            yield from paired(child, given[key], what)
