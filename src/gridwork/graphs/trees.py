"""Takes arguments and results apart into arrays and numbers, and puts them together again."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from gridwork.core.pointer import Pointer
from gridwork.jit.specs import StaticSpec


class Branch(NamedTuple):
    kind: Any
    keys: tuple[Any, ...] | None
    children: tuple[Tree, ...]


Tree = Branch | StaticSpec | None  # None is a leaf. Equal trees hash alike.


def flatten(value: Any, as_leaf: Callable[[Any, str], Any], leaves: list[Any], name: str = "") -> Tree:
    """`as_leaf(value, name)` gives None for what is not one."""
    keys: Any = None
    if isinstance(value, tuple | list):
        items = list(value)
    elif type(value) is dict:
        keys, items = tuple(value), list(value.values())
    elif type(value) is Pointer:
        items = [value._window, value._position]
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        keys = tuple(field.name for field in dataclasses.fields(value))
        items = [getattr(value, key) for key in keys]
    elif (leaf := as_leaf(value, name)) is not None:
        leaves.append(leaf)
        return None
    else:
        return StaticSpec(value)
    count, labels = len(leaves), keys or getattr(value, "_fields", None) or range(len(items))
    children = tuple(
        flatten(item, as_leaf, leaves, f"{name}.{key}".lstrip(".")) for key, item in zip(labels, items, strict=True)
    )
    if len(leaves) == count and not isinstance(value, list | dict):  # A kernel may be compiled for this very object.
        return StaticSpec(value)
    return Branch(type(value), keys, children)


def rebuild(tree: Tree, leaves: Iterator[Any]) -> Any:
    if tree is None:
        return next(leaves)
    if isinstance(tree, StaticSpec):
        return tree.value
    kind, items = tree.kind, [rebuild(child, leaves) for child in tree.children]
    if kind is Pointer:
        return Pointer._make(*items)
    if tree.keys is None:
        return tuple.__new__(kind, items) if issubclass(kind, tuple) else items
    if kind is dict:
        return dict(zip(tree.keys, items, strict=True))
    made = object.__new__(kind)
    for key, item in zip(tree.keys, items, strict=True):
        object.__setattr__(made, key, item)
    return made
