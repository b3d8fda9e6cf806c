"""`f64` for a device that has none, as Apple's GPUs and many of Intel's have not. Each result is rounded correctly.

An operation is written as `GW_F64(native, soft)`, so one program serves both kinds of device. Where the runtime defines
`GW_SOFT_F64`, a `double` is its bits in a `ulong`, and so only arithmetic differs.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

from gridwork.core.arithmetic import to_bits
from gridwork.core.dtypes import DType, f64
from gridwork.ir.nodes import Op
from gridwork.targets.opencl.text import c_type, literal

_EXPRESSIONS = {
    "add": "gw_f64_add({0}, {1})",
    "sub": "gw_f64_add({0}, {1} ^ GW_SIGN)",
    "mul": "gw_f64_multiply({0}, {1})",
    "div": "gw_f64_divide({0}, {1})",
    "neg": "{0} ^ GW_SIGN",
    "eq": "gw_f64_order({0}, {1}) == 0",
    "ne": "gw_f64_order({0}, {1}) != 0",
    "lt": "gw_f64_order({0}, {1}) < 0",
    "le": "gw_f64_order({0}, {1}) <= 0",
    "minimum_number": "!gw_f64_order({0}, {1}) ? {0} | {1} : gw_f64_order({0}, {1}) < 0 || GW_IS_NAN({1}) ? {0} : {1}",
    "maximum_number": "!gw_f64_order({0}, {1}) ? {0} & {1} : gw_f64_order({1}, {0}) < 0 || GW_IS_NAN({1}) ? {0} : {1}",
    "fused_multiply_add": "gw_f64_fma({0}, {1}, {2})",
    "square_root": "gw_f64_root({0})",
    "approximate_rsqrt": "gw_f64_divide(GW_ONE, gw_f64_root({0}))",
    "full_range_rsqrt": "gw_f64_divide(GW_ONE, gw_f64_root({0}))",
    "magnitude": "GW_SIZE({0})",
    "round_down": "gw_f64_floor({0})",
    "round_up": "gw_f64_floor({0} ^ GW_SIGN) ^ GW_SIGN",
    "round_towards_zero": "gw_f64_trunc({0})",
    "round_to_even": "gw_f64_rint({0})",
}

_OPENING = """\
#ifndef GW_SOFT_F64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#define GW_F64(native, soft) (native)
#else
#define GW_F64(native, soft) (soft)
#define double ulong
#define double2 ulong2
#undef as_double
#define as_double as_ulong
#define GW_SIGN 0x8000000000000000ul
#define GW_ONE 0x3ff0000000000000ul
#define GW_INFINITY 0x7ff0000000000000ul
#define GW_NAN 0x7ff8000000000000ul
#define GW_SIZE(x) ((x) & ~GW_SIGN)
#define GW_IS_NAN(x) (GW_SIZE(x) > GW_INFINITY)
// A finite number's size is its digits times two to the power of its exponent.
#define GW_DIGITS(x) ((x) & 0xffffffffffffful | (ulong)(((x) & GW_INFINITY) != 0) << 52)
#define GW_EXPONENT(x) (max((int)(GW_SIZE(x) >> 52), 1) - 1075)
#define GW_LONG_FUNCTION __attribute__((noinline, const)) ulong"""

# Each comes after those that it calls. A sticky bit is a last bit that is set if any after it was.
_FUNCTIONS = """
ulong gw_f64_shift(ulong x, int count) {  // To the right, with a sticky bit.
    return count >= 64 ? x != 0 : x >> count | ((x & (1ul << count) - 1) != 0);
}

ulong gw_f64_round(ulong digits, int exponent, int fraction_bits, int bias) {
    int zeros = clz(digits), field = exponent + 63 - zeros + bias;
    if (!digits) return 0;
    if (field > 2 * bias) return (ulong)(2 * bias + 1) << fraction_bits;
    ulong kept = gw_f64_shift(digits << zeros, 61 - fraction_bits + max(1 - field, 0));  // With two bits to spare.
    return ((ulong)max(field - 1, 0) << fraction_bits) + (kept + 1 + (kept >> 2 & 1) >> 2);
}

ulong gw_f64_unpack(ulong x, int top, int *exponent) {  // Digits whose first is bit `top`.
    int count = (int)clz(GW_DIGITS(x)) - 63 + top;
    *exponent = GW_EXPONENT(x) - count;
    return GW_DIGITS(x) << count;
}

int gw_f64_order(ulong a, ulong b) {  // -1, 0 or 1, which is also for NaN.
    long x = a & GW_SIGN ? -GW_SIZE(a) : a, y = b & GW_SIGN ? -GW_SIZE(b) : b;
    return GW_IS_NAN(a) || GW_IS_NAN(b) ? 1 : (x > y) - (x < y);
}

GW_LONG_FUNCTION gw_f64_add(ulong first, ulong second) {
    ulong a = GW_SIZE(first) < GW_SIZE(second) ? second : first, b = first ^ second ^ a;
    if (GW_SIZE(a) >= GW_INFINITY) return (a ^ b) == GW_SIGN ? GW_NAN : a;
    ulong x = GW_DIGITS(a) << 10, y = gw_f64_shift(GW_DIGITS(b) << 10, GW_EXPONENT(a) - GW_EXPONENT(b));
    ulong sum = (a ^ b) & GW_SIGN ? x - y : x + y;
    return sum ? a & GW_SIGN | gw_f64_round(sum, GW_EXPONENT(a) - 10, 52, 1023) : a & b & GW_SIGN;
}

GW_LONG_FUNCTION gw_f64_multiply(ulong a, ulong b) {
    ulong sign = (a ^ b) & GW_SIGN, larger = max(GW_SIZE(a), GW_SIZE(b));
    if (larger >= GW_INFINITY) return GW_SIZE(a) && GW_SIZE(b) ? sign | larger : GW_NAN;
    int i, j;
    ulong x = gw_f64_unpack(a, 63, &i), y = gw_f64_unpack(b, 63, &j);
    return sign | gw_f64_round(mul_hi(x, y) | (x * y != 0), i + j + 64, 52, 1023);
}

GW_LONG_FUNCTION gw_f64_divide(ulong a, ulong b) {
    ulong sign = (a ^ b) & GW_SIGN, quotient = 0;
    if (GW_IS_NAN(a) || GW_IS_NAN(b)) return GW_NAN;
    if (GW_SIZE(a) == GW_INFINITY || !GW_SIZE(b)) return GW_SIZE(a) == GW_SIZE(b) ? GW_NAN : sign | GW_INFINITY;
    if (GW_SIZE(b) == GW_INFINITY) return sign;
    int i, j;
    ulong rest = gw_f64_unpack(a, 52, &i), y = gw_f64_unpack(b, 52, &j);
    for (int step = 0; step < 57; step++) {
        quotient = quotient << 1 | (rest >= y);
        rest = (rest >= y ? rest - y : rest) << 1;
    }
    return sign | gw_f64_round(quotient | (rest != 0), i - j - 56, 52, 1023);
}

GW_LONG_FUNCTION gw_f64_root(ulong a) {
    if (!GW_SIZE(a) || a == GW_INFINITY) return a;
    if (a > GW_INFINITY) return GW_NAN;
    int i;
    ulong x = gw_f64_unpack(a, 62, &i), root = 0, rest = 0;
    x <<= i & 1;
    for (int step = 0; step < 56; step++, x <<= 2) {
        ulong trial = root << 2 | 1;
        rest = rest << 2 | x >> 62;
        root = root << 1 | (rest >= trial);
        rest -= rest >= trial ? trial : 0;
    }
    return gw_f64_round(root | (rest != 0), (i >> 1) - 24, 52, 1023);
}

ulong2 gw_f64_shift_pair(ulong high, ulong low, int count) {  // The low word, and the high.
    if (count >= 64) return (ulong2)(gw_f64_shift(high, count - 64) | (low != 0), 0);
    return (ulong2)(high << 1 << 63 - count | gw_f64_shift(low, count), high >> count);
}

GW_LONG_FUNCTION gw_f64_fma(ulong a, ulong b, ulong c) {
    if (GW_SIZE(a) - 1 >= GW_INFINITY - 1 || GW_SIZE(b) - 1 >= GW_INFINITY - 1)
        return gw_f64_add(gw_f64_multiply(a, b), c);  // The product is exact: zero, infinite or NaN.
    if (GW_SIZE(c) >= GW_INFINITY) return c;
    if (!GW_SIZE(c)) return gw_f64_multiply(a, b);
    int i, j, k;
    ulong x = gw_f64_unpack(a, 62, &i), y = gw_f64_unpack(b, 62, &j), z = gw_f64_unpack(c, 61, &k);
    int exponent = max(i + j, k - 64);
    ulong2 p = gw_f64_shift_pair(mul_hi(x, y), x * y, exponent - i - j), q = gw_f64_shift_pair(z, 0, exponent - k + 64);
    if ((a ^ b ^ c) & GW_SIGN) q = (ulong2)(-q.x, ~q.y + !q.x);
    ulong low = p.x + q.x, high = p.y + q.y + (low < p.x), sign = (a ^ b ^ high) & GW_SIGN;
    if (high & GW_SIGN) high = ~high + !low, low = -low;
    if (!(high | low)) return 0;
    int extra = 64 - (int)clz(high);
    return sign | gw_f64_round(gw_f64_shift_pair(high, low, extra).x, exponent + extra, 52, 1023);
}

ulong gw_f64_trunc(ulong x) {
    int exponent = GW_EXPONENT(x);
    return exponent >= 0 ? x : exponent < -52 ? x & GW_SIGN : x >> -exponent << -exponent;
}

ulong gw_f64_floor(ulong x) {
    ulong whole = gw_f64_trunc(x);
    return x & GW_SIGN && whole != x ? gw_f64_add(whole, GW_SIGN | GW_ONE) : whole;
}

ulong gw_f64_rint(ulong x) {
    ulong anchor = 0x4330000000000000ul;  // Its last place is 1.
    return GW_SIZE(x) >= anchor ? x : x & GW_SIGN | gw_f64_add(gw_f64_add(GW_SIZE(x), anchor), anchor | GW_SIGN);
}

ulong gw_f64_from_ulong(ulong x) {
    return gw_f64_round(x, 0, 52, 1023);
}

ulong gw_f64_from_long(long x) {
    ulong flip = -((ulong)x >> 63);  // Mesa 22 takes a widened `int` never to be below 0.
    return x & GW_SIGN | gw_f64_from_ulong((x ^ flip) - flip);
}

ulong gw_f64_from_float(float x) {
    ulong sign = (ulong)(as_uint(x) >> 31) << 63, fraction = as_uint(x) & 0x7fffff;
    int field = as_uint(x) >> 23 & 0xff;
    if (field == 0xff) return sign | GW_INFINITY | fraction << 29;
    return sign | gw_f64_round(fraction | (field != 0) << 23, max(field, 1) - 150, 52, 1023);
}

float gw_f64_to_float(ulong x) {
    uint size = GW_IS_NAN(x) ? 0x7fc00000 : gw_f64_round(GW_DIGITS(x), GW_EXPONENT(x), 23, 127);
    return as_float((uint)(x >> 63) << 31 | size);
}

ulong gw_f64_to_integer(ulong x, ulong most_below, ulong most_above) {
    int exponent = GW_EXPONENT(x);
    ulong size = exponent > 11 ? ~0ul : exponent >= 0 ? GW_DIGITS(x) << exponent : GW_DIGITS(x) >> min(-exponent, 63);
    return GW_IS_NAN(x) ? 0 : x & GW_SIGN ? -min(size, most_below) : min(size, most_above);
}"""
_NAME = re.compile(r"\bgw_f64_\w+")


def either(op: Op, operands: list[str], native: str) -> str:
    """An operation's expression for any device, given that for one with `f64`."""
    if op.name == "cast" and (op.operands[0].type is f64) != (op.result.type is f64):
        return f"GW_F64({native}, {_cast(op.operands[0].type, op.result.type, operands[0])})"
    if op.name in _EXPRESSIONS and op.operands[0].type is f64:
        return f"GW_F64({native}, {_EXPRESSIONS[op.name].format(*operands)})"
    return native


def _cast(source: DType, target: DType, x: str) -> str:
    if target is f64:
        return f"gw_f64_from_{'float' if source.is_float else 'long' if source.kind == 'i' else 'ulong'}({x})"
    if target.is_float:
        return f"gw_f64_to_float({x})"
    return f"({c_type(target)})gw_f64_to_integer({x}, {-target.min}ul, {target.max}ul)"


def constant(number: float) -> str:
    return f"GW_F64({literal(number, f64)}, {to_bits(number, f64):#x}ul)"


def preamble(program: str) -> Iterator[str]:
    """The macros, and the functions that this program calls."""
    wanted, kept = set(_NAME.findall(program)), []
    for function in reversed(_FUNCTIONS.strip().split("\n\n")):
        name, *called = _NAME.findall(function)
        if name in wanted:
            wanted.update(called)
            kept.append(function)
    yield from (_OPENING, *reversed(kept), "#endif")
