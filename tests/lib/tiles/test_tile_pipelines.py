"""A pipeline means what its plain loop means."""

import numpy as np
import pytest
from helpers import on
from numpy_tiles import Scope, assert_like_numpy, launch, notes_for, whole_numbers

import gridwork as gw

pytestmark = pytest.mark.usefixtures("ctx")
WITH_RINGS = on("check:sm_90", "check:sm_89")  # By TMA, and by `cp.async`.
SHAPE = 64, 16


def pages(count=6):
    return whole_numbers((count, *SHAPE), np.float16)


def zeros(*first):
    return np.zeros((*first, *SHAPE), np.float32)


@on("check:sm_90", "check:sm_89", "check:sm_75", "cpu", "opencl:0")
def test_any_range():
    def summed(s, x, out, start, stop, step):
        total = s.full(SHAPE, 1.0, np.float32)
        for _, (a, b) in s.pipeline(
            range(start, stop, step), lambda i: (s.load(x[i], SHAPE), s.load(x[i], (16, 16))), 4
        ):
            total += a @ b
        s.store(out, total)

    for steps in [(0, 0, 1), (2, 3, 1), (5, -1, -1), (0, 6, 4), (4, 1, 1)]:
        assert_like_numpy(summed, pages(), zeros(), *steps)


@WITH_RINGS
@pytest.mark.parametrize("jobs", [1, 2])
def test_a_small_stage_beside_a_deferred_product_goes_round_its_ring(jobs):
    def attend(s, x, signs, out, n):
        queries = s.load(x[0], SHAPE)
        for job in range(len(out)):
            total = s.zeros(SHAPE)
            for _, (keys, sign) in s.pipeline(range(n), lambda i: (s.load(x[i], SHAPE), s.load(signs[i], 64))):
                total += np.sign((queries @ keys.T) * sign).astype(np.float16) @ keys
            s.store(out[job], total)

    assert_like_numpy(attend, pages(14), whole_numbers((14, 64), np.float32), zeros(jobs), 14)


@WITH_RINGS
def test_a_product_that_is_deferred():
    def attend(s, x, out, n):
        queries, total, mass = s.load(x[0], SHAPE), s.zeros(SHAPE), s.zeros((64, 1))
        for _, keys in s.pipeline(range(n), lambda i: s.load(x[i], SHAPE)):
            odds = queries @ keys.T
            total = total * np.sign(odds.min(1, keepdims=True)) + odds.astype(np.float16) @ keys
            mass += odds.sum(1, keepdims=True)
        s.store(out, total + mass + 1)

    for n in (0, 1, 3):
        assert_like_numpy(attend, pages(), zeros(), n)


@on("check:sm_90", "check:sm_89", "cpu")
def test_nested_and_one_after_another_in_a_persistent_loop():
    def nested(s, x, out):
        for work in range(len(out)):
            total = s.zeros(SHAPE)
            for i, a in s.pipeline(range(work + 1), lambda i: s.load(x[i], SHAPE), 2):
                for _, b in s.pipeline(range(i + 1), lambda j: s.load(x[i + j], SHAPE)):
                    total += a * b
            for _, c in s.pipeline(range(2), lambda i: s.load(x[work + i], SHAPE)):
                total = total * 2 - c
            s.store(out[work], total)

    assert_like_numpy(nested, pages(), zeros(2))


@on("check:sm_90")
def test_products_beside_an_inner_pipeline():
    def nested(s, x, out):
        scaled, summed, plain = s.zeros(SHAPE), s.zeros(SHAPE), s.zeros(SHAPE)
        for i, a in s.pipeline(range(3), lambda i: s.load(x[i], SHAPE)):
            for _, b in s.pipeline(range(i), lambda j: s.load(x[i - j], SHAPE)):
                plain += b
            scaled = scaled * 2 + a @ a[:16]
        for i, a in s.pipeline(range(3), lambda i: s.load(x[i], SHAPE)):
            summed += a @ a[:16]
            for _, b in s.pipeline(range(i), lambda j: s.load(x[i - j], SHAPE)):
                plain += b
        s.store(out, np.stack([scaled, summed, plain]))

    assert_like_numpy(nested, pages(), zeros(3))


@on("check:sm_90", "check:sm_89", "cpu")
def test_break_continue_and_return():
    def leaving(s, x, out, skip, stop, end):
        total = s.zeros(SHAPE)
        for _ in range(2):
            for i, (a, row) in s.pipeline(range(6), lambda i: (s.load(x[i], SHAPE), s.load(x[i, 0, 1:], 16))):
                if i == skip:
                    continue
                total += a @ a[:16] + row
                if i == stop:
                    break
                if i == end:
                    s.store(out, -total)
                    return
            else:
                total += 1000
        s.store(out, total)

    for places in [(1, 2, 9), (0, 9, 1), (5, 9, 9)]:
        assert_like_numpy(leaving, pages(), zeros(), *places)


@WITH_RINGS
def test_a_gather_that_the_threads_do_not_share_evenly():
    def gathered(s, x, rows, out):
        for i, a in s.pipeline(range(2), lambda i: s.load(x, (100, 32), rows=s.load(rows[i:], 100))):
            s.store(out[i], a)

    x, rows = whole_numbers((9, 32), np.float16), whole_numbers(101, np.uint8, 8)
    assert_like_numpy(gathered, x, rows, np.zeros((2, 100, 32), np.float16))


@WITH_RINGS
def test_continue_alone():
    def skipping(s, x, out):
        total = s.zeros(SHAPE)
        for i, (a, row) in s.pipeline(range(len(x)), lambda i: (s.load(x[i], SHAPE), s.load(x[i, 0, 1:], 16))):
            if i % 3 == 1:
                continue
            total = total * row + a @ a[:16]
        s.store(out, total)

    assert_like_numpy(skipping, pages(), zeros())


@on("check:sm_90", "check:sm_89", "cpu")
def test_a_fetched_tile_outlives_its_step():
    def differences(s, x, out):
        before, total = s.zeros(SHAPE, np.float16), s.zeros(SHAPE)
        for _, a in s.pipeline(range(len(x)), lambda i: s.load(x[i], SHAPE), 2):
            total += before @ a[:16]
            before = a
        s.store(out, np.stack([total, a, before]))

    assert_like_numpy(differences, pages(), zeros(3))


@on("check:sm_90", "check:sm_89", "cpu")
@pytest.mark.parametrize("how", ["page", "rows", "division"])
def test_a_fault_counts_only_in_a_step_that_is_reached(ctx, how):
    def paged(s, x, table, out, stop):
        def fetch(i):
            if how == "rows":
                return s.load(x.reshape(-1, 16), SHAPE, rows=table[i] * 64 + s.arange(64))
            return s.load(x[table[i] if how == "page" else 5 // (3 - i)], SHAPE)

        total = s.zeros(SHAPE)
        for i, a in s.pipeline(range(6), fetch):
            total += a
            if i == stop:
                break
        s.store(out, total)

    table = np.array([4, 0, 2, 1 << 30])
    assert_like_numpy(paged, pages(), table, zeros(), 2)
    with pytest.raises(ZeroDivisionError if how == "division" else IndexError):
        launch(paged, pages(), table, zeros(), 3)
        ctx.synchronize()


@WITH_RINGS
@pytest.mark.parametrize("how", ["tile", "thread", "table"])
def test_a_later_step_fetches_what_was_written(how):
    def running(s, x, y, table):
        for i, a in s.pipeline(range(3), lambda i: s.load(x[table[i]], SHAPE)):
            if how == "thread":
                for row in s.range(64):
                    y[i + 1, row, 0] += 7
                s.store(y[4], a + s.load(y[4], SHAPE))
            else:
                s.store(y[i + 1], a + 1)
            if how == "table":
                s.store(table[i + 1 :], s.full(1, 5 - i))

    for is_aliased in (False, True):
        memory, expected, table = pages(12), pages(12), np.arange(4)
        running(Scope(), expected[:6], expected[0 if is_aliased else 6 :], table.copy())
        launch(running, memory[:6], memory[0 if is_aliased else 6 :], table)
        np.testing.assert_array_equal(memory, expected)


@WITH_RINGS
def test_writes_before_and_after_the_loop():
    def twice(s, x):
        for _ in range(len(x) // 3):
            total = s.zeros(SHAPE, np.float16)
            for _, a in s.pipeline(range(3), lambda i: s.load(x[i], SHAPE)):
                total += a
            s.store(x[0], total[::-1])

    assert_like_numpy(twice, pages())


@on("check:sm_89")
def test_more_stages_than_fit():
    def summed(s, x, out):
        total = s.zeros(128)
        for _, a in s.pipeline(range(2), lambda i: s.load(x[i], (64, 128)), 16):
            total += a.sum(0)
        s.store(out, total)

    assert_like_numpy(summed, whole_numbers((2, 64, 128)), np.zeros(128), block=256)


@WITH_RINGS
def test_a_plain_loop_of_products():
    def multiply(s, x, out, start, stop, last):
        total, page = s.full(SHAPE, 1.0, np.float32), 0
        for i in range(start, stop, 2):
            if i == last:
                break
            total += s.load(x[i], SHAPE) @ s.load(x[page], (16, 16))
            page = (page + i) % len(x)
        s.store(out, total)

    for steps in [(1, 9, -1), (0, 1, -1), (5, 2, -1), (0, 99, 8)]:
        assert_like_numpy(multiply, pages(9), zeros(), *steps)
    assert "stages" in notes_for("cuda:sm_90", multiply, pages(9), zeros(), 0, 9, -1)


@WITH_RINGS
def test_a_plain_loop_sees_its_own_stores():
    def powers(s, x, n):
        for i in range(n):
            s.store(x[i + 1], np.sign(s.load(x[i], SHAPE) @ s.load(x[0], (16, 16))))

    assert_like_numpy(powers, pages(), 5)


@on("check:sm_90")
def test_an_automatic_grid_compiles_once():
    @gw.kernel
    def double(x, out):
        tops = range(gw.block_idx.x * 64, len(x), gw.grid_dim.x * 64)
        for top, tile in gw.block.pipeline(tops, lambda top: gw.block.load(x[top:], SHAPE)):
            gw.block.store(out[top:], tile * 2)

    x = pages().reshape(-1, 16)
    for _ in range(2):
        double[gw.AUTO, 128](x, out := np.zeros_like(x))
        np.testing.assert_array_equal(out, x * 2)
    assert len(double.specializations) == 1


def jobs(s, x, counts, out):
    """Jobs of any length, whose steps and pages come from memory."""
    for job in range(len(counts)):
        total, first = s.zeros(SHAPE), counts[job] % 3
        for _, (a, b) in s.pipeline(
            range(counts[job]), lambda i: (s.load(x[first + i], SHAPE), s.load(x[i], (16, 16))), 4
        ):
            total += a @ b
        s.store(out[job], total)


@on("check:sm_90", "check:sm_120", "check:sm_89")
@pytest.mark.parametrize("counts", [[7, 1, 5], [0, 0, 2, 0, 1, 1, 1, 6, 0]], ids=["long", "short and empty"])
def test_rings_run_on_into_the_next_job(counts):
    assert_like_numpy(jobs, *(arguments := (pages(9), np.int32(counts), zeros(len(counts)))))
    assert notes_for("cuda:sm_90", jobs, *arguments).count("runs on into the next job") == 2


@on("check:sm_90")
def test_they_do_not_if_a_job_writes_what_the_next_loads():
    def chained(s, x):
        for job in range(2, len(x)):
            total = s.zeros(SHAPE)
            for _, a in s.pipeline(range(job - 2, job), lambda i: s.load(x[i], SHAPE)):
                total += a @ np.sign(a[:16])
            s.store(x[job], total % 3)

    assert_like_numpy(chained, x := pages())
    notes = notes_for("cuda:sm_90", chained, x)
    assert "loaded by TMA" in notes and "runs on" not in notes


@on("check:sm_90")
def test_a_bad_index_in_a_later_job_is_reported_only_there():
    def listed(s, x, order, out, n):
        for job in range(n):
            total, page = s.zeros(SHAPE), order[job]
            for _, a in s.pipeline(range(2), lambda i: s.load(x[page + i], SHAPE)):
                total += a @ a[:16]
            s.store(out[job], total)

    assert_like_numpy(listed, pages(), np.int32([3, 0]), zeros(3), 2)
    with pytest.raises(IndexError, match="order"):
        launch(listed, pages(), np.int32([3, 0]), zeros(3), 3)


@on("check:sm_90")
def test_a_stage_that_threads_read_is_fenced_before_it_is_released():
    def summed(s, x, out):
        total = s.zeros(SHAPE)
        for _, a in s.pipeline(range(len(x)), lambda i: s.load(x[i], SHAPE)):
            total += a
        s.store(out, total)

    kernel = gw.kernel(lambda x, out: summed(gw.block, x, out))
    code = kernel.compile(pages(), zeros(), target="cuda:sm_90", block=128).code
    after_the_reads = code[code.rindex("ld.shared") :]
    assert 0 < after_the_reads.index("fence.proxy.async") < after_the_reads.index("mbarrier.arrive")
