"""Rotary position embeddings."""

import numpy as np

import gridwork as gw
from gridwork import block


@gw.kernel
def rotate(x, positions, frequencies, out):
    token, (heads, half) = gw.block_idx.x, gw.static((x.shape[1], x.shape[2] // 2))
    angles = block.load(frequencies, half) * positions[token]
    low, high = block.load(x[token], (heads, half)), block.load(x[token, :, half:], (heads, half))
    cos, sin = np.cos(angles), np.sin(angles)
    block.store(out[token], low * cos - high * sin)
    block.store(out[token, :, half:], high * cos + low * sin)


@gw.autotune(threads=[32, 64, 128])
def rope(x, positions, frequencies, out, *, threads):
    """Turn each pair of the two halves of `x`, which is (tokens, heads, width), by its position times its frequency."""
    rotate[len(x), threads](x, positions, frequencies, out)
