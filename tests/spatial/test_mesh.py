"""`Mesh`, against every triangle in f64."""

import itertools
import math

import assembling
import numpy as np
import pytest
from helpers import on

import gridwork as gw
from gridwork.spatial import Mesh

pytestmark = pytest.mark.no_ptxas  # `sweep.py` assembles it all.


@gw.kernel
def query(mesh, places, directions, near, far, hits, inside):
    for i in gw.grid.range(len(places)):
        for k, hit in enumerate((mesh.cast(places[i], directions[i], far, near), mesh.closest(places[i], far))):
            hits[k, i] = (hit.distance, hit.triangle, hit.u, hit.v, *hit.normal)
        inside[i] = mesh.contains(places[i])


def ask(mesh, places, directions=(0, 0, 1), near=0.0, far=math.inf):
    places, directions = (np.array(rows, np.float32, order="C") for rows in np.broadcast_arrays(places, directions))
    hits, inside = np.zeros((2, len(places), 7), np.float32), np.zeros(len(places), bool)
    query[2, 32](mesh, places, directions, near, far, hits, inside)
    return *hits, inside


def dot(a, b):
    return (a * b).sum(-1)


@np.errstate(all="ignore")
def brute_force(corners, places, directions, near):
    """The distances along each ray, and from each place, to each triangle."""
    (a, b, c), p, d = np.float64(corners).transpose(1, 0, 2), np.float64(places)[:, None], directions[:, None]
    normal, edges = np.cross(b - a, c - a), [(a, b), (b, c), (c, a)]

    def is_over(point):
        return np.all([dot(np.cross(end - start, point - start), normal) > 0 for start, end in edges], axis=0)

    t = dot(a - p, normal) / dot(d, normal)
    along = np.where(is_over(p + t[..., None] * d) & (t >= near), t, np.inf)
    apart = np.where(is_over(p), abs(dot(a - p, normal)) / np.linalg.norm(normal, axis=-1), np.inf)
    for start, end in edges:
        share = np.nan_to_num(dot(p - start, end - start) / dot(end - start, end - start)).clip(0, 1)
        apart = np.minimum(apart, np.linalg.norm(start + share[..., None] * (end - start) - p, axis=-1))
    return along, apart


def assert_like_brute_force(mesh, corners, places, directions, near=0.0, far=math.inf):
    places, directions = np.float32(places), np.float32(directions)
    for is_ray, hits, distances in zip(
        (True, False),
        ask(mesh, places, directions, near, far),
        brute_force(corners, places, directions, near),
        strict=False,
    ):
        least = distances.min(axis=1, initial=np.inf)
        np.testing.assert_allclose(hits[:, 0], np.where(least <= far, least, np.inf), rtol=1e-4, atol=1e-5)
        found = least <= min(far, 1e300)
        assert (hits[~found, 1] == -1).all() and not hits[~found, 2:].any() and found.any() == bool(len(corners))
        distance, triangle, u, v = np.float64(hits[found, :4]).T[..., None]
        a, b, c = np.float64(corners[triangle[:, 0].astype(int)]).transpose(1, 0, 2)
        gap = (1 - u - v) * a + u * b + v * c - places[found]
        reached = (gap, distance * directions[found]) if is_ray else (np.linalg.norm(gap, axis=1), distance[:, 0])
        np.testing.assert_allclose(*reached, rtol=1e-4, atol=1e-4)
        across = np.cross(b - a, c - a)
        np.testing.assert_allclose(
            hits[found, 4:], across / np.linalg.norm(across, axis=1)[:, None].clip(1e-30), atol=1e-3
        )


@on("cpu")
def test_rays_and_points_find_the_nearest_triangle(ctx):
    r, n = np.random.default_rng(0), 400
    corners = np.float32(r.normal(size=(n, 1, 3)) + r.normal(size=(n, 3, 3)) * 0.4)
    corners[0:4, 1] = corners[0:4, 0]
    corners[4:8] = corners[4:8, :1]
    corners[8] = [[0, 0, 0], [1, 1, 1], [2, 2, 2]]
    corners[9:12] = corners[12]
    places, directions = r.normal(size=(2, n // 2, 3))
    directions[::5] *= [0, -3, 0]
    mesh = Mesh(corners.reshape(-1, 3), np.arange(3 * n).reshape(n, 3))
    assert_like_brute_force(mesh, corners, places, directions)
    mesh.refit((corners := corners[::-1].copy()).reshape(-1, 3))
    assert_like_brute_force(mesh, corners, places, directions, near=0.1, far=0.6)
    for count in (0, 1):
        few = Mesh(corners[20], np.int64([[0, 1, 2]])[:count])
        assert_like_brute_force(few, corners[20 : 20 + count], places, corners[20].mean(0) - places)


@pytest.mark.skipif(not assembling.is_wanted(), reason="needs ptxas")
def test_a_gpu_reads_nodes_whole_and_spills_nothing():
    with gw.DeviceContext("cpu"):
        mesh = Mesh(np.eye(3, dtype=np.float32), [[0, 1, 2]])
    code = reach.compile(mesh, np.zeros(1, np.float32), target="cuda:sm_90").code
    assert code.count(".v4.") + code.count(".v2.b64") >= 7 and " 0 bytes spill" in assembling.assemble(code, "sm_90")


def voxels(solid):
    """The closed surface of a boolean array, with its faces turned either way."""
    padded, quads = np.pad(solid, 1), []
    for axis in range(3):
        u, v = np.eye(3, dtype=int)[[axis - 1, axis - 2]]
        for corner in np.argwhere(padded != np.roll(padded, 1, axis)) - 1:
            quads.append([corner, corner + u, corner + u + v, corner + v])
    vertices, indices = np.unique(np.reshape(quads, (-1, 3)), axis=0, return_inverse=True)
    return np.float32(vertices), indices.reshape(-1, 4)[:, [0, 1, 2, 0, 2, 3]].reshape(-1, 3)


@gw.kernel
def reach(mesh, out):
    i = gw.global_idx.x
    out[i] = mesh.cast((0.5, 0.5, 0.5), (1, gw.f32(i) / 32, 0)).distance


@on("check", "opencl:0")
def test_building_has_no_race_and_needs_nothing_that_opencl_lacks(ctx):
    out = np.zeros(32, np.float32)
    reach[1, 32](Mesh(*voxels(np.ones((4, 4, 4), bool))), out)
    np.testing.assert_allclose(out, 3.5, rtol=1e-6)


@on("cpu")
def test_no_ray_slips_through_an_edge_or_a_vertex(ctx):
    r = np.random.default_rng(1)
    cube, triangles = voxels(np.ones((4, 4, 4), bool))
    ball = (cube - 2) / np.linalg.norm(cube - 2, axis=1)[:, None]
    for vertices in (cube * 0.37 + 0.1, ball, ball * np.float32([1e3, 1, 1e-2]), ball + 1000, ball * 1e-12):
        a, b = np.float64(vertices[r.permuted(triangles, axis=1)[r.integers(len(triangles), size=20_000), :2].T])
        goals = a + (b - a) * r.choice([0, 0.5, 0.3, 0.71], (len(a), 1))
        places = np.float32(goals + (vertices.mean(0) - goals) * r.choice([1, 0.5, 2e-3], (len(a), 1)))
        places += np.float32((vertices.mean(0) - places) * r.random(places.shape) * 1e-3)
        hits, _, inside = ask(Mesh(vertices, triangles), places, goals - places)
        assert (hits[:, 1] >= 0).all() and inside.all()


@on("cpu")
def test_a_vast_floor_is_hit_precisely_and_not_again_from_just_above(ctx):
    floor = Mesh(np.float32([[-1e6, 0, -1e6], [-1e6, 0, 1e6], [1e6, 0, 1e6], [1e6, 0, -1e6]]), [[0, 1, 2], [0, 2, 3]])
    directions = np.float32(np.random.default_rng(3).normal(size=(300, 3)))
    expected = np.where(directions[:, 1] < 0, -1e-4 / directions[:, 1], np.inf)
    np.testing.assert_allclose(ask(floor, (0.3, 1e-4, 5), directions)[0][:, 0], expected, rtol=1e-6)


@on("cpu")
def test_contains_counts_each_edge_and_vertex_once(ctx):
    solid = np.random.default_rng(2).random((5, 5, 5)) < 0.6
    places = np.array(list(itertools.product(np.arange(-0.5, 6, 0.5), repeat=3)))
    around = [
        np.pad(solid, 2)[tuple(np.int64(places + step + 2).T)] for step in itertools.product((-0.1, 0.1), repeat=3)
    ]
    inside, is_on_surface = ask(Mesh(*voxels(solid)), places)[2], np.any(around, axis=0) != np.all(around, axis=0)
    np.testing.assert_array_equal(inside[~is_on_surface], around[0][~is_on_surface])


@on("cpu")
def test_bad_input_is_named_and_loses_nothing(ctx):
    vertices, triangles = voxels(np.ones((1, 1, 1), bool))
    mesh, bad = Mesh(vertices, triangles), vertices.copy()
    bad[5, 2] = np.nan
    with pytest.raises(ValueError, match=r"`vertices\[5\]` is \(1.0, 0.0, nan\)"):
        mesh.refit(bad)
    with pytest.raises(ValueError, match="needs 8 vertices"):
        mesh.refit(vertices[1:])
    for index in (-1, 8, 2**32):
        with pytest.raises(IndexError, match=rf"`triangles\[12\]` is \(0, {index}, 1\), but there are 8 vertices"):
            Mesh(vertices, np.r_[triangles, [[0, index, 1]]])
    with pytest.raises(TypeError, match="integer"):
        Mesh(vertices, triangles * 1.0)
    rays, points, inside = ask(
        mesh, [[0.5, 0.5, 0.25], [np.nan, 0.5, 0.5], [0.5] * 3], [[0, 0, 2], [0, 0, 1], [0, 0, 0]]
    )
    assert rays[:, 0].tolist() == [0.375, np.inf, np.inf] and points[:, 0].tolist() == [0.25, np.inf, 0.5]
    assert inside.tolist() == [True, False, True]
