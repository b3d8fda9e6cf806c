"""Particles: smoothed-particle hydrodynamics, the material point method and molecular dynamics."""

import math
from typing import NamedTuple

import numpy as np

import gridwork as gw

from ..case import Case, Launch, line, plane, poisoned
from .common import Floats, Ints, Mat3s, N, Vec3s, Vec4s, program, untuned


class Cells(NamedTuple):
    """Points in the unit cube, sorted by cell."""

    x: Vec3s
    ranges: gw.Tensor[gw.i32, N, 2]
    cells: gw.i32

    def near(self, point):
        c, n = (point * self.cells).astype(gw.i32), self.cells
        return (
            j
            for a in range(max(c[0] - 1, 0), min(c[0] + 2, n))
            for b in range(max(c[1] - 1, 0), min(c[1] + 2, n))
            for d in range(max(c[2] - 1, 0), min(c[2] + 2, n))
            for j in range(*self.ranges[(a * n + b) * n + d])
        )


def sorted_points(n, cells, random, low=0.0, high=0.999):
    x = random.uniform(low, high, (n, 3)).astype(np.float32)
    keys = np.int32(x * np.float32(cells)) @ [cells * cells, cells, 1]
    order = np.argsort(keys)
    edges = np.searchsorted(keys[order], np.arange(cells**3 + 1)).astype(np.int32)
    return Cells(x[order], np.stack([edges[:-1], edges[1:]], 1), cells)


@gw.kernel
def density(g: Cells, h: gw.f32, rho: Floats):
    for i in gw.grid.range(len(rho)):
        here, total = g.x[i].copy(), 0.0
        for j in g.near(here):
            d = here - g.x[j]
            total += max(1 - (d @ d) / (h * h), 0) ** 3
        rho[i] = total


@gw.kernel
def pressure(g: Cells, h: gw.f32, rho: Floats, out: Vec3s):
    for i in gw.grid.range(len(rho)):
        here, force = g.x[i].copy(), gw.array([0.0] * 3)
        for j in g.near(here):
            d = here - g.x[j]
            r2 = d @ d
            if 0 < r2 < h * h:
                r = math.sqrt(r2)
                force += d * ((rho[i] + rho[j]) / (2 * rho[j]) * (1 - r / h) ** 2 / r)
        out[i] = force


@program(600, 2**15, 2**21)
def sph(n, random):
    cells = round((n / 8) ** (1 / 3))
    g, rho, force = sorted_points(n, cells, random), poisoned(n), poisoned((n, 3))
    launches = [
        Launch(density, *line(n, 128), (g, 1 / cells, rho), (n,)),
        Launch(pressure, *line(n, 128), (g, 1 / cells, rho, force), (n,)),
    ]
    return Case(f"{n:,}", launches, (rho, force), tolerance=1e-3)


def spline(x, cells):
    """The first of a particle's 3 x 3 x 3 nodes, its place relative to that, and the weights along each axis."""
    base = (x * cells - 0.5).astype(gw.i32)
    f = x * cells - base.astype(gw.f32)
    return base, f, (0.5 * (1.5 - f) ** 2, 0.75 - (f - 1) ** 2, 0.5 * (f - 0.5) ** 2)


@gw.kernel
def clear_nodes(nodes: Vec4s):
    i = gw.global_idx.x
    if i < len(nodes):
        nodes[i] = 0


@gw.kernel
def to_grid(x: Vec3s, v: Vec3s, affine: Mat3s, volume: Floats, stiffness: gw.f32, nodes: Vec4s, cells: gw.i32):
    p = gw.global_idx.x
    if p < len(x):
        base, f, w = spline(x[p].copy(), cells)
        velocity, c, stress = v[p].copy(), affine[p].copy(), stiffness * (1 - volume[p])
        for i in gw.unroll(range(3)):
            for j in gw.unroll(range(3)):
                for k in gw.unroll(range(3)):
                    d, weight = gw.array([i - f[0], j - f[1], k - f[2]]), w[i][0] * w[j][1] * w[k][2]
                    node = ((base[0] + i) * cells + base[1] + j) * cells + base[2] + k
                    momentum = weight * (velocity + c @ d + stress * d)
                    for axis in gw.unroll(range(3)):
                        gw.atomic.add(nodes, (node, axis), momentum[axis])
                    gw.atomic.add(nodes, (node, 3), weight)


@gw.kernel
def move_nodes(nodes: Vec4s, fall: gw.f32):
    i = gw.global_idx.x
    if i < len(nodes):
        x, y, z, mass = nodes[i]
        if mass > 0:
            nodes[i] = x / mass, y / mass - fall, z / mass, mass


@gw.kernel
def from_grid(x: Vec3s, nodes: Vec4s, cells: gw.i32, v: Vec3s, affine: Mat3s):
    p = gw.global_idx.x
    if p < len(x):
        base, f, w = spline(x[p].copy(), cells)
        velocity, c = gw.array([0.0] * 3), gw.array([[0.0] * 3] * 3)
        for i in gw.unroll(range(3)):
            for j in gw.unroll(range(3)):
                for k in gw.unroll(range(3)):
                    d, weight = gw.array([i - f[0], j - f[1], k - f[2]]), w[i][0] * w[j][1] * w[k][2]
                    part = weight * nodes[((base[0] + i) * cells + base[1] + j) * cells + base[2] + k, :3]
                    velocity += part
                    c += part[:, None] * d
        v[p], affine[p] = velocity, 4 * c


@program(300, 2**16, 2**22)
def mpm(n, random):
    cells = max(round((n / 4) ** (1 / 3)), 8)
    x = sorted_points(n, cells, random, 1 / cells, 1 - 2 / cells).x
    v, affine = random.standard_normal((n, 3), np.float32), random.standard_normal((n, 3, 3), np.float32)
    volume, nodes = random.uniform(0.9, 1.1, n).astype(np.float32), poisoned((cells**3, 4))
    outputs = poisoned((n, 3)), poisoned((n, 3, 3))
    launches = [
        Launch(clear_nodes, *line(len(nodes)), (nodes,), (len(nodes),)),
        Launch(to_grid, *line(n, 128), (x, v, affine, volume, 4.0, nodes, cells), (n,)),
        Launch(move_nodes, *line(len(nodes)), (nodes, 0.01), (len(nodes),)),
        Launch(from_grid, *line(n, 128), (x, nodes, cells, *outputs), (n,)),
    ]
    return Case(f"{n:,}", launches, outputs)


@gw.kernel
def pair_forces(atoms: Vec4s, neighbours: gw.Tensor[gw.i32, N, N], counts: Ints, cutoff: gw.f32, out: Vec4s):
    """Each atom has a position and a strength. It gets a force and an energy."""
    i = gw.global_idx.x
    if i < len(atoms):
        here, force, energy = atoms[i, :3].copy(), gw.array([0.0] * 3), 0.0
        for k in range(counts[i]):
            other = atoms[neighbours[k, i]]
            d = here - other[:3]
            r2, strength = d @ d, other[3]
            if r2 < cutoff * cutoff:
                inverse = 1 / r2
                sixth = inverse * inverse * inverse
                force += d * (strength * sixth * (48 * sixth - 24) * inverse)
                energy += strength * sixth * (2 * sixth - 2)
        out[i] = force[0], force[1], force[2], energy


@program(7, 48, 128)
def lennard_jones(side, random):
    n, sites = side**3, np.indices((side,) * 3).reshape(3, -1).T.copy()
    atoms = np.float32(np.c_[1.1 * sites + random.uniform(-0.1, 0.1, (n, 3)), random.uniform(0.5, 1, n)])
    steps = [step for step in np.indices((5, 5, 5)).reshape(3, -1).T - 2 if 0 < step @ step <= 5]
    neighbours = np.int32([(sites + step) % side @ [side * side, side, 1] for step in steps])
    counts, out = random.integers(len(steps) - 8, len(steps) + 1, n, np.int32), poisoned((n, 4))
    return Case(f"{n:,}", [Launch(pair_forces, *line(n, 128), (atoms, neighbours, counts, 2.5, out), (n,))], (out,))


SPRINGS = [(dx, dy) for dx in range(-2, 3) for dy in range(-2, 3) if 0 < abs(dx) + abs(dy) <= 2]
Sheet = gw.Tensor[gw.f32, N, N, 3]


@gw.kernel
def pull(x: Sheet, v: Sheet, stiffness: gw.f32, damping: gw.f32, dt: gw.f32, new_x: Sheet, new_v: Sheet):
    col, row = gw.global_idx.x, gw.global_idx.y
    rows, cols, _ = x.shape
    if row < rows and col < cols:
        here, moving, force = x[row, col].copy(), v[row, col].copy(), gw.array([0.0, -9.8, 0.0])
        for dx, dy in SPRINGS:
            if 0 <= row + dy < rows and 0 <= col + dx < cols:
                d = x[row + dy, col + dx] - here
                length = math.sqrt(d @ d)
                along = d / length
                stretch = length / math.hypot(dx, dy) - 1
                force += along * (stiffness * stretch + damping * ((v[row + dy, col + dx] - moving) @ along))
        moving += dt * force
        new_x[row, col], new_v[row, col] = here + dt * moving, moving


@program(20, 400, 2048)
def cloth(n, random):
    x = np.float32(np.dstack([*np.indices((n, n)), np.zeros((n, n))]) + random.uniform(-0.1, 0.1, (n, n, 3)))
    v, outputs = random.standard_normal((n, n, 3), np.float32), (poisoned((n, n, 3)), poisoned((n, n, 3)))
    return Case(f"{n}²", [Launch(pull, *plane(n, n), (x, v, 500.0, 2.0, 0.01, *outputs), (n, n))], outputs)


@gw.kernel
def push(field: gw.Tensor[gw.f32, gw.DYNAMIC, gw.DYNAMIC, 2], state: Vec4s, moved: Vec4s):
    """Twenty steps of a charge in a periodic field. Its state is its place, in cells, and its velocity."""
    p = gw.global_idx.x
    if p < len(state):
        (x, y, vx, vy), side = state[p], len(field)
        for _ in range(20):
            i, j = math.floor(x), math.floor(y)
            u, v = x - i, y - j
            for di, dj, weight in ((0, 0, (1 - u) * (1 - v)), (1, 0, u * (1 - v)), (0, 1, (1 - u) * v), (1, 1, u * v)):
                ex, ey = field[(j + dj) % side, (i + di) % side]
                vx, vy = vx + weight * ex, vy + weight * ey
            x, y = x + vx, y + vy
        moved[p] = x, y, vx, vy


@untuned(300, 2**16, 2**22)
def particle_in_cell(n, random):
    field, moved = np.float32(random.uniform(-0.01, 0.01, (100, 100, 2))), poisoned((n, 4))
    state = np.float32(np.c_[random.uniform(0, 100, (n, 2)), random.uniform(-0.3, 0.3, (n, 2))])
    return Case(f"{n:,} x 20", [Launch(push, *line(n), (field, state, moved), (100, n))], (moved,))
