"""What a kernel is specialised on. A launch's arguments become one spec each, and the numbers that are passed."""

from __future__ import annotations

import functools
import types
from typing import Any, NamedTuple

import numpy as np

from gridwork.core.dtypes import DType
from gridwork.core.layout.layout import Layout
from gridwork.core.tensor.annotations import Dim
from gridwork.frontend.own_attributes import names_of
from gridwork.frontend.type_hints import annotations_of


class TensorSpec(NamedTuple):
    """A tensor argument. It is passed as its address, each extent that is None or a new `Dim`, and each None stride."""

    dtype: DType
    shape: tuple[int | Dim | None, ...]
    strides: tuple[int | None, ...]
    checked: bool = True

    def __repr__(self) -> str:
        extents = ", ".join("?" if extent is None else repr(extent) for extent in self.shape)
        order = " transposed" if self.strides[-2:] == (1, None) else " strided" * (self.strides[-1:] == (None,))
        return f"{self.dtype}[{extents}]{order}" + " unchecked" * (not self.checked)


class NumberSpec(NamedTuple):
    dtype: DType
    weak: bool

    def __repr__(self) -> str:
        return (
            {"f": "float", "c": "complex", "i": "int"}.get(self.dtype.kind, "large int")
            if self.weak
            else repr(self.dtype)
        )


class StructSpec(NamedTuple):
    kind: type
    names: tuple[str, ...] | None  # None for a tuple.
    fields: tuple[Any, ...]

    def __repr__(self) -> str:
        return f"{'' if self.kind is tuple else self.kind.__name__}({', '.join(map(repr, self.fields))})"


class StaticSpec:
    """A value that is known while compiling."""

    __slots__ = ("key", "value")

    def __init__(self, value: Any) -> None:
        self.value = value
        self.key = _key_of(value, depth=0)

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StaticSpec) and self.key == other.key

    def __repr__(self) -> str:
        return getattr(self.value, "__name__", None) or repr(self.value)


class _Identity:
    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self.value is other.value


def has_fixed_key(value: Any) -> bool:
    """Whether this object is sure to compile alike each time that it is passed."""
    if isinstance(value, tuple | frozenset):
        return not hasattr(value, "__dict__") and all(map(has_fixed_key, value))
    is_immutable = isinstance(value, int | float | complex | str | bytes | range | Layout | np.number | np.dtype)
    return value is None or is_immutable or isinstance(_key_of(value, depth=0), _Identity)


def _key_of(value: Any, depth: int) -> Any:
    """Equal for two values only if they compile alike. So 1, 1.0 and True differ, and a lambda made again does not."""
    if value is None or type(value) in (bool, int, str, bytes, range, Layout):
        return type(value), value
    if isinstance(value, float | complex | np.generic | np.dtype):
        return type(value), repr(value)
    if isinstance(value, tuple | list | frozenset):
        if getattr(value, "__dict__", None):
            return _Identity(value), *(_key_of(item, depth) for item in value)
        return type(value), *(_key_of(item, depth) for item in value)
    if depth < 3 and isinstance(value, types.MethodType):
        return _key_of(value.__func__, depth + 1), _Identity(value.__self__)
    if depth < 3 and isinstance(value, functools.partial):
        return _key_of((value.func, value.args, tuple(value.keywords.items())), depth + 1)
    if depth < 3 and isinstance(value, types.FunctionType) and not value.__dict__:
        try:
            cells = tuple(cell.cell_contents for cell in value.__closure__ or ())
        except ValueError:
            return _Identity(value)
        defaults = (
            value.__defaults__,
            tuple((value.__kwdefaults__ or {}).items()),
            tuple(annotations_of(value).values()),
        )
        return _Identity(value.__code__), _Identity(value.__globals__), _key_of((cells, defaults), depth + 1)
    parameters = getattr(value, "__dataclass_params__", None)
    if depth < 3 and parameters and parameters.frozen and not isinstance(value, type):
        return type(value), _key_of(tuple((name, getattr(value, name)) for name in names_of(value)), depth + 1)
    return _Identity(value)
