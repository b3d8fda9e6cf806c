"""`scope.range` of a shape."""

import numpy as np
import pytest
from helpers import on

import gridwork as gw


@gw.kernel
def visit(whole, inner, by_warps, ranks):
    for i, j, k in gw.grid.range(whole.shape):
        gw.atomic.add(whole, (i, j, k), 1)
    interior = gw.grid.blocks(1, 3).range((1, 1), (inner.shape[0] - 1, inner.shape[1] - 1))
    for _ in range(2):
        for index in interior:
            inner[index] += 1
    for i, j in gw.grid.range(by_warps.shape, by=gw.warp):
        gw.atomic.add(by_warps, (i, j), gw.warp.rank == 0)
    if gw.block.index == 0:
        for index in gw.block.range(ranks.shape):
            ranks[index] = gw.block.rank


@on("cpu", "check")
def test_each_index_is_given_once(ctx):
    for shape in [(3, 5, 37), (2, 70, 3), (1, 1, 300), (4, 0, 2), (2, 3, 0)]:
        whole, (inner, by_warps, ranks) = np.zeros(shape, np.int32), np.zeros((3, *shape[1:]), np.int32)
        visit[3, 40](whole, inner, by_warps, ranks)
        assert (whole == 1).all() and (by_warps == 1).all()
        assert (inner[1:-1, 1:-1] == 2).all() and inner.sum() == inner[1:-1, 1:-1].sum()
        assert (ranks.ravel() == np.arange(ranks.size) % 40).all()


@on("cpu")
def test_static_shapes_and_low_ranks(ctx):
    @gw.kernel
    def kernel(out):
        for i, j in gw.grid.range([len(out), 3]):
            out[i, j] = 3 * i + j
        gw.grid.sync()
        for (i,) in gw.grid.range((2,)):
            out[i, 0] += 100
        for () in gw.grid.range(()):
            out[2, 0] += 100

    out = np.zeros((50, 3), np.int64)
    kernel[2, 32](out)
    expected = np.arange(150).reshape(50, 3)
    expected[:3, 0] += 100
    np.testing.assert_array_equal(out, expected)


@pytest.mark.no_ptxas
@pytest.mark.parametrize(
    ("bounds", "advice"), [((0, (2, 3)), "one length"), (((0,), (2, 3)), "one length"), (((2, 1.5),), "integer")]
)
def test_bad_shapes(bounds, advice):
    @gw.kernel
    def kernel():
        for _ in gw.grid.range(*bounds):
            pass

    with pytest.raises(gw.CompileError, match=advice):
        kernel.compile(target="cpu")
