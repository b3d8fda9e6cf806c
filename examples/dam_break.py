"""A column of water collapses in a tank: python dam_break.py [--across 24] [--frames 60] [--out dam_break.gif]

This is weakly compressible smoothed-particle hydrodynamics. Each particle finds its neighbours in a hash grid, which is
built again for each step. The walls are particles that never move. It needs Pillow.
"""

import argparse
import math
from typing import NamedTuple

import numpy as np

import gridwork as gw
from gridwork.spatial import HashGrid

TANK, COLUMN = (2.0, 1.2), (0.5, 0.8)  # Width and height, in metres.
GRAVITY, SOUND, VISCOSITY = 9.8, 30.0, 0.04  # Sound need only be some times as fast as the flow.
REACH = 3  # Of a particle's influence, in spacings.
SECONDS_A_FRAME = 1 / 30

Vectors = gw.Tensor[gw.f32, gw.DYNAMIC, 2]


class Water(NamedTuple):
    x: Vectors  # The water's particles, and then the walls'.
    v: Vectors
    density: gw.Tensor[gw.f32, gw.DYNAMIC]  # 1 at rest.
    acceleration: Vectors  # Of the water's alone.
    radius: gw.f32


def weight(q):
    """Wendland's kernel at `q` radii, times a particle's mass."""
    return 7 / (math.pi * REACH**2) * (1 - q) ** 4 * (1 + 4 * q)


def slope(q):
    """Its derivative, over `q`."""
    return -140 / (math.pi * REACH**2) * (1 - q) ** 3


def pressure_term(density):
    return SOUND**2 * max(density - 1, 0) / density**2


@gw.kernel
def find_density(water: Water, grid):
    for i in gw.grid.range(len(water.x)):
        x, density = water.x[i].copy(), 0.0
        for j in grid.near(x, water.radius):
            density += weight(np.linalg.norm(x - water.x[j]) / water.radius)
        water.density[i] = density


@gw.kernel
def find_acceleration(water: Water, grid):
    for i in gw.grid.range(len(water.acceleration)):
        x, v, own = water.x[i].copy(), water.v[i].copy(), pressure_term(water.density[i])
        total = np.array([0, -GRAVITY])
        for j in grid.near(x, water.radius):
            gap = (x - water.x[j]) / water.radius
            closing = max((water.v[j] - v) @ gap, 0) / (2 * gap @ gap + 0.005)  # Monaghan's viscosity resists this.
            push = own + pressure_term(water.density[j]) + VISCOSITY * SOUND * closing
            total -= push * slope(np.linalg.norm(gap)) / water.radius * gap
        water.acceleration[i] = total


@gw.kernel
def move(water: Water, dt: gw.f32):
    for i in gw.grid.range(len(water.acceleration)):
        water.v[i] += dt * water.acceleration[i]
        water.x[i] += dt * water.v[i]


def advance(water, seconds):
    steps = math.ceil(seconds / (0.25 * water.radius / SOUND))
    for _ in range(steps):
        grid = HashGrid(water.x, water.radius)
        find_density[gw.AUTO, 128](water, grid)
        find_acceleration[gw.AUTO, 128](water, grid)
        move[gw.AUTO, 128](water, seconds / steps)


def fill_tank(ctx, across):
    spacing = COLUMN[0] / across
    axes = [(np.arange(-REACH, round(side / spacing) + REACH) + 0.5) * spacing for side in TANK]
    x = np.stack(np.meshgrid(*axes), axis=-1).reshape(-1, 2)
    is_wall = ((x < 0) | (x > TANK)).any(axis=1)
    column = x[~is_wall & (x < COLUMN).all(axis=1)]
    x = ctx.tensor(np.r_[column, x[is_wall]], gw.f32)
    return Water(x, ctx.zeros(x.shape), ctx.empty(len(x)), ctx.empty(column.shape), REACH * spacing)


def picture(water, scale=280):
    from PIL import Image, ImageDraw

    image = Image.new("RGB", [round(side * scale) for side in TANK], (245, 242, 235))
    pen, n = ImageDraw.Draw(image), len(water.acceleration)
    paces = np.linalg.norm(water.v.numpy()[:n], axis=1).clip(0, 4) / 4
    for (x, y), pace in zip(water.x.numpy()[:n] * scale, paces, strict=True):
        colour = round(10 + 130 * pace), round(60 + 150 * pace), round(150 + 100 * pace)
        pen.circle((x, image.height - y), 0.7 * scale * water.radius / REACH, fill=colour)
    return image


def main(across, frames, out):
    water, pictures = fill_tank(gw.DeviceContext(), across), []
    for _ in range(frames):
        advance(water, SECONDS_A_FRAME)
        pictures.append(picture(water))
    pictures[0].save(out, save_all=True, append_images=pictures[1:], duration=1000 * SECONDS_A_FRAME, loop=0)
    print(f"{len(water.acceleration):,} particles for {frames * SECONDS_A_FRAME:.2f} s, saved as {out}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--across", type=int, default=24, help="how many particles wide the column is")
    parser.add_argument("--frames", type=int, default=60)
    parser.add_argument("--out", default="dam_break.gif")
    options = parser.parse_args()
    if min(options.across, options.frames) < 1:
        parser.error("--across and --frames must be at least 1")
    main(**vars(options))
