"""What the programs share."""

import numba
import numpy as np
from numba import float32 as f32
from numba import uint32 as u32
from numba import uint64 as u64

parallel = numba.njit(parallel=True, fastmath=True, error_model="numpy", cache=True)
helper = numba.njit(fastmath=True, error_model="numpy", forceinline=True, cache=True)

PARTS = numba.config.NUMBA_NUM_THREADS  # Numba has no atomics, so each thread scatters into a copy of its own.


@helper
def philox(seed, stream, counter):
    k0, k1, a, b, c, d = u32(seed), u32(0), u32(counter), u32(0), u32(stream), u32(0)
    for _ in range(10):
        p, q = u64(a) * u64(0xD2511F53), u64(c) * u64(0xCD9E8D57)
        a, b, c, d = u32(u32(q >> u64(32)) ^ b ^ k0), u32(q), u32(u32(p >> u64(32)) ^ d ^ k1), u32(p)
        k0, k1 = u32(k0 + u32(0x9E3779B9)), u32(k1 + u32(0xBB67AE85))
    return a, b, c, d


@helper
def uniform(word):
    return f32(word >> 8) * f32(2.0**-24)


@helper
def from_bf16(bits):
    return np.uint32(u32(bits) << 16).view(np.float32)


@helper
def to_bf16(x):
    bits = np.float32(x).view(np.uint32)
    return numba.uint16((bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
