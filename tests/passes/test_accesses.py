"""What the passes make of a GPU's accesses: wide, read-only, in 32 bits and unrolled. Each result is computed too."""

import re

import numpy as np
import pytest
from assembling import assemble, is_wanted
from serial_cuda import run_as_cuda

import gridwork as gw

N = gw.DYNAMIC
NODE = np.dtype([("low", "f4", 3), ("left", "i4"), ("weight", "f8"), ("small", "i2", 2), ("right", "i4")], align=True)
random = np.random.default_rng(0)


def aligned(array, past=0):
    """A copy that starts that many bytes after a multiple of 64."""
    memory = np.zeros(array.nbytes + 128, np.uint8)
    copy = memory[-memory.ctypes.data % 64 + past :][: array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def count(pattern, variant):
    if is_wanted():
        assemble(variant.code, "sm_90")
    return len(re.findall(pattern, variant.code))


def test_a_structs_fields_are_read_together_if_it_is_aligned():
    @gw.kernel
    def visit(nodes, order, out):
        for i in gw.grid.range(len(out)):
            node = nodes[order[i]]
            out[i] = node.low[2] - node.low[0] + (node.left if node.low[1] > 0.5 else node.small[1] * node.small[0])

    nodes = np.zeros(9, NODE)
    nodes["low"], nodes["left"], nodes["small"] = random.random((9, 3)), range(9), random.integers(-99, 99, (9, 2))
    low, order, out = nodes["low"], np.int32([8, 0, 3, 3, 5, 1, 7]), np.zeros(7, np.float32)
    expected = low[:, 2] - low[:, 0] + np.where(low[:, 1] > 0.5, nodes["left"], nodes["small"].prod(1))
    for past, wide in (0, 1), (8, 0), (16, 1):
        out[:] = np.nan
        variant = run_as_cuda(visit, 2, 3, aligned(nodes, past), order, out)
        np.testing.assert_allclose(out, expected[order], rtol=1e-6)
        assert count(r"ld\.global\.(v4\.b32|v2\.b64)", variant) >= wide
        assert ("16)" in variant.ir) == wide
    order[2] = 9
    with pytest.raises(IndexError, match=r"`nodes`.*thread \(2, 0, 0\)"):
        run_as_cuda(visit, 2, 3, aligned(nodes), order, out)
    assert out[2] == 0 and out[3] == pytest.approx(expected[3])


@pytest.mark.parametrize("dtype", [gw.bf16.dtype, np.float32])
def test_a_loop_along_a_row(dtype):
    @gw.kernel
    def sums(x, out):
        row = gw.global_idx.x
        if row < len(x):
            total = 0.0
            for k in range(x.shape[1]):
                total += gw.f32(x[row, k]) * (k % 3)
            out[row] = total

    whole = aligned(random.integers(0, 9, (3, 48)).astype(dtype))
    for x, is_wide in (whole, True), (whole[:, :45], True), (whole[:, 1:], False), (whole[:, :45].copy(), False):
        out = np.zeros(3, np.float32)
        variant = run_as_cuda(sums, 1, 4, x, out)
        assert out.tolist() == (np.float32(x) @ (np.arange(x.shape[1]) % 3)).tolist()
        assert ("run=" in variant.ir) == is_wide


def test_no_access_is_moved_across_one_that_may_overlap_it():
    @gw.kernel
    def shuffle(a: gw.Tensor[gw.i32, N, 4], b: gw.Tensor[gw.i32, N, 4], order):
        i = order[gw.global_idx.x]
        first = a[i, 0]
        b[i, 1] = first + 10
        b[i, 0] = a[i, 1] + 10
        b[i, 2] = a[i, 0]
        b[i, 3] = a[i, 2] + a[i, 3]

    a, b, order = aligned(np.int32([[0] * 4, [1, 2, 3, 4]])), aligned(np.zeros((2, 4), np.int32)), np.int32([1])
    apart = run_as_cuda(shuffle, 1, 1, a, b, order)
    assert b[1].tolist() == [12, 11, 1, 7] and count(r"ld\.global\.nc", apart) == 1
    same = run_as_cuda(shuffle, 1, 1, a, a, order)
    assert a[1].tolist() == [21, 11, 21, 25] and count(r"ld\.global\.nc", same) == 0
    assert run_as_cuda(shuffle, 1, 1, a[::-1], a[:1], np.int32([0])) is not apart


def test_a_row_is_stored_at_once_and_not_at_all_if_out_of_bounds():
    @gw.kernel
    def scatter(rows, out: gw.Tensor[gw.f32, N, 4]):
        i = gw.global_idx.x
        at = rows[i]
        out[at, 3], out[at, 0], out[at, 2], out[at, 1] = i, i + 1, i + 2, i + 3

    memory = aligned(np.zeros((3, 4), np.float32))
    assert count(r"st\.global\.(v4\.b32|v2\.b64)", run_as_cuda(scatter, 1, 2, np.int32([1, 0]), memory[:2])) >= 1
    with pytest.raises(IndexError, match="`out`"):
        run_as_cuda(scatter, 1, 2, np.int32([2, 1]), memory[:2])
    assert memory.tolist() == [[2, 4, 3, 1], [2, 4, 3, 1], [0] * 4]


def test_offsets_in_32_bits_with_any_strides():
    @gw.kernel
    def blur(x, out):
        row, col = gw.global_idx.y, gw.global_idx.x
        if row < out.shape[0] and col < out.shape[1]:
            out[row, col] = x[1, (row - 1) % x.shape[1], col] + x[0, row, (col + 1) % x.shape[2]]

    whole = random.random((2, 10, 14), np.float32)
    for x in whole, whole[::-1, ::-2], whole.swapaxes(1, 2)[:, 3:, ::-1]:
        out = np.zeros(x.shape[1:], np.float32)
        run_as_cuda(blur, (4, 4), (4, 4), x, out)
        assert (out == np.roll(x[1], 1, 0) + np.roll(x[0], -1, 1)).all()
    vast = np.lib.stride_tricks.as_strided(whole, (2, 2**20, 2**10), (4, 2**14, 4))
    options = {"target": "cuda:sm_90", "block": (4, 4)}
    assert blur.compile(vast, out, **options).ir != blur.compile(whole, out, **options).ir


def test_unrolled_loops_take_each_step_once():
    @gw.kernel
    def march(x, start, stop, step, stride, out):
        total, at = 0, 5
        for i in range(start + gw.thread_idx.x, stop, step):
            total = total * 3 + x[i % 64] + i
        for _ in range(start, min(stop, start + 9)):
            total = total * 3 + x[at]
            at += stride
        out[gw.thread_idx.x] = total + at

    x, out = random.integers(0, 9, 64, np.int16), np.zeros(2, np.int64)
    steps = [(0, stop, step, 3) for stop, step in ((0, 1), (7, 1), (8, 1), (9, 1), (17, 2), (50, 3))]
    for start, stop, step, stride in [*steps, (-3, 2, 1, -1), (-(2**29), 2**29, 2**27, 0), (0, 2**50, 2**47, 1)]:
        run_as_cuda(march, 1, 2, x, start, stop, step, stride, out)
        for thread in range(2):
            total, trips = 0, max(min(stop - start, 9), 0)
            for term in [int(x[i % 64]) + i for i in range(start + thread, stop, step)]:
                total = total * 3 + term
            for trip in range(trips):
                total = total * 3 + int(x[5 + trip * stride])
            assert out[thread] == gw.i64.wrap(total + 5 + trips * stride)
    with pytest.raises(IndexError):
        run_as_cuda(march, 1, 2, x, 0, 9, 1, 8, out)


def test_a_launch_that_outgrows_its_assumptions_is_compiled_again():
    @gw.kernel
    def place(side, out):
        for i in gw.grid.range(len(out)):
            out[i] = (i % side * side + side) * side + gw.grid.size

    out = np.zeros(30, np.int64)
    for side, grid, block in (7, 2, 4), (1024, 2, 4), (1025, (2, 2), 4), (2**15 + 1, 1, (2, 3)), (-3, 2, 4):
        run_as_cuda(place, grid, block, side, out)
        size = int(np.prod(grid) * np.prod(block))
        assert out.tolist() == [(i % side * side + side) * side + size for i in range(30)]


def test_round_keys_are_computed_where_they_are_used():
    @gw.kernel
    def draw(seed, rounds, out):
        rng = gw.random.Philox(seed, gw.thread_idx.x)
        for _ in range(rounds):
            for _ in range(rng.u32() % 4):
                out[gw.thread_idx.x] = out[gw.thread_idx.x] * 3 + 1

    ours, expected = np.zeros((2, 3), np.int64)
    assert "pin" in run_as_cuda(draw, 1, 3, 2**40 + 5, 9, ours).ir
    draw[1, 3, gw.DeviceContext("check")](2**40 + 5, 9, expected)
    assert ours.tolist() == expected.tolist() and ours.all()


def test_atomic_adds_are_combined():
    @gw.kernel
    def add(x, rows, nodes: gw.Tensor[gw.f32, N, 4], totals, wide, counts, places):
        i = gw.global_idx.x
        for axis in gw.unroll(range(4)):
            gw.atomic.add(nodes, (i, axis), x[i])
        if x[i] > 0:
            gw.atomic.add(totals, gw.block_idx.x, x[i])
            gw.atomic.add(wide, 0, x[i])
            places[i] = gw.atomic.add(counts, rows[0], 1)

    floats, ints = gw.Tensor[gw.f32, N], gw.Tensor[gw.i32, N]
    types = floats, ints, gw.Tensor[gw.f32, N, 4], floats, gw.Tensor[gw.f64, N], gw.Tensor[gw.i64, N], ints
    variant = add.compile(*types, target="cuda:sm_90")
    assert count(r"red\.relaxed\.gpu\.global\.add\.v4", variant) and count(r"match\.any", variant)
    grouped = {line.split(", ")[1] for line in variant.ir.splitlines() if "group=" in line}
    assert len(grouped) == 2  # `totals` and `wide`, but not `nodes`, whose lanes surely differ.
