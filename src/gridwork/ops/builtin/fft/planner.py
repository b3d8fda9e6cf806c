"""Chooses the steps of a transform. A length with a large prime factor becomes a convolution of one with none."""

from __future__ import annotations

import itertools
import math
from typing import Any

from gridwork.core.dtypes import c64, u64
from gridwork.core.layout.layout import Layout
from gridwork.core.layout.symbolic import ceildiv
from gridwork.core.target import CPU_LINE_BYTES, WARP_SIZE
from gridwork.core.tensor.tensor import Tensor
from gridwork.ops.builtin.copy import transfers
from gridwork.ops.builtin.elementwise.launch import divisor
from gridwork.ops.builtin.fft import in_registers, kernels, mixed_radix
from gridwork.ops.builtin.fft.butterflies import Ends
from gridwork.ops.builtin.fft.mixed_radix import RADICES
from gridwork.ops.builtin.fft.steps import Step
from gridwork.ops.builtin.rows import partition
from gridwork.runtime.device import Queue
from gridwork.runtime.storage import address_of

_on_a_cpu, _in_one_thread, _make_chirp, _untangle = map(
    partition.unchecked, (mixed_radix.one_step, mixed_radix.in_one_thread, kernels.make_chirp, kernels.untangle)
)
_CPU_BYTES = 511 * 1024  # Of a block's points. Two such buffers, each with a spare point, fit its shared memory.
_GPU_BYTES, _MOST_THREADS, _FEWEST_THREADS = 64 * 1024, 512, 128
_BYTES_ACROSS = 64  # That a GPU's block moves together, where neighbours are in different butterflies.
_SECTOR = 32  # Bytes. A store of less costs as much.
_MANY_ROWS = 1024  # Fewer rows are not worth compiling a kernel for their length.
_MOST_RADIX, _MOST_PRIME_IN_REGISTERS = 16, 31
_on_a_gpu = partition.unchecked(in_registers.one_step, max_threads=_MOST_THREADS)


def transform(queue: Queue, x: Tensor, out: Tensor, n: int, sign: int, scale: float) -> None:
    """Both are (outer, inner, up to `n`), and `out` is dense. `sign` is -1 for the inverse."""
    if x.shape[1] == 1:  # So that a transposed matrix is seen to be columns.
        x, out = x.permute(1, 0, 2), out.permute(1, 0, 2)
    is_tiny = n * out.dtype.itemsize <= CPU_LINE_BYTES or n in (11, 13)  # A step has no pass of its own for those.
    if partition.is_cpu(queue) and is_tiny and x.shape[2] == n and x.shape[1] >= _MANY_ROWS:
        blocks = len(x) * ceildiv(x.shape[1], mixed_radix.ROWS_PER_BLOCK)
        ends = _with_ends(x, out, (sign, scale, sign * scale))
        partition.launch(_in_one_thread, queue, blocks, WARP_SIZE, *ends, n, out.shape[2])
    elif _can_pair(queue, x, out, n):
        _in_pairs(queue, x, out, sign, scale)
    elif _small_factors(queue, n) is None:
        _by_convolution(queue, x, out, n, sign, scale)
    else:
        no_factors = [out._view(Layout.row_major(0))] * 2  # With factors, even none, what lies past `out` is dropped.
        _directly(queue, x, out, n, sign, scale, *(no_factors if out.shape[2] < n else ()))


def _small_factors(queue: Queue, n: int) -> list[int] | None:
    """The prime factors from the greatest down, unless one is too large for a pass."""
    factors: list[int] = []
    for factor in range(2, 1 << mixed_radix.RADIX_BITS if partition.is_cpu(queue) else _MOST_PRIME_IN_REGISTERS + 1):
        while n % factor == 0:
            factors.insert(0, factor)
            n //= factor
    return factors if n == 1 else None


def _room(queue: Queue, out: Tensor) -> int:
    """The most points that a block takes."""
    most = min(_GPU_BYTES, 1 << (queue.device.max_shared_bytes * 7 // 8).bit_length() - 1)
    return (_CPU_BYTES if partition.is_cpu(queue) else most) // out.dtype.itemsize


def _can_pair(queue: Queue, x: Tensor, out: Tensor, n: int) -> bool:
    """Whether real numbers can be taken as half as many complex ones, and that saves more than a further pass costs."""
    if x.dtype is not out.dtype.real or x.shape[2] != n or out.shape[2] == n or x.strides[2] != 1:
        return False
    if partition.is_cpu(queue):  # There a copy, to align them, costs little.
        return n % 2 == 0 and (n >= 4 * WARP_SIZE or _is_one_cpu_step(queue, out, n // 2))
    return n % 2 == 0 and _are_aligned_as_pairs(x) and (n > _room(queue, out) or not _small_factors(queue, n))


def _are_aligned_as_pairs(x: Tensor) -> bool:
    strides = partition.with_usual_strides(x).strides
    return not any(number % 2 for number in (*strides[:2], address_of(x) // x.dtype.itemsize))


def _is_one_cpu_step(queue: Queue, out: Tensor, n: int) -> bool:
    fits = n <= _room(queue, out) // WARP_SIZE and out.shape[0] * out.shape[1] >= WARP_SIZE // 2
    return partition.is_cpu(queue) and fits and _small_factors(queue, n) is not None


def _in_pairs(queue: Queue, x: Tensor, out: Tensor, sign: int, scale: float) -> None:
    half, real = x.shape[2] // 2, out.dtype.real
    x = partition.with_usual_strides(x if _are_aligned_as_pairs(x) else transfers.copy_of(queue, x)).view(out.dtype)
    if _is_one_cpu_step(queue, out, half):
        return _launch_step(queue, _with_ends(x, out, (1, scale, sign * scale)), half, half, 1, are_pairs=True)
    paired = transfers.allocate(queue, out.dtype, (*x.shape[:2], half))
    transform(queue, x, paired, half, 1, 1)
    threads, turns = (WARP_SIZE, 128) if partition.is_cpu(queue) else (partition.GPU_THREADS, 1)
    pieces = ceildiv(half // 2 + 1, threads * turns)
    turns, axes = ceildiv(half // 2 + 1, threads * pieces), (divisor(x.shape[1]), divisor(pieces))
    arguments = *map(partition.with_usual_strides, (paired, out)), axes, turns, real(scale), real(sign * scale)
    return partition.launch(_untangle, queue, x.shape[0] * x.shape[1] * pieces, threads, *arguments)


def _is_columns(x: Tensor) -> bool:
    return x.shape[1] > 1 and 0 < abs(x.strides[1]) < abs(x.strides[2])


def _spare(queue: Queue, like: Tensor, n: int) -> Tensor:
    (outer, inner, _), dtype = like.shape, like.dtype
    if _is_columns(like):
        return transfers.allocate(queue, dtype, (outer, n, inner)).permute(0, 2, 1)
    return transfers.allocate(queue, dtype, (outer, inner, n))


def _lengths(factors: list[int], most: int) -> list[int]:
    """The fewest products of these that are at most `most`, or are one of them; and as even as can be."""
    for count in itertools.count(1):
        lengths = [1] * count
        for factor in factors:
            lengths[lengths.index(min(lengths))] *= factor
        if all(length <= most or length in factors for length in lengths):
            break
    return lengths


def _directly(queue: Queue, x: Tensor, out: Tensor, n: int, sign: int, scale: float, *factors: Tensor) -> Tensor:
    """The transform of `n` points. With `factors`, it is cut to `out`; see `Ends`."""
    is_cpu, size, count = partition.is_cpu(queue), out.dtype.itemsize, out.shape[0] * out.shape[1]
    is_columns, room, done = _is_columns(x) or _is_columns(out), _room(queue, out), 1
    most = room // (WARP_SIZE if is_cpu else _BYTES_ACROSS // size)  # When neighbours must be side by side.
    if is_cpu and count < WARP_SIZE // 2:  # A second step fills the lanes.
        most = min(most, max(n - 1, (1 << mixed_radix.RADIX_BITS) - 1))
    lengths = [n] if n <= room and not (is_cpu or is_columns) else _lengths(_small_factors(queue, n) or [], most)
    for number, length in enumerate(lengths):
        is_first, is_last = number == 0, number == len(lengths) - 1
        target = out if is_last else _spare(queue, out, n)
        scales = (sign if is_first else 1, *((scale, sign * scale) if is_last else (1, 1)))
        own = [item[: len(item) * is_used] for item, is_used in zip(factors, (is_first, is_last), strict=False)]
        _launch_step(queue, _with_ends(x, target, scales, *own), n, length, done)
        x, done = target, done * length
    return out


def _launch_step(
    queue: Queue, ends: tuple[Tensor, Tensor, Ends], n: int, length: int, done: int, are_pairs: bool = False
) -> None:
    (x, out, _), spread, factors = ends, n // length, _small_factors(queue, length) or []
    (outer, inner, _), is_columns = x.shape, _is_columns(out)
    count, axes = outer * inner * spread, tuple(map(divisor, (spread, inner) if is_columns else (inner, spread)))
    step = Step(length, done, spread, 0, axes, divisor(done), is_columns, is_columns or done > 1)
    if partition.is_cpu(queue):
        x, out = (item._view(Layout._trusted((*item.shape, 1), (*item.strides, 1))) for item in (x, out))
        step = step._replace(radices=_packed_radices(queue, length))
        return partition.launch(
            _on_a_cpu, queue, ceildiv(count, WARP_SIZE), WARP_SIZE, x, out, ends[2], step, are_pairs
        )
    # An odd radix goes first, since its stores meet in no bank.
    radices = sorted(_lengths(factors, _MOST_RADIX), key=lambda radix: (-(radix % 2), -radix))
    threads = max(ceildiv(length, radix * (max(radices) // radix)) for radix in radices)
    reads_across = _is_columns(x) or (spread > 1 and not is_columns)
    least = _BYTES_ACROSS // out.dtype.itemsize if reads_across or step.writes_across else 1
    least = min(least, 1 << max(_room(queue, out) // length, 1).bit_length() - 1)
    width = max(least, 1 << max(_FEWEST_THREADS // threads, 1).bit_length() - 1)
    threads = min(threads, (partition.GPU_THREADS if partition.has_fixed_blocks(queue) else _MOST_THREADS) // width)
    ways = done == 1, done * length == n, is_columns, reads_across, step.writes_across
    is_staged = not step.writes_across and threads * out.dtype.itemsize < _SECTOR < length * out.dtype.itemsize
    schedule = in_registers.Schedule(tuple(radices), width, threads, *ways, is_staged)
    return partition.launch(_on_a_gpu, queue, ceildiv(count, width), width * threads, *ends, step, schedule)


def _packed_radices(queue: Queue, length: int) -> int:
    radices = list[int]()
    for radix in RADICES:
        while length % radix == 0:
            length, radices = length // radix, [*radices, radix]
    radices = [*(_small_factors(queue, length) or ()), *radices]
    return sum(radix << mixed_radix.RADIX_BITS * place for place, radix in enumerate(radices))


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
