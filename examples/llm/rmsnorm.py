"""RMSNorm of a matrix's rows, forward and backward."""

import numpy as np

import gridwork as gw
from gridwork import block

EPSILON = 1e-5


def width_of(x):
    """The length of a row, rounded up so that the threads have equal shares."""
    return gw.static(gw.ceildiv(x.shape[1], block.size) * block.size)


@gw.kernel
def normalise(x, weight, out):
    row = block.load(x[gw.block_idx.x], width_of(x)).astype(gw.f32)
    scale = gw.rsqrt((row * row).sum() / x.shape[1] + EPSILON)
    block.store(out[gw.block_idx.x], row * scale * block.load(weight, width_of(x)))


@gw.autotune(threads=[128, 256, 512])
def rmsnorm(x, weight, out, *, threads):
    normalise[len(x), threads](x, weight, out)


@gw.kernel(min_blocks=2)
def backward(x, weight, d_out, d_x, d_weight, stages: gw.Static[int]):
    width = width_of(x)
    weights, total = block.load(weight, width), block.zeros(width)
    rows = range(gw.block_idx.x, len(x), gw.grid_dim.x)
    for i, (row, grad) in block.pipeline(rows, lambda i: [block.load(t[i], width) for t in (x, d_out)], stages):
        row, grad = row.astype(gw.f32), grad.astype(gw.f32)
        sums = np.stack([row * row, row * grad * weights]).sum(axis=1) / x.shape[1]
        scale = gw.rsqrt(sums[0] + EPSILON)
        block.store(d_x[i], (grad * weights - row * (scale * scale * sums[1])) * scale)
        total += grad * row * scale
    block.atomic_add(d_weight, total)


@gw.autotune(threads=[128, 256], stages=[3, 4])
def rmsnorm_backward(x, weight, d_out, d_x, d_weight, *, threads, stages):
    """Fill `d_x`, and add to `d_weight`, which is `f32`."""
    backward[gw.AUTO, threads](x, weight, d_out, d_x, d_weight, stages)
