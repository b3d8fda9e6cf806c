"""The kernels that `prange` can express: those with no shared memory, barriers or atomics. All stay in `float32`."""

import math

import numba
from numba import float32 as f32
from numba import prange

parallel = numba.njit(parallel=True, fastmath=True, error_model="numpy", cache=True)


@parallel
def saxpy(a, x, y):
    for i in prange(len(x)):
        y[i] += f32(a) * x[i]


@parallel
def stencil(x, out):
    for row in prange(1, x.shape[0] - 1):
        for col in range(1, x.shape[1] - 1):
            total = x[row, col] + x[row - 1, col] + x[row + 1, col] + x[row, col - 1] + x[row, col + 1]
            out[row, col] = f32(0.2) * total


@parallel
def naive_matmul(a, b, out):
    for row in prange(out.shape[0]):
        for col in range(out.shape[1]):
            total = f32(0)
            for k in range(a.shape[1]):
                total += a[row, k] * b[k, col]
            out[row, col] = total


@parallel
def nbody(bodies, forces):
    for i in prange(len(bodies)):
        x, y, z = bodies[i, 0], bodies[i, 1], bodies[i, 2]
        fx = fy = fz = f32(0)
        for j in range(len(bodies)):
            dx, dy, dz = bodies[j, 0] - x, bodies[j, 1] - y, bodies[j, 2] - z
            inverse = f32(1) / math.sqrt(dx * dx + dy * dy + dz * dz + f32(0.01))
            pull = bodies[j, 3] * inverse * inverse * inverse
            fx += dx * pull
            fy += dy * pull
            fz += dz * pull
        forces[i, 0], forces[i, 1], forces[i, 2] = fx, fy, fz


@parallel
def mandelbrot(out, limit):
    for row in prange(out.shape[0]):
        for col in range(out.shape[1]):
            cx = f32(-2) + f32(3) * f32(col) / f32(out.shape[1])
            cy = f32(-1.5) + f32(3) * f32(row) / f32(out.shape[0])
            x = y = f32(0)
            count = 0
            while count < limit and x * x + y * y <= f32(4):
                x, y = x * x - y * y + cx, f32(2) * x * y + cy
                count += 1
            out[row, col] = count


@parallel
def gelu(x, out):
    for i in prange(len(x)):
        v = x[i]
        out[i] = f32(0.5) * v * (f32(1) + math.tanh(f32(0.7978845608) * (v + f32(0.044715) * v * v * v)))


@parallel
def spmv(starts, columns, values, x, out):
    for row in prange(len(out)):
        total = f32(0)
        for j in range(starts[row], starts[row + 1]):
            total += values[j] * x[columns[j]]
        out[row] = total
