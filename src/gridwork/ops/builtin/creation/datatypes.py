"""Questions about element types. They touch no device, so they are plain functions."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np

from gridwork.core.dtypes import DType, c128, f32, f64
from gridwork.core.errors import also_builtin
from gridwork.core.promotion import NumberType, meet, mixes_signs, settle, type_of_constant
from gridwork.ops.builtin import operands
from gridwork.runtime.device import Device

_KINDS = {"bool": "b", "signed integer": "i", "unsigned integer": "u", "integral": "iu"}
_KINDS |= {"real floating": "f", "complex floating": "c", "numeric": "iufc"}


class FloatInfo(NamedTuple):
    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: DType


class IntegerInfo(NamedTuple):
    bits: int
    max: int
    min: int
    dtype: DType


def default_float(device: Device) -> DType:
    """The type of a new array of Python's floats: NumPy's, on a device that has it."""
    return f64 if "f64" in device.features else f32


def _type_of(value: Any) -> DType:
    is_array = hasattr(value, "dtype") and hasattr(value, "shape") and not isinstance(value, type)
    return operands.number_type(value.dtype if is_array else value)


def _meet(a: NumberType, b: NumberType) -> NumberType:
    return NumberType(f64) if not (a.weak or b.weak) and mixes_signs(a, b) else meet(a, b, f64)


def result_type(*arrays_and_dtypes: Any) -> DType:
    """The type that holds these arrays, types and Python numbers, as in a sum. `u64` and a signed type give `f64`."""
    if not arrays_and_dtypes:
        raise also_builtin(ValueError, "`result_type` needs at least one array or type.")
    types = [
        type_of_constant(item) if type(item) in (bool, int, float, complex) else NumberType(_type_of(item))
        for item in arrays_and_dtypes
    ]
    met = functools.reduce(_meet, sorted(types, key=lambda item: item.weak))
    return c128 if met.weak and met.dtype.is_complex else settle(met, f64)


def can_cast(from_: Any, to: Any, /) -> bool:
    """Whether a cast is safe, by NumPy's rules."""
    return np.can_cast(_type_of(from_).dtype, operands.number_type(to).dtype)


def isdtype(dtype: Any, kind: Any) -> bool:
    """Whether a type is `kind`: a type, a name such as "integral" or "real floating", or any in a tuple of those."""
    if isinstance(kind, tuple):
        return any(isdtype(dtype, item) for item in kind)
    if isinstance(kind, str) and kind not in _KINDS:
        raise also_builtin(ValueError, f"A kind of type is one of {', '.join(map(repr, _KINDS))}, not {kind!r}.")
    dtype = operands.number_type(dtype)
    return dtype.kind in _KINDS[kind] if isinstance(kind, str) else dtype is operands.number_type(kind)


def finfo(type: Any, /) -> FloatInfo:
    """The limits of a float type, or of a complex type's parts."""
    import ml_dtypes  # Slow to import.

    if not (dtype := _type_of(type).real).is_float:
        raise also_builtin(ValueError, f"`finfo` is for floats, not {dtype}. Use `iinfo`.")
    found = ml_dtypes.finfo(dtype.dtype)
    return FloatInfo(dtype.bits, float(found.eps), dtype.max, dtype.min, float(found.smallest_normal), dtype)


def iinfo(type: Any, /) -> IntegerInfo:
    """The limits of an integer type."""
    if not (dtype := _type_of(type)).is_integer:
        raise also_builtin(ValueError, f"`iinfo` is for integers, not {dtype}. Use `finfo`.")
    return IntegerInfo(dtype.bits, dtype.max, dtype.min, dtype)


def broadcast_shapes(*shapes: Any) -> tuple[int, ...]:
    """The shape that arrays of these shapes broadcast to."""
    return operands.broadcast_shape([operands.shape(shape) for shape in shapes])
