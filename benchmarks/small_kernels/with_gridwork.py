import math

import numpy as np

import gridwork as gw

from . import THREADS


def copy(x, out):
    i = gw.global_idx.x
    if i < len(x):
        out[i] = x[i]


def saxpy(x, out):
    i = gw.global_idx.x
    if i < len(x):
        out[i] += 2.5 * x[i]


def stencil(x, out):
    row, col = gw.global_idx.y, gw.global_idx.x
    if 0 < row < x.shape[0] - 1 and 0 < col < x.shape[1] - 1:
        out[row, col] = 0.2 * (x[row, col] + x[row - 1, col] + x[row + 1, col] + x[row, col - 1] + x[row, col + 1])


def leaky_relu(x, out):
    i = gw.global_idx.x
    if i < len(x):
        out[i] = x[i] if x[i] > 0 else 0.01 * x[i]


def row_sums(x, out):
    row = gw.global_idx.x
    if row < x.shape[0]:
        total = 0.0
        for col in range(x.shape[1]):
            total += x[row, col]
        out[row, 0] = total


def sigmoid(x, out):
    i = gw.global_idx.x
    if i < len(x):
        out[i] = 1 / (1 + math.exp(-x[i]))


def reverse(x, out):
    i = gw.global_idx.x
    if i < len(x):
        out[i] = x[len(x) - 1 - i]


def series(x, out):
    i = gw.global_idx.x
    if i < len(x):
        total = 0.0
        for k in range(len(x) // 256):
            total += math.exp(-k * x[i] * x[i]) / math.sqrt(k + 1)
        out[i] = total


def prepare(name, x, ctx):
    source, out = ctx.tensor(x), ctx.tensor(np.ones_like(x))
    grid, block = ((4, 4), (16, 16)) if name == "stencil" else (gw.ceildiv(len(x), THREADS), THREADS)
    ctx.synchronize()

    def run():
        gw.kernel(globals()[name])[grid, block, ctx](source, out)
        ctx.synchronize()

    return run, out.numpy
