"""Conversions between `f32` and the floats under 32 bits, which the IR holds as their bits."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gridwork.core.aliases import Number
from gridwork.core.dtypes import DType, bf16, f8e4m3, f8e5m2, f16, f32, f64, u16, u32
from gridwork.core.layout.symbolic import Symbolic
from gridwork.frontend.evaluate.calls import call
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


@in_cpython
def widen(x: Scalar) -> Any:
    if x.dtype is not bf16:
        return {f16: f16_to_f32, f8e4m3: f8e4m3_to_f32, f8e5m2: f8e5m2_to_f32}[x.dtype](x)
    pure = active().builder.pure
    return scalar(pure("bitcast", pure("shl", pure("cast", x.value, type=u32), constant(16, u32)), type=f32))


@in_cpython
def narrow(x: Scalar, dtype: DType) -> Any:
    return {f16: f32_to_f16, bf16: f32_to_bf16, f8e4m3: f32_to_f8e4m3, f8e5m2: f32_to_f8e5m2}[dtype](x)


@in_cpython
def integer_to_odd(x: Scalar) -> Any:
    """`round_to_odd` for an integer. Of one whose range shows that it fits in an `f32`, only a cast is left."""
    pure, dtype = active().builder.pure, x.dtype
    fits = pure("le", x.value, constant(2**24, dtype))
    if dtype.kind == "i":
        fits = pure("and", fits, pure("le", constant(-(2**24), dtype), x.value))
    if dtype.bits == 64:
        rounded = call(round_to_odd, scalar(pure("cast", x.value, type=f64))).value
        return scalar(pure("select", fits, pure("cast", x.value, type=f32), rounded))
    sticky = pure("add", pure("and", x.value, constant(255, dtype)), constant(255, dtype))
    rounded = pure("and", pure("or", x.value, sticky), constant(~255, dtype))
    return scalar(pure("cast", pure("select", fits, x.value, rounded), type=f32))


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


@intrinsic(result=f32)
def f8e4m3_to_f32(x: Number) -> Any:
    """Widen an `f8e4m3`, exactly."""
    return _decode(x)


@intrinsic(result=f32)
def f8e5m2_to_f32(x: Number) -> Any:
    """Widen an `f8e5m2`, exactly."""
    return _decode(x)


@intrinsic(result=f8e4m3)
def f32_to_f8e4m3(x: Number) -> Any:
    """Round to the nearest `f8e4m3`, with ties to even. It saturates."""
    return _encode(x, f8e4m3)


@intrinsic(result=f8e5m2)
def f32_to_f8e5m2(x: Number) -> Any:
    """Round to the nearest `f8e5m2`, with ties to even. A finite number saturates."""
    return _encode(x, f8e5m2)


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
