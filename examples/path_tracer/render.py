"""Draws a model by path tracing: python render.py [model.obj] [--size 512] [--samples 16] [--out render.png]

The model stands on its lowest y, and is seen from the front. It needs Pillow.
"""

import argparse
import math
from pathlib import Path

import numpy as np
from obj_file import read_obj

import gridwork as gw
from gridwork.spatial import Mesh

BOUNCES = 5
EYE, TARGET, SUN = (0.8, 0.9, 2.1), (0.0, 0.42, 0.0), (-0.55, 0.75, 0.37)
CLAY, GROUND = (0.8, 0.36, 0.18), (0.55, 0.55, 0.55)
SUNLIGHT, SKYLIGHT = (0.95, 0.88, 0.75), (0.36, 0.45, 0.6)
FLOOR = [[-1e3, 0, -1e3], [-1e3, 0, 1e3], [1e3, 0, 1e3], [1e3, 0, -1e3]]  # It is the mesh's first two triangles.


def unit(vector):
    return vector / np.linalg.norm(vector)


def on_sphere(rng):
    z, angle = 2 * rng.uniform() - 1, 2 * math.pi * rng.uniform()
    ring = math.sqrt(1 - z * z)
    return np.array([ring * math.cos(angle), ring * math.sin(angle), z])


def light_along(mesh, origin, direction, rng):
    light, carried = np.zeros(3), np.ones(3)
    for _ in range(BOUNCES):
        hit = mesh.cast(origin, direction)
        if hit.triangle < 0:
            return light + carried * np.array(SKYLIGHT)
        normal = hit.normal if hit.normal @ direction < 0 else -hit.normal
        origin = origin + hit.distance * direction + 1e-4 * normal  # A little outside, so as not to hit it again.
        carried *= np.array(GROUND if hit.triangle < 2 else CLAY)
        to_sun = unit(np.array(SUN) + 0.06 * on_sphere(rng))
        if normal @ to_sun > 0 and mesh.cast(origin, to_sun).triangle < 0:
            light += carried * np.array(SUNLIGHT) * (normal @ to_sun)
        direction = unit(normal + 0.999 * on_sphere(rng))  # As a matt surface scatters it.
    return light


@gw.kernel
def render(mesh, image: gw.Tensor[gw.u8, gw.DYNAMIC, gw.DYNAMIC, 3], samples: gw.i32):
    row, col, size = gw.global_idx.y, gw.global_idx.x, len(image)
    if row >= size or col >= size:
        return
    forward = unit(np.array(TARGET) - np.array(EYE))
    right = unit(np.cross(forward, (0, 1, 0)))
    down = np.cross(forward, right)
    rng, total = gw.random.Philox(0, stream=row * size + col), np.zeros(3)
    for _ in range(samples):
        x, y = (col + rng.uniform()) / size - 0.5, (row + rng.uniform()) / size - 0.5
        total += light_along(mesh, np.array(EYE), unit(forward + 0.62 * (x * right + y * down)), rng)
    image[row, col] = 255.9 * np.minimum(total / samples, 1) ** (1 / 2.2)


def draw(ctx, vertices, triangles, size, samples):
    used = vertices[np.unique(triangles)]
    low, high = used.min(axis=0), used.max(axis=0)
    vertices = (vertices - [(low[0] + high[0]) / 2, low[1], (low[2] + high[2]) / 2]) / ((high - low).max() or 1)
    vertices[:, 1] += 1e-3  # Or a flat model would lie in the floor.
    mesh = Mesh(ctx.tensor(np.r_[FLOOR, vertices], gw.f32), np.r_[[[0, 1, 2], [0, 2, 3]], triangles + len(FLOOR)])
    image = ctx.empty((size, size, 3), gw.u8)
    render[(gw.ceildiv(size, 8), gw.ceildiv(size, 16)), (8, 16)](mesh, image, samples)  # Each warp has 8 x 4 pixels.
    return image.numpy()


if __name__ == "__main__":
    from PIL import Image

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=Path(__file__).with_name("knot.obj"))
    parser.add_argument("--size", type=int, default=512)
    parser.add_argument("--samples", type=int, default=16, help="paths for each pixel")
    parser.add_argument("--out", default="render.png")
    options = parser.parse_args()
    if min(options.size, options.samples) < 1:
        parser.error("--size and --samples must be at least 1")
    try:
        vertices, triangles = read_obj(options.model)
        Image.fromarray(draw(gw.DeviceContext(), vertices, triangles, options.size, options.samples)).save(options.out)
    except (OSError, ValueError) as error:
        parser.exit(1, f"{error}\n")
    print(f"{len(triangles):,} triangles, saved as {options.out}")
