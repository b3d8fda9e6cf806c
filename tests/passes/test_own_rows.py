"""On the CPU, each thread's loop along its own row moves whole lines, and keeps a row that is read again."""

import numpy as np
import pytest

import gridwork as gw

random = np.random.default_rng(0)
WIDTHS = (0, 3, 16, 39, 1030)  # The last is too long to keep.


@pytest.fixture(autouse=True)
def on_the_cpu():
    with gw.DeviceContext("cpu"):
        yield


def whole_numbers(shape, dtype=np.float32):
    return random.integers(0, 8, shape).astype(dtype)


@gw.kernel
def products(x, w, out):
    i = gw.global_idx.x
    if i < len(x):
        for j in range(len(w)):
            if (i + j) % 3:  # So the threads first read their rows at different turns.
                total = 0.0
                for k in range(w.shape[1]):
                    total += x[i, k] * w[j, k]
                out[i, j] = total


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16, np.uint8])
def test_a_row_that_is_read_for_each_of_others(dtype):
    for width in WIDTHS:
        x, w, out = whole_numbers((45, width), dtype), whole_numbers((4, width)), np.zeros((45, 4), np.float32)
        products[2, 32](x, w, out)
        np.testing.assert_array_equal(out, x @ w.T * (np.add.outer(range(45), range(4)) % 3 > 0))
    own = [variant for variant in products.specializations if f"x: {gw.Tensor(x).dtype}[" in variant.signature]
    assert any("local size=4096" in variant.ir and "load_rows_of" in variant.code for variant in own)


def test_a_row_that_the_outer_loop_writes_is_read_afresh():
    def in_order(x, w):
        for i, j in np.ndindex(len(x), len(w)):
            x[i, j] = x[i] @ w[j] if (i + j) % 3 else x[i, j]
        return x

    x, w = whole_numbers((45, 20)), whole_numbers((3, 20))
    expected = in_order(x.copy(), w)
    products[2, 32](x, w, x)
    np.testing.assert_array_equal(x, expected)


def test_a_row_that_is_too_short_is_a_fault_of_its_thread():
    with pytest.raises(IndexError, match=r"`x`.*thread \(0, 0, 0\)"):
        products[1, 32](whole_numbers((1, 39)), whole_numbers((2, 40)), np.zeros((1, 2), np.float32))


@pytest.mark.parametrize("is_in_place", [False, True])
def test_loads_and_stores_along_rows(is_in_place):
    @gw.kernel
    def double(x, out):
        if (i := gw.global_idx.x) < len(x):
            for k in range(x.shape[1]):
                out[i, k] = 2 * x[i, k]

    @gw.kernel
    def accumulate(x, out):
        if (i := gw.global_idx.x) < len(x):
            for k in range(1, x.shape[1]):
                out[i, k] = out[i, k - 1] + x[i, k]

    for width in WIDTHS:
        x = whole_numbers((45, width))
        given, out = x.copy(), x if is_in_place else np.zeros_like(x)
        double[2, 32](x, out)
        np.testing.assert_array_equal(out, 2 * given)
        expected = np.cumsum(np.c_[out[:, :1], x[:, 1:]], 1)
        accumulate[2, 32](x, out)
        np.testing.assert_array_equal(out, expected)
    assert is_in_place or any("store_rows_of_16" in variant.code for variant in double.specializations)


def test_rows_that_are_looked_up_and_a_branch_along_them():
    @gw.kernel
    def embed(table, ids, out, best):
        if (i := gw.global_idx.x) < len(ids):
            most, where = -1.0, -1
            for k in range(table.shape[1]):
                out[i, k] = table[ids[i], k]
                if table[ids[i], k] > most:
                    most, where = table[ids[i], k], k
            best[i] = where

    table, ids = random.random((9, 39), np.float32), random.integers(0, 9, 45)
    embed[2, 32](table, ids, out := np.zeros((45, 39), np.float32), best := np.zeros(45, int))
    assert (out == table[ids]).all() and (best == out.argmax(1)).all()


def test_arguments_that_overlap_keep_their_order():
    @gw.kernel
    def copy(x, out):
        for k in range(x.shape[1]):
            out[gw.thread_idx.x, k] = x[gw.thread_idx.x, k]

    x = whole_numbers((32, 41))
    copy[1, 32](x[:, :-1], x[:, 1:])
    assert (x == x[:, :1]).all()
