"""`HashGrid`, against every pair."""

import math

import numpy as np
import pytest
from helpers import on

import gridwork as gw
from gridwork.spatial import HashGrid

pytestmark = pytest.mark.no_ptxas  # `sweep.py` assembles it all.


@gw.kernel
def visit(grid, places, radii, visits):
    for i in gw.grid.range(len(places)):
        for j in grid.near(places[i], radii[i]):
            visits[i, j] += 1


def assert_finds_all(grid, points, places, radii, period=math.inf):
    radii = np.broadcast_to(radii, len(places)).astype(places.dtype)
    visits = np.zeros((len(places), len(points)), np.int32)
    visit[2, 32](grid, places, radii, visits)
    gaps = abs(np.float64(places)[:, None] - points) % period
    distances = np.linalg.norm(np.minimum(gaps, period - gaps), axis=-1)
    is_clear = ~np.isclose(distances, radii[:, None], rtol=1e-5, atol=0) | (distances == radii[:, None])
    assert visits.max(initial=0) <= 1
    np.testing.assert_array_equal(visits[is_clear], (distances <= radii[:, None])[is_clear])
    return visits


def clouds(dtype, dims, n):
    r = np.random.default_rng(0)
    yield r.uniform(-0.4, 0.4, (n, dims))
    yield np.repeat(r.uniform(-0.1, 0.1, (3, dims)), n // 3, axis=0)
    yield r.normal(size=(n, dims)) * 0.1 + r.choice([-3e7, 0, 1e4, 1e15, 1e30], (n, 1))
    yield r.integers(-3, 3, (n, dims)) / 8  # Many are exactly a radius apart.
    yield np.ones((1, dims))


def assert_open_grid_works(dtype, dims, n):
    grid = HashGrid(np.zeros((0, dims), dtype), 0.125)
    assert len(grid) == 0 and assert_finds_all(grid, np.zeros((0, dims)), np.zeros((2, dims), dtype), 1).size == 0
    for points in clouds(dtype, dims, n):
        grid.rebuild(given := points.astype(dtype))
        points, given[...] = given.copy(), np.nan  # The grid has a copy.
        places = points[:: max(n // 60, 1)].copy()
        radii = np.resize([0.125, 0, 0.03, 0.25, 0.375, 0.7, 5, 1e9, math.inf, -1, math.nan], len(places))
        assert assert_finds_all(grid, points, places, radii).any()
        assert sorted(grid.order.numpy()) == list(range(len(points)))
    assert not assert_finds_all(grid, points, np.full((1, dims), np.nan, dtype), 9).any()


@on("cpu", "check")
def test_each_point_in_reach_is_found_once(ctx):
    assert_open_grid_works(np.float32, 3, 36 if ctx.device.kind == "check" else 900)


@on("cpu")
def test_periodic_boxes(ctx):
    r = np.random.default_rng(1)
    for period, cell_size, spread in [((1, 2, 0.75), 0.1, 3), (1, 0.4, 1), (1, 7, 1), (64, 0.0013, 0.02), (2, 0.25, 0)]:
        points = np.float32(r.uniform(-spread, spread, (500, 3)) if spread else r.integers(-9, 9, (500, 3)) / 4)
        points = np.round(points * 2**16) / 2**16  # So that wrapping them is exact.
        radii = np.resize([1, 0, 0.3, 2.5, 4, 9, 1e6], 100) * cell_size
        visits = assert_finds_all(HashGrid(points, cell_size, period), points, points[:100], radii, np.array(period))
        assert visits.sum() > 1000


@on("cpu")
def test_bad_input_is_named_and_loses_nothing(ctx):
    points = np.float32(np.arange(15).reshape(5, 3))
    grid, bad = HashGrid(points, 1), points.copy()
    bad[[3, 4], 1] = np.nan, np.inf
    with pytest.raises(ValueError, match=r"`points\[3\]` is \(9.0, nan, 11.0\)"):
        grid.rebuild(bad)
    assert assert_finds_all(grid, points, points, 1).sum() == 5
    for arguments, message in [
        ((bad[4:], 1), "finite"),
        ((points.T, 1), r"\(n, 2\) or \(n, 3\), not \(3, 5\)"),
        ((points > 0, 1), "real numbers"),
        ((points, 0), "above zero"),
        ((points, math.nan), "above zero"),
        ((points, "1"), "a number"),
        ((points, 1, (1, 2)), "3 of them"),
        ((points, 1, -1), "above zero"),
    ]:
        with pytest.raises(gw.Error, match=message):
            HashGrid(*arguments)
    with pytest.raises(gw.Error, match="only inside a kernel"):
        grid.near((0, 0, 0), 1)
    with pytest.raises(AssertionError, match="takes 3 coordinates"):
        assert_finds_all(grid, points, points[:, :2], 1)
