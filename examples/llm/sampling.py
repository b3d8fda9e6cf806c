"""Samples a token from the `k` likeliest."""

import math

import numpy as np

import gridwork as gw
from gridwork import block

RUNS, RUN = 64, 128  # Each step reads so many runs of so many logits.


@gw.kernel(min_blocks=2)
def sample(logits, uniform, temperature, out):
    row, (k, steps) = logits[gw.block_idx.x], gw.static((uniform.shape[1], gw.ceildiv(logits.shape[1], RUNS * RUN)))
    peaks, starts = gw.shared(gw.f32, steps * RUNS), gw.shared(gw.i32, -(-k // 32) * 32 * 16)
    for i, part in block.pipeline(range(steps), lambda i: block.load(row[i * RUNS * RUN :], RUNS * RUN, -math.inf)):
        block.store(peaks[i * RUNS :], part.reshape(RUNS, RUN).max(axis=1))
    # The k greatest are all in the k runs whose peaks are greatest. Split those, and choose again.
    best = np.argsort(-block.load(peaks, len(peaks)))[: len(starts) // 16].astype(gw.i32) * RUN
    for parts, size in (16, 8), (8, 1):
        block.store(starts, firsts := (best[:, None] + size * block.arange(parts)).reshape(-1))
        tokens = (firsts[:, None] + block.arange(size)).reshape(-1)
        found = block.load(row, len(tokens), -math.inf, mask=tokens < len(row), rows=tokens).reshape(-1, size)
        order = np.argsort(-found.max(axis=1))[: len(starts) // 16]
        best = block.load(starts, len(order), rows=order)
    noise = np.log(-np.log(block.load(uniform[gw.block_idx.x], k)))
    scores = block.load(row, k, -math.inf, mask=best[:k] < len(row), rows=best[:k]) / temperature - noise
    block.store(out[gw.block_idx.x :], np.where(scores == scores.max(), best[:k], 0).max(keepdims=True))


@gw.autotune(threads=[256, 512])
def sample_top_k(logits, uniform, temperature, out, *, threads):
    """`uniform` has `k` random numbers for each row. They pick a token by Gumbel's trick, likeliest token first."""
    sample[len(logits), threads](logits, uniform, temperature, out)
