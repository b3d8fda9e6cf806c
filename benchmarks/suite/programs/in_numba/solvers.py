import numpy as np
from numba import float32 as f32
from numba import prange

from .common import PARTS, helper, parallel


@parallel
def cg_solve(starts, columns, values, b, x, tolerance, most, steps):
    n, rr = len(b), f32(0)
    r, p, Ap = np.empty_like(b), np.empty_like(b), np.empty_like(b)
    for i in prange(n):
        x[i], r[i], p[i] = 0, b[i], b[i]
        rr += b[i] * b[i]
    goal, step = rr * tolerance * tolerance, 0
    while rr > goal and step < most:
        curvature, following = f32(0), f32(0)
        for i in prange(n):
            value = f32(0)
            for k in range(starts[i], starts[i + 1]):
                value += values[k] * p[columns[k]]
            Ap[i] = value
            curvature += p[i] * value
        alpha = rr / curvature
        for i in prange(n):
            x[i] += alpha * p[i]
            r[i] -= alpha * Ap[i]
            following += r[i] * r[i]
        beta, rr = following / rr, following
        for i in prange(n):
            p[i] = r[i] + beta * p[i]
        step += 1
    steps[0] = step


@helper
def clear_forces(forces):
    forces[:] = 0


@helper
def times(a, b):
    """Matrices are tuples of nine numbers, which stay in registers."""

    def at(i, j):
        return a[3 * i] * b[j] + a[3 * i + 1] * b[3 + j] + a[3 * i + 2] * b[6 + j]

    return at(0, 0), at(0, 1), at(0, 2), at(1, 0), at(1, 1), at(1, 2), at(2, 0), at(2, 1), at(2, 2)


@helper
def transposed(a):
    return a[0], a[3], a[6], a[1], a[4], a[7], a[2], a[5], a[8]


@helper
def edges_along(x, tet, axis):
    return x[tet[0], axis] - x[tet[3], axis], x[tet[1], axis] - x[tet[3], axis], x[tet[2], axis] - x[tet[3], axis]


@parallel
def elastic_forces(x, tets, rest, mu, lam, forces):
    copies = np.zeros((PARTS, len(x), 3), np.float32)
    for part in prange(PARTS):
        mine = copies[part]
        for t in range(len(tets) * part // PARTS, len(tets) * (part + 1) // PARTS):
            tet, m = (tets[t, 0], tets[t, 1], tets[t, 2], tets[t, 3]), rest[t]
            inverse = m[0, 0], m[0, 1], m[0, 2], m[1, 0], m[1, 1], m[1, 2], m[2, 0], m[2, 1], m[2, 2]
            f = times(edges_along(x, tet, 0) + edges_along(x, tet, 1) + edges_along(x, tet, 2), inverse)
            c = times(transposed(f), f)
            d = lam * f32(0.5) * (c[0] + c[4] + c[8] - f32(3)) - mu
            s01, s02, s12 = mu * c[1], mu * c[2], mu * c[5]
            stress = mu * c[0] + d, s01, s02, s01, mu * c[4] + d, s12, s02, s12, mu * c[8] + d
            h = times(times(f, stress), transposed(inverse))
            for axis in range(3):
                for k in range(3):
                    mine[tet[k], axis] -= h[3 * axis + k]
                mine[tet[3], axis] += h[3 * axis] + h[3 * axis + 1] + h[3 * axis + 2]
    for i in prange(len(x)):
        for part in range(PARTS):
            for axis in range(3):
                forces[i, axis] += copies[part, i, axis]


@parallel
def thomas(diagonal, right, ratios, x):
    rows, columns = x.shape
    for part in prange(-(-columns // 256)):
        first, last = part * 256, min(part * 256 + 256, columns)
        ratio, value = np.zeros(last - first, np.float32), np.zeros(last - first, np.float32)
        for i in range(rows):
            own, given, kept, found = diagonal[i, first:last], right[i, first:last], ratios[i, first:], x[i, first:]
            for j in range(last - first):
                kept[j] = ratio[j] = f32(1) / (own[j] - ratio[j])
                found[j] = value[j] = (given[j] + value[j]) * ratio[j]
        for i in range(rows - 2, -1, -1):
            kept, found = ratios[i, first:], x[i, first:]
            for j in range(last - first):
                found[j] = value[j] = found[j] + kept[j] * value[j]
