"""Loops along rows of 16-bit numbers move 16 bytes at a time, unless a thread could tell."""

import numpy as np
import pytest
from serial_cuda import run_as_cuda

import gridwork as gw


def is_wide(variant):
    return ", 16)" in variant.ir


@gw.kernel
def shifted(x, out, first: gw.Static[int]):
    row = gw.block_idx.x
    for i in gw.block.range(first, x.shape[1]):
        out[row, i] = x[row, i] + gw.i32(i)


@pytest.mark.parametrize(
    ("n", "threads", "first"), [(1000, 32, 0), (520, 64, 0), (1024, 64, 8), (1024, 64, 3), (96, 64, 0)]
)
def test_each_element_is_done_once(n, threads, first):
    x, out = np.random.default_rng(0).integers(999, size=(2, n), dtype=np.int16), np.zeros((2, n), np.int32)
    assert is_wide(run_as_cuda(shifted, 2, threads, x, out, first))
    assert out.tolist() == ((x + np.arange(n)) * (np.arange(n) >= first)).tolist()


def test_a_short_result_is_still_a_fault():
    with pytest.raises(IndexError, match=r"out\[row, i\]"):
        run_as_cuda(shifted, 1, 32, np.zeros((1, 512), np.int16), np.zeros((1, 504), np.int32), 0)


def in_place(x, out):
    for i in gw.block.range(len(x)):
        out[i] += x[i]


def by_rank(x, out):
    for i in gw.block.range(len(x)):
        out[i] = x[i] + gw.block.rank


def own_total(x, out):
    total = 0.0
    for i in gw.block.range(len(x)):
        total += gw.f32(x[i])
    out[gw.block.rank] = total + gw.block.sum(total)


def sum_of_maxima(x, out):
    top = 0.0
    for i in gw.block.range(len(x)):
        top = max(top, gw.f32(x[i]))
    out[0] = gw.block.sum(top)


def after_a_return(x, out):
    if gw.thread_idx.x == 3:
        return
    for i in range(gw.thread_idx.x, len(x), 64):
        out[i] = x[i]


@pytest.mark.parametrize("function", [in_place, by_rank, own_total, sum_of_maxima, after_a_return])
def test_loops_that_show_their_lanes_are_left_alone(function):
    assert not is_wide(gw.kernel(function).compile(*np.zeros((2, 1024), np.float16), target="cuda:sm_90", block=64))


def test_sums_and_maxima_over_the_block(ctx):
    @gw.kernel
    def summarise(x, out):
        total, top = 0.0, -1.0
        for i in gw.block.range(len(x)):
            total += gw.f32(x[i])
            top = max(top, gw.f32(x[i]))
        out[0], out[1] = gw.block.sum(total), gw.block.max(top)

    x, out = np.random.default_rng(0).permutation(1500).astype(np.float16), np.zeros(2, np.float32)
    assert is_wide(summarise.compile(x, out, target="cuda:sm_90", block=64))
    summarise[1, 64](x, out)
    assert out.tolist() == [1500 * 1499 / 2, 1499]
