"""The check device finds uninitialised reads, bad barriers, deadlocks and bad indices."""

from typing import NamedTuple

import numpy as np
import pytest

import gridwork as gw


@pytest.fixture(autouse=True)
def checker():
    with gw.DeviceContext("check") as context:
        yield context
        context.synchronize()


def finding(kind, launch, *arguments):
    with pytest.raises(kind) as caught:
        launch(*arguments)
    assert isinstance(caught.value, gw.Error)
    return str(caught.value)


# Uninitialised memory.


def test_shared_memory_is_new_in_each_block():
    @gw.kernel
    def peek(out, skipped):
        tile, t = gw.shared(gw.f32, (4, 8)), gw.thread_idx.x
        if (gw.block_idx.x, t) != (skipped, 13):
            tile[t // 8, t % 8] = t
        gw.barrier()
        out[gw.global_idx.x] = tile[3 - t // 8, t % 8]

    out = np.zeros(32 * 600)
    peek[600, 32](out, -1)
    text = finding(gw.UninitializedError, peek[600, 32], out, 599)
    assert "`tile[1, 5]` (shared memory)" in text and "Block (599, 0, 0), thread (21, 0, 0) reads it" in text


def test_local_memory_is_new_at_each_call():
    def pick(filled):
        window = gw.local(gw.i16, 3)
        for i in range(filled):
            window[i] = i
        return window[2]

    @gw.kernel
    def twice(out, counts):
        for count in counts:
            out[gw.thread_idx.x] = pick(count)

    twice[1, 4](np.zeros(4), np.array([3, 3]))
    assert "`window[2]` (local memory)" in finding(gw.UninitializedError, twice[1, 4], np.zeros(4), np.array([3, 2]))


@gw.kernel
def read_all(x, out):
    out[gw.thread_idx.x] = x[gw.thread_idx.x]


def first_unwritten(x):
    try:
        read_all[1, len(x)](x, np.zeros(len(x)))
    except gw.UninitializedError as error:
        return int(str(error).partition("`x[")[2].partition("]")[0])


def test_new_memory_is_uninitialised_until_something_writes_it(checker):
    for make in (checker.enqueue_create_buffer, checker.enqueue_create_host_buffer, lambda t, n: checker.empty(n, t)):
        assert first_unwritten(make(gw.f32, 8)) == 0
    x = checker.empty(8)
    x[::2].fill(1)
    x.numpy(), repr(x)
    assert first_unwritten(x) == 1 and first_unwritten(x[::-2]) == 0 and first_unwritten(x[::2]) is None
    x[1] = 5
    assert first_unwritten(x) == 3
    checker.enqueue_copy(x[3:5], np.ones(2, np.float32))
    assert first_unwritten(x) == 5
    read_all[1, 1](np.ones(1), x[5:])
    assert first_unwritten(x) == 7
    read_all[1, 1, gw.DeviceContext("cpu")](np.ones(1), x[7:])
    assert first_unwritten(x) is None


def test_memory_that_the_host_can_write_counts_as_written(checker):
    mapped, viewed, lent = (checker.empty(8) for _ in range(3))
    with mapped.map_to_host() as array:
        array[:] = 1
    np.asarray(viewed)[:] = 1
    np.from_dlpack(lent)
    for x in (mapped, viewed, lent, checker.zeros(8), checker.full(8, 2.0), checker.tensor(np.ones(8))):
        assert first_unwritten(x) is None


def test_every_byte_of_an_element_must_be_written(checker):
    x = checker.empty(2, gw.u32)
    x.view(gw.u8)[:7].fill(0)
    assert first_unwritten(x) == 1


def test_a_structs_fields_are_written_apart_and_its_padding_never(checker):
    class Body(NamedTuple):
        tag: gw.u8
        mass: gw.f64

    bodies, copies = checker.empty(4, Body), np.zeros(4, [("tag", "u1"), ("mass", "f8")])
    bodies["tag"].fill(1)
    assert "`x[0].mass`" in finding(gw.UninitializedError, read_all[1, 4], bodies, copies)
    bodies["mass"].fill(2)
    read_all[1, 4](bodies, copies)
    assert copies.tolist() == [(1, 2.0)] * 4


def test_a_view_with_a_swizzled_layout_writes_only_its_own_elements(checker):
    x = checker.empty(20)
    gw.Tensor(x, gw.Layout.row_major(4, 4).swizzle(2, 0, 2)).fill(1)
    assert first_unwritten(x) == 16


def test_an_atomic_update_reads_but_an_atomic_store_does_not(checker):
    @gw.kernel
    def touch(x, how):
        how(x, 0, 1)

    x = checker.empty(1, gw.i32)
    touch[1, 4](x, gw.atomic.store)
    touch[1, 4](x, gw.atomic.add)
    assert x.item() == 5
    touch[1, 4](checker.empty(1, gw.i32), gw.atomic.add)
    assert "ctx.zeros" in finding(gw.UninitializedError, checker.synchronize)


# Barriers.


def test_threads_at_different_barriers():
    @gw.kernel
    def parted(x, limit):
        if gw.global_idx.x < limit:
            gw.barrier()
            x[0] = 1
        else:
            gw.barrier()

    parted[2, 64](np.zeros(1), 64)
    text, line = finding(gw.BarrierError, parted[2, 64], np.zeros(1), 96), parted.__wrapped__.__code__.co_firstlineno
    assert f"line {line + 3}" in text and f"line {line + 6}" in text and "Block (1, 0, 0), thread (32, 0, 0)" in text


@pytest.mark.parametrize("wait", [gw.barrier, gw.warp.sync, lambda: gw.warp.ballot(True)])
def test_threads_that_go_round_a_collective(wait):
    @gw.kernel
    def skipped(x, turns, wait):
        for _ in range(turns[gw.thread_idx.x]):
            wait()
        x[gw.thread_idx.x] = 1

    skipped[1, 64](np.zeros(64), np.full(64, 2), wait)
    turns = 2 - (np.arange(64) == 37)
    assert "thread (37, 0, 0) goes round it" in finding(gw.BarrierError, skipped[1, 64], np.zeros(64), turns, wait)


@pytest.mark.parametrize("symptom", ["none", "race", "unwritten"])
def test_a_barrier_inside_the_if_of_a_reduction(symptom):
    @gw.kernel
    def total(x, symptom):
        partial, result, t = gw.shared(gw.f64, 64), gw.shared(gw.f64, 1), gw.thread_idx.x
        partial[t] = x[t]
        gw.barrier()
        for step in gw.unroll((32, 16, 8, 4, 2, 1)):
            if t < step:
                partial[t] += partial[t + step]
                gw.barrier()
        if t == 0:
            result[0] = partial[0]
        if symptom != "none":
            x[t] = partial[0] if symptom == "race" else result[0]

    assert "Only part of a block" in finding(gw.BarrierError, total[1, 64], np.ones(64), symptom)


def test_a_reduction_that_some_threads_skip():
    @gw.kernel
    def count(out, done):
        if gw.thread_idx.x < len(out):
            out[gw.thread_idx.x] = gw.block.sum(1)
        done[gw.thread_idx.x] = 1

    assert "may `return` instead" in finding(gw.BarrierError, count[1, 128], np.zeros(40), np.zeros(128))


def test_a_warp_that_reaches_one_barrier_in_different_turns():
    @gw.kernel
    def staggered(turns):
        for turn in range(3):
            if turn == turns[gw.thread_idx.x]:
                gw.barrier()

    staggered[1, 64](np.arange(64) // 32)
    text = finding(gw.BarrierError, staggered[1, 64], np.arange(64) // 25)
    assert "thread (24, 0, 0) waits at it in turn 0" in text and "thread (25, 0, 0) waits at it in turn 1" in text


def test_threads_that_have_finished_count_as_arrived():
    @gw.kernel
    def shrinking(x):
        t = gw.thread_idx.x
        if t < 60:
            for turn in range(100):
                gw.barrier()
                if turn == t:
                    x[t] = x[t - 1] + 1 if t else 0
                    return
            x[t] = -1
        else:
            x[t] = t

    x = np.zeros(64)
    shrinking[1, 64](x)
    assert x.tolist() == list(range(64))


def test_one_warp_may_shuffle_while_the_others_wait_at_a_barrier():
    @gw.kernel
    def first_warp(x, limit):
        t = gw.thread_idx.x
        if t < limit:
            x[t] = gw.warp.shuffle_xor(t, 1)
        gw.barrier()

    first_warp[1, 96](np.zeros(96), 32)
    assert "threads of one warp" in finding(gw.BarrierError, first_warp[1, 96], np.zeros(96), 40)


# Deadlocks.


def wait_plainly(flag):
    while gw.atomic.load(flag, 0) == 0:
        pass


def wait_counting(flag):
    turns = 0
    while gw.atomic.load(flag, 0) == 0:
        turns += 1
        gw.atomic.add(flag[1:], 0, 0)
    flag[2] = turns


def wait_backing_off(flag):
    delay, odd = 1, False
    while gw.atomic.exchange(flag, 0, 0) == 0:
        for _ in range(delay + odd):
            gw.fence()
        delay, odd = min(2 * delay, 8), not odd


@pytest.mark.parametrize("wait", [wait_plainly, wait_counting, wait_backing_off])
def test_a_spin_ends_only_if_another_running_warp_ends_it(wait):
    @gw.kernel
    def spin(flag, waiter, writer, wait):
        if gw.global_idx.x == waiter:
            wait(flag)
        if gw.global_idx.x == writer:
            steps, n = 0, 77031
            while n != 1:  # Long, with no change to memory.
                n, steps = 3 * n + 1 if n % 2 else n // 2, steps + 1
            gw.atomic.store(flag, 0, steps)

    def report(waiter, writer):
        return finding(gw.BarrierError, spin[100, 64], np.zeros(3, np.int32), waiter, writer, wait)

    for waiter, writer in [(0, 32), (32, 0), (6399, 0), (64, 63)]:
        spin[100, 64](np.zeros(3, np.int32), waiter, writer, wait)
    assert "Deadlock: no running thread" in report(6399, -1) and "while gw.atomic" in report(6399, -1)
    assert "have not started" in report(0, 6399)
    assert "its own warp" in report(0, 1)


def test_a_spin_that_holds_up_the_barrier_before_the_write():
    @gw.kernel
    def stuck(flag):
        if gw.thread_idx.x == 0:
            wait_plainly(flag)
        gw.barrier()
        gw.atomic.store(flag, 0, 1)

    assert "waits at a block barrier" in finding(gw.BarrierError, stuck[1, 64], np.zeros(1, np.int32))


def test_a_whole_block_can_poll_through_barriers():
    @gw.kernel
    def poll(flag, value):
        seen = gw.shared(gw.i32, 1)
        if gw.block_idx.x == 0:
            if gw.thread_idx.x == 0:
                gw.atomic.store(flag, 0, value)
            return
        while True:
            if gw.thread_idx.x == 0:
                seen[0] = gw.atomic.load(flag, 0)
            gw.barrier()
            if seen[0]:
                break
            gw.barrier()

    poll[3, 64](np.zeros(1, np.int32), 1)
    assert "Deadlock" in finding(gw.BarrierError, poll[3, 64], np.zeros(1, np.int32), 0)


def test_a_spin_that_gives_up_is_no_deadlock():
    @gw.kernel
    def patient(flag):
        turns = 0
        while gw.atomic.load(flag, 0) == 0 and turns < 700:
            turns += 1
        flag[1] = turns

    flag = np.zeros(2, np.int32)
    patient[1, 1](flag)
    assert flag[1] == 700


def test_a_spin_on_a_plain_read_is_a_race():
    @gw.kernel
    def spin(flag):
        if gw.thread_idx.x == 0:
            while flag[0] == 0:
                pass
        elif gw.thread_idx.x == 32:
            flag[0] = 1

    assert "`flag[0]`" in finding(gw.RaceError, spin[1, 64], np.zeros(1, np.int32))


# Indices.


@pytest.mark.parametrize("checked", [True, False])
def test_an_index_error_has_the_index_even_with_checks_off(checked):
    @gw.kernel(checked=checked)
    def pick(x, rows, cols, out):
        t = gw.thread_idx.x
        unused = x[t + 1000]
        row = x[rows[t]] if t else x[0]
        out[t] = row[cols[t]] + x.unchecked()[t, 2 * cols[t]]

    def report(row, col):
        return finding(IndexError, pick[1, 2], np.zeros((4, 6)), np.array([0, row]), np.array([0, col]), np.zeros(2))

    assert "thread (1, 0, 0).\nThe index 41 is not in range(4), on axis 0." in report(41, 0)
    assert "The index -2 is not in range(6), on axis 0. A computed index does not count" in report(1, -2)
    assert "The index 10 of [1, 10] is not in range(6), on axis 1." in report(1, 5)


def test_the_first_fault_is_reported_and_not_what_follows_from_it():
    @gw.kernel
    def scatter(where, out):
        out[where[gw.thread_idx.x]] = gw.thread_idx.x  # Each bad read gives 0.

    assert "`where`" in finding(IndexError, scatter[1, 8], np.arange(4), np.zeros(8))
