"""All have one signature, so that Triton builds its C launcher only once."""

import numpy as np
import torch
import triton
import triton.language as tl

from . import THREADS

BLOCK = tl.constexpr(THREADS)


def copy(x, out, n, width):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, i < n), i < n)


def saxpy(x, out, n, width):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(out + i, i < n) + 2.5 * tl.load(x + i, i < n), i < n)


def stencil(x, out, n, width):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    row, col = i // width, i % width
    inside = (row > 0) & (row < n - 1) & (col > 0) & (col < width - 1)
    total = tl.load(x + i, inside) + tl.load(x + i - width, inside) + tl.load(x + i + width, inside)
    tl.store(out + i, 0.2 * (total + tl.load(x + i - 1, inside) + tl.load(x + i + 1, inside)), inside)


def leaky_relu(x, out, n, width):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + i, i < n)
    tl.store(out + i, tl.where(value > 0, value, 0.01 * value), i < n)


def row_sums(x, out, n, width):
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for col in range(width):
        total += tl.load(x + row * width + col, row < n)
    tl.store(out + row * width, total, row < n)


def sigmoid(x, out, n, width):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, 1 / (1 + tl.exp(-tl.load(x + i, i < n))), i < n)


def reverse(x, out, n, width):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + (n - 1 - i), i < n), i < n)


def series(x, out, n, width):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + i, i < n)
    total = tl.zeros([BLOCK], tl.float32)
    for k in range(n // 256):
        total += tl.exp(-value * value * k) / tl.sqrt(k + 1.0)
    tl.store(out + i, total, i < n)


def prepare(name, x):
    source, out = torch.from_numpy(x).cuda(), torch.from_numpy(np.ones_like(x)).cuda()
    grid = (triton.cdiv(x.size if name == "stencil" else len(x), THREADS),)
    torch.cuda.synchronize()

    def run():
        triton.jit(globals()[name])[grid](source, out, len(x), x.shape[-1])
        torch.cuda.synchronize()

    return run, lambda: out.cpu().numpy()
