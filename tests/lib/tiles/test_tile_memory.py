"""Loads and stores of tiles."""

import ml_dtypes
import numpy as np
import pytest
from helpers import on
from numpy_tiles import assert_like_numpy, launch, whole_numbers

import gridwork as gw

pytestmark = [pytest.mark.no_ptxas, pytest.mark.usefixtures("ctx")]


@on("cpu", "check:sm_90", "opencl:0")
def test_what_lies_outside_is_filled_and_not_written():
    def edges(s, x, out, offset):
        s.store(out[0], s.load(x, (16, 24), fill=7))
        s.store(out[1], s.load(x, (16, 24), at=(-1, offset)))
        s.store(out[2], s.load(x[offset + 100 :], (16, 24), fill=-np.inf))
        s.store(out[3, :9, :5], s.load(x, (16, 24)), at=(offset, 1))
        s.store(out[4], s.load(x, (16, 24), at=(1 << 40, -(1 << 40)), fill=offset))

    for offset in (-3, 2):
        assert_like_numpy(edges, whole_numbers((13, 21)), np.ones((5, 16, 24), np.float32), offset, block=64)


@on("cpu", "check:sm_90")
def test_masks_broadcast():
    def masked(s, x, out, n):
        rows, columns = s.arange(8)[:, None], s.arange(32)
        s.store(out[0], s.load(x, (8, 32), mask=columns < n, fill=9))
        s.store(out[1], s.load(x, (8, 32), mask=rows % 2 == 0))
        s.store(out[2], tile := s.load(x, (8, 32), mask=n > 3), mask=tile > 0)
        s.store(out[3], s.load(x, (8, 32)), mask=n > 100)
        s.atomic_add(out[4], tile, mask=rows + columns < n)

    assert_like_numpy(masked, whole_numbers((8, 32), np.float16), np.ones((5, 8, 32), np.float16), 13, block=32)


@on("cpu", "check:sm_89")
def test_rows_gather_and_scatter():
    def moved(s, x, rows, out, first):
        s.store(out[0], s.load(x, (8, 16), rows=rows, fill=5))
        s.store(out[1], s.load(x, (8, 16), rows=s.arange(8) * 3, mask=(s.arange(8) < 4)[:, None], at=(0, -2)))
        s.store(out[2], s.load(x, (8, 16)), rows=7 - s.arange(5))
        s.atomic_add(out[3], s.load(x, (8, 16)), rows=s.load(rows, 8) % 3)
        s.store(out[4, 0], s.load(x[:, 0], 16, rows=rows))
        for at, start in enumerate((first, -first, 2, -3, 40)):
            s.store(out[5 + at], s.load(x, (8, 16), rows=rows, at=(start, 1), fill=5))
            s.store(out[10 + at], s.load(x, (8, 16), rows=s.load(rows, 6), at=(start, 1), fill=5))

    rows = np.array([9, 0, 3, 3, 7, 1], np.int32)
    assert_like_numpy(moved, whole_numbers((10, 16)), rows, np.ones((15, 8, 16), np.float32), 2, block=32)


@on("cpu", "check")
@pytest.mark.parametrize("call", ["load", "store"])
def test_a_row_outside_the_view_is_an_index_error(ctx, call):
    def moved(s, x, rows):
        tile = s.load(x, (2, 4), rows=rows if call == "load" else None)
        s.store(x, tile, rows=rows if call == "store" else None)

    for row in (4, -5):
        with pytest.raises(IndexError, match="`rows` is out of bounds"):
            launch(moved, np.zeros((4, 4)), np.array([1, row]), block=32)
            ctx.synchronize()


@on("cpu", "check:sm_90")
def test_any_rank_strides_and_alignment():
    def copied(s, x, out):
        s.store(out[0], s.load(x, (3, 8, 16)))
        s.store(out[1], s.load(x[:, 1:, 1:], (3, 8, 16)))
        s.store(out[2, ::-1, :, 3:], s.load(x[:, ::-1, ::2], (3, 8, 16)))
        s.store(out[3, 0].T, s.load(x[1].T, (16, 8)))
        s.store(out[3, 1, :, 2], s.load(x[0, 0, 5:], 8))
        s.store(out[4], s.load(x[0, :1][None], (3, 8, 16)))

    memory = whole_numbers(3 * 8 * 32 + 1, np.float16)
    for x in (memory[:-1], memory[1:]):
        assert_like_numpy(copied, x.reshape(3, 8, 32), np.zeros((5, 3, 8, 16), np.float16), block=32)


@on("cpu", "check:sm_90")
def test_every_type_moves_and_converts():
    types = [bool, np.int8, np.uint16, np.int64, ml_dtypes.bfloat16, ml_dtypes.float8_e5m2, np.float64, np.complex64]

    def copied(s, wide, *arrays):
        for at, x in enumerate(arrays):
            s.store(x[4:], (tile := s.load(x[:4], (4, 32)))[::-1])
            s.store(wide[at], np.where(s.arange(32) < 9, tile, tile[::-1]))

    arrays = [whole_numbers((8, 32), dtype) for dtype in types]
    assert_like_numpy(copied, np.zeros((8, 4, 32), np.complex128), *arrays, block=32)


@on("cpu", "check:sm_90", "opencl:0")
def test_a_load_sees_earlier_writes_and_no_later_ones():
    def shifted(s, x, out):
        before = s.load(x, (16, 16))
        s.store(x, before.T + 1)
        for i in s.range(16):
            x[i, 15 - i] += 100
        after = s.load(x[::-1], (16, 16))
        for i in s.range(16):
            x[i, 0] = x[i, 1] = -1
        s.store(x, s.load(x, (16, 16)), at=(1, 1))
        s.store(out, before @ after)

    assert_like_numpy(shifted, whole_numbers((16, 16), np.float16), np.zeros((16, 16), np.float32), block=64)


@on("cpu", "check:sm_90")
def test_shared_swizzled_and_computed_views():
    @gw.kernel
    def through(x, out):
        s = gw.block
        plain, swizzled = gw.shared(gw.f32, (8, 16)), gw.shared(gw.f32, gw.Layout.row_major(8, 16).swizzle(2, 0, 4))
        s.store(plain, s.load(x, (8, 16)))
        s.store(swizzled, s.load(plain, (8, 16), at=(1, 0)))
        s.atomic_add(swizzled, s.load(plain[::-1], (8, 16)))
        out[0, s.rank // 16, s.rank % 16] = swizzled[s.rank // 16, s.rank % 16]
        s.store(out[1], s.load(swizzled, (8, 16), at=(0, -1), fill=2))
        s.store(out[2], s.load(x * 2, (8, 16)))

    x, out = whole_numbers((8, 16)), np.zeros((3, 8, 16), np.float32)
    through[1, 128](x, out)
    total = np.vstack([x[1:], np.zeros(16)]) + x[::-1]
    np.testing.assert_array_equal(out, [total, np.hstack([np.full((8, 1), 2), total[:, :-1]]), x * 2])


@on("cpu", "check:sm_90")
def test_constants_and_fields():
    table = gw.constant(np.arange(40, dtype=np.float32))

    def fields(s, records):
        s.store(records["count"], s.load(table, 64, fill=-1))
        s.store(records["mass"], s.load(records["count"], 64)[::-1] + s.arange(64).map(lambda i: table[i % 3]))

    launch(fields, records := np.zeros(64, np.dtype([("mass", "f4"), ("count", "i2")], align=True)))
    assert records["count"].tolist() == [*range(40), *[-1] * 24]
    np.testing.assert_array_equal(records["mass"], records["count"][::-1] + np.arange(64) % 3)


@on("cpu", "check:sm_90")
def test_blocks_add_together():
    @gw.kernel
    def totals(x, *sums):
        for out in sums:
            gw.block.atomic_add(out, gw.block.load(x[gw.block_idx.x], (8, 32)))

    x, sums = whole_numbers((5, 8, 32)), [np.zeros((7, 32), dtype) for dtype in ("f2", "f4", "f8", "i4")]
    totals[5, 32](x, *sums)
    np.testing.assert_array_equal(sums, [x.sum(0)[:7]] * 4)


@on("check:sm_75", "cpu")
def test_tiles_larger_than_shared_memory():
    def turned(s, x, out):
        tile = s.load(x, (100, 101))
        s.store(out, tile.T[::-1] + tile.sum(1))

    assert_like_numpy(turned, whole_numbers((100, 101), np.float64), np.zeros((101, 100)), block=256)


@pytest.mark.parametrize("ctx", ["check"], indirect=True)
class TestRaces:
    def test_a_row_that_is_named_twice(self):
        with pytest.raises(gw.RaceError):
            launch(lambda s, x: s.store(x, s.arange(64), rows=s.arange(64) % 32), np.zeros(64))

    def test_warps_that_share_memory(self):
        def read_by_another(s, x, out):
            s.store(x[s.index], s.arange(32))
            out[gw.block.rank] = x[1 - s.index, s.rank]

        with pytest.raises(gw.RaceError) as caught:
            launch(read_by_another, np.zeros((2, 32)), np.zeros(64), block=64, scope=gw.warp)
        assert "s.store(x[s.index]" in str(caught.value)

    def test_shared_memory_that_was_never_written(self):
        with pytest.raises(gw.UninitializedError):
            launch(lambda s, x: s.store(x, s.load(gw.shared(gw.f64, 64), 64)), np.zeros(64))
