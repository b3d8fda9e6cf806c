"""Takes containers apart into arrays and numbers, and puts them together again."""

from __future__ import annotations

import abc
import collections
import copy
import types
from collections.abc import Callable, Iterator
from typing import Any, Generic, NamedTuple

from gridwork.core.tensor.pointer import Pointer
from gridwork.frontend import libraries
from gridwork.jit.specs import StaticSpec

_DICTS = (dict, collections.OrderedDict, collections.defaultdict)
_PLAIN_BASES = (object, abc.ABC, Generic)


class Branch(NamedTuple):
    kind: Any
    keys: tuple[Any, ...]
    children: tuple[Tree, ...]


Tree = Branch | StaticSpec | None  # None is a leaf. Equal trees hash alike.


def is_container(value: Any) -> bool:
    """Whether a graph looks for arrays in it, when it is an argument or a result."""
    kind = type(value)
    if issubclass(kind, tuple):
        return kind is tuple or (hasattr(kind, "_fields") and not kind.__dictoffset__)
    if hasattr(kind, "__dataclass_fields__"):
        return all(base in _PLAIN_BASES or not libraries.is_foreign(base) for base in kind.__mro__)
    return kind is list or kind in _DICTS


def slots_of(kind: type) -> dict[str, Any]:
    members = (item for base in kind.__mro__ if "__slots__" in vars(base) for item in vars(base).items())
    return {name: member for name, member in members if type(member) is types.MemberDescriptorType}


def parts_of(value: Any) -> dict[Any, Any] | None:
    """A container's items by their keys, or a dataclass's attributes by their names."""
    if not is_container(value):
        return None
    if isinstance(value, tuple | list | dict):
        return dict(value) if isinstance(value, dict) else dict(enumerate(value))
    slots = {name: getattr(value, name) for name in slots_of(type(value)) if hasattr(value, name)}
    return slots | getattr(value, "__dict__", {})


def made_of(kind: Any, parts: dict[Any, Any]) -> Any:
    if issubclass(kind, tuple):
        return tuple.__new__(kind, parts.values())
    made = kind() if kind in (list, *_DICTS) else object.__new__(kind)
    set_parts(made, parts)
    return made


def copy_with(value: Any, parts: dict[Any, Any]) -> Any:
    """A container like `value`, which has these parts."""
    if not isinstance(value, dict):
        return made_of(type(value), parts)
    set_parts(made := copy.copy(value), parts)
    return made


def set_parts(value: Any, parts: dict[Any, Any]) -> None:
    """Give a mutable container just these parts."""
    if isinstance(value, list):
        value[:] = parts.values()
    elif isinstance(value, dict):
        if list(map(id, value)) != list(map(id, parts))[: len(value)]:
            value.clear()
        value.update(parts)
    else:
        for name in (parts_of(value) or {}).keys() - parts.keys():
            object.__delattr__(value, name)
        slots = slots_of(type(value))
        for name, part in parts.items():
            slots[name].__set__(value, part) if name in slots else vars(value).update({name: part})


def flatten(value: Any, as_leaf: Callable[[Any], Any], leaves: list[Any]) -> Tree:
    """`as_leaf(value)` gives a leaf; or a `StaticSpec` to keep in the tree; or None for what may be a container."""
    if type(leaf := as_leaf(value)) is StaticSpec:
        return leaf
    if leaf is not None:
        leaves.append(leaf)
        return None
    parts = {0: value._window, 1: value._position} if type(value) is Pointer else parts_of(value)
    if parts is None:
        return StaticSpec(value)
    return Branch(type(value), tuple(parts), tuple([flatten(part, as_leaf, leaves) for part in parts.values()]))


def rebuild(tree: Tree, leaves: Iterator[Any]) -> Any:
    if tree is None:
        return next(leaves)
    if isinstance(tree, StaticSpec):
        return tree.value
    kind, items = tree.kind, [rebuild(child, leaves) for child in tree.children]
    if kind is tuple or kind is Pointer:
        return tuple(items) if kind is tuple else Pointer._make(*items)
    return made_of(kind, dict(zip(tree.keys, items, strict=True)))
