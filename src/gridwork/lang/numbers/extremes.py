"""The greater and the lesser of two floats, as IEEE 754-2019 defines them. In all four, -0.0 is less than 0.0."""

from __future__ import annotations

import math
from typing import Any

from gridwork.core.aliases import Number
from gridwork.core.dtypes import f32
from gridwork.frontend.registry import in_cpython
from gridwork.frontend.values import Scalar
from gridwork.lang.numbers.arithmetic import common_type
from gridwork.lang.numbers.conversion import as_type, cast, is_narrow_float, select
from gridwork.lang.numbers.intrinsic import intrinsic


def _fold_maximum(a: float, b: float) -> float:
    return b if a != a or b > a or (b == a and math.copysign(1, a) < 0) else a


@intrinsic(fold=_fold_maximum)
def maximum_number(a: Number, b: Number) -> Number:
    """The greater of two floats. If one is NaN, the other."""


@intrinsic(fold=lambda a, b: -_fold_maximum(-a, -b))
def minimum_number(a: Number, b: Number) -> Number:
    """The lesser of two floats. If one is NaN, the other."""


@intrinsic()
def maximum(a: Number, b: Number) -> Number:
    """The greater of two floats, or NaN if either is."""
    return select((a != a) | (b != b), math.nan, maximum_number(a, b))


@intrinsic()
def minimum(a: Number, b: Number) -> Number:
    """The lesser of two floats, or NaN if either is."""
    return select((a != a) | (b != b), math.nan, minimum_number(a, b))


@in_cpython
def of_floats(operation: Any, a: Number, b: Number) -> Number:
    """One of those four, on real numbers whose common type is a float."""
    result = common_type(a, b, lossless=True)
    operands = [cast(result.dtype, a), cast(result.dtype, b)]
    if is_narrow_float(result.dtype):
        operands = [cast(f32, operand) for operand in operands]
    chosen = operation(*operands)
    return as_type(chosen, result) if isinstance(a, Scalar) or isinstance(b, Scalar) else chosen.value.constant
