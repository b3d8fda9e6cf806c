import math

import numba
import numpy as np


def copy(x, out):
    for i in range(len(x)):
        out[i] = x[i]


def saxpy(x, out):
    for i in range(len(x)):
        out[i] += 2.5 * x[i]


def stencil(x, out):
    for row in range(1, x.shape[0] - 1):
        for col in range(1, x.shape[1] - 1):
            out[row, col] = 0.2 * (x[row, col] + x[row - 1, col] + x[row + 1, col] + x[row, col - 1] + x[row, col + 1])


def leaky_relu(x, out):
    for i in range(len(x)):
        out[i] = x[i] if x[i] > 0 else 0.01 * x[i]


def row_sums(x, out):
    for row in range(x.shape[0]):
        total = 0.0
        for col in range(x.shape[1]):
            total += x[row, col]
        out[row, 0] = total


def sigmoid(x, out):
    for i in range(len(x)):
        out[i] = 1 / (1 + math.exp(-x[i]))


def reverse(x, out):
    for i in range(len(x)):
        out[i] = x[len(x) - 1 - i]


def series(x, out):
    for i in range(len(x)):
        total = 0.0
        for k in range(len(x) // 256):
            total += math.exp(-k * x[i] * x[i]) / math.sqrt(k + 1)
        out[i] = total


def prepare(name, x):
    out = np.ones_like(x)
    return lambda: numba.njit(globals()[name])(x, out), out.copy
