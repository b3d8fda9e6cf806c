"""The same small kernels for each contender in `compiling.py`. Each reads `x` and writes `out`, which starts as ones.

A contender's module has `prepare(name, x)`, which gives a function that runs that kernel for the first time and waits,
and another that fetches the result.
"""

import numpy as np

SHAPES = {"stencil": (64, 64), "row_sums": (64, 64)}  # The rest have one axis.
SIZE, THREADS = 4096, 256


def _stencil(x):
    out = np.ones_like(x)
    out[1:-1, 1:-1] = 0.2 * (x[1:-1, 1:-1] + x[:-2, 1:-1] + x[2:, 1:-1] + x[1:-1, :-2] + x[1:-1, 2:])
    return out


def _row_sums(x):
    out = np.ones_like(x)
    out[:, 0] = x.sum(axis=1)
    return out


EXPECTED = {
    "copy": lambda x: x,  # Runs first, so that what each contender does only once is left out.
    "saxpy": lambda x: 2.5 * x + 1,
    "stencil": _stencil,
    "leaky_relu": lambda x: np.where(x > 0, x, 0.01 * x),
    "row_sums": _row_sums,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "reverse": lambda x: x[::-1],
    "series": lambda x: sum(np.exp(-k * x * x) / np.sqrt(k + 1) for k in range(len(x) // 256)),
}
