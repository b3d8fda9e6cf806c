"""What goes before a convolution's transforms, and after that of real numbers."""

from typing import Any

from gridwork.core.tensor.tensor import Tensor
from gridwork.lang.numbers.conversion import select
from gridwork.lang.threads.indices import block_dim, block_idx, global_idx, thread_idx
from gridwork.ops.builtin.elementwise.kernels import coordinates
from gridwork.ops.builtin.fft.butterflies import twiddle, untangled


def make_chirp(chirp: Tensor, mirrored: Tensor, sign: Any) -> None:
    """For Bluestein's algorithm: exp(-πi sign k²/n); and its conjugate for k on both sides of 0, wrapped round."""
    n, index, real = len(chirp), global_idx.x, chirp.dtype.real
    if index < len(mirrored):
        k = min(index, len(mirrored) - index)
        value = twiddle(real(k * k % max(2 * n, 1)) / real(2 * n))
        mirrored[index] = select(k < n, complex(value.real, -sign * value.imag), chirp.dtype(0))
        if index < n:
            chirp[index] = complex(value.real, sign * value.imag)


def untangle(paired: Tensor, out: Tensor, inner_axes: Any, turns: int, real: Any, imag: Any) -> None:
    """The first half of a transform of real numbers, from that of their pairs as complex ones.

    A block takes `turns` stretches of one row. The parts of the results are multiplied by `real` and `imag`.
    """
    (outer, inner, piece), half = coordinates(block_idx.x, inner_axes), paired.shape[2]
    source, target, kind = paired[outer, inner], out[outer, inner], out.dtype.real
    for turn in range(turns):
        if (k := (piece * turns + turn) * block_dim.x + thread_idx.x) <= half // 2:
            low, high = untangled(source[k], source[half - k if k else 0], kind(k) / kind(2 * half))
            target[k] = complex(low.real * real, low.imag * imag)
            if 2 * k != half:
                target[half - k] = complex(high.real * real, high.imag * imag)
