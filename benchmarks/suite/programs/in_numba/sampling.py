import math

import numpy as np
from numba import float32 as f32
from numba import prange

from .common import helper, parallel, philox, uniform


@helper
def normals(first, second):
    radius = math.sqrt(f32(-2) * math.log((f32(first) + f32(0.5)) * f32(2.0**-32)))
    angle = f32(second) * f32(2 * math.pi * 2.0**-32)
    return radius * math.cos(angle), radius * math.sin(angle)


@parallel
def payoffs(seed, steps, drift, volatility, strike, out):
    for path in prange(len(out)):
        price, total = f32(1), f32(0)
        for step in range(0, steps, 4):
            a, b, c, d = philox(seed, path, step // 4)
            four = normals(a, b) + normals(c, d)
            for k in range(min(steps - step, 4)):
                price = price * math.exp(drift + volatility * four[k])
                total += price
        out[path] = max(total / f32(steps) - strike, f32(0))


@parallel
def flip(spins, colour, coupling, seed):
    rows, cols = spins.shape
    for each in prange(rows):
        row = np.int64(each)
        above, here, below = spins[row - 1], spins[row], spins[(row + 1) % rows]
        for col in range((row + colour) % 2, cols, 2):
            field = above[col] + below[col] + here[col - 1] + here[col + 1 if col + 1 < cols else 0]
            if uniform(philox(seed, row * cols + col, 0)[0]) < math.exp(f32(-2) * coupling * f32(field * here[col])):
                here[col] = -here[col]


@parallel
def nearest_centre(points, centres, labels):
    for i in prange(len(points)):
        best, least = 0, f32(3e38)
        for k in range(len(centres)):
            distance = f32(0)
            for axis in range(8):
                distance += (points[i, axis] - centres[k, axis]) ** 2
            if distance < least:
                best, least = k, distance
        labels[i] = best
