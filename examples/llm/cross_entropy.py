"""A language model's head and its loss together, so that the logits never reach memory."""

import math

import numpy as np
from linear import SHAPES, corner, launch, products

import gridwork as gw
from gridwork import block


@gw.kernel
def sum_logits(x, w, targets, logs, loss, rows: gw.Static[int], columns: gw.Static[int]):
    """Each block gives the logarithm of its tile's total weights, and the targets' logits that it has."""
    top, left = corner(len(x), rows, columns)
    words, wanted = left + block.arange(columns), block.load(targets[top:], rows)
    logits = np.where(words < len(w), products(x[top:], [w[left:]], (rows, columns))[0], -math.inf)
    peak = logits.max(axis=1)
    block.store(logs[top:, left // columns], peak + np.log(gw.fast.exp(logits - peak[:, None]).sum(axis=1)))
    picked = np.where(block.arange(columns).astype(gw.i32) == (wanted - left).astype(gw.i32)[:, None], logits, 0)
    block.store(loss[top:], -picked.sum(axis=1), mask=(left <= wanted) & (wanted < left + columns))


@gw.kernel
def add_totals(logs, targets, loss, words):
    row = gw.block_idx.x
    assert 0 <= targets[row] < words, "A target is not in the vocabulary"
    parts = block.load(logs[row], gw.static(gw.ceildiv(logs.shape[1], 32) * 32), fill=-math.inf)
    peak = parts.max()
    total = peak + math.log(np.exp(parts - peak).sum())
    if block.rank == 0:
        loss[row] += total


@gw.autotune(configs=SHAPES)
def linear_cross_entropy(x, w, targets, loss, *, rows, columns):
    """Fill `loss`, which is `f32`, with each row's cross-entropy of the logits `x @ w.T`."""
    logs = gw.DeviceContext.of(x).empty((len(x), gw.ceildiv(len(w), columns)), gw.f32)
    launch(sum_logits, (len(x), len(w)), rows, columns)(x, w, targets, logs, loss, rows, columns)
    add_totals[len(x), 32](logs, targets, loss, len(w))
