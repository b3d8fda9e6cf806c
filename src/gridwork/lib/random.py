"""Philox4x32-10, the counter-based generator of Salmon, Moraes, Dror and Shaw."""

from __future__ import annotations

import math
from typing import Any

from gridwork.core.aliases import Int, Number
from gridwork.core.dtypes import i32, i64, u32, u64
from gridwork.frontend.registry import in_cpython
from gridwork.frontend.session import active
from gridwork.lang.math.dispatch import require
from gridwork.lang.math.integers import mulhi
from gridwork.lang.math.trigonometry import sin_and_cos_of_turn
from gridwork.lang.numbers.conversion import cast, expect_integer, settled
from gridwork.lang.python.ranges import unroll

_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
_ROUNDS = 10


@in_cpython
def _as_u64(name: str, number: Any) -> Any:
    active()  # Explains that this works only in a kernel.
    return cast(u64, expect_integer(number, f"`{name}` in `gw.random.Philox`"))


def _encrypt(seed: Int, offset: Int, stream: Int) -> tuple[Any, Any, Any, Any]:
    key_low, key_high = u32(seed), u32(seed >> 32)
    a, b, c, d = u32(offset), u32(offset >> 32), u32(stream), u32(stream >> 32)
    for _ in unroll(range(_ROUNDS)):
        first, second = u64(a) * _MULTIPLIERS[0], u64(c) * _MULTIPLIERS[1]
        a, b, c, d = u32(second >> 32) ^ b ^ key_low, u32(second), u32(first >> 32) ^ d ^ key_high, u32(first)
        key_low, key_high = key_low + _KEY_STEPS[0], key_high + _KEY_STEPS[1]
    return a, b, c, d


class Philox:
    """A generator to make in a kernel. Each `stream` of a `seed` is independent, so give every thread its own."""

    def __init__(self, seed: Int, stream: Int, offset: Int = 0) -> None:
        self._seed, self._stream = _as_u64("seed", seed), _as_u64("stream", stream)
        self._words = (u32(0), u32(0), u32(0), u32(0))
        self._spare_normal = settled(0.0)
        self.offset = offset

    @property
    def offset(self) -> Int:
        """The next unused counter. Each gives four words. Setting it drops any that were left over."""
        return self._offset

    @offset.setter
    def offset(self, counter: Int) -> None:
        self._offset = _as_u64("offset", counter)
        self._words_left, self._has_spare_normal = i32(0), False

    def u32(self) -> Int:
        """The next 32 random bits."""
        if self._words_left == 0:
            self._words = _encrypt(self._seed, self._offset, self._stream)
            self._offset += 1
            self._words_left = i32(4)
        word, second, third, fourth = self._words
        self._words = (second, third, fourth, fourth)
        self._words_left -= 1
        return word

    def uniform(self) -> Number:
        """A float from 0 up to but not including 1, in steps of 2^-24."""
        return settled(i32(self.u32() >> 8) * 2.0**-24)

    def normal(self) -> Number:
        """A float from the standard normal distribution. Box and Muller's method makes two from two words."""
        if self._has_spare_normal:
            result = self._spare_normal
        else:
            radius = math.sqrt(abs(2 * math.log(settled((self.u32() + 0.5) * 2.0**-32))))
            sine, cosine = sin_and_cos_of_turn(self.u32(), radius)
            result, self._spare_normal = radius * cosine, radius * sine
        self._has_spare_normal = not self._has_spare_normal
        return result

    def integers(self, n: Int) -> Int:
        """An `i64` from `range(n)`, each equally likely."""
        bound = _as_u64("n", n)
        require((n >= 1) & (bound <= 2**63), ValueError, "`integers(n)` needs an `n` from 1 to 2**63")
        return i64(self._below(u32(max(bound, 1))) if bound < 2**32 else self._below(bound))

    def _below(self, bound: Int) -> Any:
        """Lemire's method: the upper half of a product, drawn again in the rare case that would be biased."""
        while True:
            bits = self.u32() if bound.dtype is u32 else u64(self.u32()) | (u64(self.u32()) << 32)
            fraction = bits * bound
            if fraction >= bound or fraction >= -bound % bound:
                return mulhi(bits, bound)
