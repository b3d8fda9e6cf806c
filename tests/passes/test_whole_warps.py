"""Collectives lose their slow path where no lane can be missing, and only there."""

import numpy as np
import pytest

import gridwork as gw
from gridwork.lang.threads.synchronisation import read_lane


@gw.kernel
def totals(x, out):
    i = gw.thread_idx.y * gw.block_dim.x + gw.thread_idx.x
    quad = gw.warp.split(4)
    out[i] = gw.warp.sum(x[i]), quad.max(x[i]), gw.warp.shuffle_xor(x[i], 5), quad.shuffle_xor(x[i], 1)


def test_one_kernel_serves_whole_and_partial_warps(ctx):
    for block in [(64, 1), (41, 1), (8, 4), (64, 1), (41, 1), (8, 4), (8, 3)]:
        n = block[0] * block[1]
        x, out = np.random.default_rng(n).integers(1, 99, n, np.int32), np.zeros((n, 4), np.int32)
        totals[1, block](x, out)
        i = np.arange(n)
        groups = [[x[k // 32 * 32 :][:32].sum() for k in i], [x[k // 4 * 4 :][:4].max() for k in i]]
        swaps = [x[np.where(i ^ mask < n, i ^ mask, i)] for mask in (5, 1)]
        np.testing.assert_array_equal(out.T, [*groups, *swaps])


@pytest.mark.parametrize(("block", "is_whole"), [(64, True), ((8, 4), True), (41, False)])
def test_a_whole_warp_has_only_butterflies(block, is_whole):
    code = totals.compile(np.zeros(64, np.int32), np.zeros((64, 4), np.int32), target="cuda:sm_90", block=block).code
    assert ("vote.sync" not in code and "shfl.sync.idx" not in code) == is_whole
    assert ("%laneid" not in code) == is_whole  # Which a group's own mask would need.
    assert code.count("shfl.sync.bfly") == 9


@gw.kernel
def after_returns(x, out, lanes: gw.Static[int], n):
    i = gw.thread_idx.x
    if i // lanes >= n:
        return
    out[i] = gw.warp.sum(x[i])


@pytest.mark.parametrize(("lanes", "n"), [(32, 1), (8, 5)])
def test_only_part_of_a_warp_returning_needs_the_slow_path(ctx, lanes, n):
    x, out = np.arange(64, dtype=np.int32), np.zeros(64, np.int32)
    after_returns[1, 64](x, out, lanes, n)
    live = x < lanes * n
    np.testing.assert_array_equal(out, np.repeat((x * live).reshape(2, 32).sum(axis=1), 32) * live)
    assert ("vote.sync" in after_returns.compile(x, out, lanes, n, target="cuda:sm_90").code) == (lanes < 32)


@gw.kernel
def promised(x):
    i = gw.thread_idx.x
    if x[i] >= 0:
        x[i] = read_lane(x[i], gw.warp.rank ^ 2, is_whole=True)


def test_a_promise_makes_a_shuffle_one_instruction(ctx):
    x = np.arange(64, dtype=np.int32)
    promised[1, 64](x)
    np.testing.assert_array_equal(x, np.arange(64) ^ 2)
    code = promised.compile(x, target="cuda:sm_90").code
    assert (code.count("shfl.sync"), code.count("shfl.sync.bfly"), code.count("vote.sync")) == (1, 1, 0)


def test_the_checker_finds_a_broken_promise():
    with gw.DeviceContext("check"), pytest.raises(gw.BarrierError, match="needs all 32 lanes"):
        promised[1, 20](np.arange(20, dtype=np.int32))
