"""Atomic operations on a tensor's element. Each returns the element's old value.

With a small tensor for its value, an operation is done on each element in turn.
"""

from __future__ import annotations

import builtins
import functools
from typing import Any

from gridwork.core.aliases import Index, Number
from gridwork.core.dtypes import DType, bf16, bool_, f16, f32, i64
from gridwork.core.structs import StructType
from gridwork.core.tensor.pointer import Pointer
from gridwork.core.tensor.tensor import Tensor
from gridwork.frontend.evaluate.calls import call
from gridwork.frontend.registry import F, in_cpython, indexers
from gridwork.frontend.session import active
from gridwork.frontend.values import describe, scalar
from gridwork.ir.nodes import GLOBAL, SHARED
from gridwork.lang.differentiable import as_call, values_in
from gridwork.lang.numbers.conversion import bitcast, cast, expect_number, is_narrow_float, value_of
from gridwork.lang.numbers.narrow_floats import side_by_side
from gridwork.lang.tensors import storage as tensors
from gridwork.lang.tensors.access import WIDEST, at
from gridwork.lang.tensors.index_arrays import Elements, elements_of, has_arrays, picked
from gridwork.lang.tensors.values import in_registers

Array = Tensor | Pointer

_ORDERS = ("relaxed", "acquire", "release", "acq_rel")


def scope_name(scope: Any) -> str:
    name = "grid" if scope is None else getattr(scope, "_name", None)
    if name not in ("block", "grid"):  # A part of either gets the whole one's order, which is enough.
        raise ValueError(f"The scope must be `gw.block` or `gw.grid`, not {scope!r}.")
    return name


def _elements(kind: str, tensor: Any, index: Index, values: tuple[Any, ...]) -> Elements:
    if not isinstance(tensor, Tensor | Pointer):
        raise TypeError(
            f"An atomic takes a tensor and an index, as in `gw.atomic.{kind}(t, i, ...)`, not {describe(tensor)}."
        )
    vectors = [value for value in values if isinstance(value, Tensor | tuple | list)]
    if kind in ("exchange", "compare_exchange", "store") and vectors:
        raise TypeError(f"`gw.atomic.{kind}` takes one number, since a vector would not be replaced all at once.")
    if isinstance(tensor, Tensor) and has_arrays(index):
        return picked(tensor, index)
    view, _ = tensor._pick(index)
    if view.ndim and not vectors:
        raise IndexError(f"An atomic on a number needs one index for each of the tensor's {tensor.ndim} dimensions.")
    return elements_of(view)


def expect_allowed(kind: str, element: Tensor, order: Any) -> None:
    dtype = element.dtype
    if isinstance(dtype, StructType):
        raise TypeError(f"`gw.atomic.{kind}` works on numbers, not structs. Pick a field, as in `t['name']`.")
    if element._storage.address.value.type not in (GLOBAL, SHARED):
        raise TypeError("An atomic works on an argument or on `gw.shared` memory, not on local or constant memory.")
    is_half_sum = kind in ("add", "sub") and dtype.is_float and dtype.bits == 16
    if (dtype.bits < 32 and not is_half_sum) or dtype.is_complex or (dtype.is_float and kind in ("and_", "or_", "xor")):
        numbers = "integers" if kind in ("and_", "or_", "xor") else "numbers"
        raise TypeError(f"`gw.atomic.{kind}` works on 32- and 64-bit {numbers}, not on {dtype}.")
    allowed = [name for name in _ORDERS if name not in {"load": _ORDERS[2:], "store": _ORDERS[1::2]}.get(kind, ())]
    if order not in allowed:
        raise ValueError(f"The order of `gw.atomic.{kind}` is one of {', '.join(map(repr, allowed))}, not {order!r}.")


@in_cpython
def _emit(kind: str, element: Tensor, dtype: DType, values: tuple[Any, ...], order: str, scope: str) -> Any:
    """An atomic on the element's bits, taken as `dtype`."""
    operands, site = tensors.access(element)
    parts = [bitcast(cast(element.dtype, value), dtype).value for value in values]
    operands += [value_of(element._offset, i64), *parts]
    result = active().emit("atomic", operands, [dtype], kind=kind, order=order, scope=scope, site=site).result
    return bitcast(scalar(result), element.dtype)


def _update(kind: str, tensor: Any, index: Index, values: tuple[Any, ...], order: str, scope: Any) -> Any:
    elements, old = _elements(kind, tensor, index, values), []
    operands = [elements.values(value) if elements.shape else [value] for value in values]
    for element, *numbers in zip(elements.views, *operands, strict=True):
        expect_allowed(kind, element, order)
        old.append(_update_one(kind, element, tuple(numbers), order, scope_name(scope)))
    return in_registers(old, tensor.dtype, elements.shape) if elements.shape else old[0]


def _update_one(kind: str, element: Tensor, values: tuple[Any, ...], order: str, where: str) -> Any:
    dtype = element.dtype
    values = tuple(cast(dtype, expect_number(value, f"`gw.atomic.{kind}`")) for value in values)
    if kind == "sub":
        kind, values = "add", (-values[0],)
    if active().is_differentiating and dtype.is_float and (kind != "add" or is_narrow_float(dtype)):
        inputs = [*tensors.access(element)[0], value_of(element._offset, i64), *values_in(values)]
        update = functools.partial(_update_one, kind, element, values, order, where)
        return as_call(f"`gw.atomic.{kind}`", None, inputs, update, adds=kind == "add" and order == "relaxed")
    if kind == "add" and is_narrow_float(dtype):
        if f"atomic_add_{dtype}" in active().target.intrinsics:
            return _emit(f"add_{dtype}", element, dtype.unsigned, values, order, where)
        return call(_add_by_swapping, element, values[0], order, where)
    if kind in ("min", "max") and dtype.is_float:
        return call(_float_extreme, kind, element, values[0], order, where)
    return _emit(
        kind.rstrip("_"), element, dtype.unsigned if dtype.is_float and kind != "add" else dtype, values, order, where
    )


def _add_by_swapping(element: Tensor, value: Number, order: str, scope: str) -> Any:
    bits = element.dtype.unsigned
    old = _emit("load", element, bits, (), "relaxed", scope)
    while True:
        seen = _emit("compare_exchange", element, bits, (old, old + value), order, scope)
        if bitcast(seen, bits) == bitcast(old, bits):
            return old
        old = seen


def _float_extreme(kind: str, element: Tensor, value: Number, order: str, scope: str) -> Any:
    """Atomic min or max of floats. Their bits are ordered like signed integers if positive, and in reverse if not."""
    dtype = element.dtype
    if value != value:
        return _emit("or", element, dtype.unsigned, (0,), order, scope)  # As in Python, NaN beats nothing.
    if bitcast(value, dtype.signed) >= 0:
        return _emit(kind, element, dtype.signed, (value,), order, scope)
    return _emit("min" if kind == "max" else "max", element, dtype.unsigned, (value,), order, scope)


def _atomic(function: F) -> F:
    indexers.add(id(function))
    return in_cpython(function)


@_atomic
def add(tensor: Array, index: Index, value: Number, *, order: str = "relaxed", scope: Any = None) -> Number:
    """Add `value` to the element, and return its old value."""
    return _update("add", tensor, index, (value,), order, scope)


@_atomic
def sub(tensor: Array, index: Index, value: Number, *, order: str = "relaxed", scope: Any = None) -> Number:
    """Subtract `value` from the element, and return its old value."""
    return _update("sub", tensor, index, (value,), order, scope)


@_atomic
def min(tensor: Array, index: Index, value: Number, *, order: str = "relaxed", scope: Any = None) -> Number:
    """Keep the lesser of the element and `value`, and return its old value."""
    return _update("min", tensor, index, (value,), order, scope)


@_atomic
def max(tensor: Array, index: Index, value: Number, *, order: str = "relaxed", scope: Any = None) -> Number:
    """Keep the greater of the element and `value`, and return its old value."""
    return _update("max", tensor, index, (value,), order, scope)


@_atomic
def and_(tensor: Array, index: Index, value: Number, *, order: str = "relaxed", scope: Any = None) -> Number:
    """Clear the bits that are clear in `value`, and return its old value."""
    return _update("and_", tensor, index, (value,), order, scope)


@_atomic
def or_(tensor: Array, index: Index, value: Number, *, order: str = "relaxed", scope: Any = None) -> Number:
    """Set the bits that are set in `value`, and return its old value."""
    return _update("or_", tensor, index, (value,), order, scope)


@_atomic
def xor(tensor: Array, index: Index, value: Number, *, order: str = "relaxed", scope: Any = None) -> Number:
    """Flip the bits that are set in `value`, and return its old value."""
    return _update("xor", tensor, index, (value,), order, scope)


@_atomic
def exchange(tensor: Array, index: Index, value: Number, *, order: str = "relaxed", scope: Any = None) -> Number:
    """Replace the element with `value`, and return its old value."""
    return _update("exchange", tensor, index, (value,), order, scope)


@_atomic
def store(tensor: Array, index: Index, value: Number, *, order: str = "relaxed", scope: Any = None) -> None:
    """Replace the element with `value`, and return nothing."""
    _update("store", tensor, index, (value,), order, scope)


@_atomic
def compare_exchange(
    tensor: Array, index: Index, expected: Number, value: Number, *, order: str = "relaxed", scope: Any = None
) -> Number:
    """Replace the element with `value` if its bits are those of `expected`, and return its old value."""
    return _update("compare_exchange", tensor, index, (expected, value), order, scope)


@_atomic
def load(tensor: Array, index: Index, *, order: str = "relaxed", scope: Any = None) -> Number:
    """Read the element as other threads have left it."""
    return _update("load", tensor, index, (), order, scope)


@in_cpython
def add_run(run: Tensor, values: Any) -> None:
    """Add `values` to 2, 4 or 8 neighbours in global memory, each atomically and relaxed.

    The caller promises that they are in bounds, and aligned as one, or to 16 bytes if they are more than that.
    """
    dtype, intrinsics = run.dtype, active().target.intrinsics
    values = [cast(dtype, value) for value in values]
    if len(values) not in (2, 4, 8) or run._storage.address.value.type is not GLOBAL:
        raise ValueError("`add_run` adds to 2, 4 or 8 elements of global memory.")
    size = builtins.min(len(values) * dtype.itemsize, WIDEST)
    if active().target.interpreted:
        is_aligned = tensors.base_is_aligned(run, size) & (run._offset * dtype.itemsize % size == 0)
        active().require(value_of(is_aligned, bool_), ValueError, f"This atomic add is not aligned to {size} bytes")
    if dtype in (f32, f16, bf16) and "vector_red" in intrinsics:
        step = size // dtype.itemsize
    elif dtype is f16 and "red_f16x2" in intrinsics:
        step = 2
    else:
        for position, value in enumerate(values):
            add(run, position, value)
        return
    for first in range(0, len(values), step):
        part, element = values[first : first + step], at(run, first)
        words = part if dtype is f32 else [side_by_side(part[i : i + 2]) for i in range(0, step, 2)]
        operands, site = tensors.access(element)
        operands += [value_of(element._offset, i64), *(word.value for word in words)]
        active().emit("red", operands, element=dtype, site=site)


@in_cpython
def fence(scope: Any = None) -> None:
    """Keep this thread's accesses before the fence ahead of those after it, as the scope's threads see them."""
    active().emit("fence", scope=scope_name(scope))
