"""Checks that a GPU tests together, or ends a thread at, and branches that become selects."""

import functools
import re

import numpy as np
import pytest
from serial_cuda import run_as_cuda

import gridwork as gw

TABLE = np.arange(40, dtype=np.float32).reshape(5, 8) ** 2


@gw.kernel
def corners(table, places, out):
    t = gw.thread_idx.x
    i, j = int(places[t, 0]), int(places[t, 1])
    total = table[i, j]
    total += table[i, j + 1]
    total += table[i + 1, j]
    out[t] = total * (places[t, 1] - j)


def test_neighbours_are_tested_at_once():
    places, out = np.float32([[0, 0.5], [3.5, 6.25]]), np.zeros(2, np.float32)
    assert "is_likely" in run_as_cuda(corners, 1, 2, TABLE, places, out).ir
    assert out.tolist() == [(0 + 1 + 8**2) * 0.5, (30**2 + 31**2 + 38**2) * 0.25]


@pytest.mark.parametrize(
    ("place", "line"), [((5, 0), r"= table\[i, j\]"), ((0, 7), r"j \+ 1"), ((4, 0), r"i \+ 1"), ((2**32, 0), r"i, j\]")]
)
def test_the_first_of_a_group_to_fail_is_reported_and_other_threads_go_on(place, line):
    out = np.zeros(2, np.float32)
    with pytest.raises(IndexError, match=line):
        run_as_cuda(corners, 1, 2, TABLE, np.float32([place, (0, 0.5)]), out)
    assert out[1] == 32.5


@gw.kernel
def count_leaves(children, roots, out):
    t, stack, top, count = gw.thread_idx.x, gw.local(gw.i32, 3), 1, 0
    stack[0] = roots[t]
    while top:
        top -= 1
        node = stack[top]
        if children[node, 0] < 0:
            count += 1
        else:
            stack[top] = children[node, 0]
            stack[top + 1] = children[node, 1]
            top += 2
    out[t] = count


CHILDREN = np.int32([[-1, -1], [0, 0], [1, 1], [0, 3], [0, 9]])


def test_a_checked_stack_pointer_takes_32_bits():
    out = np.zeros(3, np.int32)
    variant = run_as_cuda(count_leaves, 1, 3, CHILDREN, np.int32([0, 1, 2]), out)
    assert out.tolist() == [1, 2, 4] and "1:i32 as" in variant.ir


@pytest.mark.parametrize(("root", "line"), [(3, r"stack\[top \+ 1\]"), (4, r"if children"), (-1, "if children")])
def test_a_thread_that_ends_at_a_check_reports_it(root, line):
    out = np.zeros(2, np.int32)
    with pytest.raises(IndexError, match=line):
        run_as_cuda(count_leaves, 1, 2, CHILDREN, np.int32([root, 2]), out)
    assert out[1] == 4


@gw.kernel
def either_side(x, gaps, out):
    t, total = gw.thread_idx.x, gw.f32(0)
    gap = gaps[t]
    if t - gap >= 0:
        total += x[t - gap]
    if t + gap >= len(x):
        total -= 100
    else:
        total += 2 * x[t + gap]
    out[t] = total


def test_short_branches_become_selects():
    x, out = np.float32([1, 2, 3, 4]), np.zeros(4, np.float32)
    variant = run_as_cuda(either_side, 1, 4, x, np.int64([1, 2**40, 2, 0]), out)
    assert out.tolist() == [4, -100, -99, 12] and " if " not in variant.ir
    with pytest.raises(IndexError, match=r"x\[t - gap\]"):
        run_as_cuda(either_side, 1, 4, x, np.int64([1, 1, -2, 0]), out)


def test_the_blocks_shape_proves_an_index_into_shared_memory():
    @gw.kernel
    def spread(out):
        rows = gw.shared(gw.f32, 32)
        for step in gw.unroll(range(0, 32, 8)):
            rows[gw.thread_idx.x + step] = step
        gw.barrier()
        out[0] = rows[31]

    fits, overflows = (spread.compile(np.zeros(1), target="cuda:sm_90", block=block) for block in (8, 9))
    assert "inrange" not in fits.ir and "inrange" in overflows.ir


def test_a_range_with_loose_ends_counts_in_32_bits():
    @gw.kernel
    def count(ends, out):
        i = gw.thread_idx.x
        for k in range(max(ends[i, 0], -3), min(ends[i, 1], 9), 2):
            out[i] = out[i] * 3 % 1000 + k

    ends = np.int64([[0, 5], [-(2**40), 2**40], [2**32, 2**33], [-(2**33), 5 - 2**32], [4, 4], [8, 2**32]])
    out = np.zeros(len(ends), np.int64)
    variant = run_as_cuda(count, 1, len(ends), ends, out)
    ranges = [range(max(a, -3), min(b, 9), 2) for a, b in ends.tolist()]
    assert out.tolist() == [functools.reduce(lambda t, k: t * 3 % 1000 + k, ks, 0) for ks in ranges]
    assert re.search(r" as %\d+: i32", variant.ir) and not re.search(r" as %\d+: i64", variant.ir)
