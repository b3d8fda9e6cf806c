"""Ray tracing and image filters."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

import gridwork as gw

from ..case import Case, Launch, plane, poisoned
from .common import N, program, untuned


class V3(NamedTuple):
    x: gw.f32
    y: gw.f32
    z: gw.f32

    def __add__(self, o):
        return V3(self.x + o.x, self.y + o.y, self.z + o.z)

    def __sub__(self, o):
        return V3(self.x - o.x, self.y - o.y, self.z - o.z)

    def __mul__(self, o):
        if isinstance(o, V3):
            return V3(self.x * o.x, self.y * o.y, self.z * o.z)
        return V3(self.x * o, self.y * o, self.z * o)

    def dot(self, o):
        return self.x * o.x + self.y * o.y + self.z * o.z

    def unit(self):
        return self * gw.rsqrt(self.dot(self))


class Ray(NamedTuple):
    origin: V3
    direction: V3


@dataclasses.dataclass
class Hit:
    t: gw.f32
    sphere: gw.i32


NODE = np.dtype([("low", "f4", 3), ("left", "i4"), ("high", "f4", 3), ("right", "i4")], align=True)
SPHERE = np.dtype([("centre", "f4", 3), ("radius", "f4"), ("albedo", "f4", 3), ("glow", "f4")], align=True)


def closest(nodes, spheres, ray):
    stack, top, hit = gw.local(gw.i32, 32), 1, Hit(1e30, -1)
    stack[0] = 0
    inverse = V3(*[1 / d for d in ray.direction])
    while top:
        top -= 1
        node = nodes[stack[top]]
        a, b = (V3(*node.low) - ray.origin) * inverse, (V3(*node.high) - ray.origin) * inverse
        if max(max(map(min, a, b)), 0) > min(min(map(max, a, b)), hit.t):
            continue
        if node.left >= 0:
            stack[top], stack[top + 1] = node.left, node.right
            top += 2
        else:
            ball = spheres[node.right]
            gap = ray.origin - V3(*ball.centre)
            half = gap.dot(ray.direction)
            square = half * half - gap.dot(gap) + ball.radius**2
            if square > 0 and 1e-3 < (t := -half - math.sqrt(square)) < hit.t:
                hit = Hit(t, node.right)
    return hit


@gw.kernel
def trace(nodes, spheres, image: gw.Tensor[gw.f32, N, N, 3], samples: gw.i32, seed):
    col, row = gw.global_idx.x, gw.global_idx.y
    height, width, _ = image.shape
    if row >= height or col >= width:
        return
    total = V3(0, 0, 0)
    for sample in range(samples):
        rng = gw.random.Philox(seed, row * width + col, offset=4 * sample)
        u, v = (col + rng.uniform()) / width - 0.5, (row + rng.uniform()) / height - 0.5
        ray, carried = Ray(V3(0, 0, -3), V3(u, v, 1).unit()), V3(1, 1, 1)
        for _ in range(4):
            hit = closest(nodes, spheres, ray)
            if hit.sphere < 0:
                total += carried * (0.6 + 0.4 * ray.direction.y)
                break
            ball, point = spheres[hit.sphere], ray.origin + ray.direction * hit.t
            total += carried * ball.glow
            carried *= V3(*ball.albedo)
            z, angle = 2 * rng.uniform() - 1, 2 * math.pi * rng.uniform()
            ring = math.sqrt(1 - z * z)
            scatter = V3(ring * math.cos(angle), ring * math.sin(angle), z)
            ray = Ray(point, ((point - V3(*ball.centre)).unit() + scatter * 0.999).unit())
    image[row, col] = total * (1 / gw.f32(samples))


def scene(count, random):
    spheres, nodes = np.zeros(count, SPHERE), []
    spheres["centre"] = random.uniform(-1, 1, (count, 3))
    spheres["radius"] = random.uniform(0.2, 0.5, count) / count ** (1 / 3)
    spheres["albedo"], spheres["glow"] = random.uniform(0.3, 0.9, (count, 3)), random.random(count) < 0.1
    centre, radius = spheres["centre"], spheres["radius"][:, None]

    def build(ids):
        me, low, high = len(nodes), (centre[ids] - radius[ids]).min(0), (centre[ids] + radius[ids]).max(0)
        nodes.append((low, -1, high, ids[0]))
        if len(ids) > 1:
            ids = ids[np.argsort(centre[ids, (high - low).argmax()])]
            nodes[me] = (low, build(ids[: len(ids) // 2]), high, build(ids[len(ids) // 2 :]))
        return me

    build(np.arange(count))
    return np.array(nodes, NODE), spheres


@program((16, 40, 2), (96, 2000, 2), (1024, 20_000, 8))
def path_tracer(size, random):
    side, count, samples = size
    image = poisoned((side, side, 3))
    launch = Launch(trace, *plane(side, side, (8, 8)), (*scene(count, random), image, samples, 7), (side, side))
    return Case(f"{side}² x {samples}", [launch], (image,), tolerance=2e-2, share=0.8)


@gw.kernel
def smooth(image, radius, spread: gw.f32, contrast: gw.f32, out):
    x, y = gw.global_idx.x, gw.global_idx.y
    height, width = image.shape
    if x < width and y < height:
        centre, total, weights = image[y, x], 0.0, 0.0
        for dy in range(-radius, radius + 1):
            for dx in range(-radius, radius + 1):
                value = image[min(max(y + dy, 0), height - 1), min(max(x + dx, 0), width - 1)]
                weight = math.exp(-(dx * dx + dy * dy) * spread - (value - centre) ** 2 * contrast)
                total += weight * value
                weights += weight
        out[y, x] = total / weights


@program(40, 400, 4096)
def bilateral_filter(n, random):
    image, out = random.random((n, n), np.float32), poisoned((n, n))
    return Case(f"{n}²", [Launch(smooth, *plane(n, n), (image, 3, 0.1, 8.0, out), (n, n))], (out,))


def trilinear(volume, x, y, z):
    i, j, k = int(x), int(y), int(z)
    u, v, w = x - i, y - j, z - k
    rows = [volume[k + c, j + b, i] * (1 - u) + volume[k + c, j + b, i + 1] * u for c in (0, 1) for b in (0, 1)]
    return (rows[0] * (1 - v) + rows[1] * v) * (1 - w) + (rows[2] * (1 - v) + rows[3] * v) * w


@gw.kernel
def cast_rays(volume, absorption: gw.f32, image):
    """Rays fan out from the middle of the volume's near face, and stop once little light gets through."""
    col, row = gw.global_idx.x, gw.global_idx.y
    if row < image.shape[0] and col < image.shape[1]:
        last = gw.f32(len(volume) - 1)
        dx, dy = (gw.f32(col) + 0.5) / image.shape[1] - 0.5, (gw.f32(row) + 0.5) / image.shape[0] - 0.5
        z, light, through = gw.f32(0), 0.0, gw.f32(1)
        while z < last and through > 0.02:
            value = trilinear(volume, 0.5 * last + dx * z, 0.5 * last + dy * z, z)
            opacity = 1 - math.exp(-absorption * value)
            light += through * opacity * value
            through *= 1 - opacity
            z += 0.75
        image[row, col] = light


@program((24, 12), (200, 96), (2048, 256))
def volume_rendering(size, random):
    n, side = size
    volume, image = random.random((side,) * 3, np.float32) ** 3, poisoned((n, n))
    launch = Launch(cast_rays, *plane(n, n, (16, 8)), (volume, 14 / side, image), (side, n, n))
    return Case(f"{n}² of {side}³", [launch], (image,), tolerance=1e-3, share=0.99)


@gw.kernel
def resize(photo: gw.Tensor[gw.u8, N, N, 3], out: gw.Tensor[gw.f32, 3, N, N]):
    """Bilinear, from interleaved bytes to planes of floats, as before a network."""
    x, y = gw.global_idx.x, gw.global_idx.y
    if y < out.shape[1] and x < out.shape[2]:
        u, v = gw.f32(x) * (photo.shape[1] - 1) / out.shape[2], gw.f32(y) * (photo.shape[0] - 1) / out.shape[1]
        i, j = int(u), int(v)
        for channel in range(3):
            top = photo[j, i, channel] * (i + 1 - u) + photo[j, i + 1, channel] * (u - i)
            bottom = photo[j + 1, i, channel] * (i + 1 - u) + photo[j + 1, i + 1, channel] * (u - i)
            out[channel, y, x] = (top * (j + 1 - v) + bottom * (v - j)) * (1 / 255)


@untuned(40, 1000, 5000)
def resizing(n, random):
    side = n * 3 // 2
    photo, out = random.integers(0, 256, (side, side, 3), np.uint8), poisoned((3, n, n))
    return Case(
        f"{side}² to {n}²", [Launch(resize, *plane(n, n), (photo, out), (side, side, n, n))], (out,), tolerance=2e-3
    )
