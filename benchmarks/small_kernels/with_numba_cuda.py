import math

import numpy as np
from numba import cuda

from . import THREADS


def copy(x, out):
    i = cuda.grid(1)
    if i < len(x):
        out[i] = x[i]


def saxpy(x, out):
    i = cuda.grid(1)
    if i < len(x):
        out[i] += 2.5 * x[i]


def stencil(x, out):
    col, row = cuda.grid(2)
    if 0 < row < x.shape[0] - 1 and 0 < col < x.shape[1] - 1:
        out[row, col] = 0.2 * (x[row, col] + x[row - 1, col] + x[row + 1, col] + x[row, col - 1] + x[row, col + 1])


def leaky_relu(x, out):
    i = cuda.grid(1)
    if i < len(x):
        out[i] = x[i] if x[i] > 0 else 0.01 * x[i]


def row_sums(x, out):
    row = cuda.grid(1)
    if row < x.shape[0]:
        total = 0.0
        for col in range(x.shape[1]):
            total += x[row, col]
        out[row, 0] = total


def sigmoid(x, out):
    i = cuda.grid(1)
    if i < len(x):
        out[i] = 1 / (1 + math.exp(-x[i]))


def reverse(x, out):
    i = cuda.grid(1)
    if i < len(x):
        out[i] = x[len(x) - 1 - i]


def series(x, out):
    i = cuda.grid(1)
    if i < len(x):
        total = 0.0
        for k in range(len(x) // 256):
            total += math.exp(-k * x[i] * x[i]) / math.sqrt(k + 1)
        out[i] = total


def prepare(name, x):
    source, out = cuda.to_device(x), cuda.to_device(np.ones_like(x))
    grid, block = ((4, 4), (16, 16)) if name == "stencil" else (-(-len(x) // THREADS), THREADS)
    cuda.synchronize()

    def run():
        cuda.jit(globals()[name])[grid, block](source, out)
        cuda.synchronize()

    return run, out.copy_to_host
