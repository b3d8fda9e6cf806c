"""Flash attention from `gw.block.matmul`: softmax(q @ k.T / sqrt(d)) @ v, without ever storing the scores."""

import math

import numpy as np

import gridwork as gw

TILE, DEPTH = 64, 64
HEADS, QUERIES, KEYS = gw.Dim("heads"), gw.Dim("queries"), gw.Dim("keys")
Queries = gw.Tensor[gw.f16, HEADS, QUERIES, DEPTH]
Keys = gw.Tensor[gw.f16, HEADS, KEYS, DEPTH]


def tile(dtype, columns):
    return gw.shared(dtype, (TILE, columns + 8))[:, :columns]  # The padding avoids bank conflicts.


@gw.kernel
def attention(q: Queries, k: Keys, v: Keys, out: Queries):
    """A block takes one tile of one head's queries through all of the keys."""
    head, first, group = gw.block_idx.y, gw.block_idx.x * TILE, gw.warp.split(4)
    queries, keys, values, odds = tile(gw.f16, DEPTH), tile(gw.f16, DEPTH), tile(gw.f16, DEPTH), tile(gw.f16, TILE)
    scores, total = tile(gw.f32, TILE), tile(gw.f32, DEPTH)
    peak, mass, shrink = gw.shared(gw.f32, TILE), gw.shared(gw.f32, TILE), gw.shared(gw.f32, TILE)
    gw.block.copy(queries, q[head, first : first + TILE], fill=0)
    for memory, value in ((total, 0), (mass, 0), (peak, -math.inf)):
        gw.block.fill(memory, value)
    for start in range(0, k.shape[1], TILE):
        gw.block.copy(keys, k[head, start : start + TILE], fill=0)
        gw.block.copy(values, v[head, start : start + TILE], fill=0)
        gw.block.matmul(queries, keys.T, scores, alpha=DEPTH**-0.5)
        for row in gw.block.range(TILE, by=group):
            columns = [group.rank + j for j in range(0, TILE, 4)]
            mine = [scores[row, col] if start + col < k.shape[1] else -math.inf for col in columns]
            highest = group.max(max(peak[row], *mine))
            weights = [gw.fast.exp(score - highest) for score in mine]
            for col, weight in zip(columns, weights, strict=True):
                odds[row, col] = weight
            added = group.sum(sum(weights))
            if group.rank == 0:  # What was summed so far was relative to a lower peak.
                shrink[row] = gw.fast.exp(peak[row] - highest)
                peak[row], mass[row] = highest, mass[row] * shrink[row] + added
        gw.block.matmul(odds, values, total, epilogue=lambda x, row, col: x + shrink[row] * total[row, col])
    result = out[head, first : first + TILE]
    gw.block.copy(result, (total / mass[:, None])[: len(result)])


if __name__ == "__main__":
    ctx, random = gw.DeviceContext(), np.random.default_rng(0)
    q, k, v = (random.standard_normal((3, length, DEPTH)).astype(np.float16) for length in (150, 200, 200))
    out = np.zeros_like(q)
    attention[(gw.ceildiv(q.shape[1], TILE), len(q)), 256, ctx](q, k, v, out)

    odds = np.exp(q.astype(float) @ k.astype(float).mT / math.sqrt(DEPTH))
    error = abs(out - odds / odds.sum(axis=-1, keepdims=True) @ v).max()
    assert error < 2e-3
    print(f"Attention on {ctx.device.name} is within {error:.1e} of NumPy's")
