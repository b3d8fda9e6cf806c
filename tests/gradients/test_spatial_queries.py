"""Gradients through structures that are built, and queried, from tensors that carry one."""

import math

import numpy as np
from differences import check_gradient
from helpers import on

import gridwork as gw
from gridwork.spatial import HashGrid, Mesh

Points = gw.Tensor[gw.f64, gw.DYNAMIC, 3]


@gw.kernel
def density(grid, points: Points, out):
    for i in gw.grid.range(len(points)):
        for j in grid.near(points[i], 0.4):
            gap = points[i] - points[j]
            out[i] += math.exp(-gap @ gap)


@on("cpu")
def test_neighbours(ctx):
    def densities(points):
        out = ctx.zeros(len(points), gw.f64)
        density[gw.AUTO, 32](HashGrid(points, 0.4), points, out)
        return out

    assert check_gradient(ctx, densities, np.random.default_rng(0).random((40, 3)))[0].numpy().any()


@gw.kernel
def probe(mesh, points: Points, directions: Points, out):
    for i in gw.grid.range(len(points)):
        for k, hit in enumerate((mesh.cast(points[i], directions[i]), mesh.closest(3 * points[i]))):
            if hit.triangle >= 0:
                out[i, k] = hit.distance
            if min(hit.u, hit.v, 1 - hit.u - hit.v) > 1e-3:  # On an edge, either triangle may be given.
                out[i, k] += hit.u - 2 * hit.v + hit.normal[0]


@on("cpu")
def test_rays_and_closest_points(ctx):
    def probes(vertices, points, directions):
        out = ctx.zeros((len(points), 2), gw.f64)
        probe[gw.AUTO, 32](Mesh(vertices, [[0, 2, 1], [0, 1, 3], [0, 3, 2], [1, 2, 3]]), points, directions, out)
        return out

    random = np.random.default_rng(0)
    vertices = np.array([[1, 1, 1], [1, -1, -1], [-1, 1, -1], [-1, -1, 1]]) + 0.1 * random.normal(size=(4, 3))
    gradients = check_gradient(ctx, probes, vertices, 0.4 * random.normal(size=(30, 3)), random.normal(size=(30, 3)))
    assert all(gradient.numpy().any() for gradient in gradients)
