"""Products of tiles."""

import ml_dtypes
import numpy as np
import pytest
from helpers import on
from numpy_tiles import assert_like_numpy, launch, notes_for, whole_numbers

import gridwork as gw

pytestmark = pytest.mark.usefixtures("ctx")
SUMS = {"f2": gw.f32, "bfloat16": gw.f32, "float8_e4m3fn": gw.f32, "f4": gw.f32, "f8": gw.f64, "i1": gw.i32}


@on("check:sm_90", "check:sm_89")
@pytest.mark.parametrize("dtype", SUMS)
def test_each_type_and_transpose(dtype):
    def products(s, x, y, out):
        a, b, turned = s.load(x, (64, 32)), s.load(y, (32, 16)), s.load(x.T, (32, 64))
        s.store(out[0], a @ b)
        s.store(out[1], s.dot(turned.T, s.load(y.T, (16, 32)).T, precision="tf32"))
        s.store(out[2], a @ s.load(x, (16, 32)).T)

    x, y = whole_numbers((64, 32), dtype), whole_numbers((32, 16), dtype)
    assert_like_numpy(products, x, y, np.zeros((3, 64, 16), np.float32))


@on("check:sm_90")
@pytest.mark.parametrize(("rows", "shapes"), [(8, ["m8"]), (32, ["m16"]), (24, ["m8", "m16"])])
def test_f64_takes_16_rows_at_once_where_it_can(rows, shapes):
    @gw.kernel
    def product(x, y, out):
        gw.block.store(out, gw.block.load(x, (rows, 16)) @ gw.block.load(y, (16, 8)))

    x, y, out = whole_numbers((rows, 16), "f8"), whole_numbers((16, 8), "f8"), np.zeros((rows, 8))
    product[1, 32](x, y, out)
    np.testing.assert_array_equal(out, x @ y)
    code = product.compile(x, y, out, target="cuda:sm_90", block=32).code
    assert [shape for shape in ("m8", "m16") if f"{shape}n8k4" in code] == shapes


@on("cpu", "opencl:0", "check:sm_75")
def test_the_result_has_the_accumulators_type():
    def products(s, out, *arrays):
        for at, (x, total) in enumerate(zip(arrays, SUMS.values(), strict=True)):
            result = s.load(x, (16, 32)) @ s.load(x.T, (32, 8))
            assert result.dtype == total
            s.store(out[at], result)

    arrays = [whole_numbers((16, 32), getattr(ml_dtypes, name, name), 100) for name in SUMS]
    launch(products, out := np.zeros((len(SUMS), 16, 8)), *arrays, block=32)
    np.testing.assert_array_equal(out, [x.astype(float) @ x.astype(float)[:8].T for x in arrays])


@on("cpu", "check:sm_120")
def test_odd_shapes_vectors_and_stacks():
    def products(s, x, out):
        a = s.load(x, (17, 19))
        s.store(out[0], a @ a.T[:, :5])
        s.store(out[1, 0], a @ a[0])
        s.store(out[1, 1], a[:, 0] @ a)
        s.store(out[1, 2], s.full(1, a[0] @ a[1]))
        s.store(out[2:], a[:6].reshape(2, 3, 19) @ a.T)
        s.store(out[1, 3:], s.dot(a[:4, :1], a[:1].astype(np.float32), a[0].astype(np.float32)))

    assert_like_numpy(products, whole_numbers((17, 19), np.float16), np.zeros((4, 17, 19)), block=96)


@on("cpu", "check:sm_90", "check:sm_75")
def test_products_chain():
    def chained(s, x, out):
        a = s.load(x, (64, 16))
        scores = a @ a[:32].T
        odds = np.where(s.arange(32) <= s.arange(64)[:, None], scores - scores.max(1, keepdims=True), 0)
        total = kept = odds.astype(np.float16) @ a[32:]
        total += a @ a[16:32]
        s.store(out[0], total - kept * 2)
        s.store(out[1], (a.T @ odds.astype(np.float16)).T)

    assert_like_numpy(chained, whole_numbers((64, 16), np.float16), np.zeros((2, 64, 16), np.float32))


@on("check:sm_90")
def test_a_total_passes_between_products_of_other_layouts():
    def summed(s, x, out):
        total = s.zeros((32, 32))
        for i in range(len(x)):
            total += s.load(x[i], (32, 32)) @ (s.load(x[0], (32, 32)) + 1)
        s.store(out, total + s.load(x[1], (32, 32)) @ s.load(x[2], (32, 32)))

    assert_like_numpy(summed, whole_numbers((3, 32, 32), np.float16), np.zeros((32, 32)), block=32)


@on("check:sm_90", "check:sm_75")
def test_an_operand_that_is_fetched_into_registers_keeps_its_lines():
    def summed(s, x, out):
        total = s.zeros((64, 32), np.int32)
        for _, b in s.pipeline(range(2), lambda i: s.load(x.T[i:], (32, 32))):
            total += s.load(x, (64, 32)) @ b
        s.store(out, total)

    assert_like_numpy(summed, whole_numbers((64, 35), np.int8), np.zeros((64, 32)))


@on("check:sm_90")
def test_a_stored_product_stays_in_its_view_and_is_seen():
    def stored(s, x, out, halves, n):
        a = s.load(x, (64, 64))
        for i in range(n):
            s.store(out[0, :, :61], a @ a + i, at=(i - 1, 8 * i))
            s.atomic_add(out[1, :50], a @ a.T, at=(0, i))
        s.store(halves[:, :59], a.T @ a)
        for row in s.range(64):
            out[2, row, 0] = out[0, 63 - row, 9] + out[1, row, 1] + halves[row, 3]
        s.store(halves[64:], s.load(halves, (64, 64)) @ a)

    x = whole_numbers((64, 64), np.float16, 1)
    assert_like_numpy(stored, x, np.ones((3, 64, 64), np.float32), np.ones((128, 64), np.float16), 3)


@on("check:sm_90", "cpu")
def test_unsigned_and_mixed_operands():
    def products(s, signed, unsigned, halves, out):
        a, b, c = s.load(signed, (16, 32)), s.load(unsigned, (16, 32)), s.load(halves, (16, 32))
        for at, result in enumerate((a @ b.T, b @ b.T, a @ c.T, c @ c.astype(np.float32).T)):
            s.store(out[at], result)

    arrays = (whole_numbers((16, 32), dtype, most) for dtype, most in (("i1", 127), ("u1", 255), ("f2", 9)))
    assert_like_numpy(products, *arrays, np.zeros((4, 16, 16)), block=32)


@on("cpu", "check")
def test_only_tf32_gives_up_bits():
    def product(s, x, out):
        s.store(out, s.load(x, (16, 16)) @ s.load(x, (16, 16)))

    assert_like_numpy(product, np.eye(16, dtype=np.float32) * 2049, np.zeros((16, 16)), block=32)


@on("check:sm_90")
@pytest.mark.parametrize("rows, columns", [(64, 128), (150, 72)])
def test_products_are_stored_and_added_by_tma(rows, columns):
    """The edges are clipped, and a buffer is not written again while TMA reads it."""

    def spread(s, x, stored, sums, n):
        for i in range(n):
            product = s.load(x[i], (64, 16)) @ s.load(x[i + 1], (128, 16)).T
            s.store(stored[i % 2, 32 * i : rows - 3], product)
            s.atomic_add(sums[32 * i :, 8:], product)

    outputs = np.zeros((2, rows, columns), np.float16), np.ones((rows, columns), np.float32)
    assert_like_numpy(spread, x := whole_numbers((5, 128, 16), np.float16), *outputs, 4)
    assert notes_for("cuda:sm_90", spread, x, *outputs, 4).count("stored by TMA") == 2


@on("check:sm_90", "check:sm_89")
def test_odd_shapes_are_padded():
    """The padding holds infinities, and memory goes on past each tile."""

    def layers(s, x, out, places):
        hidden = s.load(x, (50, 20)) @ s.load(x[3:], (20, 36), at=(-1, 0))
        hidden = np.where(hidden == 0, np.float32(np.inf), hidden).astype(np.float16)
        hidden = np.where((s.arange(36) < 36) & (hidden > 99), np.float16(0), hidden)
        scores = hidden @ s.load(x, (36, 10), 1) - 5000
        s.store(out, scores - scores.max(axis=1, keepdims=True) + scores.sum(axis=0) + scores.cumsum(0))
        s.store(places, scores.argmax(axis=1) + (scores < 0).all(axis=1) + (-scores).astype(np.int32).min(axis=1))

    arguments = whole_numbers((70, 40), np.float16, 1), np.zeros((70, 20), np.float32), np.zeros(70, np.int64)
    assert_like_numpy(layers, *arguments)
    assert notes_for("cuda:sm_89", layers, *arguments).count("multiplied by mma.sync") == 2


@on("check:sm_90")
@pytest.mark.parametrize("is_computed", [False, True])
def test_tf32_is_rounded_to_nearest_on_its_way_to_wgmma(is_computed):
    @gw.kernel
    def product(x, w, out):
        total = gw.block.zeros((64, 64))
        for k in range(0, x.shape[1], 32):
            rows, columns = gw.block.load(x[:, k:], (64, 32)), gw.block.load(w[:, k:], (64, 32))
            total = gw.block.dot(rows * 1.0 + 0.0 if is_computed else rows, columns.T, total, "tf32")
        gw.block.store(out, total)

    x, out = np.full((64, 128), 1 + 3 * 2**-12, np.float32), np.zeros((64, 64), np.float32)
    product[1, 128](x, np.eye(64, 128, 40, np.float32) * x, out)
    assert (out == np.float32((1 + 2**-10) ** 2)).all() and " wgmma " in product.specializations[-1].ir


@on("check:sm_89")
@pytest.mark.parametrize("dtype", ["i1", "float8_e4m3fn"])
@pytest.mark.parametrize("orders", ["CC", "FC", "FF"])
def test_bytes_that_lie_across_k(dtype, orders):
    def product(s, x, w, out):
        s.store(out, np.maximum(s.load(x, (64, 32)) @ s.load(w, (32, 64)), 0).sum(axis=1))

    x, w = (whole_numbers(shape, dtype).copy(order) for shape, order in zip([(64, 32), (32, 64)], orders, strict=True))
    assert_like_numpy(product, x, w, np.zeros(64, np.float32))


@on("check:sm_89", "check:sm_90")
@pytest.mark.parametrize("columns", [72, 67])
@pytest.mark.parametrize("order", ["C", "F"])
def test_a_warp_stores_its_part_of_a_product_in_whole_lines(columns, order):
    def product(s, x, out):
        s.store(out[1:], s.load(x, (64, 16)) @ s.load(x, (128, 16)).T)

    x, out = whole_numbers((128, 16), np.float16), np.zeros((61, columns), np.float16, order)
    assert_like_numpy(product, x, out)
    assert "stored through each warp's panel" in notes_for("cuda:sm_89", product, x, out)
