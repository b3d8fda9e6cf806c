"""Integer functions."""

from __future__ import annotations

from typing import Any

from gridwork.core.aliases import Int
from gridwork.core.dtypes import BY_NAME, i64, u64
from gridwork.core.promotion import meet_without_loss
from gridwork.frontend import registry
from gridwork.frontend.evaluate.calls import call
from gridwork.frontend.registry import in_cpython
from gridwork.frontend.session import active
from gridwork.frontend.values import Method, Scalar, type_of
from gridwork.lang.numbers.arithmetic import as_integer_if_bool
from gridwork.lang.numbers.conversion import bitcast, cast, expect_integer, select
from gridwork.lang.numbers.intrinsic import intrinsic


@intrinsic()
def popcount(x: Int) -> Int:
    """Count the bits that are set."""
    bits = u64(bitcast(x, x.dtype.unsigned))
    bits -= (bits >> 1) & 0x5555555555555555
    bits = (bits & 0x3333333333333333) + ((bits >> 2) & 0x3333333333333333)
    return x.dtype((((bits + (bits >> 4)) & 0x0F0F0F0F0F0F0F0F) * 0x0101010101010101) >> 56)


@intrinsic()
def leading_zeros(x: Int) -> Int:
    """Count the zero bits above the highest set bit. For 0, that is the width of the type."""
    bits = bitcast(x, x.dtype.unsigned)
    for distance in (1, 2, 4, 8, 16, 32):
        bits |= bits >> distance
    return x.dtype(popcount(~bits))


@intrinsic()
def trailing_zeros(x: Int) -> Int:
    """Count the zero bits below the lowest set bit. For 0, that is the width of the type."""
    return popcount(~x & (x - 1))


@intrinsic(cost=4)
def high_product(a: Int, b: Int) -> Int:
    """The upper half of the full product of two 64-bit integers."""
    x, y = bitcast(a, u64), bitcast(b, u64)
    x_low, x_high, y_low, y_high = x & 0xFFFFFFFF, x >> 32, y & 0xFFFFFFFF, y >> 32
    middle = x_high * y_low + ((x_low * y_low) >> 32)
    high = x_high * y_high + (middle >> 32) + (((middle & 0xFFFFFFFF) + x_low * y_high) >> 32)
    return a.dtype(high - select(a < 0, y, u64(0)) - select(b < 0, x, u64(0)))


def in_common_type(name: str, *numbers: Any) -> list[Any]:
    checked = [expect_integer(number, f"`{name}`") for number in numbers]
    result = type_of(checked[0])
    for number in checked[1:]:
        result = meet_without_loss(result, type_of(number), active().default_float)
    dtype = as_integer_if_bool(result).dtype
    return [cast(dtype, number) for number in checked]


@in_cpython
def clz(x: Int) -> Int:
    """How many zero bits are above the highest set bit, at the width of the type of `x`."""
    return cast(i64, leading_zeros(*in_common_type("gw.clz", x)))


@in_cpython
def ctz(x: Int) -> Int:
    """How many zero bits are below the lowest set bit. For 0, that is the width of the type."""
    return cast(i64, trailing_zeros(*in_common_type("gw.ctz", x)))


@in_cpython
def mulhi(a: Int, b: Int) -> Int:
    """The upper half of the product, which is twice as wide as the operands' type."""
    a, b = in_common_type("gw.mulhi", a, b)
    if a.dtype.bits == 64:
        return high_product(a, b)
    wide = BY_NAME[f"{a.dtype.kind}{2 * a.dtype.bits}"]
    return cast(a.dtype, (cast(wide, a) * cast(wide, b)) >> a.dtype.bits)


@in_cpython
def _bit_count(x: Scalar) -> Any:
    return cast(i64, popcount(call(abs, *in_common_type("bit_count", x))))


@in_cpython
def _bit_length(x: Scalar) -> Any:
    size = call(abs, *in_common_type("bit_length", x))
    return size.dtype.bits - clz(size)


registry.members[Scalar, "bit_count"] = lambda number: Method(_bit_count, number)
registry.members[Scalar, "bit_length"] = lambda number: Method(_bit_length, number)
