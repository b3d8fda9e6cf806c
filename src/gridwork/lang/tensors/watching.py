"""What the `check` device is told about tensors, so that its reports can name an index and an element."""

from __future__ import annotations

from typing import Any

from gridwork.core.aliases import DTypeLike, Number
from gridwork.core.dtypes import bool_, i64
from gridwork.core.layout.layout import Layout
from gridwork.core.tensor.tensor import Tensor
from gridwork.core.tensor.zipped import Mapped
from gridwork.frontend import registry
from gridwork.frontend.session import active
from gridwork.frontend.values import Address, scalar
from gridwork.ir.nodes import TensorNote, Value
from gridwork.lang.numbers.conversion import value_of


def in_bounds(indices: list[tuple[Any, Any, int]]) -> Any:
    """Whether each (index, extent, axis) is in bounds, even in a view that is unchecked."""
    if all(type(index) is type(extent) is int and 0 <= index < extent for index, extent, _ in indices):
        return True
    numbers = [number for index, extent, _ in indices for number in (index, extent)]
    values = [value_of(min(max(n, i64.min), i64.max) if isinstance(n, int) else n, i64) for n in numbers]
    return scalar(active().builder.pure("in_bounds", *values, type=bool_, axes=tuple(axis for *_, axis in indices)))


def describe(pointer: Value, name: str, dtype: DTypeLike, layout: Layout) -> None:
    active().function.tensors[pointer] = _note(name, dtype, layout)


def _note(name: str, dtype: DTypeLike, layout: Layout) -> TensorNote:
    covered = Layout(layout.cosize, 1) if layout._swizzles else layout
    shape, strides = (list(map(_expression, _leaves(numbers))) for numbers in (covered.shape, covered.strides))
    return TensorNote(name, dtype.dtype, shape, strides, layout._is_strided())


def _expression(number: Number) -> Any:
    return active().slicer.expression(value_of(number, i64))


def _name_view(name: str, value: Any) -> None:
    """Note a variable that holds a view, if the launch can tell which elements that has."""
    is_whole = isinstance(value, Mapped) and value._is_whole
    if not (is_whole or type(value) is Tensor) or not isinstance(value._storage.address, Address):
        return
    start = _expression((value._start if is_whole else value._offset) * value.dtype.itemsize)
    note = _note(name, value.dtype, value.layout)._replace(start=start)
    if None not in (start, *note.shape, *note.strides):
        active().function.variables.setdefault(value._storage.address.value, []).append(note)


def _leaves(numbers: Any) -> list[Any]:
    return [leaf for number in numbers for leaf in _leaves(number)] if isinstance(numbers, tuple) else [numbers]


registry.naming = _name_view
