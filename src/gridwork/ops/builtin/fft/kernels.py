"""Fourier transforms of rows whose length is a power of two, by Stockham's passes of radix 16.

The length is a run-time value. A row of `x` is cut, or padded with zeros, to the length of `out`. An inverse transform
conjugates what it reads and what it writes.
"""

import cmath
import math
from typing import Any, NamedTuple

from gridwork.core.dtypes import c64, f32, i32, u32, u64
from gridwork.core.tensor.annotations import CompiledIn
from gridwork.core.tensor.tensor import Tensor
from gridwork.lang.numbers.conversion import bitcast, select
from gridwork.lang.python.compile_time import comptime
from gridwork.lang.python.ranges import unroll
from gridwork.lang.tensors.allocation import shared
from gridwork.lang.threads.indices import block_idx, global_idx, thread_idx
from gridwork.lib.scopes import barrier
from gridwork.ops.builtin.rows.teams import row_of

RADIX_BITS = 4
RADIX = 1 << RADIX_BITS


class Ends(NamedTuple):
    """What the imaginary parts read, and the real and imaginary parts written, are multiplied by."""

    read: Any
    real: Any
    imag: Any
    are_packed: CompiledIn  # Whether both tensors are `c64` viewed as `u64`, to be moved by one access.

    def load(self, row: Tensor, index: int, dtype: Any) -> Any:
        value = row[index] if index < len(row) else row.dtype(0)
        if self.are_packed:
            value = complex(bitcast(u32(value), f32), bitcast(u32(value >> 32), f32))
        value = dtype(value)
        return complex(value.real, value.imag * self.read)

    def store(self, row: Tensor, index: int, value: Any) -> None:
        real, imag = value.real * self.real, value.imag * self.imag
        row[index] = u64(bitcast(imag, u32)) << 32 | u64(bitcast(real, u32)) if self.are_packed else complex(real, imag)

    def dtype(self, out: Tensor) -> Any:
        return c64 if self.are_packed else out.dtype


def _twiddle(turns: Any) -> Any:
    """exp(-2πi turns). Whole quarters come off exactly, which a general sine cannot do."""
    real = type(turns)
    quarters = i32(turns * 4 + 0.5)
    angle = (turns - real(quarters) / 4) * (2 * math.pi)
    sine = cosine = real(0)
    for power in unroll(range(8 if turns.dtype.itemsize == 4 else 16, -1, -2)):
        sine = sine * (angle * angle) + comptime((-1) ** (power // 2) / math.factorial(power + 1))
        cosine = cosine * (angle * angle) + comptime((-1) ** (power // 2 + 1) / math.factorial(power + 2))
    value = complex(1 + cosine * (angle * angle), -sine * angle)
    value = select(quarters & 1 != 0, _times_minus_i(value), value)
    return select(quarters & 2 != 0, -value, value)


def _times_minus_i(value: Any) -> Any:
    return complex(value.imag, -value.real)


def _transform(values: tuple[Any, ...]) -> tuple[Any, ...]:
    """The transform of a few values, in registers."""
    n = len(values)
    if n == 1:
        return values
    even, odd = _transform(values[::2]), _transform(values[1::2])
    odd = tuple([_rotated(value, k, n) for k, value in enumerate(odd)])
    return tuple([even[k] + odd[k] for k in range(n // 2)] + [even[k] - odd[k] for k in range(n // 2)])


def _rotated(value: Any, k: int, n: int) -> Any:
    if k == 0:
        return value
    return _times_minus_i(value) if 4 * k == n else value * comptime(cmath.exp(-2j * math.pi * k / n))


def _twiddled(values: tuple[Any, ...], turns: Any) -> tuple[Any, ...]:
    """Value r times exp(-2πi r turns). Two factors are worked out afresh, to keep the chains of products short."""
    powers = [None, _twiddle(turns)]
    for r in unroll(range(2, len(values))):
        part = r % 4 if r > 4 and r % 4 else 4 if r > 4 else 1
        powers.append(_twiddle(turns * 4) if r == 4 else powers[r - part] * powers[part])
    return values[:1] + tuple([values[r] * powers[r] for r in range(1, len(values))])


def in_a_block(x: Tensor, out: Tensor, ends: Ends, bits: int, last: CompiledIn, threads: CompiledIn) -> None:
    """Transform one or more rows in each block, 16 numbers to a thread. `last` is the radix of the last pass."""
    dtype, real, spread_bits = ends.dtype(out), ends.dtype(out).real, i32(bits - RADIX_BITS) & 15
    spread, me = i32(1) << spread_bits, i32(thread_idx.x)
    row, lane = block_idx.x * (threads >> spread_bits) + (me >> spread_bits), me & spread - 1
    has_row, base = row < out.shape[0] * out.shape[1], (me - lane) * RADIX
    source = row_of(x, row * has_row)
    values = tuple([ends.load(source, lane + r * spread, dtype) for r in range(RADIX)])

    parts, done_bits = shared(real, (2, threads * (RADIX + 1) + threads // 2)), i32(0)
    while done_bits < spread_bits:
        done = i32(1) << done_bits
        k = lane & done - 1
        if done_bits:
            values = _twiddled(values, real(k) / real(done * RADIX))
        values = _transform(values)
        barrier()
        for r, value in enumerate(values):
            slot = _padded(base + (lane - k) * RADIX + k + r * done)
            parts[0, slot], parts[1, slot] = value.real, value.imag
        barrier()
        slots = [_padded(base + lane + r * spread) for r in range(RADIX)]
        values = tuple([complex(parts[0, slot], parts[1, slot]) for slot in slots])
        done_bits += RADIX_BITS

    if has_row:
        target, count, step = row_of(out, row), RADIX // last, 1 / real(spread * RADIX)
        for first in unroll(range(count)):
            results = _transform(_twiddled(values[first::count], real(lane + first * spread) * step))
            for r, value in enumerate(results):
                ends.store(target, lane + (first + r * count) * spread, value)


def _padded(slot: int) -> Any:
    """An index in shared memory, padded because the first pass's stride of 16 would meet in two banks."""
    return slot + (slot >> 5)


def one_pass(x: Tensor, out: Tensor, ends: Ends, bits: int, done_bits: int, radix: CompiledIn) -> None:
    """Join `radix` transforms of length `2**done_bits`, of a row of `2**bits`, through global memory."""
    spread_bits = (bits - (radix.bit_length() - 1)) & 63
    spread, done, real = 1 << spread_bits, 1 << (done_bits & 63), ends.dtype(out).real
    row, lane = global_idx.x >> spread_bits, global_idx.x & spread - 1
    if row < out.shape[0] * out.shape[1]:
        source, target, k = row_of(x, row), row_of(out, row), lane & done - 1
        values = tuple([ends.load(source, lane + r * spread, ends.dtype(out)) for r in range(radix)])
        if radix > 1:
            values = _transform(_twiddled(values, real(k) / real(done * radix)))
        for r, value in enumerate(values):
            ends.store(target, (lane - k) * radix + k + r * done, value)


def make_chirp(chirp: Tensor, mirrored: Tensor, sign: Any) -> None:
    """For Bluestein's algorithm: exp(-πi sign k²/n); and its conjugate for k on both sides of 0, wrapped round."""
    n, index, real = len(chirp), global_idx.x, chirp.dtype.real
    if index < len(mirrored):
        k = min(index, len(mirrored) - index)
        value = _twiddle(real(k * k % max(2 * n, 1)) / real(2 * n))
        mirrored[index] = select(k < n, complex(value.real, -sign * value.imag), chirp.dtype(0))
        if index < n:
            chirp[index] = complex(value.real, sign * value.imag)
