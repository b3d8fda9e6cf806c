"""Checks a launch's arguments, and splits each into what is compiled in and what is passed."""

from __future__ import annotations

import dataclasses
import enum
import functools
import numbers
from typing import Any

import numpy as np

from gridwork.core.arithmetic import normalise
from gridwork.core.dtypes import DType, bool_, c128, f64, find_dtype, i64, u64
from gridwork.core.errors import LaunchError
from gridwork.core.structs import as_dtype
from gridwork.core.target import MAX_EXTENT
from gridwork.core.tensor.annotations import DYNAMIC, Dim, PointerAnnotation, Static, TensorType
from gridwork.core.tensor.tensor import Tensor
from gridwork.frontend.libraries import is_foreign
from gridwork.frontend.own_attributes import Attribute, OwnAttributes
from gridwork.jit import bundles
from gridwork.jit.objects import STATIC_KINDS, is_plain_object
from gridwork.jit.signature import OrNone, StructAnnotation, field_annotations
from gridwork.jit.specs import NumberSpec, StaticSpec, StructSpec, TensorSpec
from gridwork.runtime import arrays
from gridwork.runtime.storage import address_of

MAX_PARAMETERS = 480  # They must fit in CUDA's 4 KiB, and in a fault record.
_NUMBERS = (int, float, complex, np.generic)
_DEEPEST, _MOST_STRUCTS = 32, 65_536
_PLAIN_FLOAT, _PLAIN_INT = NumberSpec(f64, True), NumberSpec(i64, True)
_WEAK: dict[Any, DType] = {int: i64, float: f64, complex: c128}


class Variable:
    """A number that a plan takes afresh at each call. It is no number itself, so it cannot be built into the plan."""

    def __init__(self, given: Any, slot: int, value: Any = None) -> None:
        """`value` is what is passed this time, if it has been converted to another type of integer."""
        self.given, self.slot, self.value = given, slot, given if value is None else value


def current_value(number: Any) -> Any:
    """A variable's number in this call, from which only its type and the types that can hold it may be learnt."""
    return number.value if type(number) is Variable else number


class Arguments:
    """With `allow_types`, as for `kernel.compile`, a type may stand for an argument, whose numbers are then unknown."""

    own_attributes: OwnAttributes | None = None  # None if no argument can have any.
    is_one_off = False  # Whether they are for one launch, of which no plan, graph or tuning keeps anything.
    _structs = 0

    def __init__(
        self, named: list[tuple[str, Any, Any]], allow_types: bool = False, wanted: frozenset[Attribute] = frozenset()
    ) -> None:
        """`wanted` has the attributes of structs that are passed besides their fields."""
        self.allow_types, self._wanted = allow_types, wanted
        self.values: list[Any] = []
        self.tensors: dict[int, tuple[str, Tensor]] = {}  # By the place of the address among the values.
        self.copies: dict[Any, tuple[arrays.NeedsCopy, np.ndarray]] = {}  # Misaligned arrays, and their copies.
        self.variables: dict[int, tuple[Variable, DType]] = {}  # By position, with the type that each is passed as.
        self._dims: dict[Dim, tuple[Any, str]] = {}
        self._named = named
        self.specs = tuple([self._take(name, value, annotation) for name, value, annotation in named])
        if len(self.values) > MAX_PARAMETERS:
            raise LaunchError(
                f"The arguments come to {len(self.values)} numbers, and the limit is {MAX_PARAMETERS}. Use a tensor."
            )

    def pass_attributes(self, wanted: frozenset[Attribute]) -> None:
        """Take the arguments again, now that the kernel is known to look for more."""
        vars(self).update(vars(Arguments(self._named, self.allow_types, wanted)))

    @property
    def names(self) -> list[str]:
        return [name for name, _, _ in self._named]

    @property
    def given(self) -> list[Any]:
        return [value for _, value, _ in self._named]

    def _take(self, name: str, value: Any, annotation: Any) -> Any:
        if isinstance(value, Variable):
            position, spec = len(self.values), self._take(name, value.value, annotation)
            if not isinstance(spec, NumberSpec):
                raise LaunchError(f"The argument `{name}` is `Static`, so it cannot carry a gradient.")
            self.variables[position] = value, spec.dtype
            return spec
        if annotation is None:  # The commonest arguments first, since every launch comes through here.
            kind = type(value)
            if kind is Tensor:
                return self._take_tensor(name, value, None)
            if kind is float or (kind is int and -(2**63) <= value < 2**63):
                self.values.append(value)
                return _PLAIN_FLOAT if kind is float else _PLAIN_INT
        else:
            if isinstance(annotation, OrNone):
                return self._take(name, value, None if value is None else annotation.annotation)
            if isinstance(annotation, Static):
                return _static(name, value, annotation.kind)
            if isinstance(annotation, StructAnnotation):
                return self._take_struct(name, value, annotation)
        if self.allow_types and (spec := self._take_type(name, value, annotation)):
            return spec
        if bundles.is_bundled(value, annotation):
            return self._take_other(name, bundles.bundle(name, value, annotation))
        wants_tensor = annotation is Tensor or isinstance(annotation, TensorType)
        if isinstance(value, _NUMBERS) and not isinstance(value, str) and not wants_tensor:
            return self._take_number(name, value, annotation)
        if annotation is None or wants_tensor:
            if (tensor := self._as_tensor(name, value)) is not None:
                return self._take_tensor(name, bundles.as_annotated(tensor, annotation), annotation)
        if annotation is not None:
            wanted = getattr(annotation, "__name__", annotation)
            raise LaunchError(f"The argument `{name}` must be {wanted}, but it is {_describe(value)}.")
        return self._take_other(name, value)

    def _take_struct(self, name: str, value: Any, annotation: StructAnnotation) -> Any:
        if isinstance(value, np.void):  # An element of a structured array.
            return self._take(name, value, None)
        if not annotation.admits(value):
            raise LaunchError(f"The argument `{name}` must be a {annotation}, but it is {_describe(value)}.")
        if type(value) is not tuple:
            return self._take_other(name, value)
        items = annotation.items[:1] * len(value) if ... in annotation.items else annotation.items
        fields = (self._take(f"{name}[{place}]", value[place], item) for place, item in enumerate(items))
        return StructSpec(tuple, None, tuple(fields))

    def _take_other(self, name: str, value: Any) -> Any:
        if isinstance(value, STATIC_KINDS):
            return StaticSpec(value)
        if name.count(".") + name.count("[") > _DEEPEST:
            raise LaunchError(f"The argument `{name}` is nested more than {_DEEPEST} deep. Does it contain itself?")
        self._structs += 1
        if self._structs > _MOST_STRUCTS:
            raise LaunchError(f"The arguments hold over {_MOST_STRUCTS:,} tuples and structs. Use a tensor.")
        kind: Any = type(value)
        if kind is bundles.Bundle:
            return StructSpec(kind, None, tuple(self._take(name, part, None) for part in (value.rebuild, *value.parts)))
        if isinstance(value, tuple):
            keys = getattr(value, "_fields", None)
            annotations = field_annotations(kind) if keys else {}
            labels = [f"{name}.{key}" for key in keys] if keys else [f"{name}[{i}]" for i in range(len(value))]
            entries = zip(labels, tuple.__iter__(value), keys or labels, strict=True)
            items = tuple(self._take(a, b, annotations.get(c)) for a, b, c in entries)
            spec = StructSpec(kind if keys or (kind is not tuple and not is_foreign(kind)) else tuple, None, items)
            if others := self._other_attributes(value, ()) if spec.kind is not tuple else ():
                parts = (self._take(f"{name}.{key}", getattr(value, key), None) for key in others)
                spec = StructSpec(
                    bundles.Bundle, None, (StaticSpec(bundles.rebuild_tuple), spec, StaticSpec(others), *parts)
                )
            return spec
        is_dataclass = dataclasses.is_dataclass(value) and not isinstance(value, type)
        if is_dataclass or (is_plain_object(value) and not find_dtype(value)):
            keys = tuple(field.name for field in dataclasses.fields(value)) if is_dataclass else ()
            annotations = field_annotations(kind)
            keys += self._other_attributes(value, keys)
            fields = (self._take(f"{name}.{key}", getattr(value, key), annotations.get(key)) for key in keys)
            return StructSpec(kind, keys, tuple(fields))
        if callable(value) or find_dtype(value):
            return StaticSpec(value)
        advice = " Make it an array with `np.array(...)`, or a tuple." if isinstance(value, list) else ""
        advice = " Pass `np.asarray(...)` of it." if hasattr(value, "__array__") else advice
        raise LaunchError(
            f"The argument `{name}` is {_describe(value)}. A kernel takes arrays, numbers, and tuples or objects "
            f"of them; and, while compiling, functions, types and strings.{advice}"
        )

    def _other_attributes(self, value: Any, fields: tuple[str, ...]) -> tuple[str, ...]:
        if isinstance(value, tuple) and not hasattr(value, "__dict__"):
            return ()
        self.own_attributes = self.own_attributes or OwnAttributes(self._wanted)
        return self.own_attributes.to_pass(value, fields)

    def _take_number(self, name: str, value: Any, annotation: Any) -> NumberSpec:
        if isinstance(value, np.generic) and not isinstance(value, float | complex):
            given, weak = find_dtype(value.dtype), False
            if given is None:
                raise LaunchError(
                    f"The argument `{name}` is {_describe(value)}, which is not a type that kernels have."
                )
            number: Any = float(value) if given.is_float else value.item()
        else:
            given = bool_ if isinstance(value, bool) else next(_WEAK[kind] for kind in _WEAK if isinstance(value, kind))
            number, weak = value, given is not bool_
        dtype = given
        if annotation is not None:
            dtype, weak = _WEAK.get(annotation, annotation), annotation in _WEAK
            if _rank(given) > _rank(dtype) and not (dtype is bool_ and given.is_integer and number in (0, 1)):
                wanted = getattr(annotation, "__name__", annotation)
                raise LaunchError(f"The argument `{name}` must be {wanted}, but it is {_describe(value)}: {value!r}.")
        if dtype.is_integer and not dtype.min <= number <= dtype.max:
            if not weak or not 0 <= number <= u64.max:
                shown = number if abs(number) < 2**128 else f"a number of {number.bit_length():,} bits"
                raise LaunchError(
                    f"The argument `{name}` is {shown}, which does not fit in {'64 bits' if weak else dtype}."
                )
            dtype = u64
        self.values += _parts(number, dtype)
        return NumberSpec(dtype, weak)

    def _as_tensor(self, name: str, value: Any) -> Tensor | None:
        try:
            return arrays.as_tensor(value)
        except arrays.NeedsCopy as need:
            original = need.array
            key = original.ctypes.data, original.shape, original.strides, original.dtype, original.flags.writeable
            if key not in self.copies:
                copy = np.array(original, dtype=as_dtype(original.dtype).dtype, order="C")
                copy.flags.writeable = original.flags.writeable
                self.copies[key] = need.with_traceback(None), copy
            return arrays.as_tensor(self.copies[key][1])
        except LaunchError as problem:
            raise LaunchError(f"The argument `{name}` cannot be used: {problem}.") from None

    def _take_tensor(self, name: str, tensor: Tensor, annotation: Any) -> TensorSpec:
        shape, strides = tensor.layout.shape, tensor.layout.strides
        if shape and max(shape) > MAX_EXTENT:
            raise LaunchError(f"The argument `{name}` has the shape {shape}, and an extent can be at most 2**56.")
        self.tensors[len(self.values)] = name, tensor
        self.values.append(address_of(tensor))
        if annotation is None and strides and strides[-1] == 1:  # What follows, made short for the usual case.
            self.values += shape + strides[:-1]
            return _unit_stride_spec(tensor.dtype, len(shape), tensor._storage.checked)
        extents = self._take_shape(name, tensor.dtype, shape, annotation)
        # Trailing strides are compiled in while they are those of a dense array whose inner extents are static.
        known: list[int | None] = [None] * len(shape)
        dense = 1
        for axis in range(len(shape) - 1, -1, -1):
            if strides[axis] != dense and shape[axis] > 1 and 0 not in shape:
                break
            known[axis] = dense
            if not isinstance(extents[axis], int):
                break
            dense *= shape[axis]
        if len(shape) > 1 and known[-1] is None and strides[-2] == 1:  # A transposed matrix.
            known[-2] = 1
        self.values += [stride for stride, fixed in zip(strides, known, strict=True) if fixed is None]
        return TensorSpec(tensor.dtype, extents, tuple(known), tensor._storage.checked)

    def _take_shape(self, name: str, dtype: DType, shape: tuple[Any, ...], annotation: Any) -> tuple[Any, ...]:
        wanted = annotation.extents if isinstance(annotation, TensorType) else None
        if isinstance(annotation, TensorType) and (dtype is not annotation.dtype or len(wanted or shape) != len(shape)):
            raise LaunchError(f"The argument `{name}` must be {annotation}, but it has type {dtype} and shape {shape}.")
        if wanted is None or (shape and not wanted):
            if wanted is not None:
                raise LaunchError(f"The argument `{name}` must have rank 0, but it has shape {shape}.")
            self.values += shape
            return (None,) * len(shape)
        for axis, (extent, rule) in enumerate(zip(shape, wanted, strict=True)):
            if rule is DYNAMIC or (isinstance(rule, Dim) and rule not in self._dims):
                self.values.append(extent)
            if isinstance(rule, Dim):
                expected, source = self._dims.setdefault(rule, (extent, f"dimension {axis} of `{name}`"))
                why = f"{rule} is {expected}, from {source}"
            else:
                expected, why = extent if rule is DYNAMIC else rule, f"{annotation} says {rule}"
            if extent != expected and None not in (extent, expected):
                raise LaunchError(f"Dimension {axis} of the argument `{name}` is {extent}, but {why}.")
        return tuple(None if rule is DYNAMIC else rule for rule in wanted)

    def _take_type(self, name: str, value: Any, annotation: Any) -> Any:
        if isinstance(value, PointerAnnotation) and value.dtype is not None:
            window = self._take_type(name, TensorType(value.dtype, (DYNAMIC,)), None)
            parts = StaticSpec(bundles.rebuild_pointer), window, self._take_type(name, int, None)
            return StructSpec(bundles.Bundle, None, parts)
        if isinstance(value, TensorType):
            if value.extents is None:
                raise LaunchError(
                    f"To compile for `{name}`, give its rank, as in `gw.Tensor[gw.{value.dtype}, gw.DYNAMIC]`."
                )
            self.values.append(None)
            shape = tuple(extent if isinstance(extent, int) else None for extent in value.extents)
            has_extents = isinstance(annotation, TensorType) and annotation.extents is not None
            if isinstance(annotation, TensorType) and annotation.dtype is not value.dtype:
                raise LaunchError(f"The argument `{name}` must be {annotation}, but it is {value}.")
            extents = self._take_shape(name, value.dtype, shape, annotation if has_extents else value)
            strides: list[int | None] = [1] if extents else []
            for extent in extents[:0:-1]:
                strides.insert(0, extent * strides[0] if isinstance(extent, int) and strides[0] is not None else None)
            self.values += [None] * strides.count(None)
            return TensorSpec(value.dtype, extents, tuple(strides))
        dtype = find_dtype(value) if isinstance(value, DType | type) and value is not object else None
        if dtype is None:
            return None
        kind = annotation if isinstance(annotation, DType) or annotation in _WEAK else value
        dtype = find_dtype(kind) or dtype
        self.values += [None] * (1 + dtype.is_complex)
        return NumberSpec(dtype, kind in _WEAK or kind is np.float64)


@functools.cache
def _unit_stride_spec(dtype: DType, rank: int, checked: bool) -> TensorSpec:
    return TensorSpec(dtype, (None,) * rank, (None,) * (rank - 1) + (1,), checked)


def _rank(dtype: DType) -> int:
    return {"b": 0, "i": 1, "u": 1, "f": 2, "c": 3}[dtype.kind]


def _parts(number: Any, dtype: DType) -> list[Any]:
    if dtype.is_complex:
        return [normalise(part, dtype.real) for part in (number.real, number.imag)]
    if dtype.is_float and dtype.bits < 32:
        return [int(dtype(normalise(number, f64)).view(dtype.unsigned.dtype))]
    return [normalise(number, dtype)]


def _static(name: str, value: Any, kind: Any) -> StaticSpec:
    try:
        is_array = not isinstance(value, np.generic | bytes) and arrays.as_tensor(value) is not None
    except LaunchError:
        is_array = True
    if is_array:
        raise LaunchError(f"The argument `{name}` is `Static`, so it cannot be an array.")
    accepted = {int: numbers.Integral, float: numbers.Real, bool: (bool, np.bool_), str: str, tuple: tuple}.get(kind)
    if accepted and not isinstance(value, accepted):  # type: ignore[arg-type]
        raise LaunchError(f"The argument `{name}` must be {kind.__name__}, but it is {_describe(value)}: {value!r}.")
    is_number = kind in (int, float, bool) and not isinstance(value, enum.Enum)
    return StaticSpec(kind(value) if is_number or isinstance(kind, DType) else value)


def _describe(value: Any) -> str:
    name = "array" if isinstance(value, np.ndarray) else type(value).__name__
    return "None" if value is None else f"{'an' if name[0] in 'aeiouAEIOU' else 'a'} {name}"
