"""Elementwise arithmetic on tensors in a kernel.

A result of small static shape is computed at once, into registers. Any other waits until it is stored or reduced.
"""

from __future__ import annotations

import functools
from typing import Any

from gridwork.core.aliases import Number
from gridwork.core.dtypes import DType
from gridwork.core.layout import views
from gridwork.core.layout.symbolic import every, is_static
from gridwork.core.promotion import NumberType, settle
from gridwork.core.structs import Record, StructType
from gridwork.core.tensor.storage import Complaint
from gridwork.core.tensor.tensor import Tensor
from gridwork.frontend import registry
from gridwork.frontend.evaluate.calls import call
from gridwork.frontend.objects import lift
from gridwork.frontend.registry import Composite, builtin
from gridwork.frontend.session import active
from gridwork.frontend.values import Scalar, storage_of, type_of
from gridwork.ir.nodes import Region, Value
from gridwork.lang.numbers.conversion import expect_number
from gridwork.lang.python.ranges import Sequence
from gridwork.lang.tensors import references
from gridwork.lang.tensors.access import at, read, read_all
from gridwork.lang.tensors.assignment import array, with_launch_shape
from gridwork.lang.tensors.overlap import at_launch
from gridwork.lang.tensors.storage import wholes
from gridwork.lang.tensors.values import (
    MOST_IN_REGISTERS,
    Expression,
    expect_fresh,
    fits_in_registers,
    in_registers,
    with_own_registers,
)
from gridwork.lang.threads import budget

_LONGEST_VECTOR = 4
_LAZY = "lazy expressions of small dynamic shape"
_KIND_ORDER = {"b": 0, "u": 1, "i": 1, "f": 2, "c": 3}


def as_operand(value: Any) -> Any:
    """A number, or a tensor that later stores to registers cannot change."""
    value = lift(value)
    if isinstance(value, tuple | list):
        return array(value)
    if not isinstance(value, Tensor):
        return expect_number(value, "Arithmetic with a tensor")
    if isinstance(value.dtype, StructType):
        raise TypeError(f"There is no arithmetic on a tensor of {value.dtype}. Pick a field, as in `t['name']`.")
    expect_fresh(value)
    return with_own_registers(_as_vector(value))


def _as_vector(tensor: Tensor) -> Tensor:
    """A short row of an argument, such as `points[i]`, with its shape compiled in. That is worth a few variants."""
    dynamic = [extent for extent in tensor.shape if not is_static(extent)]
    if not dynamic or not active().calls:  # The library's own kernels choose their variants themselves.
        return tensor
    inner = [extent for whole in wholes.get().values() for extent in whole.shape[1:]]
    if not all(any(extent is other for other in inner) for extent in dynamic):
        return tensor
    is_short = at_launch(every((extent > 1) & (extent <= _LONGEST_VECTOR) for extent in dynamic))
    return with_launch_shape(tensor) if is_short is True else tensor


def unknown_number(type: NumberType) -> Scalar:
    """A number of this type that no operation defines."""
    first, *rest = (Value(storage_of(type.dtype)) for _ in range(1 + type.dtype.is_complex))
    return Scalar(first, type, *rest)


def result_type(function: Any, *operands: Any) -> NumberType:
    """The type that `function` gives for these numbers, or for numbers of these `DType`s. No code is kept."""
    session = active()
    numbers = [unknown_number(NumberType(operand)) if isinstance(operand, DType) else operand for operand in operands]
    with session.builder.inside(Region()):
        result = expect_number(call(function, *numbers), "An elementwise function's result")
    return type_of(result)


def expect_storable(result: DType, destination: DType) -> None:
    """Refuse an operation in place that would drop a fraction or an imaginary part, as NumPy does."""
    if _KIND_ORDER[result.kind] > _KIND_ORDER.get(destination.kind, -1):
        raise TypeError(
            f"The result has type {result}, which cannot be stored in place in a tensor of {destination}. "
            "To convert it, write `t[...] = ...`."
        )


def materialised(lazy: Tensor) -> Tensor:
    """In registers if it fits. A shape that only the launch knows is compiled in if the kernel cannot do without."""
    if not is_static(*lazy.shape) and active().calls:
        if not budget.is_disabled(_LAZY):
            budget.disable_on_error(_LAZY)
        elif at_launch(lazy.size <= MOST_IN_REGISTERS) is True:
            lazy = with_launch_shape(lazy)
    return in_registers(read_all(lazy), lazy.dtype, lazy.shape) if fits_in_registers(lazy.shape) else lazy


def apply(function: Any, operands: tuple[Any, ...], out: Any) -> Tensor:
    operands = tuple(map(as_operand, operands))
    arrays = [operand for operand in operands if isinstance(operand, Tensor)]
    result = result_type(function, *(item.dtype if isinstance(item, Tensor) else item for item in operands))
    dtype = settle(result, active().default_float)
    shapes = [tensor.shape for tensor in arrays]
    # In place, the destination decides the shape, which saves selecting among dynamic extents.
    shape = views.broadcast_shape(shapes) if out is None else out.shape
    message = Complaint(
        f"Tensors of shapes {' and '.join(['{}'] * len(shapes))} cannot be broadcast to {{}}.", *shapes, shape
    )
    parts = [tensor._broadcast(shape, message) for tensor in arrays]
    lazy = Expression.over(function, dtype, parts, [None if isinstance(item, Tensor) else item for item in operands])
    if out is None:
        return materialised(lazy)
    expect_storable(dtype, out.dtype)
    references.store(out, lazy)
    return references.unmarked(out)


def numpy_function(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    """Apply one of NumPy's functions to tensors. Only elementwise ones get here."""
    return apply(functools.partial(function, **kwargs) if kwargs else function, args, None)


def load(element: Tensor) -> Number:
    expect_fresh(element)
    return read(element)


def copy(tensor: Tensor) -> Tensor:
    tensor = with_launch_shape(tensor)
    if not is_static(*tensor.shape):
        raise ValueError(
            "`copy` puts a tensor in registers, so its shape must be known while compiling or follow from the "
            "launch's arguments. Store this one in part of a `gw.local` array."
        )
    return array(tensor)


def item(tensor: Tensor) -> Any:
    only = tensor._required(tensor.size == 1, Complaint("`item` needs one element, but the shape is {}.", tensor.shape))
    return load(at(only, *[0] * tensor.ndim))


@builtin(Tensor.__float__)
def _as_float(tensor: Tensor) -> Number:
    return call(float, item(tensor))


@builtin(Tensor.__int__)
def _as_int(tensor: Tensor) -> Number:
    return call(int, item(tensor))


def load_struct(element: Tensor) -> Any:
    return element.dtype.as_value(read(element), call)  # type: ignore[attr-defined]


def _capture_record(record: Record) -> Record:
    """A reference to a struct as a kernel sees it. Each struct type's class of references is first met here."""
    kind = type(record)
    registry.composites.setdefault(kind, Composite(lambda found: (found._element,), lambda parts: kind(*parts)))
    element = lift(record._element)
    return record if element is record._element else kind(element)


class _Fields(Sequence):
    def each(self, body: Any, hints: Any, **attrs: Any) -> None:
        for item in self.items():  # Unrolled, since the fields' types differ.
            body(item)


registry.in_cpython(Record.__setattr__)
registry.captures[Record] = _capture_record
registry.iterators[Record] = lambda record: _Fields(len(record), lambda index: record[index.__index__()])
