"""The types and the edges of arithmetic on the host, against NumPy's values and Python's."""

import math
import operator
from typing import NamedTuple

import numpy as np
import pytest
from helpers import on_device

import gridwork as gw
from gridwork import ops

TIMES = [1_700_000_000, 1_700_000_061]
UNSIGNED, SIGNED = np.uint64([1, 5, 2**64 - 1, 2**63]), np.int64([-2, 7, -(2**63), 2**63 - 1])


@pytest.mark.parametrize("dtype", [np.int32, np.uint64])
def test_wide_integers_give_f64(ctx, dtype):
    def floats(x):
        return x / 60, x * 0.1 + 0.5, np.sqrt(x), x // 7.0

    x = np.array(TIMES, dtype)
    for found in (floats(ctx.tensor(x)), gw.graph(floats)(ctx.tensor(x))):
        assert [item.numpy().tolist() for item in found] == [item.tolist() for item in floats(x)]
    np.testing.assert_allclose(ops.softmax(x[:1] + np.array([0, 1], dtype)).numpy(), [0.268941, 0.731059], rtol=1e-5)


def test_narrow_integers_and_f32_stay_in_f32(ctx):
    assert (ctx.tensor([3], gw.u8) / 255).dtype is gw.f32
    assert ops.map(lambda n, x: n / 2 * x, np.int64([3]), np.float32([2])).dtype is gw.f32


def test_a_device_with_no_f64_divides_in_f32(opencl, pretend):
    pretend(features=frozenset({"atomic64"}))
    x = opencl.tensor([3, 4, 5], gw.i32)
    assert (x / 2).dtype is gw.f32
    assert (x / 2).numpy().tolist() == [1.5, 2, 2.5]
    assert not np.isnan(x).numpy().any()


def test_the_mean_of_integers_in_a_kernel(ctx):
    rows = np.int64([[2**62, 2**62, 2**62 + 3072], [-1, -2, -3], [2**24 + 1] * 3])
    assert on_device(lambda row: row.mean(), rows).tolist() == [2**62 + 1024, -2, 2**24 + 1]
    assert on_device(lambda row: row.mean(), rows[1:2], dtype=np.float32).tolist() == [-2]


def test_u64_with_i64(ctx):
    def exact(u, i):
        return min(u, i), max(i, u), i // u, i % u, math.gcd(u, i), min(max(i, u), i), i < 2**63

    @gw.kernel
    def judge(u, i, out):
        for place, value in enumerate(exact(u[gw.thread_idx.x], i[gw.thread_idx.x])):
            out[gw.thread_idx.x, place] = value < 0, value

    judge[1, 4](UNSIGNED, SIGNED, out := np.zeros((4, 7, 2), np.uint64))
    expected = [exact(*pair) for pair in zip(UNSIGNED.tolist(), SIGNED.tolist(), strict=True)]
    assert out.tolist() == [[[value < 0, value % 2**64] for value in row] for row in expected]
    assert ops.minimum(UNSIGNED, SIGNED).numpy().tolist() == [row[0] for row in expected]
    assert ops.fmod(np.int64([-7, 7]), np.uint64([5])).numpy().tolist() == [-2, 2]
    assert ops.less(SIGNED, 2**63).numpy().all()
    assert ops.add(np.uint64([2**64 - 1]), np.int64([-1])).item() == 2**64 - 2


@pytest.mark.parametrize(
    "call",
    [ops.add, ops.multiply, ops.remainder, lambda u, i: ops.where([False], u, i), gw.graph(lambda u, i: (i - u) * 2)],
    ids=["add", "multiply", "remainder", "where", "graph"],
)
def test_a_negative_u64_is_an_error(ctx, call):
    with pytest.raises(OverflowError, match="u64"):
        call(ctx.tensor(UNSIGNED[:1]), ctx.tensor(SIGNED[:1])).numpy()


def test_a_negative_start_cannot_join_a_u64():
    @gw.kernel
    def greatest(x):
        best = -1
        for value in x:
            best = max(best, value)
        x[0] = best

    with pytest.raises(gw.CompileError, match="no type holds both"):
        greatest.compile(UNSIGNED)


class Pixel(NamedTuple):
    level: gw.u8


@pytest.mark.parametrize("number", [256, -1, 300.0, math.nan, np.int64(256), 10**400], ids=range(6))
def test_a_number_that_does_not_fit(ctx, number):
    t, pixels = ctx.full(2, 255.9, gw.u8), ctx.zeros(1, Pixel)
    ways = [t.fill, lambda x: ctx.full(1, x, gw.u8), t.enqueue_fill, lambda x: pixels.fill((x,))]
    ways += [lambda x: operator.setitem(t, ..., x), gw.graph(t.fill)]
    ways += [t.__add__, t.__iand__, lambda x: ops.multiply(x, t)] * (type(number) is int)
    for way in ways:
        with pytest.raises(gw.Error, match="does not fit in u8"):
            way(number)
    assert t.numpy().tolist() == [255, 255]


@pytest.mark.parametrize("dtype", [gw.f8e4m3, gw.f8e5m2], ids=str)
def test_every_way_to_f8_saturates(ctx, dtype):
    numbers = (1e6, -1e300, math.inf, math.nan, 1.0)
    expected = [dtype.max, dtype.min, math.inf if dtype is gw.f8e5m2 else 448, math.nan, 1]
    x, assigned = np.array(numbers), ctx.zeros(5, dtype)
    assigned[...] = x
    found = [ctx.tensor(x, dtype), ctx.tensor(list(numbers), dtype), ctx.tensor(x).astype(dtype), assigned]
    found = [tensor.numpy() for tensor in found] + [[ctx.full(1, number, dtype).item() for number in numbers]]
    found += [on_device(lambda value: value, x, dtype=dtype), [dtype(number) for number in numbers]]
    found += [on_device(lambda _: [dtype(number) for number in numbers], [0], dtype=np.float32, width=5)[0]]
    for values in found:
        np.testing.assert_array_equal(np.array(values).astype(np.float64), expected)
    large = ctx.full((2, 2), 400, gw.f32)
    assert ops.matmul(large, large, out=ctx.zeros((2, 2), dtype)).numpy().tolist() == [[dtype.max] * 2] * 2


def test_edges_of_the_ufuncs(ctx):
    single, half = np.float32([1e30, 3]), np.float16([60000, 3])
    np.testing.assert_allclose(ops.float_power(single, single[1]).numpy(), np.float_power(single, 3), rtol=1e-15)
    assert ops.divide(half, np.int32(120_000)).numpy().tolist() == np.float16([0.5, 3 / 120_000]).tolist()
    assert ops.spacing(np.int16([1, -4])).numpy().tolist() == [2.0**-23, -(2.0**-21)]
    assert ops.round(np.int64([6 * 10**17]), -19).item() == 0
    z = np.complex64([1e-8 + 1e-8j, 0, complex(-np.inf, 1)])
    assert ops.log1p(z[:1]).item() == pytest.approx(1e-8 + 1e-8j, abs=1e-14)
    assert ops.sign(z[1:]).numpy().tolist() == [0, -1]
    assert ops.divide(z[:1], z[1:2]).item() == complex(np.inf, np.inf)
    assert np.isnan(ops.power(z[1:2], np.complex64([-1])).item())


@pytest.mark.no_check("a long loop in one thread")
def test_long_columns_lose_little(ctx):
    x = np.broadcast_to(np.float32([0.1] * 256), (1 << 15, 256)).copy()
    np.testing.assert_allclose(ops.cumsum(x, 0).numpy()[-1], 0.1 * len(x), rtol=3e-5)
    x[0] = 1
    np.testing.assert_allclose(ops.softmax(x, 0).numpy().sum(0, float), 1, rtol=1e-5)


def test_cumsum_repeats_its_bits(ctx):
    x = ctx.tensor(np.random.default_rng(0).normal(size=1 << (24 if ctx.device.kind == "cuda" else 20)), gw.f32)
    first = ops.cumsum(x).numpy()
    np.testing.assert_allclose(first, x.numpy().cumsum(dtype=float), atol=0.02)
    for _ in range(20 if ctx.device.kind == "cuda" else 1):
        assert np.array_equal(ops.cumsum(x).numpy(), first)
