"""Which constants a float type can hold."""

from __future__ import annotations

import struct

from gridwork.core.dtypes import DType, bf16, f16, f32
from gridwork.ir.nodes import Value, constant

FRACTION_BITS = {f16: 10, bf16: 7, f32: 23}


def exact_bits(number: float, element: DType) -> int | None:
    """The bits of `number` as an `f16`, a `bf16` or an `f32`, unless it would be rounded or is NaN."""
    form = "<e" if element is f16 else "<f"
    try:
        data = struct.pack(form, number)
    except OverflowError:
        return None
    if struct.unpack(form, data)[0] != number:
        return None
    bits = int.from_bytes(data, "little")
    return bits if element is not bf16 else None if bits & 0xFFFF else bits >> 16


def widened(bits: int | None, element: DType) -> Value | None:
    """The `f32` constant that equals an `f16` or a `bf16` with these bits, unless that is NaN."""
    if bits is None:
        return None
    form, data = ("<e", struct.pack("<H", bits)) if element is f16 else ("<f", struct.pack("<I", bits << 16))
    (number,) = struct.unpack(form, data)
    return constant(number, f32) if number == number else None
