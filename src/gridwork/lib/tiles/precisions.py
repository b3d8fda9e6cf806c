"""The types in which numbers are multiplied and summed."""

from __future__ import annotations

from typing import Any

from gridwork.core.dtypes import DType, bf16, f8e4m3, f8e5m2, f16, f32, f64, i8, i32, u8, u32
from gridwork.core.promotion import promote
from gridwork.frontend.registry import in_cpython
from gridwork.lang.math.basic import fma
from gridwork.lang.numbers.conversion import bitcast

_SIGN_AND_EXPONENT = 0xFF800000
_QUICK_AT_F64 = (80, 90, 100)  # Elsewhere, tensor cores multiply f64 no sooner than FMAs do.


@in_cpython
def sum_type(a: DType, b: DType) -> DType:
    dtype = promote(a, b)
    return dtype if dtype.bits >= 32 else f32 if dtype.is_float else i32


def tensor_core_type(a: DType, b: DType, precision: str | None, capability: int) -> DType | None:
    """The type in which tensor cores would multiply these, if any. `f32` stands for tf32."""
    kinds, total = {a, b}, sum_type(a, b)
    # For each type that tensor cores multiply: the first architecture, and the types that it holds exactly.
    choices = [(dtype, 89, {dtype}) for dtype in (f8e4m3, f8e5m2)] + [(dtype, 80, {dtype}) for dtype in (i8, u8)]
    choices += [(f16, 75, {f16, f8e4m3, f8e5m2, i8, u8}), (bf16, 80, {bf16, f8e4m3, f8e5m2, i8, u8})]
    choices += [(f32, 80, kinds)] if precision == "tf32" and total is f32 else []
    choices += [(f64, 80, kinds)] if total is f64 and capability in _QUICK_AT_F64 else []
    usable = (dtype for dtype, first, holds in choices if capability >= first and kinds <= holds)
    return next((dtype for dtype in usable if dtype.is_float == total.is_float), None)


def to_nearest_tf32(bits: Any) -> Any:
    """The tensor cores drop the low bits, so add half of the last place that they keep."""
    return bitcast(fma(bitcast(bits & _SIGN_AND_EXPONENT, f32), 2.0**-11, bitcast(bits, f32)), u32)
