import math

import numpy as np
from numba import float32 as f32
from numba import prange

from .common import helper, parallel, philox, uniform


@helper
def plus(a, b, scale):
    return a[0] + b[0] * scale, a[1] + b[1] * scale, a[2] + b[2] * scale


@helper
def times(a, b):
    return a[0] * b[0], a[1] * b[1], a[2] * b[2]


@helper
def dot(a, b):
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@helper
def unit(a):
    scale = f32(1) / math.sqrt(dot(a, a))
    return a[0] * scale, a[1] * scale, a[2] * scale


@helper
def closest(nodes, spheres, o, d, stack):
    stack[0], top, best, hit = 0, 1, f32(1e30), -1
    inverse = f32(1) / d[0], f32(1) / d[1], f32(1) / d[2]
    while top:
        top -= 1
        node = nodes[stack[top]]
        a, b = times(plus(node.low, o, f32(-1)), inverse), times(plus(node.high, o, f32(-1)), inverse)
        near = max(min(a[0], b[0]), min(a[1], b[1]), min(a[2], b[2]), f32(0))
        if near > min(max(a[0], b[0]), max(a[1], b[1]), max(a[2], b[2]), best):
            continue
        if node.left >= 0:
            stack[top], stack[top + 1] = node.left, node.right
            top += 2
        else:
            ball = spheres[node.right]
            gap = plus(o, ball.centre, f32(-1))
            half = dot(gap, d)
            square = half * half - dot(gap, gap) + ball.radius * ball.radius
            if square > 0:
                t = -half - math.sqrt(square)
                if 1e-3 < t < best:
                    best, hit = t, node.right
    return best, hit


@helper
def radiance(nodes, spheres, seed, stream, counter, u, v, words, stack):
    o, d = (f32(0), f32(0), f32(-3)), unit((u, v, f32(1)))
    total, carried = (f32(0), f32(0), f32(0)), (f32(1), f32(1), f32(1))
    for bounce in range(4):
        t, hit = closest(nodes, spheres, o, d, stack)
        if hit < 0:
            return plus(total, carried, f32(0.6) + f32(0.4) * d[1])
        ball = spheres[hit]
        o, total, carried = plus(o, d, t), plus(total, carried, ball.glow), times(carried, ball.albedo)
        if bounce % 2:
            words = philox(seed, stream, counter + (bounce + 1) // 2)
        first = 0 if bounce % 2 else 2
        z, angle = f32(2) * uniform(words[first]) - f32(1), f32(2 * math.pi) * uniform(words[first + 1])
        ring = math.sqrt(f32(1) - z * z)
        scatter = ring * math.cos(angle), ring * math.sin(angle), z
        d = unit(plus(unit(plus(o, ball.centre, f32(-1))), scatter, f32(0.999)))
    return total


@parallel
def trace(nodes, spheres, image, samples, seed):
    height, width, _ = image.shape
    for row in prange(height):
        stack = np.empty(32, np.int32)
        for col in range(width):
            total, pixel = (f32(0), f32(0), f32(0)), row * width + col
            for sample in range(samples):
                words = philox(seed, pixel, 4 * sample)
                u = (f32(col) + uniform(words[0])) / f32(width) - f32(0.5)
                v = (f32(row) + uniform(words[1])) / f32(height) - f32(0.5)
                light = radiance(nodes, spheres, seed, pixel, 4 * sample, u, v, words, stack)
                total = plus(total, light, f32(1) / f32(samples))
            image[row, col, 0], image[row, col, 1], image[row, col, 2] = total


@parallel
def smooth(image, radius, spread, contrast, out):
    height, width = image.shape
    for y in prange(height):
        for x in range(width):
            centre, total, weights = image[y, x], f32(0), f32(0)
            for dy in range(-radius, radius + 1):
                row = image[min(max(np.int64(y) + dy, 0), height - 1)]
                for dx in range(-radius, radius + 1):
                    value = row[min(max(x + dx, 0), width - 1)]
                    weight = math.exp(-f32(dx * dx + dy * dy) * spread - (value - centre) * (value - centre) * contrast)
                    total += weight * value
                    weights += weight
            out[y, x] = total / weights


@helper
def mix(a, b, t):
    return a * (f32(1) - t) + b * t


@helper
def bilinear(volume, k, j, i, u, v):
    return mix(mix(volume[k, j, i], volume[k, j, i + 1], u), mix(volume[k, j + 1, i], volume[k, j + 1, i + 1], u), v)


@parallel
def cast_rays(volume, absorption, image):
    (height, width), last, half = image.shape, f32(len(volume) - 1), f32(0.5)
    for row in prange(height):
        for col in range(width):
            dx, dy = (f32(col) + half) / f32(width) - half, (f32(row) + half) / f32(height) - half
            z, light, through = f32(0), f32(0), f32(1)
            while z < last and through > f32(0.02):
                x, y = half * last + dx * z, half * last + dy * z
                i, j, k = int(x), int(y), int(z)
                u, v = x - f32(i), y - f32(j)
                value = mix(bilinear(volume, k, j, i, u, v), bilinear(volume, k + 1, j, i, u, v), z - f32(k))
                opacity = f32(1) - math.exp(-absorption * value)
                light += through * opacity * value
                through = through * (f32(1) - opacity)
                z += f32(0.75)
            image[row, col] = light


@parallel
def resize(photo, out):
    for y in prange(out.shape[1]):
        v = f32(y) * f32(photo.shape[0] - 1) / f32(out.shape[1])
        for x in range(out.shape[2]):
            u = f32(x) * f32(photo.shape[1] - 1) / f32(out.shape[2])
            i, j = int(u), int(v)
            a, b = u - f32(i), v - f32(j)
            for channel in range(3):
                top = f32(photo[j, i, channel]) * (f32(1) - a) + f32(photo[j, i + 1, channel]) * a
                bottom = f32(photo[j + 1, i, channel]) * (f32(1) - a) + f32(photo[j + 1, i + 1, channel]) * a
                out[channel, y, x] = (top * (f32(1) - b) + bottom * b) * f32(1 / 255)
