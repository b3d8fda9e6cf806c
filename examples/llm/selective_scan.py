"""Mamba's selective scan: `h = exp(delta * a) * h + delta * x * b`, and `out = h @ c`, along each sequence."""

import math

import numpy as np

import gridwork as gw
from gridwork import block


@gw.kernel
def scan(x, delta, a, b, c, out, channels: gw.Static[int], step: gw.Static[int]):
    first, batch, states = gw.block_idx.x * channels, gw.block_idx.y, gw.static(a.shape[1])
    rates, state = block.load(a[first:].T, (states, channels)) / math.log(2), block.zeros((states, channels))

    def fetch(t):
        wide = [block.load(array[batch, t:, first:], (step, channels)) for array in (x, delta)]
        return *wide, *[block.load(array[batch, t:], (step, states)) for array in (b, c)]

    for t, (inputs, deltas, into, out_of) in block.pipeline(range(0, x.shape[1], step), fetch):
        deltas, into = deltas.astype(gw.f32), into[:, :, None]
        decay, added = gw.fast.exp2(deltas[:, None] * rates), (deltas * inputs)[:, None] * into
        added = np.concatenate([decay[:1] * state + added[:1], added[1:]])
        _, history = gw.scan((decay, added), lambda p, q: (p[0] * q[0], p[1] * q[0] + q[1]), axis=0)
        block.store(out[batch, t:, first:], (history * out_of[:, :, None]).sum(axis=1))
        state = history[-1]


@gw.autotune(
    configs=[
        {"channels": 8, "step": 32, "threads": 32},
        {"channels": 16, "step": 16, "threads": 64},
        {"channels": 32, "step": 8, "threads": 32},
    ]
)
def selective_scan(x, delta, a, b, c, out, *, channels, step, threads):
    """`a` is (channels, states), `b` and `c` are (batch, length, states), and the rest (batch, length, channels)."""
    scan[(gw.ceildiv(x.shape[2], channels), len(x)), threads](x, delta, a, b, c, out, channels, step)
