import numpy as np
from numba import float32 as f32
from numba import prange

from .common import helper, parallel


@parallel
def march(a, out, nx, ny, nz):
    for row in prange(nz * ny):
        y = row % ny
        here, result = a[row * nx :], out[row * nx :]
        north, south = a[(row - (y > 0)) * nx :], a[(row + (y < ny - 1)) * nx :]
        for x in range(1, nx - 1):
            result[x] = here[x - 1] + here[x + 1] + north[x] + south[x] + here[x]
        for x in (0, nx - 1):
            result[x] = here[max(x - 1, 0)] + here[min(x + 1, nx - 1)] + north[x] + south[x] + here[x]


@helper
def collide(f, omega, out, y, up, down, x, left, right):
    p0, p1, p2, p3, p4 = f[0, y, x], f[1, y, left], f[2, up, x], f[3, y, right], f[4, down, x]
    p5, p6, p7, p8 = f[5, up, left], f[6, up, right], f[7, down, right], f[8, down, left]
    rho = p0 + p1 + p2 + p3 + p4 + p5 + p6 + p7 + p8
    ux, uy = (p1 - p3 + p5 - p6 - p7 + p8) / rho, (p2 - p4 + p5 + p6 - p7 - p8) / rho
    rest = f32(1) - f32(1.5) * (ux * ux + uy * uy)

    def relax(q, p, weight, along):
        out[q, y, x] = p + omega * (f32(weight) * rho * (rest + f32(3) * along + f32(4.5) * along * along) - p)

    relax(0, p0, 4 / 9, f32(0))
    relax(1, p1, 1 / 9, ux)
    relax(2, p2, 1 / 9, uy)
    relax(3, p3, 1 / 9, -ux)
    relax(4, p4, 1 / 9, -uy)
    relax(5, p5, 1 / 36, ux + uy)
    relax(6, p6, 1 / 36, uy - ux)
    relax(7, p7, 1 / 36, -ux - uy)
    relax(8, p8, 1 / 36, ux - uy)


@parallel
def stream_and_collide(f, omega, out):
    _, height, width = f.shape
    for y in prange(height):
        up, down = (y + height - 1) % height, (y + 1) % height
        collide(f, omega, out, y, up, down, 0, width - 1, 1)
        for x in range(1, width - 1):
            collide(f, omega, out, y, up, down, x, x - 1, x + 1)
        collide(f, omega, out, y, up, down, width - 1, width - 2, 0)


CURVATURE = tuple(map(np.float32, (-205 / 72, 8 / 5, -1 / 5, 8 / 315, -1 / 560)))


@parallel
def propagate(now, before, speed, after):
    nz, ny, nx = now.shape
    for layer in prange(nz - 8):
        z = np.int64(layer) + 4
        for y in range(4, ny - 4):
            for i in range(nx - 8):  # From 0, so that no index can be negative, and the loop is vectorised.
                x = i + 4
                total = f32(3) * CURVATURE[0] * now[z, y, x]
                for k in range(1, 5):
                    across = now[z, y, x - k] + now[z, y, x + k] + now[z, y - k, x] + now[z, y + k, x]
                    total += CURVATURE[k] * (across + now[z - k, y, x] + now[z + k, y, x])
                after[z, y, x] = f32(2) * now[z, y, x] - before[z, y, x] + speed[z, y, x] * total


@parallel
def live(cells, following):
    height, width = cells.shape
    for y in prange(height):
        columns = np.empty(width + 2, np.uint8)
        above, here, below = cells[y - 1], cells[y], cells[(y + 1) % height]
        for x in range(width):
            columns[x + 1] = above[x] + here[x] + below[x]
        columns[0], columns[-1] = columns[width], columns[1]
        for x in range(width):
            count = columns[x] + columns[x + 1] + columns[x + 2]
            following[y, x] = (count == 3) | ((count == 4) & (here[x] == 1))
