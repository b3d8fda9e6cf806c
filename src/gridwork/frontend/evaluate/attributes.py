"""Reading and assigning attributes, as Python does."""

from __future__ import annotations

import enum
import functools
import inspect
import types
from collections.abc import Callable, Iterable
from typing import Any

from gridwork.core import spelling
from gridwork.core.structs import Record
from gridwork.core.tensor.tensor import Tensor
from gridwork.frontend import registry, type_hints
from gridwork.frontend.blame import blame_user
from gridwork.frontend.evaluate import calls
from gridwork.frontend.guards import MISSING, can_change
from gridwork.frontend.libraries import is_stable
from gridwork.frontend.objects import field_names, is_users_dataclass, lift
from gridwork.frontend.own_attributes import is_computed_by_host
from gridwork.frontend.session import active
from gridwork.frontend.state import Cell
from gridwork.frontend.values import (
    NUMBERS,
    UNBOUND,
    Closure,
    Method,
    Scalar,
    Super,
    Text,
    describe,
    subject,
)

_MOST_NAMES_LISTED = 16


def suggestion(name: str, candidates: Iterable[str], prefix: str = "") -> str:
    return spelling.suggestion(name, [word for word in candidates if not word.startswith("_")], f"`{prefix}{{}}`")


def no_attribute(owner: Any, name: str, names: Iterable[str]) -> Exception:
    is_internal = getattr(type(owner), "holds_run_time_values", False)
    public = sorted(word for word in names if not word.startswith("_") and not is_internal)
    listing = f" It has {', '.join(f'`{word}`' for word in public)}." if 0 < len(public) <= _MOST_NAMES_LISTED else ""
    advice = suggestion(name, public) or listing or " Check which value this is."
    return active().error(f"{subject(owner)} has no attribute `{name}`.{advice}")


def class_attribute(kind: type, name: str, default: Any = None) -> Any:
    """Look `name` up as Python does for an operator or a method, and watch it for changes."""
    found = active().guards.class_attribute(kind, name)
    return default if found is MISSING else found


def _inherited(instance: Any, name: str) -> Any:
    found = class_attribute(type(instance), name, MISSING)
    if isinstance(instance, Record) and name in vars(type(instance)) and (users := instance._element.dtype.value_class):
        # Its class has copies of the user's methods, which may have been replaced since.
        current = class_attribute(users, name)
        return current if isinstance(current, types.FunctionType | property) else found
    return found


def special_method(value: Any, name: str) -> Any:
    """The method `__name__` that a user's class, or one of gridwork's, has in Python."""
    if isinstance(value, NUMBERS):
        return None
    method = _inherited(value, f"__{name}__")
    return method if isinstance(method, types.FunctionType) and calls.has_source(method) else None


def get_attribute(owner: Any, name: str) -> Any:
    session = active()
    if isinstance(owner, types.ModuleType):
        return _module_attribute(owner, name)
    if isinstance(owner, Super):
        return _inherited_attribute(owner, name)
    for kind in type(owner).__mro__:
        if (member := registry.members.get((kind, name))) and (kind is not tuple or hasattr(owner, name)):
            return calls.call_in_cpython(member, owner)
        if name in kind.__dict__ and name not in ("_replace", "_asdict"):
            break
    if isinstance(owner, (Scalar, Closure, Method, Text)):
        raise no_attribute(owner, name, [key for kind, key in registry.members if kind is type(owner)])

    shared = _inherited(owner, name)
    if isinstance(shared, property):
        if not session.state.owns(owner) or not is_computed_by_host(type(owner), name):
            return calls.call(shared.fget, owner)
        if name in getattr(owner, "__dict__", ()):
            return lift(vars(owner)[name], f"`.{name}`")
        session.look_for_attribute(owner, name)
        return calls.call(shared.fget, owner)
    if name not in getattr(owner, "__dict__", ()):
        is_field = inspect.ismemberdescriptor(shared) and hasattr(owner, name)
        if not is_field and name not in getattr(type(owner), "_fields", ()):
            session.look_for_attribute(owner, name)
        if isinstance(shared, types.FunctionType):
            if _is_the_hosts(owner) and hasattr(owner, "__dict__"):  # It may be given one of its own.
                session.guards.item(vars(owner), name, f"the attribute `{name}`")
            return Method(shared, owner)
        if isinstance(shared, functools.cached_property) and not _is_the_hosts(owner):
            return calls.call(shared.func, owner)
        if shared is MISSING and id(owner) in session.state.frozen and is_computed_by_host(type(owner), name):
            raise no_attribute(owner, name, session.attributes_of(owner))
        if shared is MISSING and session.state.owns(owner) and (fallback := special_method(owner, "getattr")):
            return calls.call(fallback, owner, name)
    is_fixed = isinstance(owner, tuple) and name in getattr(owner, "_fields", ())
    is_fixed = is_fixed or (isinstance(owner, enum.Enum) and name in ("name", "value"))
    read = session.guards.attribute if _is_the_hosts(owner) and not is_fixed else getattr
    value = blame_user(_read_attribute, read, owner, name)
    if isinstance(owner, enum.Enum):
        session.guards.watch_contents(f"`{owner.name}`", value)
    if (value := lift(value, f"`.{name}`")) is UNBOUND:
        raise no_attribute(owner, name, session.attributes_of(owner) - {name})
    return value


def _is_the_hosts(owner: Any) -> bool:
    """Whether the host program has this object, and may change its attributes."""
    session = active()
    if isinstance(owner, tuple) and id(owner) not in session.guards.host_values:
        return False
    return not session.state.owns(owner) and can_change(owner)


def _read_attribute(read: Callable[[Any, str], Any], owner: Any, name: str) -> Any:
    try:
        return read(owner, name)
    except AttributeError:
        return UNBOUND


def _inherited_attribute(proxy: Super, name: str) -> Any:
    is_class = isinstance(proxy.owner, type)
    kind = proxy.owner if is_class else type(proxy.owner)
    for base in kind.__mro__[kind.__mro__.index(proxy.after) + 1 :]:
        if name not in vars(base):
            continue
        found = class_attribute(base, name)
        if isinstance(found, property):
            return calls.call(found.fget, proxy.owner)
        if isinstance(found, classmethod | staticmethod):
            return found.__get__(None, kind)
        return Method(found, proxy.owner) if inspect.isroutine(found) and not is_class else lift(found)
    raise active().error(f"No base class of `{proxy.after.__name__}` has `{name}`. Use `self.{name}` for a field.")


def _module_attribute(module: types.ModuleType, name: str) -> Any:
    session = active()
    try:
        return lift(getattr(module, name) if _is_stable_module(module) else session.guards.attribute(module, name))
    except AttributeError:
        prefix = {"gridwork": "gw", "numpy": "np"}.get(module.__name__, module.__name__) + "."
        hint = suggestion(name, getattr(module, "__all__", dir(module)), prefix)
        raise session.error(f"`{prefix}{name}` does not exist.{hint}") from None


def set_attribute(owner: Any, name: str, value: Any) -> None:
    setter = class_attribute(type(owner), "__setattr__")
    if id(setter) in registry.cpython_callables or special_method(owner, "setattr"):
        calls.call(setter, owner, name, value)
    elif isinstance(owner, tuple) and hasattr(owner, "_replace"):
        raise active().error(f"A NamedTuple's fields cannot be assigned. Use `._replace({name}=...)`, or a dataclass.")
    elif is_users_dataclass(owner) and owner.__dataclass_params__.frozen:
        raise active().error(f"`{type(owner).__name__}` is frozen. Use `dataclasses.replace(..., {name}=...)`.")
    else:
        initialise_field(owner, name, value)


def initialise_field(owner: Any, name: str, value: Any) -> None:
    """What `object.__setattr__` does."""
    session, shared = active(), class_attribute(type(owner), name)
    if isinstance(shared, property) and shared.fset:
        calls.call(shared.fset, owner, value)
    elif id(owner) in session.state.frozen and isinstance(value, Tensor) and Cell(owner, name).get() is value:
        pass  # The end of `self.total += v`, which has written to the array.
    elif not session.state.owns(owner) or id(owner) in session.state.frozen or isinstance(owner, list):
        copier = "dataclasses.replace" if is_users_dataclass(owner) else "copy.copy"
        raise session.error(
            f"A kernel can assign only to the fields of an object that it made, and not to those of {describe(owner)}"
            f" like this one. Write results to a tensor, as in `t[...] = ...`, or change a copy from `{copier}(...)`."
        )
    elif isinstance(shared, property):
        raise session.error(f"The property `{name}` has no setter. Assign to the fields that it is computed from.")
    elif not hasattr(owner, "__dict__") and not inspect.ismemberdescriptor(shared):
        raise no_attribute(owner, name, field_names(owner))
    else:
        session.state.mutate(Cell(owner, name), as_annotated(value, field_type(type(owner), name)))


def field_type(kind: type, name: str) -> Any:
    for base in kind.__mro__:
        if name in (annotations := type_hints.annotations_of(base)):
            return resolve(annotations[name], type_hints.namespace_of(base))
    return None


def resolve(annotation: Any, namespace: dict[str, Any], local_names: dict[str, Any] | None = None) -> Any:
    """An annotation's value. If that is an element type, then the global that names it is watched."""
    value = type_hints.resolve(annotation, namespace, local_names)
    text = getattr(annotation, "__forward_arg__", annotation)
    if isinstance(text, str) and type_hints.annotated_dtype(value):
        root, *path = text.strip("'\" ").split(".")
        if root not in (local_names or ()) and not _is_stable_module(namespace.get(root)):
            owner = active().guards.global_value(namespace, root)
            for name in path:
                owner = active().guards.attribute(owner, name) if hasattr(owner, name) else None
    return value


def _is_stable_module(value: Any) -> bool:
    return isinstance(value, types.ModuleType) and is_stable(value.__name__)


def as_annotated(value: Any, annotation: Any) -> Any:
    """Convert a number to the element type that it is annotated with, if any."""
    dtype = type_hints.annotated_dtype(annotation)
    return calls.call(dtype, value) if dtype and isinstance(value, Scalar | int | float | complex) else value
