"""Stencils on regular grids."""

import numpy as np

import gridwork as gw

from ..case import Case, Launch, plane, poisoned
from .common import N, program, untuned


@gw.kernel
def march(a, out, nx, ny, nz):
    """Each thread walks up a column with flat indices, as ported C does."""
    x, y = gw.global_idx.x, gw.global_idx.y
    c, xy = y * nx + x, nx * ny
    w, e, n, s = c - (x > 0), c + (x < nx - 1), c - nx * (y > 0), c + nx * (y < ny - 1)
    for _ in range(nz):
        out[c] = a[w] + a[e] + a[n] + a[s] + a[c]
        c, w, e, n, s = c + xy, w + xy, e + xy, n + xy, s + xy


@program((64, 3), (320, 32), (1024, 64))
def marching_stencil(size, random):
    n, nz = size
    a, out = random.random(n * n * nz, np.float32), poisoned(n * n * nz)
    return Case(f"{n}² x {nz}", [Launch(march, *plane(n, n, (64, 4)), (a, out, n, n, nz))], (out,))


VELOCITIES = ((0, 0), (1, 0), (0, 1), (-1, 0), (0, -1), (1, 1), (-1, 1), (-1, -1), (1, -1))
WEIGHTS = (4 / 9, *[1 / 9] * 4, *[1 / 36] * 4)


@gw.kernel
def stream_and_collide(f: gw.Tensor[gw.f32, 9, N, N], omega: gw.f32, out: gw.Tensor[gw.f32, 9, N, N]):
    x, y = gw.global_idx.x, gw.global_idx.y
    _, height, width = f.shape
    if x < width and y < height:
        pulled = [f[q, (y - cy) % height, (x - cx) % width] for q, (cx, cy) in enumerate(VELOCITIES)]
        rho = sum(pulled)
        ux = (pulled[1] - pulled[3] + pulled[5] - pulled[6] - pulled[7] + pulled[8]) / rho
        uy = (pulled[2] - pulled[4] + pulled[5] + pulled[6] - pulled[7] - pulled[8]) / rho
        for q, (cx, cy) in enumerate(VELOCITIES):
            along = cx * ux + cy * uy
            settled = WEIGHTS[q] * rho * (1 + 3 * along + 4.5 * along * along - 1.5 * (ux * ux + uy * uy))
            out[q, y, x] = pulled[q] + omega * (settled - pulled[q])


@program(40, 1000, 4000)
def lattice_boltzmann(n, random):
    f, out = np.float32(random.uniform(0.9, 1.1, (9, n, n)) * np.reshape(WEIGHTS, (9, 1, 1))), poisoned((9, n, n))
    return Case(f"{n}²", [Launch(stream_and_collide, *plane(n, n), (f, 1.2, out), (n, n))], (out,))


CURVATURE = (-205 / 72, 8 / 5, -1 / 5, 8 / 315, -1 / 560)


@gw.kernel
def propagate(now, before, speed, after):
    x, y = gw.global_idx.x + 4, gw.global_idx.y + 4
    nz, ny, nx = now.shape
    if x < nx - 4 and y < ny - 4:
        for z in range(4, nz - 4):
            total = 3 * CURVATURE[0] * now[z, y, x]
            for k in gw.unroll(range(1, 5)):
                across = now[z, y, x - k] + now[z, y, x + k] + now[z, y - k, x] + now[z, y + k, x]
                total += CURVATURE[k] * (across + now[z - k, y, x] + now[z + k, y, x])
            after[z, y, x] = 2 * now[z, y, x] - before[z, y, x] + speed[z, y, x] * total


@program(20, 136, 520)
def seismic_wave(n, random):
    now, before, speed = random.random((3, n, n, n), np.float32)
    after = np.zeros_like(now)
    return Case(f"{n}³", [Launch(propagate, *plane(n - 8, n - 8), (now, before, speed, after), (n, n, n))], (after,))


@gw.kernel
def live(cells, following):
    x, y = gw.global_idx.x, gw.global_idx.y
    height, width = cells.shape
    if x < width and y < height:
        count = 0
        for dy in (-1, 0, 1):
            for dx in (-1, 0, 1):
                count += cells[(y + dy) % height, (x + dx) % width]
        following[y, x] = count == 3 or (count == 4 and cells[y, x] == 1)


@untuned(40, 2000, 10_000)
def game_of_life(n, random):
    cells, following = random.integers(0, 2, (n, n), np.uint8), np.full((n, n), 9, np.uint8)
    return Case(f"{n}²", [Launch(live, *plane(n, n), (cells, following), (n, n))], (following,), tolerance=0)
