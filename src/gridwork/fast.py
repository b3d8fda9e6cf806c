"""`gw.fast`: what `gw.kernel(fast_math=True)` gives a whole kernel, for one call.

Each uses the hardware's approximation for `f32` and narrower floats, and takes tensors too.
"""

from __future__ import annotations

import math

from gridwork.core.aliases import Number
from gridwork.lang.math import powers
from gridwork.lang.math.dispatch import with_fast_math

__all__ = [
    "cos",
    "divide",
    "exp",
    "exp2",
    "hypot",
    "log",
    "log2",
    "log10",
    "pow",
    "rsqrt",
    "sin",
    "sqrt",
    "tan",
    "tanh",
]


@with_fast_math
def exp(x: Number, /) -> Number:
    """e to the power of `x`, approximately."""
    return math.exp(x)


@with_fast_math
def exp2(x: Number, /) -> Number:
    """2 to the power of `x`, approximately."""
    return math.exp2(x)


@with_fast_math
def log(x: Number, /, *base: Number) -> Number:
    """The logarithm, natural unless a base follows, approximately."""
    return math.log(x, *base)


@with_fast_math
def log2(x: Number, /) -> Number:
    """The logarithm to base 2, approximately."""
    return math.log2(x)


@with_fast_math
def log10(x: Number, /) -> Number:
    """The logarithm to base 10, approximately."""
    return math.log10(x)


@with_fast_math
def pow(x: Number, y: Number, /) -> Number:
    """`x` to the power of `y`, approximately."""
    return math.pow(x, y)


@with_fast_math
def sqrt(x: Number, /) -> Number:
    """The square root, approximately."""
    return math.sqrt(x)


@with_fast_math
def rsqrt(x: Number, /) -> Number:
    """`1 / sqrt(x)`, approximately."""
    return powers.rsqrt(x)


@with_fast_math
def hypot(*coordinates: Number) -> Number:
    """The length of a vector, approximately."""
    return math.hypot(*coordinates)


@with_fast_math
def sin(x: Number, /) -> Number:
    """The sine, approximately."""
    return math.sin(x)


@with_fast_math
def cos(x: Number, /) -> Number:
    """The cosine, approximately."""
    return math.cos(x)


@with_fast_math
def tan(x: Number, /) -> Number:
    """The tangent, approximately."""
    return math.tan(x)


@with_fast_math
def tanh(x: Number, /) -> Number:
    """The hyperbolic tangent, approximately."""
    return math.tanh(x)


@with_fast_math
def divide(x: Number, y: Number, /) -> Number:
    """`x / y`, approximately."""
    return x / y
