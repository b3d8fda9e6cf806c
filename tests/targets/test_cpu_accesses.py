"""The CPU's quick ways with accesses that are not regular: rows, runs found as it goes, and buffered adds."""

import ctypes
import mmap
import sys

import numpy as np
import pytest

import gridwork as gw

N = gw.DYNAMIC
random = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def on_the_cpu():
    with gw.DeviceContext("cpu"):
        yield


def test_rows_are_loaded_and_stored_together():
    @gw.kernel
    def move(x: gw.Tensor[gw.f32, N, 7], order, dense: gw.Tensor[gw.f32, N, 3], out: gw.Tensor[gw.f32, N, 7]):
        i = gw.global_idx.x
        if i < len(order) and order[i] != 1:
            j = order[i]
            a, b, c, d, e = x[j, 6], x[j, 0], x[j, 3], x[j, 4], x[j, 1]
            dense[i, 2], dense[i, 0], dense[i, 1] = a, b, c
            out[j, 5], out[j, 4] = d, e
            out[j, 3] = x[j, 5] + x[j, 4]

    x, order = random.random((100, 7), np.float32), random.permutation(100)
    dense, out, is_moved = np.zeros((100, 3), np.float32), np.zeros_like(x), order != 1
    move[2, 64](x, order, dense, out)
    assert (dense == x[order][:, [0, 3, 6]] * is_moved[:, None]).all() and not out[1].any()
    assert (out[2:, 3:6] == np.c_[x[:, 5] + x[:, 4], x[:, 1], x[:, 4]][2:]).all() and not out[:, [0, 1, 2, 6]].any()
    same = x.copy()
    move[2, 64](same, order, dense, same)
    assert (same[2:, 3] == x[2:, 4] + x[2:, 1]).all()
    order[70] = 100
    with pytest.raises(IndexError, match=r"`x`.*block \(1, 0, 0\), thread \(6, 0, 0\)"):
        move[2, 64](x, order, dense, out)
    assert not dense[70].any()


@pytest.mark.parametrize(("dtype", "length"), [("f4", 2), ("i4", 9), ("f4", 16), ("f8", 3), ("i8", 8), ("f8", 11)])
def test_rows_of_any_length_are_transposed(dtype, length):
    @gw.kernel
    def reverse(x: gw.Tensor[np.dtype(dtype), N, length], order, out: gw.Tensor[np.dtype(dtype), N, length]):
        if (i := gw.global_idx.x) % 5 and i < len(order):
            out[order[i]] = x[order[i - 1]].copy()[::-1]

    x, order = np.arange(70 * length).astype(dtype).reshape(70, length), random.permutation(70)
    out, expected, moved = np.zeros_like(x), np.zeros_like(x), np.flatnonzero(np.arange(70) % 5)
    reverse[1, 96](x, order, out)
    expected[order[moved]] = x[order[moved - 1], ::-1]
    np.testing.assert_array_equal(out, expected)
    code = next(iter(reverse.specializations)).code
    assert "load_rows_of" in code and ("store_rows_of" in code) == (x[0].nbytes <= 64)


def test_indices_that_are_consecutive_in_most_warps():
    @gw.kernel
    def shift(x, by, out):
        i = gw.global_idx.x
        if i < len(x) and i % 32 != 0:
            out[(i + by) % len(x)] = x[min(max(i - by, 0), len(x) - 1)]

    x = random.random(150)
    for by in 0, 1, -40:
        out, expected, i = np.zeros(150), np.zeros(150), np.flatnonzero(np.arange(150) % 32)
        shift[2, 96](x, by, out)
        expected[(i + by) % 150] = x[np.clip(i - by, 0, 149)]
        assert (out == expected).all()


def test_buffered_adds_all_arrive_and_leave_their_neighbours_alone():
    @gw.kernel
    def scatter(rows, forces: gw.Tensor[gw.f32, N, 3], counts, total):
        for i in gw.grid.range(len(rows)):
            row = rows[i]
            for axis in gw.unroll((1, 0, 2)):
                gw.atomic.add(forces, (row, axis), axis + 1)
            gw.atomic.add(counts, row, -1)
            gw.atomic.add(total, 0, 0.5)

    rows = random.integers(0, 30_000, 200_000)
    memory, counts, total = np.full(90_003, 0x7FA00001, np.uint32), np.zeros(30_000, np.int32), np.zeros(1)
    forces, expected = memory[1:-2].view(np.float32).reshape(-1, 3), np.bincount(rows, minlength=30_000)
    forces[:] = 0
    scatter[16, 64](rows, forces, counts, total)
    assert "buffered" in scatter.specializations[0].ir
    assert (forces == expected[:, None] * [1, 2, 3]).all() and (counts == -expected).all() and total[0] == 100_000
    assert (memory[[0, -2, -1]] == 0x7FA00001).all()  # A signalling NaN, which any addition would change.


@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_buffered_adds_of_a_warp_to_neighbours(dtype):
    @gw.kernel
    def spread(shift, up, down, wrapped, by_row, triples: gw.Tensor[dtype, N, 3], grid):
        i, x, y = gw.block_idx.x * 64 + gw.thread_idx.y * 8 + gw.thread_idx.x, gw.thread_idx.x, gw.thread_idx.y
        if i < len(up) and i % 5:
            gw.atomic.add(up, i, i)
            gw.atomic.add(down, len(up) - 1 - i, i)
            gw.atomic.add(wrapped, (i + shift) % len(up), i)
            gw.atomic.add(by_row, y, i)
            gw.atomic.add(grid, (y, x), i)
            for axis in gw.unroll((2, 0, 1)):
                gw.atomic.add(triples, (i, axis), i + axis)

    i = np.flatnonzero(np.arange(301) % 5)
    places = i, 300 - i, (i + 7) % 301, i // 8 % 8, (i[:, None], [0, 1, 2]), (i // 8 % 8, i % 8)
    for offset in (1, 8, 15):
        memory = [np.full(1000, 3, dtype) for _ in places]
        shapes = (301,), (301,), (301,), (8,), (301, 3), (8, 11)

        def views(memory, offset=offset, shapes=shapes):
            return [x[offset : offset + np.prod(shape)].reshape(shape) for x, shape in zip(memory, shapes, strict=True)]

        expected = [x.copy() for x in memory]
        for view, place in zip(views(expected), places, strict=True):
            np.add.at(view, place, i[:, None] + [0, 1, 2] if view.shape == (301, 3) else i)
        spread[5, (8, 8)](7, *views(memory))
        np.testing.assert_array_equal(memory, expected)
    assert "buffered" in spread.specializations[0].ir


def test_an_add_that_the_kernel_reads_back_is_made_at_once():
    @gw.kernel
    def count(counts, seen, out):
        i, staged = gw.thread_idx.x, gw.shared(gw.i32, 40)
        staged[i] = 1
        if i % 3:
            gw.atomic.add(staged, i, i)
        gw.atomic.add(counts, i, staged[i])
        out[i] = seen[i]

    counts, out, i = *np.zeros((2, 40), np.int32), np.arange(40)
    count[1, 40](counts, out.copy(), out)
    count[1, 40](counts, counts, out)
    assert (out == 2 * (1 + i * (i % 3 > 0))).all()


def test_a_search_is_finished_one_lane_at_a_time():
    def search(children, root):
        stack, top, total, is_odd = gw.local(gw.i32, 16), 1, 0, False
        stack[0] = root
        while top:
            top -= 1
            node = stack[top]
            total, is_odd = total * 3 % 1009 + node, not is_odd
            if children[node, 0] != 0:
                stack[top], stack[top + 1] = children[node, 0], children[node, 1]
                top += 2
        return -total if is_odd else total

    @gw.kernel
    def searches(children, out):
        if (i := gw.global_idx.x) % 5:
            out[i] = search(children, i)

    def expected(node, total=0):
        total = total * 3 % 1009 + node
        return expected(2 * node, expected(2 * node + 1, total)) if node < 100 else total

    children, out = np.zeros((200, 2), np.int32), np.zeros(128, np.int64)
    children[:100] = np.arange(200).reshape(100, 2)
    searches[2, 64](children, out)
    assert out.tolist() == [-expected(i) if i % 5 else 0 for i in range(128)]
    children[64, 1] = 200
    with pytest.raises(IndexError, match="`children`"):
        searches[1, 3](children, out)


@pytest.mark.parametrize("dtype", ["u1", "i2", "f4", "f8"])
def test_a_store_by_some_lanes_leaves_the_others_elements_alone(dtype):
    @gw.kernel
    def store_some(masks, out):
        row, lane = gw.block_idx.x, gw.thread_idx.x
        if masks[row] >> lane & 1:
            out[row, lane] = out.dtype(lane + 1)

    runs = [(1 << end) - (1 << first) for end in range(33) for first in range(end + 1)]
    masks = np.array([*runs, *random.integers(0, 1 << 32, 200)])
    out = np.full((len(masks), 32), 99, dtype)
    store_some[len(masks), 32](masks, out)
    np.testing.assert_array_equal(out, np.where(masks[:, None] >> np.arange(32) & 1, np.arange(1, 33), 99))


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
def test_a_load_by_some_lanes_touches_no_other_page():
    @gw.kernel
    def copy(x, shift, out):
        if 0 <= (i := gw.thread_idx.x - shift) < len(x):
            out[i] = x[i]

    size = mmap.PAGESIZE
    pages, protect = np.frombuffer(mmap.mmap(-1, 3 * size), np.uint16).reshape(3, -1), ctypes.CDLL(None).mprotect
    pages[1] = np.arange(size // 2)
    for page in pages[::2]:
        assert protect(ctypes.c_void_p(page.ctypes.data), ctypes.c_size_t(size), 0) == 0
    for x, shift in ((pages[1, :5], 9), (pages[1, -5:], 0), (pages[1, -32:-20], 0), (pages[1, 100:120], 3)):
        copy[1, 32](x, shift, out := np.zeros_like(x))
        assert out.tolist() == x.tolist()


def test_consecutive_numbers_may_wrap_round_before_they_are_compared():
    @gw.kernel
    def compare(start, limit, out):
        i = gw.thread_idx.x
        out[0, i], out[1, i], out[2, i] = start + i < limit, start + i <= limit, limit < start + i

    for start, limit in ((5, 20), (-40, -20), (2**63 - 10, 0), (2**63 - 10, -(2**63) + 4), (2**63 - 32, 2**63 - 1)):
        compare[1, 32](start, limit, out := np.zeros((3, 32), bool))
        numbers = start + np.arange(32)
        assert out.tolist() == np.array([numbers < limit, numbers <= limit, limit < numbers]).tolist()
