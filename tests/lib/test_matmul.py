"""What `matmul` means, at every scope and on every device. `test_matmul_gpu_paths.py` covers the GPU's inner loops."""

import ml_dtypes
import numpy as np
import pytest
from matrices import exact, integers, operands

import gridwork as gw

pytestmark = pytest.mark.no_ptxas  # These kernels are large. The other file assembles one of each kind.
SCOPES = {
    "thread": (gw.thread, 1, 1),
    "lanes": (gw.warp.split(8), 1, 8),
    "warp": (gw.warp, 1, 32),
    "warps": (gw.block.warps(1, 3), 1, 128),
    "block": (gw.block, 1, 96),
    "blocks": (gw.grid.blocks(1, 3), 4, 64),
    "grid": (gw.grid, 3, 64),
}


@gw.kernel
def multiply(scope, a, b, out):
    scope.matmul(a, b, out)


@pytest.mark.parametrize("name", SCOPES)
def test_a_new_shape_does_not_compile_again(ctx, name):
    scope, grid, block = SCOPES[name]
    kernel = gw.kernel(multiply)
    for m, n, k in [(5, 7, 3), (33, 18, 41), (70, 130, 9), (2, 2, 100), (3, 4, 0), (0, 4, 3)]:
        columns, depth = n + 2 | 1, k + 2 | 1  # A GPU's kernel is compiled again if rows become aligned.
        (a, b), out = operands(m + 2, columns, depth), np.full((m + 2, columns), np.nan, np.float32)
        kernel[grid, block](scope, a[:m, :k], b[:k, :n], out[:m, :n])
        np.testing.assert_array_equal(out[:m, :n], exact(a[:m, :k], b[:k, :n]))
        assert np.isnan(out[m:]).all() and np.isnan(out[:, n:]).all()
    has_a_small_variant = name == "block" and ctx.device.id not in ("cpu", "check")  # For up to 64 by 64.
    assert len(kernel.specializations) == 1 + has_a_small_variant


@pytest.mark.parametrize(
    ("dtype", "result"),
    [
        (np.float16, np.float16),
        (ml_dtypes.bfloat16, np.float32),
        (ml_dtypes.float8_e4m3fn, np.float32),
        (np.float64, np.float64),
        (np.int8, np.int32),
        (np.int64, np.int64),
        (np.complex64, np.complex64),
    ],
)
def test_types(ctx, dtype, result):
    (a, b), out = operands(19, 37, 70, dtype), np.zeros((19, 37), result)
    a, b = (a + 1j * a[::-1], b - 2j * b[::-1]) if dtype is np.complex64 else (a, b)
    multiply[1, 64](gw.block, a, b, out)
    np.testing.assert_array_equal(out, exact(a, b))


@pytest.mark.parametrize("dtype", [np.float16, np.int8])
def test_narrow_types_accumulate_in_32_bits(ctx, dtype):
    a, out = np.full((2, 300), 101, dtype), np.zeros((2, 2), np.int32)
    multiply[1, 64](gw.block, a, a.T, out)
    assert (out == 300 * 101 * 101).all()


def test_f32_is_not_rounded_to_tf32(ctx):
    a, out = np.full((16, 16), 1 + 2**-20, np.float32), np.zeros((16, 16), np.float32)
    multiply[1, 64](gw.block, a, np.eye(16, dtype=np.float32), out)
    np.testing.assert_array_equal(out, a)


def test_any_strides_and_mixed_types(ctx):
    a, b = integers((40, 60), np.float16)[::-2, ::3], np.broadcast_to(integers(25), (20, 25))
    out = np.zeros((25, 20), np.float32).T
    multiply[1, 64](gw.block, a, b, out)
    np.testing.assert_array_equal(out, exact(a, b))


def test_alpha_beta_and_an_epilogue_that_runs_once_an_element(ctx):
    @gw.kernel
    def layer(a, b, out, alpha, beta, bias, calls):
        def finish(value, row, col):
            gw.atomic.add(calls, (row, col), 1)
            return max(value + bias[col], row)

        gw.block.matmul(a, b, out, alpha, beta, finish)

    (a, b), bias = operands(21, 35, 12), integers(35)
    for beta, before in [(0.5, integers((35, 21)).T), (0.0, np.full((35, 21), np.nan, np.float32).T)]:
        out, calls = before.copy(order="F"), np.zeros((21, 35), np.int32)
        layer[1, 64](a, b, out, 2.0, beta, bias, calls)
        expected = 2 * exact(a, b) + beta * np.nan_to_num(before) + bias
        np.testing.assert_array_equal(out, np.maximum(expected, np.arange(21)[:, None]))
        assert (calls == 1).all()


def test_it_sees_the_scopes_writes_and_the_scope_sees_its_result(ctx):
    @gw.kernel
    def cube(x, out):
        first, second = gw.shared(gw.f32, x.shape), gw.shared(gw.f32, x.shape)
        for i in gw.block.range(x.size):
            first.flat[x.size - 1 - i] = x.flat[x.size - 1 - i]
        gw.block.matmul(first, first, second)
        gw.block.matmul(second, x, first)
        for i in gw.block.range(x.size):
            out.flat[i] = first.T.flat[i]

    x, out = integers((24, 24)), np.zeros((24, 24), np.float32)
    cube[1, 128](x, out)
    np.testing.assert_array_equal(out, (x @ x @ x).T)


def test_each_thread_multiplies_its_own_small_matrices(ctx):
    @gw.kernel
    def rotate(points: gw.Tensor[gw.f32, gw.DYNAMIC, 2, 3], out):
        product = gw.local(gw.f32, (2, 3))
        gw.thread.matmul(gw.array([[0.0, -1.0], [1.0, 0.0]]), points[gw.thread_idx.x] * 2, product)
        out[gw.thread_idx.x] = product

    points, out = integers((40, 2, 3)), np.zeros((40, 2, 3), np.float32)
    rotate[1, 40](points, out)
    np.testing.assert_array_equal(out, np.array([[0, -2], [2, 0]]) @ points)


@pytest.mark.parametrize(
    ("shapes", "words"),
    [
        ([(4, 5), (6, 7), (4, 7)], r"cannot multiply shapes \(4, 5\) and \(6, 7\)"),
        ([(4, 5), (5, 7), (4, 8)], r"\(4, 5\) and \(5, 7\) cannot fill an `out` of shape \(4, 8\)"),
    ],
)
def test_mismatched_shapes_are_named_and_nothing_is_written(ctx, shapes, words):
    @gw.kernel
    def fixed():
        gw.block.matmul(*[gw.shared(gw.f32, shape) for shape in shapes])

    a, b, out = (ctx.full(shape, 1) for shape in shapes)
    with pytest.raises(ValueError, match=words):
        multiply[1, 96](gw.block, a, b, out)
        ctx.synchronize()
    assert (out.numpy() == 1).all()
    with pytest.raises(gw.CompileError, match=words):
        fixed[1, 96]()


def test_an_operand_picked_by_a_bad_index_is_reported(ctx):
    @gw.kernel
    def pick(stack, which, out):
        gw.warp.matmul(stack[which], stack[0], out)

    with pytest.raises(IndexError, match="stack"):
        pick[1, 32](np.ones((2, 3, 3), np.float32), 10**9, np.zeros((3, 3), np.float32))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda x, y: gw.block.matmul(x[0], x, y), "`a` has rank 1"),
        (lambda x, y: gw.block.matmul(x, 2.0, y), "needs a tensor for `b`"),
        (lambda x, y: gw.block.matmul(x, x, y + 1), "must be memory"),
        (lambda x, y: gw.block.matmul(x, x, y, precision="high"), "tf32"),
        (lambda x, y: gw.block.matmul(x, x, y, epilogue=3), "function of"),
        (lambda x, y: gw.block.matmul(x, x, y, alpha=x), "`alpha` needs a number"),
    ],
)
def test_a_wrong_call_is_explained(call, words):
    x = np.ones((4, 4), np.float32)
    with pytest.raises(gw.CompileError, match=words):
        gw.kernel(call).compile(x, x.copy(), target="cpu")


@pytest.mark.no_check("too large")
@pytest.mark.parametrize("order", ["CCC", "FFC", "CFF"])
def test_a_product_larger_than_any_tile(ctx, order):
    (a, b), out = operands(1100, 530, 300), np.zeros((1100, 530), np.float32, order[2])
    multiply[gw.AUTO, 256](gw.grid, np.asarray(a, order=order[0]), np.asarray(b, order=order[1]), out)
    np.testing.assert_array_equal(out, exact(a, b))


def test_each_warp_multiplies_its_own_matrices(ctx):
    @gw.kernel
    def batched(a, b, out):
        scale = gw.local(gw.f32, 2)
        scale[0], scale[1] = gw.warp.index, -1
        for i in gw.grid.range(len(out), by=gw.warp):
            gw.warp.matmul(a[i], b, out[i], epilogue=lambda value, row, col: value * scale[col % 2])

    a, b, out = integers((4, 20, 9)), integers((9, 40)), np.zeros((4, 20, 40), np.float32)
    batched[2, 64](a, b, out)
    np.testing.assert_array_equal(out, a @ b * np.where(np.arange(40) % 2, -1, np.arange(4)[:, None, None]))
