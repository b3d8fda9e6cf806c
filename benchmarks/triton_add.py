"""A peer for launching.py, in a file of its own because Triton looks names up in a kernel's module."""

import triton
import triton.language as tl


@triton.jit
def add(a, b, c, n, block: tl.constexpr):
    i = tl.program_id(0) * block + tl.arange(0, block)
    tl.store(c + i, tl.load(a + i, i < n) + tl.load(b + i, i < n), i < n)
