"""Elementwise work on tiles, views of them, and work along their axes."""

import numpy as np
import pytest
from helpers import on
from numpy_tiles import Scope, assert_like_numpy, launch, scan, whole_numbers

import gridwork as gw

pytestmark = [pytest.mark.no_ptxas, pytest.mark.usefixtures("ctx")]


def store_each(s, out, *tiles):
    for at, tile in enumerate(tiles):
        s.store(out[at], tile.reshape(-1))


@on("cpu", "check", "opencl:0")
def test_operators_broadcast():
    def operators(s, x, out, n):
        a, row, column = s.load(x, (4, 8)), s.arange(8) + 1, s.load(x[:, :1], (4, 1))
        store_each(s, out, a + row, n - a, a * column, a / row, a // row, a % row, a**2, 2**row, -a, +a, abs(a), ~a)
        store_each(s, out[12:], a & n, a | row, a ^ column, a << row, a >> 1, a < row, a == column, n >= a, a != 0)
        store_each(s, out[21:], np.where(a > 0, row, -1.5), np.where(n > 2, a, column), np.where(a, 1, 2))
        store_each(s, out[24:], np.clip(a, -1, row), np.minimum(a, n), np.float32(2) * a, ~(a > 0), a.astype(np.uint8))

    assert_like_numpy(operators, whole_numbers((4, 8), np.int32), np.zeros((29, 32)), 3, block=32, tolerance=1e-6)


@on("cpu", "check")
def test_functions():
    @gw.kernel
    def functions(x, out):
        a = gw.block.load(x, 32)
        store_each(gw.block, out, np.exp(a), np.tanh(a), np.hypot(a, 2), np.isnan(np.sqrt(a)), np.round(a), gw.f16(a))
        store_each(gw.block, out[6:], gw.fast.exp2(a), gw.fast.rsqrt(abs(a)), abs(a * 1j + 1), (a * 1j).imag)

    x, out = np.linspace(-3, 3, 32, dtype=np.float32), np.zeros((10, 32))
    functions[1, 32](x, out)
    exact = [np.exp(x), np.tanh(x), np.hypot(x, 2), x < 0, np.round(x), x.astype(np.float16)]
    np.testing.assert_allclose(out, [*exact, 2**x, abs(x) ** -0.5, np.hypot(x, 1), x], rtol=1e-5)


@on("cpu", "check:sm_90")
def test_map_runs_any_function():
    def collatz(n, most):
        steps = 0
        while n > 1 and steps < most:
            n, steps = 3 * n + 1 if n % 2 else n // 2, steps + 1
        return steps

    def mapped(s, table, out, n):
        numbers = s.arange(40)
        s.store(table, numbers[::-1] * 2)
        looked_up = numbers.map(lambda i: table[(i * n) % 40])
        s.store(table, numbers)
        store_each(
            s, out, numbers.map(collatz, 20), looked_up, numbers[:4, None].map(lambda a, b: a - b * n, numbers[:10])
        )

    assert_like_numpy(mapped, np.zeros(40, np.int64), np.zeros((3, 40)), 7, block=64)


@on("cpu", "check:sm_90")
def test_map_acts_once_for_each_element_and_reports_faults(ctx):
    def counted(s, counts, table):
        s.arange(3).map(lambda i: gw.atomic.add(counts, i, 1))
        s.store(counts[3:], s.arange(3).map(lambda i: table[i]))

    launch(counted, counts := np.zeros(6, np.int32), np.arange(3))
    assert counts.tolist() == [1, 1, 1, 0, 1, 2]
    with pytest.raises(IndexError):
        launch(counted, counts, np.arange(2))
        ctx.synchronize()


@on("cpu", "check:sm_90")
def test_views():
    def views(s, x, out):
        a = s.load(x, (8, 16))
        store_each(
            s, out, a.T, a.reshape(4, -1).T, a[1:7:2, ::-3], a[-1], a[:, 3], a[None, ..., 2:4], a[:, None] + a[:1]
        )
        store_each(s, out[7:], np.stack([a[0], a[1]], -1), np.concatenate([a[:3], a.T[:2, :1] * a[:2], a[7:]]))
        store_each(s, out[9:], a.reshape(2, 4, 16).permute(2, 0, 1), a[::-1][::-1].T.T, a + a[2, 5], sum(a[:3]))
        s.store(out[13], s.full(4, len(a) + a.shape[1] + a.ndim + a.size, a.dtype))

    assert_like_numpy(views, whole_numbers((8, 16), most=99), np.zeros((14, 128), np.float32), block=32)


@on("cpu", "check:sm_90")
@pytest.mark.parametrize("shape, block", [((8, 64), 128), ((5, 37), 48)])
def test_reductions(shape, block):
    def reduced(s, x, out):
        a = s.load(x, shape)
        for axis in (0, -1):
            part = out[2 * abs(axis)]
            store_each(s, part, a.sum(axis), a.max(axis), a.min(axis=axis, keepdims=True), a.argmax(axis), a.mean(axis))
            store_each(s, part[5:], (a > 2).any(axis), (a > -3).all(axis), (a > 0).sum(axis))
        for at, number in enumerate((a.sum(), np.max(a), a.argmin(), (a > 3).any(), a[None].sum((0, 2))[1])):
            s.store(out[1, at], s.full(1, number))

    assert_like_numpy(reduced, whole_numbers(shape), np.zeros((3, 8, 64)), block=block, tolerance=1e-6)


@on("cpu", "check:sm_90", "opencl:0")
def test_the_first_nan_or_the_first_of_equals_wins():
    def extremes(s, x, out):
        a = s.load(x, (4, 64))
        store_each(s, out, a.argmax(1), a.argmin(1), a.max(1), a.min(1), a.argmax(0)[36:44], np.argsort(a)[1, -8:])

    x = np.zeros((4, 64), np.float16)
    x[0, [9, 40]], x[1, [3, 41, 42]], x[2] = 5, [9, np.nan, np.nan], -np.inf
    assert_like_numpy(extremes, x, np.zeros((6, 8)), block=64)


@on("cpu", "check")
def test_a_sum_is_wider_than_its_numbers_and_goes_to_every_thread():
    def sums(s, halves, octets, out):
        out[s.rank] = s.load(halves, 300).sum(), s.load(octets, 300).sum(), s.load(halves, 300).cumsum()[-1]

    launch(sums, np.full(300, 1001, np.float16), np.full(300, 255, np.uint8), out := np.zeros((70, 3)), block=70)
    assert (out == [300300, 76500, 300300]).all()


def compose(first, second):
    return first[0] * second[0] % 101, (first[1] * second[0] + second[1]) % 101


@on("cpu", "check:sm_90")
@pytest.mark.parametrize("shape, block", [((4, 128), 128), ((7, 9), 32)])
def test_scans_keep_their_order(shape, block):
    def scanned(s, x, out):
        a, together = s.load(x, shape), scan if isinstance(s, Scope) else gw.scan
        store_each(s, out, a.cumsum(0), np.cumsum(a, 1), a.cumsum(), a.scan(np.maximum, 1), a.scan(lambda p, q: p, 0))
        store_each(s, out[5:], together((a, a[:1]), compose, 1)[1], together((a + 1, a), compose, 0)[1])

    assert_like_numpy(scanned, whole_numbers(shape, np.int32) + 4, np.zeros((7, 512)), block=block)


@on("cpu", "check:sm_90", "opencl:0")
def test_sorts_are_stable():
    def ordered(s, x, out):
        a = s.load(x, (3, 21))
        store_each(s, out, np.sort(a), np.argsort(a, axis=0), np.argsort(-a, axis=None), np.sort(a[:, :1] > 0))

    assert_like_numpy(ordered, whole_numbers((3, 21)), np.zeros((4, 63)), block=48)
