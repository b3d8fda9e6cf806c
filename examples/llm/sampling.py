"""Samples a token from the `k` likeliest."""

import math

import numpy as np

import gridwork as gw
from gridwork import block

COLUMNS = 1024


@gw.kernel
def sample(logits, uniform, temperature, out):
    row, (k, depth) = logits[gw.block_idx.x], gw.static((uniform.shape[1], gw.ceildiv(logits.shape[1], COLUMNS)))
    peaks = block.full(COLUMNS, -math.inf)
    for _, part in block.pipeline(
        range(0, len(row), 8 * COLUMNS), lambda i: block.load(row[i:], 8 * COLUMNS, -math.inf)
    ):
        peaks = np.maximum(peaks, part.reshape(8, COLUMNS).max(axis=0))
    # The k greatest are all in the k columns whose peaks are greatest.
    tokens = np.argsort(-peaks)[: -(-k // 32) * 32] + COLUMNS * block.arange(-(-depth // 32) * 32)[:, None]
    left, best = tokens.map(lambda token: gw.f32(row[token]) if token < len(row) else -math.inf), (-math.inf, 0)
    for rank in range(k):
        logit = left.max()
        token = np.where(left == logit, tokens, len(row)).min()
        left = np.where(tokens == token, -math.inf, left)
        best = max(best, (logit / temperature - math.log(-math.log(uniform[gw.block_idx.x, rank])), token))
    if block.rank == 0:
        out[gw.block_idx.x] = best[1]


@gw.autotune(threads=[256, 512])
def sample_top_k(logits, uniform, temperature, out, *, threads):
    """`uniform` has `k` random numbers for each row. They pick a token by Gumbel's trick, likeliest token first."""
    sample[len(logits), threads](logits, uniform, temperature, out)
