"""A value has one rounding wherever it is used, and sums of products are still FMAs."""

import math
import re

import numpy as np
import pytest

import gridwork as gw

FLOATS = [np.float32, np.float64]


def randoms(shape, dtype):
    return np.random.default_rng(1).normal(size=shape).astype(dtype)


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_product_minus_itself_is_zero(ctx, dtype):
    @gw.kernel
    def cancel(x, same, earlier, out):
        i = gw.thread_idx.x
        a, b, held = x[i], x[i + 1], gw.local(x.dtype, 2)
        held[i % 2] = product = a * b
        z = complex(a, b)
        out[i, :4] = a * b - a * b, a * b - b * a, -a * b + a * b, a * b - held[i % 2]
        out[i, 4] = a * 0.3 - same[i] * 0.3
        out[i, 5] = earlier[i] - a * 0.7
        out[i, 6] = a * -0.9 + gw.warp.shuffle(same[i] * 0.9, gw.warp.rank)
        out[i, 7] = (z * z.conjugate()).imag
        out[i, 8] = (product + b) - (a * b + b)

    x, out = randoms(33, dtype), np.ones((32, 9), dtype)
    cancel[1, 32](x, x.copy(), x * dtype(0.7), out)
    assert not out.any(axis=0).any(), out.any(axis=0)


def test_a_second_pass_gets_what_the_first_did(ctx):
    @gw.kernel
    def gaps(x, shift, out):
        row, peak, shifted_peak = x[gw.thread_idx.x], -math.inf, -math.inf
        for value in row:
            peak = max(peak, value * 0.3)
            shifted_peak = max(shifted_peak, value * 0.3 + shift)
        least = least_shifted = math.inf
        for value in row:
            least = min(least, peak - value * 0.3)
        for value in row:
            least_shifted = min(least_shifted, shifted_peak - (shift + value * 0.3))
        out[gw.thread_idx.x] = least, least_shifted

    gaps[1, 64](randoms((64, 5), np.float32), 0.1, out := np.ones((64, 2), np.float32))
    assert not out.any()


@pytest.mark.parametrize("dtype", FLOATS)
def test_every_device_fuses_the_same_sums(ctx, dtype):
    @gw.kernel
    def fuse(x, out):
        a, b, c, d, e = x[gw.thread_idx.x, :5]
        left, taken = a, a
        for k in range(1, x.shape[1]):
            left -= x[gw.thread_idx.x, k] * e
            taken = gw.fma(-x[gw.thread_idx.x, k], e, taken)
        out[gw.thread_idx.x] = a * b + c == gw.fma(a, b, c), 1 - d * d == gw.fma(-d, d, 1), left == taken

    fuse[1, 64](randoms((64, 5), dtype), out := np.zeros((64, 3), bool))
    assert out.all()


def test_nothing_after_gridwork_may_fuse():
    @gw.kernel
    def mixed(x):
        x[0], x[1] = x[2] * x[3] + x[4], x[5] * x[6] - x[7]

    code = mixed.compile(np.zeros(8, np.float32), target="cuda:sm_89").code
    assert sorted(re.findall(r"(?:fma|mul|add|sub)[.a-z]*\.f32", code)) == ["fma.rn.f32", "mul.rn.f32", "sub.rn.f32"]


@pytest.mark.parametrize("length", [10, 5000])
def test_a_graph_has_the_bits_of_eager_code(ctx, length):
    def steps(x):
        y = x * 0.3
        return np.sqrt(gw.ops.max(y, -1, keepdims=True) - y), x * x + x * 0.7

    x = ctx.tensor(randoms((3, length), np.float32) * 1e9)
    for fused, eager in zip(gw.graph(steps)(x), steps(x), strict=True):
        assert fused.numpy().tolist() == eager.numpy().tolist()
