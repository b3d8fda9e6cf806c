"""The functions of Python's `math` that take integers."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from gridwork.core.aliases import Int
from gridwork.core.dtypes import f32, f64, i64, u64
from gridwork.core.promotion import mixes_signs
from gridwork.frontend.evaluate.calls import call
from gridwork.frontend.registry import builtin
from gridwork.frontend.values import Scalar, type_of
from gridwork.lang.math.basic import choose, square_root
from gridwork.lang.math.dispatch import require
from gridwork.lang.math.integers import in_common_type, mulhi, trailing_zeros
from gridwork.lang.numbers.conversion import expect_integer

_FACTORIALS = tuple(math.factorial(n) for n in range(21))  # All that fit in an i64.


def _integer_function(original: Any) -> Callable[[Any], Any]:
    """Like `float_function`: the body gets integers of one type, and Python's own go to `original`."""

    def register(body: Any) -> Any:
        @builtin(original)
        @functools.wraps(body)
        def rule(*numbers: Any) -> Any:
            name = f"math.{original.__name__}"
            numbers = tuple(expect_integer(number, f"`{name}`") for number in numbers if number is not None)
            if not any(isinstance(number, Scalar) for number in numbers):
                return original(*numbers)
            if any(mixes_signs(type_of(a), type_of(b)) for a in numbers for b in numbers):
                numbers = tuple(call(_unsigned, number, name) for number in numbers)
            return call(body, *in_common_type(name, *numbers))

        return rule

    return register


def _unsigned(n: Int, name: str) -> Any:
    """An argument's magnitude as a `u64`, for when it has a `u64` beside it."""
    if name not in ("math.gcd", "math.lcm"):
        require(n >= 0, ValueError, f"An argument of `{name}` is negative")
    return choose(n < 0, -u64(n), u64(n))


def _size(n: Int) -> Any:
    return n.dtype.unsigned(abs(n))


def _binary_gcd(a: Int, b: Int) -> Any:
    """The gcd by Stein's algorithm, since no device divides integers quickly."""
    if (a == 0) | (b == 0):
        return a | b
    twos = trailing_zeros(a | b)
    a >>= trailing_zeros(a)
    while b != 0:
        b >>= trailing_zeros(b)
        a, b = min(a, b), max(a, b) - min(a, b)
    return a << twos


@_integer_function(math.gcd)
def gcd(first: Any, *others: Any) -> Any:
    divisor = _size(first)
    for other in others:
        divisor = _binary_gcd(divisor, _size(other))
    return first.dtype(divisor)


@_integer_function(math.lcm)
def lcm(first: Any, *others: Any) -> Any:
    multiple = _size(first)
    for other in others:
        multiple = multiple // max(_binary_gcd(multiple, _size(other)), 1) * _size(other)
    return first.dtype(multiple)


@_integer_function(math.isqrt)
def isqrt(n: Int) -> Any:
    require(n >= 0, ValueError, "The argument of `math.isqrt` is negative")
    size, real = n.dtype.unsigned(max(n, 0)), f64 if n.dtype.bits == 64 else f32
    # Rounding to nearest gives the answer or one more, whose square must not overflow.
    root = min(size.dtype(square_root(real(size)) + 0.5), 2 ** (n.dtype.bits // 2) - 1)
    return n.dtype(root - size.dtype(root * root > size))


@_integer_function(math.factorial)
def factorial(n: Int) -> Any:
    require(n >= 0, ValueError, "The argument of `math.factorial` is negative")
    require(n < len(_FACTORIALS), OverflowError, "The result of `math.factorial` does not fit in an i64")
    return i64(_FACTORIALS[min(max(n, 0), len(_FACTORIALS) - 1)])


def _falling_product(name: str, n: Int, k: Int, is_unordered: bool) -> Any:
    require((n >= 0) & (k >= 0), ValueError, f"An argument of `math.{name}` is negative")
    result, fits = u64((k >= 0) & (k <= n)), True
    count = choose(result == 0, 0, min(k, n - k) if is_unordered else k)
    for taken in range(min(count, 64)):  # Each step at least doubles the result.
        factor, carried = u64(n) - u64(taken), u64(0)
        if is_unordered:  # Dividing first keeps the product from overflowing before the result does.
            result, rest = divmod(result, u64(taken + 1))
            carried = rest * factor // u64(taken + 1)
        fits &= (mulhi(result, factor) == 0) & (result * factor <= i64.max)
        result = result * factor + carried
        fits &= result <= i64.max
    require(fits, OverflowError, f"The result of `math.{name}` does not fit in an i64")
    return i64(result)


@_integer_function(math.comb)
def comb(n: Int, k: Int) -> Any:
    return _falling_product("comb", n, k, is_unordered=True)


@_integer_function(math.perm)
def perm(n: Int, k: Int | None = None) -> Any:
    return _falling_product("perm", n, n if k is None else k, is_unordered=False)
