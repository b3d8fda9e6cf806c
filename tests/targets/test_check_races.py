"""The check device finds races, and leaves right programs alone."""

import itertools
import pickle

import numpy as np
import pytest

import gridwork as gw
from gridwork.lang.threads.synchronisation import synchronise


@pytest.fixture(autouse=True)
def checker():
    with gw.DeviceContext("check") as context:
        yield context
        context.synchronize()


def race(launch, *arguments):
    with pytest.raises(gw.RaceError) as caught:
        launch(*arguments)
    return str(caught.value)


def is_racy(launch, *arguments):
    try:
        launch(*arguments)
    except gw.RaceError:
        return True
    return False


def test_a_report_has_the_element_both_threads_both_lines_and_a_fix():
    @gw.kernel
    def reverse(x):
        first, staged = gw.shared(gw.i64, (3, 2)), gw.shared(x.dtype, (2, len(x)))
        t = gw.thread_idx.x
        staged[1, t] = x[t]
        x[t] = staged[1, len(x) - 1 - t]

    with pytest.raises(gw.RaceError) as caught:
        reverse[1, 64](np.arange(64))
    line, text = reverse.__wrapped__.__code__.co_firstlineno + 4, str(caught.value)
    assert text.startswith("Two threads race on `staged[1, 63]` (shared memory).")
    assert (
        f'thread (63, 0, 0) writes it:\n  File "{__file__}", line {line}, in reverse\n    staged[1, t] = x[t]' in text
    )
    assert f'thread (0, 0, 0) reads it:\n  File "{__file__}", line {line + 1}, in reverse\n    x[t] = staged' in text
    assert text.endswith(f"Call `gw.barrier()` between line {line} and line {line + 1}.")
    assert isinstance(caught.value, gw.Error) and str(pickle.loads(pickle.dumps(caught.value))) == text


def test_a_read_that_comes_before_the_write_is_a_race_too():
    @gw.kernel
    def early(out):
        flag = gw.shared(gw.i64, 1)
        if gw.thread_idx.x < 32:
            out[gw.thread_idx.x] = flag[0]
        elif gw.thread_idx.x == 40:
            flag[0] = 1

    assert "thread (40, 0, 0) writes it" in race(early[1, 64], np.zeros(32))


def test_a_lost_update_suggests_an_atomic():
    @gw.kernel
    def count(hits):
        hits[gw.global_idx.x % 3] += 1

    assert "gw.atomic.add" in race(count[2, 3], np.zeros(3))
    count[1, 3](np.zeros(3))


@gw.kernel
def copy(source, destination):
    i = gw.global_idx.x
    if i < len(destination):
        destination[i] = source[i]


def test_races_are_found_by_bytes_and_not_by_names():
    x = np.zeros(64, np.int32)
    assert "`destination[0]`, which is also `source[1]`" in race(copy[1, 64], x[:-1], x[1:])
    assert "`destination[0]`, which is also `source[63]`" in race(copy[1, 64], x[::-1], x)
    assert "`destination[0]`, which is also `source[1]`" in race(copy[1, 2], x.view(np.uint8), x)
    assert "`destination[1]`, which is also `source[0]`" in race(copy[1, 2], x, x.view(np.uint8))
    for source, destination in [(x, x), (x[::2], x[1::2]), (x.view(np.uint8)[3::4], x), (x[:32], x[32:])]:
        copy[1, 64](source, destination)


def test_a_race_between_distant_blocks_of_a_large_array():
    @gw.kernel
    def scatter(x, last):
        i = gw.global_idx.x
        x[i * 100 if i < gw.grid.size - 1 else last] = i

    x = np.zeros(100 * 2**16, np.int32)
    scatter[256, 256](x, 7)
    text = race(scatter[256, 256], x, 700)
    assert "`x[700]`" in text and "Block (0, 0, 0), thread (7, 0, 0)" in text and "Block (255, 0, 0)" in text


def test_writes_of_one_value_are_allowed_but_still_race_with_others():
    @gw.kernel
    def flag(changed, values, late):
        changed[0] = values[gw.global_idx.x]
        if gw.global_idx.x == late:
            changed[0] = 7

    ones = np.ones(2**15, np.int32)
    flag[128, 256](np.zeros(1, np.int32), ones, -1)
    for thread in (0, 100, 2**15 - 1):
        assert is_racy(flag[128, 256], np.zeros(1, np.int32), ones, thread)
        assert "different values" in race(
            flag[128, 256], np.zeros(1, np.int32), ones + (np.arange(2**15) == thread), -1
        )


def test_a_warp_barrier_orders_only_its_warp_and_a_shuffle_orders_nothing():
    @gw.kernel
    def swap(x, distance, how):
        t = gw.thread_idx.x
        x[t] = t
        if how == "sync":
            gw.warp.sync()
        else:
            t = gw.warp.shuffle(t, gw.warp.rank)
        x[64 + t] = x[t ^ distance]

    swap[1, 64](np.zeros(128), 31, "sync")
    assert "gw.warp.sync" not in race(swap[1, 64], np.zeros(128), 32, "sync")
    assert "A shuffle or a ballot does not order memory" in race(swap[1, 64], np.zeros(128), 1, "shuffle")


def test_atomics_race_with_plain_accesses_and_outside_their_scope():
    @gw.kernel
    def tally(total, out, scope, peeks):
        gw.atomic.add(total, 0, 1, scope=scope)
        if peeks:
            out[gw.global_idx.x] = total[0]

    def arrays():
        return np.zeros(1, np.int32), np.zeros(128)

    tally[2, 64](*arrays(), gw.grid, False)
    tally[1, 64](*arrays(), gw.block, False)
    assert "updates it atomically" in race(tally[1, 64], *arrays(), gw.grid, True)
    assert "Leave the scope out" in race(tally[2, 64], *arrays(), gw.block, False)


@pytest.mark.parametrize("scope", [gw.block, gw.grid])
def test_the_thread_with_the_last_ticket_may_reset_the_counter(scope):
    @gw.kernel
    def reset(tickets, scope, winner):
        if gw.atomic.add(tickets, gw.block_idx.x, 1, scope=scope) == winner:
            tickets[gw.block_idx.x] = 0

    reset[3, 64](np.zeros(3, np.int32), scope, 63)
    assert is_racy(reset[3, 64], np.zeros(3, np.int32), scope, 62)


def ordered(order, scope=None):
    """How to reach a flag: (what to do beside the atomic, its order, its scope)."""
    return (lambda: None), order, scope


def fenced(scope=None):
    return (lambda: gw.fence(scope)), "relaxed", None


@gw.kernel
def message(data, flag, out, sender, receiver, send, receive):
    me = gw.global_idx.x
    if me == sender:
        data[0] = 42
        send[0]()
        gw.atomic.store(flag, 0, 1, order=send[1], scope=send[2])
    if me == receiver:
        while gw.atomic.load(flag, 0, order=receive[1], scope=receive[2]) == 0:
            pass
        receive[0]()
        out[0] = data[0]


@pytest.mark.parametrize(
    ("send", "receive", "reach"),
    [
        (ordered("release"), ordered("acquire"), "grid"),
        (fenced(), fenced(), "grid"),
        (fenced(), ordered("acquire"), "grid"),
        (ordered("release"), fenced(), "grid"),
        (ordered("release", gw.block), ordered("acquire", gw.block), "block"),
        (fenced(gw.block), ordered("acquire"), "block"),
        (ordered("release"), fenced(gw.block), "block"),
        (ordered("relaxed"), ordered("acquire"), None),
        (ordered("release"), ordered("relaxed"), None),
    ],
)
@pytest.mark.no_ptxas
def test_a_message_needs_a_release_and_an_acquire_that_reach(send, receive, reach):
    for sender, receiver, needs in [(40, 3, "block"), (3, 70, "grid"), (3, 64 * 70, "grid")]:
        data, flag, out = np.zeros((3, 1), np.int32)
        racy = is_racy(message[71, 64], data, flag, out, sender, receiver, send, receive)
        assert racy == (reach not in ("grid", needs))
        assert racy or out[0] == 42


def test_a_release_does_not_cover_what_follows_it():
    @gw.kernel
    def late(data, flag, out):
        if gw.block_idx.x == 0:
            gw.atomic.store(flag, 0, 1, order="release")
            data[0] = 1
        else:
            while gw.atomic.load(flag, 0, order="acquire") == 0:
                pass
            out[0] = data[0]

    assert 'order="release"' in race(late[2, 1], *np.zeros((3, 1), np.int32))


@pytest.mark.parametrize("style", ["acq_rel", "one fences", "all fence", "relaxed", "no barrier"])
def test_the_last_block_sums_the_others_parts(style):
    @gw.kernel
    def total(parts, tickets, out, style):
        is_last, t = gw.shared(gw.bool, 1), gw.thread_idx.x
        parts[gw.block_idx.x, t] = t
        if style == "all fence":
            gw.fence()
        if style != "no barrier":
            gw.barrier()
        if t == 0:
            if style == "one fences":
                gw.fence()
            order = "acq_rel" if style in ("acq_rel", "no barrier") else "relaxed"
            is_last[0] = gw.atomic.add(tickets, 0, 1, order=order) == gw.grid_dim.x - 1
            if style == "one fences":
                gw.fence()
        gw.barrier()
        if is_last[0]:
            if style == "all fence":
                gw.fence()
            for row in parts:
                out[t] += row[63 - t]
            if t == 5:
                tickets[0] = 0

    tickets, out = np.zeros(1, np.int32), np.zeros(64)
    racy = is_racy(total[300, 64], np.zeros((300, 64)), tickets, out, style)
    assert racy == (style in ("relaxed", "no barrier"))
    assert racy or (out.tolist() == [300 * (63 - t) for t in range(64)] and tickets[0] == 0)


@pytest.mark.parametrize("orders", [("acquire", "release"), ("relaxed", "release"), ("acquire", "relaxed")])
def test_a_lock(orders):
    @gw.kernel
    def count(lock, total, taking, leaving):
        done = False
        while not done:
            if gw.atomic.compare_exchange(lock, 0, 0, 1, order=taking) == 0:
                total[0] += 1
                gw.atomic.exchange(lock, 0, 0, order=leaving)
                done = True

    lock, total = np.zeros((2, 1), np.int32)
    assert is_racy(count[5, 40], lock, total, *orders) == ("relaxed" in orders)
    assert "relaxed" in orders or total[0] == 200


def test_order_passes_along_a_chain_of_blocks():
    @gw.kernel
    def chain(ready, x):
        b, t = gw.block_idx.x, gw.thread_idx.x
        if b and t == 0:
            while gw.atomic.load(ready, b - 1, order="acquire") == 0:
                pass
        gw.barrier()
        x[b, t] = x[b - 1, 39 - t] + x[b // 2, 0] * 0 + 1 if b else 0
        gw.barrier()
        if t == 39:
            gw.atomic.store(ready, b, 1, order="release")

    x = np.zeros((120, 40))
    chain[120, 40](np.zeros(120, np.int32), x)
    assert x[:, 7].tolist() == list(range(120))


def test_a_grid_barrier_made_of_atomics():
    @gw.kernel
    def rotate(x, arrived):
        def wait_for_all(turn):
            gw.barrier()
            if gw.thread_idx.x == 0:
                gw.atomic.add(arrived, 0, 1, order="release")
                while gw.atomic.load(arrived, 0, order="acquire") < turn * gw.grid_dim.x:
                    pass
            gw.barrier()

        for step in range(3):
            x[(step + 1) % 2, gw.grid.rank] = x[step % 2, (gw.grid.rank + 300) % gw.grid.size]
            wait_for_all(step + 1)

    x = np.arange(2048).reshape(2, 1024)
    rotate[gw.AUTO, 256](x, np.zeros(1, np.int32))
    np.testing.assert_array_equal(x[1], np.roll(np.arange(1024), -900))


@pytest.mark.parametrize("waits", [2, 1])
def test_a_grid_barrier_that_blocks_reach_from_different_lines(waits):
    @gw.kernel
    def rotate(x, waits):
        x[gw.grid.rank] = gw.grid.rank
        if gw.block_idx.x % 2:
            synchronise("grid")
        else:
            synchronise("grid")
        value = x[(gw.grid.rank + 300) % gw.grid.size]
        if waits == 2:
            synchronise("grid")
        x[gw.grid.rank] = value

    x = np.zeros(1024 * 40)
    assert is_racy(rotate[1024, 40], x, waits) == (waits == 1)
    assert waits == 1 or (x == np.roll(np.arange(len(x)), -300)).all()


BLOCKS, THREADS = 3, 70
NOTHING, READ, WRITE, ATOMIC = range(4)
WARP, BLOCK = 1, 2


@gw.kernel
def follow(actions, cells, barriers, memory, sink, is_shared: gw.Static[bool], kinds: gw.Static[tuple]):
    """Each thread does what its column says, and after each row its block does what `barriers` says."""
    b, t = gw.block_idx.x, gw.thread_idx.x
    if is_shared:
        memory = gw.shared(gw.i32, len(memory))
        for i in gw.block.range(len(memory)):
            memory[i] = 0
        gw.barrier()
    for step in range(len(actions)):
        action, cell = actions[step, b, t], cells[step, b, t]
        if action == READ:
            sink[b, t] += memory[cell]
        elif action == WRITE:
            memory[cell] = 1000 * gw.grid.rank + 100 + step
        elif action == ATOMIC:
            gw.atomic.add(memory, cell, 1)
        if WARP in kinds and barriers[step, b] == WARP:
            gw.warp.sync()
        elif BLOCK in kinds and barriers[step, b] == BLOCK:
            gw.barrier()


def has_race(actions, cells, barriers, is_shared):
    """By trying every pair of accesses."""
    for one, other in itertools.combinations(map(tuple, np.argwhere(actions)), 2):
        if cells[one] != cells[other] or one[1:] == other[1:] or actions[one] == actions[other] != WRITE:
            continue
        if one[1] != other[1]:
            if not is_shared:
                return True
        elif barriers[one[0] : other[0], one[1]].max(initial=0) < (WARP if one[2] // 32 == other[2] // 32 else BLOCK):
            return True
    return False


@pytest.mark.parametrize("is_shared", [False, True])
@pytest.mark.parametrize("kinds", [(), (WARP,), (BLOCK,), (WARP, BLOCK)])
def test_verdicts_on_random_programs_are_those_of_trying_every_pair(is_shared, kinds):
    random, verdicts = np.random.default_rng(3), []
    for _ in range(120):
        shape = 6, BLOCKS, THREADS
        actions, cells = np.zeros(shape, int), random.integers(0, 2, shape)
        blocks, threads = random.choice(BLOCKS, random.choice([1, 1, 2])), random.choice([0, 5, 9, 31, 32, 69], 4)
        for action in random.choice([READ, WRITE, ATOMIC], 9, p=[0.75, 0.15, 0.1]):
            actions[random.integers(6), random.choice(blocks), random.choice(threads)] = action
        barriers = random.choice([0, *kinds], shape[:2])
        memory, sink = np.zeros(2, np.int32), np.zeros(shape[1:], np.int32)
        verdicts.append(is_racy(follow[BLOCKS, THREADS], actions, cells, barriers, memory, sink, is_shared, kinds))
        assert verdicts[-1] == has_race(actions, cells, barriers, is_shared)
    assert 10 < sum(verdicts) < 110
