"""Waiting at grid scope, and the memory that lasts for one launch."""

import re
import threading

import numpy as np
import pytest

import gridwork as gw
from gridwork.lib.scopes.barriers import wait_for_grid


@gw.kernel
def pass_round(x, turns, wait):
    """Each turn, every thread takes the value of one in another block."""
    me = gw.grid.rank
    for _ in range(turns):
        value = x[(me + gw.block.size + 1) % gw.grid.size]
        wait()
        x[me] = value + 1
        wait()


def grid_sync():
    gw.grid.sync()


# The checker has a barrier of its own, so it is also given the one that the other devices run.
@pytest.mark.parametrize("wait", [grid_sync, wait_for_grid])
@pytest.mark.parametrize(("grid", "block"), [(1, 1), (5, 7), ((2, 3), (8, 9))])
def test_each_block_sees_the_others_writes(ctx, grid, block, wait):
    threads, turns = np.prod(block), 7
    x = np.arange(np.prod(grid) * threads)
    expected = np.roll(x, -turns * (threads + 1)) + turns
    pass_round[grid, block](x, turns, wait)
    np.testing.assert_array_equal(x, expected)


def test_a_thousand_blocks_wait_together(ctx):
    if ctx.device.kind == "cuda" and ctx.device.compute_units < 64:
        pytest.skip("this GPU may not hold so many")
    x = np.arange(1024 * 32)
    pass_round[1024, 32](x, 2, grid_sync)
    np.testing.assert_array_equal(x, np.roll(np.arange(1024 * 32), -66) + 2)


def test_a_grid_that_is_too_large_names_the_largest_that_fits(ctx):
    if "grid_sync" not in ctx.device.features:
        pytest.skip("needs a barrier for the grid")
    with pytest.raises(gw.LaunchError, match=r"all 100,000 of its blocks.*at most ([\d,]+) of 32") as caught:
        pass_round[100_000, 32](np.zeros(1, np.int64), 0, grid_sync)
    most = int(str(caught.value).partition("at most ")[2].split()[0].replace(",", ""))
    pass_round[most, 32](np.zeros(most * 32, np.int64), 1, grid_sync)
    with pytest.raises(gw.LaunchError):
        pass_round[most + 1, 32](np.zeros(1, np.int64), 0, grid_sync)


def test_an_auto_grid_is_resident(ctx):
    @gw.kernel
    def count(out):
        out[0] = gw.grid.sum(1) // gw.block.size
        out[1] = gw.block.count

    out = np.zeros(2, np.int64)
    count[gw.AUTO, gw.AUTO](out)
    assert out[0] == out[1] >= (1 if ctx.device.kind == "opencl" else 4)


def test_a_block_of_an_auto_grid_may_spin_on_any_other(ctx):
    @gw.kernel
    def meet(out):
        arrived = gw.workspace(gw.i32, 1)
        if gw.block.rank == 0:
            gw.atomic.add(arrived, 0, 1)
            while gw.atomic.load(arrived, 0) < gw.block.count:
                pass
            out[0] = 1

    out = np.zeros(1)
    meet[gw.AUTO, 64](out)
    assert out[0] == 1


@pytest.mark.parametrize("wait", [grid_sync, wait_for_grid])
def test_returned_threads_and_blocks_count_as_arrived(ctx, wait):
    @gw.kernel
    def dwindle(lives, counts, seen):
        for turn in range(len(counts)):
            if turn == lives[gw.grid.rank]:
                return
            gw.atomic.add(counts, turn, 1)
            wait()
            seen[turn, gw.grid.rank] = counts[turn]

    block_lives = np.array([0, 1, 2, 3, 9, 6, 9, 4])[:, None]
    lives = np.minimum(np.random.default_rng(0).integers(0, 12, (8, 40)), block_lives).ravel()
    counts, seen = np.zeros(9, np.int32), np.zeros((9, 320), np.int32)
    dwindle[8, 40](lives, counts, seen)
    alive = np.arange(9)[:, None] < lives
    np.testing.assert_array_equal(seen, alive * alive.sum(axis=1, keepdims=True))


def test_a_failed_assert_leaves_none_waiting(ctx):
    @gw.kernel
    def fussy(out):
        assert gw.block.index != 1 and gw.grid.rank != 0, "not me"
        gw.grid.sync()
        out[gw.grid.rank] = 1

    out = np.zeros(96)
    with pytest.raises(AssertionError, match="not me"):
        fussy[3, 32](out)
    assert out.sum() == 63


def test_whole_blocks_reach_it_from_different_lines(ctx):
    @gw.kernel
    def hand_over(out):
        box = gw.workspace(gw.i32, 1)
        if gw.block.index == 2:
            box[0] = 5
            gw.grid.sync()
        else:
            gw.grid.sync()
            out[gw.block.index] = box[0]

    out = np.zeros(4, np.int32)
    hand_over[4, 64](out)
    assert out.tolist() == [5, 5, 0, 5]


def test_barriers_in_a_row_become_one():
    def barriers_in(function):
        code = gw.kernel(function).compile(np.zeros(9), target="cuda:sm_89").code
        return code.count("ld.acquire.gpu"), code.count("bar.sync") + code.count("barrier.sync")

    def once(x):
        gw.grid.sync()
        x[0] = 1
        gw.barrier()

    def twice(x):
        gw.grid.sync()
        gw.grid.sync()
        x[0] = 1
        gw.barrier()
        gw.barrier()

    def apart(x):
        gw.grid.sync()
        x[0] = 1
        gw.grid.sync()

    assert barriers_in(once) == barriers_in(twice) and barriers_in(apart)[0] == 2 * barriers_in(once)[0] > 0


def test_launches_from_several_threads_do_not_starve_each_other():
    results = [np.arange(8 * 32) for _ in range(4)]
    launch = pass_round[8, 32, gw.DeviceContext("cpu")]
    threads = [threading.Thread(target=launch, args=(x, 50, grid_sync)) for x in results]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (np.array(results) == np.roll(np.arange(256), -50 * 33) + 50).all()


@gw.kernel
def tally(values, bins, out):
    counts, other = gw.workspace(gw.i32, bins), gw.workspace(gw.u8, (gw.grid_dim.x, 3))
    for i in gw.grid.range(len(values)):
        gw.atomic.add(counts, values[i], 1)
    other[gw.block.index] = 255
    gw.grid.copy(out, counts)


def test_a_workspace_is_zero_at_each_launch(ctx):
    for bins in (5, 5, 1000):
        values, out = np.arange(700) % bins, np.zeros(bins, np.int32)
        tally[3, 64](values, bins, out)
        np.testing.assert_array_equal(out, np.bincount(values, minlength=bins))
    assert len([variant for variant in tally.specializations if ctx.device.kind in variant.target]) == 1


def test_a_workspace_is_checked(ctx):
    values, out = np.array([1, 5]), np.zeros(5, np.int32)
    with pytest.raises(IndexError, match=r"of shape \(5,\)"):
        tally[3, 64](values, 5, out)
    with pytest.raises(gw.LaunchError, match=r"`gw.workspace` is asked for the shape \(-1,\)"):
        tally[3, 64](values, -1, out)
    with pytest.raises(gw.LaunchError, match=r"bytes of workspace \(.*4,503,599,627,370,496 on line \d+ of tally"):
        tally[3, 64](values, 2**50, out)


def test_the_checker_watches_a_workspace():
    @gw.kernel
    def careless(out, zeroed: gw.Static[bool]):
        box = gw.workspace(gw.i32, 2, zeroed=zeroed)
        out[gw.block.index] = box[gw.block.index]
        box[1] = 3

    launch = careless[2, 1, gw.DeviceContext("check")]
    with pytest.raises(gw.RaceError, match=r"box\[1\]"):
        launch(np.zeros(2), True)
    with pytest.raises(gw.UninitializedError, match=r"box\[0\]"):
        careless[1, 1, gw.DeviceContext("check")](np.zeros(2), False)


def test_a_barrier_does_not_wait_for_a_worker_that_has_no_core(monkeypatch):
    @gw.kernel
    def rotate(x, steps):
        for _ in range(steps):
            value = x[gw.grid.rank - 1 if gw.grid.rank else len(x) - 1]
            gw.grid.sync()
            x[gw.grid.rank] = value
            gw.grid.sync()

    ctx, x = gw.DeviceContext("cpu"), np.arange(4 * 40)
    monkeypatch.setitem(vars(ctx.device), "compute_units", 3)
    monkeypatch.setattr("gridwork.runtime.cpu.threads.run_together", lambda work, helpers: work())
    rotate[4, 40, ctx](x, 7)
    assert (x == np.roll(np.arange(4 * 40), 7)).all()


def test_a_block_that_has_returned_adds_nothing_to_later_sums(ctx):
    @gw.kernel
    def count(out):
        for step in range(gw.block.index * 2 + 1):
            total, most = gw.grid.sum(step + 1), gw.grid.max(-gw.block.index)
            if gw.block.rank == 0:
                out[gw.block.index, step] = total * 10 - most

    out = np.zeros((3, 5), np.int64)
    count[3, 40](out)
    assert out.tolist() == [[1200, 0, 0, 0, 0], [1200, 1601, 2401, 0, 0], [1200, 1601, 2401, 1602, 2002]]


@pytest.mark.parametrize("skips", [False, True])
def test_a_loop_that_opens_and_closes_with_a_barrier_waits_once_between_turns(ctx, skips):
    @gw.kernel
    def rotate(x, turns):
        x[0, gw.grid.rank] = gw.grid.rank
        for turn in range(turns):
            gw.grid.sync()
            x[turn + 1, gw.grid.rank] = x[turn, (gw.grid.rank + 33) % gw.grid.size]
            if skips and turn == 2:
                continue
            gw.grid.sync()

    x = np.zeros((6, 96), np.int32)
    rotate[3, 32](x, 5)
    np.testing.assert_array_equal(x, (np.arange(96) + 33 * np.arange(6)[:, None]) % 96)
    ir = rotate.compile(x, 5, target="cuda:sm_90").ir
    assert bool(re.search(r"for 0:i\d+, .* as (%\d+): .*\n(?:.*\n){,3}.* = eq \1, 0:", ir)) != skips
