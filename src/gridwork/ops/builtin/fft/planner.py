"""Chooses the steps of a transform. A length with a large prime factor becomes a convolution of one with none."""

from __future__ import annotations

import itertools
import math
from typing import Any

from gridwork.core.dtypes import c64, u64
from gridwork.core.layout.layout import Layout
from gridwork.core.layout.symbolic import ceildiv
from gridwork.core.target import WARP_SIZE
from gridwork.core.tensor.tensor import Tensor
from gridwork.ops.builtin.copy import transfers
from gridwork.ops.builtin.elementwise.launch import divisor
from gridwork.ops.builtin.fft import kernels, mixed_radix
from gridwork.ops.builtin.fft.butterflies import Ends
from gridwork.ops.builtin.fft.kernels import RADIX, RADIX_BITS
from gridwork.ops.builtin.fft.mixed_radix import RADICES
from gridwork.ops.builtin.fft.steps import Step
from gridwork.ops.builtin.rows import partition
from gridwork.runtime.device import Queue

_in_a_block, _one_step, _make_chirp = map(
    partition.unchecked, (kernels.in_a_block, mixed_radix.one_step, kernels.make_chirp)
)
_BLOCK_BYTES, _PADDED_BYTES = 32 * 1024, 36 * 1024
_CPU_BYTES = 256 * 1024  # Of a block's points. It has two such buffers, which fit the second-level cache.
_SECTOR_BYTES = 32
_POINTS_PER_THREAD = 8


def transform(queue: Queue, x: Tensor, out: Tensor, n: int, sign: int, scale: float) -> None:
    """Both are (outer, inner, up to `n`), and `out` is dense. `sign` is -1 for the inverse."""
    if x.shape[1] == 1:  # So that a transposed matrix is seen to be columns.
        x, out = x.permute(1, 0, 2), out.permute(1, 0, 2)
    if _small_factors(n) is None:
        _by_convolution(queue, x, out, n, sign, scale)
    else:
        no_factors = [out._view(Layout.row_major(0))] * 2  # With factors, even none, what lies past `out` is dropped.
        _directly(queue, x, out, n, sign, scale, *(no_factors if out.shape[2] < n else ()))


def _small_factors(n: int) -> list[int] | None:
    """The prime factors from the greatest down, unless one is too large for a pass."""
    factors: list[int] = []
    for factor in range(2, 1 << mixed_radix.RADIX_BITS):
        while n % factor == 0:
            factors.insert(0, factor)
            n //= factor
    return factors if n == 1 else None


def _is_columns(x: Tensor) -> bool:
    return x.shape[1] > 1 and 0 < abs(x.strides[1]) < abs(x.strides[2])


def _spare(queue: Queue, like: Tensor, n: int) -> Tensor:
    (outer, inner, _), dtype = like.shape, like.dtype
    if _is_columns(like):
        return transfers.allocate(queue, dtype, (outer, n, inner)).permute(0, 2, 1)
    return transfers.allocate(queue, dtype, (outer, inner, n))


def _lengths(n: int, most: int) -> list[int]:
    """The fewest factors of `n` that are at most `most`, and as even as can be."""
    for count in itertools.count(1):
        lengths = [1] * count
        for factor in _small_factors(n) or ():
            lengths[lengths.index(min(lengths))] *= factor
        if max(lengths) <= max(most, (1 << mixed_radix.RADIX_BITS) - 1):
            break
    return lengths


def _directly(queue: Queue, x: Tensor, out: Tensor, n: int, sign: int, scale: float, *factors: Tensor) -> Tensor:
    """The transform of `n` points. With `factors`, it is cut to `out`; see `Ends`."""
    is_cpu, size, count = partition.is_cpu(queue), out.dtype.itemsize, out.shape[0] * out.shape[1]
    is_columns, shared = _is_columns(x) or _is_columns(out), queue.device.max_shared_bytes
    threads = (_BLOCK_BYTES if shared >= _PADDED_BYTES else _BLOCK_BYTES // 2) // (RADIX * size)
    if not (is_cpu or is_columns or n & n - 1) and RADIX < n <= RADIX * threads:
        bits, ends = n.bit_length() - 1, _with_ends(x, out, (sign, scale, sign * scale), *factors)
        last = n >> (bits - 1) // RADIX_BITS * RADIX_BITS
        partition.launch(_in_a_block, queue, ceildiv(count * n, RADIX * threads), threads, *ends, bits, last, threads)
        return out
    room = (_CPU_BYTES if is_cpu else min(_BLOCK_BYTES, 1 << (shared * 15 // 32).bit_length() - 1)) // size
    most = room // (WARP_SIZE if is_cpu else _SECTOR_BYTES // size)  # When neighbours must be side by side.
    if is_cpu and count < WARP_SIZE // 2:  # A second step fills the lanes.
        most = min(most, n - 1)
    lengths, done = [n] if n <= room and not (is_cpu or is_columns) else _lengths(n, most), 1
    for number, length in enumerate(lengths):
        is_first, is_last = number == 0, number == len(lengths) - 1
        target = out if is_last else _spare(queue, out, n)
        scales = (sign if is_first else 1, *((scale, sign * scale) if is_last else (1, 1)))
        own = [item[: len(item) * is_used] for item, is_used in zip(factors, (is_first, is_last), strict=False)]
        _launch_step(queue, _with_ends(x, target, scales, *own), n, length, done, room)
        x, done = target, done * length
    return out


def _launch_step(queue: Queue, ends: tuple[Tensor, Tensor, Ends], n: int, length: int, done: int, room: int) -> None:
    (x, out, _), spread = ends, n // length
    (outer, inner, _), is_columns = x.shape, _is_columns(out)
    count = outer * inner * spread
    reads_across, writes_across = _is_columns(x) or (spread > 1 and not is_columns), is_columns or done > 1
    if partition.is_cpu(queue):
        width, threads = WARP_SIZE, WARP_SIZE
    else:
        # Small blocks overlap each other's waits, but across memory a wider one wastes less of each line.
        points = min(
            room if reads_across or writes_across else room // 2, max(count * length // queue.device.compute_units, 512)
        )
        width = min(1 << max(points // length, 1).bit_length() - 1, partition.GPU_THREADS)
        is_large = width * length > _POINTS_PER_THREAD * partition.GPU_THREADS and not partition.has_fixed_blocks(queue)
        threads = partition.GPU_THREADS * (1 + is_large)
    rest, radices = length, list[int]()
    for radix in RADICES:
        while rest % radix == 0:
            rest, radices = rest // radix, [*radices, radix]
    radices = [*(_small_factors(rest) or ()), *radices]
    packed = sum(radix << mixed_radix.RADIX_BITS * place for place, radix in enumerate(radices))
    axes = tuple(map(divisor, (spread, inner) if is_columns else (inner, spread)))
    sizes = length, done, spread, packed, width.bit_length() - 1
    step = Step(*sizes, axes, divisor(done), is_columns, reads_across, writes_across)
    x, out = (item._view(Layout._trusted((*item.shape, 1), (*item.strides, 1))) for item in (x, out))
    partition.launch(_one_step, queue, ceildiv(count, width), threads, x, out, ends[2], step)


def _with_ends(x: Tensor, out: Tensor, scales: Any, *factors: Tensor) -> tuple[Tensor, Tensor, Ends]:
    read, real, imag = map(out.dtype.real, scales)
    x, out = map(partition.with_usual_strides, (x, out))
    if not all(item.dtype is c64 and item._storage.address % 8 == 0 for item in (x, out)):
        return x, out, Ends(read, real, imag, False, *factors)
    return x.view(u64), out.view(u64), Ends(read, real, imag, True, *factors)


def _convolution_length(least: int, is_cpu: bool) -> int:
    """The shortest with factors of 2, 3 and 5; but a power of two is worth being somewhat longer on a GPU."""
    power = 1 << (least - 1).bit_length()
    shortest = min(odd << (ceildiv(least, odd) - 1).bit_length() for odd in (1, 3, 5, 9, 15))
    return shortest if is_cpu or power > math.ceil(1.4 * shortest) else power


def _by_convolution(queue: Queue, x: Tensor, out: Tensor, n: int, sign: int, scale: float) -> Tensor:
    """Bluestein's algorithm. Its three multiplications are done as the two transforms read and write."""
    m, dtype, threads = _convolution_length(2 * n - 1, partition.is_cpu(queue)), out.dtype, partition.GPU_THREADS
    chirp, mirrored, response = (transfers.allocate(queue, dtype, shape) for shape in ((n,), (1, 1, m), (1, 1, m)))
    partition.launch(_make_chirp, queue, ceildiv(m, threads), threads, chirp, mirrored[0, 0], dtype.real(sign))
    _directly(queue, mirrored, response, m, 1, 1)
    spectrum = _directly(queue, x, _spare(queue, out, m), m, 1, 1, chirp, response[0, 0])
    return _directly(queue, spectrum, out, m, -1, scale / m, chirp[:0], chirp)
