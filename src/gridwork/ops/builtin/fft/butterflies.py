"""Kernel code for all transforms: short ones in registers, twiddle factors, and reading and writing rows."""

import cmath
import math
from typing import Any, NamedTuple

from gridwork.core.dtypes import c64, f32, i32, u32, u64
from gridwork.core.tensor.annotations import CompiledIn
from gridwork.core.tensor.tensor import Tensor
from gridwork.lang.numbers.conversion import bitcast, select
from gridwork.lang.python.compile_time import comptime
from gridwork.lang.python.ranges import unroll


class Ends(NamedTuple):
    """What the imaginary parts read, and the real and imaginary parts written, are multiplied by.

    So an inverse transform conjugates what it reads and what it writes. A row that is too short is read as zeros.
    """

    read: Any
    real: Any
    imag: Any
    are_packed: CompiledIn  # Whether both tensors are `c64` viewed as `u64`, to be moved by one access.
    before: Any = None  # For a convolution: a factor for each point that is read, or none.
    after: Any = None  # Likewise for those written. Then a row may be too short, and the rest is dropped.

    def load(self, row: Tensor, index: int, dtype: Any) -> Any:
        return self.prepared(index, row[index] if index < len(row) else row.dtype(0), dtype)

    def prepared(self, index: int, value: Any, dtype: Any) -> Any:
        """The point for what was read."""
        if self.are_packed:
            value = complex(bitcast(u32(value), f32), bitcast(u32(value >> 32), f32))
        value = dtype(value)
        if self.before is not None and index < len(self.before):
            value *= self.before[index]
        return complex(value.real, value.imag * self.read)

    def store(self, row: Tensor, index: int, value: Any) -> None:
        if self.after is None or index < len(row):
            row[index] = self.finished(index, value)

    def finished(self, index: int, value: Any) -> Any:
        """What is stored for a point."""
        value = complex(value.real * self.real, value.imag * self.imag)
        if self.after is not None and index < len(self.after):
            value *= self.after[index]
        return u64(bitcast(value.imag, u32)) << 32 | u64(bitcast(value.real, u32)) if self.are_packed else value

    def dtype(self, out: Tensor) -> Any:
        return c64 if self.are_packed else out.dtype


def twiddle(turns: Any) -> Any:
    """exp(-2πi turns). Whole quarters come off exactly, which a general sine cannot do."""
    quarters = i32(turns * 4 + 0.5)
    return _turned(quarters, (turns - type(turns)(quarters) / 4) * (2 * math.pi))


def root_of_unity(power: Any, order: Any, reciprocal: Any) -> Any:
    """`twiddle(power / order)`, with the quarters taken off before anything is rounded. `reciprocal` is 1 / order."""
    real = type(reciprocal)
    quarters = i32(real(power) * reciprocal * 4 + 0.5)
    return _turned(quarters, real(4 * power - quarters * order) * reciprocal * (math.pi / 2))


def _turned(quarters: Any, angle: Any) -> Any:
    sine = cosine = type(angle)(0)
    for power in unroll(range(8 if angle.dtype.itemsize == 4 else 16, -1, -2)):
        sine = sine * (angle * angle) + comptime((-1) ** (power // 2) / math.factorial(power + 1))
        cosine = cosine * (angle * angle) + comptime((-1) ** (power // 2 + 1) / math.factorial(power + 2))
    value = complex(1 + cosine * (angle * angle), -sine * angle)
    value = select(quarters & 1 != 0, _times_minus_i(value), value)
    sign = type(angle)(1 - (quarters & 2))
    return complex(value.real * sign, value.imag * sign)


def _times_minus_i(value: Any) -> Any:
    return complex(value.imag, -value.real)


def transform(values: tuple[Any, ...]) -> tuple[Any, ...]:
    """The transform of a few values, in registers."""
    n = len(values)
    if n == 1:
        return values
    if n % 2:
        return _odd_transform(values)
    even, odd = transform(values[::2]), transform(values[1::2])
    odd = tuple([_rotated(value, k, n) for k, value in enumerate(odd)])
    return tuple([even[k] + odd[k] for k in range(n // 2)] + [even[k] - odd[k] for k in range(n // 2)])


def _odd_transform(values: tuple[Any, ...]) -> tuple[Any, ...]:
    """Points `r` and `n - r` have conjugate factors, so their sum needs only cosines, and their difference sines."""
    n = len(values)
    pairs = tuple([(values[r] + values[n - r], values[r] - values[n - r]) for r in range(1, n // 2 + 1)])
    results = [sum([pair[0] for pair in pairs], values[0])] * n
    for k in unroll(range(1, n // 2 + 1)):
        even, odd = (values[0].real, values[0].imag), (-0.0, -0.0)
        for r, (total, difference) in enumerate(pairs, 1):
            cosine, sine = comptime(_cosine_and_sine(k * r, n))
            even = even[0] + total.real * cosine, even[1] + total.imag * cosine
            odd = odd[0] + difference.imag * sine, odd[1] - difference.real * sine
        results[k], results[n - k] = complex(*even) + complex(*odd), complex(*even) - complex(*odd)
    return tuple(results)


def _cosine_and_sine(k: int, n: int) -> tuple[float, float]:
    """Of `k / n` turns. Equal ones have the same bits, so that they share a register."""
    angle = 2 * math.pi * ((k + n // 2) % n - n // 2) / n
    return math.cos(angle), math.sin(angle)


def _rotated(value: Any, k: int, n: int) -> Any:
    if k == 0:
        return value
    return _times_minus_i(value) if 4 * k == n else value * comptime(cmath.exp(-2j * math.pi * k / n))


def untangled(a: Any, b: Any, turns: Any) -> tuple[Any, Any]:
    """Terms k and n/2 - k of a transform of n real numbers, from those of their pairs'. `turns` is k / n."""
    even, odd = (a + b.conjugate()) * 0.5, (a - b.conjugate()) * twiddle(turns) * 0.5
    return complex(even.real + odd.imag, even.imag - odd.real), complex(even.real - odd.imag, -(even.imag + odd.real))


def twiddled(values: tuple[Any, ...], turns: Any) -> tuple[Any, ...]:
    """Value r times exp(-2πi r turns). Two factors are worked out afresh, to keep the chains of products short."""
    powers = [None, twiddle(turns)]
    for r in unroll(range(2, len(values))):
        part = r % 4 if r > 4 and r % 4 else 4 if r > 4 else 1
        powers.append(twiddle(turns * 4) if r == 4 else powers[r - part] * powers[part])
    return values[:1] + tuple([values[r] * powers[r] for r in range(1, len(values))])
