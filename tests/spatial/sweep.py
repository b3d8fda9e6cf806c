"""The structures on every device and through `ptxas`, which takes minutes: pytest tests/spatial/sweep.py"""

import math

import numpy as np
import pytest
import test_bvh
import test_hash_grid
import test_mesh

from gridwork.spatial import HashGrid


@pytest.mark.parametrize(("dtype", "dims"), [(np.float32, 3), (np.float64, 2)])
def test_open_grids(ctx, dtype, dims):
    test_hash_grid.assert_open_grid_works(dtype, dims, 90 if ctx.device.kind == "check" else 900)


def test_a_slab_is_periodic_along_some_axes(ctx):
    points, period = np.random.default_rng(2).random((300, 2)), (math.inf, 1)
    grid = HashGrid(points, 0.1, period)
    test_hash_grid.assert_finds_all(grid, points, np.float32(points), 0.15, np.array(period))


def test_boxes(ctx):
    test_bvh.test_queries_find_each_box_once(ctx)


def test_meshes(ctx):
    test_mesh.test_rays_and_points_find_the_nearest_triangle(ctx)
    test_mesh.test_contains_counts_each_edge_and_vertex_once(ctx)
