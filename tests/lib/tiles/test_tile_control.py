"""Tiles in any scope and block, and through loops, branches and helpers."""

from typing import NamedTuple

import numpy as np
import pytest
from helpers import on
from numpy_tiles import Scope, assert_like_numpy, launch, whole_numbers

import gridwork as gw

pytestmark = [pytest.mark.no_ptxas, pytest.mark.usefixtures("ctx")]


def some_of_everything(s, x, out):
    total = s.zeros((16, 16))
    for _, a in s.pipeline(range(0, len(x), 16), lambda i: s.load(x[i:], (16, 16))):
        total += a @ a.T
    s.store(out, total.cumsum(0) - total.max(1, keepdims=True) + total.T[::-1] * total.argmax())


@on("cpu", "check:sm_90")
@pytest.mark.parametrize("block", [1, 48, 96, 384, (8, 5), (16, 2, 2)], ids=str)
def test_any_block(block):
    assert_like_numpy(some_of_everything, whole_numbers((40, 16), np.float16), np.zeros((16, 16)), block=block)


@on("cpu", "check:sm_90", "opencl:0")
def test_each_warp_goes_its_own_way():
    def by_warps(s, x, out):
        some_of_everything(s, x[: 16 * s.index + 9], out[s.index])

    x, out, expected = whole_numbers((48, 16), np.float16), np.zeros((3, 16, 16)), np.zeros((3, 16, 16))
    launch(by_warps, x, out, block=96, scope=gw.warp)
    for warp in range(3):
        some_of_everything(Scope(), x[: 16 * warp + 9], expected[warp])
    np.testing.assert_array_equal(out, expected)


@on("cpu", "check:sm_90")
def test_ranges_of_warps_hand_a_tile_over():
    @gw.kernel
    def relay(x, out):
        between = gw.shared(gw.f32, (16, 16))
        if gw.block.rank < 32:
            some_of_everything(gw.block.warps(0, 1), x, between)
        gw.block.sync()
        rest = gw.block.warps(1, 3)
        rest.store(out, (tile := rest.load(between, (16, 16))).T + tile.sum(0))

    x, out, first = whole_numbers((40, 16), np.float16), np.zeros((16, 16)), np.zeros((16, 16))
    relay[1, 96](x, out)
    some_of_everything(Scope(), x, first)
    np.testing.assert_array_equal(out, first.T + first.sum(0))


class State(NamedTuple):
    low: gw.Tile
    high: gw.Tile


def widened(state, tile):
    if tile.sum() % 2 == 0:
        return State(np.minimum(state.low, tile), state.high)
    return State(state.low, np.maximum(state.high, tile))


@on("cpu", "check:sm_90")
def test_loops_branches_and_helpers():
    def wander(s, x, out, n):
        a, b = s.load(x, (16, 16)), s.load(x[16:], (16, 16))
        state = State(a, a)
        for i in range(n):
            a, b = b.T, a + 1
            if i == 1:
                continue
            state = widened(state, a if i % 2 else b[::-1])
            if i == 4:
                break
        while a.max() < 9:
            a = np.concatenate([a[8:], a[:8] + 2])
        if n > 2:
            late = a - b
        s.store(out, np.stack([a, b, *state]))
        if n > 2:
            s.store(out[4], late)

    for n in (0, 3, 9):
        assert_like_numpy(wander, whole_numbers((32, 16), np.int32), np.zeros((5, 16, 16)), n, block=64)


@on("cpu", "check:sm_90")
def test_threads_may_part_between_tile_operations():
    def parting(s, x, out, side):
        total = s.zeros((16, 16))
        for i, a in s.pipeline(range(len(x)), lambda i: s.load(x[i], (16, 16))):
            total = total[::-1] + a @ a
            if i == 1:
                continue
            total = total.T + 1
            for j in s.range(80):
                if j > 40 + i:
                    break
                side[i, j] = 1
            if s.rank != 0:
                continue
            side[i, 79] = 2
        s.store(out, total)

    assert_like_numpy(parting, whole_numbers((3, 16, 16), np.float16), np.zeros((16, 16)), np.zeros((3, 80)), block=64)


@on("cpu", "check:sm_90")
def test_a_number_becomes_a_tile():
    def totals(s, x, out, n):
        total, peak, narrow = 0.0, -np.inf, s.zeros((4, 32), np.int8)
        for i in range(n):
            total += (tile := s.load(x[i], (4, 32)))
            peak = np.maximum(peak, tile.max(1, keepdims=True))
            narrow = narrow + tile / 2
        s.store(out, s.zeros((4, 32)) + total + narrow + (peak if n else 1) + (s.arange(32) if n > 1 else n))

    for n in (0, 3):
        assert_like_numpy(totals, whole_numbers((3, 4, 32)), np.zeros((4, 32)), n, block=32)
