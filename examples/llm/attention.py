"""Flash attention, forward and backward.

`q` is (batch, heads, queries, width), and `k` and `v` are (batch, groups, keys, width), where the groups share the
heads equally. `lengths`, if given, says how many keys each sequence has. With `causal`, the last query sees all of
`k`, and each one before it sees one key fewer.
"""

import math

import numpy as np

import gridwork as gw
from gridwork import block


@gw.kernel
def attend(q, k, v, out, lse, lengths, causal: gw.Static[bool], rows: gw.Static[int], step: gw.Static[int]):
    first, head, batch = (gw.grid_dim.x - 1 - gw.block_idx.x) * rows, gw.block_idx.y, gw.block_idx.z
    width, group = gw.static(q.shape[3]), head * k.shape[1] // q.shape[1]
    length, lead = k.shape[2] if lengths is None else lengths[batch], k.shape[2] - q.shape[2]
    queries, scale = block.load(q[batch, head, first:], (rows, width)), width**-0.5 / math.log(2)
    total, peak, mass = block.zeros((rows, width)), block.full((rows, 1), -math.inf), block.zeros((rows, 1))

    def fetch(start):
        return [block.load(t[batch, group, start:length], (step, width)) for t in (k, v)]

    stop = min(length, lead + first + rows) if causal else length
    for start, (keys, values) in block.pipeline(range(0, stop, step), fetch):
        columns = start + block.arange(step)
        is_seen = (columns < length) & (columns <= lead + first + block.arange(rows)[:, None] if causal else True)
        scores = np.where(is_seen, queries @ keys.T, -math.inf)
        top = np.maximum(peak, scores.max(axis=1, keepdims=True) * scale)
        odds, shrink = gw.fast.exp2(gw.fma(scores, scale, -top)), gw.fast.exp2(peak - top)
        total = total * shrink + odds.astype(v.dtype) @ values
        peak, mass = top, mass * shrink + odds.sum(axis=1, keepdims=True)
    block.store(out[batch, head, first:], total * (1 / mass))
    block.store(lse[batch, head, first:], (peak + np.log2(mass))[:, 0])


@gw.autotune(
    configs=[
        {"rows": 128, "step": 128},
        {"rows": 128, "step": 64},
        {"rows": 192, "step": 128},
        {"rows": 64, "step": 64},
    ]
)
def attention(q, k, v, out, lse, lengths=None, causal=False, *, rows, step):
    """Fill `out`, and `lse` with the base-2 logarithm of each query's total weight."""
    batch, heads, count, _ = q.shape
    attend[(gw.ceildiv(count, rows), heads, batch), 2 * rows](q, k, v, out, lse, lengths, causal, rows, step)


@gw.kernel
def start_backward(out, d_out, delta, d_q):
    place, width = (gw.block_idx.z, gw.block_idx.y, slice(gw.block_idx.x * 64, None)), gw.static(out.shape[3])
    products = block.load(out[place], (64, width)).astype(gw.f32) * block.load(d_out[place], (64, width))
    block.store(delta[place], products.sum(axis=1))
    block.store(d_q[place], block.zeros((64, width)))


@gw.kernel
def backward(
    q,
    k,
    v,
    lse,
    d_out,
    delta,
    d_q,
    d_k,
    d_v,
    lengths,
    causal: gw.Static[bool],
    rows: gw.Static[int],
    step: gw.Static[int],
):
    """A block takes `rows` keys, and goes through the queries of each head that they serve."""
    first, group, batch = gw.block_idx.x * rows, gw.block_idx.y, gw.block_idx.z
    width, heads = gw.static(q.shape[3]), q.shape[1] // k.shape[1]
    length, lead = k.shape[2] if lengths is None else lengths[batch], k.shape[2] - q.shape[2]
    keys, values = [block.load(t[batch, group, first:length], (rows, width)) for t in (k, v)]
    d_keys, d_values, own = block.zeros((rows, width)), block.zeros((rows, width)), first + block.arange(rows)[:, None]
    begin = max(first - lead, 0) // step * step if causal else 0
    for head in range(group * heads, (group + 1) * heads):

        def fetch(start, head=head):
            tiles = [block.load(t[batch, head, start:], (step, width)) for t in (q, d_out)]
            return *tiles, *[block.load(t[batch, head, start:], step) for t in (lse, delta)]

        for start, (queries, grads, logs, deltas) in block.pipeline(range(begin, q.shape[2], step), fetch):
            scores, d_odds = keys @ queries.T, values @ grads.T
            odds = gw.fast.exp2(gw.fma(scores, width**-0.5 / math.log(2), -logs))
            odds = np.where((own < length) & (own <= lead + start + block.arange(step) if causal else True), odds, 0)
            d_scores = (odds * (d_odds - deltas)).astype(q.dtype)
            d_values += odds.astype(q.dtype) @ grads
            d_queries = d_scores.T @ keys
            d_keys += d_scores @ queries
            block.atomic_add(d_q[batch, head, start:], d_queries * width**-0.5)
    block.store(d_k[batch, group, first:], d_keys * width**-0.5)
    block.store(d_v[batch, group, first:], d_values)


@gw.autotune(
    configs=[{"rows": 128, "step": 64}, {"rows": 128, "step": 128}, {"rows": 128, "step": 32}, {"rows": 64, "step": 32}]
)
def attention_backward(q, k, v, out, lse, d_out, d_q, d_k, d_v, lengths=None, causal=False, *, rows, step):
    """Fill `d_q`, `d_k` and `d_v`, given what `attention` made, and the gradient of its `out`."""
    (batch, heads, count, _), ctx = q.shape, gw.DeviceContext.of(q)
    delta, sums = ctx.empty(lse.shape, gw.f32), ctx.empty(q.shape, gw.f32)
    start_backward[(gw.ceildiv(count, 64), heads, batch), 256](out, d_out, delta, sums)
    grid = gw.ceildiv(k.shape[2], rows), k.shape[1], batch
    backward[grid, 2 * rows](q, k, v, lse, d_out, delta, sums, d_k, d_v, lengths, causal, rows, step)
    gw.Tensor(d_q)[...] = sums
