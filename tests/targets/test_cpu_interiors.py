"""Warps that are away from an array's edges get code with no wrapping or clamping. Those at an edge must not."""

import numpy as np
import pytest

import gridwork as gw
from gridwork.targets.cpu.interiors import with_interiors

pytestmark = pytest.mark.no_ptxas
NEIGHBOURS = {
    "wrapped": lambda x, d, n: (x + d) % n,
    "clamped": lambda x, d, n: min(max(x + d, 0), n - 1),
    "stepped": lambda x, d, n: x + (x < n - 1) - 2 * (x > 1) * (d < 0),
    "mirrored": lambda x, d, n: (-x - d if x + d < 0 else x + d) % n if x != 70 else 0,
}


@gw.kernel
def flat(a, out, width, d, near):
    i = gw.global_idx.x
    if i < len(out):
        y, x = divmod(i, width)
        total = a[y * width + near(x, d, width)]
        for turn in range(2):
            if total % 3 == turn:
                continue
            total += a[y * width + near(x, d + turn, width)]
        out[i] = total + x


@gw.kernel
def square(a, out, d, near):
    x, y = gw.global_idx.x, gw.global_idx.y
    if x < a.shape[1] and y < len(a):
        out[y, x] = a[near(y, d, len(a)), near(x, d, a.shape[1])]


@pytest.mark.parametrize("near", NEIGHBOURS.values(), ids=NEIGHBOURS)
def test_flat_indices(near):
    cpu = gw.DeviceContext("cpu")
    for width, d in [(1, 0), (3, 1), (32, -1), (33, 1), (100, -3), (131, 40), (131, -200)]:
        a = np.random.default_rng(width).integers(1000, size=(3, width))
        (first, second), out = (a[:, [near(x, d + k, width) for x in range(width)]] for k in (0, 1)), np.zeros_like(a)
        flat[gw.ceildiv(a.size, 96), 96, cpu](a.ravel(), out.ravel(), width, d, near)
        expected = first + np.where(first % 3 == 0, 0, first)
        np.testing.assert_array_equal(out, expected + np.where(expected % 3 == 1, 0, second) + np.arange(width))
    function = flat.specializations[-1]._inputs[0]
    assert any("shortcut" in op.attrs and op.location is None for op in with_interiors(function).body.walk())


@pytest.mark.parametrize("block", [(32, 4), (16, 16), (8, 3)], ids=str)
@pytest.mark.parametrize("near", NEIGHBOURS.values(), ids=NEIGHBOURS)
def test_two_axes(near, block):
    a, out = np.arange(75 * 140).reshape(75, 140), np.zeros((75, 140), int)
    for d in (-1, 2):
        square[tuple(map(gw.ceildiv, a.shape[::-1], block)), block, gw.DeviceContext("cpu")](a, out, d, near)
        np.testing.assert_array_equal(out, a[np.ix_(*([near(x, d, n) for x in range(n)] for n in a.shape))])


def test_a_divisor_that_is_not_positive_and_an_index_that_is_outside():
    @gw.kernel
    def pick(a, out, n):
        out[gw.thread_idx.x] = a[(gw.global_idx.x + 200) % n + 150]

    a, out, cpu = np.arange(300), np.zeros(64, int), gw.DeviceContext("cpu")
    pick[1, 64, cpu](a, out, -150)
    np.testing.assert_array_equal(out, (np.arange(64) + 200) % -150 + 150)
    for n, error in [(0, ZeroDivisionError), (1000, IndexError)]:
        with pytest.raises(error):
            pick[1, 64, cpu](a, out, n)
