"""The GPU's inner loops of `matmul`: lane by lane on `check`, on a GPU if there is one, and through `ptxas`."""

import assembling
import ml_dtypes
import numpy as np
import pytest
from helpers import has_cuda
from matrices import exact, integers, operands
from test_matmul import multiply

import gridwork as gw

pytestmark = pytest.mark.no_ptxas
BF16, F8 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn


@pytest.fixture(params=["check:sm_89", "cuda"])
def ctx(request):
    if request.param == "cuda" and not has_cuda():
        pytest.skip("needs an NVIDIA GPU")
    with gw.DeviceContext(request.param) as context:
        yield context
        context.synchronize()


def in_order(matrix, order):
    """With rows or columns that start at multiples of 16 bytes."""
    if order == "F":
        return in_order(matrix.T, "C").T
    padded = np.zeros((len(matrix), -(-matrix.shape[1] // 16) * 16), matrix.dtype)
    padded[:, : matrix.shape[1]] = matrix
    return padded[:, : matrix.shape[1]]


@pytest.mark.parametrize(
    ("dtype", "orders", "instruction"),
    [
        (np.float16, "CC", "f16.f16"),
        (BF16, "FF", "bf16.bf16"),
        (np.int8, "CC", "s8.s8"),
        (np.uint8, "FF", "u8.u8"),
        (F8, "CF", "e4m3.e4m3"),
        (np.float32, "FC", None),
        (np.float64, "CF", None),
    ],
)
def test_each_type_and_order_through_the_pipeline(ctx, dtype, orders, instruction):
    depth = (
        530 if instruction else 680 // np.dtype(dtype).itemsize
    )  # Round the ring of stages, and then part of a step.
    a, b = (abs(matrix) if dtype is np.uint8 else matrix for matrix in operands(150, 135, depth))
    left, right = in_order(a.astype(dtype), orders[0]), in_order(b.astype(dtype), orders[1])
    out = np.zeros((150, 135), np.int32 if np.dtype(dtype).kind in "iu" else np.float32)
    multiply[1, 128](gw.block, left, right, out)
    np.testing.assert_array_equal(out, exact(a, b))
    if ctx.device.kind == "check":
        assert ("mma" in multiply.specializations[-1].ir) == bool(instruction)


def test_rows_that_are_not_aligned(ctx):
    (a, b), out = operands(40, 51, 77, np.float16), np.zeros((39, 50), np.float16)
    multiply[1, 128](gw.block, a[1:], b[:, 1:], out)
    np.testing.assert_array_equal(out, exact(a[1:], b[:, 1:]))


def test_tf32_rounds_its_operands_to_nearest(ctx):
    @gw.kernel
    def quick(a, b, out):
        gw.block.matmul(a, b, out, precision="tf32")

    a, out = np.full((20, 20), 1 + 3 * 2**-12, np.float32), np.zeros((20, 20), np.float32)
    quick[1, 64](a, np.eye(20, dtype=np.float32), out)
    assert (out == 1 + 2**-10).all()


def test_a_small_output_splits_k_and_its_bits_repeat(ctx):
    @gw.kernel
    def gradient(x, dy, out, calls):
        def count(value, row, col):
            gw.atomic.add(calls, (row, col), 1)
            return value

        gw.grid.matmul(x.T, dy, out, beta=1, epilogue=count)

    x, dy = (np.random.default_rng(seed).standard_normal((1500, 24)).astype(np.float16) for seed in (0, 1))
    results, calls = np.ones((2, 24, 24), np.float32), np.zeros((24, 24), np.int32)
    for out in results:
        gradient[4, 64](x, dy, out, calls)
    np.testing.assert_allclose(results[0], exact(x.T, dy) + 1, atol=1e-3)
    assert (results[0] == results[1]).all() and (calls == 2).all()


def test_a_grids_large_tiles(ctx):
    (a, b), out = operands(256, 256, 72, np.float16), np.zeros((256, 256), np.float16)
    multiply[2, 256](gw.grid, a, b, out)
    np.testing.assert_array_equal(out, exact(a, b))


@pytest.mark.parametrize("scope", [gw.warp, gw.block.warps(1, 3), gw.block], ids=str)
def test_operands_in_shared_memory(ctx, scope):
    @gw.kernel
    def layers(x, w, out):
        weights, first, second = (gw.shared(gw.f16, (32, 40))[:, :32] for _ in range(3))
        gw.block.copy(weights, w)
        gw.block.copy(first, x)
        if scope is not gw.warp or gw.warp.index == 0:
            scope.matmul(first, weights, second, epilogue=lambda value, row, col: max(value, 0))
            scope.matmul(second.T, weights.T, out)

    x, w, out = integers((32, 32), np.float16), integers((32, 32), np.float16, 1), np.zeros((32, 32), np.float32)
    layers[1, 128](x, w, out)
    np.testing.assert_array_equal(out, np.maximum(exact(x, w), 0).T @ w.T)


def test_turing_has_no_asynchronous_copies():
    (a, b), out = operands(70, 40, 100, np.float16), np.zeros((70, 40), np.float32)
    multiply[1, 64, gw.DeviceContext("check:sm_75")](gw.block, a, b, out)
    np.testing.assert_array_equal(out, exact(a, b))


def test_it_gives_way_to_the_kernels_own_shared_memory():
    @gw.kernel
    def crowded(a, b, out):
        mine = gw.shared(gw.u8, 80 * 1024)
        gw.block.fill(mine, 1)
        gw.block.matmul(a, b, out, alpha=mine[gw.block.size])

    (a, b), out = operands(70, 40, 100, np.float16), np.zeros((70, 40), np.float32)
    crowded[1, 128, gw.DeviceContext("check:sm_89")](a, b, out)
    np.testing.assert_array_equal(out, exact(a, b))


@pytest.mark.parametrize(
    ("dtype", "orders", "arch"), [(np.float16, "CC", "sm_89"), (np.float16, "FF", "sm_80"), (np.float32, "CC", "sm_89")]
)
def test_it_fits_an_older_card_with_no_spills(dtype, orders, arch):
    if assembling.find_ptxas() is None:
        pytest.skip("needs ptxas")
    a, b, out = (np.zeros((8, 8), dtype, order) for order in orders + "C")
    compiled = multiply.compile(gw.grid, a, b, out, target=f"cuda:{arch}", block=256)
    assert "cp.async" in compiled.code and ("ldmatrix" in compiled.code) == (dtype is np.float16)
    assert compiled.shared_bytes <= {"sm_89": 99, "sm_80": 163}[arch] * 1024
    assert " 0 bytes spill stores" in assembling.assemble(compiled.code, arch)


def test_a_transposed_argument_is_copied_in_whole_chunks_too():
    x, out = np.zeros((2, 8, 8), np.float16)
    plain, transposed = (multiply.compile(gw.block, a, a, out, target="cuda:sm_89", block=64).code for a in (x, x.T))
    assert transposed.count("cp.async.cg") == plain.count("cp.async.cg") > 0


def test_it_assembles_for_a_card_with_no_asynchronous_copies():
    if assembling.find_ptxas() is None:
        pytest.skip("needs ptxas")
    a, b, out = (np.zeros((8, 8), np.float16) for _ in range(3))
    code = multiply.compile(gw.grid, a, b, out, target="cuda:sm_75", block=256).code
    assert "mma.sync" in code and "cp.async" not in code
    assembling.assemble(code, "sm_75")


def test_long_f8_sums_keep_their_bits(ctx):
    """Ada's `mma` cuts its own sums to 14 bits, which would lose about 1% here."""
    a, b = (np.random.default_rng(0).uniform(0.5, 2, (2, 16, 8192))).astype(F8)
    expected = a.astype(np.float64) @ b.T.astype(np.float64)

    @gw.kernel
    def chained(a, b, out):
        lane, sums = gw.thread_idx.x, (gw.f32(0),) * 4
        for k in range(lane % 4, a.shape[1], 8):
            left = [a[lane // 4 + i, k + j] for j in (0, 4) for i in (0, 8)]
            sums = gw.cuda.mma(left, (b[lane // 4, k], b[lane // 4, k + 4]), sums, gw.f8e4m3)
        out[lane // 4, lane % 4 * 2] = sums[0]

    gw.kernel(lambda a, b, out: gw.block.matmul(a, b, out))[1, 32](a, b.T, out := np.zeros((16, 16), np.float32))
    np.testing.assert_allclose(out, expected, rtol=5e-4)
    if ctx.device.kind == "check":
        chained[1, 32](a.view(np.uint32), b.view(np.uint32), out)
        assert (out[:8, :8:2] / expected[:8, :8:2] < 0.995).all()
