"""`Bvh`, against every box."""

import numpy as np
import pytest
from helpers import on

import gridwork as gw
from gridwork.spatial import Bvh

pytestmark = pytest.mark.no_ptxas  # `sweep.py` assembles it all.


@gw.kernel
def visit(bvh, starts, ends, far, in_box, on_ray):
    for i in gw.grid.range(len(starts)):
        for j in bvh.overlapping(starts[i], ends[i]):
            in_box[i, j] += 1
        for j in bvh.along(starts[i], ends[i], far):
            on_ray[i, j] += 1


@np.errstate(all="ignore")
def assert_finds_all(bvh, lower, upper, starts, ends, far):
    """Each query is both a box's corners, and a ray's origin and direction."""
    in_box, on_ray = np.zeros((2, len(starts), len(lower)), np.int32)
    visit[2, 32](bvh, starts, ends, far, in_box, on_ray)
    starts, ends = starts[:, None], ends[:, None]
    np.testing.assert_array_equal(in_box, ((lower <= ends) & (starts <= upper)).all(-1))
    a, b = (lower - starts) / ends, (upper - starts) / ends
    is_between = (lower <= starts) & (starts <= upper)
    enters = np.where(ends == 0, np.where(is_between, -np.inf, np.inf), np.minimum(a, b)).max(-1, initial=0)
    leaves = np.where(ends == 0, np.inf, np.maximum(a, b)).min(-1, initial=far)
    is_ray = (np.isfinite(starts) & np.isfinite(ends)).all(-1) & (enters < np.inf)
    assert (on_ray >= (is_ray & (enters <= leaves))).all() and (
        on_ray <= (is_ray & (enters * (1 - 1e-13) <= leaves))
    ).all()
    return in_box.sum() + on_ray.sum()


def scenes(r, n):
    lattice = r.integers(-6, 6, (n, 2)).astype(float)  # Boxes touch, and rays run along their faces.
    yield lattice, lattice + r.integers(0, 3, (n, 2))
    yield np.zeros((n, 2)), np.zeros((n, 2))
    scattered = r.normal(size=(n, 2)) + r.choice([0, 1e7, -1e13], (n, 1))
    yield scattered, scattered + r.random((n, 2))
    yield np.r_[lattice, [[-np.inf, 0]]], np.r_[lattice, [[np.inf, 1]]]
    doubling = 2.0 ** np.arange(-450, 450)[:, None] * [1, 1]  # The deepest tree that there can be.
    yield doubling, doubling * 1.5
    for count in range(4):
        yield lattice[:count], lattice[:count] + 1


@on("cpu")
def test_queries_find_each_box_once(ctx):
    r = np.random.default_rng(0)
    starts = np.r_[r.integers(-6, 3, (60, 2)), [[-np.inf] * 2, [np.nan, 0], [0, 0], [1e7, 1e7], [0, 0]]]
    ends = np.r_[r.integers(-2, 6, (60, 2)), [[np.inf] * 2, [1, 1], [0, 0], [1e7 + 1, 1e7 + 1], [1, 1]]]
    for lower, upper in scenes(r, 400):
        bvh = Bvh(lower, upper)
        assert len(bvh) == len(lower) <= assert_finds_all(bvh, lower, upper, starts, ends, np.inf)
        lower, upper = lower[::-1] - 1, upper[::-1] + 0
        bvh.refit(lower, upper)
        assert_finds_all(bvh, lower, upper, starts, ends, 1.5)


@on("cpu")
def test_far_clusters_are_searched_as_quickly_as_one(ctx):
    @gw.kernel
    def count_tests(bvh, places, tests):
        for i in gw.grid.range(len(places)):

            def holds(lower, upper):
                tests[i] += 1
                return ((lower <= places[i]) & (places[i] <= upper)).all(), 0

            for _ in bvh._tree.search(holds):
                pass

    r = np.random.default_rng(1)
    points = r.random((6000, 2)) * r.choice([1e-12, 1], (6000, 1)) + r.choice([0, 0, 1e12], (6000, 1))
    points, tests = np.unique(points, axis=0), np.zeros(6000, np.int32)
    count_tests[2, 32](Bvh(points, points), r.permutation(points), tests)
    assert 0 < tests.max() < 80


@on("cpu")
def test_bad_boxes(ctx):
    lower, upper = np.zeros((3, 2)), np.ones((3, 2))
    bvh = Bvh(lower, upper)
    for bad in (np.nan, -1):
        upper[2, 0] = bad
        for build in (Bvh, bvh.refit):
            with pytest.raises(ValueError, match=rf"`upper\[2\]` is \({bad:.1f}, 1.0\)"):
                build(lower, upper)
    with pytest.raises(ValueError, match="one shape"):
        Bvh(lower, upper[:2])
    with pytest.raises(ValueError, match="needs 3 boxes"):
        bvh.refit(lower[:2], upper[:2])
    assert assert_finds_all(bvh, lower, lower + 1, lower, lower + 1, 1.0) == 18
