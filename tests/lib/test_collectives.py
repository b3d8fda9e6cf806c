"""Reductions, scans and broadcasts at every scope."""

import functools
import itertools
from dataclasses import dataclass

import numpy as np
import pytest

import gridwork as gw

RANDOM = np.random.default_rng(2)


def test_the_sum_of_one_over_a_block_of_180(ctx):
    @gw.kernel
    def count(out):
        out[gw.thread_idx.x] = gw.block.sum(1)

    out = np.zeros(180, np.int32)
    count[1, 180](out)
    assert (out == 180).all()


def test_exactly_48_kib_of_shared_memory_and_a_sum(ctx):
    if ctx.device.max_shared_bytes <= 48 * 1024:
        pytest.skip("the device has no more shared memory than that")

    @gw.kernel
    def total(out):
        staged, mine = gw.shared(gw.f32, 12 * 1024), 0.0
        for i in gw.block.range(len(staged)):
            staged[i] = i % 7
        gw.barrier()
        for i in gw.block.range(len(staged)):
            mine += staged[len(staged) - 1 - i]
        out[gw.thread_idx.x] = gw.block.sum(mine)

    out = np.zeros(256, np.float32)
    total[1, 256](out)
    assert (out == (np.arange(12 * 1024) % 7).sum()).all()


def compose(first, second):
    """Maps of the form `a * x + b`, which do not commute."""
    return first[0] * second[0] % 1009, (first[1] * second[0] + second[1]) % 1009


@gw.kernel
def collectives(scope, x, stays, out):
    t = gw.grid.rank
    if not stays[t] or not 0 <= scope.rank < scope.size:
        return
    for turn in range(len(x)):
        v = x[turn, t]
        out[turn, t, :4] = scope.sum(v), scope.min(v), scope.max(v), scope.any(v > 250) + 2 * scope.all(v > 3)
        out[turn, t, 4:6] = scope.scan(v), scope.scan(v, initial=1000)
        out[turn, t, 6:8] = scope.reduce((gw.i64(v), t), compose)
        out[turn, t, 8:] = scope.broadcast(v, scope.size - 1), scope.scan((gw.i64(v), t), compose)[1]


def groups_of(size, total=148):
    return [range(first, min(first + size, total)) for first in range(0, total, size)]


@pytest.mark.parametrize(
    ("scope", "launch", "groups"),
    [
        (gw.thread, (1, 148), groups_of(1)),
        (gw.warp.split(8), (1, 148), groups_of(8)),
        (gw.warp, (1, 148), groups_of(32)),
        (gw.block.warps(1, 5), (1, 148), [range(32, 148)]),
        (gw.block, (1, 148), [range(148)]),
        pytest.param(gw.grid.blocks(0, 5), (6, 32), [range(160)], marks=pytest.mark.no_ptxas),
        pytest.param(gw.grid, (7, 40), [range(280)], marks=pytest.mark.no_ptxas),
    ],
    ids=lambda value: str(value) if hasattr(value, "sync") else "",
)
def test_collectives_follow_rank_order_and_skip_returned_threads(ctx, scope, launch, groups):
    threads = launch[0] * launch[1]
    for stays in (np.ones(threads, bool), (RANDOM.random(threads) < 0.7) & (np.arange(threads) // 32 % 3 != 0)):
        x, out = RANDOM.integers(0, 256, (2, threads), np.uint8), np.zeros((2, threads, 10), np.int64)
        collectives[launch](scope, x, stays, out)
        for turn, ranks in itertools.product(range(2), groups):
            pairs = [(int(x[turn, other]), other) for other in ranks if stays[other]]
            values = [pair[0] for pair in pairs]
            for place, (_, t) in enumerate(pairs):
                so_far = pairs[: place + 1]
                assert out[turn, t].tolist() == [
                    *(sum(values), min(values), max(values), (max(values) > 250) + 2 * (min(values) > 3)),
                    *(sum(values[: place + 1]), 1000 + sum(values[:place])),
                    *functools.reduce(compose, pairs),
                    *(x[turn, ranks[-1] if stays[ranks[-1]] else t], functools.reduce(compose, so_far)[1]),
                ]


@dataclass
class Moments:
    count: int
    total: float


def test_structs_are_summed_field_by_field(ctx):
    @gw.kernel
    def moments(x, out):
        both = gw.block.sum(Moments(1, x[gw.block.rank]))
        lowest, highest = gw.block.min((x[gw.block.rank], -x[gw.block.rank]))
        out[gw.block.rank] = both.count, both.total, lowest, -highest

    x, out = np.full(1024, 100, np.float16), np.zeros((1024, 4), np.float32)
    x[5], x[900] = -3, 2048
    moments[1, (32, 32)](x, out)
    assert (out == [1024, 1022 * 100 + 2045, -3, 2048]).all()


def test_a_thread_that_read_out_of_bounds_still_takes_part(ctx):
    @gw.kernel
    def total(x, out):
        out[gw.thread_idx.x] = gw.block.sum(x[gw.thread_idx.x])

    out = np.zeros(40, np.int64)
    with pytest.raises(IndexError):
        total[1, 40](np.ones(37, np.int64), out)
    assert (out == 37).all()


def test_threads_that_skip_to_the_end_have_returned(ctx):
    @gw.kernel
    def count(out):
        if gw.thread_idx.x < len(out):
            out[gw.thread_idx.x] = gw.block.sum(1)

    out = np.zeros(40, np.int64)
    count[1, 128](out)
    assert (out == 40).all()
