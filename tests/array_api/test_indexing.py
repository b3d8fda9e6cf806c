"""The gather and scatter kernels, on every device."""

from typing import NamedTuple

import assembling
import numpy as np
import pytest
from helpers import on

import gridwork as gw
from gridwork import ops

pytestmark = pytest.mark.no_ptxas


@pytest.fixture(autouse=True)
def assemble_what_is_checked(batch):
    if not assembling.is_wanted():
        yield
        return
    with assembling.every_kernel(batch, compiled_for="check", architectures=["sm_89"]):
        yield


@pytest.mark.parametrize("width", [3, 70])
def test_rows_are_read_added_and_written_with_the_last_one_staying(ctx, width):
    random = np.random.default_rng(0)
    x, ids = random.integers(0, 99, (40, width)).astype("f4"), random.integers(-40, 40, 300)
    tensor, rows = ctx.tensor(x), random.integers(0, 99, (300, width)).astype("f4")
    np.testing.assert_array_equal(tensor[ids].numpy(), x[ids])
    tensor[ids], x[ids] = rows, rows
    ops.scatter_add(tensor, ids, rows)
    np.add.at(x, ids, rows)
    np.testing.assert_array_equal(tensor.numpy(), x)


def test_an_index_out_of_bounds_is_an_error_and_writes_nothing_outside(ctx):
    whole = ctx.zeros(9)
    for bad in (3, -4):
        with pytest.raises(IndexError, match="out of bounds for an axis of 3 elements"):
            whole[3:6][ctx.tensor([0, bad])].numpy()
        with pytest.raises(IndexError, match="out of bounds"):
            ops.scatter_add(whole[3:6], ctx.tensor([1, bad]), 1).numpy()
    assert whole.tolist() == [0, 0, 0, 0, 2, 0, 0, 0, 0]


def test_masks_searches_and_running_products(ctx):
    x = np.random.default_rng(0).choice(np.float32([-1, 1]), 3000)
    tensor = ctx.tensor(x)
    assert tensor[tensor > 0].size == (x > 0).sum() and (tensor.cumprod().numpy() == x.cumprod()).all()
    assert ops.searchsorted(ops.arange(-3, 3, dtype="f4"), tensor).tolist() == (x + 3).tolist()


@on("cpu")
def test_plans_take_new_indices_and_overlap_gives_numpys_answer(ctx):
    x, p = ctx.tensor(np.arange(5, dtype="f4")), np.array([1, 2, 3, 4, 0])
    for turn in range(60):
        assert x[ctx.tensor([turn % 5, 0])].tolist() == [turn % 5, 0]
    tensor = ctx.tensor(p)
    tensor[tensor], p[p.copy()] = tensor[::-1], p[::-1].copy()
    assert tensor.tolist() == p.tolist()


@on("check")
def test_structs_are_moved_whole(ctx):
    class Point(NamedTuple):
        x: gw.f32
        y: gw.i8

    points = ctx.tensor([Point(1, 2), Point(3, 4), Point(5, 6)], Point)
    points[[0, 1]] = points[[2, 0]]
    assert points.tolist() == [(5, 6), (1, 2), (5, 6)]
