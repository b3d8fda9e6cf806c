"""Calls: which are run by CPython, which are inlined, and how objects are made."""

from __future__ import annotations

import dataclasses
import enum
import functools
import types
import typing
from collections.abc import Callable
from typing import Any

import numpy as np

from gridwork.core.dtypes import find_dtype
from gridwork.core.structs import is_generated
from gridwork.frontend import objects, registry
from gridwork.frontend.blame import bad_arguments, blame_user
from gridwork.frontend.evaluate import attributes, foreign, inlining, iteration
from gridwork.frontend.libraries import is_foreign, runs_in_cpython
from gridwork.frontend.own_attributes import with_attributes
from gridwork.frontend.session import active
from gridwork.frontend.type_hints import signature_of
from gridwork.frontend.values import NUMBERS, Closure, Method, Scalar, is_run_time


def call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return call_with(function, args, kwargs)


def call_with(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    growth = active().growth
    growth.work += 1
    if growth.work > growth.deadline:
        raise growth.refuse()
    function = registry.replacements.get(id(function), function)
    if id(function) in registry.cpython_callables:
        return objects.lift(blame_user(function, *args, **kwargs))
    if isinstance(function, Closure):
        return inlining.inline_closure(function, args, kwargs)
    if isinstance(function, Method):
        return call_with(function.function, (function.owner, *args), kwargs)
    if isinstance(function, types.MethodType):
        if function.__name__ == "_make" and hasattr(function.__self__, "_fields"):
            return call_in_cpython(_make_named_tuple, function.__self__, *args, **kwargs)
        return call_with(function.__func__, (function.__self__, *args), kwargs)
    if isinstance(function, functools.partial) and type(function).__call__ is functools.partial.__call__:
        active().guards.watch_contents("a `partial`'s arguments", (function.args, function.keywords))
        keywords = {name: objects.lift(value) for name, value in function.keywords.items()}
        return call(function.func, *map(objects.lift, function.args), *args, **{**keywords, **kwargs})
    if isinstance(function, (types.FunctionType, type)) and runs_in_cpython(function.__module__):
        return call_in_cpython(function, *args, **kwargs)
    if isinstance(function, types.FunctionType):
        if args and (kind := _dataclass_initialised_by(function, args[0])):
            return _initialise_dataclass(kind, args, kwargs)
        if not is_foreign(function):
            return inlining.inline_function(function, args, kwargs)
    if isinstance(function, type) and not is_foreign(function):
        return _construct(function, args, kwargs)
    if isinstance(function, type) and issubclass(function, np.generic) and (dtype := find_dtype(function)):
        return call(dtype, *args, **kwargs)
    if isinstance(origin := typing.get_origin(function), type) and not is_foreign(origin):
        return call(origin, *args, **kwargs)
    if type(function).__name__ == "_lru_cache_wrapper":
        return call(function.__wrapped__, *args, **kwargs)
    if method := attributes.special_method(function, "call"):
        return call(method, function, *args, **kwargs)
    return foreign.call(function, args, kwargs)


def call_in_cpython(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Have CPython run `function`, and give its result as the kernel sees it."""
    return objects.lift(blame_user(function, *args, **kwargs))


def _construct(kind: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    session = active()
    if issubclass(kind, enum.Enum):
        return _enum_member(kind, args, kwargs)
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        session.guards.watch_contents(f"`{kind.__name__}`", kind.__new__.__defaults__)
        if not is_generated(kind.__new__):
            foreign.watch_what_python_reads(kind.__new__)
        made = call_in_cpython(kind, *args, **kwargs)
        pairs = zip(kind._fields, tuple.__iter__(made), strict=True)
        fields = [attributes.as_annotated(item, attributes.field_type(kind, name)) for name, item in pairs]
        return with_attributes(tuple.__new__(kind, fields), getattr(made, "__dict__", {}))
    if issubclass(kind, np.generic) and (dtype := find_dtype(kind)):
        return call(dtype, *args, **kwargs)
    if kind.__new__ is not object.__new__:
        raise session.error(f"A kernel cannot make a `{kind.__name__}`. Use a NamedTuple or a dataclass.")
    instance = blame_user(objects.make_object, kind, {})
    call(attributes.class_attribute(kind, "__init__"), instance, *args, **kwargs)
    return instance


def _make_named_tuple(kind: Any, iterable: Any) -> Any:
    items = iteration.items_of(iterable, len(kind._fields))
    if len(items) != len(kind._fields):
        raise TypeError(f"`{kind.__name__}` cannot be made of {len(items)} items. Give it {len(kind._fields)}.")
    return call(kind, *items)


def _enum_member(kind: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if len(args) != 1 or kwargs:
        raise active().error(f"`{kind.__name__}` takes one value. Call it as `{kind.__name__}(value)`.")
    if not is_run_time(args):
        return call_in_cpython(kind, foreign.static_key(args[0]))
    if not isinstance(args[0], NUMBERS) or not issubclass(kind, int):
        raise active().error(f"Which `{kind.__name__}` this is must be known while compiling. Use an `IntEnum`.")
    if not issubclass(kind, enum.Flag):
        is_member = functools.reduce(lambda found, member: found | (args[0] == member.value), kind, False)
        if isinstance(is_member, Scalar):
            shown = "member of an enum" if active().target.hides_source else kind.__name__
            active().require(is_member.value, ValueError, f"A number is not a valid {shown}")
    return args[0]


@registry.builtin(object.__init__)
def _initialise_object(instance: Any, /) -> None:
    pass


def has_source(function: types.FunctionType) -> bool:
    return not is_generated(function) and not is_foreign(function)


def _dataclass_initialised_by(function: types.FunctionType, instance: Any) -> Any:
    if function.__name__ != "__init__" or not is_generated(function):
        return None
    kinds = (kind for kind in type(instance).__mro__ if vars(kind).get("__init__") is function)
    return next(filter(dataclasses.is_dataclass, kinds), None)


def _initialise_dataclass(kind: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if problem := bad_arguments(kind.__init__, args, kwargs):
        raise active().error(problem)
    signature = signature_of(kind.__init__)
    instance, given = args[0], signature.bind(*args, **kwargs).arguments
    fields = {field.name: field for field in dataclasses.fields(kind)}
    for name, field in fields.items():
        if name in given:
            attributes.initialise_field(instance, name, given[name])
        elif field.default is not dataclasses.MISSING:
            active().guards.watch_contents(f"`{name}`", field.default)
            attributes.initialise_field(instance, name, objects.lift(field.default))
        elif field.default_factory is not dataclasses.MISSING:
            attributes.initialise_field(instance, name, call(field.default_factory))
    if hasattr(kind, "__post_init__"):
        # The instance, then any `InitVar`s.
        others = [given.get(name, item.default) for name, item in signature.parameters.items() if name not in fields]
        call(attributes.class_attribute(type(instance), "__post_init__"), *map(objects.lift, others))
