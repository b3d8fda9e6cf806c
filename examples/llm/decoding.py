"""Attention for one new token of each sequence, whose keys and values lie in pages."""

import math

import numpy as np

import gridwork as gw
from gridwork import block

HEADS = 16  # At most, for each group.


@gw.kernel
def attend_to_pages(q, k, v, table, lengths, parts, logs, step: gw.Static[int]):
    """A block takes one share of a sequence, for the heads of one group."""
    group, share, sequence = gw.block_idx
    width, page, heads = gw.static((q.shape[2], k.shape[1], q.shape[1] // k.shape[2]))
    span, own = gw.ceildiv(lengths[sequence], gw.grid_dim.y * step) * step, slice(group * heads, (group + 1) * heads)
    stop, queries = min(lengths[sequence], (share + 1) * span), block.load(q[sequence, own], (HEADS, width))
    total, peak, mass = block.zeros((HEADS, width)), block.full((HEADS, 1), -math.inf), block.zeros((HEADS, 1))

    def fetch(start):
        tokens = start + block.arange(step)
        rows = np.minimum(tokens, stop - 1).map(lambda token: table[sequence, token // page] * page + token % page)
        return [block.load(t[:, :, group].reshape(-1, width), (step, width), rows=rows) for t in (k, v)]

    for start, (keys, values) in block.pipeline(range(share * span, stop, step), fetch):
        scores = np.where(start + block.arange(step) < stop, queries @ keys.T * width**-0.5, -math.inf)
        top = np.maximum(peak, scores.max(axis=1, keepdims=True))
        odds, shrink = gw.fast.exp(scores - top), gw.fast.exp(peak - top)
        total = total * shrink + odds.astype(v.dtype) @ values
        peak, mass = top, mass * shrink + odds.sum(axis=1, keepdims=True)
    block.store(parts[sequence, own, share], np.where(mass > 0, total / mass, 0))
    block.store(logs[sequence, own, share], (peak + np.log(mass))[:, 0])


@gw.kernel
def join_shares(parts, logs, out):
    place, shape = (gw.block_idx.y, gw.block_idx.x), gw.static(parts.shape[2:])
    weights = block.load(logs[place], shape[0])[:, None]
    weights = np.exp(weights - weights.max())
    block.store(out[place], (block.load(parts[place], shape) * weights).sum(axis=0) / weights.sum())


@gw.autotune(shares=[1, 2, 4, 8], step=[32, 64])
def paged_attention(q, k, v, table, lengths, out, *, shares, step):
    """`q` is (sequences, heads, width), `k` and `v` are (pages, tokens, groups, width), and `table` lists the pages."""
    (sequences, heads, width), groups, ctx = q.shape, k.shape[2], gw.DeviceContext.of(q)
    if heads > HEADS * groups:
        raise ValueError(f"A group serves at most {HEADS} heads, not {heads // groups}.")
    parts, logs = ctx.empty((sequences, heads, shares, width), gw.f32), ctx.empty((sequences, heads, shares), gw.f32)
    attend_to_pages[(groups, shares, sequences), 128](q, k, v, table, lengths, parts, logs, step)
    join_shares[(heads, sequences), 32](parts, logs, out)
