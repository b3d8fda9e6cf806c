"""A packaged kernel's arguments. Structs are taken apart, since the package has none of their classes."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from gridwork.core.dtypes import DType, i64
from gridwork.core.errors import LaunchError
from gridwork.core.tensor.annotations import Dim, Static
from gridwork.frontend.guards import same
from gridwork.frontend.values import storage_of
from gridwork.jit.arguments import Arguments
from gridwork.jit.bundles import Bundle
from gridwork.jit.signature import Named
from gridwork.jit.specs import NumberSpec, StructSpec, TensorSpec
from gridwork.packages.contents import Fixed, Outline, Parameter, Struct


class AnyStrides(Arguments):
    """Arguments for code that has no stride compiled in. A pointer's memory, with no annotation, is always dense."""

    def _take_tensor(self, name: str, tensor: Any, annotation: Any) -> TensorSpec:
        spec = super()._take_tensor(name, tensor, annotation)
        return spec if annotation is None else self._pass_strides(spec, tensor.layout.strides)

    def _take_type(self, name: str, value: Any, annotation: Any) -> Any:
        spec = super()._take_type(name, value, annotation)
        is_array = isinstance(spec, TensorSpec) and annotation is not None
        return self._pass_strides(spec, [None] * len(spec.strides)) if is_array else spec

    def _pass_strides(self, spec: TensorSpec, strides: Sequence[Any]) -> TensorSpec:
        self.values[len(self.values) - spec.strides.count(None) :] = strides
        return spec._replace(strides=(None,) * len(strides))


def leaves(parameters: Sequence[Parameter], values: Sequence[Any]) -> tuple[Named, tuple[str, ...]]:
    """The arrays and numbers among the arguments, and the names of the optional ones that are None."""
    named: Named = []
    absent = []
    for parameter, value in zip(parameters, values, strict=True):
        if parameter.is_optional and value is None:
            absent.append(parameter.name)
            named.append((parameter.name, None, None))
        else:
            named += _leaves(parameter.name, value, parameter.type)
    return named, tuple(absent)


def _leaves(name: str, value: Any, kind: Any) -> Named:
    if isinstance(kind, Fixed):
        if not same(value, kind.value):
            raise LaunchError(f"The argument `{name}` is {value!r}, but the package was built for {kind.value!r}.")
        return [(name, value, Static())]
    if not isinstance(kind, Struct):
        return [(name, value, kind)]
    if kind.keys and all(hasattr(value, key) for key in kind.keys):
        items = [getattr(value, key) for key in kind.keys]
        _expect_nothing_shadowed(name, value, kind.keys)
    elif type(value) is tuple and len(value) == len(kind.fields):
        items = list(value)
    else:
        wanted = f"a tuple of {len(kind.fields)}" + (
            f", or have the fields {', '.join(kind.keys)}" if kind.keys else ""
        )
        raise LaunchError(f"The argument `{name}` must be {wanted}, but it is {type(value).__name__}.")
    parts = zip(labels(name, kind), items, kind.fields, strict=True)
    return [leaf for part in parts for leaf in _leaves(*part)]


def _expect_nothing_shadowed(name: str, value: Any, fields: tuple[str, ...]) -> None:
    """Refuse a struct that shadows an attribute of its class, since the code may have that compiled in."""
    for key, own in getattr(value, "__dict__", {}).items():
        shared = own if key in fields else getattr(type(value), key, own)
        is_declared = key in getattr(type(value), "__dataclass_fields__", ())  # A field of another struct.
        if not (is_declared or isinstance(shared, functools.cached_property) or same(own, shared)):
            raise LaunchError(
                f"The argument `{name}` has its own `{key}` in place of its class's, and a package takes only the "
                f"fields {', '.join(fields)}. Make `{key}` a field, and build the package again."
            )


def labels(name: str, kind: Struct) -> list[str]:
    return [f"{name}.{key}" for key in kind.keys] if kind.keys else [f"{name}[{i}]" for i in range(len(kind.fields))]


def typed_leaves(parameters: Sequence[Parameter], absent: Sequence[str]) -> Named:
    """`leaves`, with types standing for the values."""

    def stand_in(kind: Any) -> Any:
        if isinstance(kind, Struct):
            return tuple(map(stand_in, kind.fields))
        return kind.value if isinstance(kind, Fixed) else kind

    return leaves(parameters, [None if item.name in absent else stand_in(item.type) for item in parameters])[0]


def _flat(specs: Sequence[Any]) -> Iterator[Any]:
    for spec in specs:
        if isinstance(spec, StructSpec):
            yield from _flat(spec.fields)
        elif isinstance(spec, TensorSpec | NumberSpec):
            yield spec


def outline_of(specs: Sequence[Any]) -> Outline:
    return tuple(spec.strides if isinstance(spec, TensorSpec) else spec.dtype.name for spec in _flat(specs))


class Slot(NamedTuple):
    """One of the numbers that the code is passed."""

    argument: int  # Its place among the specs.
    role: str  # "address", "extent", "stride", "number", or a pointer's "position".
    axis: int  # For a complex number, its part.
    dtype: DType | None


def slots_of(specs: Sequence[Any]) -> list[Slot]:
    slots, seen = [], set[Any]()
    for index, whole in enumerate(specs):
        is_pointer = isinstance(whole, StructSpec) and whole.kind is Bundle
        for spec in _flat([whole]):
            if isinstance(spec, NumberSpec):
                role, parts = "position" if is_pointer else "number", range(1 + spec.dtype.is_complex)
                slots += [Slot(index, role, part, storage_of(spec.dtype)) for part in parts]
                continue
            slots.append(Slot(index, "address", 0, None))
            for axis, rule in enumerate(spec.shape):
                if rule is None or (isinstance(rule, Dim) and rule not in seen):
                    slots.append(Slot(index, "extent", axis, i64))
                    seen.add(rule)
            slots += [Slot(index, "stride", axis, i64) for axis, known in enumerate(spec.strides) if known is None]
    return slots


def arguments_for(parameters: Sequence[Parameter], absent: Sequence[str], outline: Outline) -> Arguments | None:
    """A variant's arguments, as types. None if no arguments have that outline."""
    named = typed_leaves(parameters, absent)
    options = (kind(named, allow_types=True) for kind in (Arguments, AnyStrides))
    return next((arguments for arguments in options if outline_of(arguments.specs) == outline), None)


def signature_of(parameters: Sequence[Parameter]) -> inspect.Signature:
    return inspect.Signature(
        [
            inspect.Parameter(name, getattr(inspect.Parameter, kind), default=(*default, inspect.Parameter.empty)[0])
            for name, kind, _, _, default in parameters
        ]
    )
