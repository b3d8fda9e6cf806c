"""Checks that the launch makes once for all threads, and local arrays that share memory."""

import numpy as np
import pytest

import gridwork as gw


def test_a_check_that_was_left_to_the_launch_still_fails(ctx):
    @gw.kernel
    def differences(x, shift, parts, out):
        i = gw.global_idx.x
        if i < len(out):
            out[i] = (x[i + shift] - x[i] + x[2]) // parts

    x, out = np.arange(12) ** 2, np.zeros(10, np.int64)
    differences[1, 32](x, 2, 3, out)
    assert (out == (x[2:] - x[:10] + 4) // 3).all()
    for arguments, error in [
        ((x[:11], 2, 3), IndexError),
        ((x, 3, 3), IndexError),
        ((x, -1, 3), IndexError),
        ((x, 2**63 - 1, 3), IndexError),
        ((x, 2, 0), ZeroDivisionError),
    ]:
        with pytest.raises(error):
            differences[1, 32](*arguments, out)
            ctx.synchronize()
    differences[1, 32](x, 1, -3, out)
    assert (out == (x[1:11] - x[:10] + 4) // -3).all()


def test_one_compilation_serves_all_sizes_that_fit():
    @gw.kernel
    def add(x, y, out):
        if (i := gw.global_idx.x) < len(out):
            out[i] = x[i] + y[i + 1]

    variants = [add.compile(np.ones(n), np.ones(m), np.ones(n), target="cpu") for n, m in ((4, 5), (99, 200), (0, 1))]
    assert len(add.specializations) == 1 and "inrange" not in variants[0].ir


def test_periodic_neighbours(ctx):
    @gw.kernel
    def around(n, mask, out):
        i = gw.global_idx.x
        if i < n:
            out[i] = (i - 1) % n, (i + 1) % n, (i + 2) % n, (i - 2) % n, (i - 2) & (mask - 1)

    for n, mask in (5, 4), (2, 1), (1, 0):
        out, i = np.zeros((n, 5), np.int64), np.arange(n)
        around[1, 32](n, mask, out)
        assert out.T.tolist() == [*((i + np.c_[[-1, 1, 2, -2]]) % n).tolist(), ((i - 2) & (mask - 1)).tolist()]


def test_local_arrays_share_memory_only_while_one_is_alive(ctx):
    def most_common(row):
        counts = gw.local(gw.i32, 8)
        counts.fill(0)
        for value in row:
            counts[value] += 1
        return max(counts)

    @gw.kernel
    def tally(x, out):
        i, kept = gw.global_idx.x, gw.local(gw.i32, 8)
        kept.fill(1)
        for row in x[i]:
            kept[row[0]] += out[i]
            out[i] += kept[row[1]]
            out[i] += most_common(row)
            out[i] += most_common(row[1:])

    x, out = np.random.default_rng(0).integers(0, 3, (5, 3, 7)), np.zeros(5, np.int32)
    tally[1, 5](x, out)
    for rows, found in zip(x, out, strict=True):
        kept, total = [1] * 8, 0
        for row in rows:
            kept[row[0]] += total
            total += kept[row[1]] + np.bincount(row).max() + np.bincount(row[1:]).max()
        assert found == total
    assert tally.compile(x, out, target="cuda:sm_90").ir.count("= local") == 2
