"""Subscripts and attributes, and the methods of tuples, lists and structs."""

from __future__ import annotations

import copy
import dataclasses
import enum
import operator
from typing import Any

from gridwork.core.dtypes import bool_
from gridwork.core.layout.symbolic import as_index, is_static, known
from gridwork.core.tensor.tensor import Tensor
from gridwork.frontend import objects, registry
from gridwork.frontend.evaluate import attributes, foreign, iteration
from gridwork.frontend.evaluate.attributes import special_method
from gridwork.frontend.evaluate.calls import call, call_in_cpython
from gridwork.frontend.flow import merge
from gridwork.frontend.own_attributes import with_attributes
from gridwork.frontend.registry import builtin, in_cpython
from gridwork.frontend.session import active
from gridwork.frontend.values import (
    NUMBERS,
    UNBOUND,
    Method,
    Scalar,
    describe,
    is_run_time,
    scalar,
    subject,
    to_python,
    type_of,
)
from gridwork.ir.nodes import constant
from gridwork.lang.numbers.conversion import select, value_of
from gridwork.lang.python.folds import sort
from gridwork.lang.python.operators import replace_items
from gridwork.lang.tensors.storage import in_range, lookup_table

_MOST_KEYS_SHOWN = 8
_LONGEST_SELECT_CHAIN = 8  # A longer tuple of constants is read from a table.


@builtin(operator.getitem)
def get_item(container: Any, key: Any) -> Any:
    if method := special_method(container, "getitem"):
        return call(method, container, key)
    if isinstance(container, dict):
        return _look_up(container, key)
    if isinstance(container, enum.EnumType):
        return _look_up(dict(container.__members__), key)
    if isinstance(container, type) and not is_run_time(key):
        return call_in_cpython(operator.getitem, container, to_python(key))
    if not isinstance(container, tuple | list | range | str | bytes):
        raise TypeError(f"{subject(container)} cannot be indexed. Index a tensor, a tuple or a list.")
    key = _position(container, key)
    if not isinstance(key, Scalar):
        return container[key]
    if isinstance(container, range):
        return get_item(iteration.as_source(container), key)
    return _choose(iteration.items_of(container), _checked_index(container, key))


def _look_up(entries: dict[Any, Any], key: Any) -> Any:
    if isinstance(known(key), Scalar):
        index = _index_of(entries, key)
        active().require(value_of(index >= 0, bool_), KeyError, "A number is not among a dict's keys")
        return _choose(iteration.items_of(entries.values()), call(max, index, 0))
    key = foreign.static_key(key)
    if key not in entries:
        raise ValueError(f"This dict has no key {key!r}. Use `.get`, or one of {list(entries)[:_MOST_KEYS_SHOWN]}.")
    return entries[key]


def _index_of(entries: dict[Any, Any], key: Scalar) -> Any:
    """Where a run-time number is among a dict's keys, or -1."""
    index = -1
    for number, candidate in enumerate(iteration.items_of(entries)):
        index = select(call(operator.eq, key, candidate), number, index)
    return index


@in_cpython
def _get(entries: dict[Any, Any], key: Any, default: Any = None, /) -> Any:
    if not isinstance(known(key), Scalar):
        return entries.get(foreign.static_key(key), default)
    return _choose([default, *iteration.items_of(entries.values())], _index_of(entries, key) + 1)


registry.members[dict, "get"] = lambda entries: Method(_get, entries)


def _position(container: Any, key: Any) -> Any:
    """`key` as a known slice, a known index that is in range, or a run-time index."""
    if isinstance(key, slice):
        bounds = [bound if bound is None else _as_position(bound) for bound in (key.start, key.stop, key.step)]
        if not is_static(*bounds):
            raise TypeError(f"A slice of {describe(container)} must be known while compiling. Use a tensor.")
        if bounds[2] == 0:
            raise ValueError("A slice's step cannot be zero. Leave it out for a step of one.")
        return slice(*bounds)
    index = _as_position(key)
    if not isinstance(index, Scalar) and not -(length := call(len, container)) <= index < length:
        raise IndexError(
            f"The index {index} is out of bounds for {describe(container)} of {length}. Check `len` first."
        )
    return index


def _as_position(key: Any) -> Any:
    return as_index(int(key) if isinstance(key, bool) else key)


def _checked_index(container: Any, key: Scalar) -> Any:
    index = as_index(key)
    is_hidden = active().target.hides_source and isinstance(container, tuple | list)  # Its class may be the user's.
    message = (
        f"An index is out of bounds for {'a sequence' if is_hidden else describe(container)} of {len(container)} items"
    )
    active().require(in_range(index, len(container)), IndexError, message)
    return index


def _choose(items: list[Any], index: Any) -> Any:
    if not items:
        raise IndexError("An empty tuple or list cannot be indexed. Check its `len` first.")
    if not isinstance(index, Scalar):
        return items[index]
    path = merge.Path({}, first_serial=0)
    form = merge.loosened(items[0], path)
    for item in items[1:]:
        form = merge.unify(form, merge.loosened(item, path))
    if isinstance(form, merge.Conflict):
        raise TypeError(
            f"To be indexed at run time, items must have one type, but {form.reason}. "
            "Loop over the items themselves, or over `gw.unroll(range(n))`."
        )
    if len(items) > _LONGEST_SELECT_CHAIN and all(isinstance(item, NUMBERS) and is_static(item) for item in items):
        return lookup_table(items, form, index)  # type: ignore[arg-type]
    chosen = items[0]
    for position, item in enumerate(items[1:], 1):
        chosen = select(index == position, item, chosen)
    if not isinstance(chosen, NUMBERS):
        return chosen
    zero = 0 if type_of(chosen).weak else call(type_of(chosen).dtype, 0)
    return select(scalar(in_range(index, len(items))), chosen, zero)


@builtin(operator.setitem)
def set_item(container: Any, key: Any, value: Any) -> None:
    if method := special_method(container, "setitem"):
        call(method, container, key, value)
        return
    if not isinstance(container, list):
        raise TypeError(f"The items of {describe(container)} cannot be assigned. Use a list, or `gw.local`.")
    items, key = list(container), _position(container, key)
    if isinstance(key, Scalar):
        index = _checked_index(container, key)
        items = [select(index == position, value, objects.lift(item)) for position, item in enumerate(items)]
    else:
        call_in_cpython(operator.setitem, items, key, iteration.items_of(value) if isinstance(key, slice) else value)
    replace_items(container, items)


def _list_method(name: str) -> None:
    @in_cpython
    def method(items: list[Any], *args: Any) -> Any:
        changed = list(items)
        if name == "extend":
            args = tuple(map(iteration.items_of, args))
        elif name in ("insert", "pop") and args:
            args = (_as_position(args[0]), *args[1:])
        result = call_in_cpython(getattr(changed, name), *args)
        replace_items(items, changed)
        return result

    registry.members[list, name] = lambda items: Method(method, items)


for _name in ("append", "extend", "insert", "pop", "reverse", "clear"):
    _list_method(_name)


@in_cpython
def _sort_in_place(items: list[Any], /, *, key: Any = None, reverse: Any = False) -> None:
    replace_items(items, sort(items, key=key, reverse=reverse))


def _count(items: Any, wanted: Any, /) -> Any:
    return sum(1 for item in items if item == wanted)


def _index(items: Any, wanted: Any, /) -> Any:
    for index, item in enumerate(items):
        if item == wanted:
            return index
    return _not_found()


@in_cpython
def _not_found() -> int:
    active().require(constant(False, bool_), ValueError, "`index` did not find the item")
    return 0


registry.members[list, "sort"] = lambda items: Method(_sort_in_place, items)
for _kind in (tuple, list):
    registry.members[_kind, "count"] = lambda items: Method(_count, items)
    registry.members[_kind, "index"] = lambda items: Method(_index, items)


def _attribute_name(name: Any) -> str:
    if not isinstance(name, str):
        raise TypeError(f"An attribute's name must be known while compiling, and this is {describe(name)}. Use a str.")
    return name


@builtin(getattr)
def _getattr(owner: Any, name: str, default: Any = UNBOUND, /) -> Any:
    is_there = default is UNBOUND or _hasattr(owner, name)
    return attributes.get_attribute(owner, _attribute_name(name)) if is_there else default


@builtin(hasattr)
def _hasattr(owner: Any, name: str, /) -> bool:
    name = _attribute_name(name)
    if isinstance(owner, Scalar):
        return (Scalar, name) in registry.members
    if name not in getattr(owner, "__dict__", ()):
        active().look_for_attribute(owner, name)
    if attributes.class_attribute(type(owner), name, UNBOUND) is not UNBOUND:
        return True
    if active().state.owns(owner):
        return getattr(owner, name, UNBOUND) is not UNBOUND
    return active().guards.has_attribute(owner, name)


@builtin(setattr)
def _setattr(owner: Any, name: str, value: Any, /) -> None:
    attributes.set_attribute(owner, _attribute_name(name), value)


builtin(object.__setattr__)(attributes.initialise_field)


def _fields(instance: Any, what: str) -> tuple[dataclasses.Field[Any], ...]:
    if not objects.is_users_dataclass(instance):
        raise TypeError(f"`{what}` takes a dataclass, not {describe(instance)}. Use a NamedTuple's own methods on one.")
    return dataclasses.fields(instance)


@builtin(dataclasses.replace)
def _replace(instance: Any, /, **changes: Any) -> Any:
    kept = [field.name for field in _fields(instance, "replace") if field.init and field.name not in changes]
    return call(type(instance), **{name: attributes.get_attribute(instance, name) for name in kept}, **changes)


@builtin(dataclasses.astuple)
def _as_tuple(instance: Any, /) -> tuple[Any, ...]:
    values = (attributes.get_attribute(instance, field.name) for field in _fields(instance, "astuple"))
    return tuple(_as_tuple(value) if objects.is_users_dataclass(value) else value for value in values)


@builtin(copy.copy)
def _copy(instance: Any) -> Any:
    if isinstance(instance, list):
        return list(instance)
    if isinstance(instance, Tensor):
        raise TypeError("A kernel cannot copy a tensor this way. Assign it to one from `gw.local`: `a[...] = b`.")
    if not active().state.owns(instance) and not objects.is_users_dataclass(instance):
        return instance
    names = objects.field_names(instance)
    return objects.make_object(type(instance), {name: attributes.get_attribute(instance, name) for name in names})


@builtin(copy.deepcopy)
def _deep_copy(instance: Any) -> Any:
    if isinstance(instance, tuple | list):
        items = [objects.lift(_deep_copy(item)) for item in iteration.items_of(instance)]
        if isinstance(instance, list):
            return items
        return with_attributes(tuple.__new__(type(instance), items), getattr(instance, "__dict__", {}))
    made = _copy(instance)
    for name in objects.field_names(made) if made is not instance else ():
        object.__setattr__(made, name, objects.lift(_deep_copy(getattr(made, name))))
    return made


@in_cpython
def _replace_fields(named: Any, /, **changes: Any) -> Any:
    return call(type(named), **{**dict(zip(named._fields, iteration.items_of(named), strict=True)), **changes})


registry.members[tuple, "_replace"] = lambda named: Method(_replace_fields, named)
registry.members[tuple, "_asdict"] = lambda named: Method(_as_dict, named)


@in_cpython
def _as_dict(named: Any) -> dict[str, Any]:
    return dict(zip(named._fields, iteration.items_of(named), strict=True))
