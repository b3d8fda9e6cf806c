"""`np.maximum` and its kin give the same bits on every device, with -0.0 below 0.0."""

import numpy as np
import pytest

import gridwork as gw

FUNCTIONS = (np.maximum, np.minimum, np.fmax, np.fmin)
VALUES = [0.0, -0.0, 1.0, -1.0, 2.5, 6e-8, -1e-40, np.inf, -np.inf, np.nan, -np.nan]
CONSTANTS = (0.0, -0.0, 1.0, float("nan"))


def expected(function, a, b):
    both_zero, merge = (a == 0) & (b == 0), np.logical_and if function in (np.maximum, np.fmax) else np.logical_or
    return np.where(both_zero, np.where(merge(np.signbit(a), np.signbit(b)), -0.0, 0.0), function(a, b))


def assert_same(found, wanted):
    found = found.astype(np.float64)
    np.testing.assert_array_equal(found, wanted)
    np.testing.assert_array_equal(np.signbit(found) | np.isnan(found), np.signbit(wanted) | np.isnan(wanted))


@gw.kernel
def extremes(x, y, out):
    i = gw.thread_idx.x
    for f in gw.unroll(range(4)):
        out[f, 0, i] = FUNCTIONS[f](x[i], y[i])
        out[f, 1, i] = FUNCTIONS[f](x[0], y[1])  # The same in all lanes.
        out[f, 2, i] = FUNCTIONS[f](-0.0, 0.0)
        for k in gw.unroll(range(len(CONSTANTS))):
            out[f, 3 + k, i] = FUNCTIONS[f](x[i], CONSTANTS[k])


@pytest.mark.parametrize("dtype", [gw.f16, gw.bf16, gw.f32, gw.f64])
def test_every_pair_of_special_values(ctx, dtype):
    x, y = (side.ravel().astype(dtype.dtype) for side in np.meshgrid(VALUES, VALUES, indexing="ij"))
    out = np.zeros((4, 3 + len(CONSTANTS), len(x)), dtype.dtype)
    extremes[1, len(x)](x, y, out)
    x, y = x.astype(np.float64), y.astype(np.float64)
    pairs = [(x, y), (x[0], y[1]), (-0.0, 0.0), *((x, number) for number in CONSTANTS)]
    for function, rows in zip(FUNCTIONS, out, strict=True):
        for row, pair in zip(rows, pairs, strict=True):
            assert_same(row, np.broadcast_to(expected(function, *pair), row.shape))


def test_reductions_order_zeros(ctx):
    @gw.kernel
    def reduce(x, out):
        row = x[gw.block_idx.x]
        mine = row[gw.thread_idx.x]
        results = gw.warp.max(mine), gw.warp.min(mine), row.max(), row.min()
        if gw.thread_idx.x == 7:
            out[gw.block_idx.x] = results

    x, out = np.zeros((3, 32), np.float32), np.ones((3, 4), np.float32)
    x[0, 1:], x[1, 5], x[2, 9] = -0.0, -0.0, np.nan
    reduce[3, 32](x, out)
    wanted = np.array([[0.0, -0.0] * 2, [0.0, -0.0] * 2, [np.nan] * 4])
    assert_same(out, wanted)
    assert_same(ctx.tensor(x).max(axis=1).numpy(), wanted[:, 0])
    assert_same(ctx.tensor(x).min(axis=1).numpy(), wanted[:, 1])


def test_a_product_minus_its_maximum_is_zero(ctx):
    @gw.kernel
    def cancel(x, products, out):
        i = gw.thread_idx.x
        out[i] = x[i] * x[i] - np.maximum(products[i], 0)

    x, out = np.random.default_rng(0).normal(size=32).astype(np.float32), np.ones(32, np.float32)
    cancel[1, 32](x, x * x, out)
    assert not out.any()


def test_each_is_one_instruction():
    @gw.kernel
    def clip(x):
        x[0] = np.fmin(np.maximum(x[0], x[1]), x[2])

    code = clip.compile(np.zeros(3, np.float32), target="cuda:sm_80").code
    assert (code.count("max.NaN.f32"), code.count("min.f32"), code.count("selp.f32")) == (1, 1, 0)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_the_launch_works_out_those_of_arguments(ctx, function):
    @gw.kernel
    def at_launch(out, a, b, size):
        out[0] = gw.static(function(a, b))
        out[1] = len(gw.shared(gw.f32, int(function(size, 4.5))))

    out = np.zeros(2, np.float32)
    for a, b in np.float32([(1, 2.5), (2.5, 1), (0.0, -0.0), (-0.0, 0.0), (np.nan, 1), (1, np.nan)]):
        for size in (2.0, 9.0):
            at_launch[1, 1, ctx](out, a, b, size)
            assert_same(out, [expected(function, a, b), int(function(size, 4.5))])
