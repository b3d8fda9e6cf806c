"""The smallest kernels that show faults which the compiler once had."""

from dataclasses import dataclass

import numpy as np
import pytest

import gridwork as gw


def test_an_atomics_negative_literal_counts_from_the_end(ctx):
    @gw.kernel
    def update(row, table):
        gw.atomic.add(row, -1, 5)
        gw.atomic.compare_exchange(table, (-2, -1), 0, gw.atomic.load(row, index=-1))

    @gw.kernel
    def computed(row):
        gw.atomic.add(row, 0 - 1, 5)

    row, table = np.zeros(3, np.int32), np.zeros((2, 2), np.int32)
    update[1, 1](row, table)
    assert (row.tolist(), table.tolist()) == ([0, 0, 5], [[0, 5], [0, 0]])
    with pytest.raises(IndexError):
        computed[1, 1](row)


def test_comparing_an_index_that_also_has_a_run_time_stride(ctx):
    @gw.kernel
    def diagonal(out, width, limit):
        t = gw.thread_idx.x
        at = t * (width & 63) + t
        out[0, t], out[1, t] = at < limit, t < t * (width & 63) - 10

    out, t = np.zeros((2, 32), bool), np.arange(32)
    diagonal[1, 32](out, 4, 43)
    np.testing.assert_array_equal(out, [t * 5 < 43, t < t * 4 - 10])


@pytest.mark.parametrize(("threads", "lanes"), [(4, 32), (24, 32), (64, 4), (64, 5)])
def test_a_count_in_a_warp_that_is_known_to_be_partly_off(ctx, threads, lanes):
    @gw.kernel
    def count(x, out):
        if gw.warp.rank < (len(out) & 7 if lanes == 5 else lanes):
            total = x[gw.thread_idx.x]
            for i in range(len(out)):
                if total < 3 and len(out) % 2:
                    total += 1
                out[i, gw.thread_idx.x] = total

    out = np.zeros((5, threads), np.int64)
    count[1, threads](np.zeros(threads, np.int64), out)
    np.testing.assert_array_equal(out, np.outer([1, 2, 3, 3, 3], np.arange(threads) % 32 < lanes))


@dataclass
class Box:
    value: int


def test_a_loop_that_both_changes_and_replaces_an_object(ctx):
    def accumulate(x):
        box = Box(x[0])
        for i in range(len(x)):
            if x[i] > 1:
                box.value += 1
                for j in range(x[i]):
                    box = Box(box.value + j)
        x[0] = box.value

    x, expected = np.arange(5), np.arange(5)
    gw.kernel(accumulate)[1, 1](x)
    accumulate(expected)
    np.testing.assert_array_equal(x, expected)


def test_two_names_that_a_loop_gives_one_object_are_not_taken_for_two_objects():
    @gw.kernel
    def aliases(x):
        a, b = Box(x[0]), Box(x[1])
        for i in range(len(x)):
            a.value += 1
            x[i] = b.value
            a = b = Box(x[i])

    with pytest.raises(gw.CompileError, match="through another name"):
        aliases[1, 1](np.arange(5))
