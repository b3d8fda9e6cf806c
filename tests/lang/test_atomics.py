import math
import re

import numpy as np
import pytest

import gridwork as gw
from gridwork.lang.threads.atomics import add_run

NUMBERS = [gw.i32, gw.u32, gw.i64, gw.u64, gw.f32, gw.f64]
THREADS = 192


@pytest.mark.parametrize("dtype", NUMBERS, ids=str)
def test_every_kind_from_every_thread(ctx, dtype):
    @gw.kernel
    def update(values, cells, tickets, swapped):
        i = gw.global_idx.x
        value = values[i]
        gw.atomic.add(cells, 0, value)
        gw.atomic.sub(cells, 1, value)
        gw.atomic.min(cells, 2, value)
        gw.atomic.max(cells, 3, value)
        tickets[i] = gw.atomic.add(cells, 4, 1)
        swapped[i] = gw.atomic.exchange(cells, 5, value)
        seen = gw.atomic.load(cells, 6)
        while (old := gw.atomic.compare_exchange(cells, 6, seen, seen + 2)) != seen:
            seen = old
        if cells.dtype.is_integer:
            gw.atomic.and_(cells, 7, ~(1 << i % 5))
            gw.atomic.or_(cells, 8, 1 << i % 5)
            gw.atomic.xor(cells, 9, value)

    values = np.random.default_rng(0).integers(-1000, 1000, THREADS).astype(dtype)
    cells = np.array([5, 5, 500, 0, 0, 7, 0, 255, 64, 0], dtype)
    tickets, swapped = np.zeros(THREADS, dtype), np.zeros(THREADS, dtype)
    update[THREADS // 48, 48](values, cells, tickets, swapped)

    five, total = np.array([5], dtype), values.sum(dtype=dtype, keepdims=True)
    assert cells[:5].tolist() == [*(five + total), *(five - total), values.min(), values.max(), THREADS]
    assert sorted(tickets) == list(range(THREADS))
    assert sorted([*swapped, cells[5]]) == sorted([*values, dtype(7)])
    assert cells[6] == 2 * THREADS
    if dtype.is_integer:
        assert cells[7:].tolist() == [224, 95, np.bitwise_xor.reduce(values)]


@pytest.mark.parametrize("dtype", [gw.f16, gw.bf16], ids=str)
def test_adding_halves_leaves_their_neighbours_alone(ctx, dtype):
    @gw.kernel
    def count(cells, tickets):
        i = gw.global_idx.x
        tickets[i] = gw.atomic.add(cells, i % 3, 1)
        gw.atomic.sub(cells, 4, 0.5)

    cells, tickets = np.zeros(5, dtype), np.zeros(THREADS, np.float32)
    count[3, THREADS // 3](cells, tickets)
    assert cells.astype(np.float32).tolist() == [64, 64, 64, 0, -96]
    assert sorted(tickets) == sorted(list(range(64)) * 3)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_least_and_greatest_float(ctx, dtype):
    @gw.kernel
    def extremes(least, greatest, values, olds):
        i = gw.thread_idx.x
        olds[i] = gw.atomic.min(least, i, values[i])
        gw.atomic.max(greatest, i, values[i])

    start = np.array([-1.5, -1.5, 2, -math.inf, math.inf, 1, -0.0], dtype)
    values = np.array([-0.0, -2.5, -3, 4, -5, math.nan, -1.5], dtype)
    least, greatest, olds = start.copy(), start.copy(), np.zeros_like(start)
    extremes[1, len(start)](least, greatest, values, olds)
    assert repr(least.tolist()) == repr([-1.5, -2.5, -3.0, -math.inf, -5.0, 1.0, -1.5])
    assert repr(greatest.tolist()) == repr([-0.0, -1.5, 2.0, 4.0, math.inf, 1.0, -0.0])
    assert olds.tolist() == start.tolist()


def test_a_histogram_in_shared_memory_and_a_strided_view(ctx):
    @gw.kernel
    def histogram(data, out):
        bins = gw.shared(gw.i32, (2, 4))
        rank = gw.thread_idx.x
        if rank < 8:
            bins[rank // 4, rank % 4] = 0
        gw.barrier()
        value = data[gw.global_idx.x]
        gw.atomic.add(bins, (value // 4, value % 4), 1, scope=gw.block)
        gw.barrier()
        if rank < 8:
            gw.atomic.add(out[:, 1], rank, bins[rank // 4, rank % 4])

    data, out = np.random.default_rng(1).integers(0, 8, 400), np.zeros((8, 2), np.int64)
    histogram[4, 100](data, out)
    assert out.T.tolist() == [[0] * 8, np.bincount(data).tolist()]


def test_every_order_and_scope(ctx):
    @gw.kernel
    def orders(cells, olds):
        i = gw.thread_idx.x
        for scope in (gw.block, gw.grid):
            for order in ("relaxed", "acquire", "release", "acq_rel"):
                gw.atomic.add(cells, i, 1, order=order, scope=scope)
                gw.atomic.compare_exchange(cells, i, -1, 0, order=order, scope=scope)
            for read, write in (("relaxed", "release"), ("acquire", "relaxed")):
                value = gw.atomic.load(cells, i, order=read, scope=scope)
                gw.atomic.store(cells, i, 2 * value, order=write, scope=scope)
            gw.fence(scope)
        olds[i] = gw.atomic.exchange(cells, i, 1, order="acq_rel")

    cells, olds = np.zeros(40, np.int32), np.zeros(40, np.int32)
    orders[1, 40](cells, olds)
    assert (olds == 80).all() and (cells == 1).all()


def test_a_block_can_wait_for_the_one_before_it(ctx):
    @gw.kernel
    def chain(ready, sums):
        block = gw.block_idx.x
        if gw.thread_idx.x == 0:
            while block and not gw.atomic.load(ready, block - 1, order="acquire"):
                pass
            sums[block] = block + (sums[block - 1] if block else 0)
            gw.atomic.store(ready, block, 1, order="release")

    sums = np.zeros(50, np.int64)
    chain[50, 32](np.zeros(50, np.int32), sums)
    assert sums.tolist() == np.cumsum(np.arange(50)).tolist()


def test_an_atomic_is_bounds_checked(ctx):
    @gw.kernel
    def stray(cells, olds):
        olds[0] = gw.atomic.add(cells[:2], cells[0], 1)

    cells, olds = ctx.tensor(np.array([2, 5, 5], np.int32)), ctx.tensor(np.array([9], np.int32))
    with pytest.raises(IndexError, match="cells"):
        stray[1, 1](cells, olds)
        ctx.synchronize()
    assert cells.numpy().tolist() == [2, 5, 5] and olds.numpy().tolist() == [0]


@gw.kernel
def add_runs(x, out, length: gw.Static[int], start):
    row = x[gw.thread_idx.x]
    add_run(out[start:], [row[k] for k in gw.unroll(range(length))])


@pytest.mark.parametrize(
    ("dtype", "length"), [(gw.f32, 2), (gw.f32, 8), (gw.f16, 2), (gw.f16, 8), (gw.bf16, 4), (gw.i32, 4)]
)
def test_a_run_is_added_element_by_element(ctx, dtype, length):
    x = np.random.default_rng(0).integers(-3, 4, (32, length)).astype(dtype.dtype)
    out = ctx.zeros(3 * length, dtype)
    add_runs[2, 32](x, out, length, length)
    expected = np.zeros((3, length))
    expected[1] = 2 * x.astype(np.float64).sum(axis=0)
    np.testing.assert_array_equal(out.numpy().astype(np.float64), expected.ravel())


def test_a_run_is_one_instruction_on_hopper():
    for dtype, form in ((np.float32, "add.v4.f32"), (np.float16, "add.noftz.v2.f16x2")):
        code = add_runs.compile(np.zeros((32, 4), dtype), np.zeros(4, dtype), 4, 0, target="cuda:sm_90").code
        assert f"red.relaxed.gpu.global.{form}" in code and "atom.relaxed.gpu" not in code


def test_the_checker_finds_a_run_that_is_not_aligned():
    with gw.DeviceContext("check:sm_90") as ctx, pytest.raises(ValueError, match="not aligned to 16 bytes"):
        add_runs[1, 1](np.ones((1, 4), np.float32), ctx.zeros(8, gw.f32), 4, 2)
        ctx.synchronize()


def test_a_gpu_waits_only_for_answers_that_are_used():
    @gw.kernel
    def count(keys, counts, greatest, tickets):
        key = keys[gw.global_idx.x]
        gw.atomic.add(counts, key, 1.5)
        gw.atomic.max(greatest, key, key)
        tickets[key] = gw.atomic.min(greatest, key + 1, key)

    keys = np.zeros(32, np.int32)
    code = count.compile(keys, np.zeros(9, np.float32), keys.copy(), keys.copy(), target="cuda:sm_90").code
    found = set(re.findall(r"(red|atom)\.relaxed\.gpu\.global\.(\w+)", code))
    assert found == {("red", "add"), ("red", "max"), ("atom", "min")}
