"""Monte Carlo methods."""

import math

import numpy as np

import gridwork as gw

from ..case import Case, Launch, line, plane, poisoned
from .common import Floats, program, untuned


@gw.kernel
def payoffs(seed, steps, drift: gw.f32, volatility: gw.f32, strike: gw.f32, out: Floats):
    path = gw.global_idx.x
    if path < len(out):
        rng, price, total = gw.random.Philox(seed, path), gw.f32(1), 0.0
        for _ in range(steps):
            price *= math.exp(drift + volatility * rng.normal())
            total += price
        out[path] = max(total / steps - strike, 0)


@program(200, 2**15, 2**22)
def asian_option(n, random):
    out = poisoned(n)
    return Case(f"{n:,}", [Launch(payoffs, *line(n), (3, 64, 1e-4, 0.02, 0.95, out), (n,))], (out,), tolerance=1e-3)


@gw.kernel
def flip(spins, colour, coupling: gw.f32, seed):
    """One colour of a chequerboard, by Metropolis's rule."""
    rows, cols = spins.shape
    row = gw.global_idx.y
    col = 2 * gw.global_idx.x + (row + colour) % 2
    if row < rows and col < cols:
        above, below = spins[(row - 1) % rows, col], spins[(row + 1) % rows, col]
        field = above + below + spins[row, (col - 1) % cols] + spins[row, (col + 1) % cols]
        if gw.random.Philox(seed, row * cols + col).uniform() < math.exp(-2 * coupling * field * spins[row, col]):
            spins[row, col] = -spins[row, col]


@program(32, 768, 8192)
def ising(n, random):
    spins = random.choice(np.int8([-1, 1]), (n, n))
    launches = [Launch(flip, *plane(n // 2, n), (spins, step % 2, 0.4, step), (n, n)) for step in range(4)]
    return Case(f"{n}²", launches, (spins,), tolerance=0, share=0.999)


@gw.kernel
def nearest_centre(points: gw.Tensor[gw.f32, gw.DYNAMIC, 8], centres: gw.Tensor[gw.f32, gw.DYNAMIC, 8], labels):
    i = gw.global_idx.x
    if i < len(points):
        point, best, least = points[i].copy(), 0, math.inf
        for k in range(len(centres)):
            gap = point - centres[k]
            if (distance := gap @ gap) < least:
                best, least = k, distance
        labels[i] = best


@untuned(300, 2**16, 2**22)
def k_means(n, random):
    """The step that assigns each point to one of 100 centres."""
    points, centres, labels = *(random.random((rows, 8), np.float32) for rows in (n, 100)), poisoned(n, np.int32)
    launch = Launch(nearest_centre, *line(n), (points, centres, labels), (n, 100))
    return Case(f"{n:,} x 100", [launch], (labels,), tolerance=0, share=0.999)
