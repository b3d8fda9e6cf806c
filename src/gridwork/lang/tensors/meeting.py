"""Where paths meet with a view on one and a value on another, or with a number and a tensor, the result is a value."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

from gridwork.core.dtypes import DType
from gridwork.core.layout.symbolic import every, is_static, product
from gridwork.core.promotion import NumberType, join, promote, settle
from gridwork.core.structs import Record, StructType
from gridwork.core.tensor.storage import Complaint
from gridwork.core.tensor.tensor import Tensor
from gridwork.frontend import registry
from gridwork.frontend.blame import blame_user
from gridwork.frontend.flow import control, merge
from gridwork.frontend.flow.merge import Form, Parts, Path, Same
from gridwork.frontend.session import active
from gridwork.frontend.state import Cell
from gridwork.frontend.values import NUMBERS, Conflict
from gridwork.ir.nodes import next_serial
from gridwork.lang.numbers.conversion import cast
from gridwork.lang.tensors.access import read_all, with_shape
from gridwork.lang.tensors.expressions import unknown_number
from gridwork.lang.tensors.overlap import at_launch
from gridwork.lang.tensors.values import Registers, fits_in_registers, in_registers

_DYNAMIC = None


class _Reader(NamedTuple):
    """Makes each path's view or number the value that they meet as."""

    dtype: DType
    shape: tuple[int, ...]

    def __call__(self, value: Any, path: Path, is_bound: Any) -> Any:
        if isinstance(self.dtype, StructType) and not isinstance(value, Record):
            return value
        return control.branch(is_bound, lambda: blame_user(self._read, value, path), lambda: self.filled(cast))

    def _read(self, value: Any, path: Path) -> Any:
        if isinstance(value, NUMBERS):
            return self.filled(lambda dtype: cast(dtype, value))
        if isinstance(value, Record):
            fields = self.dtype.fields  # type: ignore[attr-defined]
            return self._struct([_Reader(item.dtype, item.shape)._read(value[item.name], path) for item in fields])
        if isinstance(registers := value._storage.address, Registers):  # As they were at the path's end.
            held = Registers(list(path.read(Cell(registers.items, None))))
            value = value._view(value.layout, dataclasses.replace(value._storage, address=held))
        shape = tuple(map(at_launch, value.shape))
        message = Complaint("A tensor of shape {} meets one of shape {} from another path.", shape, self.shape)
        value = value._required(every(own == extent for own, extent in zip(shape, self.shape, strict=True)), message)
        return self._tensor([cast(self.dtype, number) for number in read_all(with_shape(value, self.shape))])

    def filled(self, make: Any) -> Any:
        if isinstance(self.dtype, StructType):
            return self._struct([_Reader(field.dtype, field.shape).filled(make) for field in self.dtype.fields])
        return self._tensor([make(self.dtype) for _ in range(product(self.shape))])

    def _struct(self, fields: list[Any]) -> Any:
        return tuple.__new__(self.dtype.plain_class, fields)  # type: ignore[attr-defined]

    def _tensor(self, numbers: list[Any]) -> Any:
        if not self.shape:
            return numbers[0]
        tensor = in_registers(numbers, self.dtype, self.shape)
        tensor._storage.address.is_read_only = True
        return tensor

    def form(self, is_read_only: bool = True) -> Parts:
        path = Path({}, next_serial())
        model = self.filled(lambda dtype: unknown_number(NumberType(dtype)))
        if isinstance(model, Tensor):
            model._storage.address.is_read_only = is_read_only
        return _without_originals(merge.form_of(model, path))


def _without_originals(form: Any) -> Any:
    if not isinstance(form, Parts):
        return form
    return dataclasses.replace(form, children=tuple(map(_without_originals, form.children)), originals=())


def _opened(form: Form) -> Any:
    return merge.opened(form.value, form.path) if isinstance(form, Same) else form


class _Side(NamedTuple):
    """What one path's form says of its tensor."""

    dtype: DType
    shape: tuple[Any, ...]
    registers: int | None  # How many it is a view of.


def _side(form: Form | None) -> _Side | None:
    if not isinstance(form, Parts) or form.kind is not Tensor:
        return None
    storage, dtype, layout, _ = form.children
    address, extents = _opened(_opened(storage).children[0]), _opened(_opened(layout).children[0]).children
    is_registers = isinstance(address, Parts) and address.kind is Registers
    shape = tuple(extent.value if isinstance(extent, Same) else _DYNAMIC for extent in extents)
    return _Side(dtype.value, shape, len(_opened(address.children[0]).children) if is_registers else None)  # type: ignore[union-attr]


def _meet(a: Form | None, b: Form | None) -> Form | None:
    """The form in which these meet as values, or None if they cannot."""
    for one, other in ((a, b), (b, a)):
        if isinstance(one, Parts) and issubclass(one.kind, Record):
            return _meet_reference(one, other)
    sides = [side for side in map(_side, (a, b)) if side]
    if sides and any(isinstance(form, Parts) and form.kind in (tuple, list) for form in (a, b)):
        return Conflict("it is a tensor on one path and a tuple or a list on another", "Put that in `np.array(...)`.")
    numbers = [form for form in (a, b) if isinstance(form, NumberType)]
    has_value = numbers or any(side.registers is not None for side in sides)
    if not (sides and has_value) or len(sides) + len(numbers) < 2 or any(side.dtype.kind == "V" for side in sides):
        return None
    if (shape := _common_shape(sides)) is None:
        shapes = [str(tuple("?" if x is _DYNAMIC else x for x in side.shape)).replace("'", "") for side in sides]
        if numbers:
            return Conflict(f"it is a number on one path and a tensor of shape {shapes[0]} on another", _TOO_LARGE)
        reason = f"it is a tensor of shape {shapes[0]} on one path and of shape {shapes[1]} on another"
        return Conflict(reason, "Give it one shape on every path, or use two variables.")
    dtype = promote(sides[0].dtype, sides[-1].dtype)
    for number in numbers:  # As a weak start does among numbers, but 0 leaves a narrow tensor's type alone.
        if not number.weak or (dtype.kind in "biu" and number.dtype.kind in "fc"):
            dtype = settle(join(NumberType(dtype), number, active().default_float), active().default_float)
    reader = _Reader(dtype, shape)
    forms = [_as_value(form, reader) for form in (a, b)]
    return _with_reader(merge.unify(*forms), reader)


_TOO_LARGE = "A number stands only for a small tensor of known shape. Accumulate in a `gw.local` array."


def _common_shape(sides: list[_Side]) -> tuple[Any, ...] | None:
    shapes = [side.shape for side in sides if _is_known(side.shape)]
    shape = shapes[0] if shapes else tuple(x if x is _DYNAMIC else at_launch(x) for x in sides[0].shape)
    if not (shape and _is_known(shape) and fits_in_registers(shape)) or any(other != shape for other in shapes):
        return None
    return shape if all(len(side.shape) == len(shape) for side in sides) else None


def _is_known(shape: tuple[Any, ...]) -> bool:
    return all(extent is not _DYNAMIC for extent in shape) and is_static(*shape)


def _as_value(form: Any, reader: _Reader) -> Form:
    """A whole tensor in registers stays itself, and so can still be written to."""
    model, side = reader.form(is_read_only=not isinstance(form, NumberType)), _side(form)
    if side and side.registers == product(reader.shape) and form.children[1:] == model.children[1:]:
        return dataclasses.replace(form, reader=None)
    return model


def _meet_reference(reference: Parts, other: Form | None) -> Form | None:
    """A dataclass does not meet a reference, since assigning to its fields would then be lost."""
    dtype: Any = _side(_opened(reference.children[0]))[0]  # type: ignore[index]
    if not (isinstance(other, Parts) and _is_immutable(dtype)):
        return None
    reader = _Reader(dtype, ())
    if issubclass(other.kind, Record):
        theirs: Any = _side(_opened(other.children[0]))[0]  # type: ignore[index]
        return _with_reader(reader.form(), reader) if theirs.outline == dtype.outline else None
    if other.kind is not dtype.plain_class:
        return None
    return _with_reader(merge.unify(reader.form(), dataclasses.replace(other, reader=None)), reader)


def _is_immutable(dtype: StructType) -> bool:
    return issubclass(dtype.plain_class, tuple) and all(
        not field.shape and _is_immutable(field.dtype)
        if isinstance(field.dtype, StructType)
        else fits_in_registers(field.shape)
        for field in dtype.fields
    )


def _with_reader(form: Form, reader: _Reader) -> Form:
    return dataclasses.replace(form, reader=reader) if isinstance(form, Parts) else form


registry.meet_as_values = _meet
