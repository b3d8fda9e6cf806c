"""Structs as a tensor's elements."""

from __future__ import annotations

import collections
import dataclasses
import functools
import inspect
import math
import operator
import types
import typing
from typing import Any, NamedTuple

import numpy as np

from gridwork.core.aliases import DTypeLike
from gridwork.core.dtypes import BY_NAME, DType, c64, f32, find_dtype, parse_dtype
from gridwork.core.layout.symbolic import every

IN_CPYTHON = True  # Kernels have CPython run this module's code, and do not compile it.

_LEFT_ALONE: dict[Any, DType] = {float: f32, complex: c64}  # As for a weak number in a kernel.
_ABOUT_THE_OBJECT = ("__init__", "__new__", "__repr__", "__hash__", "__setattr__", "__delattr__", "__post_init__")


class Field(NamedTuple):
    name: str
    dtype: DType
    offset: int  # In bytes, and a multiple of `alignment`.
    shape: tuple[int, ...]

    @property
    def alignment(self) -> int:
        """What the field's offset and its struct's size are multiples of, so that each view has whole strides."""
        if isinstance(self.dtype, StructType) and not self.shape:
            return math.lcm(*(field.alignment for field in self.dtype.fields))
        return self.dtype.itemsize


class StructType(DType):
    """Named fields. `value_class` is the user's NamedTuple or dataclass, if the type came from one.

    A struct inside another, whose size does not divide the other's, is viewed as one of the outer size that has only
    its own fields. That type has `inner`, the struct by itself, and its other bytes are not its own to write.
    """

    def __init__(
        self, fields: tuple[Field, ...], itemsize: int, value_class: type | None, inner: StructType | None
    ) -> None:
        listed = ", ".join(f"{field.name}: {field.dtype}{list(field.shape) or ''}" for field in fields)
        name = value_class.__name__ if value_class else f"{{{listed}}}"
        super().__init__(f"{name} (a field of a larger struct)" if inner else name, "V", itemsize * 8, "void")
        self.fields = fields
        self.value_class = value_class
        self.inner = inner

    @functools.cached_property
    def dtype(self) -> np.dtype[Any]:
        formats = [(field.dtype.dtype, field.shape) if field.shape else field.dtype.dtype for field in self.fields]
        names, offsets = [field.name for field in self.fields], [field.offset for field in self.fields]
        return np.dtype({"names": names, "formats": formats, "offsets": offsets, "itemsize": self.itemsize})

    @property
    def real(self) -> DType:
        """An integer type with this one's alignment."""
        return BY_NAME[f"u{max(part.real.itemsize for part in number_types(self)) * 8}"]

    def field(self, name: str) -> Field:
        """The field as a view of it has it: its type's size divides its offset and this one's size."""
        for field in self.fields:
            if field.name != name:
                continue
            kind = field.dtype
            if not isinstance(kind, StructType) or not (field.offset % kind.itemsize or self.itemsize % kind.itemsize):
                return field
            moved = tuple(item._replace(offset=item.offset + field.offset) for item in kind.fields)
            return Field(name, _interned(moved, self.itemsize, kind.value_class, kind), 0, ())
        raise ValueError(f"{self} has no field {name!r}. It has {', '.join(field.name for field in self.fields)}.")

    @functools.cached_property
    def outline(self) -> tuple[Any, ...]:
        """Equal for two types if one can be stored in the other, field by field."""
        return tuple((field.shape, getattr(field.dtype, "outline", None)) for field in self.fields)

    def as_value(self, items: Any, make: Any = operator.call) -> Any:
        """The NamedTuple or dataclass of these fields, with the structs among them as their own classes."""

        def converted(kind: DType, rank: int, item: Any) -> Any:
            if not isinstance(kind, StructType):
                return item
            return tuple(converted(kind, rank - 1, part) for part in item) if rank else kind.as_value(item, make)

        pairs = zip(self.fields, items, strict=True)
        return make(self.plain_class, *(converted(field.dtype, len(field.shape), item) for field, item in pairs))

    def is_several(self, value: Any) -> bool:
        """Whether `value` is a list or a tuple of such structs, rather than the fields of one."""
        if type(value) is not tuple or not value:
            return isinstance(value, list)
        kind = value[0]._element.dtype.plain_class if isinstance(value[0], Record) else type(value[0])
        return kind is self.plain_class or (kind is tuple and self.is_several(value[0]))

    def values_of(self, value: Any) -> list[Any]:
        """What each field gets when `value` is stored. A number goes to every field."""
        if isinstance(value, Record):
            items = [value[field.name] for field in value._element.dtype.fields]
        elif dataclasses.is_dataclass(value):
            items = [getattr(value, field.name) for field in dataclasses.fields(value)]
        else:
            items = list(value) if isinstance(value, tuple | np.void) else [value] * len(self.fields)  # type: ignore[arg-type]
        if len(items) != len(self.fields):
            raise ValueError(f"{self} has {len(self.fields)} fields, but got {len(items)} values.")
        return items

    def __call__(self, value: Any = 0) -> Any:
        element = np.zeros((), self.dtype)
        for field, item in zip(self.fields, self.values_of(value), strict=True):
            if isinstance(field.dtype, StructType):
                element[field.name] = field.dtype._elements(item)
            else:
                element[field.name] = field.dtype.within_range(item) if field.shape else field.dtype.holding(item)
        return element[()]

    def _elements(self, value: Any) -> Any:
        is_array = self.is_several(value) or getattr(value, "ndim", 0) > 0
        return np.array([self._elements(item) for item in value], self.dtype) if is_array else self(value)

    @functools.cached_property
    def record(self) -> type[Record]:
        """The class of references to such elements. It has the fields, and the methods of the user's class."""
        members: dict[str, Any] = {}
        for base in reversed(self.value_class.__mro__[:-1] if self.value_class else ()):
            members |= {name: member for name, member in vars(base).items() if _is_users(name, member)}
        members |= {field.name: _field_property(field.name) for field in self.fields}
        return type(
            self.value_class.__name__ if self.value_class else "struct", (Record,), {**members, "__slots__": ()}
        )

    @functools.cached_property
    def plain_class(self) -> Any:
        """The class of values that are copied out of such elements."""
        if self.inner:
            return self.inner.plain_class
        return self.value_class or collections.namedtuple("struct", [field.name for field in self.fields], rename=True)

    def __eq__(self, other: object) -> bool:
        return (
            self is other
            or other is self.value_class is not None
            or (isinstance(other, np.dtype) and self.dtype == other)
        )

    __hash__ = object.__hash__

    def __reduce__(self) -> tuple[Any, ...]:
        return _interned, (self.fields, self.itemsize, self.value_class, self.inner)


def number_types(dtype: DType) -> list[DType]:
    """The types of the numbers in an element."""
    if not isinstance(dtype, StructType):
        return [dtype]
    return [number for field in dtype.fields for number in number_types(field.dtype)]


def is_generated(method: Any) -> bool:
    """Whether `dataclass` or `namedtuple` wrote this method, so that it has no source.

    Its file's name would not tell: code from `python -c` has the same one, and cloudpickle drops it.
    """
    function = inspect.unwrap(method)
    return isinstance(function, types.FunctionType) and (
        function.__code__.co_qualname.startswith("__create_fn__.")
        or str(function.__globals__.get("__name__")).startswith("namedtuple_")
    )


def _is_users(name: str, member: Any) -> bool:
    """Whether this is a method or a property that has source, and so can run on a reference too."""
    if isinstance(member, types.FunctionType):
        is_theirs = is_generated(member) or member.__module__ == "collections"
        return not is_theirs and name not in _ABOUT_THE_OBJECT and not name.endswith("state__")
    return isinstance(member, property | staticmethod) and name != "__new__"


def _field_property(name: str) -> property:
    return property(lambda record: record[name])


class Record:
    """What indexing a tensor of structs gives. As in NumPy it refers to the element, so its fields can be assigned."""

    __slots__ = ("_element",)
    _described_on_a_path = "a reference to a tensor's element (whose `.copy()` is its value)"

    def __init__(self, element: Any) -> None:
        self._element = element  # A tensor of rank 0.

    def _field(self, key: Any) -> Any:
        return self._element[key if isinstance(key, str) else self._element.dtype.fields[key].name]

    def __getitem__(self, key: Any) -> Any:
        view = self._field(key)
        return view if view.ndim else view[()]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._field(key).fill(value)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "_element":
            object.__setattr__(self, name, value)
        else:
            self[name] = value

    def __len__(self) -> int:
        return len(self._element.dtype.fields)

    def __eq__(self, other: Any) -> Any:
        if not (isinstance(other, Record | tuple) or dataclasses.is_dataclass(other)):
            return NotImplemented
        pairs = zip(self._element.dtype.values_of(self), self._element.dtype.values_of(other), strict=True)
        answers = [mine == theirs for mine, theirs in pairs]
        return every(answer.all() if getattr(answer, "shape", ()) else answer for answer in answers)

    __hash__ = object.__hash__

    def copy(self) -> Any:
        """The element's value, as the NamedTuple or dataclass, which later stores do not change."""
        return self._element._storage.operations.load_struct(self._element)

    def _replace(self, **changes: Any) -> Any:
        return self.copy()._replace(**changes)

    def __repr__(self) -> str:
        fields = ", ".join(f"{field.name}={self[field.name]}" for field in self._element.dtype.fields)
        return f"{type(self).__name__}({fields})"


def as_dtype(spec: DTypeLike) -> DType:
    """The element type, of numbers or of structs, that `spec` stands for."""
    dtype = parse_dtype(spec) or find_struct(spec)
    if dtype is None:
        raise TypeError(f"{spec!r} is not an element type. Use one of {', '.join(f'gw.{name}' for name in BY_NAME)}.")
    return dtype


def find_struct(spec: DTypeLike) -> StructType | None:
    """The element type for a NumPy structured dtype, a NamedTuple or a dataclass; None for anything else."""
    if isinstance(spec, np.dtype):
        return _from_numpy(spec) if spec.names else None
    return _from_class(spec) if _is_struct_class(spec) else None


def _is_struct_class(spec: Any) -> bool:
    return isinstance(spec, type) and (
        (issubclass(spec, tuple) and hasattr(spec, "_fields")) or dataclasses.is_dataclass(spec)
    )


@functools.cache
def _from_numpy(spec: DTypeLike) -> StructType:
    fields, is_packed = [], False
    for name in spec.names:
        kind, offset = spec.fields[name][:2]
        fields.append(field := Field(name, _field_type(name, kind.base, "a structured dtype"), offset, kind.shape))
        is_packed |= bool(offset % field.alignment or spec.itemsize % field.alignment)
        is_packed |= field.dtype.itemsize != kind.base.itemsize
    if is_packed:
        return _aligned(fields, None)  # An array of the packed type is copied, like any misaligned array.
    return _interned(tuple(fields), spec.itemsize, None)


@functools.cache
def _from_class(kind: Any, within: tuple[type, ...] = ()) -> StructType:
    names = getattr(kind, "_fields", None) or [field.name for field in dataclasses.fields(kind)]
    try:
        annotations = typing.get_type_hints(kind)
    except NameError as error:
        raise TypeError(f"The types of the fields of `{kind.__name__}` cannot be worked out: {error}.") from None
    if not names:
        raise TypeError(f"`{kind.__name__}` has no fields, so it cannot be an element type.")
    if kind in within:
        raise TypeError(f"`{kind.__name__}` contains itself, so it cannot be an element type. Hold an index instead.")
    owner, fields = f"`{kind.__name__}`", []
    for name in names:
        spec: Any = annotations.get(name)
        extents = getattr(spec, "extents", None)  # `Tensor[...]` has them.
        is_tensor = extents is not None and all(type(extent) is int and extent for extent in extents)
        dtype = _field_type(name, spec.dtype if is_tensor else spec, owner, (*within, kind))
        fields.append(Field(name, dtype, 0, spec.extents if is_tensor else ()))
    return _aligned(fields, kind)


def _field_type(name: str, spec: DTypeLike, owner: str, within: tuple[type, ...] = ()) -> DType:
    if _is_struct_class(spec):
        return _from_class(spec, within)
    dtype = (_LEFT_ALONE.get(spec) if isinstance(spec, type) else None) or find_dtype(spec) or find_struct(spec)
    if dtype is None:
        raise TypeError(
            "The fields of a struct in memory must be numbers, structs, or tensors of a fixed shape such as "
            f"`gw.Tensor[gw.f32, 3]`, but `{name}` of {owner} has the type {spec}."
        )
    return getattr(dtype, "inner", None) or dtype


def _aligned(fields: list[Field], value_class: type | None) -> StructType:
    """The fields in order, padded as in C; but an array of structs is aligned to their size."""
    placed, end = [], 0
    for field in fields:
        placed.append(field._replace(offset=end + -end % field.alignment))
        end = placed[-1].offset + field.dtype.itemsize * math.prod(field.shape)
    return _interned(tuple(placed), end + -end % math.lcm(*(field.alignment for field in fields)), value_class)


def anonymous(fields: tuple[Field, ...], itemsize: int) -> StructType:
    """The struct type with these fields, and no class of the user's."""
    found = _interned(fields, itemsize, None)
    if not fields or found.dtype.itemsize != itemsize:  # NumPy checks the rest.
        raise ValueError("a struct with no fields")
    return found


_types = functools.cache(StructType)


def _interned(
    fields: tuple[Field, ...], itemsize: int, value_class: type | None, inner: StructType | None = None
) -> StructType:
    return _types(fields, itemsize, value_class, inner)
