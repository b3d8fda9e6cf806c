"""Division of floats with a remainder."""

from __future__ import annotations

import math
from typing import Any

from gridwork.core.aliases import Number
from gridwork.core.dtypes import i32
from gridwork.lang.math.basic import choose, copysign, fused, magnitude, round_down, round_towards_zero
from gridwork.lang.math.dispatch import float_function
from gridwork.lang.math.floats import bits_of, flip_sign, format_of, with_sign
from gridwork.lang.math.representation import fraction_and_exponent, times_power_of_two


def _subtract_multiple(left: Number, step: Any) -> Any:
    """`left` modulo `step`. It is exact while a float can hold the quotient, which is then at most one too large."""
    rest = fused(-round_towards_zero(left / step), step, left)
    return choose(left < step, left, choose(rest < 0, rest + step, rest))


def _remainder_of_sizes(left: Number, divisor: Number) -> Any:
    reach = format_of(left).fraction_bits - 2
    if left > divisor * 2.0**reach:
        distance = fraction_and_exponent(left)[1] - fraction_and_exponent(divisor)[1]
        for excess in range(distance - reach, 0, -reach):
            left = _subtract_multiple(left, times_power_of_two(divisor, i32(excess)))
    return _subtract_multiple(left, divisor)


@float_function(math.fmod, steps=True)
def fmod(x: Number, y: Number) -> Number:
    return with_sign(_remainder_of_sizes(magnitude(x), magnitude(y)), x)


@float_function(math.remainder, steps=True)
def remainder(x: Number, y: Number) -> Number:
    divisor = magnitude(y)
    left = _remainder_of_sizes(magnitude(x), 2 * divisor)  # Takes off an even multiple, for ties to go to.
    once = left - divisor
    left = choose(2 * left > divisor, choose(2 * once >= divisor, once - divisor, once), left)
    return flip_sign(left, bits_of(x))


@float_function(steps=True)
def modulo(x: Number, y: Number) -> Number:
    """Python's `%`: the result has the sign of `y`."""
    rest = fmod(x, y)
    return choose(rest == 0, copysign(0, y), choose((rest < 0) != (y < 0), rest + y, rest))


@float_function(steps=True)
def floor_divide(x: Number, y: Number) -> Number:
    rest = fmod(x, y)
    quotient = (x - rest) / y
    quotient = choose((rest != 0) & ((rest < 0) != (y < 0)), quotient - 1, quotient)
    whole = round_down(quotient)
    whole = choose(quotient - whole > 0.5, whole + 1, whole)
    return choose(y == 0, x / y, choose(quotient == 0, copysign(0, x / y), whole))
