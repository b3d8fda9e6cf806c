"""`int(x)` takes 32 bits on a GPU where that cannot be told from 64, however large `x` is."""

import numpy as np
import pytest
from serial_cuda import run_as_cuda

import gridwork as gw

EDGES = [0, 0.5, 2.75, 7.9, 8, 2**24, 2**31 - 128, 2**31, 2**32, 2**32 + 512, 2**40, 2**63, 2**64, 1e30, np.inf]
FLOATS = np.float32([*EDGES, *(-x for x in EDGES), np.nan])
WHOLE = [0 if x != x else int(min(max(x, -(2**63)), 2**63 - 1)) for x in FLOATS.tolist()]

NARROWED = {
    "a clamp": lambda i, n: min(max(i, 0), n - 1),
    "a clamp from the other side": lambda i, n: max(min(i, 7), -3),
    "a comparison": lambda i, n: (0 <= i < n) + 2 * (i == 2) + 4 * (i != -7),
}
WIDE = {
    "half a clamp": lambda i, n: max(i, 0),
    "a comparison at the last i32": lambda i, n: (i > 2**31 - 1) + 2 * (i == 2**31 - 1) + 4 * (i >= -(2**31)),
    "a clamp past the last i32": lambda i, n: min(max(i, -(2**31) - 1), 2**31),
    "a clamp of a difference": lambda i, n: min(max(i // 2 - 2**31, 0), 300),
}


@gw.kernel
def use_whole_part(use, x, row, out):
    t = gw.thread_idx.x
    out[t] = use(int(x[t]), len(row))


@pytest.mark.parametrize("name", NARROWED | WIDE)
def test_clamps_and_comparisons(name):
    use, out = (NARROWED | WIDE)[name], np.zeros(len(FLOATS), np.int64)
    variant = run_as_cuda(use_whole_part, 1, len(out), use, FLOATS, np.zeros(8), out)
    assert out.tolist() == [use(i, 8) for i in WHOLE]
    assert ("cvt.rzi.s64.f32" in variant.code) == (name in WIDE)


@pytest.mark.parametrize("shift", [0, -3])
def test_remainders(shift):
    values, out = np.float32([*range(-17, 18), *FLOATS[np.abs(FLOATS) < 2**62]]), np.zeros(64, np.int64)
    variant = run_as_cuda(use_whole_part, 1, len(values), lambda i, n: (i + shift) % n, values, np.zeros(7), out)
    assert out[: len(values)].tolist() == [(int(x) + shift) % 7 for x in values] and "near=True" in variant.ir


def test_the_way_back_to_a_float():
    @gw.kernel
    def whole(x, out):
        out[gw.thread_idx.x] = gw.f32(int(x[gw.thread_idx.x]))

    out = np.zeros_like(FLOATS)
    assert "cvt.rzi.s64.f32" not in run_as_cuda(whole, 1, len(out), FLOATS, out).code
    assert out.tobytes() == np.float32(WHOLE).tobytes()


@gw.kernel
def look_up(table, x, out):
    i = int(x[gw.thread_idx.x])
    out[gw.thread_idx.x] = table[1, i + 1] - table[0, 7 - i]


def test_an_index_in_range():
    table, x, out = np.arange(18.0).reshape(2, 9) ** 2, np.float32([-1.5, -0.5, 0, 3.2, 7.9]), np.zeros(5)
    run_as_cuda(look_up, 1, 5, table, x, out)
    assert out.tolist() == [table[1, int(i) + 1] - table[0, 7 - int(i)] for i in x]


@pytest.mark.parametrize("x", [8, -2, 2**31, -(2**31), 2**32, 2**32 + 512, -(2**32), 2**63, np.inf, -np.inf])
def test_an_index_that_would_wrap_into_range_is_a_fault(x):
    with pytest.raises(IndexError, match="`table`"):
        run_as_cuda(look_up, 1, 1, np.zeros((2, 9)), np.float32([x]), np.zeros(1))
