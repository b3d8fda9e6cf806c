"""Each small kernel's inputs, launch and right answer, at three scales."""

import numpy as np

from gridwork import ceildiv

from . import kernels
from .case import Case, Launch, line, plane, poisoned, registry
from .kernels import BINS, THREADS, TILE

CASES, case = registry()


def _one(kernel, size, grid, block, arguments, output, extents, verify):
    return Case(size, [Launch(kernel, grid, block, arguments, extents)], (arguments[output],), verify)


def _close(actual, expected, tolerance=1e-5):
    error = np.abs(actual - expected).max()
    assert error <= tolerance * np.abs(expected).max(), f"the largest error is {error}"


@case(1000, 2**25, 2**27)
def saxpy(n, random):
    x, y = random.random(n, np.float32), random.random(n, np.float32)
    expected = y + 2.5 * x
    return _one(kernels.saxpy, f"{n:,}", *line(n), (2.5, x, y), 2, (n,), lambda out: _close(out, expected))


@case(40, 4096, 8192)
def stencil(n, random):
    x = random.random((n, n), np.float32)
    inner = 0.2 * (x[1:-1, 1:-1] + x[:-2, 1:-1] + x[2:, 1:-1] + x[1:-1, :-2] + x[1:-1, 2:])
    arguments = x, poisoned((n, n))
    return _one(
        kernels.stencil,
        f"{n}²",
        *plane(n, n, (32, 8)),
        arguments,
        1,
        (n, n),
        lambda out: _close(out[1:-1, 1:-1], inner),
    )


@case(40, 4096, 8192)
def transpose(n, random):
    x, blocks = random.random((n, n), np.float32), ceildiv(n, TILE)
    arguments = x, poisoned((n, n))
    return _one(
        kernels.transpose, f"{n}²", (blocks, blocks), (TILE, 8), arguments, 1, (n, n), lambda out: _close(out, x.T, 0)
    )


@case(1024, 2**24, 2**26)
def reduction(n, random):
    x = random.random(n, np.float32)
    expected = x.reshape(-1, THREADS).sum(axis=1)
    return _one(
        kernels.reduction, f"{n:,}", *line(n), (x, poisoned(n // THREADS)), 1, (n,), lambda out: _close(out, expected)
    )


@case(2000, 2**24, 2**27)
def histogram(n, random):
    values = random.integers(0, BINS, n, np.int32)
    expected, blocks = np.bincount(values, minlength=BINS), ceildiv(n, 64 * THREADS)
    arguments = values, np.zeros(BINS, np.int32)
    return _one(
        kernels.histogram, f"{n:,}", (blocks, 1), (BINS, 1), arguments, 1, (n,), lambda out: _close(out, expected, 0)
    )


def _matmul(kernel, n, random, block):
    a, b = random.standard_normal((2, n, n), np.float32)
    expected, arguments = a @ b, (a, b, poisoned((n, n)))
    return _one(kernel, f"{n}³", *plane(n, n, block), arguments, 2, (n, n, n), lambda out: _close(out, expected, 1e-4))


@case(20, 768, 3072)
def naive_matmul(n, random):
    return _matmul(kernels.naive_matmul, n, random, (16, 16))


@case(40, 768, 3072)
def tiled_matmul(n, random):
    return _matmul(kernels.tiled_matmul, n, random, (TILE, TILE))


@case(50, 8192, 2**17)
def nbody(n, random):
    bodies, some = random.random((n, 4), np.float32), np.linspace(0, n - 1, 40).astype(int)
    apart = bodies[None, :, :3].astype(float) - bodies[some, None, :3]
    expected = (apart * (bodies[:, 3] * ((apart**2).sum(axis=2) + 0.01) ** -1.5)[..., None]).sum(axis=1)
    arguments = bodies, poisoned((n, 3))
    return _one(kernels.nbody, f"{n:,}", *line(n), arguments, 1, (n,), lambda out: _close(out[some], expected, 1e-3))


@case(24, 2048, 8192)
def mandelbrot(n, random):
    limit, step = 256, max(n // 256, 1)
    places = 3 * np.arange(0, n, step) / n
    c = (places - 2) + 1j * (places[:, None] - 1.5)
    z, expected = np.zeros_like(c), np.zeros(c.shape, np.int32)
    for _ in range(limit):
        inside = abs(z) <= 2
        z = np.where(inside, z * z + c, z)
        expected += inside

    def verify(out):
        # Near the set's edge, the last bit of rounding decides the count.
        assert np.mean(out[::step, ::step] != expected) < 0.02

    return _one(
        kernels.mandelbrot, f"{n}²", *plane(n, n, (16, 16)), (np.full((n, n), -1, np.int32), limit), 0, (n, n), verify
    )


@case(1000, 2**24, 2**27)
def gelu(n, random):
    x = 2 * random.standard_normal(n, np.float32)
    expected = 0.5 * x * (1 + np.tanh(0.7978845608 * (x + 0.044715 * x * x * x)))
    return _one(kernels.gelu, f"{n:,}", *line(n), (x, poisoned(n)), 1, (n,), lambda out: _close(out, expected))


@case(200, 2**20, 2**22)
def spmv(n, random):
    """From 8 to 24 entries a row, at random within 5,000 columns of the diagonal."""
    lengths = random.integers(8, 25, n)
    starts = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)
    rows = np.repeat(np.arange(n, dtype=np.int32), lengths)
    columns = (rows + random.integers(-5000, 5000, len(rows), np.int32)) % n
    values, x = random.random(len(rows), np.float32), random.random(n, np.float32)
    expected = np.add.reduceat(values * x[columns], starts[:-1])
    arguments = starts, columns, values, x, poisoned(n)
    return _one(kernels.spmv, f"{n:,} rows", *line(n), arguments, 4, (n,), lambda out: _close(out, expected))
