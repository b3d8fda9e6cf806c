"""What NumPy's functions mean on single numbers, where `math` or an operator does not already say it."""

from __future__ import annotations

import cmath
import math
from typing import Any

from gridwork.core.aliases import Bool, Number
from gridwork.core.dtypes import bool_, c128, f64, i64, u8, u64
from gridwork.core.promotion import mixes_signs
from gridwork.frontend.registry import in_cpython
from gridwork.frontend.values import type_of
from gridwork.lang.math import basic
from gridwork.lang.math.basic import choose
from gridwork.lang.math.dispatch import float_function, predicate, require
from gridwork.lang.numbers import extremes
from gridwork.lang.numbers.complex_numbers import from_parts, is_real
from gridwork.lang.numbers.conversion import bitcast, settled
from gridwork.lang.numbers.deferred import continuous


@in_cpython
def _kind(*numbers: Any) -> str:
    """The highest of bool, integer, float and complex among the numbers, as "b", "i", "f" or "c"."""
    return max((type_of(number).dtype.kind.replace("u", "i") for number in numbers), key="bifc".index)


@in_cpython
def _mixes_signs(a: Number, b: Number) -> bool:
    return mixes_signs(type_of(a), type_of(b))


def add(a: Number, b: Number) -> Any:
    return a | b if _kind(a, b) == "b" else a + b


def multiply(a: Number, b: Number) -> Any:
    return a & b if _kind(a, b) == "b" else a * b


def divide(a: Number, b: Number) -> Any:
    return (a * 1.0 if _kind(a, b) in "bi" else a) / b


def reciprocal(x: Number) -> Any:
    return choose(abs(x) == 1, x, x - x) if _kind(x) in "bi" else 1 / x


def float_power(base: Number, exponent: Number) -> Any:
    return (f64(base) if is_real(base) else c128(base)) ** (f64(exponent) if is_real(exponent) else c128(exponent))


def fmod(a: Number, b: Number) -> Any:
    if _kind(a, b) == "f":
        return math.fmod(a, b)
    if _mixes_signs(a, b):
        rest = _size(a) % _size(b)
        return rest if type(a) is u64 else choose(a < 0, -i64(rest), i64(rest))
    rest = a % b
    return choose((rest != 0) & ((a < 0) != (b < 0)), rest - b, rest)


def _size(integer: Any) -> Any:
    return choose(integer < 0, -u64(integer), u64(integer))


def absolute(x: Number) -> Any:
    return x if _kind(x) == "b" else abs(x)


def sign(x: Number) -> Any:
    if not is_real(x):
        return _direction(x)
    if _kind(x) == "f":
        return choose(abs(x) > 0, math.copysign(1, x), abs(x))
    return choose(x < 0, x | -1, min(x, 1))


@continuous
def _direction(z: Number) -> Number:
    parts = [choose(math.isinf(part), math.copysign(1, part), 0) for part in (z.real, z.imag)]
    z = choose(cmath.isinf(z), from_parts(*parts), z)
    return choose(z == 0, z, z / abs(z))


@predicate()
def signbit(x: Number) -> Any:
    return bitcast(x, x.dtype.signed) < 0


@float_function(steps=True)
def heaviside(x: Number, at_zero: Any) -> Any:
    return choose(x == 0, at_zero, choose(x != x, x, x.dtype(x > 0)))


def spacing(x: Number) -> Any:
    return _spacing(x * 1.0)


@continuous
def _spacing(x: Number) -> Number:
    return math.nextafter(x, choose(x < 0, -math.inf, math.inf)) - x


def bitwise_count(x: Number) -> Any:
    return u8(x.bit_count())


@continuous
def maximum(a: Number, b: Number) -> Number:
    return extremes.of_floats(extremes.maximum, a, b) if _kind(a, b) == "f" else max(a, b)


@continuous
def minimum(a: Number, b: Number) -> Number:
    return extremes.of_floats(extremes.minimum, a, b) if _kind(a, b) == "f" else min(a, b)


@continuous
def fmax(a: Number, b: Number) -> Number:
    return extremes.of_floats(extremes.maximum_number, a, b) if _kind(a, b) == "f" else max(a, b)


@continuous
def fmin(a: Number, b: Number) -> Number:
    return extremes.of_floats(extremes.minimum_number, a, b) if _kind(a, b) == "f" else min(a, b)


def floor(x: Number) -> Any:
    return x if _kind(x) in "bi" else basic.floor(x)


def ceil(x: Number) -> Any:
    return x if _kind(x) in "bi" else basic.ceil(x)


def trunc(x: Number) -> Any:
    return x if _kind(x) in "bi" else basic.trunc(x)


def rint(x: Number) -> Any:
    return basic.rint(x) if is_real(x) else from_parts(basic.rint(x.real), basic.rint(x.imag))


def around(a: Number, decimals: int = 0) -> Any:
    if _kind(a) in "bi":
        return round(a, decimals)
    # Unlike Python's `round`, NumPy's takes the scaled number as it is rounded.
    unit = 10.0 ** abs(decimals)
    return rint(a) if decimals == 0 else rint(a * unit) / unit if decimals > 0 else rint(a / unit) * unit


@float_function()
def logaddexp(a: Number, b: Number) -> Number:
    return maximum(a, b) + math.log1p(math.exp(choose(a == b, 0, -abs(a - b))))


@float_function()
def logaddexp2(a: Number, b: Number) -> Number:
    return maximum(a, b) + math.log1p(math.exp2(choose(a == b, 0, -abs(a - b)))) * (1 / math.log(2))


def complex_expm1(z: Number) -> Any:
    real = math.expm1(z.real) * math.cos(z.imag) - 2 * math.sin(0.5 * z.imag) ** 2
    return from_parts(real, cmath.exp(z).imag)


@continuous
def complex_log1p(z: Number) -> Number:
    whole = cmath.log(1 + z)
    near_zero = 0.5 * math.log1p(z.real * (2 + z.real) + z.imag * z.imag)  # Adding 1 would round a small `z` away.
    return from_parts(choose(abs(z) < 0.5, near_zero, whole.real), whole.imag)


def logical_and(a: Number, b: Number) -> Any:
    return bool_(a) & bool_(b)


def logical_or(a: Number, b: Number) -> Any:
    return bool_(a) | bool_(b)


def logical_xor(a: Number, b: Number) -> Any:
    return bool_(a) ^ bool_(b)


def where(condition: Bool, x: Number, y: Number) -> Any:
    if _mixes_signs(x, y):
        message = "`where` chose a negative number, but its result is u64. Convert the u64 with `gw.i64` or `gw.f64`"
        require(choose(bool_(condition), x >= 0, y >= 0), OverflowError, message)
    return choose(bool_(condition), x, y)


def angle(z: Number, deg: bool = False) -> Any:
    return math.degrees(cmath.phase(z)) if deg else cmath.phase(z)


def sinc(x: Number) -> Any:
    return _sinc(x * 1.0)


@continuous
def _sinc(x: Number) -> Number:
    return choose(x == 0, math.cos(x), math.sin(math.pi * x) / (math.pi * x))


def isclose(a: Number, b: Number, rtol: Number = 1e-05, atol: Number = 1e-08, equal_nan: bool = False) -> Any:
    is_near = (abs(a * 1.0 - b) <= atol + rtol * abs(b)) & cmath.isfinite(b)
    return is_near | (a == b) | (equal_nan & (a != a) & (b != b))


def nan_to_num(x: Number, *, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    if _kind(x) in "bi":
        return x
    x = settled(x)
    if not is_real(x):
        return from_parts(*[nan_to_num(part, nan=nan, posinf=posinf, neginf=neginf) for part in (x.real, x.imag)])
    dtype = x.dtype
    x = choose(x == math.inf, dtype(dtype.max if posinf is None else posinf), x)
    x = choose(x == -math.inf, dtype(dtype.min if neginf is None else neginf), x)
    return choose(x != x, dtype(nan), x)
