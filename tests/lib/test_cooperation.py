"""Shared memory, barriers, shuffles and scopes."""

import math

import numpy as np
import pytest

import gridwork as gw

RANDOM = np.random.default_rng(1)


@gw.kernel
def indices(out):
    place = out[gw.block.index, gw.block.rank]
    place[0], place[1], place[2] = gw.thread_idx
    place[3:6] = gw.block_idx.x, gw.block_idx.y, gw.block_idx.z
    place[6:] = gw.warp.rank, gw.warp.size, gw.grid.rank, gw.global_idx.y


@pytest.mark.parametrize("block", [(1, 1, 1), (100, 1, 1), (16, 16, 1), (10, 7, 1), (4, 4, 4), (3, 5, 7), (1, 64, 2)])
def test_every_thread_knows_its_place(ctx, block):
    grid, threads = (2, 3, 2), math.prod(block)
    out = np.full((12, threads, 10), -1)
    indices[grid, block](out)
    blocks, ranks = np.indices((12, threads))
    thread = np.unravel_index(ranks, block[::-1])[::-1]
    corner = np.unravel_index(blocks, grid[::-1])[::-1]
    warp_size = np.minimum(threads - ranks // 32 * 32, 32)
    expected = [*thread, *corner, ranks % 32, warp_size, blocks * threads + ranks, corner[1] * block[1] + thread[1]]
    np.testing.assert_array_equal(out, np.stack(expected, axis=-1))


@gw.kernel
def tree_sum(x, out):
    partial = gw.shared(x.dtype, gw.block_dim.x)
    t, i = gw.thread_idx.x, gw.global_idx.x
    partial[t] = x[i] if i < len(x) else 0
    gw.barrier()
    step = gw.block_dim.x // 2
    while step > 0:
        if t < step:
            partial[t] += partial[t + step]
        gw.barrier()
        step //= 2
    if t == 0:
        gw.atomic.add(out, 0, partial[0])


@pytest.mark.parametrize("block", [8, 32, 256, 1024])
def test_tree_reduction(ctx, block):
    x, out = RANDOM.integers(0, 100, 100_003, np.int32), np.zeros(1, np.int32)
    tree_sum[gw.ceildiv(len(x), block), block](x, out)
    assert out[0] == x.sum()


@gw.kernel
def tiled_matmul(a, b, out, tile: gw.Static[int]):
    left, right = gw.shared(gw.f32, (tile, tile)), gw.shared(gw.f32, (tile, tile))
    x, y, row, col = gw.thread_idx.x, gw.thread_idx.y, gw.global_idx.y, gw.global_idx.x
    total = 0.0
    for start in range(0, a.shape[1], tile):
        left[y, x] = a[row, start + x] if row < a.shape[0] and start + x < a.shape[1] else 0
        right[y, x] = b[start + y, col] if start + y < b.shape[0] and col < b.shape[1] else 0
        gw.barrier()
        for k in range(tile):
            total += left[y, k] * right[k, x]
        gw.barrier()
    if row < out.shape[0] and col < out.shape[1]:
        out[row, col] = total


@pytest.mark.parametrize("tile", [5, 8, 16, 32])
def test_tiled_matmul(ctx, tile):
    a, b = RANDOM.integers(-4, 4, (70, 45)).astype(np.float32), RANDOM.integers(-4, 4, (53, 45)).astype(np.float32).T
    out = np.zeros((70, 53), np.float32)
    tiled_matmul[(gw.ceildiv(53, tile), gw.ceildiv(70, tile)), (tile, tile)](a, b, out, tile)
    np.testing.assert_array_equal(out, a @ b)


def test_returned_threads_count_as_arrived(ctx):
    @gw.kernel
    def reverse(x):
        staged, t = gw.shared(x.dtype, len(x)), gw.thread_idx.x
        if t >= len(x):
            return
        staged[t] = x[t]
        gw.barrier()
        x[t] = staged[len(x) - 1 - t]

    x = np.arange(75)
    reverse[1, 256](x)
    np.testing.assert_array_equal(x, np.arange(75)[::-1])


def test_barriers_under_uniform_conditions(ctx):
    @gw.kernel
    def rotate(x, skip):
        ring, t = gw.shared(gw.i64, 96), gw.thread_idx.x
        value = x[t]
        for step in range(len(skip)):
            if skip[step]:
                continue
            ring[t] = value
            gw.barrier()
            value = ring[(t + 1) % 96]
            if step < 100:
                gw.barrier()
        x[t] = value

    x = np.arange(96)
    rotate[1, 96](x, np.array([0, 1, 0, 0, 1], bool))
    np.testing.assert_array_equal(x, np.roll(np.arange(96), -3))


def test_shared_memory_past_48_kib_sized_at_launch(ctx):
    @gw.kernel
    def reverse(x):
        staged = gw.shared(x.dtype, len(x))
        for i in gw.block.range(len(x)):
            staged[i] = x[i]
        gw.barrier()
        for i in gw.block.range(len(x)):
            x[i] = staged[len(x) - 1 - i]

    for size in (0, 100, 12 * 1024, 15 * 1024)[: 4 if ctx.device.max_shared_bytes > 48 * 1024 else 2]:
        x = np.arange(size, dtype=np.float32)
        reverse[1, 200](x)
        np.testing.assert_array_equal(x, np.arange(size)[::-1])
    assert len(reverse.specializations) == 1
    with pytest.raises(gw.LaunchError, match="8,000,000 bytes of shared memory"):
        reverse[1, 200](np.zeros(1_000_000))


@pytest.mark.parametrize("dtype", [np.int8, np.float32, np.float64, np.complex64, bool])
@pytest.mark.parametrize("running", [64, 45])
def test_shuffles(ctx, dtype, running):
    @gw.kernel
    def shuffles(x, lanes, out, votes):
        t = gw.thread_idx.x
        if t >= len(x):
            return
        out[0, t], out[1, t] = gw.warp.shuffle((x[t], x[t]), lanes[t])[0], gw.warp.shuffle(x[t], 20)
        out[2:, t] = gw.warp.shuffle_up(x[t], 3), gw.warp.shuffle_down(x[t], 3), gw.warp.shuffle_xor(x[t], 5)
        votes[t] = gw.warp.ballot(t % 3 == 0)

    x, lanes = RANDOM.integers(0, 2 if dtype is bool else 99, running).astype(dtype), RANDOM.integers(0, 64, running)
    out, votes = np.zeros((5, running), dtype), np.zeros(running, np.uint32)
    shuffles[1, 64](x, lanes, out, votes)
    t = np.arange(running)
    lane, first = t % 32, t // 32 * 32
    for row, source in zip(out, [lanes % 32, lane * 0 + 20, lane - 3, lane + 3, lane ^ 5], strict=True):
        exists = (source >= 0) & (source < 32) & (first + source < running)
        np.testing.assert_array_equal(row, x[np.where(exists, first + source, t)])
    assert votes.tolist() == [sum(1 << j % 32 for j in range(f, min(f + 32, running)) if j % 3 == 0) for f in first]


def test_a_shuffle_from_a_lane_past_the_blocks_end_gives_the_callers_value(ctx):
    @gw.kernel
    def down(x):
        x[gw.thread_idx.x] = gw.warp.shuffle_down(x[gw.thread_idx.x], 4)

    x = np.arange(40)
    down[1, 40](x)
    assert x.tolist() == [*range(4, 32), *range(28, 32), *range(36, 40), *range(36, 40)]


@pytest.mark.parametrize("block", [32, 100, (8, 8)])
def test_a_scopes_range_gives_each_index_once(ctx, block):
    @gw.kernel
    def count(hits):
        n = hits.shape[1]
        for i in gw.grid.range(3, n):
            gw.atomic.add(hits, (0, i), 1)
        for i in gw.grid.range(n, by=gw.warp):
            if gw.warp.rank == 0:
                gw.atomic.add(hits, (1, i), 1)
        for i in gw.grid.range(n, by=gw.block):
            for j in gw.block.range(5, by=gw.warp):
                for _ in gw.warp.range(j):
                    gw.atomic.add(hits, (2, i), 1)

    hits = np.zeros((3, 1234), np.int32)
    count[(3, 2), block](hits)
    assert hits.tolist() == [[0] * 3 + [1] * 1231, [1] * 1234, [10] * 1234]


def test_sharing_work_after_some_threads_returned_is_refused(ctx):
    @gw.kernel
    def skips(x):
        if gw.block_idx.x > 0:
            return
        for i in gw.block.range(len(x)):
            x[i] = 1
        if gw.thread_idx.x > 5:
            return
        for i in gw.block.range(len(x)):
            x[i] = 2

    with pytest.raises(gw.CompileError, match="share would be skipped") as caught:
        skips[2, 64](np.zeros(100))
    assert caught.value.location.line == skips.__wrapped__.__code__.co_firstlineno + 8


def test_a_warp_can_spin_on_another(ctx):
    @gw.kernel
    def in_reverse(turn, order):
        me = gw.block.index * 4 + 3 - gw.block.rank // 32
        if gw.warp.rank == 0:
            while gw.atomic.load(turn, 0, order="acquire") != me:
                pass
            order[me] = gw.block.rank // 32 + (order[me - 1] * 0 if me else 0)
            gw.atomic.store(turn, 0, me + 1, order="release")
        gw.barrier()

    turn, order = np.zeros(1, np.int32), np.zeros(40, np.int32)
    in_reverse[10, 128](turn, order)
    assert order.tolist() == [3, 2, 1, 0] * 10


def test_local_memory(ctx):
    @gw.kernel
    def sort_rows(x):
        row, mine = x[gw.global_idx.x], gw.local(x.dtype, 9)
        mine[:] = row
        gw.barrier()
        for i in range(1, 9):
            j = i
            while j > 0 and mine[j - 1] > mine[j]:
                mine[j - 1], mine[j] = mine[j], mine[j - 1]
                j -= 1
        row[::-1] = mine

    x = RANDOM.random((140, 9))
    expected = np.sort(x)[:, ::-1]
    sort_rows[2, 70](x)
    np.testing.assert_array_equal(x, expected)


def rotated(value, by, size):
    ring, t = gw.shared(gw.i64, size), gw.thread_idx.x
    ring[t] = value
    gw.barrier()
    return ring[(t + by) % gw.block_dim.x]


def kept(value):
    ring = gw.shared(gw.i64, 500)
    ring[gw.thread_idx.x] = rotated(value, 1, 100)
    gw.barrier()
    return ring


def test_shared_memory_is_reused_once_its_function_has_returned_without_it(ctx):
    @gw.kernel
    def rotations(x):
        t = gw.thread_idx.x
        first = kept(x[t])
        value = rotated(rotated(x[t], 40, 1000), 50, 2000)
        x[t] = value + first[(t + 33) % 96]

    x = np.arange(96)
    rotations[1, 96](x)
    np.testing.assert_array_equal(x, np.roll(np.arange(96), -90) + np.roll(np.arange(96), -34))
    assert rotations.specializations[0].shared_bytes == 8 * (500 + 2000)
