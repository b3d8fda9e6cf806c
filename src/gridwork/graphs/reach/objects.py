"""Tells kinds of objects apart, and reads their parts without running any of the user's code."""

from __future__ import annotations

import enum
import fractions
import functools
import operator
import sys
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from gridwork.core.dtypes import DType
from gridwork.core.errors import LaunchError
from gridwork.core.layout.layout import Layout
from gridwork.core.structs import is_generated
from gridwork.core.target import AUTO
from gridwork.core.tensor.pointer import Pointer
from gridwork.core.tensor.tensor import Tensor
from gridwork.frontend import libraries
from gridwork.frontend.guards import MISSING
from gridwork.graphs import trees
from gridwork.host.context import DeviceContext
from gridwork.jit.bundles import Bundled
from gridwork.jit.launch.python import Launchable
from gridwork.lib.scopes import Scope
from gridwork.runtime import arrays
from gridwork.runtime.device import Device

NUMBERS = frozenset([int, float, complex, *(kind for kind in np.sctypeDict.values() if issubclass(kind, np.number))])
ATOMS = NUMBERS | {bool, np.bool_, str, bytes, range, type(None), type(...), type(NotImplemented)}
VALUES = (Layout, np.dtype, fractions.Fraction)  # They never change, and `==` compares all that is in them.
CONSTRUCTORS = ("__init__", "__new__", "__post_init__")
PARTS = {
    types.MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    functools.partialmethod: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    property: ("fget", "fset", "fdel"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    slice: ("start", "stop", "step"),
    Pointer: ("_window", "_position"),
}
OWN_PARTS = {"GraphFunction": ["_function"], "_BoundKernel": ["_kernel", "_owner"]}
OWN_PARTS |= {"Tuned": ["_function", "_key", "_settings"], "_BoundTuned": ["_tuned", "_owner"]}
HANDLES = (Launchable, DeviceContext, Device, Scope, Bundled, type(AUTO))
DESCRIPTORS = (types.WrapperDescriptorType, types.MethodDescriptorType, types.GetSetDescriptorType)
FIXED = (DType, np.ufunc, types.CodeType, types.MemberDescriptorType, *DESCRIPTORS, type(np.sum), types.UnionType)


def is_atom(value: Any) -> bool:
    """Whether it never changes, and holds nothing."""
    return type(value) in ATOMS or (issubclass(type(value), np.generic) and type(value) is not np.void)


def is_number(value: Any) -> bool:
    return type(value) in NUMBERS


def is_torch_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and type(value) in (torch.Tensor, torch.nn.Parameter)


def item(name: Any) -> Callable[[Any], Any]:
    return operator.methodcaller("get", name, MISSING)


def keyword_defaults(function: Any) -> Any:
    return function.__kwdefaults__ and tuple(function.__kwdefaults__.items())


def contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def slot(slot: Any, owner: Any) -> Any:
    try:
        return slot.__get__(owner)
    except AttributeError:
        return MISSING


def own_dict(owner: Any) -> Any:
    return object.__getattribute__(owner, "__dict__")


def values_in(record: Any) -> tuple[Any, ...]:
    return tuple((trees.parts_of(record) or {}).values())


def names_in(record: Any) -> tuple[Any, ...]:
    return tuple(trees.parts_of(record) or ())


def as_tuple(view: Callable[[Any], Any], container: Any) -> tuple[Any, ...]:
    return tuple(view(container))


def is_special_method(name: str, value: Any) -> bool:
    """Whether Python may call it with no code naming it. Those that `dataclass` writes use only the fields."""
    is_special = name.startswith("__") and name.endswith("__") and not name.startswith("__annotate")
    is_method = callable(value) or isinstance(value, classmethod | functools.partialmethod)
    return (
        is_special
        and is_method
        and name not in (*CONSTRUCTORS, "__init_subclass__", "__replace__")
        and not is_generated(value)
    )


def is_ours(definition: Any) -> bool:
    is_function = type(definition) is types.FunctionType
    module = definition.__globals__.get("__name__") if is_function else definition.__module__
    return str(module).partition(".")[0] == "gridwork"


def wrapped_by(function: types.FunctionType) -> list[Any]:
    """What one of gridwork's closures may call or replay, such as the function that `gw.grad` was given."""
    return [item for item in map(contents, function.__closure__ or ()) if callable(item) or is_ours(type(item))]


def is_compiled(kind: type) -> bool:
    """Whether a class is written in C or the like, so that its objects have state that is not in attributes."""
    members = [member for member in vars(kind).values() if type(member) in DESCRIPTORS]
    return any(member.__objclass__ is kind and member.__name__ not in ("__dict__", "__weakref__") for member in members)


def is_bound(function: Any) -> bool:
    return not (isinstance(function.__self__, types.ModuleType | type | None) or is_launch(function))


def is_launch(value: Any) -> bool:
    """Whether this is a native launcher, which is made with no module."""
    return type(value) is types.BuiltinFunctionType and value.__module__ is None and value.__name__ == "launch"


def is_torch_value(kind: type) -> bool:
    return kind.__module__ == "torch" and kind.__name__ in ("dtype", "device", "layout", "memory_format")


def is_fixed(value: Any) -> bool:
    """Whether only this very object will do. Any other is guarded by its type and its parts."""
    kind = type(value)
    if kind is types.FunctionType:
        return is_ours(value) or (not value.__closure__ and libraries.is_foreign(value))
    if kind is types.BuiltinFunctionType:
        return not is_bound(value)
    if issubclass(kind, (type, types.ModuleType, enum.Enum, int, float, complex, str, bytes, *FIXED)):
        return True
    return kind is object or is_torch_value(kind) or issubclass(kind, HANDLES)


def is_foreign_array_type(kind: type) -> bool:
    protocols = ("__dlpack__", "__cuda_array_interface__", "__array_interface__")
    has_protocol = any(hasattr(kind, name) for name in protocols) and not issubclass(kind, np.generic | Tensor)
    return has_protocol or kind in (bytearray, memoryview)


def is_array(value: Any) -> bool:
    return issubclass(type(value), Tensor) or is_foreign_array_type(type(value))


def tensor_of(value: Any) -> Tensor | None:
    if hasattr(type(value), "__getattr__") and not is_array(value):  # Asking it would run the user's code.
        return None
    try:
        return arrays.as_tensor(value)
    except LaunchError:
        return None
