"""Transforms of rows that fit a GPU's block and are a power of two long, by Stockham's passes of radix 16.

The length is a run-time value.
"""

from typing import Any

from gridwork.core.dtypes import i32
from gridwork.core.tensor.annotations import CompiledIn
from gridwork.core.tensor.tensor import Tensor
from gridwork.lang.numbers.conversion import select
from gridwork.lang.python.ranges import unroll
from gridwork.lang.tensors.allocation import shared
from gridwork.lang.threads.indices import block_idx, global_idx, thread_idx
from gridwork.lib.scopes import barrier
from gridwork.ops.builtin.fft.butterflies import Ends, transform, twiddle, twiddled
from gridwork.ops.builtin.rows.teams import row_of

RADIX_BITS = 4
RADIX = 1 << RADIX_BITS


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
            values = twiddled(values, real(k) / real(done * RADIX))
        values = transform(values)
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
            results = transform(twiddled(values[first::count], real(lane + first * spread) * step))
            for r, value in enumerate(results):
                ends.store(target, lane + (first + r * count) * spread, value)


def _padded(slot: int) -> Any:
    """An index in shared memory, padded because the first pass's stride of 16 would meet in two banks."""
    return slot + (slot >> 5)


def make_chirp(chirp: Tensor, mirrored: Tensor, sign: Any) -> None:
    """For Bluestein's algorithm: exp(-πi sign k²/n); and its conjugate for k on both sides of 0, wrapped round."""
    n, index, real = len(chirp), global_idx.x, chirp.dtype.real
    if index < len(mirrored):
        k = min(index, len(mirrored) - index)
        value = twiddle(real(k * k % max(2 * n, 1)) / real(2 * n))
        mirrored[index] = select(k < n, complex(value.real, -sign * value.imag), chirp.dtype(0))
        if index < n:
            chirp[index] = complex(value.real, sign * value.imag)
