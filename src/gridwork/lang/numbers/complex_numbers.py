"""Complex arithmetic, on the two parts. Either operand may be real."""

from __future__ import annotations

import cmath
import math
from typing import Any

from gridwork.core.aliases import Number
from gridwork.core.dtypes import c64
from gridwork.core.promotion import meet, promote
from gridwork.frontend.registry import in_cpython
from gridwork.frontend.session import active
from gridwork.frontend.values import Scalar, type_of
from gridwork.lang.numbers.conversion import select, value_of
from gridwork.lang.numbers.deferred import continuous


@in_cpython
def from_parts(real: Number, imaginary: Number) -> Any:
    if not isinstance(real, Scalar) and not isinstance(imaginary, Scalar):
        return complex(real, imaginary)
    parts = meet(type_of(real), type_of(imaginary), active().default_float)
    part = parts if parts.dtype.is_float else meet(parts, type_of(1.0), active().default_float)
    dtype = promote(part.dtype, c64)
    return Scalar(value_of(real, dtype.real), part._replace(dtype=dtype), value_of(imaginary, dtype.real))


@in_cpython
def is_real(x: Number) -> bool:
    return not type_of(x).dtype.is_complex


def add(a: Number, b: Number) -> Any:
    return from_parts(a.real + b.real, b.imag if is_real(a) else a.imag if is_real(b) else a.imag + b.imag)


def subtract(a: Number, b: Number) -> Any:
    return from_parts(a.real - b.real, a.imag if is_real(b) else a.imag - b.imag)


def negate(x: Number) -> Any:
    return from_parts(-x.real, -x.imag)


def multiply(a: Number, b: Number) -> Any:
    if is_real(a):
        return from_parts(a * b.real, a * b.imag)
    if is_real(b):
        return from_parts(a.real * b, a.imag * b)
    return from_parts(_real_part(a.real * b.real, a.imag * b.imag), a.real * b.imag + a.imag * b.real)


@in_cpython
def _real_part(of_reals: Any, of_imaginaries: Any) -> Any:
    """The program never sees these two products, so one may fuse into their difference."""
    part = of_reals - of_imaginaries
    if isinstance(part, Scalar) and part.value.op and "contract" in part.value.op.attrs:
        part.value.op.attrs["contract"] = "difference"
    return part


def divide(a: Number, b: Number) -> Any:
    return from_parts(a.real / b, a.imag / b) if is_real(b) else _divide_by_complex(a, b)


@continuous
def _divide_by_complex(a: Number, b: Number) -> Any:
    # Smith's method: scaling by the larger part keeps the squares from overflowing.
    upright = abs(b.real) >= abs(b.imag)
    large, small = select(upright, b.real, b.imag), select(upright, b.imag, b.real)
    first, second = select(upright, a.real, a.imag), select(upright, a.imag, a.real)
    ratio = small / large
    scale = large + small * ratio
    imaginary = (second - first * ratio) / scale
    quotient = from_parts((first + second * ratio) / scale, select(upright, imaginary, -imaginary))
    return select(large == 0, from_parts(a.real * math.inf, a.imag * math.inf), quotient)


@continuous
def power(base: Number, exponent: Number) -> Any:
    general = cmath.exp(exponent * cmath.log(base))
    of_zero = select(exponent.real > 0, 0, complex(math.nan, math.nan))
    return select(exponent == 0, 1, select(base == 0, of_zero, general))
