"""Sparse solvers and finite elements."""

from typing import NamedTuple

import numpy as np

import gridwork as gw

from ..case import Case, Launch, line, poisoned
from .common import Floats, Ints, Mat3s, N, Vec3s, program, untuned


class CSR(NamedTuple):
    starts: Ints
    columns: Ints
    values: Floats

    def row_dot(self, i, x):
        return sum(self.values[k] * x[self.columns[k]] for k in range(self.starts[i], self.starts[i + 1]))


@gw.kernel
def cg_solve(A: CSR, b: Floats, x: Floats, tolerance: gw.f32, most, steps: Ints):
    n = len(b)
    r, p, Ap = gw.workspace(gw.f32, (3, n), zeroed=False)
    mine = 0.0
    for i in gw.grid.range(n):
        x[i], r[i], p[i] = 0, b[i], b[i]
        mine += b[i] ** 2
    rr = gw.grid.sum(mine)
    goal, step = rr * tolerance**2, 0
    while rr > goal and step < most:
        mine = 0.0
        for i in gw.grid.range(n):
            Ap[i] = value = A.row_dot(i, p)
            mine += p[i] * value
        alpha, mine = rr / gw.grid.sum(mine), 0.0
        for i in gw.grid.range(n):
            x[i] += alpha * p[i]
            r[i] -= alpha * Ap[i]
            mine += r[i] ** 2
        old, rr = rr, gw.grid.sum(mine)
        for i in gw.grid.range(n):
            p[i] = r[i] + rr / old * p[i]
        gw.grid.sync()
        step += 1
    if gw.grid.rank == 0:
        steps[0] = step


def poisson(side, shift=0.01):
    i = np.arange(side * side)[:, None]
    keep = np.hstack([i >= side, i % side > 0, i >= 0, i % side < side - 1, i < side * (side - 1)])
    values = np.broadcast_to(np.float32([-1, -1, 4 + shift, -1, -1]), keep.shape)
    columns = i + np.array([-side, -1, 0, 1, side])
    return CSR(np.int32(np.r_[0, keep.sum(1).cumsum()]), np.int32(columns[keep]), values[keep])


@program(12, 200, 2048)
def conjugate_gradients(side, random):
    """The whole solve is one launch."""
    n = side * side
    x, scratch = poisoned(n), (np.zeros(3 * n + 8192, np.float32), np.zeros(1, np.uint32))
    arguments = poisson(side), random.standard_normal(n, np.float32), x, 1e-5, 500, poisoned(1, np.int32)
    return Case(f"{side}²", [Launch(cg_solve, gw.AUTO, (256, 1), arguments, (*scratch, n), True)], (x,), tolerance=1e-3)


@gw.kernel
def clear_forces(forces: Vec3s):
    i = gw.global_idx.x
    if i < len(forces):
        forces[i] = 0


@gw.kernel
def elastic_forces(x: Vec3s, tets: gw.Tensor[gw.i32, N, 4], rest: Mat3s, mu: gw.f32, lam: gw.f32, forces: Vec3s):
    """St. Venant-Kirchhoff tetrahedra. `rest` has the inverse of each one's edges at rest."""
    t = gw.global_idx.x
    if t < len(tets):
        corners, inverse = tets[t].copy(), rest[t].copy()
        edges = gw.array([[x[corners[k], axis] - x[corners[3], axis] for k in range(3)] for axis in range(3)])
        identity = gw.array([[1.0, 0, 0], [0, 1, 0], [0, 0, 1]])
        f = edges @ inverse
        strain = 0.5 * (f.T @ f - identity)
        h = f @ (2 * mu * strain + lam * (strain[0, 0] + strain[1, 1] + strain[2, 2]) * identity) @ inverse.T
        for axis in gw.unroll(range(3)):
            for k in gw.unroll(range(3)):
                gw.atomic.add(forces, (corners[k], axis), -h[axis, k])
            gw.atomic.add(forces, (corners[3], axis), h[axis].sum())


@program(5, 36, 100)
def finite_elements(side, random):
    sites = np.indices((side,) * 3).reshape(3, -1).T.copy()
    first, steps = np.flatnonzero((sites < side - 1).all(1)), np.array([side * side, side, 1])
    orders = [(0, 1, 2), (0, 2, 1), (1, 0, 2), (1, 2, 0), (2, 0, 1), (2, 1, 0)]
    tets = np.int32(first[:, None, None] + [np.r_[0, steps[list(order)].cumsum()] for order in orders]).reshape(-1, 4)
    rest = np.float32(np.linalg.inv((sites[tets[:, :3]] - sites[tets[:, 3:]]).swapaxes(1, 2)))
    x, forces = np.float32(sites + random.uniform(-0.2, 0.2, sites.shape)), poisoned(sites.shape)
    launches = [
        Launch(clear_forces, *line(len(x)), (forces,), (len(x),)),
        Launch(elastic_forces, *line(len(tets), 128), (x, tets, rest, 1.0, 2.0, forces), (len(tets),)),
    ]
    return Case(f"{len(tets):,}", launches, (forces,))


@gw.kernel
def thomas(diagonal, right, ratios, x):
    """A system in each column, with -1 on both sides of the diagonal."""
    j = gw.global_idx.x
    if j < x.shape[1]:
        ratio = value = gw.f32(0)
        for i in range(len(x)):
            ratio = 1 / (diagonal[i, j] - ratio)
            value = (right[i, j] + value) * ratio
            ratios[i, j], x[i, j] = ratio, value
        for i in range(len(x) - 2, -1, -1):
            value = x[i, j] + ratios[i, j] * value
            x[i, j] = value


@untuned((9, 100), (100, 20_000), (100, 500_000))
def tridiagonal(shape, random):
    diagonal, right, x = 2 + random.random(shape, np.float32), random.random(shape, np.float32), poisoned(shape)
    launch = Launch(thomas, *line(shape[1], 128), (diagonal, right, poisoned(shape), x), shape)
    return Case(f"{shape[1]:,} of {shape[0]}", [launch], (x,))
