import math

import numpy as np
from numba import float32 as f32
from numba import prange

from .common import PARTS, helper, parallel


@helper
def around(x, n):
    cell = int(x * f32(n))
    return range(max(cell - 1, 0), min(cell + 2, n))


@parallel
def density(x, ranges, n, h, rho):
    for i in prange(len(rho)):
        px, py, pz, total = x[i, 0], x[i, 1], x[i, 2], f32(0)
        for a in around(px, n):
            for b in around(py, n):
                for c in around(pz, n):
                    k = (a * n + b) * n + c
                    for j in range(ranges[k, 0], ranges[k, 1]):
                        dx, dy, dz = px - x[j, 0], py - x[j, 1], pz - x[j, 2]
                        q = max(f32(1) - (dx * dx + dy * dy + dz * dz) / (h * h), f32(0))
                        total += q * q * q
        rho[i] = total


@parallel
def pressure(x, ranges, n, h, rho, out):
    for i in prange(len(rho)):
        px, py, pz = x[i, 0], x[i, 1], x[i, 2]
        fx = fy = fz = f32(0)
        for a in around(px, n):
            for b in around(py, n):
                for c in around(pz, n):
                    k = (a * n + b) * n + c
                    for j in range(ranges[k, 0], ranges[k, 1]):
                        dx, dy, dz = px - x[j, 0], py - x[j, 1], pz - x[j, 2]
                        r2 = dx * dx + dy * dy + dz * dz
                        if 0 < r2 < h * h:
                            r = math.sqrt(r2)
                            q = f32(1) - r / h
                            push = (rho[i] + rho[j]) / (f32(2) * rho[j]) * q * q / r
                            fx, fy, fz = fx + dx * push, fy + dy * push, fz + dz * push
        out[i, 0], out[i, 1], out[i, 2] = fx, fy, fz


@helper
def spline(x, cells):
    base = int(x * f32(cells) - f32(0.5))
    f = x * f32(cells) - f32(base)
    a, b, c = f32(1.5) - f, f - f32(1), f - f32(0.5)
    return base, f, (f32(0.5) * a * a, f32(0.75) - b * b, f32(0.5) * c * c)


@helper
def clear_nodes(nodes):
    nodes[:] = 0


@parallel
def to_grid(x, v, affine, volume, stiffness, nodes, cells):
    copies = np.zeros((PARTS, len(nodes), 4), np.float32)
    for part in prange(PARTS):
        mine = copies[part]
        for p in range(len(x) * part // PARTS, len(x) * (part + 1) // PARTS):
            (bx, fx, wx), (by, fy, wy) = spline(x[p, 0], cells), spline(x[p, 1], cells)
            bz, fz, wz = spline(x[p, 2], cells)
            c, stress = affine[p], stiffness * (f32(1) - volume[p])
            for i in range(3):
                for j in range(3):
                    for k in range(3):
                        d, weight = (f32(i) - fx, f32(j) - fy, f32(k) - fz), wx[i] * wy[j] * wz[k]
                        node = ((bx + i) * cells + by + j) * cells + bz + k
                        for a in range(3):
                            moved = c[a, 0] * d[0] + c[a, 1] * d[1] + c[a, 2] * d[2]
                            mine[node, a] += weight * (v[p, a] + moved + stress * d[a])
                        mine[node, 3] += weight
    for node in prange(len(nodes)):
        for part in range(PARTS):
            for a in range(4):
                nodes[node, a] += copies[part, node, a]


@parallel
def move_nodes(nodes, fall):
    for i in prange(len(nodes)):
        mass = nodes[i, 3]
        if mass > 0:
            nodes[i, 0], nodes[i, 1], nodes[i, 2] = nodes[i, 0] / mass, nodes[i, 1] / mass - fall, nodes[i, 2] / mass


@parallel
def from_grid(x, nodes, cells, v, affine):
    for p in prange(len(x)):
        (bx, fx, wx), (by, fy, wy), (bz, fz, wz) = (
            spline(x[p, 0], cells),
            spline(x[p, 1], cells),
            spline(x[p, 2], cells),
        )
        for a in range(3):
            velocity = cx = cy = cz = f32(0)
            for i in range(3):
                for j in range(3):
                    for k in range(3):
                        part = wx[i] * wy[j] * wz[k] * nodes[((bx + i) * cells + by + j) * cells + bz + k, a]
                        velocity += part
                        cx, cy, cz = cx + part * (f32(i) - fx), cy + part * (f32(j) - fy), cz + part * (f32(k) - fz)
            v[p, a] = velocity
            affine[p, a, 0], affine[p, a, 1], affine[p, a, 2] = f32(4) * cx, f32(4) * cy, f32(4) * cz


@parallel
def pair_forces(atoms, neighbours, counts, cutoff, out):
    for i in prange(len(atoms)):
        fx = fy = fz = energy = f32(0)
        for k in range(counts[i]):
            j = neighbours[k, i]
            dx, dy, dz = atoms[i, 0] - atoms[j, 0], atoms[i, 1] - atoms[j, 1], atoms[i, 2] - atoms[j, 2]
            r2 = dx * dx + dy * dy + dz * dz
            if r2 < cutoff * cutoff:
                inverse = f32(1) / r2
                sixth = inverse * inverse * inverse
                push = atoms[j, 3] * sixth * (f32(48) * sixth - f32(24)) * inverse
                fx, fy, fz = fx + dx * push, fy + dy * push, fz + dz * push
                energy += atoms[j, 3] * sixth * (f32(2) * sixth - f32(2))
        out[i, 0], out[i, 1], out[i, 2], out[i, 3] = fx, fy, fz, energy


SPRINGS = np.array([(dx, dy) for dx in range(-2, 3) for dy in range(-2, 3) if 0 < abs(dx) + abs(dy) <= 2])
INVERSE_LENGTHS = np.float32(1 / np.hypot(*SPRINGS.T))


@parallel
def pull(x, v, stiffness, damping, dt, new_x, new_v):
    rows, cols, _ = x.shape
    for row in prange(rows):
        for col in range(cols):
            px, py, pz = x[row, col, 0], x[row, col, 1], x[row, col, 2]
            vx, vy, vz = v[row, col, 0], v[row, col, 1], v[row, col, 2]
            fx, fy, fz = f32(0), f32(-9.8), f32(0)
            for spring in range(len(SPRINGS)):
                r, c = np.int64(row) + SPRINGS[spring, 1], col + SPRINGS[spring, 0]
                if 0 <= r < rows and 0 <= c < cols:
                    dx, dy, dz = x[r, c, 0] - px, x[r, c, 1] - py, x[r, c, 2] - pz
                    length = math.sqrt(dx * dx + dy * dy + dz * dz)
                    dx, dy, dz = dx / length, dy / length, dz / length
                    parting = (v[r, c, 0] - vx) * dx + (v[r, c, 1] - vy) * dy + (v[r, c, 2] - vz) * dz
                    tension = stiffness * (length * INVERSE_LENGTHS[spring] - f32(1)) + damping * parting
                    fx, fy, fz = fx + dx * tension, fy + dy * tension, fz + dz * tension
            vx, vy, vz = vx + dt * fx, vy + dt * fy, vz + dt * fz
            new_x[row, col, 0], new_x[row, col, 1], new_x[row, col, 2] = px + dt * vx, py + dt * vy, pz + dt * vz
            new_v[row, col, 0], new_v[row, col, 1], new_v[row, col, 2] = vx, vy, vz


@parallel
def push(field, state, moved):
    side, one = len(field), f32(1)
    for p in prange(len(state)):
        x, y, vx, vy = state[p]
        for _ in range(20):
            u, v, i, j = x - np.floor(x), y - np.floor(y), math.floor(x) % side, math.floor(y) % side
            for b in range(2):
                for a in range(2):
                    row, column = j + b if j + b < side else 0, i + a if i + a < side else 0
                    weight = (u if a else one - u) * (v if b else one - v)
                    vx, vy = vx + weight * field[row, column, 0], vy + weight * field[row, column, 1]
            x, y = x + vx, y + vy
        moved[p] = x, y, vx, vy
