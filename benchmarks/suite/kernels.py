"""The suite in gridwork. These are plain functions, so that they can be compiled with and without checks."""

import math

import gridwork as gw

TILE = 32
THREADS = 256
BINS = 256


def saxpy(a, x, y):
    i = gw.global_idx.x
    if i < len(x):
        y[i] += a * x[i]


def stencil(x, out):
    row, col = gw.global_idx.y, gw.global_idx.x
    if 0 < row < x.shape[0] - 1 and 0 < col < x.shape[1] - 1:
        out[row, col] = 0.2 * (x[row, col] + x[row - 1, col] + x[row + 1, col] + x[row, col - 1] + x[row, col + 1])


def transpose(x, out):
    tile = gw.shared(gw.f32, (TILE, TILE + 1))
    tx, ty = gw.thread_idx.x, gw.thread_idx.y
    top, left = gw.block_idx.y * TILE, gw.block_idx.x * TILE
    for j in range(0, TILE, 8):
        if top + ty + j < x.shape[0] and left + tx < x.shape[1]:
            tile[ty + j, tx] = x[top + ty + j, left + tx]
    gw.barrier()
    for j in range(0, TILE, 8):
        if left + ty + j < out.shape[0] and top + tx < out.shape[1]:
            out[left + ty + j, top + tx] = tile[tx, ty + j]


def reduction(x, sums):
    partial = gw.shared(gw.f32, THREADS)
    t, i = gw.thread_idx.x, gw.global_idx.x
    partial[t] = x[i] if i < len(x) else 0
    gw.barrier()
    step = gw.block_dim.x // 2
    while step > 0:
        if t < step:
            partial[t] += partial[t + step]
        gw.barrier()
        step //= 2
    if t == 0:
        sums[gw.block_idx.x] = partial[0]


def histogram(values, counts):
    mine = gw.shared(gw.i32, BINS)
    t = gw.thread_idx.x
    mine[t] = 0
    gw.barrier()
    for i in range(gw.global_idx.x, len(values), gw.grid_dim.x * gw.block_dim.x):
        gw.atomic.add(mine, values[i], 1)
    gw.barrier()
    gw.atomic.add(counts, t, mine[t])


def naive_matmul(a, b, out):
    row, col = gw.global_idx.y, gw.global_idx.x
    if row < out.shape[0] and col < out.shape[1]:
        total = 0.0
        for k in range(a.shape[1]):
            total += a[row, k] * b[k, col]
        out[row, col] = total


def tiled_matmul(a, b, out):
    left, right = gw.shared(gw.f32, (TILE, TILE)), gw.shared(gw.f32, (TILE, TILE))
    tx, ty = gw.thread_idx.x, gw.thread_idx.y
    row, col = gw.global_idx.y, gw.global_idx.x
    total = 0.0
    for start in range(0, a.shape[1], TILE):
        left[ty, tx] = a[row, start + tx] if row < a.shape[0] and start + tx < a.shape[1] else 0
        right[ty, tx] = b[start + ty, col] if start + ty < b.shape[0] and col < b.shape[1] else 0
        gw.barrier()
        for k in range(TILE):
            total += left[ty, k] * right[k, tx]
        gw.barrier()
    if row < out.shape[0] and col < out.shape[1]:
        out[row, col] = total


def nbody(bodies: gw.Tensor[gw.f32, gw.DYNAMIC, 4], forces: gw.Tensor[gw.f32, gw.DYNAMIC, 3]):
    i = gw.global_idx.x
    if i < len(bodies):
        x, y, z = bodies[i, 0], bodies[i, 1], bodies[i, 2]
        fx = fy = fz = 0.0
        for j in range(len(bodies)):
            dx, dy, dz = bodies[j, 0] - x, bodies[j, 1] - y, bodies[j, 2] - z
            inverse = gw.rsqrt(dx * dx + dy * dy + dz * dz + 0.01)
            pull = bodies[j, 3] * inverse * inverse * inverse
            fx += dx * pull
            fy += dy * pull
            fz += dz * pull
        forces[i] = fx, fy, fz


def mandelbrot(out, limit):
    row, col = gw.global_idx.y, gw.global_idx.x
    if row < out.shape[0] and col < out.shape[1]:
        # Each peer says `float` too. With no type, the comparison below would be made in Python's precision.
        cx, cy = -2.0 + 3.0 * gw.f32(col) / out.shape[1], -1.5 + 3.0 * gw.f32(row) / out.shape[0]
        x = y = 0.0
        count = 0
        while count < limit and x * x + y * y <= 4:
            x, y = x * x - y * y + cx, 2 * x * y + cy
            count += 1
        out[row, col] = count


def gelu(x, out):
    i = gw.global_idx.x
    if i < len(x):
        v = x[i]
        out[i] = 0.5 * v * (1 + math.tanh(0.7978845608 * (v + 0.044715 * v * v * v)))


def spmv(starts, columns, values, x, out):
    row = gw.global_idx.x
    if row < len(out):
        total = 0.0
        for j in range(starts[row], starts[row + 1]):
            total += values[j] * x[columns[j]]
        out[row] = total
