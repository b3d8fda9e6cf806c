"""Collectives of small tensors, of views, and of tuples and structs that hold them."""

from dataclasses import dataclass

import numpy as np
import pytest

import gridwork as gw

RANDOM = np.random.default_rng(5)


@gw.kernel
def of_vectors(scope, x, out):
    t = gw.grid.rank
    if 0 <= scope.rank < scope.size:
        mine = gw.array([x[t, 0], x[t, 1]])
        out[t, 0], out[t, 1] = scope.sum(mine), scope.max(x[t])
        out[t, 2], out[t, 3] = scope.scan(mine[::-1], initial=5), scope.broadcast(x[t] * 2, 1)
        out[t, 4] = scope.any(mine > 97)


@pytest.mark.parametrize(
    ("scope", "launch", "groups"),
    [
        (gw.warp.split(4), (1, 40), np.arange(40).reshape(-1, 4)),
        (gw.warp, (1, 40), [range(32), range(32, 40)]),
        (gw.block, (2, 40), [range(40), range(40, 80)]),
        pytest.param(gw.block.warps(1, 3), (1, 70), [range(32, 70)], marks=pytest.mark.no_ptxas),
        pytest.param(gw.grid, (2, 40), [range(80)], marks=pytest.mark.no_ptxas),
    ],
    ids=lambda value: str(value) if hasattr(value, "sync") else "",
)
def test_vectors_are_combined_element_by_element(ctx, scope, launch, groups):
    x = RANDOM.integers(0, 100, (launch[0] * launch[1], 2), np.int32)
    out = np.zeros((len(x), 5, 2), np.int32)
    of_vectors[launch](scope, x, out)
    for ranks in map(list, groups):
        v = x[ranks]
        wanted = v.sum(0), v.max(0), (v.cumsum(0) - v + 5)[:, ::-1], v[1] * 2, (v > 97).any(0)
        np.testing.assert_array_equal(out[ranks], np.stack(np.broadcast_arrays(*wanted), axis=1))


BODY = np.dtype([("position", np.float32, 2), ("mass", np.float32)])


@dataclass
class Bounds:
    low: object
    count: int


def test_tensors_inside_other_values_and_a_product_of_matrices(ctx):
    @gw.kernel
    def combine(bodies, turns, out, products):
        t = gw.thread_idx.x
        total, (bounds, _) = gw.warp.sum(bodies[t]), gw.warp.min((Bounds(bodies[t].position, -t), None))
        neighbour = gw.warp.shuffle_xor((bodies[t], turns[t, 0]), 1)
        out[t, :2], out[t, 2:4], out[t, 4:6], out[t, 6:8] = total.position, bounds.low, neighbour[0][0], neighbour[1]
        out[t, 8:] = total.mass, bounds.count
        products[t] = gw.warp.scan(turns[t], lambda a, b: a @ b)

    positions, turns = RANDOM.integers(-9, 9, (8, 2)), RANDOM.integers(-1, 2, (8, 2, 2)).astype(np.float32)
    bodies = np.array([(row, 2) for row in positions], BODY)
    out, products, other = np.zeros((8, 10), np.float32), np.zeros_like(turns), np.arange(8) ^ 1
    combine[1, 8](bodies, turns, out, products)
    assert (out[:, :4] == [*positions.sum(0), *positions.min(0)]).all() and (out[:, 8:] == [16, -7]).all()
    assert (out[:, 4:8] == np.hstack([positions[other], turns[other, 0]])).all()
    assert (products[-1] == np.linalg.multi_dot(turns)).all()


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda x: gw.block.sum(x), "up to 256 elements"),
        (lambda x: gw.block.sum(x[: gw.thread_idx.x]), "known while compiling"),
        (lambda x: gw.warp.shuffle(x.ptr, 0), "numbers, small tensors"),
        (lambda x: gw.warp.scan(x[:3], initial=(1, 2)), "holds 3 numbers, but it holds 2"),
        (lambda x: gw.warp.reduce(x[0], lambda a, b: gw.warp.sum(a + b)), "cannot call a scope"),
    ],
)
def test_what_cannot_be_exchanged_is_explained(call, words):
    with pytest.raises(gw.CompileError, match=words):
        gw.kernel(call).compile(np.zeros(300), target="check")
