"""Monte Carlo methods."""

import math

import gridwork as gw

from ..case import Case, Launch, line, poisoned
from .common import Floats, program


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
