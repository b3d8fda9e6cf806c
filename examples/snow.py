"""Two snowballs collide, by the material point method: python snow.py [--frames 50] [--out snow.gif]

Particles carry the snow, and a grid that is made afresh for each step lets them push on each other. The transfers are
Hu and others' MLS-MPM, and the snow is Stomakhin and others'. It needs Pillow.
"""

import argparse
import math
from typing import NamedTuple

import numpy as np

import gridwork as gw

CELLS, DT, GRAVITY = 96, 1e-4, 9.8  # The domain is the unit square.
MU, LAMBDA = 420.0, 280.0  # Lamé's parameters, over the density.
LEAST_STRETCH, MOST_STRETCH, HARDENING = 0.975, 1.0075, 10.0
WALL = 3  # Its thickness, in cells.

Vectors = gw.Tensor[gw.f32, gw.DYNAMIC, 2]
Matrices = gw.Tensor[gw.f32, gw.DYNAMIC, 2, 2]
Grid = gw.Tensor[gw.f32, CELLS, CELLS, 3]  # Each node's momentum, or later its velocity; and its mass.


class Snow(NamedTuple):
    x: Vectors
    v: Vectors
    affine: Matrices  # The gradient of the velocity.
    strain: Matrices  # The elastic part of the deformation gradient.
    volume: gw.Tensor[gw.f32, gw.DYNAMIC]  # What yielding has left of it. Packed snow is stiffer.


def nodes_around(x):
    """The 3 x 3 nodes that a particle touches: each one's index, weight and offset from the particle."""
    corner = np.floor(x * CELLS - 0.5)
    f = x * CELLS - corner
    weights = [(1.5 - f) ** 2 / 2, 0.75 - (f - 1) ** 2, (f - 0.5) ** 2 / 2]
    for i in gw.unroll(range(3)):
        for j in gw.unroll(range(3)):
            node = int(corner[0]) + i, int(corner[1]) + j
            yield node, weights[i][0] * weights[j][1], (np.array([i, j]) - f) / CELLS


def stress(strain, volume):
    cos, sin = strain[0, 0] + strain[1, 1], strain[1, 0] - strain[0, 1]
    rotation = np.array([[cos, -sin], [sin, cos]]) / math.sqrt(cos * cos + sin * sin)
    size, hardness = np.linalg.det(strain), min(math.exp(HARDENING * (1 - volume)), 5)
    return hardness * (2 * MU * (strain - rotation) @ strain.T + LAMBDA * size * (size - 1) * np.eye(2))


@gw.kernel
def to_grid(snow: Snow, grid: Grid):
    for p in gw.grid.range(len(snow.x)):
        affine = snow.affine[p] - DT * 4 * CELLS**2 * stress(snow.strain[p], snow.volume[p])
        for node, weight, offset in nodes_around(snow.x[p]):
            gw.atomic.add(grid, node, weight * np.array([*(snow.v[p] + affine @ offset), 1]))


@gw.kernel
def move_grid(grid: Grid):
    for i, j in gw.grid.range((CELLS, CELLS)):
        if (mass := grid[i, j, 2]) > 1e-9:
            vx, vy = grid[i, j, 0] / mass, grid[i, j, 1] / mass - DT * GRAVITY
            is_at_wall = min(i, j) < WALL or max(i, j) >= CELLS - WALL
            grid[i, j, :2] = (0, 0) if is_at_wall else (vx, vy)


@gw.kernel
def to_particles(snow: Snow, grid: Grid):
    for p in gw.grid.range(len(snow.x)):
        v, affine = np.zeros(2), np.zeros((2, 2))
        for node, weight, offset in nodes_around(snow.x[p]):
            share = weight * grid[node][:2]
            v, affine = v + share, affine + 4 * CELLS**2 * np.outer(share, offset)
        strain = (np.eye(2) + DT * affine) @ snow.strain[p]
        left, stretches, right = np.linalg.svd(strain)
        if stretches[0] > MOST_STRETCH or stretches[1] < LEAST_STRETCH:  # It yields, and the excess is permanent.
            kept = np.clip(stretches, LEAST_STRETCH, MOST_STRETCH)
            snow.volume[p] *= (stretches / kept).prod()
            strain = (left * kept) @ right
        snow.x[p] += DT * v
        snow.v[p], snow.affine[p], snow.strain[p] = v, affine, strain


def step(snow):
    """Move the snow on by `DT`, in place."""
    grid = snow.x.ctx.zeros((CELLS, CELLS, 3))
    to_grid[gw.AUTO, 128](snow, grid)
    move_grid[gw.AUTO, 128](grid)
    to_particles[gw.AUTO, 128](snow, grid)


def fresh_snow(ctx, x, v):
    """Unstrained particles, with copies of these places and velocities. There should be about four to a cell."""
    n = len(x)
    parts = x, v, np.zeros((n, 2, 2)), np.tile(np.eye(2), (n, 1, 1)), np.ones(n)
    return Snow(*(ctx.tensor(part, gw.f32) for part in parts))


def ball(centre, radius, velocity):
    k = np.arange(count := round(4 * math.pi * (radius * CELLS) ** 2))
    angle = k * math.pi * (3 - math.sqrt(5))  # As a sunflower's seeds lie.
    x = centre + radius * np.sqrt((k + 0.5) / count)[:, None] * np.c_[np.cos(angle), np.sin(angle)]
    return x, np.tile(velocity, (count, 1))


def picture(snow, side=384):
    from PIL import Image, ImageDraw

    image = Image.new("RGB", (side, side), (18, 28, 48))
    pen = ImageDraw.Draw(image)
    for (x, y), volume in zip(snow.x.numpy() * side, snow.volume.numpy().clip(0.8, 1.2), strict=True):
        shade = round(255 - 300 * (volume - 0.8))  # Loose snow is bluer.
        pen.circle((x, side - y), 1.5, fill=(shade, (shade + 255) // 2, 255))
    return image


def main(frames, out):
    balls = ball((0.25, 0.45), 0.13, (3.0, 0.5)), ball((0.75, 0.56), 0.1, (-4.0, 0.0))
    snow, pictures = fresh_snow(gw.DeviceContext(), *map(np.concatenate, zip(*balls, strict=True))), []
    for _ in range(frames):
        for _ in range(100):
            step(snow)
        pictures.append(picture(snow))
    pictures[0].save(out, save_all=True, append_images=pictures[1:], duration=50, loop=0)
    print(f"{len(snow.x):,} particles, {100 * frames:,} steps, saved as {out}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frames", type=int, default=50)
    parser.add_argument("--out", default="snow.gif")
    options = parser.parse_args()
    if options.frames < 1:
        parser.error("--frames must be at least 1")
    main(**vars(options))
