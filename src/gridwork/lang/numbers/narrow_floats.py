"""Conversions between `f32` and the floats under 32 bits, which the IR holds as their bits."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gridwork.core.aliases import Number
from gridwork.core.dtypes import DType, bf16, f8e4m3, f8e5m2, f16, f32, f64, u16, u32
from gridwork.core.layout.symbolic import Symbolic
from gridwork.frontend.registry import in_cpython
from gridwork.frontend.session import active
from gridwork.frontend.values import Scalar, scalar, storage_of
from gridwork.ir.nodes import constant
from gridwork.lang.numbers.intrinsic import intrinsic

_MAGNITUDE = 0x7FFFFFFF
_INFINITY = 0x7F800000
# The bits of mantissa, the exponent's bias, and the first code that is not finite.
_FORMATS = {f16: (10, 15, 0x7C00), f8e5m2: (2, 15, 0x7C), f8e4m3: (3, 7, 0x7F)}
_select = Symbolic._select


@in_cpython
def reinterpret(x: Scalar, dtype: DType) -> Scalar:
    """The bits of a typed real number as another type of its size."""
    return scalar(active().builder.pure("bitcast", x.value, type=storage_of(dtype)), dtype)


@in_cpython
def side_by_side(numbers: Sequence[Scalar]) -> Scalar:
    """A `u32` of two 16-bit numbers or four 8-bit ones, with the first in its lowest bits."""
    pure, word = active().builder.pure, constant(0, u32)
    for position, number in enumerate(numbers):
        bits = pure("cast", pure("bitcast", number.value, type=number.dtype.unsigned), type=u32)
        word = pure("or", word, pure("shl", bits, constant(position * number.dtype.bits, u32)))
    return scalar(word)


def widen(x: Number) -> Any:
    if x.dtype is bf16:
        return reinterpret(u32(reinterpret(x, u16)) << 16, f32)
    return f16_to_f32(x) if x.dtype is f16 else _decode(x)


def narrow(x: Number, dtype: DType) -> Any:
    if dtype is bf16:
        return f32_to_bf16(x)
    return f32_to_f16(x) if dtype is f16 else _encode(x, dtype)


def round_to_odd(x: Number) -> Any:
    """An `f64` as an `f32` that can be rounded again without the first rounding changing the outcome."""
    nearest = f32(x)
    bits, back = reinterpret(nearest, u32), f64(nearest)
    went_up = _select(x < 0, back < x, back > x)
    return reinterpret(_select((back < x) | (back > x), (bits - u32(went_up)) | 1, bits), f32)


@intrinsic(result=f32)
def f16_to_f32(x: Number) -> Any:
    """Widen an `f16`, exactly."""
    return _decode(x)


@intrinsic(result=f16)
def f32_to_f16(x: Number) -> Any:
    """Round to the nearest `f16`, with ties to even."""
    return _encode(x, f16)


@intrinsic(result=bf16)
def f32_to_bf16(x: Number) -> Any:
    """Round to the nearest `bf16`, with ties to even."""
    bits = reinterpret(x, u32)
    rounded = bits + 0x7FFF + ((bits >> 16) & 1)
    return reinterpret(u16(_select(x != x, bits | 0x400000, rounded) >> 16), bf16)


@intrinsic(result=u32)
def pack_f16(low: Number, high: Number) -> Any:
    """Round two `f32`s to `f16`, side by side."""
    return u32(reinterpret(f32_to_f16(low), u16)) | u32(reinterpret(f32_to_f16(high), u16)) << 16


@intrinsic(result=u32)
def pack_bf16(low: Number, high: Number) -> Any:
    """Round two `f32`s to `bf16`, side by side."""
    return u32(reinterpret(f32_to_bf16(low), u16)) | u32(reinterpret(f32_to_bf16(high), u16)) << 16


def _decode(x: Number) -> Any:
    mantissa_bits, bias, not_finite = _FORMATS[x.dtype]
    code = u32(reinterpret(x, x.dtype.unsigned))
    sign_bit = 1 << (x.dtype.bits - 1)
    magnitude = code & (sign_bit - 1)
    aligned = magnitude << (23 - mantissa_bits)
    subnormal = reinterpret(f32(magnitude) * 2.0 ** (1 - bias - mantissa_bits), u32)
    finite = _select(magnitude < (1 << mantissa_bits), subnormal, aligned + ((127 - bias) << 23))
    bits = _select(magnitude >= not_finite, aligned | _INFINITY, finite)
    return reinterpret(bits | ((code & sign_bit) << (32 - x.dtype.bits)), f32)


def _encode(x: Number, dtype: DType) -> Any:
    mantissa_bits, bias, not_finite = _FORMATS[dtype]
    dropped = 23 - mantissa_bits
    bits = reinterpret(x, u32)
    magnitude = bits & _MAGNITUDE
    half_to_even = (1 << (dropped - 1)) - 1 + ((magnitude >> dropped) & 1)
    normal = (magnitude - ((127 - bias) << 23) + half_to_even) >> dropped
    # Adding a number whose last place is the smallest subnormal makes the hardware do the rounding.
    anchor = f32(2.0 ** (24 - bias - mantissa_bits))
    subnormal = reinterpret(reinterpret(magnitude, f32) + anchor, u32) - reinterpret(anchor, u32)
    code = _select(magnitude < ((128 - bias) << 23), subnormal, min(normal, not_finite - (dtype.bits == 8)))
    if dtype is f8e5m2:  # An `f8` saturates, but this one has an infinity to keep.
        code = _select(magnitude == _INFINITY, not_finite, code)
    code = _select(magnitude > _INFINITY, not_finite | (1 << (mantissa_bits - 1)), code)
    return reinterpret(dtype.unsigned(code | ((bits >> 31) << (dtype.bits - 1))), dtype)
