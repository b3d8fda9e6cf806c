"""`fft` and `ifft`. A length that is not a power of two becomes a convolution of one that is."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from gridwork.core.dtypes import c64, c128, f64, u64
from gridwork.core.errors import also_builtin
from gridwork.core.layout.symbolic import ceildiv
from gridwork.core.tensor.tensor import Tensor
from gridwork.ops.builtin import operands, samples
from gridwork.ops.builtin.copy import transfers
from gridwork.ops.builtin.elementwise import launch as elementwise
from gridwork.ops.builtin.fft import kernels
from gridwork.ops.builtin.fft.kernels import RADIX, RADIX_BITS, Ends
from gridwork.ops.builtin.rows import partition
from gridwork.ops.dispatch.declaring import op
from gridwork.runtime.device import Queue

_in_a_block, _one_pass, _make_chirp = map(
    partition.unchecked, (kernels.in_a_block, kernels.one_pass, kernels.make_chirp)
)
_BLOCK_BYTES, _PADDED_BYTES = 32 * 1024, 36 * 1024
_LONGEST = 1 << 30


@op("gridwork.fft", samples=samples.matrices(np.complex64))
def fft(a: Any, n: int | None = None, axis: int = -1, norm: str | None = None, out: Any = None) -> Any:
    """The discrete Fourier transform along an axis, which is first cut or padded to `n`."""
    return _transform("fft", a, n, axis, norm, out)


@op("gridwork.ifft", samples=samples.matrices(np.complex64))
def ifft(a: Any, n: int | None = None, axis: int = -1, norm: str | None = None, out: Any = None) -> Any:
    """The inverse of `fft`."""
    return _transform("ifft", a, n, axis, norm, out)


def _transform(name: str, a: Any, n: Any, axis: Any, norm: Any, out: Any) -> Any:
    x, sign = operands.numbers(name, a), -1 if name == "ifft" else 1
    axis = operands.one_axis(name, axis, x.ndim)
    n = x.shape[axis] if n is None else operands.integer(f"The `n` of `{name}`", n)
    if not 1 <= n <= _LONGEST:
        raise also_builtin(ValueError, f"`{name}` needs from 1 to 2**30 points, not {n}.")
    powers = {"backward": (1 - sign) / 2, "ortho": 0.5, "forward": (1 + sign) / 2}
    if not (norm is None or (isinstance(norm, str) and norm in powers)):
        raise also_builtin(ValueError, f'`norm` must be "backward", "ortho" or "forward", not {norm!r}.')
    dtype = c128 if x.dtype.real is f64 or x.dtype.kind in "biu" else c64
    destination = operands.Destination(name, out, (*x.shape[:axis], n, *x.shape[axis + 1 :]), dtype, x)
    if destination.tensor.size:
        queue, scale = destination.queue, n ** -powers[norm or "backward"]
        source, target = partition.side_by_side(*(operands.as_rows(queue, t, axis) for t in (x, destination.tensor)))
        (_by_convolution if n & (n - 1) else _power_of_two)(queue, source[..., :n], target, sign, scale)
    return destination.result()


def _power_of_two(queue: Queue, x: Tensor, out: Tensor, sign: int, scale: float) -> Tensor:
    outer, inner, n = out.shape
    room = _BLOCK_BYTES if queue.device.max_shared_bytes >= _PADDED_BYTES else _BLOCK_BYTES // 2
    bits, threads = n.bit_length() - 1, room // (RADIX * out.dtype.itemsize)
    radices = [RADIX] * (max(bits - 1, 0) // RADIX_BITS)
    radices.append(n >> RADIX_BITS * len(radices))
    if RADIX < n <= RADIX * threads:
        blocks, ends = ceildiv(out.size, RADIX * threads), _with_ends(queue, x, out, sign, scale, sign * scale)
        partition.launch(_in_a_block, queue, blocks, threads, *ends, bits, radices[-1], threads)
        return out
    for number, radix in enumerate(radices):
        is_last = number == len(radices) - 1
        target = out if is_last else transfers.allocate(queue, out.dtype, out.shape)
        ends = _with_ends(queue, x, target, 1 if number else sign, *((scale, sign * scale) if is_last else (1, 1)))
        blocks = ceildiv(outer * inner * n // radix, threads)
        partition.launch(_one_pass, queue, blocks, threads, *ends, bits, number * RADIX_BITS, radix)
        x = target
    return out


def _with_ends(queue: Queue, x: Tensor, out: Tensor, *factors: float) -> tuple[Tensor, Tensor, Ends]:
    read, real, imag = map(out.dtype.real, factors)
    if partition.is_cpu(queue) or not all(item.dtype is c64 and item._storage.address % 8 == 0 for item in (x, out)):
        return x, out, Ends(read, real, imag, False)
    return x.view(u64), out.view(u64), Ends(read, real, imag, True)


def _by_convolution(queue: Queue, x: Tensor, out: Tensor, sign: int, scale: float) -> Tensor:
    """Transform rows of any length, by Bluestein's algorithm."""
    (outer, inner, n), dtype = out.shape, out.dtype
    m = 1 << (2 * n - 2).bit_length()

    def new(*shape: int) -> Tensor:
        return transfers.allocate(queue, dtype, shape)

    def product(target: Tensor, a: Tensor, b: Tensor) -> Tensor:
        elementwise.launch(queue, operator.mul, target, [a, b._broadcast(a.shape, "")])
        return target

    chirp, mirrored, threads = new(n), new(1, 1, m), partition.GPU_THREADS
    partition.launch(_make_chirp, queue, ceildiv(m, threads), threads, chirp, mirrored[0, 0], dtype.real(sign))
    response = _power_of_two(queue, mirrored, new(1, 1, m), 1, 1)
    x = x if x.dtype.kind == "c" or x.dtype.bits > 8 else operands.dense_copy(queue, x, dtype.real)
    spectrum = _power_of_two(queue, product(new(*x.shape), x, chirp[: x.shape[2]]), new(outer, inner, m), 1, 1)
    convolved = _power_of_two(queue, product(spectrum, spectrum, response), new(outer, inner, m), -1, scale / m)
    return product(out, convolved[..., :n], chirp)
