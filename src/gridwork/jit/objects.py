"""Which objects are passed as the attributes that a kernel reads."""

from __future__ import annotations

import enum
import functools
import numbers
import types
from typing import Any

import numpy as np

from gridwork.core.dtypes import DType
from gridwork.core.layout.layout import Layout
from gridwork.core.target import ThreadGroup
from gridwork.core.tensor.tensor import Tensor
from gridwork.frontend.libraries import is_foreign, is_gridworks
from gridwork.frontend.own_attributes import names_of, slots_of
from gridwork.jit.bundles import Bundled

# These are known while compiling.
STATIC_KINDS = (str, type(None), DType, np.dtype, Layout, ThreadGroup, enum.Enum, types.ModuleType, range, slice)


def is_plain_object(value: Any) -> bool:
    """Whether `value` is no more than its attributes. One that can be called is a function, unless it has arrays."""
    kind: Any = type(value)
    if not _has_only_attributes(kind):
        return False
    if not callable(value):
        return True
    if is_foreign(kind) or is_gridworks(kind.__module__):
        return False
    return _has_kernels(kind) or any(_is_writable_array(getattr(value, name)) for name in names_of(value))


@functools.lru_cache(maxsize=256)
def _has_only_attributes(kind: type) -> bool:
    if issubclass(kind, (*STATIC_KINDS, Bundled, numbers.Number)) or hasattr(kind, "__array__"):
        return False
    bases = [base for base in kind.__mro__ if base not in (object, types.SimpleNamespace)]
    is_native = any(isinstance(vars(base).get("__new__"), types.BuiltinFunctionType) for base in bases)
    return not is_native and bool(kind.__dictoffset__ or slots_of(kind))


@functools.lru_cache(maxsize=256)
def _has_kernels(kind: type) -> bool:
    return any(hasattr(type(member), "specializations") for base in kind.__mro__ for member in vars(base).values())


def _is_writable_array(value: Any) -> bool:
    """The others can be compiled in, as a function's are."""
    if isinstance(value, Tensor):
        return not getattr(value._storage, "is_constant", False)
    return value.flags.writeable if isinstance(value, np.ndarray) else hasattr(type(value), "__dlpack__")
