"""Host values as kernels see them, and the objects that kernels make."""

from __future__ import annotations

import dataclasses
import functools
import types
from typing import Any

from gridwork.core.dtypes import DType
from gridwork.frontend import registry
from gridwork.frontend.blame import blame_user
from gridwork.frontend.libraries import is_gridworks
from gridwork.frontend.session import active
from gridwork.frontend.values import UNBOUND, Conflict, MaybeBound, Scalar

# A kernel reads values of these types as they are.
PLAIN = frozenset([Scalar, int, float, bool, tuple, str, type(None), types.FunctionType, types.ModuleType, DType])


def lift(value: Any, name: str = "This") -> Any:
    """What a kernel gets when it reads `value` from a variable, a field or a container."""
    if type(value) in PLAIN:
        return value
    if isinstance(value, Conflict | MaybeBound) and (frame := active().frame) and frame.source.is_library:
        name = "A value that this call works out"  # The user has no variable of that name.
    if isinstance(value, Conflict):
        raise active().error(f"{name} cannot be used here: {value.reason}. {value.advice}")
    if isinstance(value, MaybeBound):
        if value.bound is False:
            return UNBOUND
        if isinstance(value.bound, Scalar):
            shown = "A variable" if active().target.hides_source else name
            active().require(value.bound.value, UnboundLocalError, f"{shown} was read before it was assigned")
        return lift(value.value, name)
    if isinstance(value, list):
        session = active()
        return value if id(value) in session.guards.host_values else session.state.adopt(value)
    capture = registry.find(registry.captures, value)
    return blame_user(capture, value) if capture else value


def is_users_dataclass(value: Any) -> bool:
    is_ours = is_gridworks(type(value).__module__)
    return dataclasses.is_dataclass(value) and not isinstance(value, type) and not is_ours


def field_names(instance: Any) -> tuple[str, ...]:
    active().growth.look_into_object()
    members = [pair for kind in type(instance).__mro__ for pair in vars(kind).items()]
    slots = [name for name, member in members if isinstance(member, types.MemberDescriptorType)]
    return tuple(sorted({*getattr(instance, "__dict__", ()), *slots}))


def make_object(kind: type, fields: dict[str, Any]) -> Any:
    kind = _without_finaliser(kind) if hasattr(kind, "__del__") and "_stands_for" not in vars(kind) else kind
    instance: Any = (types.SimpleNamespace if issubclass(kind, types.SimpleNamespace) else object).__new__(kind)
    for name, value in fields.items():
        if isinstance(getattr(kind, name, None), property):  # The host has worked it out.
            vars(instance)[name] = value
        else:
            object.__setattr__(instance, name, value)
    return active().state.adopt(instance)


@functools.lru_cache(maxsize=256)
def _without_finaliser(kind: type) -> type:
    """The user's `__del__` is for the host's objects, and not for these."""
    members = {"__del__": lambda _: None, "__slots__": (), "__module__": kind.__module__, "_stands_for": kind}
    return type(kind)(kind.__name__, (kind,), members)
