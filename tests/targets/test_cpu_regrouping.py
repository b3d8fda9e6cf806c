"""The CPU lays its lanes along memory, whatever the block's shape, and no kernel can tell."""

import numpy as np
import pytest

import gridwork as gw

random = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def on_the_cpu():
    with gw.DeviceContext("cpu"):
        yield


def own_code(kernel):
    return kernel.specializations[-1]._inputs[0]


@gw.kernel
def note_indices(order, out):
    place = tuple([gw.global_idx[axis] for axis in order])
    for name, value in enumerate((*gw.thread_idx, *gw.block_idx, *gw.block_dim, *gw.grid_dim)):
        out[(name, *place)] += value + 1


@pytest.mark.parametrize(
    ("block", "order", "lanes"),
    [
        ((8, 8, 1), (2, 1, 0), (0, 4)),
        ((32, 8, 1), (2, 0, 1), (1, 4)),
        ((3, 2, 4), (0, 1, 2), (2, 8)),
        ((5, 7, 1), (2, 0, 1), (1, 1)),
    ],
)
def test_each_thread_runs_once_and_has_its_own_indices(block, order, lanes):
    grid = (3, 5, 9)
    places = np.indices(np.multiply(grid, block))
    sizes = [np.full_like(places[0], size) for size in (*block, *grid)]
    whole = [*(places.T % block).T, *(places.T // block).T, *sizes]
    out = np.zeros((12, *np.take(places.shape[1:], order)), np.int32)
    kernel = gw.kernel(lambda out: note_indices(order, out))
    kernel[grid, block](out)
    np.testing.assert_array_equal(out, [item.transpose(order) + 1 for item in whole])
    assert (own_code(kernel).lane_axis, own_code(kernel).joined_blocks) == lanes


def test_a_fault_names_the_launchs_own_thread():
    @gw.kernel
    def look_up(table, ids, out):
        i, j = gw.global_idx.x, gw.global_idx.y
        out[i, j] = table[ids[i, j]]

    ids = np.zeros((32, 56), np.int32)
    ids[21, 43] = 1
    with pytest.raises(IndexError, match=r"block \(1, 5, 0\), thread \(5, 3, 0\)"):
        look_up[(2, 7), (16, 8)](np.ones(1), ids, np.zeros(ids.shape))
    assert own_code(look_up).lane_axis == 1


def test_blocks_with_a_barrier_stay_apart_and_warps_stay_as_launched():
    @gw.kernel
    def mirror(x, out):
        tile, (i, j, _) = gw.shared(gw.f32, (8, 16)), gw.thread_idx
        tile[i, j] = x[gw.global_idx.x, gw.global_idx.y]
        gw.barrier()
        out[gw.global_idx.x, gw.global_idx.y] = tile[7 - i, 15 - j]

    @gw.kernel
    def sums(x, out):
        out[gw.global_idx.x, gw.global_idx.y] = gw.warp.sum(x[gw.global_idx.x, gw.global_idx.y])

    x, out = random.integers(0, 99, (16, 48)).astype(np.float32), np.zeros((16, 48), np.float32)
    mirror[(2, 3), (8, 16)](x, out)
    np.testing.assert_array_equal(out, x.reshape(2, 8, 3, 16)[:, ::-1, :, ::-1].reshape(x.shape))
    sums[(2, 3), (8, 16)](x, out)
    np.testing.assert_array_equal(out, np.kron(x.reshape(2, 8, 12, 4).sum((1, 3)), np.ones((8, 4))))


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_pixels_of_any_number_of_channels(dtype):
    @gw.kernel
    def shift(image, out):
        x, y = gw.global_idx.x, gw.global_idx.y
        if y < out.shape[0] and x < out.shape[1]:
            for channel in range(1, out.shape[2]):
                out[y, x, channel] = image[y, max(x - 1, 0), channel] + image[y, x, 0]

    for channels in (3, 2, 7, 4, 3, 9):
        image = random.integers(0, 99, (5, 109, channels)).astype(dtype)
        out, expected = np.ones_like(image), image[:, [0, *range(108)]] + image[..., :1]
        expected[..., 0] = 1
        shift[(7, 1), (16, 8)](image, out)
        np.testing.assert_array_equal(out, expected)
    assert len(shift.specializations) == 4
