"""A GPU's approximate `f32` instructions. Most flush subnormals to zero; the portable bodies need not."""

from __future__ import annotations

from typing import Any

from gridwork.core.aliases import Number
from gridwork.core.dtypes import f32
from gridwork.frontend.registry import in_cpython
from gridwork.frontend.session import active
from gridwork.frontend.values import Scalar
from gridwork.lang.math.basic import square_root
from gridwork.lang.numbers.intrinsic import intrinsic

KINDS_WITH_APPROXIMATIONS = ("cuda",)


@in_cpython
def has_approximations(x: Scalar) -> bool:
    return x.dtype is f32 and active().target.apparent_kind in KINDS_WITH_APPROXIMATIONS


@intrinsic(cost=2)
def approximate_reciprocal(x: Number) -> Number:
    """1 / x, within 1 ulp."""
    return 1 / x


@intrinsic(cost=2)
def approximate_sqrt(x: Number) -> Number:
    """The square root, with a relative error of at most 2^-23."""
    return square_root(x)


@intrinsic(cost=2)
def approximate_rsqrt(x: Number) -> Number:
    """1 / sqrt(x), with a relative error of at most 2^-22.9."""
    return 1 / square_root(x)


@intrinsic(cost=4)
def full_range_rsqrt(x: Number) -> Number:
    """`approximate_rsqrt` that takes subnormals too."""
    return 1 / square_root(x)


@intrinsic()
def saturate(x: Number) -> Number:
    """x clamped to [0, 1], with NaN as 0."""
    return min(max(0, x), 1)


def reciprocal(x: Number) -> Any:
    """1 / x within 1 ulp, where both are normal."""
    return approximate_reciprocal(x) if x.dtype is f32 else 1 / x
